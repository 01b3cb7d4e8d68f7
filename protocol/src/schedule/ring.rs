//! The two halves of every ring algorithm. A *hop* is one round, in which each rank passes one
//! *block* to the next; a half takes one hop fewer than there are ranks.

use super::{Landing, Place, Role, Round};
use crate::Rank;

/// A rank's place in a ring.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub previous: Rank,
    pub next: Rank,
    pub size: usize,
}

impl Ring {
    /// The ring in rank order.
    pub fn of_ranks(role: &Role<'_>) -> Self {
        let Role { rank, size, .. } = *role;
        Self { previous: (rank + size - 1) % size, next: (rank + 1) % size, size }
    }

    pub fn hops(self) -> usize {
        self.size - 1
    }

    /// The block `distance` places before `block`.
    pub fn before(self, block: usize, distance: usize) -> usize {
        (block + self.size - distance) % self.size
    }

    /// Each block gathers one more rank's share. After the last hop, block `own` is whole at `result`.
    ///
    /// `share` gives this rank's input to a block, of at most `longest` elements.
    pub fn reduce(
        self,
        round: &mut Round,
        hop: usize,
        (own, result): (usize, Place),
        longest: usize,
        share: impl Fn(usize) -> (Place, usize),
    ) {
        let partial = |hop: usize| Place::scratch(hop % 2 * longest);
        let (input, len) = share(self.before(own, hop + 1));
        round.send(self.next, if hop == 0 { input } else { partial(hop - 1) }, len);
        let (input, len) = share(self.before(own, hop + 2));
        let into = if hop + 1 == self.hops() { result } else { partial(hop) };
        round.recv(self.previous, Landing::reduce(input, into), len);
    }

    /// Each block reaches one more rank, starting with block `own` from `first`.
    pub fn gather(
        self,
        round: &mut Round,
        hop: usize,
        (own, first): (usize, Place),
        block: impl Fn(usize) -> (Place, usize),
    ) {
        let (output, len) = block(self.before(own, hop));
        round.send(self.next, if hop == 0 { first } else { output }, len);
        let (output, len) = block(self.before(own, hop + 1));
        round.recv(self.previous, Landing::store(output), len);
    }

    /// Hop `hop`, of twice [`hops`](Self::hops), of an allreduce of `len` elements at `start`.
    pub fn allreduce(
        self,
        role: &Role<'_>,
        round: &mut Round,
        hop: usize,
        own: usize,
        (start, len): (usize, usize),
    ) {
        let bulk = len.div_ceil(self.size);
        let block_of = |buffer: Place| {
            move |block| {
                let (at, len) = super::slice(len, bulk, block);
                (buffer.skip(start + at), len)
            }
        };
        let own = (own, block_of(role.output)(own).0);
        match hop.checked_sub(self.hops()) {
            None => self.reduce(round, hop, own, bulk, block_of(role.input)),
            Some(hop) => self.gather(round, hop, own, block_of(role.output)),
        }
    }
}
