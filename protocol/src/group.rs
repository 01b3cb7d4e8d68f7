//! One rank's running state in a communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Rank;
use crate::call::{ANY_SOURCE, Call, Op};
use crate::context::{Lineage, Origin};
use crate::eager_limit::LargestEager;
use crate::element::{DType, Element};
use crate::endpoint::{ANY_NODE, Endpoint, Pattern, Want};
use crate::failure::Cause;
use crate::header::{Header, Stamp, TAG_ANY};
use crate::links::Links;
use crate::roster::Roster;
use crate::settings::Firmware;
use crate::stamp::History;
pub use crate::stamp::{Collective, communicator};

/// The next eager sequence numbers between this rank and one other (H5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence {
    /// Of the next message from it.
    pub inbound: u32,
    /// Of the next message to it.
    pub outbound: u32,
}

/// Keeps apart the messages of one communicator that follow different rules (X4).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Channel {
    /// All that an FPGA could take part in: messages in one sequence for each pair of ranks.
    #[default]
    Firmware = 0,
    /// `tuned` collectives, with sequence numbers of their own.
    Collective = 1,
    /// Sends and receives that match as in MPI (X7).
    Matched = 2,
}

impl Channel {
    /// Whether `header` is of a message on this channel.
    #[inline]
    pub fn carries(self, header: &Header) -> bool {
        header.stamp.context.get() & 3 == self as u64
    }
}

/// What a probe learns of a send, and what a receive reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank in the communicator.
    pub source: Rank,
    /// The send's tag.
    pub tag: u32,
    /// Its bytes on the wire.
    pub bytes: usize,
}

impl Status {
    /// The status of a send of `count` elements of type `wire`.
    pub fn new(source: Rank, tag: u32, count: usize, wire: DType) -> Self {
        Self { source, tag, bytes: count.saturating_mul(wire.width()) }
    }

    /// The send's length in elements, if it is of type `T` on the wire.
    pub fn count<T: Element>(&self) -> usize {
        self.bytes / size_of::<T>()
    }
}

/// A communicator as one rank holds it.
#[derive(Debug)]
pub struct Group {
    pub(crate) roster: Arc<Roster>,
    pub(crate) rank: Rank,
    /// Names the communicator to CPU ranks (X1). Its two lowest bits are left for the channel.
    pub(crate) context: u64,
    /// No other communicator in this process has it, nor this one with other settings.
    pub(crate) edition: u64,
    /// Collectives started so far.
    pub(crate) serial: u32,
    pub(crate) history: History,
    pub(crate) largest_eager: LargestEager,
    /// By rank, then by channel. On the last they count sends, and not messages.
    pub(crate) sequences: Vec<[Sequence; 3]>,
    /// By rank: how many rendezvous receives and sends have started.
    pub(crate) rendezvous: Vec<Sequence>,
    /// By rank: an FPGA that has the same number in another communicator of ours (M4).
    pub(crate) aliased: Vec<bool>,
}

impl Group {
    /// Takes the seat `rank` in the world, which is generation 0, or in a subset of it.
    pub fn new(roster: Arc<Roster>, rank: Rank, generation: u64) -> Self {
        let context = Lineage::new(Origin::World, &roster).context(generation);
        Self::with_context(roster, rank, context)
    }

    /// Takes the seat `rank` in the communicator that a [`Lineage`] has given this `context`.
    pub fn with_context(roster: Arc<Roster>, rank: Rank, context: u64) -> Self {
        let size = roster.size();
        Self {
            roster,
            rank,
            context,
            edition: next_edition(),
            serial: 0,
            history: History::default(),
            largest_eager: LargestEager::default(),
            sequences: vec![Default::default(); size],
            rendezvous: vec![Sequence::default(); size],
            aliased: vec![false; size],
        }
    }

    /// What all ranks know of the communicator.
    #[inline]
    pub fn roster(&self) -> &Arc<Roster> {
        &self.roster
    }

    /// See [`Roster::set_firmware`].
    pub fn set_firmware(&mut self, firmware: &Firmware, max_segment_sizes: &[usize]) {
        Arc::make_mut(&mut self.roster).set_firmware(firmware, max_segment_sizes);
        self.edition = next_edition();
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// What names the communicator to CPU ranks: their stamps' [`communicator`].
    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// How many collectives have started, modulo 2³².
    pub fn collectives(&self) -> u32 {
        self.serial
    }

    /// The last collective that started.
    pub fn last_collective(&self) -> Option<Collective> {
        self.history.get(self.serial.wrapping_sub(1)).copied()
    }

    /// How another rank's stamp differs from the collective that this rank made in its place, if
    /// that was one of its last few. `running` says whether the very last is still under way,
    /// and `rendezvous` is the other rank's protocol, if that is known.
    pub fn disagreement(&self, theirs: &Stamp, rendezvous: Option<bool>, running: bool) -> Option<Cause> {
        let under_way = running.then_some(self.serial.wrapping_sub(1));
        self.history.disagreement(&self.roster, theirs, rendezvous, under_way)
    }

    /// The sequence numbers shared with `rank`.
    pub fn sequence(&mut self, rank: Rank) -> &mut Sequence {
        &mut self.sequences[rank][0]
    }

    /// The sends on the matched channel that fit `source`, which may be any, and `tag`.
    #[inline]
    pub fn pattern(&self, source: Rank, tag: u32) -> Pattern {
        let from = if source == ANY_SOURCE { ANY_NODE } else { self.roster.seats()[source].node };
        Pattern { context: self.context | Channel::Matched as u64, from, tag }
    }

    /// Looks on the link from `from` for what a receive from `source`, which is `from` or any, would
    /// take with `tag`. It takes nothing.
    ///
    /// Under the firmware's rule that is the next eager message, which may be the first of several.
    /// If that has another tag, nothing behind it can be received first (M2).
    pub fn probe<L: Links + ?Sized>(
        &self,
        endpoint: &mut Endpoint,
        links: &mut L,
        (from, source): (Rank, Rank),
        tag: u32,
    ) -> Result<Option<Status>, Cause> {
        let node = self.roster.seats()[from].node;
        if self.roster.matches(self.rank, from) {
            let sent = endpoint.probe(links, node, &self.pattern(source, tag))?;
            return Ok(sent.map(|sent| {
                Status::new(
                    sent.source,
                    sent.tag,
                    sent.count,
                    DType::from_repr(sent.wire).unwrap_or(DType::U8),
                )
            }));
        }
        let channel = if self.roster.is_fpga(from) { Want::fpga_channel(from as u32) } else { self.context };
        let key = self.aliased[from].then_some(self.sequences[from][0].inbound.into());
        match endpoint.next_eager(links, node, channel, key)? {
            Some(next) if next.tag == tag || next.tag == TAG_ANY || tag == TAG_ANY => {
                Ok(Some(Status { source: from, tag: next.tag, bytes: next.payload_len() }))
            }
            Some(next) if source == from => Err(Cause::Tag { expected: tag, arrived: next.tag }),
            _ => Ok(None),
        }
    }

    /// The sequence numbers of sends to `rank` and receives from it, whichever channel they take.
    pub fn pair_sequence(&mut self, rank: Rank) -> &mut Sequence {
        let channel = if self.roster.matches(self.rank, rank) { Channel::Matched } else { Channel::Firmware };
        &mut self.sequences[rank][channel as usize]
    }

    /// Counts `call`, which starts as a rendezvous, if it is a send or a receive.
    pub(crate) fn count_rendezvous(&mut self, call: &Call) {
        let count = match call.op {
            Op::Send => &mut self.rendezvous[call.peer].outbound,
            Op::Recv => &mut self.rendezvous[call.peer].inbound,
            _ => return,
        };
        *count = count.wrapping_add(1);
    }

    /// Notes the FPGAs that have the same rank in both communicators.
    ///
    /// Only sequence numbers and the order of calls tell such an FPGA's messages apart (M4).
    pub fn overlap(&mut self, other: &mut Self) {
        for (rank, (ours, theirs)) in self.roster.seats().iter().zip(other.roster.seats()).enumerate() {
            if ours.node == theirs.node && self.roster.is_fpga(rank) {
                (self.aliased[rank], other.aliased[rank]) = (true, true);
            }
        }
    }
}

fn next_edition() -> u64 {
    static EDITIONS: AtomicU64 = AtomicU64::new(0);
    EDITIONS.fetch_add(1, Ordering::Relaxed)
}
