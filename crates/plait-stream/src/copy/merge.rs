//! Decides whether a folder that is there already, under another name than the source's, is an earlier copy of it.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::endpoint::Directory;
use super::message::{Request, Response};
use super::{Cause, Entry, Fault, Kind, Name};

/// How many names a peer that may not list asks about.
const SAMPLE: usize = 64;

pub async fn is_earlier_copy(from: &Directory, name: &Name, into: &Directory) -> Result<bool, Fault> {
    let mut count = None;
    if into.endpoint.knows_metadata() {
        match into.endpoint.ask(Request::Inspect { folder: into.path.clone() }).await {
            Ok(Response::Contents { entries: 0, .. }) => return Ok(true),
            Ok(Response::Contents { copy_of: Some(source), .. }) if source == *name => return Ok(true),
            Ok(Response::Contents { entries, .. }) => count = Some(entries),
            Ok(_) => return Err(Fault::unexpected()),
            Err(fault) if fault.ends_the_copy() => return Err(fault),
            Err(_) => {}
        }
    }
    let (mut sources, _) = from.endpoint.list(&from.path, None, false).await?;
    let mut there = match into.endpoint.list(&into.path, None, false).await {
        Ok((entries, _)) => entries,
        Err(fault) if fault.cause == Cause::Lost => return Err(fault),
        Err(_) => {
            sources.truncate(SAMPLE);
            let paths: Vec<_> = sources.iter().filter_map(|source| into.path.join(&source.name).ok()).collect();
            join_all(paths.iter().map(|path| into.endpoint.stat(path, false))).await.into_iter().flatten().collect()
        }
    };
    there.retain(|entry| !entry.name.is_lost_and_found());
    Ok(resembles(&sources, &there, count.unwrap_or(there.len())))
}

/// For a copy that carries no mark. `count` is how many entries the destination has, of which `there` could be seen.
///
/// Half of the smaller folder must be in the other unchanged, or else the source must be able to bring all of the
/// destination up to date.
fn resembles(sources: &[Entry], there: &[Entry], count: usize) -> bool {
    let sources: BTreeMap<_, _> = sources.iter().map(|source| (&source.name, source)).collect();
    let pairs = || there.iter().filter_map(|it| Some((it, *sources.get(&it.name).filter(|by| by.kind == it.kind)?)));
    let is_folder = |entry: &Entry| entry.kind == Kind::Folder;
    let same =
        pairs().filter(|(it, source)| it.modified == source.modified && (is_folder(it) || it.size == source.size));
    let (same, older) = (same.count(), pairs().filter(|(it, by)| is_folder(it) || it.modified <= by.modified).count());
    same > 0 && 2 * same >= count.min(sources.len()) || older >= count
}
