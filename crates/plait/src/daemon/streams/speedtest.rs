//! Whose speed test this site serves, and on which channels.

use std::sync::Mutex;
use std::time::Duration;

use plait_core::policy::table::Table;
use plait_stream::open::{Refusal, Role};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::lock;

/// For a test that has just ended, whose last packets are still on their way.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

/// One test at a time. It lasts as long as its echo stream, which comes first.
#[derive(Default)]
pub struct Turns(Mutex<Option<Test>>);

#[derive(Clone)]
struct Test {
    peer: String,
    ended: CancellationToken,
}

/// One stream's part in a test.
pub struct Turn {
    pub ended: CancellationToken,
    _echo: Option<DropGuard>,
}

impl Turns {
    /// A peer's new test replaces its own earlier one.
    pub async fn take(&self, peer: &str, role: Role) -> Result<Turn, Refusal> {
        let others = lock(&self.0).clone().filter(|test| test.peer != peer);
        if let Some(test) = others {
            _ = tokio::time::timeout(TURN_TIMEOUT, test.ended.cancelled()).await;
        }
        let mut current = lock(&self.0);
        match (current.clone().filter(|test| !test.ended.is_cancelled()), role) {
            (Some(test), _) if test.peer != peer => Err(Refusal::temporary("another site's speed test is running")),
            (earlier, Role::Echo) => {
                earlier.inspect(|test| test.ended.cancel());
                let ended =
                    current.insert(Test { peer: peer.to_owned(), ended: CancellationToken::new() }).ended.clone();
                Ok(Turn { _echo: Some(ended.clone().drop_guard()), ended })
            }
            (Some(test), _) => Ok(Turn { ended: test.ended, _echo: None }),
            (None, _) => Err(Refusal::temporary("the speed test has ended")),
        }
    }
}

/// For a peer that `speedtest` does not name: its load may come before no other channel's traffic.
pub fn check_channel(table: &Table, channel: &str, peer: &str) -> Result<(), Refusal> {
    let last = table.channels().iter().max_by_key(|channel| channel.priority).expect("a table has a channel");
    if table.channel(channel).is_some_and(|tested| tested.priority == last.priority) {
        return Ok(());
    }
    Err(Refusal::permanent(format_args!(
        "a speed test on {channel} would hold up {0}: test with --channel {0}, or add \"{peer}\" to `speedtest` \
         under [site] on the other site",
        last.name
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_test_runs_at_a_time_and_its_load_ends_with_it() {
        let turns = Turns::default();
        assert!(turns.take("north", Role::Source).await.is_err());
        let echo = turns.take("north", Role::Echo).await.unwrap();
        let load = turns.take("north", Role::Source).await.unwrap();
        assert!(turns.take("south", Role::Echo).await.is_err());
        assert!(!load.ended.is_cancelled());

        let again = turns.take("north", Role::Echo).await.unwrap();
        drop(echo);
        assert!(load.ended.is_cancelled() && !again.ended.is_cancelled());
        drop(again);
        assert!(turns.take("south", Role::Echo).await.is_ok());
    }
}
