//! The log of upstream's Coyote test (`format_log` in `test/host/Coyote/test.cpp`).
//!
//! Its `size` is the call's count in bytes, so one block of a scatter, gather or allgather. It has
//! no column for the platform or the element type, so our lines put those in `stack`, as in
//! `cpu-tcp-f32`. Upstream writes only `tcp` or `rdma` there, and its `plot.py` takes any text.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::results::{Report, Row};
use crate::workload::Workload;

/// The names that `plot.py` gives the columns. The log has no header.
pub(crate) const COLUMNS: [&str; 13] = [
    "collective",
    "number_of_nodes",
    "rank_id",
    "number_of_banks",
    "size",
    "rx_buffer_size",
    "segment_size",
    "max_pkt_size",
    "execution_time",
    "throughput",
    "host",
    "protoc",
    "stack",
];

/// Writes each row as rank 0's line, since `plot.py` keeps no other rank's for reduce and gather.
///
/// Barrier and bandwidth are left out: the log has no place for them.
pub fn write_log(report: &Report, to: &mut dyn Write) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(to);
    report.rows.iter().filter(|row| holds(row.op)).try_for_each(|row| writer.serialize(Line::new(row)))?;
    writer.flush()
}

/// Whether the log has lines for `workload`.
pub fn holds(workload: Workload) -> bool {
    workload.is_in_firmware() && !matches!(workload, Workload::Barrier | Workload::Bandwidth)
}

/// One rank's time in one call.
#[derive(Serialize, Deserialize)]
pub(crate) struct Line {
    pub collective: String,
    pub number_of_nodes: usize,
    pub rank_id: usize,
    pub number_of_banks: usize,
    pub size: u64,
    pub rx_buffer_size: usize,
    pub segment_size: usize,
    pub max_pkt_size: usize,
    /// Microseconds.
    pub execution_time: f64,
    /// Gb/s for sendrecv, and otherwise zero.
    pub throughput: f64,
    pub host: String,
    pub protoc: String,
    pub stack: String,
}

impl Line {
    fn new(row: &Row) -> Self {
        let (size, pair) = ((row.count * row.dtype.width()) as u64, row.op == Workload::Pingpong);
        let shared = if row.shared_buffers { "-shared" } else { "" };
        let compressed = if row.wire_dtype == row.dtype { "" } else { "-compressed" };
        Self {
            collective: if pair { "sendrecv".into() } else { row.op.to_string() },
            number_of_nodes: row.ranks,
            rank_id: 0,
            number_of_banks: row.rx_buffer_count,
            size,
            rx_buffer_size: row.rx_buffer_size,
            segment_size: row.max_segment_size,
            max_pkt_size: MAX_PKT_SIZE,
            execution_time: row.median_us,
            throughput: if pair { (row.algbw_gb_s * 8e6).round() / 1e6 } else { 0.0 },
            host: "host".into(),
            protoc: format!("{}{shared}{compressed}", row.schedule),
            stack: format!("{}-{}-{}", row.platform, row.transport, row.dtype),
        }
    }
}

/// Upstream's test writes this constant, whatever the network does.
const MAX_PKT_SIZE: usize = 4096;
