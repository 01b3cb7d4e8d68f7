//! Sets results side by side: ours, and those of upstream's programs. See `docs/benchmarking.md`.
//!
//! Files make up a *run*. A run has a [`Series`] for each call, number of ranks and set of
//! settings. A [`Panel`] holds the series that did the same work, and a [`Pair`] sets one of the
//! first run, the baseline, against one of another.

mod formats;
mod pair;
pub mod plot;
mod runs;
mod series;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;

pub use pair::{Lead, Pair, Ratio};
pub use runs::{Stated, files};
pub use series::{Clock, Point, Series, Source, Work, size_text};

use crate::results::Platform;
use crate::workload::Workload;

/// The most bytes in one file of results.
pub const MAX_FILE_BYTES: u64 = 64 << 20;
/// The most series that did the same work.
pub(crate) const MAX_SERIES: usize = 32;

/// Why results cannot be compared. The message names the file, and the line if there is one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CompareError(String);

/// What the runs have in common.
#[derive(Debug)]
pub struct Comparison {
    /// The work that the baseline and another run both did.
    pub panels: Vec<Panel>,
    /// What a reader must know in order not to be misled by the figures.
    pub caveats: Vec<String>,
    /// The work that could not be compared.
    pub left_out: Vec<Work>,
}

/// The series that did the same work.
#[derive(Debug)]
pub struct Panel {
    /// That work.
    pub work: Work,
    /// The baseline's series.
    pub baselines: Vec<Series>,
    /// Those of the other runs.
    pub others: Vec<Series>,
}

impl Comparison {
    /// Reads `files`, of which the first belongs to the baseline.
    pub fn read(files: &[PathBuf], stated: &Stated) -> Result<Self, CompareError> {
        let runs = runs::read(files, stated)?;
        if runs.len() < 2 {
            return Err(CompareError(
                "these files are one run: give a second, such as a CSV file from `accl bench`".into(),
            ));
        }
        let mut panels = BTreeMap::new();
        for (index, run) in runs.into_iter().enumerate() {
            for series in run {
                let work = series.work;
                let panel = panels.entry(work).or_insert(Panel { work, baselines: vec![], others: vec![] });
                if index == 0 { &mut panel.baselines } else { &mut panel.others }.push(series);
                if panel.series().count() > MAX_SERIES {
                    return Err(CompareError(format!("{work} has more than {MAX_SERIES} series")));
                }
            }
        }
        let (panels, lone): (Vec<_>, Vec<_>) =
            panels.into_values().partition(|panel| !panel.baselines.is_empty() && !panel.others.is_empty());
        if panels.is_empty() {
            let list = |baseline| {
                let panels = lone.iter().filter(|panel| panel.others.is_empty() == baseline);
                Work::list(panels.map(|panel| panel.work))
            };
            return Err(CompareError(format!(
                "the runs have no call in common with the same number of ranks and size of element\n  \
                 the first has: {}\n  the rest have: {}",
                list(true),
                list(false)
            )));
        }
        let left_out = lone.iter().map(|panel| panel.work).collect();
        Ok(Self { caveats: caveats(&panels), panels, left_out })
    }

    /// Writes every ratio as a line of CSV.
    pub fn write_csv(&self, to: &mut dyn Write) -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(to);
        let header = "op,ranks,element_bytes,bytes,baseline_us,other_us,speedup,interpolated,\
                      baseline,baseline_platform,baseline_clock,other,other_platform,other_clock";
        writer.write_record(header.split(','))?;
        let side = |series: &Series| {
            let source = &series.source;
            (source.to_string(), source.platform, source.clock.to_string())
        };
        let rounded = |value: f64| format!("{value:.4}");
        for pair in self.panels.iter().flat_map(Panel::pairs) {
            let Work { op, ranks, width } = pair.baseline.work;
            for ratio in &pair.ratios {
                let figures = [ratio.baseline.us, ratio.other.us, ratio.speedup()].map(rounded);
                let interpolated = match (ratio.baseline.measured, ratio.other.measured) {
                    (false, _) => "baseline",
                    (_, false) => "other",
                    _ => "",
                };
                let work = (op, ranks, width, ratio.bytes());
                writer.serialize((work, figures, interpolated, side(pair.baseline), side(pair.other)))?;
            }
        }
        writer.flush()
    }
}

impl Panel {
    /// Every series, the baseline's first.
    pub fn series(&self) -> impl Iterator<Item = &Series> {
        self.baselines.iter().chain(&self.others)
    }

    /// Each other series against the baseline's: those of its element type, or else all.
    pub fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        self.others.iter().flat_map(|other| {
            let exact = self.baselines.iter().any(|baseline| baseline.dtype == other.dtype);
            let baselines = self.baselines.iter().filter(move |one| !exact || one.dtype == other.dtype);
            baselines.map(move |baseline| Pair::new(baseline, other))
        })
    }
}

fn caveats(panels: &[Panel]) -> Vec<String> {
    let series = || panels.iter().flat_map(Panel::series);
    let timed_by = |clock| series().any(|series| series.source.clock == clock);
    let both_clocks = timed_by(Clock::Engine) && timed_by(Clock::Wall);
    let ran_on = |platform| series().any(|series| series.source.platform == platform);
    let local = |series: &Series| {
        series.source.platform == Platform::Cpu && series.source.hosts == Some(1) && series.work.ranks > 1
    };
    let general = [
        (
            ran_on(Platform::Hardware) && series().any(local),
            "CPU ranks on one host cross no network. For like with like, run one on each FPGA's host.",
        ),
        (ran_on(Platform::Emulator), "Emulator time says nothing about the speed of an FPGA."),
        (
            both_clocks,
            "Engine time is set beside host wall time. Engine time leaves out the host's call and any \
             copy between host and device buffers, which favours the engine.",
        ),
        (
            both_clocks && panels.iter().any(|panel| panel.work.op == Workload::Pingpong),
            "Our pingpong is half a round trip. Upstream's sendrecv is the slower of one send and its recv.",
        ),
    ];
    let particular: BTreeSet<_> = series().flat_map(|series| &series.caveats).collect();
    let general = general.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned());
    general.chain(particular.into_iter().cloned()).collect()
}
