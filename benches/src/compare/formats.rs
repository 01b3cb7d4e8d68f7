//! What a line of each format means.

use accl_peer::cluster::MAX_RANKS;
use accl_peer::cluster::values::choice;
use accl_peer::{DType, Function, Op};
use serde::Deserialize;
use serde_json::Value;

use super::series::{Clock, Work, size_text};
use super::table::{Layout, Table};
use crate::coyote;
use crate::results::{FORMAT, Platform};
use crate::workload::Workload;

/// The most elements in one block of a call.
const MAX_COUNT: u64 = 1 << 40;
/// The times that a call can take, in microseconds: from a picosecond to eleven days.
const TIMES: std::ops::RangeInclusive<f64> = 1e-6..=1e12;

/// One time from a file. `None` stands for what the file does not say.
pub struct Sample {
    pub op: Workload,
    pub ranks: Option<usize>,
    /// Whose time it is. Our own results hold the slowest rank's as rank 0's.
    pub rank: Option<usize>,
    /// Elements in one block.
    pub count: u64,
    pub dtype: DType,
    /// Zero if the rank did not take part, or its counter did not run.
    pub us: f64,
    pub platform: Option<Platform>,
    pub clock: Clock,
    pub hosts: Option<usize>,
    pub settings: String,
}

impl Sample {
    /// The work among `ranks`, and the bytes in a rank's largest buffer.
    pub fn work(&self, ranks: usize) -> (Work, u64) {
        let width = if self.op == Workload::Barrier { 0 } else { self.dtype.width() };
        let ranks = if self.op.op() == Op::Send { 2 } else { ranks };
        (Work { op: self.op, ranks, width }, self.count * (self.op.blocks(ranks) * width) as u64)
    }

    fn checked(self) -> Result<Self, String> {
        match (self.ranks, self.rank) {
            (Some(ranks), _) if !(1..=MAX_RANKS).contains(&ranks) => {
                Err(format!("{ranks} is not a number of ranks from 1 to {MAX_RANKS}"))
            }
            (Some(ranks), Some(rank)) if rank >= ranks => Err(format!("{ranks} ranks have no rank {rank}")),
            _ if self.count > MAX_COUNT || (self.count == 0 && self.op != Workload::Barrier) => {
                Err(format!("{} is not a count from 1 to {MAX_COUNT}", self.count))
            }
            _ if self.us != 0.0 && !TIMES.contains(&self.us) => {
                Err(format!("{:?} us is not the time of a call", self.us))
            }
            _ => Ok(self),
        }
    }
}

/// The samples in `text`, whichever format it has.
pub fn samples(text: &str) -> Result<(Layout, Vec<Sample>), String> {
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    if text.trim_start().starts_with('{') {
        return Ok((Layout::Ours, json(text)?));
    }
    let table = Table::find(text).ok_or(
        "this is not UTF-8 text in a known format: the CSV or JSON of `accl bench`, a Coyote log of 13 \
         columns, or a CSV file with the columns Test, Param and Cycles. From a spreadsheet, save it as \
         \"CSV UTF-8\"",
    )?;
    let mut samples = Vec::new();
    let mut keep = |sample: Sample| sample.checked().map(|sample| samples.push(sample));
    match table.layout {
        Layout::Ours => table.each(|row| keep(ours(row)?)),
        Layout::Coyote => table.each(|line| keep(logged(line)?)),
        Layout::Profile => table.each(|line| keep(profiled(line)?)),
    }?;
    Ok((table.layout, samples))
}

/// The columns of [`Row`](crate::results::Row) that count here. Others may come and go.
#[derive(Deserialize)]
struct OurRow {
    format: u64,
    op: Workload,
    ranks: usize,
    count: u64,
    median_us: f64,
    dtype: DType,
    wire_dtype: DType,
    function: Option<Function>,
    schedule: String,
    transport: String,
    shared_buffers: bool,
    platform: Platform,
    hosts: usize,
}

fn json(text: &str) -> Result<Vec<Sample>, String> {
    let report: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    report["format"].as_u64().map_or(Ok(()), known_format)?;
    let rows = report["rows"].as_array().ok_or("it has no \"rows\", so it is not from `accl bench`")?;
    let sample = |row: &Value| ours(OurRow::deserialize(row).map_err(|error| error.to_string())?)?.checked();
    (1..).zip(rows).map(|(at, row)| sample(row).map_err(|error| format!("row {at}: {error}"))).collect()
}

fn known_format(format: u64) -> Result<(), String> {
    if format > FORMAT.into() {
        return Err(format!("format {format} is from a later release; this one reads up to format {FORMAT}"));
    }
    Ok(())
}

fn ours(row: OurRow) -> Result<Sample, String> {
    known_format(row.format)?;
    let [transport, schedule] = [row.transport, row.schedule].map(|name| name.trim().to_lowercase());
    let mut settings = vec![transport, schedule, row.dtype.to_string()];
    settings.extend((row.wire_dtype != row.dtype).then(|| format!("{} on the wire", row.wire_dtype)));
    settings.extend(row.function.filter(|&function| function != Function::Sum).map(|f| f.to_string()));
    settings.extend(row.shared_buffers.then(|| "shared buffers".into()));
    Ok(Sample {
        op: row.op,
        ranks: Some(row.ranks),
        rank: Some(0),
        count: row.count,
        dtype: row.dtype,
        us: row.median_us,
        platform: Some(row.platform),
        clock: Clock::Wall,
        hosts: Some(row.hosts),
        settings: settings.join(", "),
    })
}

fn logged(line: coyote::Line) -> Result<Sample, String> {
    let coyote::Line { host, protoc, stack, rx_buffer_size, size, .. } = line;
    let op = upstream_op(&line.collective)?;
    let unknown = || format!("the stack {stack:.80?} is not tcp, rdma or one that `accl bench` writes");
    let (platform, clock, dtype, settings) = if matches!(&*stack, "tcp" | "rdma") {
        let floats = matches!(op, Workload::Gather | Workload::Allgather | Workload::Reduce);
        let mut settings = format!("{stack}, {protoc}, {host} memory");
        // Upstream's test logs its flags, and heeds this one in eager mode only, and the number of banks never.
        if protoc == "eager" {
            settings += &format!(", {} rx buffers", size_text(rx_buffer_size as u64));
        }
        // It exits unless it has a card, so this is never emulator time.
        (Platform::Hardware, Clock::Engine, if floats { DType::F32 } else { DType::I32 }, settings)
    } else {
        let (platform, rest) = stack.split_once('-').ok_or_else(unknown)?;
        let (transport, dtype) = rest.rsplit_once('-').ok_or_else(unknown)?;
        let (platform, dtype) = platform.parse().ok().zip(dtype.parse().ok()).ok_or_else(unknown)?;
        (platform, Clock::Wall, dtype, format!("{transport}, {protoc}, {dtype}"))
    };
    if !size.is_multiple_of(dtype.width() as u64) {
        return Err(format!("a size of {size} bytes is no whole number of {dtype} elements"));
    }
    Ok(Sample {
        op,
        ranks: Some(line.number_of_nodes),
        rank: Some(line.rank_id),
        count: size / dtype.width() as u64,
        dtype,
        us: line.execution_time,
        platform: Some(platform),
        clock,
        hosts: None,
        settings,
    })
}

/// A line from `ACCLBenchmark::TearDown` in upstream's `test/host/xrt/include/fixture.hpp`.
#[derive(Deserialize)]
struct Profiled {
    /// As in `benchmark_allreduce/6`.
    test: String,
    /// The base-2 logarithm of the count.
    param: u32,
    /// Nanoseconds, despite the name.
    cycles: u64,
}

fn profiled(line: Profiled) -> Result<Sample, String> {
    let name = line.test.trim_start_matches("benchmark_");
    let count = 1u32.checked_shl(line.param);
    Ok(Sample {
        op: upstream_op(name.split_once('/').map_or(name, |(name, _)| name))?,
        ranks: None,
        rank: None,
        count: count.ok_or_else(|| format!("Param {} is not log2 of a 32-bit count", line.param))?.into(),
        dtype: DType::F32,
        us: line.cycles as f64 / 1e3,
        platform: None,
        clock: Clock::Engine,
        hosts: None,
        settings: "device memory".into(),
    })
}

fn upstream_op(name: &str) -> Result<Workload, String> {
    match name {
        "sendrecv" => Ok(Workload::Pingpong),
        "broadcast" => Ok(Workload::Bcast),
        _ => choice(name),
    }
}
