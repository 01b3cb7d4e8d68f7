//! What the wire does not negotiate: who is an FPGA, and how the FPGAs were set up.

use serde::{Deserialize, Serialize};

/// The eager limit of a card, whatever its host passes to `initialize()` (V2).
pub const CARD_EAGER_LIMIT: usize = 32768;

/// What stands behind a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum RankKind {
    /// Upstream's firmware, on a card or in its emulator.
    Fpga,
    /// This library.
    Cpu,
}

/// The values that the FPGA hosts passed to `initialize()`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firmware {
    /// How many eager messages an FPGA can hold.
    pub rx_buffer_count: usize,
    /// Bytes in each of those buffers, and so in one piece of an eager call (E2).
    pub rx_buffer_size: usize,
    /// Calls of more bytes than this use rendezvous (E1). A card has [`CARD_EAGER_LIMIT`].
    pub max_eager_bytes: usize,
    /// Bytes in each of an FPGA's three spare buffers.
    pub max_rendezvous_bytes: usize,
    /// Whether the FPGAs' call buffers are in host memory.
    pub host_buffers: bool,
    /// How results are rounded to f16 (A3).
    pub f16_rounding: Rounding,
    /// When a flat tree gives way to a binary one.
    pub tuning: Tuning,
    /// Faults that this firmware has been patched not to have.
    pub fixed_faults: Vec<Fault>,
    /// How the cards' TCP engine was built. Unless it is stated, a rank allows for either build.
    pub tcp_build: Option<TcpBuild>,
}

impl Default for Firmware {
    fn default() -> Self {
        Self {
            rx_buffer_count: 16,
            rx_buffer_size: 1024,
            max_eager_bytes: 1024,
            max_rendezvous_bytes: 32768,
            host_buffers: false,
            f16_rounding: Rounding::Nearest,
            tuning: Tuning::for_rendezvous_limit(32768),
            fixed_faults: Vec::new(),
            tcp_build: None,
        }
    }
}

/// The five thresholds of the firmware's flat trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// How many writes a large gather has under way at once.
    pub gather_flat_tree_max_fanin: usize,
    /// A gather of more bytes per rank than this is large.
    pub gather_flat_tree_max_bytes: usize,
    /// A broadcast among more ranks than this uses a binary tree.
    pub bcast_flat_tree_max_ranks: usize,
    /// A reduce among at most this many ranks is flat.
    pub reduce_flat_tree_max_ranks: usize,
    /// A reduce of at most this many bytes is flat.
    pub reduce_flat_tree_max_bytes: usize,
}

impl Tuning {
    /// The thresholds that upstream's driver sets, given `max_rendezvous_bytes`.
    pub fn for_rendezvous_limit(max_rendezvous_bytes: usize) -> Self {
        Self {
            gather_flat_tree_max_fanin: 2,
            gather_flat_tree_max_bytes: 32 * 1024,
            bcast_flat_tree_max_ranks: 3,
            reduce_flat_tree_max_ranks: 4,
            reduce_flat_tree_max_bytes: (max_rendezvous_bytes / 4).min(32 * 1024),
        }
    }
}

/// How a value is rounded to f16 (A3).
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Rounding {
    /// To the nearest, ties to even.
    Nearest,
    /// Toward zero, as upstream's emulator does.
    Zero,
}

/// Where a card's TCP engine keeps what it has received: upstream's option `TCP_RX_BYPASS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum TcpBuild {
    /// In a ring in DRAM, which is ACCL's default for EasyNet (N1 to N3, N8).
    Dram,
    /// In a queue on the chip, which is Coyote's default.
    Bypass,
}

/// A set of schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Family {
    /// The messages that an FPGA would send. A communicator with an FPGA always uses these.
    Firmware,
    /// The fastest schedules for CPU ranks.
    Tuned,
}

/// A fault of upstream's firmware, as numbered in `spec/faults.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(ascii_case_insensitive)]
#[non_exhaustive]
pub enum Fault {
    /// An eager allreduce piece leaves its last chunk empty.
    F1,
    /// An eager broadcast from the last rank repeats its first piece.
    F2,
    /// A rendezvous gather offers an address to the wrong rank.
    F3,
    /// A tree reduce among a power of two never writes its output.
    F4,
    /// A tree reduce reads an operand from the wrong memory.
    F5,
    /// A rendezvous reduce overruns a spare buffer.
    F6,
    /// Receives that span messages fill a queue that is never emptied.
    F7,
    /// A transfer is cut at a size that is no multiple of 64.
    F8,
    /// A transfer of four or more messages hangs the emulator.
    F9,
    /// An early offer is taken for another call's.
    F10,
    /// Messages of two communicators are swapped.
    F11,
    /// A receive spans more messages than there are buffers.
    F12,
    /// A message is longer than a receive buffer.
    F13,
    /// Host-memory flags are swapped or stale.
    F14,
    /// An input and an output of different types are confused.
    F15,
    /// An f16 wire is named for f16 buffers.
    F16,
    /// A receive spans a message that is no multiple of 64 bytes.
    F17,
    /// A tree reduce in host memory misplaces its spare buffers.
    F18,
    /// Another node's message interrupts a long eager one over RDMA.
    F19,
    /// Too many offers and dones are set aside.
    F20,
    /// A tree reduce offers a buffer that is in use.
    F21,
    /// A done overtakes its write inside the emulator.
    F22,
    /// Coyote mangles a payload that is no multiple of 4 bytes.
    F23,
    /// Rendezvous on TCP or UDP.
    U1,
    /// An alltoall with compression or streams.
    U2,
    /// A call, type or function that the firmware does not have.
    U3,
    /// A message from an FPGA is so long that its datagrams could change places unnoticed.
    U4,
}
