//! The program that stands behind a rank and makes its calls.
//!
//! A test or a benchmark drives every rank through a [`Host`], so it can keep calls apart without
//! ACCL's barrier (F10).

mod cpu;
mod driver;
mod emulator;
mod process;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use accl_protocol::call::{Call, Op, Types};
use accl_protocol::element::{DType, Function};
use accl_protocol::settings::Firmware;
use accl_protocol::{Node, Rank};
use serde::{Deserialize, Serialize};

pub use self::cpu::CpuHost;
pub use self::emulator::EmulatorHost;
use crate::trace::Hex;

/// Makes the calls of one rank. `spec/agent.md` describes each method (G4 to G7).
pub trait Host: Send {
    /// What runs the rank.
    fn device(&self) -> Device;

    /// Creates the communicator of these world ranks, and returns its number. The world's is 0.
    fn communicator(&mut self, nodes: &[Node], limit: &Limit) -> Result<usize>;

    /// Fills the buffers of some calls, in place of the last ones.
    fn prepare(&mut self, orders: Vec<Order>, limit: &Limit) -> Result<()>;

    /// Makes the prepared calls in order, `repeat` times over, and says how long each took.
    fn run(&mut self, repeat: usize, limit: &Limit) -> Result<Vec<Duration>>;

    /// The output buffer of each prepared call. It is empty where the output is a stream.
    fn outputs(&mut self, limit: &Limit) -> Result<Vec<Hex>>;
}

/// What runs a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Device {
    /// A CPU: this library, or another peer.
    Software,
    /// Upstream's emulator.
    Emulator,
    /// An FPGA.
    Hardware,
}

/// What a host's methods return.
pub type Result<T> = std::result::Result<T, HostError>;

/// Why a host did not do as it was told.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "lowercase")]
pub enum HostError {
    /// It has no way to, and did nothing.
    #[error("{0}")]
    Unsupported(String),
    /// It tried. The rank is of no more use.
    #[error("{0}")]
    Failed(String),
    /// Likewise, but only because another rank failed first.
    #[error("{0}")]
    Abandoned(String),
}

impl HostError {
    /// A failure with this cause.
    pub fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

/// When the hosts that work on one job must give up.
#[derive(Debug)]
pub struct Limit {
    span: Duration,
    deadline: Instant,
    abandoned: AtomicBool,
}

impl Limit {
    /// The longest sleep between two [`check`](Self::check)s.
    pub const GLANCE: Duration = Duration::from_millis(50);

    /// A deadline `span` from now. A span of more than a year counts as one.
    pub fn new(span: Duration) -> Self {
        let span = span.min(Duration::from_secs(365 * 24 * 3600));
        Self { span, deadline: Instant::now() + span, abandoned: AtomicBool::new(false) }
    }

    /// Ends the waits early, because one rank has failed.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    /// Fails if it is time to stop waiting for `what`.
    pub fn check(&self, what: impl std::fmt::Display) -> Result<()> {
        if Instant::now() >= self.deadline {
            Err(HostError::Failed(format!("{what} did not end within {:?}", self.span)))
        } else if self.abandoned.load(Ordering::Relaxed) {
            Err(HostError::Abandoned(format!("{what} was given up after another rank's failure")))
        } else {
            Ok(())
        }
    }
}

/// One call with its buffers (G5).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "G5 describes each field")]
pub struct Order {
    pub comm: usize,
    pub op: Op,
    pub count: usize,
    pub root: Rank,
    pub peer: Rank,
    pub tag: u32,
    pub stream_id: u8,
    pub function: Function,
    pub compressed: bool,
    pub input: Buffer,
    pub operand: Buffer,
    pub output: Buffer,
}

/// One buffer of an [`Order`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    /// The type of its elements.
    pub dtype: DType,
    /// Where it is.
    pub memory: Memory,
    /// Its length, which is 0 on a rank that has no use for it.
    pub bytes: usize,
    /// What it starts with. The rest is [`FILLER`].
    pub data: Hex,
}

/// What a buffer holds where no data is given.
pub const FILLER: u8 = 0xee;

/// Where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// On the card.
    Device,
    /// In the host's memory.
    Host,
    /// It is a stream. What a rank's streams are given comes back as its input stream.
    Stream,
}

impl Memory {
    /// Where buffers are under these settings. FPGAs must all use the same memory (F14).
    pub fn usual(firmware: &Firmware) -> Self {
        if firmware.host_buffers { Self::Host } else { Self::Device }
    }
}

impl Order {
    /// `call` as `rank` of `size` makes it, with the input and the output in `memory`, and no data yet.
    pub fn new(comm: usize, call: &Call, (rank, size): (Rank, usize), memory: [Memory; 2]) -> Self {
        let (Call { op, count, root, peer, tag, stream_id, function, types, .. }, (reads, writes)) =
            (*call, call.blocks(rank, size));
        let buffer = |dtype: DType, memory, blocks: usize| Buffer {
            dtype,
            memory,
            bytes: blocks * count * dtype.width(),
            data: Hex::default(),
        };
        Self {
            comm,
            op,
            count,
            root,
            peer,
            tag,
            stream_id,
            function,
            compressed: types.wire != types.full(),
            input: buffer(types.input, memory[0], reads),
            operand: buffer(types.operand, memory[0], usize::from(op == Op::Combine)),
            output: buffer(types.output, memory[1], writes),
        }
    }

    /// The call.
    pub fn call(&self) -> Call {
        let mut call = Call::new(self.op, self.count, self.input.dtype);
        let full =
            Types::between(Types::between(self.input.dtype, self.output.dtype).wire, self.operand.dtype);
        call.types.wire = if self.compressed { DType::F16 } else { full.wire };
        (call.types.operand, call.types.output) = (self.operand.dtype, self.output.dtype);
        (call.root, call.peer, call.tag, call.stream_id) = (self.root, self.peer, self.tag, self.stream_id);
        call.function = self.function;
        call.streamed = self.input.memory == Memory::Stream || self.output.memory == Memory::Stream;
        call
    }
}

impl Buffer {
    /// The bytes that it takes in memory.
    pub fn stored(&self) -> usize {
        if self.memory == Memory::Stream { 0 } else { self.bytes }
    }

    /// What it holds before the call.
    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = self.data.0.clone();
        bytes.resize(self.stored(), FILLER);
        bytes
    }
}

/// Makes each of `calls` in order, `repeat` times over, and says how long each took.
fn timed<T>(
    calls: &mut [T],
    repeat: usize,
    mut make: impl FnMut(&mut T) -> Result<()>,
) -> Result<Vec<Duration>> {
    let len = calls.len();
    let time = |index: usize| {
        let start = Instant::now();
        make(&mut calls[index]).map(|()| start.elapsed())
    };
    (0..repeat).flat_map(|_| 0..len).map(time).collect()
}
