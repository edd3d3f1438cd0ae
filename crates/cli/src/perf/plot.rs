//! `--plot`: the latency distribution of one size, or a sweep over several.

use std::fs;
use std::ops::Range;
use std::path::Path as FilePath;

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::prelude::*;

use super::plan::{Path, Plan};
use super::report::{Report, Row};
use crate::parse::Usage;
use crate::{host, output};

const WIDTH: u32 = 900;
const PANEL_HEIGHT: u32 = 320;
const HEADING_HEIGHT: u32 = 70;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x22, 0x22, 0x22);
const FAINT_INK: RGBColor = RGBColor(0x66, 0x66, 0x66);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);

/// Refuses before the run what would otherwise fail after it.
pub fn check(file: &FilePath, plan: &Plan) -> Result<()> {
    let name = file.display();
    if !file
        .extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("svg"))
    {
        return Err(Usage(format!("--plot draws SVG, so {name} must end in .svg")).into());
    }
    if plan.sizes.len() == 1 && !plan.measures_latency() {
        return Err(Usage("--plot needs latency to be measured, or several sizes".into()).into());
    }
    let directory = file
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    ensure!(
        directory.is_none_or(FilePath::is_dir) && !file.is_dir(),
        "cannot write the plot to {name}: it is a directory, or its directory does not exist"
    );
    Ok(())
}

pub fn write(file: &FilePath, report: &Report) -> Result<()> {
    let one_size = report.only_size().is_some();
    let panels = if one_size {
        distribution(report)
    } else {
        sweep(report)
    };
    let title = report.title();
    let mut svg = String::new();
    draw(&mut svg, &title, report.soft, &panels).context("drawing the plot")?;
    fs::write(file, svg).with_context(|| format!("writing the plot to {}", file.display()))
}

struct Line {
    name: String,
    path: Path,
    /// Drawn thin and pale, beside its path's main line.
    minor: bool,
    points: Vec<(f64, f64)>,
}

struct Panel {
    title: String,
    x: Axis,
    y: Axis,
    lines: Vec<Line>,
    dots: bool,
}

/// A linear axis with its own ticks. A logarithmic one is given the logarithms.
#[derive(Clone)]
struct Axis {
    span: Range<f64>,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Round values that enclose the points' heights, which are logarithms to base 10.
    fn logarithmic(lines: &[Line], label: fn(f64) -> String) -> Self {
        let heights = || {
            lines
                .iter()
                .flat_map(|line| &line.points)
                .map(|point| point.1)
        };
        let low = heights().reduce(f64::min).unwrap_or(0.0);
        let high = heights().reduce(f64::max).unwrap_or(1.0);
        let steps: &[f64] = match high - low {
            ..0.6 => &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0],
            ..2.5 => &[1.0, 2.0, 5.0],
            _ => &[1.0],
        };
        let decades = low.floor() as i32 - 1..=high.ceil() as i32 + 1;
        let round: Vec<f64> = decades
            .flat_map(|decade| steps.iter().map(move |step| step * 10f64.powi(decade)))
            .collect();
        let first = round
            .iter()
            .rposition(|value| value.log10() < low)
            .unwrap_or(0);
        let last = round
            .iter()
            .position(|value| value.log10() > high)
            .unwrap_or(first);
        let ticks = round[first..=last].iter();
        Self {
            span: round[first].log10()..round[last].log10(),
            ticks: ticks
                .map(|&value| (value.log10(), trimmed(label(value))))
                .collect(),
        }
    }

    fn label(&self, place: f64) -> String {
        let tick = self.ticks.iter().find(|tick| tick.0 == place);
        tick.map(|tick| tick.1.clone()).unwrap_or_default()
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let share = (value - self.span.start) / (self.span.end - self.span.start);
        first + (share * f64::from(last - first)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let places = self.ticks.iter().map(|tick| tick.0);
        places.take(hint.max_num_points()).collect()
    }

    fn range(&self) -> Range<f64> {
        self.span.clone()
    }
}

/// "5 µs" for "5.00 µs".
fn trimmed(label: String) -> String {
    match label.split_once(' ') {
        Some((number, unit)) if number.contains('.') => {
            format!(
                "{} {unit}",
                number.trim_end_matches('0').trim_end_matches('.')
            )
        }
        _ => label,
    }
}

/// Latency by percentile, on an axis where each nine takes the same width, so that the tail shows.
fn distribution(report: &Report) -> Vec<Panel> {
    const STEPS: u32 = 400;
    let nines = (report.iters as f64 * report.threads as f64)
        .log10()
        .max(1.0);
    let line = |row: &Row| {
        let (histogram, latency) = (row.histogram.as_ref()?, row.latency_ns.as_ref()?);
        let places = (0..=STEPS).map(|step| nines * f64::from(step) / f64::from(STEPS));
        let point = |place: f64| {
            let quantile = if place < nines {
                1.0 - 10f64.powf(-place)
            } else {
                1.0
            };
            (
                place,
                (histogram.value_at_quantile(quantile).max(1) as f64).log10(),
            )
        };
        let [median, p99] = [latency.median, latency.p99].map(output::nanoseconds);
        Some(Line {
            name: format!("{}: median {median}, p99 {p99}", row.path),
            path: row.path,
            minor: false,
            points: places.map(point).collect(),
        })
    };
    let lines: Vec<Line> = report.results.iter().filter_map(line).collect();
    let mut ticks = vec![(0.0, "min".to_owned()), (2f64.log10(), "p50".to_owned())];
    for count in (1..).take_while(|&count| (count as f64) < nines - 0.2) {
        let percent = 100.0 - 100.0 / 10f64.powi(count);
        let decimals = (count as usize).saturating_sub(2);
        ticks.push((count.into(), format!("p{percent:.decimals$}")));
    }
    ticks.push((nines, "max".to_owned()));
    vec![Panel {
        title: format!("Latency by percentile ({})", report.latency_meaning()),
        x: Axis {
            span: 0.0..nines,
            ticks,
        },
        y: Axis::logarithmic(&lines, output::nanoseconds),
        lines,
        dots: false,
    }]
}

fn sweep(report: &Report) -> Vec<Panel> {
    const MOST_TICKS: f64 = 10.0;
    // An empty message sits one step to the left of one byte.
    let place = |size: usize| (size as f64).max(0.5).log2();
    let sizes = || report.results.iter().map(|row| row.size);
    let span = place(sizes().min().unwrap_or(0))..place(sizes().max().unwrap_or(1));
    let gap = (span.end - span.start) / MOST_TICKS;
    let mut ticks: Vec<(f64, String)> = Vec::new();
    for size in sizes().rev() {
        if ticks.last().is_none_or(|tick| tick.0 - place(size) >= gap) {
            ticks.push((place(size), output::bytes(size as u64)));
        }
    }
    let x = Axis { span, ticks };

    let lines = |name: &str, minor: bool, value: fn(&Row) -> Option<f64>| -> Vec<Line> {
        let line = |path: Path| {
            let rows = report.results.iter().filter(|row| row.path == path);
            let point = |row: &Row| {
                let value = value(row).filter(|&value| value > 0.0)?;
                Some((place(row.size), value.log10()))
            };
            let name = format!("{path} {name}").trim_end().to_owned();
            Line {
                name,
                path,
                minor,
                points: rows.filter_map(point).collect(),
            }
        };
        let lines = [Path::Direct, Path::Verbs].into_iter().map(line);
        lines.filter(|line| !line.points.is_empty()).collect()
    };
    let panel = |title: &str, lines: Vec<Line>, label: fn(f64) -> String| Panel {
        title: title.to_owned(),
        x: x.clone(),
        y: Axis::logarithmic(&lines, label),
        lines,
        dots: true,
    };
    let mut latency = lines("median", false, |row| Some(row.latency_ns.as_ref()?.median));
    latency.extend(lines("p99", true, |row| Some(row.latency_ns.as_ref()?.p99)));
    let bits = lines("", false, |row| {
        Some(row.bandwidth.as_ref()?.bytes_per_second * 8.0)
    });
    let rate = lines("", false, |row| {
        Some(row.bandwidth.as_ref()?.messages_per_second)
    });
    let latency_title = format!("Latency by message size ({})", report.latency_meaning());
    let mut panels = vec![
        panel(&latency_title, latency, output::nanoseconds),
        panel("Bandwidth", bits, |bits| output::bit_rate(bits / 8.0)),
        panel("Message rate", rate, output::message_rate),
    ];
    panels.retain(|panel| !panel.lines.is_empty());
    panels
}

fn draw(svg: &mut String, title: &str, soft: bool, panels: &[Panel]) -> Result<()> {
    let height = HEADING_HEIGHT + (PANEL_HEIGHT * panels.len() as u32).max(440);
    let page = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
    page.fill(&WHITE)?;
    let (heading, body) = page.split_vertically(HEADING_HEIGHT);
    heading.draw_text(title, &(FONT, 24).into_font().color(&INK), (24, 18))?;
    if soft {
        let style = (FONT, 16).into_font().color(&FAINT_INK);
        heading.draw_text(host::SOFT_TIMES, &style, (24, 46))?;
    }
    for (panel, area) in panels.iter().zip(body.split_evenly((panels.len(), 1))) {
        draw_panel(panel, &area)?;
    }
    Ok(page.present()?)
}

fn draw_panel(panel: &Panel, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
    let text = |size: u32| (FONT, size).into_font().color(&INK);
    area.draw_text(&panel.title, &text(18), (24, 10))?;
    let mut chart = ChartBuilder::on(area)
        .margin_top(64)
        .margin_right(44)
        .margin_left(14)
        .x_label_area_size(36)
        .y_label_area_size(96)
        .build_cartesian_2d(panel.x.clone(), panel.y.clone())?;
    chart
        .configure_mesh()
        .x_labels(panel.x.ticks.len())
        .y_labels(panel.y.ticks.len())
        .x_label_formatter(&|&place| panel.x.label(place))
        .y_label_formatter(&|&place| panel.y.label(place))
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(FAINT_INK)
        .label_style(text(15))
        .draw()?;
    let key_width = if panel.dots { 150 } else { 330 };
    for (line, key) in panel.lines.iter().zip((110..).step_by(key_width)) {
        // Blue and orange stay apart for every kind of colour blindness.
        let colour = match line.path {
            Path::Direct => RGBColor(0x00, 0x72, 0xb2),
            Path::Verbs => RGBColor(0xd5, 0x5e, 0x00),
        };
        let style = match line.minor {
            true => colour.mix(0.45).stroke_width(1),
            false => colour.stroke_width(2),
        };
        let dot_radius = if panel.dots && !line.minor { 3 } else { 0 };
        let series = LineSeries::new(line.points.iter().copied(), style.filled());
        chart.draw_series(series.point_size(dot_radius))?;
        // The key is above the chart, where it can hide no data.
        area.draw(&PathElement::new([(key, 45), (key + 22, 45)], style))?;
        area.draw_text(&line.name, &text(15), (key + 30, 39))?;
    }
    Ok(())
}
