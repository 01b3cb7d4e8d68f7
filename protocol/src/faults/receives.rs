//! The eager receives of a call, by formula, since walking every rank's schedule is too slow to do
//! before each call.

use super::{Inquiry, Verdict};
use crate::Rank;
use crate::call::{Call, Op};
use crate::roster::Roster;
use crate::schedule::{Algorithm, FirmwareAlgorithm, allreduce_piece, piece};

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
    /// The messages that it is cut into (E3).
    pub segments: usize,
    /// Bytes in one receive.
    pub bytes: usize,
    /// How many transfers one receive spans.
    pub transfers: usize,
    /// The messages that one receive spans.
    pub messages: usize,
    /// How many such receives there are.
    pub times: usize,
}

/// The eager receives of `call` as made by `rank`, or of the whole call if it is a collective.
pub fn receives(roster: &Roster, rank: Rank, call: &Call, mut visit: impl FnMut(Receive)) {
    let _ = Inquiry::new(roster, rank, *call).receives(|receive| {
        visit(receive);
        Ok(())
    });
}

impl Inquiry<'_> {
    /// Visits the eager receives, those of one receiver together.
    pub(super) fn receives(&self, mut visit: impl FnMut(Receive) -> Verdict) -> Verdict {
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
            let (transfer, transfers) = (len.min(each) * width, len.div_ceil(each));
            let segments = cut(len.min(each));
            visit(Receive { from, to, transfer, segments, bytes: len * width, transfers, messages, times })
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
}
