//! Sub-communicators among CPU ranks (X1).

use accl_peer::ErrorKind::Invalid;
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Family, SubsetOptions, op};

use crate::rig::*;

const MEMBERS: [&[usize]; 5] = [&[3, 1, 0], &[0, 1], &[1, 0], &[0, 1], &[2, 3, 0, 1]];

#[test]
fn ranks_are_numbered_in_the_order_given() {
    run(each_setup(4), |world| {
        for (_, members, subset) in subsets(&world) {
            assert_eq!(members[subset.rank()], world.rank());
            let mut all = vec![0i64; subset.size()];
            subset.allgather([world.rank() as i64], &mut all).unwrap();
            assert!(all.iter().map(|&node| node as usize).eq(members.iter().copied()));
        }
        if world.rank() != 2 && world.rank() != 1 {
            let nested = world.subset(&[3, 1, 0]).unwrap().subset(&[2, 0]).unwrap();
            assert!(nested.members().map(|(node, _)| node).eq([0, 3]));
            let mut value = [world.rank() as i32];
            nested.bcast(&mut value, 1).unwrap();
            assert_eq!(value, [3]);
        }
    });
}

#[test]
fn overlapping_communicators_work_from_a_thread_each() {
    run(each_setup(4), |world| {
        side_by_side(subsets(&world), |(index, members, subset)| {
            for count in [1, 40_000 + index, 2, 300 + index, 3] {
                let mut buffer = input::<i32>(world.rank(), count);
                promptly(|| subset.allreduce_in_place(&mut buffer, Sum)).unwrap();
                same(&buffer, &sum(members.iter().copied(), count));
            }
        });
    });
}

#[test]
fn requests_on_different_communicators_may_start_in_any_order() {
    run(each_setup(4), |world| {
        let mut subsets = subsets(&world);
        if world.rank() % 2 == 1 {
            subsets.reverse();
        }
        let mut requests = Vec::new();
        for count in [5, 300_000] {
            for (index, members, subset) in &subsets {
                let buffer = input::<i32>(world.rank() + index, count);
                let expected = sum::<i32>(members.iter().map(|rank| rank + index), count);
                requests.push((subset.start(op::allreduce_in_place(buffer, Sum)), expected));
            }
        }
        drop(subsets);
        for (request, expected) in requests {
            same(&request.wait().unwrap().output, &expected);
        }
    });
}

#[test]
fn equal_messages_on_equal_communicators_are_told_apart() {
    for ranks in each_setup(2).map(|cluster| pair(&cluster)) {
        let [senders, receivers] = ranks.map(|world| {
            let subset =
                |family| world.subset_with(&[0, 1], SubsetOptions::default().schedule(family)).unwrap();
            [subset(Family::Tuned), subset(Family::Firmware), subset(Family::Firmware), world]
        });
        assert_eq!([senders[0].family(), senders[1].family()], [Family::Tuned, Family::Firmware]);
        for (value, sender) in senders.iter().enumerate() {
            sender.send([value as i32], 1, 0).unwrap();
        }
        for (value, receiver) in receivers.iter().enumerate().rev() {
            assert_eq!(receiver.start(op::recv([-1], 0, 0)).wait().unwrap().output, [value as i32]);
        }
    }
}

#[test]
fn a_wrong_list_of_ranks_is_an_error() {
    let [world, _other] = pair(&cluster(2, TransportKind::Shm, Family::Tuned));
    fails(world.subset(&[0, 2]), Invalid, &["there is no rank 2 among 2"]);
    fails(world.subset(&[0, 1, 0]), Invalid, &["rank 0 is named twice"]);
    fails(world.subset(&[1]), Invalid, &["this rank is not among them"]);
    fails(world.subset(&[]), Invalid, &["this rank is not among them"]);
}

/// Those of [`MEMBERS`] that hold this rank.
fn subsets(world: &Communicator) -> Vec<(usize, &'static [usize], Communicator)> {
    let held = MEMBERS.into_iter().enumerate().filter(|(_, members)| members.contains(&world.rank()));
    held.map(|(index, members)| (index, members, world.subset(members).unwrap())).collect()
}
