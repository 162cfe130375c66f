//! The side that takes over.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use plait_control::{
    KeyLog,
    node::handover::{
        New, Note, Outcome,
        format::{FORMAT, Use},
    },
};
use plait_core::{api::handover::Reader, policy::route::PeerId};
use plait_crypto::Engine;
use plait_data::Frozen;

use super::{Connection, Inherited, connection::Frame, instant_of, settle_soon};
use crate::{
    config::Config,
    daemon::{socket::Socket, state::Parts},
    folder::Folder,
};

/// Longer than any of the old process's own limits.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const DONE_TIMEOUT: Duration = Duration::from_secs(3);

/// All that was made of the `Site` note.
struct Prepared {
    parts: Parts,
    inherited: Inherited,
    peers: BTreeMap<String, PeerId>,
}

/// Returns with both planes running, or `None` if the old process has died too early. It blocks its thread.
pub async fn take_over(
    mut connection: Connection,
    folder: &Folder,
    config: &Config,
    engine: &Engine,
    key_log: Option<KeyLog>,
) -> Result<Option<(Parts, [Socket; 2])>> {
    let mut step = New::Begin;
    let Some(site) = exchange(&mut connection, &mut step, Note::Begin(vec![FORMAT]))? else { return Ok(None) };
    let prepared = prepare(site, folder, config, engine, key_log).await;
    let (mut prepared, mut frozen) = prepared.inspect_err(|error| _ = connection.abort(&format!("{error:#}")))?;

    let Some(mut traffic) = exchange(&mut connection, &mut step, Note::Ready)? else { return Ok(None) };
    let imported = import(&mut traffic, &prepared, &mut frozen);
    let queued = imported.inspect_err(|error| _ = connection.abort(&format!("{error:#}")))?;

    exchange(&mut connection, &mut step, Note::Imported)?;
    assert_eq!(step, New::Serve, "nothing is sealed without the old process's leave");
    prepared.parts.control.resume();
    frozen.start(queued);

    exchange(&mut connection, &mut step, Note::Serving)?;
    settle_soon(prepared.parts.plane.clone());
    let mut adopt = |purpose, path| match prepared.inherited.take_all(&purpose).pop() {
        Some(file) => Ok(Socket::adopt(file, path)?),
        None => Socket::bind(path),
    };
    let sockets = [adopt(Use::Commands, folder.socket())?, adopt(Use::Takeovers, folder.takeover_socket())?];
    Ok(Some((prepared.parts, sockets)))
}

/// Ends a step, and waits for the next. Returns the frame that began it, if one did; an error means to give up.
fn exchange(connection: &mut Connection, step: &mut New, note: Note) -> Result<Option<Frame>> {
    // If this fails, what the old process wrote before it closed says why.
    _ = connection.say(&note);
    let answer = connection.receive(if *step == New::Serve { DONE_TIMEOUT } else { ANSWER_TIMEOUT });
    *step = step.next(answer.as_ref().map_or_else(|silence| silence.outcome(), |frame| Outcome::Heard(&frame.note)));
    match (*step, answer) {
        (New::GiveUp, Ok(Frame { note: Note::Abort(reason), .. })) => {
            bail!("the running process keeps serving: {reason}")
        }
        (New::GiveUp, Ok(_)) => bail!("cannot take over: the running process spoke out of turn"),
        (New::GiveUp, Err(silence)) => Err(anyhow!(silence).context("cannot take over")),
        (_, answer) => Ok(answer.inspect_err(|silence| tracing::warn!("during the takeover, {silence}")).ok()),
    }
}

async fn prepare(
    Frame { note, annex, mut files }: Frame,
    folder: &Folder,
    config: &Config,
    engine: &Engine,
    key_log: Option<KeyLog>,
) -> Result<(Prepared, Frozen)> {
    let Note::Site(site) = note else { bail!("the running process did not describe the site") };
    let mut inherited = Inherited::new(&site.host, &mut files);
    let lock = inherited.take_all(&Use::Lock).pop().context("the running process did not hand over the lock")?;
    let (mut parts, mut frozen) = Parts::make(folder, config, engine, key_log, &mut inherited).await?;
    parts.holdings.add(Use::Lock, lock)?;
    let groundwork = parts.control.import(&site.node, &mut Reader::new(&annex, instant_of(site.clock_nanos)))?;
    groundwork.commands.into_iter().for_each(|command| frozen.apply(command));
    Ok((Prepared { parts, inherited, peers: groundwork.peers }, frozen))
}

/// Returns the packets that were queued.
fn import<'a>(
    Frame { note, annex, files }: &'a mut Frame,
    prepared: &Prepared,
    frozen: &mut Frozen,
) -> Result<&'a [u8]> {
    let Note::Traffic(traffic) = note else { bail!("the running process did not hand over its keys") };
    let mut reader = Reader::new(annex, instant_of(traffic.clock_nanos));
    frozen.import(&traffic.tunnel, &|name| prepared.peers.get(name).copied(), &mut reader, files)?;
    frozen.import_listeners(traffic.listen, &traffic.listeners, files)?;
    Ok(reader.bytes(traffic.tunnel.queued)?)
}
