//! Results, and the files that hold them.

use std::collections::HashSet;
use std::io::{self, Write};

use accl_peer::cluster::Cluster;
use accl_peer::{DType, Function};
use serde::{Deserialize, Serialize};

use crate::workload::{Cell, Workload};

/// The version of the CSV and JSON formats.
pub const FORMAT: u32 = 1;

/// What ran the ranks.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Platform {
    /// CPU ranks only.
    Cpu,
    /// At least one FPGA.
    Hardware,
    /// At least one emulator rank, whose time says nothing about an FPGA's.
    Emulator,
}

/// One measurement, with the settings behind it. It is a line of the CSV file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "docs/benchmarking.md describes each column")]
pub struct Row {
    pub op: Workload,
    pub ranks: usize,
    pub bytes: usize,
    pub median_us: f64,
    pub p99_us: f64,
    pub min_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    pub iterations: usize,
    pub count: usize,
    pub dtype: DType,
    pub wire_dtype: DType,
    pub function: Option<Function>,
    pub algorithm: String,
    pub schedule: String,
    pub transport: String,
    pub shared_buffers: bool,
    pub platform: Platform,
    pub hosts: usize,
    pub rx_buffer_count: usize,
    pub rx_buffer_size: usize,
    pub max_eager_bytes: usize,
    pub max_segment_size: usize,
    pub format: u32,
}

impl Row {
    /// The row of `cell` on `cluster`, from each iteration's time in nanoseconds. There must be one.
    pub fn new(
        cluster: &Cluster,
        cell: &Cell,
        algorithm: String,
        shared_buffers: bool,
        times: &mut [i64],
    ) -> Self {
        times.sort_unstable();
        let at = |fraction: f64| {
            times[((times.len() as f64 * fraction) as usize).min(times.len() - 1)] as f64 / 1e3
        };
        let (ranks, call, firmware) = (cluster.ranks.len(), cell.call, &cluster.firmware);
        let bandwidth = cell.buffer_bytes(ranks) as f64 / at(0.5).max(1e-3) / 1e3;
        let rounded = |value: f64| (value * 1e6).round() / 1e6;
        let hosts: HashSet<_> = cluster.roster().seats().iter().map(|seat| seat.host).collect();
        Self {
            op: cell.workload,
            ranks,
            bytes: cell.bytes,
            median_us: at(0.5),
            p99_us: at(0.99),
            min_us: at(0.0),
            algbw_gb_s: rounded(bandwidth),
            busbw_gb_s: rounded(bandwidth * cell.workload.bus_factor(ranks)),
            iterations: times.len(),
            count: call.count,
            dtype: call.types.full(),
            wire_dtype: call.types.wire,
            function: call.op.reduces().then_some(call.function),
            algorithm,
            schedule: cluster.roster().family().to_string(),
            transport: cluster.transport.to_string(),
            shared_buffers,
            platform: match (cluster.has_fpga(), cluster.transport.is_emulator()) {
                (false, _) => Platform::Cpu,
                (true, false) => Platform::Hardware,
                (true, true) => Platform::Emulator,
            },
            hosts: hosts.len(),
            rx_buffer_count: firmware.rx_buffer_count,
            rx_buffer_size: firmware.rx_buffer_size,
            max_eager_bytes: firmware.max_eager_bytes,
            max_segment_size: cluster.ranks[0].max_segment_size,
            format: FORMAT,
        }
    }
}

/// A whole run. It is the JSON file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// See [`FORMAT`].
    pub format: u32,
    /// The release that measured.
    pub version: String,
    /// The cluster file, with every setting.
    pub cluster: String,
    /// The measurements.
    pub rows: Vec<Row>,
}

impl Report {
    /// A report with no rows yet.
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            cluster: cluster.to_toml(),
            rows: Vec::new(),
        }
    }

    /// Writes a header and a line for each row.
    pub fn write_csv(&self, to: &mut dyn Write) -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(to);
        self.rows.iter().try_for_each(|row| writer.serialize(row))?;
        writer.flush()
    }

    /// Writes the report as JSON.
    pub fn write_json(&self, to: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *to, self)?;
        writeln!(to)
    }
}
