//! Sets up the demo's two sites.

use anyhow::Result;
use plait_lab::{Pair, Site};

use super::print::say;

/// A change to a site's file before it starts.
type Edit<'a> = &'a dyn Fn(&Site) -> Result<()>;

/// Joins the two sites with the five commands that a user would type, showing each.
pub fn join(pair: &mut Pair, endpoint: &str, options: &str, prepare: [Edit; 2]) -> Result<()> {
    let show =
        |site: &Site, command: &str| say(format_args!("  {:7} plait {}", format!("{}$", site.name()), command.trim()));
    let Pair { cloud, office } = pair;
    show(cloud, &format!("init cloud --endpoint {endpoint} {options}"))?;
    cloud.init(endpoint, options)?;
    prepare[0](cloud)?;
    show(cloud, "up")?;
    cloud.up()?;
    show(cloud, "invite office")?;
    show(office, &format!("join TOKEN {options}"))?;
    cloud.admit(office, "", options)?;
    prepare[1](office)?;
    show(office, "up")?;
    office.up()?;
    office.wait()?;
    cloud.wait()
}
