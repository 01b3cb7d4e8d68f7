//! Random calls on overlapping communicators of eight ranks, each checked.

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::time::Duration;

use accl_peer::{
    Call, Communicator, DType, Family, Input, Op, Operation, Output, Request, Result, SubsetOptions,
};
use fastrand::Rng;

/// The members of each communicator, and its schedules. Two have the same members, and all overlap.
const GROUPS: [(&[usize], Family); 6] = [
    (&[0, 1, 2, 3, 4, 5, 6, 7], Family::Tuned),
    (&[0, 1, 2, 3, 4, 5, 6, 7], Family::Firmware),
    (&[6, 1, 4, 3, 0], Family::Tuned),
    (&[7, 2, 1], Family::Tuned),
    (&[5, 2, 6], Family::Firmware),
    (&[4, 7], Family::Tuned),
];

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

/// All ranks draw the calls from one seed. Each decides for itself how it makes them.
pub struct Soak {
    world: Communicator,
    groups: Vec<Option<Communicator>>,
    common: Rng,
    own: Rng,
}

impl Soak {
    pub fn new(world: &Communicator) -> Self {
        let group = |(ranks, family): (&[usize], _)| {
            let options = SubsetOptions::default().schedule(family);
            ranks.contains(&world.rank()).then(|| world.subset_with(ranks, options).unwrap())
        };
        let (common, own) = (Rng::with_seed(1), Rng::with_seed(2 + world.rank() as u64));
        Self { world: world.clone(), groups: GROUPS.map(group).into(), common, own }
    }

    pub fn make_calls(&mut self, calls: usize) -> Result<()> {
        let Self { world, groups, common, own } = self;
        let mut pending = VecDeque::<(Request<Buffer, Buffer>, Vec<i32>)>::new();
        let finish = |(request, expected): (Request<Buffer, Buffer>, Vec<i32>)| -> Result<()> {
            assert!(request.wait()?.output[..] == expected, "a request has wrong data");
            Ok(())
        };
        for serial in 0..calls {
            let group = common.usize(..GROUPS.len());
            let mut call = draw(common, GROUPS[group].0.len());
            let Some(comm) = &groups[group] else { continue };
            let (rank, size) = (comm.rank(), comm.size());
            if call.op == Op::Send && rank == call.peer {
                (call.op, call.peer) = (Op::Recv, call.root);
            } else if call.op == Op::Send && rank != call.root {
                continue;
            }
            let (reads, writes) = call.lengths(rank, size);
            let source =
                |rank: usize, index: usize| (serial * 31 + rank * 100_003 + index) as i32 & 0xff_ffff;
            let expected: Vec<_> =
                (0..writes).map(|index| result(&call, rank, size, index, source)).collect();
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
                comm.run(Operation::new(call, &input, &mut output))?;
                assert!(output[..] == expected, "{call} has wrong data");
            } else {
                pending.push_back((comm.start(Operation::new(call, input, output)), expected));
            }
            pending.drain(..pending.len().saturating_sub(own.usize(..40))).try_for_each(finish)?;
        }
        pending.into_iter().try_for_each(finish)?;
        world.barrier()
    }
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
