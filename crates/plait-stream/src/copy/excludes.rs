//! `--exclude`.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::{Entry, Kind, RelativePath};

/// Patterns of what to leave out, read as .gitignore reads them: one with no `/` matches a name at any depth, one with
/// a `/` matches from the top of the copy, and one that ends in `/` matches only folders.
#[derive(Default)]
pub struct Excludes {
    anything: GlobSet,
    folders: GlobSet,
}

impl Excludes {
    pub fn new(patterns: &[String]) -> Result<Self, globset::Error> {
        let (mut anything, mut folders) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            let set = if pattern.ends_with('/') { &mut folders } else { &mut anything };
            let pattern = pattern.trim_end_matches('/');
            let glob = match pattern.contains('/') {
                true => pattern.trim_start_matches("./").trim_start_matches('/').to_owned(),
                false => format!("**/{pattern}"),
            };
            set.add(GlobBuilder::new(&glob).literal_separator(true).build()?);
        }
        Ok(Self { anything: anything.build()?, folders: folders.build()? })
    }

    pub(super) fn matches(&self, folder: &RelativePath, entry: &Entry) -> bool {
        folder.join(&entry.name).is_ok_and(|path| {
            self.anything.is_match(path.as_os_str())
                || entry.kind == Kind::Folder && self.folders.is_match(path.as_os_str())
        })
    }
}
