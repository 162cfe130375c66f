//! Enrolment's connection: one request from a site that has no certificate yet, and one answer.

use std::{io, sync::Arc};

use plait_pki::{Grant, JoinRequest, no_server_name};
use rustls::ClientConfig;
use tokio::{io::AsyncWriteExt, net::lookup_host};
use tokio_rustls::TlsConnector;

use super::{
    Control, Error,
    connect::{HANDSHAKE_LIMIT, connect, describe, within},
    link::Tls,
};
use crate::{
    keeper::Job,
    message::{ALPN_JOIN, MAX_FIRST_MESSAGE, MAX_MESSAGE, Message, invalid},
    node::denial,
    settings::{InvalidProxy, Way},
};

/// Asks the authority at `endpoint` to admit this site. `tls` is from [`plait_pki::join_client`], so the request leaves
/// only once the other end has proved that it is the authority. The error [is final](Error::is_final) if that said no.
pub async fn join(
    endpoint: &str,
    proxy: Option<&str>,
    mut tls: ClientConfig,
    request: JoinRequest,
) -> Result<Grant, Error> {
    let proxy = proxy.map(str::parse).transpose().map_err(|error: InvalidProxy| Error::lasting(error.to_string()))?;
    let way = Way { endpoint: endpoint.to_owned(), bind: None, proxy };
    tls.alpn_protocols = vec![ALPN_JOIN.to_vec()];
    let (connector, request) = (TlsConnector::from(Arc::new(tls)), Message::Join { request });
    let hop = way.first_hop();
    let addresses = lookup_host(hop).await.map_err(|error| Error::passing(format!("cannot resolve {hop}: {error}")))?;
    let mut faults = Vec::new();
    for address in addresses {
        let answer = within(HANDSHAKE_LIMIT, async {
            let mut tls = connector.connect(no_server_name(), connect(&way, address, None).await?).await?;
            request.write(&mut tls).await?;
            Message::read(&mut tls, MAX_MESSAGE).await
        });
        match answer.await {
            Ok(Message::Granted { grant }) => return Ok(grant),
            Ok(Message::Denied { reason }) => return Err(Error::lasting(reason.0)),
            Ok(_) => faults.push("an answer that this release does not understand".into()),
            Err(error) => faults.push(describe(&error)),
        }
    }
    Err(Error::passing(faults.join("; ")))
}

impl Control {
    pub(super) async fn enrol(&self, mut tls: Tls) -> io::Result<()> {
        let Message::Join { request } = Message::read(&mut tls, MAX_FIRST_MESSAGE).await? else {
            return Err(invalid("it did not ask to join"));
        };
        let report = self.keep(Job::Enrol(request)).await;
        let (answer, outcome) = match report.map(|report| report.grant) {
            Ok(grant) => (Message::Granted { grant: grant.expect("enrolment ends in a grant") }, Ok(())),
            Err(error) => {
                (Message::Denied { reason: denial(&error) }, Err(invalid(format!("it may not join: {error}"))))
            }
        };
        answer.write(&mut tls).await?;
        tls.shutdown().await?;
        outcome
    }
}
