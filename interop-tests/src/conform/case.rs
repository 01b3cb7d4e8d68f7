//! What a case is: ranks, settings and calls, with no network yet.

use accl_peer::cluster::ClusterBuilder;
use accl_protocol::Rank;
use accl_protocol::call::{Call, Op, Types};
use accl_protocol::element::{DType, Function};
use accl_protocol::roster::Roster;
use accl_protocol::settings::Rounding;

use crate::host::Memory;

/// One conformance case.
#[derive(Clone, Debug)]
pub struct Case {
    /// `RULE/NAME/SEATS`, which never changes its meaning. The rule is the one in `spec/` that it is about.
    pub id: String,
    /// The test of upstream's suite that it stands for, if any.
    pub upstream: Option<&'static str>,
    /// A letter for each rank: `c` for one of this library's, `f` for an FPGA or another peer.
    pub(super) seats: String,
    pub(super) profile: Profile,
    pub(super) values: Values,
    pub(super) steps: Vec<Step>,
}

impl Case {
    /// The rule in `spec/` that it is about.
    pub fn rule(&self) -> &str {
        self.id.split('/').next().unwrap_or_default()
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.seats.len()
    }

    /// Whether `filter` is the name of its upstream test, or a run of whole words of its id.
    /// `streams` selects every case that uses one.
    pub fn matches(&self, filter: &str) -> bool {
        let words =
            |text: &str| format!("/{}/", text.trim().trim_matches('/').replace('-', "/").to_lowercase());
        let mut acts = self.steps.iter().flat_map(|step| &step.acts);
        let streams = acts.any(|act| act.memory.contains(&Some(Memory::Stream))).then_some("streams");
        [Some(&*self.id), self.upstream, streams]
            .into_iter()
            .flatten()
            .any(|name| words(name).contains(&words(filter)))
    }

    pub(super) fn new(
        name: impl std::fmt::Display,
        seats: &str,
        acts: impl IntoIterator<Item = Act>,
    ) -> Self {
        Self {
            id: format!("{name}/{seats}"),
            upstream: None,
            seats: seats.into(),
            profile: Profile::Driver,
            values: Values::Varied,
            steps: Vec::new(),
        }
        .then(acts)
    }

    /// Adds a step, which starts once every rank has finished the one before.
    pub(super) fn then(mut self, acts: impl IntoIterator<Item = Act>) -> Self {
        self.steps.push(Step {
            members: (0..self.ranks()).collect(),
            acts: acts.into_iter().collect(),
            late: None,
        });
        self
    }

    /// Makes the last step one on the communicator of these seats.
    pub(super) fn among(mut self, members: &[usize]) -> Self {
        self.steps.last_mut().into_iter().for_each(|step| step.members = members.into());
        self
    }

    /// Makes `rank` enter the last step after the others.
    pub(super) fn late(mut self, rank: Rank) -> Self {
        self.steps.last_mut().into_iter().for_each(|step| step.late = Some(rank));
        self
    }

    pub(super) fn with(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    pub(super) fn ties(self) -> Self {
        Self { values: Values::Ties, ..self }
    }

    pub(super) fn upstream(self, test: &'static str) -> Self {
        Self { upstream: Some(test), ..self }
    }
}

/// Calls that the ranks of one communicator make one after another, with nothing to keep them in step.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub members: Vec<usize>,
    /// A send comes before its recv.
    pub acts: Vec<Act>,
    pub late: Option<Rank>,
}

/// A call of one rank, or of all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Act {
    pub rank: Option<Rank>,
    pub call: Call,
    pub count: Count,
    /// Where the input and the output are, if not in the memory that the settings name.
    pub memory: [Option<Memory>; 2],
    /// How many sends a recv takes its data from (M3).
    pub sends: usize,
}

impl Act {
    /// A call of every rank, on f32.
    pub fn all(op: Op, count: impl Into<Count>) -> Self {
        Self {
            rank: None,
            call: Call::new(op, 0, DType::F32),
            count: count.into(),
            memory: [None; 2],
            sends: 1,
        }
    }

    /// A send, recv or stream_put of `rank` with `peer`.
    pub fn between(op: Op, rank: Rank, peer: Rank, count: impl Into<Count>) -> Self {
        Self::all(op, count).by(rank).set(|call| call.peer = peer)
    }

    /// A send and its recv.
    pub fn pair(from: Rank, to: Rank, count: impl Into<Count> + Copy) -> [Self; 2] {
        [Self::between(Op::Send, from, to, count), Self::between(Op::Recv, to, from, count)]
    }

    pub fn by(self, rank: Rank) -> Self {
        Self { rank: Some(rank), ..self }
    }

    pub fn of(self, dtype: DType) -> Self {
        self.set(|call| call.types = Types::all(dtype))
    }

    pub fn converting(self, input: DType, output: DType) -> Self {
        self.set(|call| call.types = Types::between(input, output))
    }

    pub fn compressed(self) -> Self {
        self.set(|call| call.types.wire = DType::F16)
    }

    pub fn root(self, root: Rank) -> Self {
        self.set(|call| call.root = root)
    }

    pub fn tag(self, tag: u32) -> Self {
        self.set(|call| call.tag = tag)
    }

    /// Names the stream that a stream_put is for, or that the input was delivered to.
    pub fn stream(self, id: u8) -> Self {
        self.set(|call| call.stream_id = id)
    }

    pub fn function(self, function: Function) -> Self {
        self.set(|call| call.function = function)
    }

    pub fn input(self, memory: Memory) -> Self {
        Self { memory: [Some(memory), self.memory[1]], ..self }
    }

    pub fn output(self, memory: Memory) -> Self {
        Self { memory: [self.memory[0], Some(memory)], ..self }
    }

    pub fn set(mut self, change: impl FnOnce(&mut Call)) -> Self {
        change(&mut self.call);
        self
    }

    /// The call under the settings of `roster`.
    pub fn resolve(&self, roster: &Roster) -> Call {
        let (firmware, mut call) = (roster.firmware(), self.call);
        let segment = roster.seats().iter().map(|seat| seat.max_segment_size).min().unwrap_or(0);
        let (bytes, times, more) = match self.count {
            Count::Elements(count) => (0, 0, count as isize),
            Count::Pieces(times, more) => (firmware.rx_buffer_size, times, more),
            Count::Segments(times, more) => (segment, times, more),
            Count::EagerLimit(more) => (firmware.max_eager_bytes, 1, more),
            Count::FlatReduceLimit(more) => (firmware.tuning.reduce_flat_tree_max_bytes, 1, more),
            Count::GatherLimit(more) => (firmware.tuning.gather_flat_tree_max_bytes, 1, more),
        };
        call.count = (bytes / call.types.full().width() * times).saturating_add_signed(more);
        call.streamed = self.memory.contains(&Some(Memory::Stream));
        call
    }
}

/// A count. Most are so many elements more than a boundary, wherever the settings put it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Count {
    Elements(usize),
    Pieces(usize, isize),
    Segments(usize, isize),
    EagerLimit(isize),
    FlatReduceLimit(isize),
    GatherLimit(isize),
}

impl From<usize> for Count {
    fn from(count: usize) -> Self {
        Self::Elements(count)
    }
}

/// What the inputs hold. They differ from rank to rank and from case to case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Values {
    /// Floats whose sums round and integers whose sums wrap, or, where the order of a reduction is
    /// not fixed, small whole numbers.
    Varied,
    /// Zeros of both signs and NaNs among them, whose max shows the order of the operands (A1).
    Ties,
}

/// The settings that a case is written for. A cluster file's own take their place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Profile {
    /// The driver's defaults.
    Driver,
    /// Eager calls of several pieces.
    Wide,
    /// Pieces of several messages.
    Cut,
    /// Messages of several packets.
    Large,
    /// Pieces that are no multiple of 64 bytes, as upstream's PyTorch tests have.
    Odd,
    /// A segment size that is no multiple of 64.
    Ragged,
    /// The driver's defaults, with buffers in host memory.
    HostMemory,
}

impl Profile {
    /// A builder with these settings. It rounds as the emulator does if `emulated`.
    pub fn builder(self, emulated: bool) -> ClusterBuilder {
        let (buffer, segment, eager) = match self {
            Self::Driver | Self::HostMemory => (1024, 1024, 1024),
            Self::Wide => (1024, 1024, 24576),
            Self::Cut => (1024, 384, 24576),
            Self::Large => (8192, 8192, 24576),
            Self::Odd => (6000, 6000, 24576),
            Self::Ragged => (1024, 600, 24576),
        };
        ClusterBuilder::new()
            .rx_buffer_size(buffer)
            .max_segment_size(segment)
            .max_eager_bytes(eager)
            .host_buffers(self == Self::HostMemory)
            .f16_rounding(if emulated { Rounding::Zero } else { Rounding::Nearest })
    }
}
