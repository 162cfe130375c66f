//! Draws a chart as a PNG, in a font that is built in, so that it looks the same from any server.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::charts::{Chart, MAX_SERIES, Shape};
use crate::analyse::words;

type Area<'a> = DrawingArea<BitMapBackend<'a>, Shift>;

const WIDTH: u32 = 960;
const FONT: &str = "sans-serif";
const SIZE: u32 = 17;
const LONGEST_LABEL: usize = 64;
/// Paul Tol's colours, which colour-blind readers can tell apart.
const COLOURS: [u32; MAX_SERIES] =
    [0x4477aa, 0xee6677, 0x228833, 0xccbb44, 0x66ccee, 0xaa3377, 0x999999, 0x332288, 0xee7733, 0x44aa99];
const INK: RGBColor = RGBColor(0x22, 0x22, 0x22);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);

pub fn png(chart: &Chart, path: &Path) -> Result<()> {
    plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
        .map_err(|_| anyhow!("a bad font"))?;
    let legend = legend_places(chart);
    let top = 46 + legend.last().map_or(0, |(_, y)| y + 22);
    let height = match &chart.shape {
        Shape::Bars { rows, .. } => 66 + rows.len() as i32 * (18 * chart.series.len() as i32 + 12),
        _ => 340,
    };
    let page = BitMapBackend::new(path, (WIDTH, (top + height) as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    page.draw_text(&clip(&chart.title, 92), &text(22, HPos::Left), (14, 22))?;
    for (index, (series, (x, y))) in chart.series.iter().zip(legend).enumerate() {
        page.draw(&Rectangle::new([(x, y + 46), (x + 12, y + 58)], colour(index).filled()))?;
        page.draw_text(&clip(&series.name, LONGEST_LABEL), &text(SIZE, HPos::Left), (x + 18, y + 52))?;
    }
    let (_, area) = page.split_vertically(top);
    match &chart.shape {
        Shape::Bars { rows, even } => bars(&area, chart, rows, *even)?,
        Shape::Steps { axis, labels } => lines(&area, chart, axis, Some(labels))?,
        Shape::Seconds => lines(&area, chart, "seconds", None)?,
    }
    Ok(page.present()?)
}

fn bars(area: &Area, chart: &Chart, rows: &[String], even: Option<f64>) -> Result<()> {
    let rows: Vec<_> = rows.iter().map(|row| clip(row, LONGEST_LABEL)).collect();
    let margin = rows.iter().map(|row| width(row)).max().unwrap_or(0) + 10;
    let (range, bottom) = (value_range(chart, 0.14), rows.len() as f64);
    let mut builder = ChartBuilder::on(area);
    builder.margin(8).margin_right(24).x_label_area_size(50).margin_left(margin + 14);
    let mut plot = builder.build_cartesian_2d(range, 0.0..bottom)?;
    let mut mesh = plot.configure_mesh();
    mesh.disable_y_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style((FONT, SIZE))
        .axis_desc_style((FONT, SIZE));
    mesh.x_desc(clip(&chart.quantity, 90)).x_label_formatter(&|&value| tick(value)).draw()?;

    let thickness = 1.0 / (chart.series.len() as f64 + 0.67);
    for (index, series) in chart.series.iter().enumerate() {
        for &(row, mean) in &series.points {
            let y = bottom - row - (index as f64 + 0.83) * thickness;
            let corners = [(0.0, y - 0.45 * thickness), (mean.value, y + 0.45 * thickness)];
            plot.draw_series([Rectangle::new(corners, colour(index).filled())])?;
            let mut end = mean.value.max(0.0);
            if let Some((low, high)) = mean.interval {
                plot.draw_series([PathElement::new([(low, y), (high, y)], INK)])?;
                let cap = |x| PathElement::new([(x, y - thickness / 5.0), (x, y + thickness / 5.0)], INK);
                plot.draw_series([low, high].map(cap))?;
                end = end.max(high);
            }
            let at = (end, y);
            plot.draw_series([
                EmptyElement::at(at) + Text::new(words::number(mean.value), (6, 0), text(SIZE, HPos::Left))
            ])?;
        }
    }
    plot.draw_series(even.map(|x| PathElement::new([(x, 0.0), (x, bottom)], INK)))?;
    for (row, label) in rows.iter().enumerate() {
        let (_, y) = plot.backend_coord(&(0.0, bottom - row as f64 - 0.5));
        area.draw_text(label, &text(SIZE, HPos::Right), (margin + 4, y - area.get_base_pixel().1))?;
    }
    Ok(())
}

fn lines(area: &Area, chart: &Chart, axis: &str, steps: Option<&[String]>) -> Result<()> {
    let last = chart.series.iter().flat_map(|series| &series.points).map(|&(at, _)| at).fold(1e-3, f64::max);
    let across = steps.map_or(0.0..last, |steps| -0.3..steps.len() as f64 - 0.7);
    let range = value_range(chart, 0.06);
    let mut builder = ChartBuilder::on(area);
    builder.margin(8).margin_right(30).x_label_area_size(50).y_label_area_size(80);
    let mut plot = builder.build_cartesian_2d(across, range)?;
    let label = |&at: &f64| match steps {
        Some(steps) if (at - at.round()).abs() < 1e-6 => {
            steps.get(at.round() as usize).map(|step| clip(step, 12)).unwrap_or_default()
        }
        Some(_) => String::new(),
        None => tick(at),
    };
    let mut mesh = plot.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(GRID).label_style((FONT, SIZE)).axis_desc_style((FONT, SIZE));
    mesh.x_labels(steps.map_or(10, |steps| (steps.len() + 1).min(14)))
        .x_desc(clip(axis, 90))
        .y_desc(clip(&chart.quantity, 42));
    mesh.x_label_formatter(&label).y_label_formatter(&|&value| tick(value)).draw()?;
    for (index, series) in chart.series.iter().enumerate() {
        let (colour, points) = (colour(index), series.points.iter());
        plot.draw_series(LineSeries::new(points.clone().map(|&(at, mean)| (at, mean.value)), colour.stroke_width(2)))?;
        plot.draw_series(points.filter(|_| steps.is_some()).map(|&(at, mean)| {
            let (low, high) = mean.interval.unwrap_or((mean.value, mean.value));
            ErrorBar::new_vertical(at, low, mean.value, high, colour.filled(), 8)
        }))?;
    }
    Ok(())
}

/// From zero, with every interval whole and `room` to spare.
fn value_range(chart: &Chart, room: f64) -> Range<f64> {
    let means = chart.series.iter().flat_map(|series| &series.points).map(|(_, mean)| mean);
    let ends = means.map(|mean| mean.interval.unwrap_or((mean.value, mean.value)));
    let (least, high) = ends.fold((0.0_f64, 0.0_f64), |(least, most), (low, high)| (least.min(low), most.max(high)));
    let span = if high > least { high - least } else { 1.0 };
    (least * (1.0 + room)).max(-1e300)..(high + room * span).min(1e300)
}

/// Where each series is named. One without a name needs no legend, and too many cannot be told apart.
fn legend_places(chart: &Chart) -> Vec<(i32, i32)> {
    let named = chart.series.iter().filter(|series| !series.name.is_empty() && chart.series.len() <= MAX_SERIES);
    let place = |(x, y): &mut (i32, i32), series: &super::charts::Series| {
        let length = width(&clip(&series.name, LONGEST_LABEL)) + 40;
        if *x + length > WIDTH as i32 {
            (*x, *y) = (14, *y + 22);
        }
        *x += length;
        Some((*x - length, *y))
    };
    named.scan((14, 0), place).collect()
}

fn colour(index: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

fn text(size: u32, side: HPos) -> TextStyle<'static> {
    (FONT, size).into_font().color(&INK).pos(Pos::new(side, VPos::Center))
}

fn width(label: &str) -> i32 {
    (FONT, SIZE).into_font().box_size(label).map_or(0, |(width, _)| width as i32)
}

fn tick(value: f64) -> String {
    let number = words::number(if value.abs() < 1e-12 { 0.0 } else { value });
    let fraction = number.contains('.') && !number.contains('e');
    if fraction { number.trim_end_matches('0').trim_end_matches('.').to_owned() } else { number }
}

fn clip(text: &str, most: usize) -> String {
    let kept: String = text.chars().take(most).map(|c| if c.is_control() { ' ' } else { c }).collect();
    if text.chars().count() > most { kept + "…" } else { kept }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analyse::statistics::Estimate;
    use crate::report::charts::Series;

    #[test]
    fn a_wide_interval_fits_on_the_chart() {
        let points = vec![(0.0, Estimate { value: 10.0, interval: Some((-30.0, 50.0)) })];
        let (name, title, quantity) = Default::default();
        let series = vec![Series { name: String::new(), points }];
        let range = value_range(&Chart { name, title, quantity, shape: Shape::Seconds, series }, 0.1);
        assert!(range.start < -30.0 && range.end > 50.0, "{range:?}");
    }
}
