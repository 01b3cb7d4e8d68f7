//! A blocking call allocates nothing once the rank has made it before.

use accl_peer::Communicator;
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind::Quic;

use crate::rig::{NAP, each_setup, run};

/// Buffers grow to the largest backlog so far, which depends on timing. An allocation that belongs to
/// a call would show in every round, so one clean round proves that there is none.
#[test]
fn steady_state_allocates_nothing() {
    // quinn allocates for each packet.
    run(each_setup(3).filter(|cluster| cluster.transport != Quic), |world| {
        let (input, mut output) = (vec![1.0; 60_000], vec![0.0; 60_000]);
        let mut clean = [0];
        for _ in 0..30 {
            let allocations = allocation_counter::measure(|| round(&world, &input, &mut output));
            clean[0] |= i32::from(allocations.count_total == 0);
            let mut ranks = [0];
            world.allreduce(clean, &mut ranks, Sum).unwrap();
            if ranks == [3] {
                return;
            }
        }
        assert_eq!(clean, [1], "rank {} allocated in every round", world.rank());
    });
}

fn round(world: &Communicator, input: &[f32], output: &mut [f32]) {
    if world.rank() == 0 {
        // The others fall asleep, which must not allocate either.
        std::thread::sleep(NAP / 3);
    }
    for count in [2, 20_000] {
        let (one, all) = (..count, ..3 * count);
        match world.rank() {
            0 => world.send(&input[one], 1, 0).unwrap(),
            1 => _ = world.recv(&mut output[one], 0, 0).unwrap(),
            _ => {}
        }
        world.bcast(&mut output[one], 1).unwrap();
        world.scatter(&input[all], &mut output[one], 2).unwrap();
        world.gather(&input[one], &mut output[all], 0).unwrap();
        world.allgather(&input[one], &mut output[all]).unwrap();
        world.reduce(&input[one], &mut output[one], 1, Sum).unwrap();
        world.allreduce(&input[one], &mut output[one], Sum).unwrap();
        world.allreduce_in_place(&mut output[one], Sum).unwrap();
        world.reduce_scatter(&input[all], &mut output[one], Sum).unwrap();
        world.alltoall(&input[all], &mut output[all]).unwrap();
        world.barrier().unwrap();
    }
}
