//! The server names under which a peer's streams come in. They tell an onlooker neither the site nor the channel.

use std::sync::Arc;

use aws_lc_rs::hmac;
use plait_core::{
    api::handover::{Damaged, Reader, Secret, Writer},
    policy::{route::PeerId, table::Table},
};
use zeroize::Zeroizing;

use super::local::LocalSite;

/// A peer's labels: one for each channel, under the last two links, since a stream may set out as a link is replaced.
#[derive(Default)]
pub(super) struct Labels {
    /// Newest first.
    secrets: Vec<Zeroizing<[u8; 32]>>,
    /// The table that `listed` was made for.
    table: Option<Arc<Table>>,
    listed: Vec<String>,
}

impl Labels {
    pub fn handle_link(&mut self, secret: &Zeroizing<[u8; 32]>) {
        self.secrets.insert(0, secret.clone());
        self.secrets.truncate(2);
        self.table = None;
    }

    pub fn advance(&mut self, peer: PeerId, site: &mut LocalSite) {
        let Some(table) = site.table.clone().filter(|table| self.table.as_ref() != Some(table)) else { return };
        self.clear(site);
        for (secret, channel) in
            self.secrets.iter().flat_map(|secret| table.channels().iter().map(move |c| (secret, c)))
        {
            let label = label(secret, &channel.name);
            site.labels.insert(label.clone(), (peer, channel.name.clone()));
            self.listed.push(label);
        }
        self.table = Some(table);
    }

    /// The label to dial under, once there has been a link.
    pub fn newest(&self, channel: &str) -> Option<String> {
        self.secrets.first().map(|secret| label(secret, channel))
    }

    pub fn clear(&mut self, site: &mut LocalSite) {
        self.listed.drain(..).for_each(|label| drop(site.labels.remove(&label)));
    }

    pub fn export(&self, writer: &mut Writer) -> Vec<Secret> {
        self.secrets.iter().map(|secret| writer.secret(&**secret)).collect()
    }

    pub fn import(&mut self, secrets: &[Secret], reader: &Reader<'_>) -> Result<(), Damaged> {
        for secret in secrets.iter().rev() {
            self.handle_link(&Zeroizing::new(reader.secret(*secret)?.try_into().or(Err(Damaged("link secret")))?));
        }
        Ok(())
    }
}

/// It starts with a letter, so that it is a host name whatever its digits.
fn label(secret: &[u8; 32], channel: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), format!("plait stream {channel}").as_bytes());
    format!("s{}", hex::encode(&tag.as_ref()[..16]))
}
