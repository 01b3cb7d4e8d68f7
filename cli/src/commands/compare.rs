//! `accl compare`: ratios, crossovers and plots.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use accl_benches::compare::plot::{Picture, Quantity};
use accl_benches::compare::{self, Comparison, Pair, Point, Stated, Work};
use accl_benches::results::Platform;
use accl_peer::cluster::MAX_RANKS;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::destination::{Destination, distinct};
use crate::failure::Failure;

/// Compare results, and find the size at which FPGA offload overtakes the CPU
///
/// It reads the files of `accl bench`, the logs of upstream's Coyote test (acclRANK.log) and the CSV
/// files of upstream's bench (profile_RANK.csv). The files of a run's ranks are taken together.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  accl compare cpu.csv accl_results/ --latency-plot latency.svg\n  \
    accl compare cpu.json profile_*.csv --ranks 4 --platform hardware\n  \
    accl compare before.csv after.csv")]
pub struct Args {
    /// Files of results, or folders of upstream's. The first run is the baseline
    #[arg(value_name = "FILE", required = true)]
    paths: Vec<PathBuf>,
    /// How many ranks wrote upstream's bench CSV; once for each such run
    #[arg(long, value_name = "N", value_delimiter = ',',
        value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_RANKS as u64))]
    ranks: Vec<usize>,
    /// What wrote upstream's bench CSV; once for each such run
    #[arg(long, value_name = "P", value_delimiter = ',', ignore_case = true,
        value_parser = PossibleValuesParser::new(["hardware", "emulator"]).try_map(|name| name.parse::<Platform>()))]
    platform: Vec<Platform>,
    /// Write the ratios as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Draw time against size as SVG
    #[arg(long, value_name = "FILE")]
    latency_plot: Option<PathBuf>,
    /// Draw bandwidth against size as SVG
    #[arg(long, value_name = "FILE")]
    bandwidth_plot: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let files = compare::files(&args.paths).map_err(Failure::refused)?;
    let outputs = [&args.csv, &args.latency_plot, &args.bandwidth_plot];
    distinct(files.iter().chain(outputs.into_iter().flatten())).map_err(Failure::refused)?;
    let stated = Stated { ranks: args.ranks, platforms: args.platform };
    let comparison = Comparison::read(&files, &stated).map_err(Failure::refused)?;

    let open = |path: &PathBuf| Destination::open(path).map_err(Failure::refused);
    let csv = args.csv.as_ref().map(open).transpose()?;
    let mut plots = Vec::new();
    for (path, quantity) in
        [(&args.latency_plot, Quantity::Latency), (&args.bandwidth_plot, Quantity::Bandwidth)]
    {
        if let Some(path) = path {
            plots.push((open(path)?, Picture::new(&comparison).map_err(Failure::refused)?, quantity));
        }
    }
    csv.map_or(Ok(()), |file| file.write(|to| comparison.write_csv(to))).map_err(Failure::failed)?;
    for (file, picture, quantity) in plots {
        file.write(|to| picture.write_svg(quantity, to)).map_err(Failure::failed)?;
    }
    match print(&comparison, &mut BufWriter::new(io::stdout().lock())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::failed(error)),
        _ => Ok(()),
    }
}

fn print(comparison: &Comparison, to: &mut impl Write) -> io::Result<()> {
    let mut interpolated = false;
    for pair in comparison.panels.iter().flat_map(|panel| panel.pairs()) {
        interpolated |= pair.ratios.iter().any(|ratio| !ratio.baseline.measured || !ratio.other.measured);
        print_pair(&pair, to)?;
    }
    writeln!(
        to,
        "Bytes are those of a rank's largest buffer. A speedup above 1 means that the other is faster."
    )?;
    if interpolated {
        writeln!(to, "A time marked ~ is interpolated between the measured sizes on either side.")?;
    }
    comparison.caveats.iter().try_for_each(|caveat| writeln!(to, "{caveat}"))?;
    if !comparison.left_out.is_empty() {
        writeln!(
            to,
            "Left out, with nothing to set against: {}.",
            Work::list(comparison.left_out.iter().copied())
        )?;
    }
    to.flush()
}

fn print_pair(pair: &Pair<'_>, to: &mut impl Write) -> io::Result<()> {
    writeln!(to, "{}", pair.baseline.work)?;
    writeln!(to, "  baseline: {}\n  other:    {}", pair.baseline.source, pair.other.source)?;
    if !pair.ratios.is_empty() {
        writeln!(to, "{:>14}{:>14}{:>14}{:>11}", "bytes", "baseline_us", "other_us", "speedup")?;
    }
    let time = |point: Point| format!("{}{:.2}", if point.measured { "" } else { "~" }, point.us);
    for ratio in &pair.ratios {
        let (bytes, speedup) = (ratio.bytes(), ratio.speedup());
        let decimals = (1.0 - speedup.log10().floor()).max(2.0) as usize;
        writeln!(
            to,
            "{bytes:>14} {:>13} {:>13} {speedup:>10.decimals$}",
            time(ratio.baseline),
            time(ratio.other)
        )?;
    }
    writeln!(to, "{}\n", pair.verdict())
}
