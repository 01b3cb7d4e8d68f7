//! Schedules that are wrong on purpose, each of which the simulator must reject.

use accl_protocol::Rank;
use accl_protocol::call::{Call, Op};
use accl_protocol::failure::Cause;
use accl_protocol::roster::Roster;
use accl_protocol::schedule::{
    Action, After, Algorithm, Buffer, Landing, Method, Place, Plan, Round, Schedule, Step, TunedAlgorithm,
};
use accl_protocol::settings::Family;
use accl_protocol::simulator::{Finding, Flaw, Simulation};

use crate::rosters::{Setup, call};

/// A right schedule, with the steps of each round changed.
struct Broken<'a> {
    plan: Plan,
    change: &'a dyn Fn(Rank, &mut Vec<Step>),
}

impl Schedule for Broken<'_> {
    fn call(&self) -> &Call {
        &self.plan.call
    }

    fn fill(&self, roster: &Roster, index: usize, round: &mut Round) -> bool {
        let filled = self.plan.fill(roster, index, round);
        if !round.steps.is_empty() {
            (self.change)(self.plan.rank, &mut round.steps);
        }
        filled
    }
}

const FLAT: Method = Method::Tree { radix: 4 };
const OUTPUT: Place = Place { buffer: Buffer::Output, at: 0 };

/// What is found on 4 ranks with `change`. Without it nothing must be.
fn reject(call: Call, method: Method, change: impl Fn(Rank, &mut Vec<Step>)) -> Finding {
    let roster = Setup::cpus(4, Family::Tuned).roster();
    let algorithm = Algorithm::Tuned(TunedAlgorithm { method, chunk: 8 });
    let prove = |change: &dyn Fn(Rank, &mut Vec<Step>)| {
        let plan =
            |rank, call| Broken { plan: Plan { call, rank, algorithm, layouts: [None, None] }, change };
        Simulation::with(&roster, 0, call, plan).unwrap().prove(0, 1..40)
    };
    prove(&|_, _| {}).unwrap();
    prove(&change).unwrap_err()
}

fn landings(steps: &mut [Step]) -> impl Iterator<Item = &mut Landing> {
    steps.iter_mut().filter_map(|step| match &mut step.action {
        Action::Recv { landing, .. } => Some(landing),
        _ => None,
    })
}

#[test]
fn a_lost_contribution() {
    let finding = reject(call(Op::Reduce, 8, 0), FLAT, |_, steps| {
        landings(steps).take(1).for_each(|landing| landing.local = None);
    });
    assert_eq!(
        finding.to_string(),
        "element 0 of rank 0's output holds element 0 of rank 1 + rank 2 + rank 3; expected element 0 of \
         every input, each once (seed 0)"
    );
}

#[test]
fn a_contribution_counted_twice() {
    let finding = reject(call(Op::Reduce, 8, 0), FLAT, |rank, steps| {
        let action =
            Action::Combine { left: OUTPUT, right: Place { buffer: Buffer::Input, at: 0 }, into: OUTPUT };
        steps.extend((rank == 0).then_some(Step { action, len: 8, after: After::Fence }));
    });
    assert!(matches!(finding.flaw, Flaw::Wrong { found, .. } if found.ends_with("rank 3 + rank 0")));
}

#[test]
fn a_block_in_the_wrong_place() {
    let finding = reject(call(Op::Gather, 8, 0), Method::Direct, |_, steps| {
        landings(steps).for_each(|landing| landing.into.at = 32 - landing.into.at);
    });
    assert!(matches!(finding.flaw, Flaw::Wrong { rank: 0, element: 8, .. }), "{finding}");
}

#[test]
fn elements_reduced_out_of_line() {
    let finding = reject(call(Op::Reduce, 16, 0), FLAT, |_, steps| {
        landings(steps).take(1).flat_map(|landing| &mut landing.local).for_each(|local| local.at = 1);
    });
    assert!(matches!(finding.flaw, Flaw::Wrong { found, .. } if found.contains("different places")));
}

#[test]
fn an_input_overwritten() {
    let mut call = call(Op::ReduceScatter, 8, 0);
    call.in_place = true;
    let finding = reject(call, Method::Ring, |rank, steps| {
        let action = Action::Copy { from: OUTPUT.skip(8), into: OUTPUT.skip(24) };
        steps.extend((rank == 0).then_some(Step { action, len: 8, after: After::Fence }));
    });
    assert!(matches!(finding.flaw, Flaw::Wrong { rank: 0, element: 24, .. }), "{finding}");
}

#[test]
fn a_ring_that_receives_first() {
    let finding = reject(call(Op::ReduceScatter, 8, 0), Method::Ring, |_, steps| {
        steps.reverse();
        steps[1].after = After::Fence;
    });
    assert!(finding.to_string().starts_with("deadlock: rank 0 is receiving "), "{finding}");
    let Flaw::Deadlock(waits) = finding.flaw else { panic!("{finding}") };
    assert_eq!(
        waits.iter().map(|wait| (wait.rank, wait.peer)).collect::<Vec<_>>(),
        [(0, 3), (1, 0), (2, 1), (3, 2)]
    );
}

#[test]
fn a_message_too_many() {
    let finding = reject(call(Op::Bcast, 8, 0), FLAT, |rank, steps| {
        steps.extend((rank == 0).then_some(steps[0]));
    });
    assert!(matches!(finding.flaw, Flaw::Unclaimed { from: 0, to: 1, .. }), "{finding}");
}

/// M3.
#[test]
fn a_receive_too_short() {
    let finding = reject(call(Op::Bcast, 8, 0), FLAT, |rank, steps| steps[0].len -= usize::from(rank == 2));
    let Flaw::Failed { rank: 2, failure } = finding.flaw else { panic!("{finding}") };
    assert!(matches!(failure.cause, Cause::Overlong { .. }));
}

#[test]
fn a_send_that_does_not_wait_for_its_data() {
    let finding = reject(call(Op::Bcast, 8, 3), Method::Tree { radix: 1 }, |_, steps| {
        steps.iter_mut().for_each(|step| step.after = After::Nothing);
    });
    assert!(matches!(finding.flaw, Flaw::Wrong { found, .. } if found.contains("nothing wrote")));
}

#[test]
fn ranks_that_reduce_in_different_orders() {
    let finding = reject(call(Op::Allreduce, 8, 0), Method::Doubling, |_, steps| {
        landings(steps).for_each(|landing| landing.received_first = false);
    });
    assert_eq!(finding.flaw, Flaw::Disagreement { rank: 1, element: 0 });
}

#[test]
fn a_reduction_in_order_of_arrival() {
    let finding = reject(call(Op::Reduce, 8, 0), FLAT, |_, steps| {
        steps.iter_mut().skip(2).for_each(|step| step.after = After::Step(0));
    });
    assert_eq!(finding.flaw, Flaw::Unrepeatable { other_seed: 0 });
}

#[test]
fn a_false_promise_of_stable_bytes() {
    let finding = reject(call(Op::ReduceScatter, 32, 0), Method::Ring, |_, steps| {
        for step in steps {
            if let Action::Send { stable, .. } = &mut step.action {
                *stable = true;
            }
        }
    });
    assert!(matches!(finding.flaw, Flaw::FalseHint { hint: "stable", .. }), "{finding}");
}

#[test]
fn a_false_promise_of_shared_bytes() {
    // In place, every exchange sends the one buffer, which the exchange before has changed.
    let mut call = call(Op::Allreduce, 8, 0);
    call.in_place = true;
    let finding = reject(call, Method::Doubling, |_, steps| {
        for step in steps {
            if let Action::Send { shared, .. } = &mut step.action {
                *shared = true;
            }
        }
    });
    assert!(matches!(finding.flaw, Flaw::FalseHint { hint: "shared", .. }), "{finding}");
}
