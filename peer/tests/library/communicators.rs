//! What names a communicator (X1), what becomes of a freed one's messages (X5), and having very many.

use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Family, op};

use crate::rig::*;

type Constructor = fn(&Communicator) -> Communicator;

const CONSTRUCTORS: [Constructor; 3] = [
    |parent| parent.duplicate().unwrap(),
    |parent| parent.subset(&[0, 1]).unwrap(),
    |parent| parent.split(Some(0), 0).unwrap().unwrap(),
];

/// Rank 0 makes its two in the other order, as its threads might.
#[test]
fn subsets_of_different_parents_may_be_made_in_any_order() {
    for make in &CONSTRUCTORS[..2] {
        run(each_setup(2), |world| {
            let parents = [world.duplicate().unwrap(), world.clone()];
            let mut order = [0, 1];
            order.rotate_left(world.rank());
            let sums =
                order.map(|at| make(&parents[at]).start(op::allreduce_in_place([1 + 99 * at as i32], Sum)));
            for (at, sum) in order.into_iter().zip(sums) {
                assert_eq!(sum.wait().unwrap().output, [2 + 198 * at as i32]);
            }
        });
    }
}

/// Rank 0 makes its duplicate before the split, and rank 1 after it.
#[test]
fn a_split_is_named_by_its_collective() {
    run(each_setup(2), |world| {
        let early = (world.rank() == 0).then(|| world.duplicate().unwrap());
        let part = world.split(Some(0), 0).unwrap().unwrap();
        let copy = early.unwrap_or_else(|| world.duplicate().unwrap());
        let sums =
            [(part, 1), (copy, 100)].map(|(comm, value)| comm.start(op::allreduce_in_place([value], Sum)));
        assert_eq!(sums.map(|sum| sum.wait().unwrap().output), [[2], [200]]);
    });
}

#[test]
fn threads_make_communicators_of_their_own_parents() {
    run([cluster(2, TransportKind::Shm, Family::Tuned)], |world| {
        let parents = [1, 100, 10_000].map(|value| (world.duplicate().unwrap(), value));
        side_by_side(parents, |(parent, value)| {
            for make in CONSTRUCTORS.iter().cycle().take(300) {
                let mut sum = [value];
                make(&make(&parent)).allreduce_in_place(&mut sum, Sum).unwrap();
                assert_eq!(sum, [2 * value]);
            }
        });
    });
}

/// More than the 1 GiB that a rank may hold.
#[test]
fn messages_for_freed_communicators_are_discarded() {
    let data = vec![0u8; 8 << 20];
    for frees_first in [false, true] {
        run([cluster(2, TransportKind::Shm, Family::Tuned)], |world| {
            for round in 0..130 {
                let mut comm = Some(CONSTRUCTORS[round % 3](&world));
                if frees_first {
                    comm.take_if(|comm| comm.rank() == 1);
                    world.barrier().unwrap();
                }
                if world.rank() == 0 {
                    comm.as_ref().unwrap().send(&data, 1, 0).unwrap();
                }
                world.barrier().unwrap();
            }
        });
    }
}

#[test]
fn streams_and_later_communicators_keep_their_messages() {
    for [sender, receiver] in each_setup(2).map(|cluster| pair(&cluster)) {
        drop(receiver.duplicate().unwrap());
        let [freed, later] = [(); 2].map(|()| sender.duplicate().unwrap());
        freed.send([1], 1, 0).unwrap();
        freed.stream_put([2], 1, 9).unwrap();
        later.send([3], 1, 0).unwrap();
        sender.send([4], 1, 0).unwrap();
        let mut values = [[0]; 3];
        receiver.recv(&mut values[2], 0, 0).unwrap();
        receiver.duplicate().unwrap().recv(&mut values[1], 0, 0).unwrap();
        receiver.stream(9).read(&mut values[0]).unwrap();
        assert_eq!(values, [[2], [3], [4]]);
        side_by_side([(sender, Some([freed, later])), (receiver, None)], drop);
    }
}

/// No time is judged, but a cost that grew with the square would outlast any run of the tests.
#[test]
fn very_many_communicators_each_keep_their_own_message() {
    run([cluster(2, TransportKind::Shm, Family::Tuned)], |world| {
        let comms = Vec::from_iter((0..50_000).map(|_| world.duplicate().unwrap()));
        if world.rank() == 0 {
            for (value, comm) in (0..).zip(&comms) {
                comm.send([value], 1, 0).unwrap();
            }
        } else {
            for (expected, comm) in comms.iter().enumerate().rev().step_by(2) {
                let mut value = [-1];
                comm.recv(&mut value, 0, 0).unwrap();
                assert_eq!(value, [expected as i32]);
            }
        }
        world.barrier().unwrap();
        world.close().unwrap();
    });
}

/// Most of these requests are parked. The ranks start them in opposite orders, and large ones fill the links.
#[test]
fn requests_on_many_communicators_all_end() {
    run(each_setup(3), |world| {
        let mut comms = Vec::from_iter((0..300).map(|index| (index, world.duplicate().unwrap())));
        if world.rank() == 1 {
            comms.reverse();
        }
        let mut requests = Vec::new();
        for round in 0..2 {
            for (index, comm) in &comms {
                let count = if index % 50 == round { 100_000 } else { 1 + index };
                let request = comm.start(op::allreduce_in_place(input::<i32>(world.rank(), count), Sum));
                requests.push((request, count));
            }
        }
        for (request, count) in requests {
            same(&request.wait().unwrap().output, &sum(0..3, count));
        }
    });
}

#[test]
fn a_parked_request_can_be_cancelled_or_time_out() {
    let [world, _other] = pair(&cluster(2, TransportKind::Shm, Family::Firmware));
    let mut requests =
        Vec::from_iter((0..100).map(|_| world.duplicate().unwrap().start(op::recv([0], 1, 0))));
    assert!(!requests[99].test() && requests[99].cancel());
    world.set_timeout(SHORT);
    fails(requests.remove(98).wait(), accl_peer::ErrorKind::TimedOut, &["recv"]);
}
