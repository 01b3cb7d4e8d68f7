//! Every collective: each root and position, 1 to 8 ranks, and each boundary.

use accl_protocol::call::Op;

use super::{COLLECTIVES, alone, every_position, roots};
use crate::conform::case::{Act, Case, Count, Profile};

/// Several ranks of each kind. Ranks 0 and 4 are CPUs where a tree would meet F4, F5 or F21.
const MIXED: [&str; 6] = ["cfcf", "ffcc", "cffcc", "cfcfcf", "cffccfc", "cffcccff"];

/// A rendezvous count that is a multiple of no number of ranks.
const LARGE: Count = Count::EagerLimit(7);

pub(super) fn add(cases: &mut Vec<Case>) {
    for (rule, op) in COLLECTIVES {
        // F1 spares a multiple of the ranks, and one less.
        let small = |size: usize| Count::Elements(if op == Op::Allreduce { 4 * size - 1 } else { 13 });
        let mut both_modes = |seats: &str, (root, suffix): &(usize, String)| {
            for (mode, count) in [("eager", small(seats.len())), ("rendezvous", LARGE)] {
                let act = Act::all(op, count).root(*root);
                cases.push(Case::new(format!("{rule}/{op}-{mode}{suffix}"), seats, [act]));
            }
        };
        for size in [2, 3] {
            for seats in every_position(size) {
                roots(op, size).iter().for_each(|root| both_modes(&seats, root));
            }
        }
        // Over the seven collectives, and the sizes, the lone rank and the root take every position.
        for size in 4..=8 {
            let (roots, turn) = (roots(op, size), op as usize);
            both_modes(&alone('c', turn % size, size), &roots[(turn + size / 2) % roots.len()]);
            both_modes(&alone('f', (turn + 1) % size, size), &roots[(turn * 3) % roots.len()]);
        }
        MIXED.iter().for_each(|seats| both_modes(seats, &roots(op, seats.len())[0]));
        boundaries(cases, rule, op);
    }
    for size in [4, 5, 8] {
        for (rank, seats) in every_position(size).iter().enumerate() {
            cases.push(Case::new(
                "C9/allreduce-eager-even-chunks",
                seats,
                [Act::all(Op::Allreduce, 2 * size)],
            ));
            let bcast = Act::all(Op::Bcast, LARGE).root((3 * rank + 1) % size);
            cases.push(Case::new(format!("C3/bcast-tree-root{}", bcast.call.root), seats, [bcast]));
        }
    }
    trees(cases);
    for seats in every_position(2).into_iter().chain(every_position(3)).chain(MIXED.map(String::from)) {
        cases.extend([
            Case::new("C10/alltoall-small", &seats, [Act::all(Op::Alltoall, 3)]),
            Case::new("C10/alltoall-large", &seats, [Act::all(Op::Alltoall, LARGE)]),
            Case::new("C11/barrier-first-is-late", &seats, [Act::all(Op::Barrier, 0)]).late(0),
            Case::new("C11/barrier-last-is-late", &seats, [Act::all(Op::Barrier, 0)]).late(seats.len() - 1),
        ]);
    }
}

fn boundaries(cases: &mut Vec<Case>, rule: &str, op: Op) {
    let case = |name: String, seats, count: Count| Case::new(name, seats, [Act::all(op, count)]);
    for seats in ["cf", "fc"] {
        cases.extend([
            case(format!("E1/{op}-at-eager-limit"), seats, Count::EagerLimit(0)),
            case(format!("E1/{op}-over-eager-limit"), seats, Count::EagerLimit(1)),
            case(format!("E2/{op}-over-1-piece"), seats, Count::Pieces(1, 2)).with(Profile::Wide),
            case(format!("E3/{op}-over-2-segments"), seats, Count::Segments(2, 2)).with(Profile::Cut),
        ]);
    }
    for seats in ["fcf", "cfc"] {
        cases.extend([
            case(format!("E2/{op}-over-2-pieces"), seats, Count::Pieces(2, 4)).with(Profile::Wide),
            case(format!("R2/{op}-host-memory"), seats, LARGE).with(Profile::HostMemory),
            case(format!("C13/{op}-no-elements"), seats, 0.into()).then([Act::all(op, 6)]),
        ]);
    }
    cases.push(case(format!("{rule}/{op}-eager-late-rank"), "ffc", 6.into()).late(1));
    cases.push(case(format!("{rule}/{op}-rendezvous-late-rank"), "ffc", LARGE).late(1));
    // An FPGA's allgather on one rank loses a receive buffer for good (C14).
    for seats in &["c", "f"][..if op == Op::Allgather { 1 } else { 2 }] {
        cases.push(case(format!("C14/{op}-one-rank"), seats, 5.into()));
    }
}

fn trees(cases: &mut Vec<Case>) {
    for seats in ["cfffc", "cfffcf", "cfffcff", "cfffcfff", "cffcccff"] {
        for (rule, op) in [("C7", Op::Reduce), ("C9", Op::Allreduce)] {
            cases.push(Case::new(
                format!("{rule}/{op}-tree"),
                seats,
                [Act::all(op, Count::FlatReduceLimit(1))],
            ));
        }
        cases.push(Case::new(
            "C8/reduce_scatter-tree",
            seats,
            [Act::all(Op::ReduceScatter, Count::EagerLimit(200))],
        ));
    }
    let at_limit = Act::all(Op::Reduce, Count::FlatReduceLimit(0));
    let rotated = Act::all(Op::Reduce, Count::FlatReduceLimit(1)).root(3);
    cases.push(Case::new("C7/reduce-at-flat-limit", "cfffc", [at_limit]));
    cases.push(Case::new("C7/reduce-tree-root3", "fcfcff", [rotated]));
    for (seats, root) in [("fccc", 0), ("cfff", 0), ("cfcf", 3), ("fcff", 1)] {
        let gather = Act::all(Op::Gather, Count::GatherLimit(1)).root(root);
        cases.push(Case::new(format!("C5/gather-limited-fan-in-root{root}"), seats, [gather]));
    }
}
