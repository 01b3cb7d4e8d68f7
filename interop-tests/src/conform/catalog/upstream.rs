//! The calls of each test in upstream's `test/host/xrt/src/test.cpp`, at its default count.
//!
//! Upstream gives every rank the same data and allows a tolerance. Here the data differs, and every
//! bit counts.

use accl_protocol::call::Op;
use accl_protocol::element::Function;

use super::{COLLECTIVES, PAIRS, roots};
use crate::conform::case::{Act, Case, Count, Profile};
use crate::host::Memory::{Device, Host, Stream};

const COUNT: usize = 16;

/// The plain and the compressed test of each of [`COLLECTIVES`].
const TESTS: [[&str; 2]; 7] = [
    ["test_bcast", "test_bcast_compressed"],
    ["test_scatter", "test_scatter_compressed"],
    ["test_gather", "test_gather_compressed"],
    ["test_allgather", "test_allgather_compressed"],
    ["test_reduce", "test_reduce_compressed"],
    ["test_reduce_scatter", "test_reduce_scatter_compressed"],
    ["test_allreduce", "test_allreduce_compressed"],
];

pub(super) fn add(cases: &mut Vec<Case>) {
    for seats in ["c", "f"] {
        one_rank(cases, seats);
    }
    for seats in PAIRS {
        send_and_recv(cases, seats);
        collectives(cases, seats);
    }
    for seats in ["cffc", "fcff"] {
        let halves = case("M4", "test_allgather_comms", "", seats, [Act::all(Op::Allgather, COUNT)]);
        cases.push(halves.among(&[0, 1]).then([Act::all(Op::Allgather, COUNT)]).among(&[2, 3]));
        let trips = [(0, 1), (1, 0), (1, 2), (2, 1), (0, 2), (2, 0)].into_iter().zip(0..);
        let trips = trips.flat_map(|((from, to), tag)| Act::pair(from, to, COUNT).map(|act| act.tag(tag)));
        let acts = trips.chain([Act::all(Op::Allreduce, COUNT)]);
        cases.push(case("M4", "test_multicomm", "", seats, acts).among(&[0, 2, 3]));
    }
}

fn case(
    rule: &str,
    test: &'static str,
    suffix: &str,
    seats: &str,
    acts: impl IntoIterator<Item = Act>,
) -> Case {
    Case::new(format!("{rule}/upstream-{}{suffix}", test.trim_start_matches("test_")), seats, acts)
        .upstream(test)
}

fn one_rank(cases: &mut Vec<Case>, seats: &str) {
    let copy = Act::all(Op::Copy, COUNT).by(0);
    let copies = [
        ("test_copy", [Device, Device]),
        // A peer-to-peer buffer is device memory that the host maps.
        ("test_copy_p2p", [Device, Device]),
        ("test_copy_d2h", [Device, Host]),
        ("test_copy_h2d", [Host, Device]),
        ("test_copy_h2h", [Host, Host]),
    ];
    cases
        .extend(copies.map(|(test, [from, to])| case("C12", test, "", seats, [copy.input(from).output(to)])));
    cases.push(case("C12", "test_copy_stream", "", seats, [copy.output(Stream), copy.input(Stream)]));
    cases.push(case("C12", "test_perf_counter", "", seats, [Act::all(Op::Nop, 0).by(0)]));
    for &function in Function::FIRMWARE {
        let combine = Act::all(Op::Combine, COUNT).by(0).function(function);
        cases.push(case("C12", "test_combine", &format!("-{function}"), seats, [combine]));
    }
}

fn send_and_recv(cases: &mut Vec<Case>, seats: &str) {
    // Each rank sends to the next and receives, and then does so the other way round.
    let ring = |count: Count, tag| {
        let ([send, recv], [send_back, recv_back]) = (Act::pair(0, 1, count), Act::pair(1, 0, count));
        [send, send_back, recv, recv_back].map(|act| act.tag(tag))
    };
    let both = |count| [ring(count, 0), ring(count, 1)].concat();
    let ([there, back], plain) = ([0, 1].map(|tag| ring(COUNT.into(), tag)), both(COUNT.into()));
    let basic =
        [(0, 1, 0), (1, 0, 1)].map(|(from, to, tag)| Act::pair(from, to, COUNT).map(|act| act.tag(tag)));
    let streaming = |op: Op, id| {
        move |act: Act| match act.call.op {
            Op::Send if op == Op::Send => act.input(Stream).stream(id),
            Op::Recv if op == Op::Recv => act.output(Stream),
            _ => act,
        }
    };
    let puts = [0, 1].map(|rank| Act::between(Op::StreamPut, rank, 1 - rank, COUNT).stream(9));
    cases.extend([
        case("C1", "test_sendrcv_basic", "", seats, basic.concat()),
        case("C1", "test_sendrcv", "", seats, plain.clone()),
        // How the host allocated a buffer does not show on the wire.
        case("C1", "test_sendrcv_bo", "", seats, plain.clone()),
        case("A2", "test_sendrcv_compressed", "", seats, plain.into_iter().map(Act::compressed)),
        case("C1", "test_sendrcv_stream", "", seats, there.map(streaming(Op::Recv, 0)))
            .then(back.map(streaming(Op::Send, 0))),
        // A send whose stream data has yet to arrive hangs the RDMA emulator (Z5). So a message follows
        // each put, and its recv shows that the put has come.
        case("C2", "test_stream_put", "", seats, puts.into_iter().chain(there))
            .then(back.map(streaming(Op::Send, 9))),
    ]);
    for (times, (name, more)) in
        [1, 2].into_iter().flat_map(|n| [("under", -1), ("at", 0), ("over", 1)].map(|x| (n, x)))
    {
        let (suffix, acts) = (format!("-{name}-{times}"), both(Count::Segments(times, more)));
        cases.push(case("E3", "test_sendrcv_segmentation", &suffix, seats, acts).with(Profile::Wide));
    }
}

fn collectives(cases: &mut Vec<Case>, seats: &str) {
    for ((rule, op), [plain, compressed]) in COLLECTIVES.into_iter().zip(TESTS) {
        for (root, suffix) in roots(op, 2) {
            for &function in if op.reduces() { Function::FIRMWARE } else { &[Function::Sum] } {
                let suffix = if op.reduces() { format!("-{function}{suffix}") } else { suffix.clone() };
                let act = Act::all(op, COUNT).root(root).function(function);
                cases.push(case(rule, plain, &suffix, seats, [act]));
                cases.push(case(rule, compressed, &suffix, seats, [act.compressed()]));
                if op == Op::Reduce {
                    streamed_reductions(cases, seats, &suffix, act);
                }
            }
        }
    }
    let (reduce, allreduce) = (Act::all(Op::Reduce, COUNT), Act::all(Op::Allreduce, COUNT));
    cases.extend([
        case("C7", "test_reduce_h2h", "", seats, [reduce.input(Host).output(Host); 2]),
        case("C9", "test_allreduce_h2h", "", seats, [allreduce.input(Host).output(Host)]),
        case("C10", "test_alltoall", "", seats, [Act::all(Op::Alltoall, COUNT)]),
        case("C11", "test_barrier", "", seats, [Act::all(Op::Barrier, 0)]),
    ]);
}

fn streamed_reductions(cases: &mut Vec<Case>, seats: &str, suffix: &str, reduce: Act) {
    let copy = Act::all(Op::Copy, COUNT);
    let (fill, read) =
        ([0, 1].map(|rank| copy.by(rank).output(Stream)), [copy.by(reduce.call.root).input(Stream)]);
    cases.extend([
        case("C7", "test_reduce_stream2mem", suffix, seats, fill).then([reduce.input(Stream)]),
        case("C7", "test_reduce_mem2stream", suffix, seats, [reduce.output(Stream)]).then(read),
        case("C7", "test_reduce_stream2stream", suffix, seats, fill)
            .then([reduce.input(Stream).output(Stream)])
            .then(read),
    ]);
}
