//! The flows of one transport, of which only so many are kept.

use std::collections::HashMap;
use std::hash::Hash;

use super::MAX_FLOWS;
use super::report::Report;

/// What a transport keeps for one flow.
pub trait Followed {
    /// Whether the flow is known to be ACCL.
    fn is_ours(&self) -> bool;

    /// Reports whatever it still holds.
    fn finish(&mut self, report: &mut Report<'_>);
}

/// Each flow, with the last packet that it had.
pub struct Table<K, V>(HashMap<K, (u64, Box<V>)>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq, V: Followed> Table<K, V> {
    pub fn find(&mut self, key: &K) -> Option<&mut V> {
        self.0.get_mut(key).map(|(_, flow)| &mut **flow)
    }

    /// The flow that the current packet is of. For one that is not known, `make` may decline to start it.
    pub fn follow(
        &mut self,
        key: K,
        report: &mut Report<'_>,
        make: impl FnOnce(&Report<'_>) -> Option<V>,
    ) -> Option<&mut V> {
        if self.0.len() == MAX_FLOWS {
            self.forget_half(report);
        }
        let (last, flow) = match self.0.entry(key) {
            std::collections::hash_map::Entry::Occupied(entry) => entry.into_mut(),
            std::collections::hash_map::Entry::Vacant(entry) => entry.insert((0, Box::new(make(report)?))),
        };
        *last = report.now.packet;
        Some(flow)
    }

    pub fn finish(self, report: &mut Report<'_>) {
        finish(self.0.into_values().collect(), report);
    }

    /// Other traffic goes first, and then what has been idle for longest.
    fn forget_half(&mut self, report: &mut Report<'_>) {
        let worth = |(last, flow): &(u64, Box<V>)| (flow.is_ours(), *last);
        let middle = *self.0.values().map(worth).collect::<Vec<_>>().select_nth_unstable(MAX_FLOWS / 2).1;
        finish(
            self.0.extract_if(|_, entry| worth(entry) <= middle).map(|(_, entry)| entry).collect(),
            report,
        );
    }
}

fn finish<V: Followed>(mut flows: Vec<(u64, Box<V>)>, report: &mut Report<'_>) {
    flows.sort_unstable_by_key(|(last, _)| *last);
    flows.iter_mut().for_each(|(_, flow)| flow.finish(report));
}
