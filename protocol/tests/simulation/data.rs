//! Every collective on real numbers against a plain reference, for 1 to 17 ranks.

use accl_protocol::call::{Call, Op, Types};
use accl_protocol::element::{DType, Function};
use accl_protocol::header::Kind;
use accl_protocol::machine::Buffers;
use accl_protocol::schedule::{Algorithm, Method, Plan, TunedAlgorithm};
use accl_protocol::settings::{Family, Rounding};
use accl_protocol::simulator::{Job, Simulation, World};
use fastrand::Rng;

use crate::reference::Reference;
use crate::rosters::{COLLECTIVES, Setup, any_call, pick};

/// Bytes around each buffer, of which a random number come first and so misalign it.
const MARGIN: usize = 8;

/// A call, and the algorithm that it is forced to use.
type Case = (Reference, Option<Algorithm>);

/// Makes `cases` one after another on each rank, and compares all memory that they could reach.
fn run(setup: &Setup, world: &mut World, cases: &[Case], rng: &mut Rng) {
    let (roster, size) = (setup.roster(), setup.seats.len());
    let parts = || cases.iter().flat_map(|case| (0..size).map(move |rank| (case, rank)));
    let (mut memory, mut wanted) = (Vec::new(), Vec::new());
    for ((reference, _), rank) in parts() {
        let (call, shift) = (&reference.call, [rng.usize(..MARGIN), rng.usize(..MARGIN)]);
        let (mut input, result) = (reference.input(rank), reference.output(rank));
        let mut output = vec![0xee; call.lengths(rank, size).1 * call.types.output.width() + MARGIN];
        // In place, the shorter of the input and the result is this rank's block of the longer.
        let (longer, block) = (input.len().max(result.len()), rank * call.count * call.types.output.width());
        let at = |part: &[u8]| {
            shift[1] + if call.in_place && (1..longer).contains(&part.len()) { block } else { 0 }
        };
        if call.in_place {
            output[at(&input)..][..input.len()].copy_from_slice(&input);
            input.clear();
        }
        wanted.push(output.clone());
        wanted.last_mut().unwrap()[at(&result)..][..result.len()].copy_from_slice(&result);
        input.splice(..0, vec![0; shift[0]]);
        memory.push((input, output, shift));
    }
    let jobs = parts().zip(&mut memory).map(|(((reference, forced), rank), (input, output, shift))| {
        let (mut schedule, len) = (Plan::new(&roster, rank, reference.call), output.len() - MARGIN);
        schedule.algorithm = forced.unwrap_or(schedule.algorithm);
        let buffers = Buffers::new(&input[shift[0]..], &mut output[shift[1]..][..len]);
        Job { rank, schedule, buffers }
    });
    let calls: Vec<_> = cases.iter().map(|(reference, forced)| (reference.call, forced)).collect();
    world.run(jobs).unwrap_or_else(|finding| panic!("{finding}\n{calls:?}\n{setup:?}"));
    for ((((reference, forced), rank), (_, output, _)), wanted) in parts().zip(&memory).zip(&wanted) {
        let byte = output.iter().zip(wanted).position(|(found, wanted)| found != wanted);
        assert_eq!(
            byte,
            None,
            "rank {rank}, seed {}\n{:?} {forced:?}\n{setup:?}",
            world.seed(),
            reference.call
        );
    }
}

fn any_setup(size: usize, family: Family, rng: &mut Rng) -> Setup {
    let mut setup = if family == Family::Tuned {
        Setup::any_placement(size, rng)
    } else {
        Setup::any_firmware(size, rng)
    };
    setup.firmware.max_eager_bytes = pick(rng, &[64, 256, 1 << 20, 1 << 20]);
    setup.firmware.tuning.reduce_flat_tree_max_bytes = pick(rng, &[0, 512]);
    setup.firmware.f16_rounding = pick(rng, &[Rounding::Nearest, Rounding::Zero]);
    setup
}

/// Every kind of compression (A2), or none. In place there is one buffer, and so one type.
fn any_types(call: &mut Call, rng: &mut Rng) {
    let (half, single) = (DType::F16, DType::F32);
    let operands = if call.in_place { Types::all(single) } else { Types::between(half, single) };
    let mixed = if call.in_place || rng.bool() { operands } else { Types::between(single, half) };
    call.types = match rng.u8(..6) {
        0 => Types { wire: half, ..Types::all(single) },
        1 => Types { wire: half, ..mixed },
        2 => mixed,
        _ => call.types,
    };
}

/// `op` with a count within one of a multiple of a piece, a segment, the eager limit or a chunk.
fn any_case(op: Op, setup: &Setup, rng: &mut Rng) -> Case {
    let (size, firmware) = (setup.seats.len(), &setup.firmware);
    let mut call = any_call(op, 0, size, rng);
    call.function = pick(rng, &[Function::Sum, Function::Max]);
    any_types(&mut call, rng);
    let (piece, chunk) = (firmware.rx_buffer_size / call.types.full().width(), rng.usize(1..20));
    let boundary = match (setup.family, rng.u8(..4)) {
        (Family::Tuned, 0) if op == Op::Allreduce => chunk * size,
        (Family::Tuned, _) => chunk,
        (_, 0) => piece,
        (_, 1) => piece / size * size,
        (_, 2) => pick(rng, &setup.seats).max_segment_size.min(128) / call.types.wire.width(),
        _ => firmware.max_eager_bytes.min(256) / call.types.full().width(),
    };
    call.count = (boundary * pick(rng, &[0, 1, 1, 1, 2, 3]) + rng.usize(..3)).saturating_sub(1);
    let tree = Method::Tree { radix: rng.usize(1..5) };
    let method =
        pick(rng, &[Method::Direct, Method::Exchange, tree, Method::Doubling, Method::Ring, Method::Star]);
    let forced = method.serves(op)
        && !(method == Method::Star && call.types.compressed())
        && matches!(Algorithm::choose(&setup.roster(), 0, &call), Algorithm::Tuned(_));
    let algorithm = forced.then_some(Algorithm::Tuned(TunedAlgorithm { method, chunk }));
    (Reference::new(call, size, firmware.f16_rounding, false, rng), algorithm)
}

/// All collectives back to back, so that fast ranks run into later calls. The sequence numbers wrap
/// on the way (H5).
fn equal_the_reference(family: Family) {
    let rng = &mut Rng::with_seed(family as u64);
    for size in (1..=17).flat_map(|size| std::iter::repeat_n(size, 10 + 400 / size)) {
        let setup = any_setup(size, family, rng);
        let mut cases = COLLECTIVES.map(|op| any_case(op, &setup, rng));
        rng.shuffle(&mut cases);
        let mut world = World::new(&setup.roster(), rng.u64(..));
        world.set_sequences(u32::MAX - rng.u32(..6));
        run(&setup, &mut world, &cases, rng);
    }
}

/// C3 to C11, C13, C14, E1 to E4, M3, R1 to R3, A2, A3.
#[test]
fn firmware_collectives_equal_the_reference() {
    equal_the_reference(Family::Firmware);
}

#[test]
fn tuned_collectives_equal_the_reference() {
    equal_the_reference(Family::Tuned);
}

/// A1 to A3, C7, C8: sums that round at every step.
#[test]
fn eager_sums_follow_the_chain_to_the_bit() {
    let rng = &mut Rng::with_seed(3);
    for case in 0..200 {
        let size = 1 + case % 17;
        let mut setup = any_setup(size, Family::Firmware, rng);
        setup.firmware.max_eager_bytes = usize::MAX;
        let mut call = any_call(pick(rng, &[Op::Reduce, Op::ReduceScatter]), rng.usize(1..70), size, rng);
        any_types(&mut call, rng);
        let reference = Reference::new(call, size, setup.firmware.f16_rounding, true, rng);
        run(&setup, &mut World::new(&setup.roster(), rng.u64(..)), &[(reference, None)], rng);
    }
}

#[test]
fn in_place_sends_the_same_messages() {
    let rng = &mut Rng::with_seed(4);
    for (size, family) in (2..=17).flat_map(|size| [(size, Family::Firmware), (size, Family::Tuned)]) {
        for op in COLLECTIVES {
            let setup = any_setup(size, family, rng);
            let mut cases = std::iter::repeat_with(|| any_case(op, &setup, rng));
            let mut case = [cases.find(|(reference, _)| reference.call.in_place).unwrap()];
            let [in_place, apart] = [true, false].map(|in_place| {
                let mut world = World::new(&setup.roster(), rng.u64(..));
                case[0].0.call.in_place = in_place;
                world.record();
                run(&setup, &mut world, &case, rng);
                let mut sent = world.recorded().to_vec();
                // Which window gets which address, and whether an offer or a write goes first, is timing.
                sent.iter_mut().for_each(|sent| sent.header.address = 0);
                sent.sort_by_key(|sent| (sent.from, sent.to, sent.header.kind == Kind::Offer));
                sent
            });
            assert!(in_place == apart, "{:?}\n{setup:?}", case[0].0.call);
        }
    }
}

/// E2, E3: with labels the cuts are counted, and here they are made.
#[test]
fn labels_count_the_real_messages() {
    let rng = &mut Rng::with_seed(5);
    for (size, op) in (1..=17).flat_map(|size| COLLECTIVES.map(|op| (size, op))) {
        let setup = any_setup(size, Family::Firmware, rng);
        let (roster, case) = (setup.roster(), [any_case(op, &setup, rng)]);
        let mut world = World::new(&roster, 0);
        world.record();
        run(&setup, &mut world, &case, rng);
        let traffic = Simulation::new(&roster, 0, case[0].0.call).unwrap().run(0).unwrap().traffic;
        assert_eq!(traffic, world.traffic(), "{:?}", case[0].0.call);
        assert_eq!(traffic.iter().map(|link| link.messages).sum::<usize>(), world.recorded().len());
    }
}

/// A rank that cannot send holds only so many bytes for its peers. Labels never come near that
/// limit, so this takes real sizes, on small links.
#[test]
fn large_tuned_calls_do_not_deadlock() {
    const COUNT: usize = 3 << 18;
    let input = vec![0; 3 * COUNT * 4];
    let mut outputs = [(); 3].map(|()| input.clone());
    for (size, hosts, shared_memory, crowded) in
        [(2, 2, false, false), (3, 1, true, false), (3, 1, false, true), (3, 2, true, false)]
    {
        let mut setup = Setup::cpus(size, Family::Tuned);
        setup.seats.iter_mut().for_each(|seat| (seat.host, seat.crowded) = (seat.node % hosts, crowded));
        setup.medium.shared_memory = shared_memory;
        let roster = setup.roster();
        for (op, seed) in COLLECTIVES.into_iter().flat_map(|op| [(op, 1), (op, 2)]) {
            let call = Call::new(op, if op == Op::Allreduce { 3 * COUNT } else { COUNT }, DType::I32);
            let jobs = outputs[..size].iter_mut().enumerate().map(|(rank, output)| {
                let (reads, writes) = call.lengths(rank, size);
                let (input, output) = (&input[..reads * 4], &mut output[..writes * 4]);
                let buffers = Buffers::new(input, output);
                Job { rank, schedule: Plan::new(&roster, rank, call), buffers }
            });
            assert_eq!(World::new(&roster, seed).run(jobs), Ok(()), "{call} {setup:?}");
        }
    }
}

/// H5.
#[test]
fn sequence_numbers_wrap_to_zero() {
    let (rng, mut setup) = (&mut Rng::with_seed(6), Setup::with_fpgas(2, [1]));
    setup.seats[1].max_segment_size = 64;
    let mut world = World::new(&setup.roster(), 1);
    world.set_sequences(u32::MAX - 1);
    world.record();
    let reference = Reference::new(Call::new(Op::Bcast, 64, DType::I32), 2, Rounding::Zero, false, rng);
    run(&setup, &mut world, &[(reference, None)], rng);
    let numbers: Vec<u32> = world.recorded().iter().map(|sent| sent.header.seqn).collect();
    assert_eq!(numbers, [u32::MAX - 1, u32::MAX, 0, 1]);
}
