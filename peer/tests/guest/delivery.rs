//! `close` fails if data may have been lost, and only then.

use std::thread::sleep;
use std::time::Duration;

use accl_peer::ErrorKind::PeerLost;
use accl_peer::cluster::TransportKind;

use crate::process::*;
use crate::rig::*;

#[test]
fn a_send_to_a_rank_that_has_closed_fails_or_else_close_does() {
    for cluster in clusters(2) {
        let [first, second] = pair(&cluster);
        second.close().unwrap();
        let outcome = first.send([1], 1, 0).and_then(|()| first.close());
        fails(outcome, PeerLost, &["rank 1"]);
    }
}

#[test]
fn close_gives_up_on_a_stopped_receiver_at_the_ranks_own_timeout() {
    alone(|| {
        // On the other transports, what lies in the receiver's memory or kernel has arrived.
        let needs_receiver = [TransportKind::Udp, TransportKind::Quic, TransportKind::Roce];
        for cluster in clusters(2).filter(|cluster| needs_receiver.contains(&cluster.transport)) {
            let peer = fork(|| {
                let world = accl_peer::join(&cluster, 1).unwrap();
                world.barrier().unwrap();
                sleep(PATIENCE);
            });
            let world = accl_peer::join(&cluster, 0).unwrap();
            world.barrier().unwrap();
            sleep(NAP);
            peer.stop();
            world.set_timeout(SHORT);
            // With the barrier's message unacknowledged, roce may have no window for this one.
            if world.send([1], 1, 0).is_err() {
                assert_eq!(cluster.transport, TransportKind::Roce);
                continue;
            }
            fails(promptly(|| world.close()), PeerLost, &["delivering to rank 1", "has not taken"]);
        }
    });
}

#[test]
fn close_fails_if_a_tcp_receiver_has_no_room() {
    let send = |limit| {
        let [first, second] = pair(&cluster(2, TransportKind::Tcp, accl_peer::Family::Tuned));
        first.set_timeout(SHORT);
        let sent = (0..limit).take_while(|_| first.send(vec![0i32; 32 << 10], 1, 0).is_ok()).count();
        (sent, first, second)
    };
    // The last sends before both kernels are full stay in the sender's. How many fit varies a little.
    let mut limit = 1000;
    loop {
        let (sent, first, _second) = send(limit);
        if sent == limit {
            fails(first.close(), PeerLost, &["delivering to rank 1", "has not taken"]);
            return;
        }
        limit = sent;
    }
}

#[test]
fn a_sender_closes_while_its_receiver_makes_no_call() {
    for cluster in clusters(2) {
        let [first, second] = pair(&cluster);
        first.send(input::<i32>(0, 5000), 1, 0).unwrap();
        promptly(|| first.close()).unwrap();
        let mut output = blank::<i32>(5000);
        second.recv(&mut output, 0, 0).unwrap();
        same(&output, &input(0, 5000));
        second.close().unwrap();
    }
}

#[test]
fn a_receiver_may_close_or_exit_first() {
    alone(|| {
        for closes in [true, false] {
            for cluster in clusters(2) {
                let peer = fork(|| {
                    let world = accl_peer::join(&cluster, 1).unwrap();
                    world.recv(&mut [0], 0, 0).unwrap();
                    if closes { world.close().unwrap() } else { std::mem::forget(world) }
                });
                let world = accl_peer::join(&cluster, 0).unwrap();
                world.send([1], 1, 0).unwrap();
                peer.succeeds();
                world.close().unwrap();
            }
        }
    });
}

#[test]
fn a_notice_to_a_rank_that_has_closed_is_no_loss() {
    side_by_side(clusters(3), |cluster| {
        let [first, second, third] = join_all(&cluster).try_into().unwrap();
        first.send([1], 1, 0).unwrap();
        second.recv(&mut [0], 0, 0).unwrap();
        second.close().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // Long enough for rank 0 to tell the others that it is stuck.
                sleep(Duration::from_millis(1500));
                third.send([1], 0, 0).unwrap();
            });
            first.recv(&mut [0], 2, 0).unwrap();
        });
        first.close().unwrap();
    });
}
