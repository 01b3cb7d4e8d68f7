//! Discarding the messages of communicators that this rank has freed, and the writes for calls that
//! have failed (X3, X5).

use std::collections::{BTreeMap, HashSet};

use super::{ANY_NODE, Endpoint, Pattern, is_envelope};
use crate::Node;
use crate::context::STEP;
use crate::group::{Channel, Group, communicator};
use crate::header::{Header, Kind, TAG_ANY};

/// At least this many of the latest runs of freed contexts are remembered, and at most twice as many.
const MAX_RUNS: usize = 1 << 17;

/// The contexts that no call will name again. A message with any other may be for a communicator
/// that is still to be made.
#[derive(Debug, Default)]
pub(super) struct Freed {
    /// The last context of each run of consecutive generations, by its first.
    recent: BTreeMap<u64, u64>,
    older: BTreeMap<u64, u64>,
    /// The contexts that several communicators may have in turn.
    reused: HashSet<u64>,
    /// The end of each window that a failed call left open, by its start.
    windows: BTreeMap<u64, u64>,
}

impl Endpoint {
    /// Discards the messages that are held for `group`, which has no calls left, and those that come later.
    pub fn free(&mut self, group: &Group) {
        let context = group.context();
        if self.freed.reused.contains(&context) {
            return;
        }
        self.freed.insert(context);
        for seat in group.roster().seats() {
            self.peers[seat.node].held.discard(&mut self.pool, context);
        }
        self.discard_envelopes(context);
    }

    /// Keeps the messages with `context` for good, since another communicator may come to have it.
    pub fn reuse(&mut self, context: u64) {
        self.freed.reused.insert(context);
    }

    /// Forgets the abandoned windows, once their addresses are about to be offered again.
    pub(super) fn close_abandoned_windows(&mut self) {
        let abandoned = std::mem::take(&mut self.freed.windows);
        for peer in &mut self.peers {
            peer.windows.retain(|window| !abandoned.contains_key(&window.start));
        }
    }

    /// Whether the communicator of a stamp's `context` has been freed.
    pub fn is_freed(&self, context: u64) -> bool {
        self.freed.contains(communicator(context))
    }

    /// Leaves a failed call's window open, and discards what is written to it. A write that is on
    /// its way would otherwise end the link, which other communicators need.
    pub(crate) fn abandon_window(&mut self, node: Node, start: u64) {
        if let Some(window) = self.peers[node].windows.iter().find(|window| window.start == start) {
            self.freed.windows.insert(window.start, window.end);
        }
    }

    /// Whether no call will ever take `header`. Streams belong to the rank.
    pub(super) fn is_orphan(&self, header: &Header) -> bool {
        if header.kind == Kind::Write {
            let window = self.freed.windows.range(..=header.address).next_back();
            return window.is_some_and(|(_, &end)| header.address < end);
        }
        header.stream.is_none() && header.kind != Kind::Notice && self.is_freed(header.stamp.context.get())
    }

    /// Undoes what the arrival of an orphan's header did.
    pub(super) fn discard(&mut self, header: &Header) {
        if is_envelope(header) {
            self.discard_envelopes(communicator(header.stamp.context.get()));
        }
    }

    fn discard_envelopes(&mut self, context: u64) {
        self.mail.discard(&Pattern {
            context: context | Channel::Matched as u64,
            from: ANY_NODE,
            tag: TAG_ANY,
        });
    }
}

impl Freed {
    fn insert(&mut self, context: u64) {
        if self.recent.len() == MAX_RUNS {
            self.older = std::mem::take(&mut self.recent);
        }
        let following = context.checked_add(STEP).and_then(|next| self.recent.remove(&next));
        let last = following.unwrap_or(context);
        match self.recent.range_mut(..context).next_back() {
            Some((_, end)) if context.checked_sub(STEP) == Some(*end) => *end = last,
            _ => _ = self.recent.insert(context, last),
        }
    }

    fn contains(&self, context: u64) -> bool {
        let is_in = |runs: &BTreeMap<u64, u64>| {
            runs.range(..=context).next_back().is_some_and(|(_, &last)| context <= last)
        };
        // An FPGA's messages have 0, which is below every run.
        (is_in(&self.recent) || is_in(&self.older)) && !self.reused.contains(&context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generations_that_are_freed_in_any_order_become_one_run() {
        let mut contexts = Vec::from_iter((0..300).map(|generation| 804 + STEP * generation));
        fastrand::Rng::with_seed(1).shuffle(&mut contexts);
        let mut freed = Freed::default();
        for (index, &context) in contexts.iter().enumerate() {
            freed.insert(context);
            assert!(contexts[..=index].iter().all(|&gone| freed.contains(gone)));
            assert!(!contexts[index + 1..].iter().any(|&live| freed.contains(live)));
        }
        assert_eq!(freed.recent.len(), 1);
    }

    #[test]
    fn only_the_oldest_runs_are_forgotten() {
        let (mut freed, context) = (Freed::default(), |run: usize| 4 + 2 * STEP * run as u64);
        for run in 0..=2 * MAX_RUNS {
            freed.insert(context(run));
        }
        assert!(!freed.contains(context(MAX_RUNS - 1)));
        assert!(freed.contains(context(MAX_RUNS)) && freed.contains(context(2 * MAX_RUNS)));
    }
}
