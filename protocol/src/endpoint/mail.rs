//! Pairs sends with receives between CPU ranks, as MPI does (X7).
//!
//! A send's first message is its *envelope*. A receive is *posted* as a pattern, and gets the earliest
//! envelope that fits it and that no earlier receive got. Only envelopes are matched here; the data
//! stays in the link, or is held, until its receive pulls it.

use std::collections::{BTreeMap, BTreeSet};

use crate::header::{Header, TAG_ANY};
use crate::{Node, Rank};

/// Up to this many entries are searched one by one, which is quicker than any index.
const FEW: usize = 8;

/// In a [`Pattern`], any sender.
pub const ANY_NODE: Node = Node::MAX;

/// Which messages a receive or a probe is after.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    /// The communicator and channel.
    pub context: u64,
    /// The sender, or [`ANY_NODE`].
    pub from: Node,
    /// The tag. [`TAG_ANY`] on either side fits any other.
    pub tag: u32,
}

/// What is known of a send from its first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender.
    pub from: Node,
    /// Its rank in the communicator.
    pub source: Rank,
    /// The send's tag.
    pub tag: u32,
    /// The send's elements.
    pub count: usize,
    /// The code of their type on the wire.
    pub wire: u8,
    /// How many sends to this rank came before it.
    pub(crate) serial: u32,
}

/// Names a posted receive. Later ones are greater, and the lowest bit asks to be told of the match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Posting(u64);

impl Posting {
    /// Whether it asked to be told, as a request does.
    #[inline]
    pub(super) fn is_told(self) -> bool {
        self.0 & 1 == 1
    }
}

#[derive(Debug)]
pub(super) struct Mail {
    /// Envelopes that no receive has got.
    waiting: Queue<Envelope>,
    /// Receives that have got no envelope.
    posted: Queue<()>,
    /// Receives that have got one, until they end.
    matched: Numbered<Envelope>,
    /// The postings that were matched since this was last emptied, of those that asked to be told.
    pub fresh: Vec<Posting>,
    /// By node, and last for any: how many posted receives and probes await it.
    sought: Vec<usize>,
    /// By node: how many matched receives read from it.
    pub reading: Vec<usize>,
    numbers: u64,
}

impl Mail {
    pub fn new(nodes: usize) -> Self {
        Self {
            waiting: Queue::default(),
            posted: Queue::default(),
            matched: Numbered::default(),
            fresh: Vec::new(),
            sought: vec![0; nodes + 1],
            reading: vec![0; nodes],
            numbers: 0,
        }
    }

    #[inline]
    pub fn post(&mut self, pattern: Pattern, tell: bool) -> Posting {
        self.numbers += 2;
        let posting = Posting(self.numbers | u64::from(tell));
        match self.waiting.first(&pattern) {
            Some(number) => {
                let (_, envelope) = self.waiting.remove(number).expect("it was just found");
                self.pair(posting, envelope);
            }
            None => {
                *self.seekers(pattern.from) += 1;
                self.posted.push(posting.0, pattern, ());
            }
        }
        posting
    }

    /// Takes note of the send that `header` starts.
    #[inline]
    pub fn arrive(&mut self, from: Node, header: &Header) {
        let (stamp, tag) = (&header.stamp, header.tag);
        let (count, serial) = (stamp.count.get() as usize, stamp.serial.get());
        let envelope = Envelope { from, source: header.src as Rank, tag, count, wire: stamp.wire, serial };
        let pattern = Pattern { context: stamp.context.get(), from, tag };
        match self.posted.first(&pattern).map(Posting) {
            Some(posting) => {
                self.unpost(posting);
                self.pair(posting, envelope);
                if posting.is_told() {
                    self.fresh.push(posting);
                }
            }
            None => {
                self.numbers += 2;
                self.waiting.push(self.numbers, pattern, envelope);
            }
        }
    }

    /// The envelope that a receive posted now would get.
    pub fn peek(&mut self, pattern: &Pattern) -> Option<Envelope> {
        let number = self.waiting.first(pattern)?;
        self.waiting.entries.get(number).map(|(_, envelope)| *envelope)
    }

    /// Drops the waiting envelopes that fit `pattern`.
    pub fn discard(&mut self, pattern: &Pattern) {
        while let Some(number) = self.waiting.first(pattern) {
            self.waiting.remove(number);
        }
    }

    /// The envelope that a receive has got.
    #[inline]
    pub fn envelope(&self, posting: Posting) -> Option<Envelope> {
        self.matched.get(posting.0).copied()
    }

    /// Ends a receive, matched or not.
    #[inline]
    pub fn end(&mut self, posting: Posting) {
        match self.matched.remove(posting.0) {
            Some(envelope) => self.reading[envelope.from] -= 1,
            None => self.unpost(posting),
        }
    }

    /// Whether a posted receive or a probe awaits `node`.
    #[inline]
    pub fn seeks(&self, node: Node) -> bool {
        self.sought[node] + self.sought[self.reading.len()] > 0
    }

    #[inline]
    fn pair(&mut self, posting: Posting, envelope: Envelope) {
        self.reading[envelope.from] += 1;
        self.matched.push(posting.0, envelope);
    }

    #[inline]
    fn unpost(&mut self, posting: Posting) {
        if let Some((pattern, ())) = self.posted.remove(posting.0) {
            *self.seekers(pattern.from) -= 1;
        }
    }

    #[inline]
    pub fn seekers(&mut self, from: Node) -> &mut usize {
        &mut self.sought[from.min(self.reading.len())]
    }
}

/// Entries by number, with no search of a tree while they are few.
#[derive(Debug)]
struct Numbered<T> {
    /// The earliest entries.
    few: Vec<(u64, T)>,
    /// The rest.
    many: BTreeMap<u64, T>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { few: Vec::with_capacity(FEW), many: BTreeMap::new() }
    }
}

impl<T> Numbered<T> {
    #[inline]
    fn push(&mut self, number: u64, value: T) {
        if self.few.len() < FEW && self.many.is_empty() {
            self.few.push((number, value));
        } else {
            self.many.insert(number, value);
        }
    }

    #[inline]
    fn get(&self, number: u64) -> Option<&T> {
        let early = self.few.iter().find(|entry| entry.0 == number).map(|entry| &entry.1);
        early.or_else(|| self.many.get(&number))
    }

    #[inline]
    fn remove(&mut self, number: u64) -> Option<T> {
        match self.few.iter().position(|entry| entry.0 == number) {
            Some(at) if at + 1 == self.few.len() => self.few.pop().map(|entry| entry.1),
            Some(at) => Some(self.few.remove(at).1),
            None if self.many.is_empty() => None,
            None => self.many.remove(&number),
        }
    }
}

/// Numbered entries, among which the first that fits a pattern is found in logarithmic time.
#[derive(Debug)]
struct Queue<T> {
    entries: Numbered<(Pattern, T)>,
    /// The many entries, in an index for each kind of search that has been made among them.
    indexes: Vec<(Wild, BTreeSet<Key>)>,
    /// Whether one of them has had any sender, and whether one has had any tag.
    wild: Wild,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { entries: Numbered::default(), indexes: Vec::new(), wild: [false; 2] }
    }
}

impl<T> Queue<T> {
    #[inline]
    fn push(&mut self, number: u64, pattern: Pattern, value: T) {
        self.entries.push(number, (pattern, value));
        if !self.entries.many.is_empty() {
            self.wild = [0, 1].map(|field| self.wild[field] || wild(&pattern)[field]);
            self.indexes.iter_mut().for_each(|(open, index)| _ = index.insert(key(&pattern, *open, number)));
        }
    }

    #[inline]
    fn first(&mut self, wanted: &Pattern) -> Option<u64> {
        let fits = |other: &Pattern| {
            other.context == wanted.context
                && (other.from == wanted.from || other.from == ANY_NODE || wanted.from == ANY_NODE)
                && (other.tag == wanted.tag || other.tag == TAG_ANY || wanted.tag == TAG_ANY)
        };
        match self.entries.few.iter().find(|(_, (pattern, _))| fits(pattern)) {
            Some((number, ..)) => Some(*number),
            None if self.entries.many.is_empty() => None,
            None => self.first_of_many(wanted),
        }
    }

    fn first_of_many(&mut self, wanted: &Pattern) -> Option<u64> {
        let open = wild(wanted);
        let at = self.indexes.iter().position(|(other, _)| *other == open).unwrap_or_else(|| {
            let keys = self.entries.many.iter().map(|(number, (pattern, _))| key(pattern, open, *number));
            self.indexes.push((open, keys.collect()));
            self.indexes.len() - 1
        });
        // An entry fits if it has the sender and the tag that are wanted, or leaves either open itself.
        let choices =
            |field: usize| (self.wild[field] && !open[field]).then_some(true).into_iter().chain([false]);
        let head = |open| self.indexes[at].1.range(key(wanted, open, 0)..=key(wanted, open, u64::MAX)).next();
        choices(0)
            .flat_map(|from| choices(1).map(move |tag| [from, tag]))
            .filter_map(head)
            .map(|key| key.3)
            .min()
    }

    #[inline]
    fn remove(&mut self, number: u64) -> Option<(Pattern, T)> {
        let (pattern, value) = self.entries.remove(number)?;
        if self.entries.many.is_empty() {
            self.indexes.clear();
            self.wild = [false; 2];
        }
        self.indexes.iter_mut().for_each(|(open, index)| _ = index.remove(&key(&pattern, *open, number)));
        Some((pattern, value))
    }
}

/// Whether the sender, and whether the tag, is left open.
type Wild = [bool; 2];

/// An entry's context, sender, tag and number.
type Key = (u64, Node, u32, u64);

fn wild(pattern: &Pattern) -> Wild {
    [pattern.from == ANY_NODE, pattern.tag == TAG_ANY]
}

/// The key of an entry, in the index for searches that leave these fields `open`.
fn key(&Pattern { context, from, tag }: &Pattern, open: Wild, number: u64) -> Key {
    (context, if open[0] { ANY_NODE } else { from }, if open[1] { TAG_ANY } else { tag }, number)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// X7, against a search of one list.
    #[test]
    fn the_first_entry_that_fits_is_found() {
        let mut rng = fastrand::Rng::with_seed(7);
        let (mut queue, mut list) = (Queue::default(), Vec::<(u64, Pattern)>::new());
        for number in 0..20_000 {
            let (from, tag) = (rng.usize(..6), rng.u32(..30));
            let (from, tag) = (if from == 0 { ANY_NODE } else { from }, if tag == 0 { TAG_ANY } else { tag });
            let pattern = Pattern { context: rng.u64(..2), from, tag };
            if rng.u64(..100) < if number % 2000 < 700 { 80 } else { 10 } {
                queue.push(number, pattern, ());
                list.push((number, pattern));
                continue;
            }
            let at = list.iter().position(|(_, other)| {
                let senders = [other.from, from];
                other.context == pattern.context
                    && (other.from == from || senders.contains(&ANY_NODE))
                    && (other.tag == tag || [other.tag, tag].contains(&TAG_ANY))
            });
            let expected = at.map(|at| list.remove(at).0);
            assert_eq!(queue.first(&pattern), expected);
            assert_eq!(expected.is_some(), queue.remove(expected.unwrap_or(u64::MAX)).is_some());
        }
    }
}
