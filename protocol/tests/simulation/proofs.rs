//! Every schedule, proved with labels for 1 to 33 ranks under seeded delays.

use std::collections::HashSet;

use accl_protocol::call::{Call, Op};
use accl_protocol::element::{DType, Function};
use accl_protocol::layout::Layout;
use accl_protocol::schedule::{Algorithm, FirmwareAlgorithm, Method, Plan, TunedAlgorithm};
use accl_protocol::settings::{Family, Tuning};
use accl_protocol::simulator::{MAX_RANKS, Simulation, Unfit};
use fastrand::Rng;

use crate::rosters::{COLLECTIVES, Setup, any_call, call, pick};

/// Each size, as often as its cost allows, in place and not.
fn cases() -> impl Iterator<Item = (usize, bool)> {
    (1..=33usize).flat_map(|size| (0..2 * (72 / size)).map(move |case| (size, case % 2 == 1)))
}

/// Proves `call` on a network that acts on hints and on one that does not.
fn prove(setup: &Setup, call: Call, forced: Option<Algorithm>, rng: &mut Rng) -> Algorithm {
    let (roster, caller) = (setup.roster(), rng.usize(..setup.seats.len()));
    let plan = |rank, call| {
        let mut plan = Plan::new(&roster, rank, call);
        plan.algorithm = forced.filter(|_| plan.algorithm != Algorithm::Local).unwrap_or(plan.algorithm);
        plan
    };
    let (seed, algorithm) = (rng.u64(1..1 << 32), plan(caller, call).algorithm);
    if let Err(finding) = Simulation::with(&roster, caller, call, plan).unwrap().prove(seed, [seed + 1]) {
        panic!("{finding}\n{algorithm:?}\n{call:?}\n{setup:?}");
    }
    algorithm
}

/// C3 to C9, E2, E4.
#[test]
fn eager_firmware_schedules() {
    let rng = &mut Rng::with_seed(1);
    for (size, in_place) in cases() {
        for op in COLLECTIVES.into_iter().filter(|op| !matches!(op, Op::Alltoall | Op::Barrier)) {
            let mut setup = Setup::any_firmware(size, rng);
            setup.firmware.max_eager_bytes = usize::MAX;
            let mut call = any_call(op, rng.usize(1..80), size, rng);
            call.in_place = in_place;
            let algorithm = prove(&setup, call, None, rng);
            assert!(size == 1 || algorithm == Algorithm::Firmware(FirmwareAlgorithm::Eager));
        }
    }
}

/// C3 to C11, E1: each threshold is exactly at the call, or just below it.
#[test]
fn rendezvous_firmware_schedules() {
    let (rng, mut seen) = (&mut Rng::with_seed(2), HashSet::new());
    for (size, in_place) in cases() {
        for (op, over) in COLLECTIVES.into_iter().flat_map(|op| [(op, 0), (op, 1)]) {
            let (mut setup, mut call) =
                (Setup::any_firmware(size, rng), any_call(op, rng.usize(1..40), size, rng));
            let bytes = call.count * call.types.wire.width();
            let (reduced, either) = (bytes * if op == Op::ReduceScatter { size } else { 1 }, rng.usize(..2));
            (call.in_place, setup.firmware.max_eager_bytes) = (in_place, bytes - 1);
            setup.firmware.tuning = Tuning {
                gather_flat_tree_max_fanin: rng.usize(1..5),
                gather_flat_tree_max_bytes: bytes - over,
                bcast_flat_tree_max_ranks: size - if op == Op::Bcast { over } else { rng.usize(..2) },
                reduce_flat_tree_max_ranks: size - over.max(either),
                reduce_flat_tree_max_bytes: reduced - over.max(1 - either),
            };
            let tree = over == 1 && (op == Op::Bcast || op.reduces());
            let expected = if tree { FirmwareAlgorithm::Tree } else { FirmwareAlgorithm::Rendezvous };
            let algorithm = prove(&setup, call, None, rng);
            assert!(size == 1 || algorithm == Algorithm::Firmware(expected), "{call:?} {setup:?}");
            seen.insert((op, algorithm.to_string()));
        }
    }
    assert_eq!(seen.len(), 2 * COLLECTIVES.len() + 4);
}

fn prove_method(seed: u64, method: impl Fn(usize, &mut Rng) -> Method) {
    let rng = &mut Rng::with_seed(seed);
    for (size, in_place) in cases() {
        for op in COLLECTIVES.into_iter().chain([Op::Scan, Op::Exscan]) {
            let (method, chunk) = (method(size, rng), pick(rng, &[1, 2, 3, 7, 20, 1000]));
            let stripe = if op == Op::Allreduce && method != Method::Exchange { size } else { 1 };
            let count = rng.usize(1..=(4 * chunk * stripe).min(200));
            let mut call = any_call(op, count, size, rng);
            call.in_place = in_place;
            if matches!(op, Op::Scan | Op::Exscan)
                || (matches!(method, Method::Direct | Method::Exchange) && rng.bool())
            {
                call.function = Function::Ordered;
            }
            if method.serves(op) {
                let algorithm = Algorithm::Tuned(TunedAlgorithm { method, chunk });
                prove(&Setup::any_placement(size, rng), call, Some(algorithm), rng);
            }
        }
    }
}

#[test]
fn direct() {
    prove_method(3, |_, _| Method::Direct);
}

#[test]
fn exchange() {
    prove_method(4, |_, _| Method::Exchange);
}

#[test]
fn trees() {
    (1..=4).for_each(|radix| prove_method(radix as u64, |_, _| Method::Tree { radix }));
    prove_method(5, |size, rng| Method::Tree { radix: pick(rng, &[size, size + 1, size.div_ceil(2)]) });
}

#[test]
fn doubling() {
    prove_method(6, |_, _| Method::Doubling);
}

#[test]
fn ring() {
    prove_method(7, |_, _| Method::Ring);
}

#[test]
fn star() {
    prove_method(8, |_, _| Method::Star);
}

/// Counts are multiples of a large power of two, or short, so that few labels cover them.
#[test]
fn what_the_table_picks() {
    let rng = &mut Rng::with_seed(9);
    for (size, in_place) in cases() {
        for op in COLLECTIVES {
            let mut call = any_call(op, rng.usize(1..8) << rng.u8(..16), size, rng);
            call.in_place = in_place;
            if let Algorithm::Tuned(picked) = prove(&Setup::any_placement(size, rng), call, None, rng) {
                assert!(picked.method.serves(op) && picked.chunk > 0, "{picked:?} for {call}");
            }
        }
    }
}

/// Whatever the table picks for a function that does not commute keeps rank order, in both families.
#[test]
fn ordered_reductions() {
    let rng = &mut Rng::with_seed(11);
    for (size, in_place) in cases() {
        for op in [Op::Reduce, Op::Allreduce, Op::ReduceScatter, Op::Scan, Op::Exscan] {
            let mut call = any_call(op, rng.usize(1..8) << rng.u8(..16), size, rng);
            (call.in_place, call.function) = (in_place, Function::Ordered);
            let setup = if rng.u8(..4) == 0 {
                Setup::cpus(size, Family::Firmware)
            } else {
                Setup::any_placement(size, rng)
            };
            prove(&setup, call, None, rng);
        }
    }
}

/// Blocks of any lengths, some empty, in any order and with gaps between them.
#[test]
fn varied_calls() {
    let rng = &mut Rng::with_seed(12);
    for (size, in_place) in cases() {
        for op in [Op::Scatterv, Op::Gatherv, Op::Allgatherv, Op::ReduceScatterv, Op::Alltoallv] {
            let (mut call, roster) = (any_call(op, 0, size, rng), Setup::any_placement(size, rng).roster());
            (call.in_place, call.function) = (in_place, pick(rng, &[Function::Sum, Function::Ordered]));
            let (lengths, chunk) = (
                Vec::from_iter((0..size * size).map(|_| rng.usize(..12).saturating_sub(2))),
                rng.usize(1..12),
            );
            let count = |from: usize, to: usize| match op {
                Op::Gatherv | Op::Allgatherv => lengths[from],
                Op::Alltoallv if in_place => lengths[from.min(to) * size + from.max(to)],
                Op::Alltoallv => lengths[from * size + to],
                _ => lengths[to],
            };
            let seed = rng.u64(1..1 << 32);
            let plan = |rank: usize, mut call: Call| {
                // Ranks that reduce must agree on where a block is, for their labels to meet.
                let rng = &mut Rng::with_seed(if op.reduces() { seed } else { seed + rank as u64 });
                let (reads, writes) = call.blocks(rank, 2);
                let input = (reads > 1).then(|| scattered(size, |to| count(rank, to), rng));
                let output = (writes > 1).then(|| {
                    input
                        .clone()
                        .filter(|_| in_place)
                        .unwrap_or_else(|| scattered(size, |from| count(from, rank), rng))
                });
                call.count = count(rank, rank);
                let mut plan = Plan { layouts: [input, output], ..Plan::new(&roster, rank, call) };
                if let Algorithm::Tuned(algorithm) = &mut plan.algorithm {
                    algorithm.chunk = chunk;
                }
                plan
            };
            if let Err(finding) = Simulation::with(&roster, 0, call, plan).unwrap().prove(seed, [seed + 1]) {
                panic!("{finding}\n{call:?} on {size} ranks, in chunks of {chunk}: {lengths:?}");
            }
        }
    }
}

fn scattered(size: usize, count: impl Fn(usize) -> usize, rng: &mut Rng) -> Layout {
    let (mut order, mut blocks, mut end) = (Vec::from_iter(0..size), vec![(0, 0); size], 0);
    rng.shuffle(&mut order);
    for rank in order {
        blocks[rank] = (end + rng.usize(..3), count(rank));
        end = blocks[rank].0 + blocks[rank].1;
    }
    Layout::placed(blocks)
}

/// C1, C2, C12, with sends to self and counts of zero.
#[test]
fn calls_that_are_no_collectives() {
    let rng = &mut Rng::with_seed(10);
    for op in [Op::Send, Op::Recv, Op::StreamPut, Op::Copy, Op::Combine, Op::Nop] {
        for count in [0, 1, 31, 32, 33, 255, 256, 257, 1000, 1 << 17] {
            for size in 1..=3 {
                for setup in [Setup::any_firmware(size, rng), Setup::any_placement(size, rng)] {
                    prove(&setup, any_call(op, count, size, rng), None, rng);
                }
            }
        }
    }
}

#[test]
fn a_thousand_ranks() {
    let roster = Setup::cpus(1024, Family::Tuned).roster();
    let proof = Simulation::new(&roster, 0, call(Op::Allreduce, 1000, 0)).unwrap().run(0).unwrap();
    assert!((0..1024).all(|rank| proof.traffic.iter().any(|link| link.to == rank)));
}

#[test]
fn calls_past_a_limit_are_refused() {
    let limit = |size, family, call| match Simulation::new(&Setup::cpus(size, family).roster(), 0, call) {
        Err(Unfit::TooLarge { what, .. }) => what,
        _ => "nothing",
    };
    assert_eq!(limit(MAX_RANKS + 1, Family::Tuned, call(Op::Barrier, 0, 0)), "ranks");
    assert_eq!(limit(2, Family::Tuned, call(Op::Bcast, 1 << 40, 0)), "elements in a block");
    let odd = Call::new(Op::Allreduce, (1 << 26) + 1, DType::F16);
    assert_eq!(limit(2, Family::Tuned, odd), "separate runs of elements in its buffers");
    assert_eq!(limit(2, Family::Tuned, call(Op::Allreduce, 1 << 31, 0)), "nothing");
}
