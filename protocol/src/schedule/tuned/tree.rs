//! Broadcast, reduce, allreduce and barrier along a tree of two levels.
//!
//! Each site has a *leader*: the root at its own site, the first rank elsewhere. The other ranks of
//! a site hang from its leader, and the leaders form a k-nomial tree, so data crosses the network
//! once for each host.

use super::stage;
use crate::Rank;
use crate::call::Op;
use crate::roster::Sites;
use crate::schedule::{Action, After, Landing, Place, Role, Round};

/// Each round moves one chunk. Sends are buffered, so the levels work on different chunks at once.
#[inline]
pub(super) fn fill(role: &Role<'_>, radix: usize, chunk: usize, index: usize, round: &mut Round) -> bool {
    let Some((start, len)) = stage(role, chunk, index, 0) else { return false };
    let tree = Tree::new(role, Shape::Nomial(radix));
    let (input, output) = (role.input.skip(start), role.output.skip(start));
    match role.call.op {
        Op::Bcast => tree.down(role.broadcast_place().skip(start), len, round),
        Op::Reduce => _ = tree.up(input, if role.is_root() { output } else { Place::scratch(0) }, len, round),
        _ => {
            tree.up(input, output, len, round);
            round.fence();
            tree.down(output, len, round);
        }
    }
    true
}

/// How the leaders are joined, by their *depth*: the number of sites after the root's.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// A leader's parent has its depth with the lowest non-zero digit cleared. Radix 1 is a chain.
    Nomial(usize),
    /// This many leaders have no parent, and each of the rest hangs from one of them.
    Forest(usize),
}

/// One rank's view of a tree.
pub(super) struct Tree<'a> {
    sites: &'a Sites,
    shape: Shape,
    rank: Rank,
    root: Rank,
    pub depth: usize,
}

impl<'a> Tree<'a> {
    #[inline]
    pub fn new(role: &Role<'a>, shape: Shape) -> Self {
        let sites = role.roster.sites();
        let (ours, first) = (sites.site[role.rank], sites.site[role.root]);
        let depth = if ours >= first { ours - first } else { ours + sites.count() - first };
        Self { sites, shape, rank: role.rank, root: role.root, depth }
    }

    /// Reduces the children's results with `input`, at `into`, and passes that to the parent.
    /// Returns where the result is.
    #[inline]
    pub fn up(&self, input: Place, into: Place, len: usize, round: &mut Round) -> Place {
        let (mut last, mut partial) = (After::Nothing, input);
        self.children(false, |from| {
            last = round.after(last).recv(from, Landing::reduce(partial, into), len);
            partial = into;
        });
        if let Some(parent) = self.parent() {
            // The next chunk reuses the scratch buffer; nothing else changes before the parent has it.
            let stable = partial != Place::scratch(0);
            round
                .after(last)
                .push(Action::Send { to: parent, from: partial, piece: len, stable, shared: false }, len);
        }
        partial
    }

    /// Takes the parent's elements, and passes them to the children.
    #[inline]
    pub fn down(&self, place: Place, len: usize, round: &mut Round) {
        if let Some(parent) = self.parent() {
            round.recv(parent, Landing::store(place), len);
            round.fence();
        }
        self.children(true, |to| round.multicast([to], place, len, true));
    }

    #[inline]
    pub fn parent(&self) -> Option<Rank> {
        let leader = self.leader(self.depth);
        let depth = match self.shape {
            _ if leader != self.rank => return Some(leader),
            _ if self.depth == 0 => return None,
            Shape::Forest(tops) => self.depth.checked_sub(tops)?,
            Shape::Nomial(1) => self.depth - 1,
            Shape::Nomial(radix) if self.depth < radix => 0,
            Shape::Nomial(radix) => self.depth - self.depth % (self.reach(radix) * radix),
        };
        Some(self.leader(depth))
    }

    /// The leader of the site at `depth`.
    #[inline]
    pub fn leader(&self, depth: usize) -> Rank {
        let site = self.sites.site[self.root] + depth;
        let site = site.checked_sub(self.sites.count()).unwrap_or(site);
        if depth == 0 { self.root } else { self.sites.ranks(site)[0] }
    }

    /// Visits the children: those with the smallest subtrees first, or last if `far_first`.
    #[inline]
    fn children(&self, far_first: bool, mut visit: impl FnMut(Rank)) {
        if self.leader(self.depth) != self.rank {
            return;
        }
        let local =
            self.sites.ranks(self.sites.site[self.rank]).iter().copied().filter(|&rank| rank != self.rank);
        if !far_first {
            local.clone().for_each(&mut visit);
        }
        let left = self.sites.count() - self.depth;
        let mut child = |distance: usize| {
            if distance < left {
                visit(self.leader(self.depth + distance));
            }
        };
        match self.shape {
            Shape::Forest(tops) if self.depth < tops => child(tops),
            Shape::Forest(_) => {}
            Shape::Nomial(1) => child(1),
            Shape::Nomial(radix) => {
                let levels =
                    if self.depth == 0 { (left - 1).ilog(radix) + 1 } else { self.reach(radix).ilog(radix) };
                for level in 0..levels {
                    let stride = radix.pow(if far_first { levels - 1 - level } else { level });
                    (1..radix.min(left)).for_each(|digit| child(digit * stride));
                }
            }
        }
        if far_first {
            local.for_each(visit);
        }
    }

    /// The place value of the depth's lowest non-zero digit. The depth is not zero.
    #[inline]
    fn reach(&self, radix: usize) -> usize {
        let mut reach = 1;
        while self.depth.is_multiple_of(reach * radix) {
            reach *= radix;
        }
        reach
    }
}
