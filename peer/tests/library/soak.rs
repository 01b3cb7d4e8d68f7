//! Long runs of random calls, and many short lives of a rank.
//!
//! `ACCL_SOAK_CALLS=1000000 cargo test --release -p accl-peer --test library soak` is the long form.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::time::Duration;

use accl_peer::cluster::TransportKind;
use accl_peer::{Call, Communicator, DType, Family, Input, Op, Operation, Output, Request};
use fastrand::Rng;

use crate::rig::*;

/// The members of each communicator. Two have the same ones, and all overlap.
const GROUPS: [&[usize]; 5] =
    [&[0, 1, 2, 3, 4, 5, 6, 7], &[0, 1, 2, 3, 4, 5, 6, 7], &[6, 1, 4, 3, 0], &[7, 2, 1], &[4, 7]];

const OPS: [Op; 10] = [
    Op::Send,
    Op::Bcast,
    Op::Scatter,
    Op::Gather,
    Op::Allgather,
    Op::Reduce,
    Op::Allreduce,
    Op::ReduceScatter,
    Op::Alltoall,
    Op::Barrier,
];

trait Elements: Input + Output + DerefMut<Target = [i32]> + Send {}
impl<T: Input + Output + DerefMut<Target = [i32]> + Send> Elements for T {}
type Buffer = Box<dyn Elements>;

#[test]
fn random_calls_on_overlapping_communicators_are_exact() {
    let calls = std::env::var("ACCL_SOAK_CALLS").map_or(600, |calls| calls.parse().unwrap());
    run(each_setup(8).chain([cluster(8, TransportKind::Roce, Family::Firmware)]), |world| {
        soak(&world, calls)
    });
}

#[test]
fn two_hundred_lives_on_the_same_ports_lose_no_last_message() {
    for cluster in each_transport(3).chain([cluster(3, TransportKind::Roce, Family::Tuned)]) {
        println!("{}", cluster.transport);
        // No rank waits for the others to be gone before it starts again.
        side_by_side(0..3, |rank| {
            for life in 0..200 {
                let world = accl_peer::join(&cluster, rank).unwrap();
                let (root, mut values) = (life % 3, input::<i32>(rank + life, 1 + 50 * life));
                world.bcast(&mut values, root).unwrap();
                world.close().unwrap();
                same(&values, &input(root + life, values.len()));
            }
        });
    }
}

#[test]
fn sixty_four_ranks_agree() {
    run([cluster(64, TransportKind::Shm, Family::Tuned)], |world| {
        for count in [1, 700, 20_000] {
            let mut values = input::<i32>(world.rank(), count);
            world.allreduce_in_place(&mut values, accl_peer::Function::Sum).unwrap();
            same(&values, &sum(0..64, count));
        }
    });
}

/// All ranks draw the calls from one seed. Each decides for itself how it makes them.
fn soak(world: &Communicator, calls: usize) {
    let (mut common, mut own) = (Rng::with_seed(1), Rng::with_seed(2 + world.rank() as u64));
    let groups = GROUPS.map(|ranks| ranks.contains(&world.rank()).then(|| world.subset(ranks).unwrap()));
    let mut pending = VecDeque::<(Request<Buffer, Buffer>, Vec<i32>)>::new();
    let finish = |(request, expected): (Request<Buffer, Buffer>, Vec<i32>)| {
        same(&request.wait().unwrap().output, &expected);
    };
    for serial in 0..calls {
        let group = common.usize(..GROUPS.len());
        let mut call = draw(&mut common, GROUPS[group].len());
        let Some(comm) = &groups[group] else { continue };
        let (rank, size) = (comm.rank(), comm.size());
        if call.op == Op::Send && rank == call.peer {
            (call.op, call.peer) = (Op::Recv, call.root);
        } else if call.op == Op::Send && rank != call.root {
            continue;
        }
        let (reads, writes) = call.lengths(rank, size);
        let source = |rank: usize, index: usize| (serial * 31 + rank * 100_003 + index) as i32 & 0xff_ffff;
        let expected: Vec<_> = (0..writes).map(|index| result(&call, rank, size, index, source)).collect();
        let [mut input, mut output] = [reads, writes].map(|len| match own.bool() {
            true => Box::new(vec![0; len]) as Buffer,
            false => Box::new(comm.shared_buffer(len).unwrap()),
        });
        input.iter_mut().enumerate().for_each(|(index, element)| *element = source(rank, index));
        output.fill(-1);
        if own.u32(..300) == 0 {
            std::thread::sleep(Duration::from_micros(own.u64(..6000)));
        }
        if own.bool() {
            comm.run(Operation::new(call, &input, &mut output)).unwrap();
            same(&output, &expected);
        } else {
            pending.push_back((comm.start(Operation::new(call, input, output)), expected));
        }
        pending.drain(..pending.len().saturating_sub(own.usize(..40))).for_each(finish);
    }
    pending.into_iter().for_each(finish);
    world.barrier().unwrap();
}

/// A call that is mostly small. A send goes from `root` to `peer`.
fn draw(rng: &mut Rng, size: usize) -> Call {
    let bits = if rng.u32(..20) == 0 { rng.u32(..17) } else { rng.u32(..11) };
    let mut call = Call::new(rng.choice(OPS).unwrap(), rng.usize(..=1 << bits), DType::I32);
    call.root = rng.usize(..size);
    call.peer = (call.root + rng.usize(1..size)) % size;
    call
}

/// Element `index` of the output of `rank`, given each rank's input.
fn result(call: &Call, rank: usize, size: usize, index: usize, source: impl Fn(usize, usize) -> i32) -> i32 {
    let (block, at, own) = (index / call.count, index % call.count, rank * call.count);
    let total = |index| (0..size).map(|rank| source(rank, index)).sum();
    match call.op {
        Op::Recv | Op::Bcast => source(call.root, index),
        Op::Scatter => source(call.root, own + index),
        Op::Gather | Op::Allgather => source(block, at),
        Op::Reduce | Op::Allreduce => total(index),
        Op::ReduceScatter => total(own + index),
        _ => source(block, own + at),
    }
}
