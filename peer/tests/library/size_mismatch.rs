//! CPU ranks whose counts lie on different sides of a limit that chooses the protocol or algorithm (E1, X8).

use std::time::Duration;

use accl_peer::ErrorKind::Mismatch;
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Family, Result, op};

use crate::rig::*;

/// Counts of `i32` at the eager limit of a cluster with no card, and over it.
const COUNTS: [usize; 2] = [256, 257];

#[test]
fn a_receive_names_both_counts() {
    let transports = TRANSPORTS.into_iter().chain([TransportKind::Roce]);
    let clusters = transports.map(|transport| cluster(2, transport, Family::Firmware));
    side_by_side(clusters, |cluster| {
        let cases = [(0, false), (0, true), (1, false), (1, true)];
        side_by_side(pair(&cluster), |world| {
            side_by_side(cases.map(|case| (case, world.duplicate().unwrap())), |((sent, request), comm)| {
                let (sent, received) = (COUNTS[sent], COUNTS[1 - sent]);
                if comm.rank() == 1 {
                    let outcome = match request {
                        true => {
                            comm.start(op::recv(vec![0; received], 0, 5)).wait().map(drop).map_err(Into::into)
                        }
                        false => comm.recv(&mut vec![0; received], 0, 5).map(drop),
                    };
                    fails(outcome, Mismatch, &[&format!("count: {received} here, {sent} there")]);
                } else if sent > received {
                    fails(comm.send(vec![0; sent], 1, 5), Mismatch, &["count"]);
                } else {
                    comm.send(vec![0; sent], 1, 5).unwrap();
                }
            });
            world.barrier().unwrap();
        });
    });
}

#[test]
fn an_eager_sender_that_has_closed_is_a_mismatch_too() {
    run([cluster(2, TransportKind::Shm, Family::Firmware)], |world| match world.rank() {
        0 => world.send(vec![0; COUNTS[0]], 1, 5).unwrap(),
        _ => _ = fails(world.recv(&mut vec![0; COUNTS[1]], 0, 5), Mismatch, &["257 here, 256 there"]),
    });
}

/// Each rank in turn is late for longer than a stuck call takes to tell the other.
#[test]
fn late_ranks_that_mix_the_protocols_are_no_mismatch() {
    let [small, large] = COUNTS.map(|count| input::<i32>(0, count));
    let late = || std::thread::sleep(Duration::from_millis(1200));
    run([cluster(2, TransportKind::Shm, Family::Firmware)], |world| {
        let receive = |expected: &[i32], tag| {
            let mut output = blank::<i32>(expected.len());
            world.recv(&mut output, 0, tag).unwrap();
            same(&output, expected);
        };
        if world.rank() == 0 {
            world.send(&large, 1, 5).unwrap();
            std::thread::sleep(4 * NAP);
            world.send(&small, 1, 5).unwrap();
            world.send(&small, 1, 6).unwrap();
            late();
            world.send(&large, 1, 7).unwrap();
        } else {
            late();
            receive(&large, 5);
            receive(&small, 5);
            receive(&large, 7);
            receive(&small, 6);
        }
    });
}

/// X3.
#[test]
fn a_write_for_a_call_that_has_failed_leaves_the_link_usable() {
    let ranks = pair(&cluster(2, TransportKind::Shm, Family::Firmware));
    let [sender, receiver] = ranks.each_ref().map(|world| world.duplicate().unwrap());
    let receive = receiver.start(op::recv(vec![0; COUNTS[1]], 0, 5));
    receiver.abandon();
    assert!(receive.wait().is_err());
    sender.send(vec![0; COUNTS[1]], 1, 5).unwrap();
    side_by_side(&ranks, |world| world.barrier().unwrap());
}

/// A rank that only sends may finish, so each then waits for all in a barrier.
#[test]
fn every_collective_fails_on_every_rank() {
    type Attempt = fn(&Communicator, usize) -> Result<()>;
    let attempts: [Attempt; 8] = [
        |comm, count| comm.bcast(&mut vec![0; count], 0),
        |comm, count| comm.scatter(vec![0; 3 * count], &mut vec![0; count], 0),
        |comm, count| comm.gather(vec![0; count], &mut vec![0; 3 * count], 0),
        |comm, count| comm.allgather(vec![0; count], &mut vec![0; 3 * count]),
        |comm, count| comm.reduce(vec![0; count], &mut vec![0; count], 0, Sum),
        |comm, count| comm.allreduce_in_place(&mut vec![0; count], Sum),
        |comm, count| comm.reduce_scatter(vec![0; 3 * count], &mut vec![0; count], Sum),
        |comm, count| comm.alltoall(vec![0; 3 * count], &mut vec![0; 3 * count]),
    ];
    let firmware = TRANSPORTS.map(|transport| cluster(3, transport, Family::Firmware));
    let tuned =
        [TransportKind::Shm, TransportKind::Tcp].map(|transport| cluster(3, transport, Family::Tuned));
    side_by_side(firmware.into_iter().chain(tuned), |cluster| {
        let counts = if cluster.schedule == Family::Firmware { COUNTS } else { [1, 1500] };
        side_by_side(join_all(&cluster), |world| {
            for (odd_rank, odd_count) in [(0, 0), (0, 1), (2, 0), (2, 1)] {
                let count = counts[if world.rank() == odd_rank { odd_count } else { 1 - odd_count }];
                side_by_side(
                    attempts.map(|attempt| (attempt, world.duplicate().unwrap())),
                    |(attempt, comm)| {
                        fails(attempt(&comm, count).and_then(|()| comm.barrier()), Mismatch, &["count"]);
                    },
                );
            }
            world.barrier().unwrap();
        });
    });
}
