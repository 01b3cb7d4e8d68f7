//! Shrinks a call to its *grain*: the longest run of elements that no step splits.
//!
//! One label stands for each grain. The schedule still sees the real call and roster, so its
//! thresholds and pieces are those of the real element type.

use super::labels::lengths;
use super::{MAX_LABELS, MAX_MOVED_LABELS, MAX_STEPS, Unfit, within};
use crate::call::{Call, Types};
use crate::element::DType;
use crate::layout::Layouts;
use crate::roster::Roster;
use crate::schedule::{Action, Landing, Round, Schedule, Step};

/// What a walk over all steps of a call shows.
pub(super) struct Survey {
    pub grain: usize,
    pub steps: usize,
}

impl Survey {
    /// Stops as soon as the steps are past their limit.
    pub fn of(roster: &Roster, call: &Call, parts: &[Vec<impl Schedule>]) -> Result<Self, Unfit> {
        let (mut grain, mut steps, mut held, mut moved) = (call.count, 0, 0, 0usize);
        for (rank, schedule) in
            parts.iter().enumerate().flat_map(|(rank, parts)| parts.iter().map(move |part| (rank, part)))
        {
            let (mut round, mut index) = (Round::default(), 0);
            while schedule.fill(roster, index, &mut round) {
                (index, steps) = (index + 1, steps + round.steps.len().max(1));
                within("steps", steps, MAX_STEPS)?;
                for step in &mut round.steps {
                    moved = moved.saturating_add(step.len);
                    measures(step, |elements| grain = common_divisor(*elements, grain));
                }
            }
            let (input, output) = lengths(schedule, rank, roster.size());
            if schedule.call().op.is_varied() {
                grain = 1;
            }
            held += input + output + round.scratch;
        }
        let grain = grain.max(1);
        within("separate runs of elements in its buffers", held / grain, MAX_LABELS)?;
        within("separate runs of elements moved", moved / grain, MAX_MOVED_LABELS)?;
        Ok(Self { grain, steps })
    }
}

/// A schedule that counts in grains, each of which is one 64-bit element.
pub(super) struct Coarse<'a, S> {
    roster: &'a Roster,
    schedule: &'a S,
    grain: usize,
    call: Call,
}

impl<'a, S: Schedule> Coarse<'a, S> {
    pub fn new(roster: &'a Roster, schedule: &'a S, grain: usize) -> Self {
        let real = schedule.call();
        let call = Call { count: real.count / grain, types: Types::all(DType::I64), ..*real };
        Self { roster, schedule, grain, call }
    }
}

impl<S: Schedule> Schedule for Coarse<'_, S> {
    fn call(&self) -> &Call {
        &self.call
    }

    /// A varied call has a grain of one element.
    fn layouts(&self) -> &Layouts {
        self.schedule.layouts()
    }

    fn fill(&self, _: &Roster, index: usize, round: &mut Round) -> bool {
        round.scratch *= self.grain;
        let filled = self.schedule.fill(self.roster, index, round);
        round.scratch = round.scratch.div_ceil(self.grain);
        if self.grain > 1 {
            round.steps.iter_mut().for_each(|step| measures(step, |elements| *elements /= self.grain));
        }
        filled
    }
}

/// Visits every position and length in `step`.
fn measures(step: &mut Step, mut visit: impl FnMut(&mut usize)) {
    fn land(landing: &mut Landing, visit: &mut impl FnMut(&mut usize)) {
        visit(&mut landing.into.at);
        landing.local.iter_mut().for_each(|local| visit(&mut local.at));
    }
    visit(&mut step.len);
    match &mut step.action {
        Action::Send { from, piece, .. } => [&mut from.at, piece].into_iter().for_each(visit),
        Action::Put { from, .. } => visit(&mut from.at),
        Action::Recv { landing, .. } => land(landing, &mut visit),
        Action::Offer { count, .. } => visit(count),
        Action::AwaitOffer { .. } => {}
        Action::Write { from, offset, .. } => [&mut from.at, offset].into_iter().for_each(visit),
        Action::AwaitWrite { landing, offset, .. } => {
            land(landing, &mut visit);
            visit(offset);
        }
        Action::Copy { from, into } => [from, into].into_iter().for_each(|place| visit(&mut place.at)),
        Action::Combine { left, right, into } => {
            [left, right, into].into_iter().for_each(|place| visit(&mut place.at));
        }
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    match b {
        0 => a,
        1 => 1,
        _ => common_divisor(b, a % b),
    }
}
