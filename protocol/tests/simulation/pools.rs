//! The worst case of an FPGA's receive buffers (F12), against cases that can be counted in the head.

use accl_protocol::call::Op;
use accl_protocol::faults;
use accl_protocol::simulator::{Pool, Simulation};
use fastrand::Rng;

use crate::rosters::{COLLECTIVES, Setup, any_call, call};

fn pools(mut setup: Setup, op: Op, count: usize) -> Vec<Pool> {
    setup.firmware.max_eager_bytes = usize::MAX;
    Simulation::new(&setup.roster(), 0, call(op, count, 0)).unwrap().pools()
}

fn peaks(size: usize, op: Op, count: usize) -> Vec<usize> {
    pools(Setup::with_fpgas(size, 0..size), op, count).iter().map(|pool| pool.peak).collect()
}

#[test]
fn nothing_holds_back_a_root_or_a_chain() {
    assert_eq!(peaks(3, Op::Bcast, 10 * 256), [0, 10, 10]);
    assert_eq!(peaks(4, Op::Gather, 256), [3, 0, 1, 2]);
    assert_eq!(peaks(4, Op::Reduce, 2 * 256), [2, 0, 2, 2]);
}

/// A rank's first send needs no receive, so the rank before it can make one hop for each rank.
#[test]
fn a_ring_holds_its_senders_back() {
    assert_eq!(peaks(5, Op::Allgather, 1), [4; 5]);
    assert_eq!(peaks(4, Op::Allreduce, 100 * 256), [4; 4]);
}

#[test]
fn overflow_and_deadlock_start_past_the_last_buffer() {
    let state = |op, pieces: usize| {
        let [pool] = pools(Setup::with_fpgas(2, [1]), op, pieces * 256)[..] else {
            panic!("there is one FPGA")
        };
        (pool.rank, pool.overflows(), pool.deadlocks())
    };
    assert_eq!([state(Op::Bcast, 16), state(Op::Bcast, 17)], [(1, false, false), (1, true, false)]);
    assert_eq!([state(Op::Scatter, 16), state(Op::Scatter, 17)], [(1, false, false), (1, true, true)]);
}

#[test]
fn rendezvous_takes_no_buffer() {
    let roster = Setup::with_fpgas(3, 0..3).roster();
    let pools = Simulation::new(&roster, 0, call(Op::Allgather, 1000, 0)).unwrap().pools();
    assert_eq!(pools.iter().map(|pool| pool.peak).collect::<Vec<_>>(), [0; 3]);
}

/// The refusals count by formula what the simulator finds by running the schedules.
#[test]
fn refusals_count_the_same_messages() {
    let rng = &mut Rng::with_seed(1);
    for (case, &op) in COLLECTIVES[..7].iter().cycle().take(700).enumerate() {
        let size = 2 + case % 9;
        let mut setup = Setup::any_firmware(size, rng);
        setup.firmware.max_eager_bytes = usize::MAX;
        let (roster, call) = (setup.roster(), any_call(op, rng.usize(1..100), size, rng));
        // A piece with an empty share is refused before its messages are counted (F1).
        if op == Op::Allreduce
            && faults::check(
                &Setup { seats: Setup::with_fpgas(size, 0..size).seats, ..setup.clone() }.roster(),
                0,
                &call,
            )
            .is_err()
        {
            continue;
        }
        let (mut messages, mut longest) = (vec![0; size], vec![0; size]);
        faults::receives(&roster, 0, &call, |receive| {
            messages[receive.to] += receive.messages * receive.times;
            longest[receive.to] = receive.messages.max(longest[receive.to]);
        });
        let simulation = Simulation::new(&roster, 0, call).unwrap();
        simulation.run(0).unwrap().traffic.iter().for_each(|link| messages[link.to] -= link.messages);
        assert_eq!(messages, vec![0; size], "{call:?} {setup:?}");
        assert!(simulation.pools().iter().all(|pool| pool.longest_receive == longest[pool.rank]), "{call:?}");
    }
}
