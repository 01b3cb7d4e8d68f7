//! A rank's latest messages, kept in constant memory for diagnosis.

use crate::Node;
use crate::header::{Header, Kind};

/// The latest items of an endless series. Adding one never allocates.
#[derive(Debug)]
pub struct Recent<T> {
    items: Vec<T>,
    /// The capacity less one.
    mask: usize,
    total: usize,
}

impl<T> Recent<T> {
    /// Room for `capacity` items, rounded up to a power of two.
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.next_power_of_two();
        Self { items: Vec::with_capacity(capacity), mask: capacity - 1, total: 0 }
    }

    /// Adds `item` in place of the oldest, and returns its number in the series.
    #[inline]
    pub fn push(&mut self, item: T) -> usize {
        match self.items.get_mut(self.total & self.mask) {
            Some(oldest) => *oldest = item,
            None => self.items.push(item),
        }
        self.total += 1;
        self.total - 1
    }

    /// The item with this `number`, if it is still kept.
    #[inline]
    pub fn get_mut(&mut self, number: usize) -> Option<&mut T> {
        self.items.get_mut(number & self.mask).filter(|_| self.total - number <= self.mask + 1)
    }

    /// How many items there have been.
    pub fn total(&self) -> usize {
        self.total
    }

    /// The items that are kept, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let (newer, older) = self.items.split_at(self.total & self.mask);
        older.iter().chain(newer)
    }
}

/// The messages that a rank has begun to send and to receive.
#[derive(Debug)]
pub struct Journal {
    /// The latest of them.
    pub messages: Recent<Passage>,
    /// The time that entries get, as the owner last set it. The unit is the owner's.
    pub now: u64,
    /// If set, it is asked for each entry's time.
    pub clock: Option<fn() -> u64>,
}

/// One message in a [`Journal`]. The fields that are not described are its [`Header`]'s.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are the header's fields")]
pub struct Passage {
    /// Just before the link took it, or just after the link gave its header.
    pub time: u64,
    /// The other end.
    pub node: u32,
    /// Whether this rank sent it.
    pub sent: bool,
    pub kind: Kind,
    pub count: u32,
    pub tag: u32,
    pub seqn: u32,
    pub context: u64,
    pub serial: u32,
}

impl Journal {
    /// A journal of the latest `capacity` messages.
    pub fn new(capacity: usize) -> Self {
        Self { messages: Recent::new(capacity), now: 0, clock: None }
    }

    /// The time that an entry would get.
    #[inline]
    pub fn time(&self) -> u64 {
        self.clock.map_or(self.now, |clock| clock())
    }

    #[inline]
    pub(crate) fn note(&mut self, time: u64, node: Node, sent: bool, header: &Header) {
        let Header { kind, count, tag, seqn, stamp, .. } = *header;
        let (context, serial) = (stamp.context.get(), stamp.serial.get());
        self.messages.push(Passage {
            time,
            node: node as u32,
            sent,
            kind,
            count,
            tag,
            seqn,
            context,
            serial,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_items_are_kept_and_in_order() {
        let mut recent = Recent::new(4);
        for number in 0..11usize {
            assert_eq!(recent.push(number), number);
            let oldest = number.saturating_sub(3);
            assert!(recent.iter().copied().eq(oldest..=number));
            for earlier in 0..=number {
                assert_eq!(recent.get_mut(earlier).copied(), Some(earlier).filter(|_| earlier >= oldest));
            }
        }
    }
}
