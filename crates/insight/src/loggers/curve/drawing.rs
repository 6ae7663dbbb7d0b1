//! How the reward curve looks.

use std::path::Path;

use anyhow::anyhow;
use plotters::{prelude::*, style::register_font};

use super::series::{Bin, Series};

const SIZE: (u32, u32) = (1200, 675);
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(50, 55, 65);
const GRID: RGBColor = RGBColor(232, 234, 238);
const PALE: RGBColor = RGBColor(175, 203, 230);
const TRAINING: RGBColor = RGBColor(0, 90, 165);
const HELD_OUT: RGBColor = RGBColor(220, 105, 0);
/// More marks than this would hide their line.
const MAX_MARKS: usize = 60;

/// Writes a PNG to `path`, whose name must end in `.png`.
pub(super) fn draw(path: &Path, training: &Series, held_out: &Series) -> anyhow::Result<()> {
    register_font(FONT, FontStyle::Normal, dejavu::sans::regular()).map_err(|_| anyhow!("its font is damaged"))?;
    let [steps, evaluations] = [training, held_out].map(|series| series.stretches().flatten().collect::<Vec<_>>());
    let (low, high) =
        steps.iter().chain(&evaluations).copied().reduce(Bin::merge).map_or((0.0, 1.0), |all| (all.low, all.high));
    let size = low.abs().max(high.abs());
    let margin = if high - low > 1e-6 * size.max(1e-6) { 0.06 * (high - low) } else { 0.5 * size.max(1.0) };
    let last = training.last_step.max(held_out.last_step).max(1) as f64;

    let area = BitMapBackend::new(path, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let (heading, body) = area.split_vertically(56);
    let mut chart = ChartBuilder::on(&body)
        .margin_left(16)
        .margin_right(36)
        .x_label_area_size(62)
        .y_label_area_size(100)
        .build_cartesian_2d(-0.01 * last..1.01 * last, low - margin..high + margin)?;
    let font = |size: u32| (FONT, size).into_font().color(&INK);
    chart
        .configure_mesh()
        .x_desc("Step")
        .y_desc("Mean reward")
        .x_labels((last as usize).saturating_add(2).min(12))
        .x_label_formatter(&|step| {
            if (step - step.round()).abs() < 0.01 { format!("{:.0}", step.abs()) } else { String::new() }
        })
        .y_label_formatter(&|reward| label(*reward, high - low + 2.0 * margin))
        .label_style(font(18))
        .axis_desc_style(font(20))
        .axis_style(INK)
        .max_light_lines(0)
        .bold_line_style(GRID)
        .draw()?;

    let reach = steps.len() / 40;
    let raw = if reach > 0 { PALE } else { TRAINING };
    for bins in training.stretches() {
        let extremes = bins.iter().flat_map(|bin| [bin.low, bin.high].map(|reward| (bin.centre().0, reward)));
        chart.draw_series(LineSeries::new(extremes, raw.stroke_width(if reach > 0 { 1 } else { 2 })))?;
        if reach > 0 {
            chart.draw_series(LineSeries::new(smoothed(&bins, reach), TRAINING.stroke_width(3)))?;
        }
        if reach == 0 || bins.len() == 1 {
            chart.draw_series(bins.iter().map(|bin| Circle::new(bin.centre(), 4, raw.filled())))?;
        }
    }
    chart.draw_series(LineSeries::new(evaluations.iter().map(|bin| bin.centre()), HELD_OUT.stroke_width(2)))?;
    if evaluations.len() <= MAX_MARKS {
        chart.draw_series(evaluations.iter().map(|bin| Circle::new(bin.centre(), 5, HELD_OUT.filled())))?;
    }

    // Above the chart, where it can hide no curve.
    let window = (2 * reach as u64 + 1).saturating_mul(training.steps_a_bin());
    let legend = [
        Some((raw, "Training".to_owned())),
        (reach > 0).then(|| (TRAINING, format!("Training, mean of {window} steps"))),
        (!evaluations.is_empty()).then(|| (HELD_OUT, "Held-out tasks".to_owned())),
    ];
    let mut left = 116;
    for (colour, name) in legend.into_iter().flatten() {
        heading.draw(&Rectangle::new([(left, 28), (left + 26, 32)], colour.filled()))?;
        heading.draw_text(&name, &font(20), (left + 34, 21))?;
        left += 70 + heading.estimate_text_size(&name, &font(20))?.0 as i32;
    }
    Ok(area.present()?)
}

/// The mean of each bin and those within `reach` of it.
fn smoothed(bins: &[Bin], reach: usize) -> impl Iterator<Item = (f64, f64)> {
    bins.iter().enumerate().filter_map(move |(index, bin)| {
        let near = &bins[index.saturating_sub(reach)..bins.len().min(index + reach + 1)];
        Some((bin.centre().0, near.iter().copied().reduce(Bin::merge)?.centre().1))
    })
}

/// `reward`, with the digits that tell the marks apart on an axis that spans `span`.
fn label(reward: f64, span: f64) -> String {
    let reward = if reward.abs() < 1e-6 * span { 0.0 } else { reward };
    match (1.0 - span.log10().floor()).max(0.0) as usize {
        decimals @ ..=6 if span < 1e6 => format!("{reward:.decimals$}"),
        _ => format!("{reward:.2e}"),
    }
}
