//! What a run leaves beside its database: results.csv, PNG charts, and one page that holds everything.

mod charts;
mod draw;
pub mod html;
pub mod spreadsheet;
pub mod terminal;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::message::say;
use crate::plan::unique_name;
use crate::store::Results;
use charts::Picture;

pub const PAGE: &str = "report.html";
pub const TABLE: &str = "results.csv";
const CHARTS: &str = "charts";

/// Writes the files, and prints the findings.
pub fn publish(results: &Results, folder: &Path) -> Result<()> {
    write(results, folder).with_context(|| format!("cannot write the report in {}", folder.display()))?;
    say(&terminal::findings(results));
    say(&format!("The report is {}", folder.join(PAGE).display()));
    Ok(())
}

fn write(results: &Results, folder: &Path) -> Result<()> {
    replace(&folder.join(TABLE), |path| Ok(fs::write(path, spreadsheet::csv(results)?)?))?;
    fs::create_dir_all(folder.join(CHARTS))?;
    let (mut pictures, mut names) = (Vec::new(), std::collections::HashSet::new());
    for test in &results.outline.tests {
        for chart in charts::of(results, test) {
            let stem = file_stem(&format!("{}-{}", test.name, chart.name));
            let name = unique_name(&stem, |name| !names.contains(name));
            names.insert(name.clone());
            let path = folder.join(CHARTS).join(name + ".png");
            replace(&path, |path| draw::png(&chart, path))?;
            pictures.push(Picture { test: test.name.clone(), title: chart.title, png: fs::read(path)? });
        }
    }
    replace(&folder.join(PAGE), |path| Ok(fs::write(path, html::report(results, &pictures).into_string())?))
}

/// A reader sees the old file or the new one, never a part.
fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let mut builder = tempfile::Builder::new();
    let name = path.file_name().context("a file needs a name")?;
    let file = builder.suffix(name).permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name(""))?;
    write(file.path())?;
    file.persist(path)?;
    Ok(())
}

/// A user's text, as a name that stays inside its folder.
pub fn file_stem(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    let stem: String = words.collect::<Vec<_>>().join("-").chars().take(80).collect();
    if stem.is_empty() { "unnamed".to_owned() } else { stem }
}
