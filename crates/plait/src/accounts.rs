//! The host's local accounts.

use std::fs;

pub struct Account {
    pub name: String,
    pub user: u32,
    pub group: u32,
}

pub fn find(wanted: impl Fn(&Account) -> bool) -> Option<Account> {
    let parse = |line: &str| {
        let [name, _, user, group, ..] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        Some(Account { name: name.into(), user: user.parse().ok()?, group: group.parse().ok()? })
    };
    fs::read_to_string("/etc/passwd").ok()?.lines().filter_map(parse).find(wanted)
}

/// The number stands in for a name that only a directory service knows.
pub fn name_of(user: u32) -> String {
    find(|account| account.user == user).map_or_else(|| user.to_string(), |account| account.name)
}
