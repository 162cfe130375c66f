//! The screen: graphs, the peers, the chosen peer's paths and channels, and the heaviest flows.

use plait_core::text::printable;
use plait_core::wire::headers::{ICMP, ICMPV6, TCP, UDP};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, RenderDirection, Row, Sparkline, Table, TableState};

use super::model::Model;
use crate::api::PeerStatus;
use crate::show;

const MAX_PEER_ROWS: usize = 8;
/// A rate's column is this wide whatever it holds, so that the others stay in place.
const RATE_WIDTH: usize = "99.9 Mbit/s".len();

pub fn draw(frame: &mut Frame, model: &Model) {
    let peers = &model.status.peers;
    let chosen = peers.get(model.selected);
    let height = |rows: usize| Length(if rows == 0 { 0 } else { rows as u16 + 2 });
    let [title, body] = frame.area().layout(&Layout::vertical([Length(1), Fill(1)]));
    let [graphs, peer_area, path_area, channel_area, flow_area] = body.layout(&Layout::vertical([
        Length(if frame.area().height >= 20 { 4 } else { 0 }),
        height(peers.len().min(MAX_PEER_ROWS).min(usize::from(frame.area().height / 6))),
        height(chosen.map_or(0, |peer| peer.paths.len())),
        height(chosen.map_or(0, |peer| peer.channels.len())),
        Fill(1),
    ]));
    frame.render_widget(headline(model), title);
    for (direction, area) in graphs.layout::<2>(&Layout::horizontal([Fill(1); 2]).spacing(2)).into_iter().enumerate() {
        graph(frame, area, model, direction);
    }
    let mut selection = TableState::new().with_selected(Some(model.selected).filter(|_| peers.len() > 1));
    frame.render_stateful_widget(
        peer_table(model).row_highlight_style(Style::new().reversed()),
        peer_area,
        &mut selection,
    );
    if let Some(peer) = chosen {
        frame.render_widget(path_table(peer), path_area);
        frame.render_widget(channel_table(model, peer), channel_area);
    }
    frame.render_widget(flow_table(model), flow_area);
}

fn headline(model: &Model) -> Line<'static> {
    let status = &model.status;
    let up = status.peers.iter().filter(|peer| peer.up).count();
    let note = match (&model.error, status.warnings.first()) {
        (Some(error), _) => error.to_string().red().bold(),
        (None, Some(warning)) => printable(&warning.message).yellow(),
        (None, None) if status.peers.len() > 1 => "arrows choose a peer, q quits".dim(),
        (None, None) => "q quits".dim(),
    };
    Line::from(vec![status.site.clone().bold(), format!("  {up} of {} peers up  ", status.peers.len()).into(), note])
}

fn graph(frame: &mut Frame, area: Rect, model: &Model, direction: usize) {
    let rates: Vec<_> = model.history.iter().take(area.width.into()).map(|rates| rates[direction] as u64).collect();
    let [now, peak] = [rates.first(), rates.iter().max()].map(|rate| show::rate(*rate.unwrap_or(&0) as f64));
    let title = format!("{} {now}, peak {peak}", ["out", "in"][direction]);
    let graph = Sparkline::default().data(&rates).direction(RenderDirection::RightToLeft).cyan();
    frame.render_widget(graph.block(Block::new().title(title)), area);
}

fn peer_table(model: &Model) -> Table<'static> {
    let rows = model.status.peers.iter().map(|peer| {
        let [out, back] = model.peer_rates(peer).map(rate);
        let rtt = show::delay(peer.paths.iter().filter(|path| path.up).find_map(|path| path.rtt_ms));
        let note = peer.last_error.clone().filter(|_| !peer.up).unwrap_or_default();
        (peer.up, [peer.name.clone(), show::peer_state(peer).into(), out, back, rtt, note])
    });
    table(["PEER", "STATE", "OUT", "IN", "RTT", ""], rows)
}

fn path_table(peer: &PeerStatus) -> Table<'static> {
    let rows = peer.paths.iter().map(|path| {
        let state = if path.up { &path.transport.to_string() } else { "down" };
        let [rtt, out, back] = [path.rtt_ms, Some(path.tx_delay_ms), Some(path.rx_delay_ms)].map(show::delay);
        let (pace, far) = (show::pace(path.rate_bps, path.pacing), show::far_side(path).unwrap_or_default());
        let row = [path.name.clone(), state.into(), rtt, out, back, show::loss(path), path.mtu.to_string(), pace, far];
        (path.up && path.degraded.is_none(), row)
    });
    table(["PATH", "STATE", "RTT", "QUEUE OUT", "QUEUE IN", "LOSS", "MTU", "PACE", "PEER'S PACE"], rows)
}

fn channel_table(model: &Model, peer: &PeerStatus) -> Table<'static> {
    let rows = peer.channels.iter().map(|channel| &channel.state).map(|channel| {
        let [out, back] = model.channel_rates(&peer.name, &channel.name).map(rate);
        let paths = if channel.up { show::list(&channel.active_paths) } else { "down".into() };
        let (priority, drops) = (channel.priority.to_string(), channel.drops.values().sum::<u64>().to_string());
        (channel.up, [channel.name.clone(), priority, out, back, paths, drops, show::queue(channel)])
    });
    table(["CHANNEL", "PRIORITY", "OUT", "IN", "PATHS", "DROPS", "QUEUE"], rows)
}

fn flow_table(model: &Model) -> Table<'static> {
    let rows = model.flows.iter().map(|flow| {
        let (from, to) = (flow.source, flow.destination);
        let name = match flow.protocol {
            TCP => format!("tcp {from} > {to}"),
            UDP => format!("udp {from} > {to}"),
            ICMP | ICMPV6 => format!("icmp {} > {}", from.ip(), to.ip()),
            other => format!("proto/{other} {} > {}", from.ip(), to.ip()),
        };
        (true, [name, flow.channel.clone(), rate(model.flow_rate(flow)), show::bytes(flow.bytes)])
    });
    table(["FLOW", "CHANNEL", "RATE", "TOTAL"], rows)
}

fn rate(bits_per_second: f64) -> String {
    format!("{:RATE_WIDTH$}", show::rate(bits_per_second))
}

/// Each row comes with whether it is well. The last column takes what room is left.
fn table<const N: usize>(header: [&'static str; N], rows: impl Iterator<Item = (bool, [String; N])>) -> Table<'static> {
    let rows: Vec<_> = rows.collect();
    let widest = |column: usize| rows.iter().map(|(_, row)| row[column].len()).fold(header[column].len(), usize::max);
    let widths: Vec<_> = (0..N - 1).map(|column| Length(widest(column) as u16)).chain([Fill(1)]).collect();
    let rows = rows.into_iter().map(|(well, row)| {
        Row::new(row.map(|cell| printable(&cell))).style(if well { Style::new() } else { Style::new().red() })
    });
    Table::new(rows, widths).header(Row::new(header).bold().top_margin(1)).column_spacing(2)
}
