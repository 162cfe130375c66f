//! What a release can do, so that releases can share a network.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// Something that the first release cannot do. It is used with a peer only if that peer lists it too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Feature {
    /// A client's port that falls in a rule's port range is not taken for the service's. Both ends classify every
    /// packet, so both must do it alike.
    PortRanges,
    /// A later revocation list can lift the revocation of a channel.
    RevokeUndo,
    /// Lost packets are asked for and sent again, on any channel, and each end reports its pace and queue.
    Repair,
    /// Small packets that wait together share one ESP packet.
    Pack,
    /// It takes and passes on the directory, the access rules and the CA bundle, and can follow a change of CA.
    Directory,
    /// It enforces the access rules.
    Access,
    /// It can be a further hub, links to every hub, and tells or hears which networks a hub has lost.
    Hubs,
    /// It makes direct links, and as a hub, brings their ends together.
    Mesh,
    /// It can give its LAN other addresses.
    Mapping,
    /// It can trust a company's CA, and follow a change to or from one.
    CompanyCa,
}

/// Features by their names on the wire, those of later releases included.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(pub BTreeSet<String>);

impl Features {
    /// All that this release has.
    pub fn supported() -> Self {
        Feature::VARIANTS.iter().copied().collect()
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.0.contains(<&str>::from(feature))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}

impl FromIterator<Feature> for Features {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        Self(features.into_iter().map(|feature| <&str>::from(feature).to_owned()).collect())
    }
}
