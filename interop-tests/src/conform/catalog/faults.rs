//! The calls of `spec/faults.md`: with an FPGA in the faulty role, and where it can be, with a CPU rank there.

use accl_protocol::call::Op;
use accl_protocol::element::DType::{F16, F32};

use crate::conform::case::{Act, Case, Count, Profile};

pub(super) fn add(cases: &mut Vec<Case>) {
    let mut add = |name: &str, seatings: &[&str], profile, acts: &[Act]| {
        cases.extend(seatings.iter().map(|seats| Case::new(name, seats, acts.to_vec()).with(profile)));
    };
    let (driver, tree) = (Profile::Driver, Act::all(Op::Reduce, Count::FlatReduceLimit(1)));
    add("F1/allreduce-1-element", &["cf", "cc"], driver, &[Act::all(Op::Allreduce, 1)]);
    add("F1/allreduce-empty-last-chunk", &["fcc", "ccc"], driver, &[Act::all(Op::Allreduce, 4)]);
    let long = Act::all(Op::Bcast, Count::Pieces(2, 1)).root(1);
    add("F2/bcast-long-from-last-rank", &["cf", "fc"], Profile::Wide, &[long]);
    let middle = Act::all(Op::Gather, Count::EagerLimit(1)).root(2);
    add("F3/gather-to-middle-root", &["ccfc", "ffcf"], driver, &[middle]);
    add("F4/reduce-tree-of-8", &["fccccccc", "cccccccf"], driver, &[tree]);
    add("F5/reduce-tree-place-4", &["ccccf", "cffcc"], driver, &[tree]);
    let wide = Act::all(Op::Reduce, Count::GatherLimit(1));
    add("F6/reduce-over-spare-buffer", &["fc", "cf"], driver, &[wide]);
    let spanning = Act::pair(0, 1, Count::Pieces(9, 0));
    add("F7/send-27-segments", &["cf", "fc"], Profile::Cut, &spanning);
    add("F8/send-ragged-segments", &["fc", "cf"], Profile::Ragged, &Act::pair(0, 1, Count::Pieces(1, 0)));
    add("F12/scatter-17-segments", &["cf"], Profile::Wide, &[Act::all(Op::Scatter, Count::Segments(17, 0))]);
    add(
        "F15/allgather-f32-to-f16",
        &["cfc", "ccc"],
        driver,
        &[Act::all(Op::Allgather, 16).converting(F32, F16)],
    );
    add("F17/reduce-odd-pieces", &["fc", "cf"], Profile::Odd, &[Act::all(Op::Reduce, Count::Pieces(1, 1))]);
    add("F18/reduce-tree-host-memory", &["ccffc", "cfccc"], Profile::HostMemory, &[tree]);
}
