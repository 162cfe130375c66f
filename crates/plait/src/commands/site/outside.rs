//! Writes the uplink's network to `outside`, when a command gives a peer a route that covers it.

use plait_control::routing::{Guards, Routing};

use crate::config::edit::{Draft, FileLock};
use crate::daemon::settings;
use crate::guard;
use crate::show;

/// `guards` are the site's before the change. What they had captured already stays so: it may be a hostile lease.
pub fn spare_uplinks(draft: &mut Draft, lock: &FileLock, guards: Guards) -> anyhow::Result<Option<String>> {
    let config = lock.check(&draft.text())?;
    let Some(interface) = &config.site.interface else { return Ok(None) };
    let (routing, (host, _)) =
        (Routing::at_rest(&settings::settings(&config), &Default::default()), guard::survey(interface)?);
    let (inherited, guarded) = (guards.inherited(), guards.guarded());
    let (_, mut captured) = guard::foresee(guards, &routing, &host);
    captured.retain(|network| !guarded.covers(*network));
    if captured.is_empty() {
        return Ok(None);
    }
    draft.set_networks("outside", &[config.site.outside.unwrap_or(inherited), captured.clone()].concat());
    Ok(Some(format!(
        "A peer's route covers the uplink's own network, so {} is now in `outside`: it never goes through the tunnel.",
        show::list(captured)
    )))
}
