//! Runs every rank of a call in one process, on the production [`Machine`](crate::machine::Machine).
//!
//! A [`World`] is the ranks and a seeded network between them, and carries any data. A
//! [`Simulation`] gives it labels in place of numbers, and so proves what each output is made of.
//! FPGA ranks follow the firmware's schedules without its faults, which [`crate::faults`] finds.

mod flaw;
mod grain;
mod labels;
mod network;
mod pools;
mod world;

pub use flaw::{Finding, Flaw, Wait};
pub use network::{Sent, Traffic};
pub use pools::Pool;
pub use world::{Job, World};

use grain::{Coarse, Survey};
use labels::{LABEL, Labels};

use crate::Rank;
use crate::arithmetic::Operands;
use crate::call::{Call, InvalidCall, Op};
use crate::machine::Buffers;
use crate::roster::Roster;
use crate::schedule::{Plan, Schedule};
use crate::settings::Family;

/// The most ranks in a simulation.
pub const MAX_RANKS: usize = 2048;
/// The largest count.
pub const MAX_COUNT: usize = 1 << 36;
/// The most steps, over all ranks.
pub(crate) const MAX_STEPS: usize = 1 << 25;
/// The most labels in the buffers of all ranks. Elements that always travel together share one.
pub(crate) const MAX_LABELS: usize = 1 << 26;
/// The most labels that the steps of all ranks move.
pub(crate) const MAX_MOVED_LABELS: usize = 1 << 30;

/// One call on all ranks, ready to be proved.
pub struct Simulation<'a, S = Plan> {
    roster: &'a Roster,
    /// By rank, its part in the call. A rank that sends to itself has two.
    parts: Vec<Vec<S>>,
    survey: Survey,
}

/// Why a call cannot be simulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unfit {
    /// The call makes no sense.
    #[error(transparent)]
    Invalid(#[from] InvalidCall),
    /// The call is past one of the simulator's limits.
    #[error("the call is over the simulator's limit of {limit} {what}")]
    TooLarge {
        /// What there are too many of.
        what: &'static str,
        /// How many there may be.
        limit: usize,
    },
}

/// What a run without a flaw showed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proof {
    /// What crossed each link that was used, in order of sender and then receiver.
    pub traffic: Vec<Traffic>,
    /// A hash of how every output was reduced. Runs in which it is equal give the same float bits.
    pub order: u64,
}

impl<'a> Simulation<'a> {
    /// `call` by the algorithm that suits it. `rank` is the caller, if it is no collective; the
    /// peer of a send or recv then makes the matching call.
    pub fn new(roster: &'a Roster, rank: Rank, call: Call) -> Result<Self, Unfit> {
        Self::with(roster, rank, call, |rank, call| Plan::new(roster, rank, call))
    }

    /// The worst case of each FPGA's receive buffers, in rank order.
    pub fn pools(&self) -> Vec<Pool> {
        pools::worst_cases(self.roster, &self.parts)
    }
}

impl<'a, S: Schedule> Simulation<'a, S> {
    /// As [`new`](Simulation::new), with the schedule that `plan` gives each rank.
    pub fn with(
        roster: &'a Roster,
        rank: Rank,
        call: Call,
        plan: impl Fn(Rank, Call) -> S,
    ) -> Result<Self, Unfit> {
        within("ranks", roster.size(), MAX_RANKS)?;
        roster.validate(&call)?;
        within("elements in a block", call.count, MAX_COUNT)?;
        if rank >= roster.size() {
            return Err(InvalidCall::NoSuchRank { rank, size: roster.size() }.into());
        }
        let mut parts: Vec<Vec<S>> = (0..roster.size()).map(|_| Vec::new()).collect();
        let matching = |op| (call.peer, Call { op, peer: rank, ..call });
        let calls = match call.op {
            op if op.is_collective() => (0..roster.size()).map(|rank| (rank, call)).collect(),
            Op::Send => vec![(rank, call), matching(Op::Recv)],
            Op::Recv => vec![matching(Op::Send), (rank, call)],
            _ => vec![(rank, call)],
        };
        calls.into_iter().for_each(|(rank, call)| parts[rank].push(plan(rank, call)));
        Ok(Self { roster, survey: Survey::of(roster, &call, &parts)?, parts })
    }

    /// The steps of all ranks, which is what a run's time grows with.
    pub fn steps(&self) -> usize {
        self.survey.steps
    }

    /// Runs with seeds `first` and each of `more`. In the `tuned` family all runs must also reduce
    /// in the same order.
    pub fn prove(&self, first: u64, more: impl IntoIterator<Item = u64>) -> Result<Proof, Finding> {
        let proof = self.run(first)?;
        for seed in more {
            if self.run(seed)?.order != proof.order && self.roster.family() == Family::Tuned {
                return Err(Finding { seed, flaw: Flaw::Unrepeatable { other_seed: first } });
            }
        }
        Ok(proof)
    }

    /// Runs once, on the network that `seed` gives (see [`World::new`]), and checks every label.
    pub fn run(&self, seed: u64) -> Result<Proof, Finding> {
        let (roster, grain) = (self.roster, self.survey.grain);
        let labels = Labels::new(roster.size(), grain);
        let reduction = |out: &mut [u8], operands: Operands<'_>| labels.reduce(out, operands);
        let parts = self.parts.iter().enumerate().flat_map(|(rank, parts)| {
            parts.iter().map(move |schedule| (rank, Coarse::new(roster, schedule, grain)))
        });
        let mut memory: Vec<_> =
            parts.clone().map(|(rank, schedule)| labels.buffers(rank, &schedule)).collect();
        let jobs = parts.clone().zip(&mut memory).map(|((rank, schedule), [input, operand, output])| Job {
            rank,
            schedule,
            buffers: Buffers { operand, reduction: Some(&reduction), ..Buffers::new(input, output) },
        });
        let wire = self.parts.iter().flatten().next().map_or(LABEL, |part| part.call().types.wire.width());
        let mut world = World::for_labels(roster, seed, grain * wire);
        world.run(jobs)?;

        let mut verifier = labels.verifier();
        for ((rank, schedule), [.., output]) in parts.zip(&memory) {
            let call = schedule.call();
            let verdict = if call.op == Op::StreamPut {
                let mut arrived = vec![0; call.count * LABEL];
                world.streams(call.peer).read(call.stream_id, &mut arrived);
                verifier.check(call.peer, &Call { op: Op::Recv, peer: rank, ..*call }, &arrived)
            } else if call.op.is_varied() {
                let all: Vec<_> = self.parts.iter().map(|parts| &parts[0]).collect();
                verifier.check_varied(rank, &all, output)
            } else {
                verifier.check(rank, call, output)
            };
            verdict.map_err(|flaw| Finding { seed, flaw })?;
        }
        Ok(Proof { traffic: world.traffic(), order: verifier.order() })
    }
}

fn within(what: &'static str, amount: usize, limit: usize) -> Result<(), Unfit> {
    if amount <= limit { Ok(()) } else { Err(Unfit::TooLarge { what, limit }) }
}
