//! `engine`: measures the back ends, and shows which serves what.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::builder::RangedU64ValueParser;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressIterator};
use plait_crypto::measure::{self, AUTO, BATCH, Row};
use plait_crypto::{BackendInfo, Calibration, CardStatus, Cipher, Engine, Settings, Tuning};
use serde::Serialize;

use super::settings::Overrides;
use crate::Global;
use crate::failure::usage;

/// For each figure in the table.
const DURATION: Duration = Duration::from_millis(15);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: Overrides,
    /// Measure only these ciphers
    #[arg(long = "cipher", value_name = "NAME", value_delimiter = ',', default_values_t = Cipher::ALL, hide_default_value = true)]
    ciphers: Vec<Cipher>,
    /// Measure messages of these sizes, up to 131072
    #[arg(
        long = "size",
        value_name = "BYTES",
        value_delimiter = ',',
        default_values_t = measure::SIZES,
        value_parser = RangedU64ValueParser::<usize>::new().range(1..=128 << 10),
    )]
    sizes: Vec<usize>,
}

#[derive(Serialize)]
struct Measurements {
    rows: Vec<Row>,
    backends: Vec<BackendInfo>,
    /// Why each other library cannot be used.
    unavailable: Vec<String>,
    workers: usize,
    card: Option<CardStatus>,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<()> {
        let settings = Settings { cache: None, ..self.engine.apply(global) };
        let ciphers: Vec<_> = Cipher::ALL.into_iter().filter(|cipher| self.ciphers.contains(cipher)).collect();
        let cases: Vec<_> =
            ciphers.iter().flat_map(|&cipher| self.sizes.iter().map(move |&size| (cipher, size))).collect();
        let engine = Engine::with_tuning(&settings, &Tuning { ciphers, ..Tuning::default() }).map_err(usage)?;

        let bar = ProgressBar::new(cases.len() as u64).with_finish(ProgressFinish::AndClear);
        let mut rows = Vec::new();
        for (cipher, size) in cases.into_iter().progress_with(bar) {
            rows.push(measure::row(&engine, cipher, size, DURATION));
        }
        let (libraries, card) = (measure::libraries(), engine.card());
        let own = |backend: &BackendInfo| card.as_ref().is_some_and(|card| card.name == backend.name);
        let measurements = Measurements {
            rows,
            backends: libraries.iter().flatten().cloned().chain(engine.backends().into_iter().filter(own)).collect(),
            unavailable: libraries.iter().filter_map(|library| Some(library.as_ref().err()?.to_string())).collect(),
            workers: engine.workers(),
            card,
        };

        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&measurements)?)?;
        } else {
            measurements.write(&mut out)?;
        }
        if let Some(CardStatus { name, fault: Some(fault), .. }) = measurements.card {
            bail!("{name} cannot serve: {fault}");
        }
        Ok(())
    }
}

impl Measurements {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(
            out,
            "MB/s sealed by one thread, in batches of {BATCH}. `{AUTO}` is what Plait gets from its choice.\n"
        )?;
        writeln!(out, "{}\n", self.table().trim_fmt())?;
        for BackendInfo { name, version } in &self.backends {
            writeln!(out, "{name}: {}", version.as_deref().unwrap_or("built in"))?;
        }
        for reason in &self.unavailable {
            writeln!(out, "{reason}")?;
        }
        match &self.card {
            Some(CardStatus { name, calibration: Some(calibration), .. }) => self.write_card(out, name, calibration),
            _ => Ok(()),
        }
    }

    fn table(&self) -> Table {
        let names = || [AUTO].into_iter().chain(self.backends.iter().map(|backend| backend.name.as_str()));
        let mut table = Table::new();
        table.load_preset(presets::NOTHING);
        table.set_header(["cipher", "bytes"].into_iter().chain(names()).chain(["chosen"]));
        for row in &self.rows {
            let rates = names().map(|name| row.mb_per_s.get(name).map_or("-".to_owned(), u64::to_string));
            table.add_row(
                [row.cipher.to_string(), row.size.to_string()].into_iter().chain(rates).chain([row.chosen.clone()]),
            );
        }
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        for column in table.column_iter_mut().skip(1).take(1 + names().count()) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        table
    }

    fn write_card(&self, out: &mut impl Write, name: &str, calibration: &Calibration) -> io::Result<()> {
        let Calibration { ciphers, concurrency, .. } = calibration;
        writeln!(out, "\n{name}")?;
        writeln!(
            out,
            "  threads that keep it busy: {}, with {} requests in flight on each",
            concurrency.threads, concurrency.depth
        )?;
        writeln!(out, "  threads left to software: {}", self.workers)?;
        for &cipher in ciphers {
            match calibration.plan(cipher) {
                None => writeln!(out, "  {cipher}: never used, since the CPU alone is as fast")?,
                Some(plan) => writeln!(
                    out,
                    "  {cipher}: starts with {}% of the messages from {} bytes, in batches from {} bytes",
                    plan.percent, plan.min_size, plan.min_batch_bytes
                )?,
            }
        }
        Ok(())
    }
}
