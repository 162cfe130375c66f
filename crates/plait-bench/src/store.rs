//! results.sqlite. Each run is committed as it ends, and a report needs nothing else.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::message::UsageError;
use crate::metric::{Reading, Sample};
use crate::plan::matrix::Case;
use crate::plan::{Outline, Overrides, Plan, Point, Test};

const FILE: &str = "results.sqlite";
const VERSION: i64 = 1;
const LOCK_WAIT: Duration = Duration::from_secs(2);

pub struct Store {
    database: Connection,
    _lock: Option<File>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Waiting,
    Done,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Machine {
    pub role: String,
    pub facts: IndexMap<String, String>,
}

/// All that a run has stored, but for the timelines of runs after the first.
pub struct Results {
    pub plan: String,
    pub outline: Outline,
    pub started: String,
    pub machines: Vec<Machine>,
    pub records: Vec<Record>,
}

/// One case's results.
#[derive(Clone, Debug)]
pub struct Record {
    pub test: String,
    pub point: Point,
    pub state: State,
    pub reason: String,
    pub notes: Vec<String>,
    /// By metric, then by run.
    pub values: IndexMap<String, BTreeMap<u32, f64>>,
    pub timeline: Vec<Reading>,
}

impl Store {
    pub fn exists(folder: &Path) -> bool {
        folder.join(FILE).is_file()
    }

    /// Whether a run holds the folder, whoever started it.
    pub fn is_being_written(folder: &Path) -> bool {
        File::open(folder).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        ensure!(Self::exists(folder), UsageError(format!("{} holds no {FILE}", folder.display())));
        // Writable where it can be, so that SQLite can roll back after a run that was killed.
        Self::open(folder, OpenFlags::SQLITE_OPEN_READ_WRITE, None)
    }

    /// Opens `folder` for a run, and keeps other runs out of it.
    pub fn write(folder: &Path, resume: bool) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let lock = File::open(folder)?;
        // `is_being_written` holds the lock for a moment.
        let asked = Instant::now();
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) if asked.elapsed() < LOCK_WAIT => std::thread::sleep(LOCK_WAIT / 100),
                Err(TryLockError::WouldBlock) => bail!("another run is writing to {}", folder.display()),
                other => break other?,
            }
        }
        let store = Self::open(folder, OpenFlags::default(), Some(lock))?;
        let measured: bool = store.database.query_row("SELECT count(*) > 0 FROM measurements", [], |row| row.get(0))?;
        let shown = folder.display();
        ensure!(
            resume || !measured,
            UsageError(format!("{shown} holds results; pass --resume, or choose another --out"))
        );
        Ok(store)
    }

    fn open(folder: &Path, flags: OpenFlags, lock: Option<File>) -> Result<Self> {
        let path = folder.join(FILE);
        let open = || -> Result<Connection> {
            let database = Connection::open_with_flags(&path, flags)?;
            database.busy_timeout(Duration::from_secs(60))?;
            match database.query_row("PRAGMA user_version", [], |row| row.get(0))? {
                0 if lock.is_some() => {
                    database.execute_batch(concat!("BEGIN;", include_str!("schema.sql"), "COMMIT;"))?;
                }
                0 => bail!("it holds no results"),
                VERSION => {}
                _ => bail!("a newer plait-bench wrote it"),
            }
            Ok(database)
        };
        Ok(Self { database: open().with_context(|| format!("cannot open {}", path.display()))?, _lock: lock })
    }

    /// Makes `cases` the store's cases. It refuses if that would drop any measurement.
    pub fn adopt<'a>(
        &mut self,
        plan: &Plan,
        cases: impl Iterator<Item = &'a Case<'a>>,
        overrides: &Overrides,
    ) -> Result<()> {
        let transaction = self.database.unchecked_transaction()?;
        transaction.execute("UPDATE cases SET position = -1", [])?;
        let mut upsert = transaction.prepare(
            "INSERT INTO cases (identity, position, test, tool, point) VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT (identity) DO UPDATE SET position = ?2, point = ?5,
                 state = CASE WHEN runs >= ?6 THEN 'done' WHEN runs > 0 THEN 'waiting' ELSE state END",
        )?;
        for (position, case) in (0_i64..).zip(cases) {
            let (test, point) = (case.test, serde_json::to_string(&case.point)?);
            upsert.execute(params![case.identity(plan), position, test.name, test.tool, point, test.repeat])?;
        }
        drop(upsert);
        let orphan = "SELECT test || ' ' || point FROM cases WHERE position < 0 AND runs > 0";
        if let Some(case) = transaction.query_row(orphan, [], |row| row.get::<_, String>(0)).optional()? {
            bail!(UsageError(format!(
                "cannot resume: the plan no longer has the measured case {case}, or has changed its duration, setup, \
                 tool, hosts or ends; choose another --out"
            )));
        }
        transaction.execute("DELETE FROM cases WHERE position < 0", [])?;
        self.set("plan", &plan.text)?;
        self.set("outline", &plan.outline)?;
        self.set("overrides", overrides)?;
        if self.get::<String>("started")?.is_none() {
            self.set("started", &humantime::format_rfc3339_seconds(SystemTime::now()).to_string())?;
        }
        Ok(transaction.commit()?)
    }

    pub fn overrides(&self) -> Result<Overrides> {
        Ok(self.get("overrides")?.unwrap_or_default())
    }

    /// Adds to the record of the machines. A fact that has changed since the run began keeps both values.
    pub fn record_machines(&self, mut machines: Vec<Machine>) -> Result<()> {
        for (machine, earlier) in machines.iter_mut().zip(self.get::<Vec<Machine>>("machines")?.unwrap_or_default()) {
            for (name, now) in std::mem::replace(&mut machine.facts, earlier.facts) {
                let known = machine.facts.entry(name).or_insert_with(|| now.clone());
                if !known.ends_with(&now) {
                    *known = format!("{known}; on resuming, {now}");
                }
            }
        }
        self.set("machines", &machines)
    }

    /// A case's id, and how many of its runs are stored.
    pub fn progress(&self, identity: &str) -> Result<(i64, u32)> {
        let query = "SELECT id, runs FROM cases WHERE identity = ?";
        Ok(self.database.query_row(query, [identity], |row| row.try_into())?)
    }

    pub fn add_run(&mut self, case: i64, run: u32, sample: &Sample, last: bool) -> Result<()> {
        let transaction = self.database.transaction()?;
        for (metric, value) in &sample.values {
            transaction.execute("INSERT INTO measurements VALUES (?, ?, ?, ?)", params![case, run, metric, value])?;
        }
        for note in &sample.notes {
            transaction.execute("INSERT OR IGNORE INTO notes VALUES (?, ?)", params![case, note])?;
        }
        for Reading { quantity, line, seconds, value } in &sample.timeline {
            let mut insert = transaction.prepare_cached("INSERT INTO timeline VALUES (?, ?, ?, ?, ?, ?)")?;
            insert.execute(params![case, run, quantity, line, seconds, value])?;
        }
        let state = if last { State::Done } else { State::Waiting }.to_string();
        transaction
            .execute("UPDATE cases SET runs = ?, state = ?, reason = '' WHERE id = ?", params![run, state, case])?;
        Ok(transaction.commit()?)
    }

    /// Ends a case without results: runs that came before its failure cannot be trusted either.
    pub fn end(&mut self, case: i64, state: State, reason: &str) -> Result<()> {
        let transaction = self.database.transaction()?;
        for table in ["measurements", "notes", "timeline"] {
            transaction.execute(&format!("DELETE FROM {table} WHERE case_id = ?"), [case])?;
        }
        let update = "UPDATE cases SET runs = 0, state = ?, reason = ? WHERE id = ?";
        transaction.execute(update, params![state.to_string(), reason, case])?;
        Ok(transaction.commit()?)
    }

    /// The number of cases in a state.
    pub fn count(&self, state: State) -> Result<usize> {
        let query = "SELECT count(*) FROM cases WHERE state = ?";
        Ok(self.database.query_row(query, [state.to_string()], |row| row.get::<_, u32>(0))? as usize)
    }

    pub fn outline(&self) -> Result<Outline> {
        self.get("outline")?.context("the run has not begun")
    }

    pub fn plan(&self) -> Result<String> {
        self.get("plan")?.context("the run has not begun")
    }

    pub fn started(&self) -> Result<String> {
        Ok(self.get("started")?.unwrap_or_default())
    }

    pub fn results(&self) -> Result<Results> {
        let _snapshot = self.database.unchecked_transaction()?;
        let (mut records, mut index) = (Vec::new(), HashMap::<i64, usize>::new());
        let cases = "SELECT id, test, point, state, reason FROM cases ORDER BY position";
        for (id, test, point, state, reason) in self.rows::<(_, _, String, String, _)>(cases)? {
            let state = state.parse().context("an unknown state")?;
            let (notes, values, timeline) = Default::default();
            index.insert(id, records.len());
            records.push(Record { test, point: serde_json::from_str(&point)?, state, reason, notes, values, timeline });
        }
        let of = |id: i64| index.get(&id).copied().context("a result of no case");
        for (id, run, metric, value) in self.rows("SELECT * FROM measurements ORDER BY rowid")? {
            records[of(id)?].values.entry(metric).or_default().insert(run, value);
        }
        for (id, note) in self.rows("SELECT * FROM notes")? {
            records[of(id)?].notes.push(note);
        }
        let timeline = "SELECT case_id, quantity, line, seconds, value FROM timeline WHERE run = 1 ORDER BY rowid";
        for (id, quantity, line, seconds, value) in self.rows(timeline)? {
            records[of(id)?].timeline.push(Reading { quantity, line, seconds, value });
        }
        let (plan, machines) = (self.plan()?, self.get("machines")?.unwrap_or_default());
        Ok(Results { plan, outline: self.outline()?, started: self.started()?, machines, records })
    }

    fn rows<T>(&self, query: &str) -> Result<Vec<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
    {
        Ok(self.database.prepare(query)?.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let json =
            self.database.query_row("SELECT value FROM facts WHERE key = ?", [key], |row| row.get::<_, String>(0));
        Ok(json.optional()?.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    fn set(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.database.execute("REPLACE INTO facts VALUES (?, ?)", [key, &serde_json::to_string(value)?])?;
        Ok(())
    }
}

impl State {
    pub const ALL: [Self; 4] = [Self::Done, Self::Failed, Self::Skipped, Self::Waiting];
}

impl Results {
    pub fn count(&self, state: State) -> usize {
        self.records.iter().filter(|record| record.state == state).count()
    }

    /// A test's cases that have results.
    pub fn measured<'a>(&'a self, test: &'a Test) -> impl Iterator<Item = &'a Record> {
        self.records.iter().filter(|record| record.test == test.name && !record.values.is_empty())
    }

    pub fn test(&self, name: &str) -> Option<&Test> {
        self.outline.tests.iter().find(|test| test.name == name)
    }
}
