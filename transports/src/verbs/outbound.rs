//! Sending: through registered slots, or straight from a shared buffer.

use std::collections::VecDeque;
use std::io;

use accl_protocol::links::Taken;
use accl_protocol::settings::RankKind;

use super::DEPTH;
use super::ffi::{Piece, Queues, SendBuffers};
use crate::rdma::{Operation, Peer};

/// How many slots there are.
pub(super) const SLOTS: usize = 16;

/// The longest WRITE, which is within what every card takes.
const MAX_WRITE: usize = 1 << 30;

pub(super) struct Outbound {
    /// The id of its requests.
    id: u64,
    slots: SendBuffers,
    /// The slot that is being filled, and its bytes. Messages to a CPU rank share it until a flush.
    slot: usize,
    filled: usize,
    /// For each request under way, oldest first: whether it reads a shared buffer and no slot.
    requests: VecDeque<bool>,
    lent: usize,
    /// Bytes of the current message that were taken already.
    cut: usize,
}

/// A payload that the device can read where it is.
#[derive(Clone, Copy)]
pub(super) struct Loan {
    pub lkey: u32,
    /// Whether the caller leaves it alone until a flush succeeds.
    pub stable: bool,
}

impl Outbound {
    pub fn new(id: u64, slots: SendBuffers) -> Self {
        Self { id, slots, slot: 0, filled: 0, requests: VecDeque::with_capacity(DEPTH), lent: 0, cut: 0 }
    }

    pub fn slot_size(&self) -> usize {
        self.slots.len() / SLOTS
    }

    /// Posts or copies as much of `operation` as there is room for.
    pub fn take(
        &mut self,
        (queues, peer): (&Queues, &Peer),
        operation: &Operation<'_>,
        loan: Option<Loan>,
    ) -> io::Result<Taken> {
        let (before, head, size) = (self.cut, operation.head().len(), self.slot_size());
        while self.cut < operation.len() {
            let target = operation.address.map(|address| (address + self.cut as u64, peer.end.rkey));
            let direct = loan.filter(|_| self.cut >= head);
            if target.is_some() || direct.is_some() {
                self.flush(queues)?;
            }
            let no_slot = direct.is_none() && self.requests.len() - self.lent == SLOTS;
            if self.filled == 0 && (self.requests.len() == DEPTH || no_slot) {
                break;
            } else if let Some(Loan { lkey, .. }) = direct {
                let rest = &operation.payload[self.cut - head..];
                let len = rest.len().min(if target.is_some() { MAX_WRITE } else { peer.max_send() });
                queues.send(self.id, Piece::new(&rest[..len], lkey), target)?;
                self.requests.push_back(true);
                (self.lent, self.cut) = (self.lent + 1, self.cut + len);
                continue;
            }
            let len = (loan.map_or(operation.len(), |_| head) - self.cut).min(size - self.filled);
            let start = self.slot * size + self.filled;
            operation.copy(self.cut, self.slots.get_mut(start..start + len));
            (self.filled, self.cut) = (self.filled + len, self.cut + len);
            if target.is_some() || self.filled == size || peer.kind == RankKind::Fpga {
                self.post(queues, target)?;
            }
        }
        if self.cut < operation.len() || (self.is_lending() && loan.is_some_and(|loan| !loan.stable)) {
            return Ok(if self.cut > before { Taken::Part } else { Taken::Nothing });
        }
        self.cut = 0;
        Ok(Taken::All)
    }

    /// Posts the slot that is being filled.
    pub fn flush(&mut self, queues: &Queues) -> io::Result<()> {
        if self.filled > 0 { self.post(queues, None) } else { Ok(()) }
    }

    /// Notes that the oldest request is over.
    pub fn complete(&mut self) {
        self.lent -= usize::from(self.requests.pop_front() == Some(true));
    }

    /// Whether the device may still read a caller's buffer.
    pub fn is_lending(&self) -> bool {
        self.lent > 0
    }

    /// Whether the peer has acknowledged every request.
    pub fn is_settled(&self) -> bool {
        self.requests.is_empty()
    }

    fn post(&mut self, queues: &Queues, target: Option<(u64, u32)>) -> io::Result<()> {
        let start = self.slot * self.slot_size();
        queues.send(self.id, self.slots.piece(start..start + self.filled), target)?;
        self.requests.push_back(false);
        (self.slot, self.filled) = ((self.slot + 1) % SLOTS, 0);
        Ok(())
    }
}
