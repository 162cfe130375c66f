//! `plait cp`.

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use plait_core::units::{Span, parse_duration};
use plait_stream::copy::{self, Event, Excludes, Kind, Location, NotKept, Options, Progress};

use super::remote::{Address, Daemon};
use crate::Global;
use crate::failure::{Reported, usage};

#[derive(clap::Args)]
#[command(after_help = "DEST names the copy; a DEST that ends in / takes the source's name under it.\n\
    A copy that was interrupted resumes when it is run again.")]
pub struct Args {
    /// Local paths, or SITE:SHARE/PATH
    #[arg(required = true, value_name = "SOURCE", value_hint = clap::ValueHint::AnyPath)]
    sources: Vec<OsString>,
    /// A local path, or SITE:SHARE/PATH
    #[arg(value_hint = clap::ValueHint::AnyPath)]
    dest: OsString,
    /// Copy folders and all that is in them
    #[arg(short, long)]
    recursive: bool,
    /// Compare the contents of files whose size and time are unchanged, and read large files again once they are sent
    #[arg(short, long)]
    checksum: bool,
    /// Copy a folder's contents into a folder that is there already, even if that is no earlier copy of it
    #[arg(long)]
    merge: bool,
    /// Use this many streams, instead of finding the number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    streams: Option<u8>,
    /// Leave out what matches, such as '*.tmp', 'cache/' or 'logs/**/*.gz'; may be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Print what would be copied, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Keep trying through an outage for this long; 0s gives up at the first break
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_duration)]
    pub(super) retry_for: Duration,
    /// Print each name as it is copied
    #[arg(short, long)]
    verbose: bool,
    /// Show no progress and no summary
    #[arg(short, long)]
    quiet: bool,
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    plait_sys::privileges::raise_descriptor_limit();
    let excludes = Excludes::new(&args.exclude).map_err(|error| usage(format_args!("--exclude: {error}")))?;
    let bar = if args.quiet || args.dry_run { ProgressBar::hidden() } else { ProgressBar::new(0) };
    bar.set_style(ProgressStyle::with_template(
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}  {decimal_bytes_per_sec}  {eta} left  {msg}",
    )?);
    let progress = Arc::new(Progress::new(printer(bar.clone(), args.verbose || args.dry_run)));
    let daemon = Daemon::new(global)?;
    let locations = locate(&args, &daemon, &progress)?;
    let (sources, dest) = (&locations[..args.sources.len()], &locations[args.sources.len()]);
    let options = Options {
        recursive: args.recursive,
        dry_run: args.dry_run,
        checksum: args.checksum,
        merge: args.merge,
        owners: rustix::process::geteuid().is_root(),
        streams: args.streams.map(usize::from),
        excludes,
        partial_key: if matches!(dest, Location::Local(_)) { daemon.partial_key().await? } else { Default::default() },
    };

    let start = Instant::now();
    let result = tokio::select! {
        result = copy::copy(sources, dest, &options, &progress) => result,
        never = show_progress(&bar, &progress) => never,
    };
    bar.finish_and_clear();
    result?;
    let failures = progress.failures.get();
    if !args.quiet && (failures == 0 || progress.copied_files.get() > 0) {
        eprintln!("{}", summary(&progress, args.dry_run, start.elapsed()));
    }
    if let Some(losses) = losses(progress.not_kept()) {
        eprintln!("plait: not kept: {losses}");
    }
    if failures == 0 { Ok(()) } else { Err(Reported.into()) }
}

/// The sources, then the destination.
fn locate(args: &Args, daemon: &Daemon, progress: &Arc<Progress>) -> anyhow::Result<Vec<Location>> {
    let mut locations = Vec::new();
    for text in args.sources.iter().chain([&args.dest]) {
        locations.push(match Address::parse(text)? {
            Some(address) if address.share.is_empty() => {
                return Err(usage(format_args!("{0}: name a share; `plait ls {0}` lists them", text.display())));
            }
            Some(address) => daemon.locate(address, &locations, args.retry_for.min(Span::MAX), progress),
            None if text.is_empty() => return Err(usage("a path is empty")),
            None => Location::Local(text.into()),
        });
    }
    let is_local = |location: &Location| matches!(location, Location::Local(_));
    let (sources, dest) = locations.split_at(args.sources.len());
    if dest.iter().all(is_local) && sources.iter().any(is_local) {
        return Err(usage("the source or the destination must be a peer's share, written SITE:SHARE/PATH"));
    }
    Ok(locations)
}

fn printer(bar: ProgressBar, names: bool) -> impl Fn(Event<'_>) + Send + Sync {
    move |event| match event {
        Event::Copied(..) if !names => {}
        // A reader that has had enough of the names does not stop the copy.
        Event::Copied(path, kind) => {
            bar.suspend(|| drop(writeln!(stdout(), "{path}{}", if kind == Kind::Folder { "/" } else { "" })));
        }
        Event::Skipped(path) => {
            bar.suspend(|| eprintln!("plait: {path}: skipped, as it is a device, a socket or a pipe"))
        }
        Event::Failed(fault) => bar.suspend(|| eprintln!("plait: {fault}")),
        Event::NoMetadata(site) => bar.suspend(|| {
            eprintln!("plait: {site} runs a release that sends no owners, hard links, holes or extended attributes")
        }),
        Event::Interrupted(cause) => bar.suspend(|| eprintln!("plait: {cause}; trying again")),
    }
}

async fn show_progress<T>(bar: &ProgressBar, progress: &Progress) -> T {
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        // What needs no sending comes off the total, so that it does not count towards the rate.
        let spared = progress.resumed_bytes.get() + progress.hole_bytes.get();
        bar.set_length(progress.found_bytes.get().saturating_sub(spared));
        bar.set_position(progress.sent_bytes.get());
        bar.set_message(files(progress.copied_files.get() + progress.unchanged_files.get()));
    }
}

fn summary(progress: &Progress, dry_run: bool, elapsed: Duration) -> String {
    let (copied, sent, seconds) =
        (files(progress.copied_files.get()), progress.sent_bytes.get(), elapsed.as_secs_f64());
    let mut parts = vec![if dry_run {
        format!("would copy {copied}, {}", DecimalBytes(progress.found_bytes.get()))
    } else {
        let rate = DecimalBytes((sent as f64 / seconds) as u64);
        format!("copied {copied}, {} in {seconds:.1} s ({rate}/s)", DecimalBytes(sent))
    }];
    let (resumed, unchanged, failed) =
        (progress.resumed_bytes.get(), progress.unchanged_files.get(), progress.failures.get());
    parts.extend((resumed > 0).then(|| format!("{} resumed", DecimalBytes(resumed))));
    parts.extend((unchanged > 0).then(|| format!("{unchanged} unchanged")));
    parts.extend((failed > 0).then(|| format!("{failed} failed")));
    parts.join("; ")
}

fn losses(NotKept { owners, xattrs, holes, hard_links, set_id_bits, folder_modes }: NotKept) -> Option<String> {
    let counts = [
        ("owners", owners),
        ("extended attributes", xattrs),
        ("holes", holes),
        ("hard links", hard_links),
        ("set-id bits", set_id_bits),
        ("modes of folders that were there already", folder_modes),
    ];
    let lost = counts.into_iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!("{what} ({count})"));
    Some(lost.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
}

fn files(count: u64) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}
