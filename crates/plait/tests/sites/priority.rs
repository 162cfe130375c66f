//! What matters goes first. The link is so slow, and its buffer so deep, that a loaded machine cannot blur the outcome.

use std::time::Duration;

use anyhow::Result;
use plait_lab::{Bulk, CLOUD, Echo, Link, Load, Pair, Probe, Shape, eventually};

use crate::fixtures::*;

const LINK: Shape = Shape::new().mbit(10).delay_ms(5).buffer_ms(2000);

fn running(rate: &str) -> Result<(Pair, Link)> {
    let (mut pair, link) = linked(LINK)?;
    pair.office.set("peer.cloud.path.main", &format!("rate = '{rate}'"))?;
    pair.up()?;
    Ok((pair, link))
}

/// 20 Mbit/s on `data`, which never backs off.
fn flood(pair: &Pair) -> Result<Probe> {
    Probe::start_with(&pair.office.host, (CLOUD, 9), Duration::from_micros(500), 1250)
}

fn ops_stays_quick(pair: &Pair) -> Result<()> {
    let _echo = Echo::start(&pair.cloud.host, DNS)?;
    eventually("ops passes the bulk", || {
        let trips = Probe::start(&pair.office.host, (CLOUD, DNS))?.finish_after(2 * MOMENT)?;
        Ok(trips.lost == 0 && trips.percentile(50)? < Duration::from_millis(50))
    })
}

#[test]
fn ops_passes_a_flood_at_a_stated_rate() -> Result<()> {
    require!(root);
    let (pair, _link) = running("9mbit")?;
    let _flood = flood(&pair)?;
    until(&pair.office, "the flood queues in Plait", |peer| {
        let data = peer.channel("data")?;
        Ok(data.limited_by == "path" && data.queue_ms > 0.0 && peer.drops("queue") > 0)
    })?;
    ops_stays_quick(&pair)
}

#[test]
fn the_rate_is_found_in_each_direction_and_followed() -> Result<()> {
    require!(root);
    let (pair, link) = running("auto")?;
    link.set_backward(|shape| shape.rate = Some(5_000_000));
    let paces_at = |site, mbit: u64| {
        let near = mbit * 800_000..mbit * 1_100_000;
        until(site, &format!("a pace near {mbit} Mbit/s"), |peer| {
            Ok(peer.path("main")?.rate_bps.is_some_and(|rate| near.contains(&rate)))
        })
    };
    let _up = upload(&pair, DATA, 2)?;
    let _down = Bulk::start_with(
        &pair.office.host,
        &pair.cloud.host,
        (CLOUD, DATA),
        Load { reverse: true, ..Load::default() },
    )?;
    paces_at(&pair.office, 10)?;
    paces_at(&pair.cloud, 5)?;
    ops_stays_quick(&pair)?;
    link.set_forward(|shape| shape.rate = Some(4_000_000));
    paces_at(&pair.office, 4)?;
    link.set_forward(|shape| shape.rate = Some(8_000_000));
    paces_at(&pair.office, 8).map(drop)
}

#[test]
fn the_higher_priority_takes_the_link_and_the_lower_survives() -> Result<()> {
    require!(root);
    let (pair, _link) = running("9mbit")?;
    let (data, sync) = (upload(&pair, DATA, 1)?, upload(&pair, SYNC, 4)?);
    until(&pair.office, "data gives way", |peer| Ok(peer.channel("data")?.limited_by == "priority"))?;
    eventually("sync gets five times as much, and data something", || {
        let before = data.received();
        let (sync, data) = (sync.measure(2 * MOMENT).bytes, data.received() - before);
        Ok(data > 0 && sync > 5 * data)
    })
}

#[test]
fn max_rate_holds_on_an_empty_link() -> Result<()> {
    require!(root);
    let mut pair = cabled()?;
    pair.cloud.set("channel.data", "max_rate = '4mbit'")?;
    pair.up()?;
    let bulk = upload(&pair, DATA, 1)?;
    until(&pair.office, "the ceiling is named", |peer| Ok(peer.channel("data")?.limited_by == "max_rate"))?;
    bulk.wait_for(MEGABYTE / 2)?;
    assert!(bulk.finish()?.mbit() < 4.0);
    Ok(())
}

#[test]
fn a_channels_outer_packets_carry_its_dscp() -> Result<()> {
    require!(root);
    let mut pair = cabled()?;
    pair.cloud.set("channel.ops", "dscp = 46")?;
    pair.up()?;
    for (port, dscp) in [(DNS, 46), (ECHO, 0)] {
        let (_echo, mut capture) = (Echo::start(&pair.cloud.host, port)?, Capture::start(&pair.cloud.host)?);
        eventually("an answer", || Probe::once(&pair.office.host, (CLOUD, port), 777))?;
        let marks = capture.take().into_iter().filter(|datagram| (830..850).contains(&datagram.payload.len()));
        assert_eq!(marks.map(|datagram| datagram.dscp).next_back(), Some(dscp));
    }
    Ok(())
}
