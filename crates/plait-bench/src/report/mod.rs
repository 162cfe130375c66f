//! What a run leaves beside its database: results.csv, PNG charts, and one page that holds everything.

mod charts;
mod draw;
pub mod html;
mod lettering;
pub mod spreadsheet;
pub mod terminal;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::Regex;

use crate::message::say;
use crate::plan::unique_name;
use crate::store::Results;
use charts::Picture;

pub const PAGE: &str = "report.html";
pub const TABLE: &str = "results.csv";
const CHARTS: &str = "charts";
/// In bytes.
const LONGEST_STEM: usize = 80;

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
    let pictures = pictures(results)?;
    for picture in &pictures {
        replace(&folder.join(CHARTS).join(format!("{}.png", picture.stem)), |path| Ok(fs::write(path, &picture.png)?))?;
    }
    let page = html::page(&results.outline.title, html::report(results, &pictures));
    replace(&folder.join(PAGE), |path| Ok(fs::write(path, page.into_string())?))
}

/// Draws every test's charts.
pub fn pictures(results: &Results) -> Result<Vec<Picture>> {
    let scratch = tempfile::Builder::new().suffix(".png").tempfile()?;
    let mut pictures = Vec::<Picture>::new();
    for test in &results.outline.tests {
        for mut chart in charts::of(results, test) {
            let stem = file_stem(&format!("{}-{}", test.name, chart.name));
            let stem = unique_name(&stem, |stem| pictures.iter().all(|picture| picture.stem != *stem));
            let (title, key) = (chart.title.clone(), lettering::number_missing_words(&mut chart)?);
            draw::png(&chart, scratch.path())?;
            pictures.push(Picture { test: test.name.clone(), title, png: fs::read(scratch.path())?, stem, key });
        }
    }
    Ok(pictures)
}

/// A reader sees the old file or the new one, never a part.
pub fn replace(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let mut builder = tempfile::Builder::new();
    let name = path.file_name().context("a file needs a name")?;
    let file = builder.suffix(name).permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name(""))?;
    write(file.path())?;
    file.persist(path)?;
    Ok(())
}

/// A user's text, as a name that stays inside its folder.
pub fn file_stem(text: &str) -> String {
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+").expect("the pattern is valid"));
    let mut stem = WORD.find_iter(text).map(|word| word.as_str()).collect::<Vec<_>>().join("-");
    while stem.len() > LONGEST_STEM {
        stem.pop();
    }
    if stem.is_empty() { "unnamed".to_owned() } else { stem }
}
