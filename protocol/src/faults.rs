//! Refusing the calls that would hang an FPGA or make it return wrong data (`spec/faults.md`).
//!
//! The decision depends only on the roster and the call, so all CPU ranks reach the same one.

use std::fmt;

use crate::Rank;
use crate::call::{Call, Op};
use crate::header::WORD;
use crate::roster::Roster;
use crate::schedule::{Algorithm, FirmwareAlgorithm, allreduce_piece, gather_fan_in, piece};
use crate::settings::Fault;

/// An FPGA stops when the queue of F7 holds this many unread entries.
pub const F7_SLOTS: usize = 16;

/// Why a call is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The fault.
    pub fault: Fault,
    /// The FPGA that would have it, within the communicator.
    pub rank: Rank,
    /// What that FPGA would do.
    pub effect: String,
    /// How to avoid it, other than by changing the count.
    pub advice: &'static str,
    /// The nearest count at which the same call is safe.
    pub safe_count: Option<usize>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "firmware fault {}: FPGA rank {} {}. ", self.fault, self.rank, self.effect)?;
        match self.safe_count {
            Some(count) => write!(f, "The nearest safe count is {count}; or {}", self.advice),
            None => write!(f, "To avoid it, {}", self.advice),
        }
    }
}

impl std::error::Error for Refusal {}

/// Refuses `call`, as made by `rank`, if it would lead an FPGA into a fault. The call must be valid.
#[inline]
pub fn check(roster: &Roster, rank: Rank, call: &Call) -> Result<(), Box<Refusal>> {
    if !roster.has_fpga() {
        return Ok(());
    }
    Inquiry::new(roster, rank, *call).run().map_err(|mut refusal| {
        refusal.safe_count = nearest_safe_count(roster, rank, call);
        refusal
    })
}

/// Refuses the communicator `new` if an FPGA in it could take its messages for those of `other`.
///
/// An FPGA knows a message's communicator only by the sender's rank number (F11).
pub fn check_overlap(new: &Roster, other: &Roster) -> Result<(), Box<Refusal>> {
    if new.firmware().fixed_faults.contains(&Fault::F11) {
        return Ok(());
    }
    for rank in (0..new.size()).filter(|&rank| new.is_fpga(rank)) {
        let Some(alias) = other.seats().iter().position(|seat| seat.node == new.seats()[rank].node) else {
            continue;
        };
        if let Some(number) =
            (0..new.size().min(other.size())).find(|&number| number != rank && number != alias)
        {
            return Err(Box::new(Refusal {
                fault: Fault::F11,
                rank,
                effect: format!(
                    "would hear from a rank {number} in two communicators, and could swap their messages"
                ),
                advice: "keep the calls on the two apart in time, and state that when creating this one",
                safe_count: None,
            }));
        }
    }
    Ok(())
}

/// The eager receives of `call` as made by `rank`, or of the whole call if it is a collective.
pub fn receives(roster: &Roster, rank: Rank, call: &Call, mut visit: impl FnMut(Receive)) {
    let _ = Inquiry::new(roster, rank, *call).receives(|receive| {
        visit(receive);
        Ok(())
    });
}

/// Eager receives that are all alike.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Receive {
    /// The sender.
    pub from: Rank,
    /// The receiver.
    pub to: Rank,
    /// Bytes in the longest of the sender's transfers.
    pub transfer: usize,
    /// The messages that one receive spans.
    pub messages: usize,
    /// How many such receives there are.
    pub times: usize,
}

fn nearest_safe_count(roster: &Roster, rank: Rank, call: &Call) -> Option<usize> {
    let safe = |count: usize| {
        let call = Call { count, ..*call };
        count > 0 && roster.validate(&call).is_ok() && Inquiry::new(roster, rank, call).run().is_ok()
    };
    // F1 spares every multiple of the size. The other faults start at a limit, which bisection finds.
    let near = |count: usize| {
        (0..=roster.size())
            .flat_map(|away| [count.saturating_sub(away), count + away])
            .find(|&count| safe(count))
    };
    near(call.count).or_else(|| {
        let stride = if call.op == Op::Allreduce { roster.size() } else { 1 };
        let (mut low, mut high) = (0, call.count.div_ceil(stride));
        while high - low > 1 {
            let middle = low.midpoint(high);
            if safe(middle * stride) { low = middle } else { high = middle }
        }
        (low * stride..high * stride).rev().find(|&count| safe(count))
    })
}

type Verdict = Result<(), Box<Refusal>>;

#[derive(Clone, Copy)]
struct Inquiry<'a> {
    roster: &'a Roster,
    rank: Rank,
    call: Call,
    size: usize,
    /// The call's bytes before compression.
    bytes: usize,
    algorithm: Algorithm,
}

impl<'a> Inquiry<'a> {
    fn new(roster: &'a Roster, rank: Rank, call: Call) -> Self {
        let bytes = call.count * call.types.full().width();
        Self { roster, rank, call, size: roster.size(), bytes, algorithm: Algorithm::choose(roster, &call) }
    }

    fn run(&self) -> Verdict {
        match self.algorithm {
            Algorithm::Firmware(FirmwareAlgorithm::Eager) => self.eager(),
            Algorithm::Firmware(algorithm) => self.rendezvous(algorithm == FirmwareAlgorithm::Tree),
            _ => Ok(()),
        }
    }

    fn eager(&self) -> Verdict {
        let (Self { roster, call, size, .. }, firmware) = (self, self.roster.firmware());
        if call.op == Op::Allreduce {
            let piece = allreduce_piece(roster, call);
            let last = call.count.checked_rem(piece).unwrap_or(0);
            self.refuse(Fault::F1, piece == 0, 0..*size, "raise rx_buffer_size", || {
                format!("would hang, since a buffer holds fewer elements than the {size} ranks")
            })?;
            let empty = last > 0 && last.div_ceil(*size) * (size - 1) >= last;
            self.refuse(Fault::F1, empty, 0..*size, "pad the buffer to a multiple of the ranks", || {
                format!(
                    "would hang, since a piece of {last} elements leaves one of {size} ranks an empty share"
                )
            })?;
        }
        let repeats = call.op == Op::Bcast && call.root == size - 1 && call.count > piece(roster, call);
        self.refuse(Fault::F2, repeats, [call.root], "use another root, or one call for each piece", || {
            format!(
                "is the last rank, and as root would send its first {} elements over and over",
                piece(roster, call)
            )
        })?;

        let (mut receiver, mut leaked) = (0, 0);
        self.receives(|Receive { from, to, transfer, messages, times }| {
            let segment = roster.segment(from, to, transfer);
            let ragged = transfer > segment && !segment.is_multiple_of(WORD);
            self.refuse(Fault::F8, ragged, [from, to], "make max_segment_size a multiple of 64", || {
                format!("would lose bytes where {transfer} bytes for rank {to} are cut every {segment}")
            })?;
            if call.op == Op::StreamPut {
                return Ok(());
            }
            let (longest, room) = (transfer.min(segment), firmware.rx_buffer_size);
            self.refuse(Fault::F13, longest > room, [to], "lower its max_segment_size to rx_buffer_size", || {
                format!("would overrun a receive buffer of {room} bytes with a message of {longest}")
            })?;
            let buffers = firmware.rx_buffer_count;
            self.refuse(Fault::F12, messages > buffers, [to], "raise rx_buffer_count or the message size", || {
                format!("would hang on a receive of {messages} messages, having {buffers} buffers")
            })?;
            (receiver, leaked) = (to, if receiver == to { leaked } else { 0 } + (messages - 1) * times);
            self.refuse(Fault::F7, leaked >= F7_SLOTS, [to], "raise rx_buffer_size and max_segment_size", || {
                format!("would hang: receives that span messages leave {leaked} entries in a queue of {F7_SLOTS}")
            })
        })
    }

    /// Visits the eager receives, those of one receiver together.
    fn receives(&self, mut visit: impl FnMut(Receive) -> Verdict) -> Verdict {
        if self.algorithm != Algorithm::Firmware(FirmwareAlgorithm::Eager) {
            return Ok(());
        }
        let (Self { roster, size, .. }, Call { op, count, root, peer, .. }) = (*self, self.call);
        let (width, piece) = (self.call.types.wire.width(), piece(roster, &self.call));
        // `times` receives of `len` elements, which the sender sends `each` at a time.
        let mut add = |from, to, len: usize, each: usize, times: usize| {
            if len == 0 || times == 0 || from == to {
                return Ok(());
            }
            let cut = |len: usize| (len * width).div_ceil(roster.segment(from, to, len * width));
            let messages = len / each * cut(each) + cut(len % each);
            visit(Receive { from, to, transfer: len.min(each) * width, messages, times })
        };
        for to in 0..size {
            let (previous, depth) = ((to + size - 1) % size, (to + size - root % size) % size);
            let mut in_pieces = |from| {
                add(from, to, piece, piece, count / piece)?;
                add(from, to, count % piece, piece, 1)
            };
            match op {
                Op::Send | Op::StreamPut if to == peer => in_pieces(self.rank)?,
                Op::Recv if to == self.rank => in_pieces(peer)?,
                Op::Bcast => in_pieces(root)?,
                Op::Scatter => add(root, to, count, count, 1)?,
                Op::Gather => add(previous, to, count, count, (depth + size - 1) % size)?,
                Op::Allgather | Op::ReduceScatter => add(previous, to, count, count, size - 1)?,
                Op::Reduce if depth != 1 => {
                    add(previous, to, count, if depth == 2 % size { piece } else { count }, 1)?
                }
                Op::Allreduce => {
                    let piece = allreduce_piece(roster, &self.call).max(size);
                    for (len, pieces) in [(piece, count / piece), (count % piece, 1)] {
                        // A rank receives each block in both halves, but for one in each.
                        let bulk = len.div_ceil(size);
                        let tails = 2 - usize::from(to == size - 1) - usize::from(to == size - 2);
                        add(previous, to, bulk, piece, (2 * (size - 1) - tails) * pieces)?;
                        add(previous, to, len.saturating_sub(bulk * (size - 1)), piece, tails * pieces)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn rendezvous(&self, tree: bool) -> Verdict {
        let (Self { roster, size, bytes, .. }, Call { op, peer, .. }) = (*self, self.call);
        let (limit, to_self) =
            (roster.firmware().max_eager_bytes, op.is_point_to_point() && peer == self.rank);
        let involved = (0..size).filter(|&rank| !op.is_point_to_point() || (rank == peer && !to_self));
        let compressed = op == Op::Alltoall && self.call.types.compressed();
        self.refuse(Fault::U2, compressed, 0..size, "leave out the compression", || {
            "has no compressed alltoall".into()
        })?;
        let advice = match op {
            Op::Barrier => "use RDMA, or an allreduce of one element for each rank",
            Op::Alltoall => "use RDMA, or a scatter from each rank",
            _ => "raise max_eager_bytes here and on the FPGA hosts",
        };
        self.refuse(Fault::U1, !roster.medium().rdma, involved, advice, || match op {
            Op::Barrier | Op::Alltoall => format!("would hang, since {op} is a rendezvous, which only RDMA carries"),
            _ => format!("would hang, since {bytes} bytes are over max_eager_bytes ({limit}) and only RDMA carries a rendezvous"),
        })?;
        match op {
            Op::Gather => self.gather(),
            Op::Reduce => self.reduce(self.call.root, bytes, tree),
            Op::Allreduce => self.reduce(0, bytes, tree),
            Op::ReduceScatter => self.reduce(0, bytes * size, tree),
            _ => Ok(()),
        }
    }

    /// The root's first burst of offers skips the root only if the burst starts there.
    fn gather(&self) -> Verdict {
        let (root, fan_in) = (self.call.root, gather_fan_in(self.roster, &self.call));
        let astray = (1..fan_in).contains(&root) || fan_in >= self.size;
        self.refuse(Fault::F3, astray, [root], "use the first or last rank, or a CPU rank, as root", || {
            "would hang as root, having offered an address to the wrong rank".into()
        })
    }

    fn reduce(&self, root: Rank, bytes: usize, tree: bool) -> Verdict {
        let (size, room) = (self.size, self.roster.firmware().max_rendezvous_bytes);
        let at = |depth| (root + depth) % size;
        let advice = "raise max_rendezvous_bytes here and on the FPGA hosts";
        let overrun = |needed: usize| move || format!("would put {needed} bytes in a spare buffer of {room}");
        if !tree {
            // The root's own slot is unused, and it is the last one only for the last rank.
            let needed = bytes * if root == size - 1 { size - 1 } else { size };
            return self.refuse(Fault::F6, needed > room, [root], advice, overrun(needed));
        }
        self.refuse(Fault::F4, size.is_power_of_two(), [root], "make the root a CPU rank", || {
            format!("would never write its output as the root of a tree of {size} ranks")
        })?;
        let fourth = (4..size).step_by(4).map(at);
        let in_device_memory = !self.roster.firmware().host_buffers;
        self.refuse(
            Fault::F5,
            in_device_memory || size > 5,
            fourth,
            "put CPU ranks at every fourth place after the root",
            || "would read an operand from the wrong memory".into(),
        )?;
        self.refuse(Fault::F6, bytes > room, (0..size - 1).step_by(2).map(at), advice, overrun(bytes))
    }

    /// Refuses if `applies`, the firmware has `fault`, and one of `ranks` is an FPGA.
    fn refuse(
        &self,
        fault: Fault,
        applies: bool,
        ranks: impl IntoIterator<Item = Rank>,
        advice: &'static str,
        effect: impl FnOnce() -> String,
    ) -> Verdict {
        if !applies || self.roster.firmware().fixed_faults.contains(&fault) {
            return Ok(());
        }
        match ranks.into_iter().find(|&rank| self.roster.is_fpga(rank)) {
            Some(rank) => Err(Box::new(Refusal { fault, rank, effect: effect(), advice, safe_count: None })),
            None => Ok(()),
        }
    }
}
