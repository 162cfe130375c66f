//! Pages that need no other file and run no script. Every piece of text goes through maud, which escapes it.

use base64::prelude::{BASE64_STANDARD, Engine};
use humantime::format_duration;
use indexmap::IndexMap;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts::Picture;
use super::terminal;
use crate::analyse::compare::SideBySide;
use crate::analyse::findings::{self, Finding};
use crate::analyse::{Cases, Verdict, figures, words};
use crate::metric::{CORE_LOAD, Metric};
use crate::plan::{Test, coordinate};
use crate::store::{Record, Results};

pub const POLICY: &str = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'self'";
/// A longer list or table starts folded.
const SHORT: usize = 12;

pub fn page(title: &str, body: Markup) -> Markup {
    page_under(POLICY, title, html! { main { (body) } })
}

/// A page with its own content security policy.
pub fn page_under(policy: &str, title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(policy);
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { (body) }
        }
    }
}

pub fn report(results: &Results, pictures: &[Picture]) -> Markup {
    let outline = &results.outline;
    html! {
        h1 { (outline.title) }
        p.faint { "Started " (words::moment(&results.started)) ". Cases: " (terminal::state_counts(|state| results.count(state))) "." }
        (summary(results))
        @for test in &outline.tests { (section(results, test, pictures)) }
        h2 { "Method" }
        p { (outline.about) }
        p {
            "Cases that are compared take turns, in an order that rotates. A value is the mean of its runs, ± its 95% "
            "confidence interval by Student's t. A ratio is the geometric mean of the ratios of runs that were made side "
            "by side, with its 95% interval in brackets. A difference is called clear when that interval excludes no "
            "change; about one comparison in twenty does so by chance. One run gives no interval, and only an apparent "
            "difference."
        }
        @for machine in &results.machines {
            h2 { "The " (machine.role) }
            table.facts { @for (name, value) in &machine.facts { tr { th { (name) } td { (value) } } } }
        }
        h2 { "Plan" }
        pre { (results.plan) }
    }
}

/// The findings, the figures and the caveats.
pub fn summary(results: &Results) -> Markup {
    let figures = &results.outline.figures;
    let published = figures.iter().any(|figure| figure.published.is_some());
    let (found, caveats) = (findings::findings(results), findings::caveats(results));
    html! {
        h2 { "Findings" }
        @if !figures.is_empty() {
            div.wide { table.prose {
                tr { th { "Figure" } @if published { th { "Published" } } th { "Here" } th {} }
                @for figure in figures {
                    tr {
                        td { (figure.what) }
                        @if published { td { (figure.published.as_deref().unwrap_or_default()) } }
                        td { strong { (figures::ours(results, figure)) } }
                        td.faint { (figure.note) }
                    }
                }
            } }
        }
        @if found.is_empty() { p { "Nothing has been measured." } }
        (list(&found, SHORT))
        @if !caveats.is_empty() { h2 { "Caveats" } (list(&caveats, 3)) }
    }
}

fn list(findings: &[Finding], most_unfolded: usize) -> Markup {
    html! {
        ul {
            @for finding in findings {
                li {
                    span.bad[finding.bad] { (finding.sentence) }
                    @if !finding.details.is_empty() {
                        details open[finding.details.len() <= most_unfolded] {
                            summary { "Which" }
                            ul { @for detail in &finding.details { li { (detail) } } }
                        }
                    }
                }
            }
        }
    }
}

fn section(results: &Results, test: &Test, pictures: &[Picture]) -> Markup {
    let cases = Cases::of(results, test);
    let leading = cases.leading();
    let pictures: Vec<_> = pictures.iter().filter(|picture| picture.test == test.name).collect();
    let (first, rest) = pictures.split_at(pictures.len().min(leading.len() + 1));
    let fixed = test.matrix.iter().filter(|(_, values)| values.len() == 1);
    let others: Vec<_> =
        cases.measured_metrics().filter(|metric| leading.iter().all(|lead| lead.name != metric.name)).collect();
    html! {
        h2 { (test.title()) }
        p.faint {
            "Tool " (test.tool) @for (axis, values) in fixed { ", " (axis) " " (values[0]) } ". "
            (words::count(test.repeat as usize, "run")) " each; duration " (format_duration(test.duration))
            ", warm-up " (format_duration(test.warmup)) "."
        }
        (images(first))
        @if !rest.is_empty() { details { summary { "More charts" } (images(rest)) } }
        @if !cases.records.is_empty() {
            details open[cases.records.len() <= 2 * SHORT] { summary { "Every case" } (table(&cases, &leading, true)) }
        }
        @if !others.is_empty() { details { summary { "Other metrics" } (table(&cases, &others, false)) } }
    }
}

fn images(pictures: &[&Picture]) -> Markup {
    html! {
        @for picture in pictures {
            figure {
                img alt=(picture.title) src={ "data:image/png;base64," (BASE64_STANDARD.encode(&picture.png)) };
                @if !picture.key.is_empty() {
                    figcaption { @for (index, word) in picture.key.iter().enumerate() { "[" (index + 1) "] " (word) " " } }
                }
            }
        }
    }
}

/// With `full`, each metric is also set against the baselines, and each case shows its CPU and its notes.
fn table(cases: &Cases, metrics: &[&Metric], full: bool) -> Markup {
    let test = cases.test;
    let axes: Vec<_> = test.matrix.iter().filter(|(_, values)| values.len() > 1).map(|(axis, _)| axis).collect();
    let baselines: Vec<_> = test.baselines.iter().filter(|_| full).collect();
    html! {
        div.wide { table {
            tr {
                @for axis in &axes { th { (axis) } }
                @for metric in metrics {
                    th { (metric.name) }
                    @for (axis, value) in &baselines { th { "against " (coordinate(axis, value)) } }
                }
                @if full { th { "CPU per core, over the first run" } th {} }
            }
            @for record in &cases.records {
                tr {
                    @for axis in &axes { td { (record.point[*axis]) } }
                    @for metric in metrics {
                        td { @if let Some(mean) = record.mean(metric) { (mean.show(&metric.unit)) } }
                        @for &(axis, value) in &baselines {
                            @match cases.compare(record, &[(axis.clone(), value.clone())].into(), metric) {
                                Some(one) => td class=(class(one.verdict)) { (one.change.show(&metric.unit)) },
                                None => td {},
                            }
                        }
                    }
                    @if full { td { (sparkline(record)) } td.faint { (record.notes.join("; ")) } }
                }
            }
        } }
    }
}

fn sparkline(record: &Record) -> Markup {
    let readings = || record.timeline.iter().filter(|reading| reading.quantity == CORE_LOAD);
    let end = readings().map(|reading| reading.seconds).fold(0.0, f64::max);
    let mut cores = IndexMap::<&str, String>::new();
    for reading in readings() {
        let point = format!("{:.0},{:.0} ", 160.0 * reading.seconds / end, 23.0 - 0.22 * reading.value);
        cores.entry(&reading.line).or_default().push_str(&point);
    }
    html! {
        @if readings().count() > cores.len() {
            svg width="160" height="24" { @for (core, points) in &cores { polyline points=(points) { title { (core) } } } }
        }
    }
}

pub fn comparison(both: &SideBySide, [first, second]: &[String; 2]) -> Markup {
    html! {
        h1 { (second) " against " (first) }
        p #summary { (both.summary()) }
        @if !both.rows.is_empty() {
            div.wide { table #results {
                tr { th { "Case" } th { "Metric" } th { (first) } th { (second) } th { "Change" } th { "Verdict" } }
                @for row in &both.rows {
                    tr {
                        td { (row.case) } td { (row.metric) } td { (row.first) } td { (row.second) }
                        td class=(class(row.verdict)) { (row.change) } td class=(class(row.verdict)) { (row.outcome) }
                    }
                }
            } }
            p.faint { "Intervals are 95%, by Welch's method. The runs did not take turns, so any drift counts as a change." }
        }
        @for (id, heading, rows) in [("left-out", "Not compared", &both.left_out), ("differences", "What differs", &both.differences)] {
            @if !rows.is_empty() {
                h2 { (heading) }
                table.facts id=(id) {
                    tr { th {} th { (first) } th { (second) } }
                    @for (name, [old, new]) in rows { tr { th { (name) } td { (old) } td { (new) } } }
                }
            }
        }
    }
}

fn class(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Better => "good",
        Verdict::Worse | Verdict::LooksWorse => "bad",
        Verdict::Unclear | Verdict::LooksBetter | Verdict::Different | Verdict::LooksDifferent => "plain",
    }
}
