//! The authority's questions about a member, and the member's answers. They travel as requests on the link.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use futures_util::future::join_all;
use plait_core::text::{excerpt, printable};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, Semaphore},
    task::spawn_blocking,
    time::{Instant, timeout, timeout_at},
};

use super::state::Daemon;
use crate::{
    api::{Inspected, MemberStatus, Status, Topic},
    commands::operate::doctor,
    config::no_such,
    failure::usage,
    secrets,
};

/// Below the link's own limit, and a command's.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// For all members together.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ASKING: usize = 64;
const MAX_ANSWERING: usize = 4;
/// In bytes of JSON, and well within a message of the link's.
const MAX_ANSWER: usize = 4 << 20;
/// Of each member's.
const MAX_FAULTS: usize = 8;

pub struct Inspections {
    asking: Semaphore,
    surveying: Mutex<()>,
    answering: Arc<Semaphore>,
}

#[derive(Serialize, Deserialize)]
struct Question {
    inspect: Topic,
}

/// A release that does not know the question gives neither.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Inspected(Value),
    Declined(String),
}

impl Default for Inspections {
    fn default() -> Self {
        let (asking, answering) = (Semaphore::new(MAX_ASKING), Arc::new(Semaphore::new(MAX_ANSWERING)));
        Self { asking, surveying: Mutex::new(()), answering }
    }
}

/// The topic, if a peer's request is one of these.
pub fn topic(request: &Value) -> Option<Topic> {
    Question::deserialize(request).ok().map(|question| question.inspect)
}

impl Daemon {
    pub async fn inspect(&self, site: &str, topic: Topic) -> Result<Inspected> {
        self.require_authority()?;
        if !self.control.has_peer(site) {
            return Err(usage(no_such("site", site, self.control.routing().peers.keys().map(String::as_str))));
        }
        let _turn = self.inspections.asking.try_acquire().map_err(|_| anyhow!("{MAX_ASKING} questions are open"))?;
        let answer = self.ask(site, topic, Instant::now() + ANSWER_TIMEOUT).await;
        Ok(answer.map_or_else(Inspected::Unanswered, Inspected::Answered))
    }

    /// Asks every member that is linked at once, so that those that hang cost no more than one does.
    pub async fn survey(&self) -> Result<BTreeMap<String, MemberStatus>> {
        self.require_authority()?;
        let _turn = self.inspections.surveying.lock().await;
        let (report, deadline) = (self.control.report(), Instant::now() + SURVEY_TIMEOUT);
        let contacts = &self.contacts.update(&report);
        let members = report.peers.into_iter().map(|peer| async move {
            let faults = match peer.linked && !peer.revoked {
                true => Some(self.ask(&peer.name, Topic::Faults, deadline).await.and_then(read_faults)),
                false => None,
            };
            let (faults, unanswered) = match faults {
                Some(Ok(faults)) => (Some(faults), None),
                Some(Err(why)) => (None, Some(why)),
                None => (None, peer.last_error.map(|why| excerpt(&why.message))),
            };
            let contact = contacts.members.get(&peer.name).cloned().unwrap_or_default();
            (peer.name, MemberStatus { contact, faults, unanswered })
        });
        Ok(join_all(members).await.into_iter().collect())
    }

    fn require_authority(&self) -> Result<()> {
        let authority = &self.authority;
        ensure!(self.is_authority(), "only the authority may ask about another site: run this on {authority}");
        Ok(())
    }

    async fn ask(&self, site: &str, inspect: Topic, deadline: Instant) -> Result<Value, String> {
        match timeout_at(deadline, self.control.request(site, json!(Question { inspect }))).await {
            Ok(Ok(reply)) => read_reply(site, reply),
            Ok(Err(unavailable)) => Err(format!("cannot ask {site}: {}", excerpt(&unavailable.to_string()))),
            Err(_) => Err(format!("{site} does not answer")),
        }
    }

    /// `peer` is the name in the certificate that the link was made with.
    pub async fn answer_inspection(self: Arc<Self>, peer: &str, topic: Topic) -> Value {
        let answer = if self.authority == *peer && !self.is_authority() {
            timeout(ANSWER_TIMEOUT, self.examine(topic)).await.unwrap_or(Err("it took too long".into()))
        } else {
            tracing::debug!(
                event = "inspection_refused",
                peer,
                "a site that is not the authority asked about this one"
            );
            Err("only the authority may ask".into())
        };
        json!(answer.map_or_else(Reply::Declined, Reply::Inspected))
    }

    async fn examine(self: Arc<Self>, topic: Topic) -> Result<Value, String> {
        let turn = self.inspections.answering.clone().acquire_owned().await;
        let status = self.status().await;
        let mut answer = match topic {
            Topic::Status => json!(status),
            Topic::Faults => json!(faults(&status)),
            // The turn goes with the work, which a timeout cannot stop.
            Topic::Doctor => spawn_blocking(move || (json!(doctor::for_authority(&self.folder, status)), turn).0)
                .await
                .map_err(|_| "its checks failed")?,
            Topic::Unknown => return Err("its release does not know this question; upgrade it".into()),
        };
        map_texts(&mut answer, &secrets::hide);
        let fits = answer.to_string().len() <= MAX_ANSWER;
        fits.then_some(answer).ok_or_else(|| format!("its answer is larger than {} MiB", MAX_ANSWER >> 20))
    }
}

fn faults(status: &Status) -> Vec<String> {
    let failing = status.peers.iter().filter(|peer| !peer.revoked).flat_map(|peer| {
        let down = peer.paths.iter().filter(|path| peer.up && !path.up);
        let down = down.map(|path| format!("path {} to {} is down", path.name, peer.name));
        peer.fault().map(|what| format!("the tunnel to {what} is down")).into_iter().chain(down)
    });
    status.warnings.iter().map(|warning| warning.message.clone()).chain(failing).take(MAX_FAULTS).collect()
}

fn read_reply(site: &str, reply: Value) -> Result<Value, String> {
    match serde_json::from_value(reply) {
        Ok(Reply::Inspected(mut answer)) => {
            map_texts(&mut answer, &printable);
            Ok(answer)
        }
        Ok(Reply::Declined(why)) => Err(format!("{site} declines to answer: {}", excerpt(&why))),
        Err(_) => Err(format!("{site} runs a release that cannot be asked; upgrade it")),
    }
}

fn read_faults(answer: Value) -> Result<Vec<String>, String> {
    let faults = Vec::<String>::deserialize(answer).map_err(|_| "its answer is malformed")?;
    Ok(faults.iter().take(MAX_FAULTS).map(|fault| excerpt(fault)).collect())
}

fn map_texts(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| map_texts(item, change)),
        Value::Object(table) => {
            table.values_mut().for_each(|item| map_texts(item, change));
            *table = std::mem::take(table).into_iter().map(|(key, item)| (change(&key), item)).collect();
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_members_text_cannot_steer_a_terminal_or_fill_a_table() {
        let answer = read_reply("north", json!({"inspected": {"a\u{1b}": [{"site": "\u{1b}[2J\u{9b}\n"}]}})).unwrap();
        assert_eq!(answer, json!({"a\\u{1b}": [{"site": "\\u{1b}[2J\\u{9b}\\n"}]}));
        assert_eq!(read_reply("north", json!({"declined": "no\u{7}"})).unwrap_err(), "north declines to answer: no");
        let faults = read_faults(json!(vec!["x".repeat(9999); 99])).unwrap();
        assert!(faults.len() == MAX_FAULTS && faults[0].len() < 999);
    }

    #[test]
    fn releases_that_differ_tell_each_other_so() {
        let refusal = plait_stream::open::Refusal::permanent("this release of Plait does not understand the request");
        assert!(read_reply("north", json!({"refused": refusal})).unwrap_err().contains("upgrade it"));
        assert_eq!((topic(&json!({"inspect": "later"})), topic(&json!("shares"))), (Some(Topic::Unknown), None));
    }
}
