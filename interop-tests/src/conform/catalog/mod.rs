//! The cases. Reports and filters rely on their ids, so a case that changes gets a new one.

mod arithmetic;
mod collectives;
mod faults;
mod point_to_point;
mod sequences;
mod upstream;

use accl_protocol::Rank;
use accl_protocol::call::Op;

use super::case::Case;

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    point_to_point::add(&mut cases);
    collectives::add(&mut cases);
    arithmetic::add(&mut cases);
    sequences::add(&mut cases);
    faults::add(&mut cases);
    upstream::add(&mut cases);
    cases
}

/// The collectives that have an eager form, each with its rule.
const COLLECTIVES: [(&str, Op); 7] = [
    ("C3", Op::Bcast),
    ("C4", Op::Scatter),
    ("C5", Op::Gather),
    ("C6", Op::Allgather),
    ("C7", Op::Reduce),
    ("C8", Op::ReduceScatter),
    ("C9", Op::Allreduce),
];

/// Both seatings of two ranks.
const PAIRS: [&str; 2] = ["cf", "fc"];

/// `size` seats with `kind` at `rank`, and the other kind in the rest.
fn alone(kind: char, rank: Rank, size: usize) -> String {
    let other = if kind == 'c' { 'f' } else { 'c' };
    (0..size).map(|seat| if seat == rank { kind } else { other }).collect()
}

/// One rank of each kind alone among the other kind, in every position.
fn every_position(size: usize) -> Vec<String> {
    let kinds = if size == 2 { "c" } else { "cf" };
    kinds.chars().flat_map(|kind| (0..size).map(move |rank| alone(kind, rank, size))).collect()
}

/// The roots that `op` can have among `size` ranks, each with its part of an id.
fn roots(op: Op, size: usize) -> Vec<(Rank, String)> {
    if op.is_rooted() {
        (0..size).map(|root| (root, format!("-root{root}"))).collect()
    } else {
        vec![(0, String::new())]
    }
}
