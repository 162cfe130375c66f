//! The lab itself, with no Plait in it.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use plait_lab::{Bulk, Echo, Host, Link, Load, Probe, Queries, Shape, Signal, Switch, cable, eventually, lan, listen};

const B: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const MOMENT: Duration = Duration::from_millis(300);

fn linked(shape: Shape) -> Result<(Host, Host, Link)> {
    let (a, b) = (Host::new("a")?, Host::new("b")?);
    let link = Link::new("wan0", (&a, "192.0.2.1/24"), (&b, "192.0.2.2/24"), shape)?;
    Ok((a, b, link))
}

fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

#[test]
#[ignore = "needs root"]
fn traffic_crosses_a_switch_and_a_gateway() -> Result<()> {
    let (a, b, mut switch) = (Host::new("a")?, Host::new("b")?, Switch::new()?);
    switch.plug("wan0", (&a, "192.0.2.1/24"))?;
    switch.plug("wan0", (&b, "192.0.2.2/24"))?;
    let (desk, address) = (lan(&b, "10.1.0")?, Ipv4Addr::new(10, 1, 0, 9));
    let _echo = Echo::start(&desk, 7)?;
    assert!(!Probe::once(&a, (address, 7), 100)?);
    a.add_route("10.1.0.0/24", "192.0.2.2")?;
    eventually("the desk answers", || Probe::once(&a, (address, 7), 100))?;

    let bulk = Bulk::start_with(&a, &desk, (address, 80), Load { connections: 2, reverse: true, ..Load::default() })?;
    bulk.wait_for(1_000_000)?;
    assert!(bulk.finish()?.bytes <= b.sent_bytes("wan0")?);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn addresses_and_mtus_change() -> Result<()> {
    let (a, b) = (Host::new("a")?, Host::new("b")?);
    cable("wan0", (&a, "192.0.2.1/24"), (&b, "192.0.2.2/24"))?;
    let _echo = Echo::start(&b, 7)?;
    eventually("b answers", || Probe::once(&a, (B, 7), 1400))?;
    b.set_mtu("wan0", 1300)?;
    assert!(!Probe::once(&a, (B, 7), 1400)?);
    b.remove_address("wan0", "192.0.2.2/24")?;
    assert!(!Probe::once(&a, (B, 7), 100)?);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_link_delays_and_limits() -> Result<()> {
    let (a, b, _link) = linked(Shape::new().delay_ms(10).mbit(20))?;
    let _echo = Echo::start(&b, 7)?;
    let trips = Probe::start(&a, (B, 7))?.finish_after(MOMENT)?;
    trips.ensure_whole()?;
    assert!(trips.percentile(0)? >= Duration::from_millis(20));
    let queries = Queries::start(&a, (B, 5432).into(), &listen(&b, (B, 5432))?)?;
    assert!(queries.finish()?.percentile(0)? >= Duration::from_millis(20));
    let bulk = Bulk::start(&a, &b, (B, 80))?;
    bulk.wait_for(1_000_000)?;
    assert!(bulk.finish()?.mbit() < 20.0);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn each_direction_of_a_link_changes_by_itself() -> Result<()> {
    let (a, b, link) = linked(Shape::new())?;
    let _echo = Echo::start(&b, 7)?;
    link.set_backward(|shape| shape.loss = 1.0);
    assert!(!Probe::once(&a, (B, 7), 1400)?);
    eventually("b has answered", || Ok(b.sent_bytes("wan0")? > 1400))?;
    link.mend();
    link.set_forward(|shape| shape.duplicate = 1.0);
    let trips = Probe::start(&a, (B, 7))?.finish_after(MOMENT)?;
    assert!(trips.lost == 0 && trips.duplicates > 0, "{trips:?}");
    Ok(())
}

#[test]
fn a_changed_byte_is_noticed() -> Result<()> {
    use std::io::{Read, Write};
    let (relay, sink) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    let mut onward = TcpStream::connect(sink.local_addr()?)?;
    let bulk = Bulk::start_through(&Host::local("here")?, relay.local_addr()?, &sink, Load::default())?;
    let mut bytes = [0; 1000];
    let (mut incoming, _) = relay.accept()?;
    incoming.read_exact(&mut bytes)?;
    bytes[999] ^= 1;
    onward.write_all(&bytes)?;
    assert!(bulk.finish().unwrap_err().to_string().contains("corrupt"));
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn programs_run_inside_their_host() -> Result<()> {
    let (a, _b, _link) = linked(Shape::new())?;
    assert!(a.run(command(&["cat", "/proc/net/dev"]))?.contains("wan0"));
    let hosts = tempfile::NamedTempFile::new()?;
    fs::write(&hosts, "192.0.2.9 covered\n")?;
    a.cover("/etc/hosts", hosts.path())?;
    assert_eq!(a.run(command(&["cat", "/etc/hosts"]))?, "192.0.2.9 covered\n");
    assert!(!fs::read_to_string("/etc/hosts")?.contains("covered"));
    Ok(())
}

#[test]
fn a_program_reports_its_output_status_and_usage() -> Result<()> {
    let here = Host::local("here")?;
    assert_eq!(here.run_with_input(command(&["cat"]), "text")?, "text");
    assert_eq!(here.attempt(command(&["sh", "-c", "exit 3"]), "")?.status.code(), Some(3));
    let sleeper = here.spawn(command(&["sleep", "60"]))?;
    assert!(sleeper.usage()?.descriptors >= 3);
    assert!(sleeper.termination(MOMENT).is_none());
    assert_eq!(sleeper.stop(Signal::TERM)?.signal(), Some(Signal::TERM.as_raw()));
    assert!(sleeper.termination(Duration::ZERO).is_some_and(|ended| ended.elapsed >= MOMENT));
    let parent = here.spawn(command(&["sh", "-c", "sleep 60 & wait"]))?;
    eventually("its child is counted", || Ok(parent.usage()?.threads == 2))?;
    Ok(())
}

#[test]
fn a_program_dies_with_its_host() -> Result<()> {
    let mut orphan = Host::local("here")?.spawn_child(command(&["sleep", "60"]))?;
    eventually("the program is killed", || Ok(orphan.try_wait()?.is_some()))
}

#[test]
fn this_machines_network_is_left_alone() -> Result<()> {
    let here = Host::local("here")?;
    for refused in [here.sysctl("net.ipv4.no_such_key", "1"), here.set_mtu("no-such-device", 1400)] {
        assert!(refused.unwrap_err().to_string().contains("leaves alone"));
    }
    Ok(())
}
