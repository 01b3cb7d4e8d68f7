//! The rounds of a call, which are kept in case the same call comes again.
//!
//! Programs repeat their calls, and working out the steps is about a tenth of what a small one costs.

use crate::call::Call;
use crate::group::Group;
use crate::schedule::{Algorithm, Round, Schedule};

/// A schedule with fewer rounds than this is kept. A longer one spends its time on data.
const ROUNDS: usize = 4;

/// A place for each op, on two communicators.
const PLACES: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Scripts {
    current: Box<Script>,
    /// Where that belongs among the others.
    place: usize,
    others: [Option<Box<Script>>; PLACES],
}

#[derive(Debug, Default)]
struct Script {
    /// All that the rounds depend on.
    key: Option<(u64, Call, Algorithm)>,
    /// The last is used again and again by a long schedule.
    rounds: [Round; ROUNDS],
    /// The one that is under way.
    at: usize,
    /// How many rounds there are, if they are all here.
    len: Option<usize>,
}

impl Scripts {
    /// The round that is under way.
    #[inline]
    pub fn round(&self) -> &Round {
        &self.current.rounds[self.current.at % ROUNDS]
    }

    /// Turns to round `index` of `schedule`, which is 0 or the next one. False past the end.
    #[inline]
    pub fn turn(&mut self, schedule: &impl Schedule, group: &Group, index: usize) -> bool {
        if index == 0 {
            self.select(schedule, group);
        }
        let script = &mut *self.current;
        script.at = index.min(ROUNDS - 1);
        match script.len {
            Some(len) => index < len,
            None => script.fill(schedule, group, index),
        }
    }

    #[inline]
    fn select(&mut self, schedule: &impl Schedule, group: &Group) {
        let call = schedule.call();
        let place = (2 * call.op as usize + group.edition as usize % 2) % PLACES;
        if place != self.place {
            let script = self.others[place].take().unwrap_or_default();
            self.others[self.place % PLACES] = Some(std::mem::replace(&mut self.current, script));
            self.place = place;
        }
        // No step depends on the tag.
        let key = schedule.algorithm().map(|algorithm| (group.edition, Call { tag: 0, ..*call }, algorithm));
        if self.current.key != key {
            (self.current.key, self.current.len) = (key, None);
        }
    }
}

impl Script {
    #[inline(never)]
    fn fill(&mut self, schedule: &impl Schedule, group: &Group, index: usize) -> bool {
        let round = &mut self.rounds[self.at];
        round.scratch = 0;
        let more = schedule.fill(&group.roster, index, round);
        self.len = (!more && index < ROUNDS && self.key.is_some()).then_some(index);
        more
    }
}
