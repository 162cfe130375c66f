//! Results and lists, as text.

use anyhow::Result;
use comfy_table::{Table, presets};

use crate::analyse::compare::SideBySide;
use crate::analyse::{figures, findings};
use crate::axis::Kind;
use crate::plan::{self, Overrides, Plan};
use crate::store::{Results, State};
use crate::tools;
use crate::tools::interface::BuiltIn;

/// The report has the rest.
const MAX_DETAILS: usize = 5;

pub fn findings(results: &Results) -> String {
    let mut lines = vec![format!("{}: {}", results.outline.title, state_counts(|state| results.count(state)))];
    for figure in &results.outline.figures {
        lines.push(format!("\n{}", figure.what));
        lines.extend(figure.published.iter().map(|published| format!("  published: {published}")));
        lines.push(format!("  here:      {}", figures::ours(results, figure)));
        lines.extend((!figure.note.is_empty()).then(|| format!("  {}", figure.note.trim())));
    }
    lines.push(String::new());
    for finding in findings::findings(results) {
        lines.push(format!("- {}", finding.sentence));
        lines.extend(finding.details.iter().take(MAX_DETAILS).map(|detail| format!("    {detail}")));
        let more = finding.details.len().saturating_sub(MAX_DETAILS);
        lines.extend((more > 0).then(|| format!("    and {more} more")));
    }
    lines.extend(findings::caveats(results).into_iter().map(|caveat| format!("! {}", caveat.sentence)));
    lines.join("\n")
}

/// Such as "12 done, 1 failed".
pub fn state_counts(count: impl Fn(State) -> usize) -> String {
    let counts = State::ALL.map(|state| (count(state), state));
    let shown = counts.into_iter().filter(|&(count, state)| count > 0 || state == State::Done);
    shown.map(|(count, state)| format!("{count} {state}")).collect::<Vec<_>>().join(", ")
}

pub fn comparison(both: &SideBySide, [first, second]: &[String; 2]) -> String {
    let rows = both.rows.iter().map(|row| [&row.case, &row.metric, &row.first, &row.second, &row.change, &row.outcome]);
    let mut text = match both.rows.is_empty() {
        true => both.summary(),
        false => table(["case", "metric", first, second, "second against first", ""], rows),
    };
    for (heading, rows) in [("not compared", &both.left_out), ("what differs", &both.differences)] {
        if !rows.is_empty() {
            let rows = rows.iter().map(|(name, [old, new])| [name, old, new]);
            text += &format!("\n\n{}", table([heading, first, second], rows));
        }
    }
    if both.rows.is_empty() { text } else { format!("{text}\n\n{}", both.summary()) }
}

pub fn plans() -> Result<String> {
    let row = |(name, text): (&str, &str)| {
        Ok([name.to_owned(), Plan::parse(text, name, &Overrides::default())?.outline.title])
    };
    Ok(table(["plan", "about"], plan::BUILT_IN.into_iter().map(row).collect::<Result<Vec<_>>>()?))
}

pub fn tools() -> String {
    let tool = |tool: &BuiltIn| {
        let axes = tool.axes.iter().map(|axis| {
            let choices = if let Kind::Choice(choices) = axis.kind {
                format!(" ({})", choices.join(", "))
            } else {
                String::new()
            };
            [axis.name.to_owned(), axis.default.unwrap_or_default().to_owned(), format!("{}{choices}", axis.about)]
        });
        let metrics: Vec<_> = tool.metrics.iter().map(|metric| &*metric.name).collect();
        format!(
            "{}: {}\n{}\n metrics: {}",
            tool.name,
            tool.about,
            table(["axis", "default", ""], axes),
            metrics.join(", ")
        )
    };
    tools::BUILT_IN.map(tool).join("\n\n")
}

fn table<T: ToString, const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [T; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.trim_fmt()
}
