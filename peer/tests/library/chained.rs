//! Collectives that feed each other, in the manner of GASNet's collectives test.
//!
//! A bcast feeds a gather, that a scatter, that an allgather, and that an alltoall. Every buffer is
//! unaligned, and between two calls each rank adds to what it passes on.

use std::sync::atomic::{AtomicUsize, Ordering};

use accl_peer::cluster::TransportKind;
use accl_peer::{Call, Communicator, DType, Family, Op, Operation, Untyped};

use crate::rig::*;

const SIZE: usize = 3;
const CHAIN: [Op; 5] = [Op::Bcast, Op::Gather, Op::Scatter, Op::Allgather, Op::Alltoall];

macro_rules! transports {
    ($($name:ident: $transport:ident),*) => {$(
        #[test]
        fn $name() {
            on(TransportKind::$transport);
        }
    )*};
}

transports!(shm: Shm, tcp: Tcp, udp: Udp, quic: Quic, roce: Roce, emulator_tcp: EmulatorTcp, emulator_udp: EmulatorUdp, emulator_rdma: EmulatorRdma);

fn on(transport: TransportKind) {
    for (family, outstanding) in [(Family::Tuned, 1000), (Family::Firmware, 30)] {
        let entered = AtomicUsize::new(0);
        run([cluster(SIZE, transport, family)], |world| {
            let mut barriers = 0;
            let mut barrier = || {
                entered.fetch_add(1, Ordering::SeqCst);
                world.barrier().unwrap();
                barriers += 1;
                assert!(
                    entered.load(Ordering::SeqCst) >= barriers * SIZE,
                    "a rank left before all had entered"
                );
            };
            for (root, count) in (0..SIZE).flat_map(|root| [(root, 1), (root, 1501)]) {
                let chain = || Chain::new(&world, root, count, 0);
                chain().block(&mut barrier);
                chain().block(&mut || ());
            }
            for late in 0..SIZE {
                if world.rank() == late {
                    std::thread::sleep(NAP);
                }
                barrier();
            }

            let chains = (0..outstanding).map(|seed| Chain::new(&world, seed % SIZE, 1 + seed % 7, seed));
            let mut chains = Vec::from_iter(chains);
            for op in CHAIN {
                let requests = Vec::from_iter(chains.iter().map(|chain| {
                    let (call, input, output) = chain.buffers(op);
                    world.start(Operation::new(call, Untyped(DType::I32, input), Untyped(DType::I32, output)))
                }));
                for (chain, request) in chains.iter_mut().zip(requests).rev() {
                    chain.check(op, &request.wait().unwrap().output.1);
                }
            }
            barrier();
        });
    }
}

struct Chain<'a> {
    world: &'a Communicator,
    root: usize,
    count: usize,
    /// What this rank passes to the next call.
    held: Vec<i32>,
    /// What every rank should pass to it.
    model: [Vec<i32>; SIZE],
}

impl<'a> Chain<'a> {
    fn new(world: &'a Communicator, root: usize, count: usize, seed: usize) -> Self {
        let model = std::array::from_fn(|rank| if rank == root { input(seed, count) } else { vec![] });
        Self { world, root, count, held: model[world.rank()].clone(), model }
    }

    /// Makes the calls one by one, with `between` on entry to each and on exit.
    fn block(mut self, between: &mut dyn FnMut()) {
        between();
        for op in CHAIN {
            let (call, input, mut output) = self.buffers(op);
            self.world
                .run(Operation::new(call, Untyped(DType::I32, input), Untyped(DType::I32, &mut output)))
                .unwrap();
            between();
            self.check(op, &output);
        }
    }

    fn buffers(&self, op: Op) -> (Call, Unaligned, Unaligned) {
        let mut call = Call::new(op, self.count, DType::I32);
        call.root = self.root;
        (call, Unaligned::new(&self.held), Unaligned::new(&blank(call.lengths(self.world.rank(), SIZE).1)))
    }

    /// Compares `output` with the model, and makes the next input of it.
    fn check(&mut self, op: Op, output: &Unaligned) {
        let (me, root, count) = (self.world.rank(), self.root, self.count);
        let block = |from: usize, to: usize| self.model[from][to * count..][..count].to_vec();
        let expected: [Vec<i32>; SIZE] = std::array::from_fn(|rank| match op {
            Op::Bcast => self.model[root].clone(),
            Op::Gather if rank != root => vec![],
            Op::Gather | Op::Allgather => self.model.concat(),
            Op::Scatter => block(root, rank),
            _ => (0..SIZE).flat_map(|from| block(from, rank)).collect(),
        });
        if (op, me) != (Op::Bcast, root) {
            self.held =
                output.as_ref().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect();
        }
        same(&self.held, &expected[me]);
        let mark = |values: &[i32], rank: usize| values.iter().map(|value| 3 * value + rank as i32).collect();
        (self.held, self.model) =
            (mark(&self.held, me), std::array::from_fn(|rank| mark(&expected[rank], rank)));
    }
}

/// Elements that start one byte into an allocation.
struct Unaligned(Vec<u8>);

impl Unaligned {
    fn new(values: &[i32]) -> Self {
        Self([&[0], bytemuck::cast_slice::<_, u8>(values)].concat())
    }
}

impl AsRef<[u8]> for Unaligned {
    fn as_ref(&self) -> &[u8] {
        &self.0[1..]
    }
}

impl AsMut<[u8]> for Unaligned {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0[1..]
    }
}
