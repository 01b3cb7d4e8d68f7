//! Which send a receive gets between CPU ranks (X7), probes, and waits for several requests.

use std::thread::{scope, sleep};

use accl_peer::ErrorKind::{Invalid, Mismatch, PeerLost, TimedOut};
use accl_peer::cluster::TransportKind::{Shm, Tcp};
use accl_peer::{ANY_SOURCE, Communicator, Family, Status, TAG_ANY, op, wait_all, wait_any, wait_some};

use crate::rig::*;

/// More elements than any link buffers.
const LARGE: usize = 3 << 20;

#[test]
fn a_tag_selects_a_later_message() {
    run(each_transport(2), |world| [0, 3, LARGE].into_iter().for_each(|len| in_reverse(&world, len)));
}

/// Rank 0 sends three messages of `len` elements, and rank 1 takes the last first.
pub fn in_reverse(world: &Communicator, len: usize) {
    for request in [false, true] {
        for tag in 0..3 {
            if world.rank() == 0 {
                world.send(input::<i32>(tag, len), 1, tag as u32).unwrap();
            } else {
                same(
                    &call!(world, request, recv(=> blank::<i32>(len), 0, 2 - tag as u32)),
                    &input(2 - tag, len),
                );
            }
        }
    }
}

#[test]
fn messages_do_not_overtake_and_the_earliest_receive_wins() {
    for [sender, receiver] in each_transport(2).map(|cluster| pair(&cluster)) {
        let patterns = [(0, 5), (ANY_SOURCE, 5), (0, TAG_ANY), (ANY_SOURCE, TAG_ANY)];
        let post = |index: usize| receiver.start(op::recv([0], patterns[index % 4].0, patterns[index % 4].1));
        let mut receives = Vec::from_iter((0..40).map(post));
        (0..80).for_each(|value| sender.send([value], 1, 5).unwrap());
        sender.send([0], 1, 6).unwrap();
        receiver.recv(&mut [0], 0, 6).unwrap();
        receives.extend((40..80).map(post));
        for (value, receive) in (0..).zip(receives) {
            let finished = receive.wait().unwrap();
            assert_eq!((finished.output, parts(finished.status.unwrap())), ([value], (0, 5, 4)));
        }
    }
}

#[test]
fn any_source_serves_the_first_to_come() {
    for ranks in each_transport(4).map(|cluster| join_all(&cluster)) {
        for source in [3, 0, 1, 2] {
            ranks[source].send(vec![7i64; source], 0, 10 + source as u32).unwrap();
            assert_eq!(ranks[0].probe(source, TAG_ANY).unwrap().count::<i64>(), source);
        }
        for source in [3, 0, 1, 2] {
            let (expected, mut values) = ((source, 10 + source as u32, 8 * source), [0i64; 4]);
            assert_eq!(ranks[0].try_probe(ANY_SOURCE, TAG_ANY).unwrap().map(parts), Some(expected));
            assert_eq!(parts(ranks[0].recv_up_to(&mut values, ANY_SOURCE, TAG_ANY).unwrap()), expected);
            assert_eq!(values, std::array::from_fn(|index| if index < source { 7 } else { 0 }));
        }
        assert_eq!(ranks[0].try_probe(ANY_SOURCE, TAG_ANY).unwrap(), None);
    }
}

#[test]
fn a_sleeping_probe_or_receive_wakes_for_its_message() {
    run(each_transport(3), |world| {
        for tag in 0..3 {
            if world.rank() == 2 {
                sleep(NAP);
                world.send([1, 2], 0, tag).unwrap();
            } else if world.rank() == 0 {
                let status = promptly(|| match tag {
                    0 => world.probe(ANY_SOURCE, tag).unwrap(),
                    1 => world.recv(&mut [0; 2], ANY_SOURCE, tag).unwrap(),
                    _ => world.start(op::recv([0; 2], ANY_SOURCE, tag)).wait().unwrap().status.unwrap(),
                });
                assert_eq!(parts(status), (2, tag, 8));
            }
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_probe_sees_past_a_collective_that_has_not_been_called() {
    run(each_transport(2), |world| {
        let bcast = || world.start(op::bcast(input::<i32>(world.rank(), LARGE), 0));
        let request = if world.rank() == 0 {
            let request = bcast();
            sleep(NAP);
            world.send([1], 1, 4).unwrap();
            request
        } else {
            assert_eq!(parts(promptly(|| world.probe(0, 4).unwrap())), (0, 4, 4));
            bcast()
        };
        same(&request.wait().unwrap().output, &input(0, LARGE));
        world.barrier().unwrap();
    });
}

#[test]
fn a_probe_that_fails_poisons_nothing() {
    let [first, second] = pair(&cluster(2, Shm, Family::Tuned));
    first.set_timeout(SHORT);
    second.send([1], 0, 1).unwrap();
    fails(first.try_probe(2, 0), Invalid, &["no rank 2"]);
    assert_eq!(first.probe_for(1, 0, NAP).unwrap(), None);
    fails(promptly(|| first.probe(ANY_SOURCE, 0)), TimedOut, &["probe for a message from any rank"]);
    first.recv(&mut [0], 1, 1).unwrap();
    fails(first.start(op::recv([0], 1, 0)).wait(), TimedOut, &["no message that fits"]);
}

#[test]
fn any_source_fails_only_when_every_other_rank_has_closed() {
    for transport in [Shm, Tcp] {
        let [master, early, late] = join_all(&cluster(3, transport, Family::Tuned)).try_into().unwrap();
        let [served, unserved] = [1, 2].map(|tag| master.start(op::recv([0], ANY_SOURCE, tag)));
        scope(|scope| {
            scope.spawn(|| early.close().unwrap());
            fails(master.probe(1, 0), PeerLost, &["rank 1"]);
            late.send([9], 0, 1).unwrap();
            assert_eq!(served.wait().unwrap().output, [9]);
            scope.spawn(|| late.close().unwrap());
            master.set_timeout(10 * SHORT);
            fails(promptly(|| unserved.wait()), PeerLost, &["from any rank"]);
            drop(master);
        });
    }
}

#[test]
fn a_message_of_another_length_is_a_mismatch() {
    let [sender, receiver] = pair(&cluster(2, Shm, Family::Tuned));
    let copies = [&sender, &receiver].map(|world| world.duplicate().unwrap());
    [&sender, &copies[0]].iter().for_each(|sender| sender.send([0; 3], 1, 0).unwrap());
    fails(receiver.recv_up_to(&mut [0; 2], 0, 0), Mismatch, &["at most 2 here, 3 there"]);
    fails(copies[1].recv(&mut [0; 4], ANY_SOURCE, 0), Mismatch, &["4 here, 3 there"]);
}

#[test]
fn the_firmware_schedules_keep_the_firmwares_rule() {
    let [sender, receiver] = pair(&cluster(2, Shm, Family::Firmware));
    fails(receiver.recv(&mut [0], ANY_SOURCE, 0), Invalid, &["use the `tuned` ones"]);
    sender.send([1], 1, 1).unwrap();
    fails(receiver.recv(&mut [0], 0, 2), Mismatch, &["the firmware's rule"]);
}

#[test]
fn sendrecv_passes_a_large_message_round_a_ring() {
    run(each_setup(3).chain([1, 2].map(|size| cluster(size, Shm, Family::Tuned))), |world| {
        let (me, size) = (world.rank(), world.size());
        let (before, mut received) = ((me + size - 1) % size, blank::<i32>(LARGE));
        let status =
            world.sendrecv(input::<i32>(me, LARGE), ((me + 1) % size, 3), &mut received, (before, 3));
        assert_eq!(parts(status.unwrap()), (before, 3, 4 * LARGE));
        same(&received, &input(before, LARGE));
    });
}

#[test]
fn waits_for_any_some_and_all() {
    for [sender, receiver] in each_transport(2).map(|cluster| pair(&cluster)) {
        let mut requests = Vec::from_iter((0..4).map(|tag| Some(receiver.start(op::recv([0], 0, tag)))));
        let send = |tag| {
            sleep(NAP);
            sender.send([tag], 1, tag).unwrap();
        };
        scope(|scope| {
            scope.spawn(|| send(2));
            assert_eq!(promptly(|| wait_any(&requests)), Some(2));
            send(0);
            wait_all(&requests[..1]);
            assert_eq!((wait_any(&requests), wait_some(&requests)), (Some(2), vec![0, 2]));
            scope.spawn(|| [3, 1].map(send));
            promptly(|| wait_all(&requests));
        });
        while let Some(index) = wait_any(&requests) {
            assert_eq!(requests[index].take().unwrap().wait().unwrap().output, [index as u32]);
        }
        assert!(requests.iter().all(Option::is_none) && wait_some(&requests).is_empty());

        let of_two_ranks = [sender.start(op::recv([0], 1, 0)), receiver.start(op::recv([0], 0, 0))];
        send(0);
        assert_eq!(wait_any(&of_two_ranks), Some(1));
        receiver.send([0u32], 0, 0).unwrap();
        assert_eq!(of_two_ranks.map(|request| request.wait().unwrap().output), [[0u32]; 2]);
    }
}

#[test]
fn split_orders_by_key_and_then_by_rank() {
    run([cluster(6, Shm, Family::Tuned), cluster(6, Tcp, Family::Firmware)], |world| {
        let me = world.rank();
        let colour = [Some(u32::MAX), Some(0), None, Some(u32::MAX), Some(0), Some(u32::MAX)][me];
        let Some(team) = world.split(colour, [4, 0, 0, -9, 0, 4][me]).unwrap() else {
            return assert_eq!(me, 2);
        };
        let expected: &[u64] = if colour == Some(0) { &[1, 4] } else { &[3, 0, 5] };
        assert_eq!((expected[team.rank()], team.family()), (me as u64, world.family()));
        assert_eq!(call!(team, false, allgather([me as u64] => vec![0u64; team.size()])), expected);
    });
}

#[test]
fn a_duplicate_keeps_its_messages_apart_and_a_status_has_its_ranks() {
    let worlds = pair(&cluster(2, Shm, Family::Tuned));
    let copies = worlds.each_ref().map(|world| world.duplicate().unwrap());
    let swapped = worlds.each_ref().map(|world| world.subset(&[1, 0]).unwrap());
    let cases = [(&worlds, 1, 10), (&copies, 1, 11), (&swapped, 0, 12)];
    cases.iter().for_each(|(ends, to, value)| ends[0].send([*value], *to, 0).unwrap());
    for (ends, to, value) in cases.into_iter().rev() {
        let mut received = [0];
        assert_eq!(
            (ends[1].recv(&mut received, ANY_SOURCE, TAG_ANY).unwrap().source, received),
            (1 - to, [value])
        );
        assert_eq!(ends[1].try_probe(ANY_SOURCE, TAG_ANY).unwrap(), None);
    }
}

pub fn parts(status: Status) -> (usize, u32, usize) {
    (status.source, status.tag, status.bytes)
}
