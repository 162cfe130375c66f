//! How these commands name a peer's files, and reach them through the running site.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use plait_stream::copy::{Dial, Location, PartialKey, Progress, RelativePath, Remote};
use plait_stream::open::{self, LocalRequest, Purpose, Refusal};
use plait_stream::{Duplex, frame};
use tokio::net::UnixStream;

use crate::Global;
use crate::api::Client;
use crate::failure::usage;

/// `SITE:SHARE/PATH`. The share is empty in `SITE:`.
pub struct Address {
    pub site: String,
    pub share: String,
    path: RelativePath,
    ends_in_slash: bool,
}

impl Address {
    /// `None` for a local path: one with no colon, or with something before it that is no site's name, such as `./`.
    pub fn parse(text: &OsStr) -> anyhow::Result<Option<Self>> {
        let Some((site, rest)) = split(text.as_bytes(), b':') else { return Ok(None) };
        let Ok(site) = String::from_utf8_lossy(site).parse::<plait_pki::Name>() else { return Ok(None) };
        let (share, path) = split(rest, b'/').unwrap_or((rest, b""));
        let refuse = |problem| usage(format_args!("{}: {problem}", text.display()));
        if share.is_empty() && !path.is_empty() {
            return Err(refuse("a peer's files are written SITE:SHARE/PATH".to_owned()));
        }
        Ok(Some(Self {
            site: site.to_string(),
            share: String::from_utf8_lossy(share).into_owned(),
            path: RelativePath::parse(path).map_err(|problem| refuse(format!("{problem} inside a share")))?,
            ends_in_slash: rest.ends_with(b"/") || rest.ends_with(b"/."),
        }))
    }
}

fn split(bytes: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|&byte| byte == at).map(|index| (&bytes[..index], &bytes[index + 1..]))
}

/// The daemon of the running site.
#[derive(Clone)]
pub struct Daemon {
    client: Client,
    /// A site that was running and is gone may be restarting; one that never answered is not waited for.
    seen: Arc<AtomicBool>,
}

impl Daemon {
    pub fn new(global: &Global) -> anyhow::Result<Self> {
        Ok(Self { client: Client::new(global.folder()?.socket()), seen: Arc::default() })
    }

    pub async fn ask(&self, request: &LocalRequest) -> Result<UnixStream, Refusal> {
        let client = self.client.clone();
        let connect = async {
            let socket = tokio::task::spawn_blocking(move || client.stream()).await??;
            socket.set_nonblocking(true)?;
            anyhow::Ok(UnixStream::from_std(socket)?)
        };
        let failed =
            |error| Refusal { temporary: self.seen.load(Relaxed), ..Refusal::permanent(format_args!("{error:#}")) };
        let mut socket = connect.await.map_err(failed)?;
        self.seen.store(true, Relaxed);
        open::ask(&mut socket, request, &[]).await?;
        Ok(socket)
    }

    pub async fn partial_key(&self) -> anyhow::Result<PartialKey> {
        Ok(PartialKey(frame::receive(&mut self.ask(&LocalRequest::PartialKey).await?, open::TIMEOUT).await?))
    }

    /// Shares the streams of any of `known` that is in the same share.
    pub fn locate(
        &self,
        address: Address,
        known: &[Location],
        retry_timeout: Duration,
        progress: &Arc<Progress>,
    ) -> Location {
        let Address { site, share, path, ends_in_slash } = address;
        let same = known.iter().find_map(|location| match location {
            Location::Remote { remote, site: s, share: h, .. } if (s, h) == (&site, &share) => Some(remote.clone()),
            _ => None,
        });
        let remote = same.unwrap_or_else(|| Remote::new(self.dial(&site, &share), retry_timeout, progress.clone()));
        Location::Remote { remote, site, share, path, ends_in_slash }
    }

    fn dial(&self, peer: &str, share: &str) -> Dial {
        let request = LocalRequest::Stream { peer: peer.into(), purpose: Purpose::Share(share.into()), channel: None };
        let shared = Arc::new((self.clone(), request));
        Arc::new(move || {
            let shared = shared.clone();
            Box::pin(async move { Ok(Box::new(shared.0.ask(&shared.1).await?) as Box<dyn Duplex>) })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_makes_an_address_only_after_a_sites_name() {
        let parse = |text: &str| Address::parse(text.as_ref());
        for local in ["notes", "./a:b", "/srv/a:b", ":x", "a b:c"] {
            assert!(parse(local).unwrap().is_none(), "{local}");
        }
        let found = parse("cloud:backups/a:b/c/").unwrap().unwrap();
        assert_eq!((&*found.site, &*found.share, &*found.path.to_string()), ("cloud", "backups", "a:b/c"));
        assert!(found.ends_in_slash && parse("cloud:backups/../x").is_err() && parse("cloud:/etc").is_err());
    }
}
