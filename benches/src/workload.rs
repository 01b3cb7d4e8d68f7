//! What can be measured, and how a size in bytes becomes a call.

use accl_peer::{Call, DType, Function, Op};
use serde::{Deserialize, Serialize};

/// What one row of results measures.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[allow(missing_docs, reason = "the collectives are the calls of those names")]
#[non_exhaustive]
pub enum Workload {
    /// Half a round trip between the first rank and the last.
    Pingpong,
    /// One message of a window that the first rank sends the last, which answers once.
    Bandwidth,
    Barrier,
    Bcast,
    Scatter,
    Gather,
    Allgather,
    Reduce,
    Allreduce,
    ReduceScatter,
    Alltoall,
    /// Every rank sends to the next and receives from the one before.
    Sendrecv,
    Scan,
    Exscan,
    Scatterv,
    Gatherv,
    Allgatherv,
    ReduceScatterv,
    Alltoallv,
}

impl Workload {
    /// Whether only the first and the last rank take part.
    pub(crate) fn is_pair(self) -> bool {
        matches!(self, Self::Pingpong | Self::Bandwidth)
    }

    /// Whether an FPGA can take part.
    pub fn is_in_firmware(self) -> bool {
        self <= Self::Alltoall
    }

    /// The call that is timed; between two ranks, the first rank's.
    pub fn op(self) -> Op {
        match self {
            Self::Pingpong | Self::Bandwidth | Self::Sendrecv => Op::Send,
            Self::Barrier => Op::Barrier,
            Self::Bcast => Op::Bcast,
            Self::Scatter => Op::Scatter,
            Self::Gather => Op::Gather,
            Self::Allgather => Op::Allgather,
            Self::Reduce => Op::Reduce,
            Self::Allreduce => Op::Allreduce,
            Self::ReduceScatter => Op::ReduceScatter,
            Self::Alltoall => Op::Alltoall,
            Self::Scan => Op::Scan,
            Self::Exscan => Op::Exscan,
            Self::Scatterv => Op::Scatterv,
            Self::Gatherv => Op::Gatherv,
            Self::Allgatherv => Op::Allgatherv,
            Self::ReduceScatterv => Op::ReduceScatterv,
            Self::Alltoallv => Op::Alltoallv,
        }
    }

    /// How many times a call's count the largest buffer holds.
    pub fn blocks(self, ranks: usize) -> usize {
        let (input, output) = Call::new(self.op(), 0, DType::F32).blocks(0, ranks);
        input.max(output)
    }

    /// The share of the largest buffer that crosses a rank's link in the best algorithm. It turns
    /// algorithm bandwidth into bus bandwidth, as nccl-tests does.
    pub(crate) fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => 2.0 * others,
            _ if self.blocks(ranks) > 1 => others,
            _ => 1.0,
        }
    }
}

/// One row's worth of work.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    /// What is measured.
    pub workload: Workload,
    /// The size asked for, of a rank's largest buffer.
    pub bytes: usize,
    /// The call, with root 0 and the last rank as peer. Its count is rounded down, but not to zero.
    pub call: Call,
}

impl Cell {
    /// The cell of `workload` at `bytes`. With `compressed`, f32 crosses the wire as f16.
    pub fn new(
        workload: Workload,
        bytes: usize,
        ranks: usize,
        (dtype, compressed): (DType, bool),
        function: Function,
    ) -> Self {
        let count =
            (bytes / dtype.width()).checked_div(workload.blocks(ranks)).map_or(0, |count| count.max(1));
        let mut call = Call::new(workload.op(), count, dtype);
        (call.function, call.peer) = (function, ranks - 1);
        if compressed && workload != Workload::Barrier {
            call.types.wire = DType::F16;
        }
        Self { workload, bytes: if count == 0 { 0 } else { bytes }, call }
    }

    /// The bytes that the largest buffer really holds.
    pub(crate) fn buffer_bytes(&self, ranks: usize) -> usize {
        self.call.count * self.workload.blocks(ranks) * self.call.types.full().width()
    }
}
