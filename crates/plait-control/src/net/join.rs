//! Enrolment's connection: one request from a site that has no certificate yet, and one answer.

use std::sync::Arc;

use plait_pki::{Grant, JoinRequest, no_server_name};
use plait_sys::happy_eyeballs::{interleave, race};
use rustls::ClientConfig;
use tokio_rustls::TlsConnector;

use super::{
    connect::{HANDSHAKE_TIMEOUT, connect, describe, within},
    resolve::look_up,
};
use crate::{
    message::{ALPN_JOIN, DenialCause, MAX_MESSAGE, Message},
    routing::Networks,
    settings::{PathSettings, Proxy},
};

#[derive(Debug, thiserror::Error)]
pub enum NotJoined {
    #[error("{0}")]
    Temporary(String),
    /// Other keys might be admitted.
    #[error("{0}")]
    Revoked(String),
    #[error("{0}")]
    Refused(String),
}

/// Asks the authority at `endpoint` to admit this site. `tls` is from [`plait_pki::join_client`], so the request leaves
/// only once the other end has proved that it is the authority.
///
/// A site that joins again may have `guarded` networks that cover the endpoint, and then needs the `mark` to pass them.
pub async fn join(
    endpoint: &str,
    proxy: Option<Proxy>,
    mut tls: ClientConfig,
    request: JoinRequest,
    guarded: &Networks,
    mark: Option<u32>,
) -> Result<Grant, NotJoined> {
    let path = PathSettings { endpoint: endpoint.to_owned(), proxy, ..PathSettings::default() };
    tls.alpn_protocols = vec![ALPN_JOIN.to_vec()];
    let (connector, request) = (TlsConnector::from(Arc::new(tls)), Message::Join { request });
    let hop = path.first_hop();
    let addresses = look_up(hop, || guarded.clone(), mark)
        .await
        .map_err(|error| NotJoined::Temporary(format!("cannot resolve {hop}: {error}")))?;
    // Only the winner is sent the request.
    let handshake = |address| {
        let (connector, path) = (&connector, &path);
        within(HANDSHAKE_TIMEOUT, async move {
            connector.connect(no_server_name(), connect(path, address, mark).await?).await
        })
    };
    let answer = async {
        let (_, mut tls) = race(&interleave(addresses), handshake).await?;
        request.write(&mut tls).await?;
        within(HANDSHAKE_TIMEOUT, Message::read(&mut tls, MAX_MESSAGE)).await
    };
    match answer.await {
        Ok(Message::Granted { grant }) => Ok(grant),
        Ok(Message::Denied { reason, cause }) => Err(match cause {
            Some(DenialCause::Revoked) => NotJoined::Revoked(reason.0),
            Some(DenialCause::Fault) => NotJoined::Temporary(reason.0),
            Some(DenialCause::Other) | None => NotJoined::Refused(reason.0),
        }),
        Ok(_) => Err(NotJoined::Temporary("an answer that this release does not understand".into())),
        Err(error) => Err(NotJoined::Temporary(describe(&error))),
    }
}
