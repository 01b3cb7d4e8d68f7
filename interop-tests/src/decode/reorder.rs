//! Packets that wait for one before them, which may come late, come again, or be missing from the capture.

use std::collections::BTreeMap;

use super::MAX_HELD_BYTES;
use super::packet::Span;
use super::report::Report;

/// What holding a packet is taken to cost, beyond its bytes.
const OVERHEAD: usize = 128;

/// By their position in the flow: packets, and what else their transport needs to know of them.
pub struct Reorder<T>(BTreeMap<u64, Held<T>>);

pub struct Held<T> {
    seen: Vec<u8>,
    len: usize,
    pub about: T,
}

impl<T> Default for Reorder<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Reorder<T> {
    /// Keeps a packet, unless one as long is there already.
    pub fn hold(&mut self, at: u64, bytes: Span<'_>, about: T, report: &mut Report<'_>) {
        if self.0.get(&at).is_none_or(|held| held.len < bytes.len) {
            let held = Held { seen: bytes.seen.to_vec(), len: bytes.len, about };
            report.held += held.cost();
            report.held -= self.0.insert(at, held).map_or(0, |old| old.cost());
        }
    }

    /// The position of the first packet.
    pub fn first(&self) -> Option<u64> {
        self.0.first_key_value().map(|(at, _)| *at)
    }

    /// Takes the first packet if it starts at or before `due`, or if there is no room to wait any longer.
    pub fn pop(&mut self, due: u64, report: &mut Report<'_>) -> Option<(u64, Held<T>)> {
        let first =
            self.0.first_entry().filter(|first| *first.key() <= due || report.held > MAX_HELD_BYTES)?;
        report.held -= first.get().cost();
        Some(first.remove_entry())
    }
}

impl<T> Held<T> {
    pub fn bytes(&self) -> Span<'_> {
        Span { seen: &self.seen, len: self.len }
    }

    fn cost(&self) -> usize {
        self.seen.len() + OVERHEAD
    }
}
