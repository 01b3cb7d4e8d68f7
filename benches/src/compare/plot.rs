//! A comparison as SVG: a legend, a chart for each panel on log axes, and the caveats.

use std::io::{self, Write};
use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::prelude::*;

use super::{Comparison, Panel, Point, Series, Source, size_text};
use crate::results::Platform;
use crate::workload::Workload;

/// The most charts in one picture.
pub(crate) const MAX_CHARTS: usize = 300;

/// What a picture shows against size.
#[derive(Clone, Copy, Debug)]
pub enum Quantity {
    /// The time of a call.
    Latency,
    /// The size over that time.
    Bandwidth,
}

/// A comparison that can be drawn.
pub struct Picture<'a> {
    panels: Vec<&'a Panel>,
    /// In the order of the legend, which gives each its colour and marker in every chart.
    sources: Vec<&'a Source>,
    caveats: &'a [String],
}

impl<'a> Picture<'a> {
    /// Takes the panels that have sizes, or says why they cannot be drawn.
    pub fn new(comparison: &'a Comparison) -> Result<Self, String> {
        let panels: Vec<_> =
            comparison.panels.iter().filter(|panel| panel.work.op != Workload::Barrier).collect();
        if panels.is_empty() {
            return Err("there is nothing to plot: a barrier has no size".into());
        }
        if panels.len() > MAX_CHARTS {
            return Err(format!(
                "{} charts are too many for one plot, which holds {MAX_CHARTS}",
                panels.len()
            ));
        }
        let mut sources = Vec::new();
        for series in panels.iter().flat_map(|panel| panel.series()) {
            if !sources.contains(&&series.source) {
                sources.push(&series.source);
            }
            if sources.len() > STYLES {
                return Err(format!("a plot can tell at most {STYLES} runs and settings apart"));
            }
        }
        Ok(Self { panels, sources, caveats: &comparison.caveats })
    }

    /// Writes the picture of `quantity`.
    pub fn write_svg(&self, quantity: Quantity, to: &mut dyn Write) -> io::Result<()> {
        let mut svg = String::new();
        self.draw(quantity, &mut svg).map_err(io::Error::other)?;
        to.write_all(svg.as_bytes())
    }

    fn draw(&self, quantity: Quantity, svg: &mut String) -> Drawn {
        let columns = if self.panels.len() == 4 { 2 } else { self.panels.len().min(3) };
        let rows = self.panels.len().div_ceil(columns);
        let (width, row_height) = if columns == 1 { (760, 440) } else { (480 * columns as i32, 340) };
        let lines = |text: &str| wrap(text, (width as usize - 90) / 7);
        let legend: Vec<_> = self.sources.iter().map(|source| lines(&source.to_string())).collect();
        let method = "Markers are measured; the lines between them are interpolated.";
        let notes: Vec<_> = self.caveats.iter().map(String::as_str).chain([method]).flat_map(lines).collect();
        let top = 52 + LINE * legend.iter().map(Vec::len).sum::<usize>() as i32;
        let bottom = top + row_height * rows as i32;
        let height = bottom + 16 + LINE * notes.len() as i32;

        let page = SVGBackend::with_string(svg, (width as u32, height as u32)).into_drawing_area();
        page.fill(&WHITE)?;
        page.draw(&Text::new(quantity.title(), (20, 16), (FONT, 22)))?;
        let mut y = 48;
        for (style, (source, lines)) in self.sources.iter().zip(legend).enumerate() {
            for (from, to) in
                if source.platform == Platform::Emulator { vec![(20, 28), (48, 56)] } else { vec![(20, 56)] }
            {
                page.draw(&PathElement::new([(from, y + 5), (to, y + 5)], colour(style).stroke_width(2)))?;
            }
            page.draw(&marker(style, (38, y + 5)))?;
            for line in lines {
                page.draw(&Text::new(line, (66, y), (FONT, 15)))?;
                y += LINE;
            }
        }
        let areas = page.clone().shrink((0, top), (width, bottom - top)).split_evenly((rows, columns));
        self.panels.iter().zip(areas).try_for_each(|(panel, area)| self.chart(panel, quantity, &area))?;
        for (at, note) in (0..).zip(notes) {
            page.draw(&Text::new(note, (20, bottom + 8 + LINE * at), (FONT, 15)))?;
        }
        page.present()
    }

    fn chart(&self, panel: &Panel, quantity: Quantity, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Drawn {
        let place = |point: &Point| (point.bytes as f64, quantity.of(point));
        let line = |series: &Series| series.points.iter().map(place).collect::<Vec<_>>();
        let sizes = LogAxis::around(panel.series().flat_map(line).map(|(x, _)| x), 2.0, 6);
        let values = LogAxis::around(panel.series().flat_map(line).map(|(_, y)| y), 10.0, 8);
        let mut chart = ChartBuilder::on(area)
            .caption(panel.work.to_string(), (FONT, 18))
            .margin(10)
            .margin_right(30)
            .x_label_area_size(44)
            .y_label_area_size(72)
            .build_cartesian_2d(sizes, values)?;
        chart
            .configure_mesh()
            .bold_line_style(BLACK.mix(0.12))
            .light_line_style(TRANSPARENT)
            .label_style((FONT, 14))
            .x_desc("Size of a rank's largest buffer")
            .y_desc(quantity.unit())
            .x_label_formatter(&|&bytes| size_text(bytes as u64))
            .y_label_formatter(&|&value| {
                if (1e-4..1e7).contains(&value) {
                    format!("{}", value as f32)
                } else {
                    format!("{value:.0e}")
                }
            })
            .draw()?;
        for series in panel.series() {
            let style = self.sources.iter().take_while(|&&source| *source != series.source).count();
            let stroke = colour(style).stroke_width(2);
            if series.source.platform == Platform::Emulator {
                chart.draw_series(DashedLineSeries::new(line(series), 6, 5, stroke))?;
            } else {
                chart.draw_series(LineSeries::new(line(series), stroke))?;
            }
            let pixels: Vec<_> = line(series).iter().map(|place| chart.backend_coord(place)).collect();
            let (left, top) = area.get_base_pixel();
            pixels.into_iter().try_for_each(|(x, y)| area.draw(&marker(style, (x - left, y - top))))?;
        }
        Ok(())
    }
}

impl Quantity {
    fn title(self) -> &'static str {
        match self {
            Self::Latency => "Time of one call (lower is better)",
            Self::Bandwidth => "Algorithm bandwidth (higher is better)",
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Latency => "Time (µs)",
            Self::Bandwidth => "Bandwidth (GB/s)",
        }
    }

    fn of(self, point: &Point) -> f64 {
        match self {
            Self::Latency => point.us,
            Self::Bandwidth => point.bytes as f64 / point.us / 1e3,
        }
    }
}

type Drawn = Result<(), DrawingAreaErrorKind<io::Error>>;

const FONT: &str = "sans-serif";
/// Pixels from one line of text to the next.
const LINE: i32 = 19;
/// Okabe and Ito's colours, which colour-blind readers can tell apart, less their yellow.
const COLOURS: [(u8, u8, u8); 7] =
    [(0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233), (0, 0, 0)];
/// The corners of each marker.
const MARKERS: [&[(i32, i32)]; 4] = [
    &[(-3, -3), (3, -3), (3, 3), (-3, 3)],
    &[(0, -5), (5, 4), (-5, 4)],
    &[(0, -5), (5, 0), (0, 5), (-5, 0)],
    &[(0, 5), (5, -4), (-5, -4)],
];
/// The two lengths share no factor, so this many styles differ.
const STYLES: usize = COLOURS.len() * MARKERS.len();

fn colour(style: usize) -> RGBColor {
    let (red, green, blue) = COLOURS[style % COLOURS.len()];
    RGBColor(red, green, blue)
}

fn marker(style: usize, (x, y): (i32, i32)) -> Polygon<(i32, i32)> {
    let corners: Vec<_> =
        MARKERS[style % MARKERS.len()].iter().map(|(right, down)| (x + right, y + down)).collect();
    Polygon::new(corners, colour(style))
}

/// `text` in lines of at most `columns` characters, broken at spaces where there are any.
fn wrap(mut text: &str, columns: usize) -> Vec<String> {
    let mut lines = Vec::new();
    while let Some((limit, _)) = text.char_indices().nth(columns) {
        let (line, rest) = text.split_at(text[..limit].rfind(' ').map_or(limit, |space| space + 1));
        lines.push(line.to_owned());
        text = rest;
    }
    lines.push(text.to_owned());
    lines
}

/// A log axis with ticks at round values, and a margin so that no marker sits on the frame.
struct LogAxis {
    range: Range<f64>,
    ticks: Vec<f64>,
}

impl LogAxis {
    /// An axis from the power of `base` below `values` to that above, with at most `most` ticks.
    fn around(values: impl Iterator<Item = f64>, base: f64, most: usize) -> Self {
        let (low, high) =
            values.fold((f64::MAX, 0.0), |(low, high), value| (value.min(low), value.max(high)));
        let (low, high) = ((low.log(base) + 1e-9).floor() as i32, (high.log(base) - 1e-9).ceil() as i32);
        let step = ((high - low + 1) as usize).div_ceil(most) as i32;
        let mut ticks: Vec<_> =
            (low..=high).filter(|power| power % step == 0).map(|power| base.powi(power)).collect();
        if base == 10.0 && high - low <= 2 {
            ticks.extend((low..high).flat_map(|power| [2.0, 5.0].map(|digit| digit * base.powi(power))));
        }
        let margin = base.powf(0.03 * f64::from(high - low).max(1.0));
        Self { range: base.powi(low) / margin..base.powi(high) * margin, ticks }
    }
}

impl Ranged for LogAxis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let share = (value / self.range.start).ln() / (self.range.end / self.range.start).ln();
        first + (f64::from(last - first) * share).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}
