//! An FPGA, or another CPU rank, with another eager limit than this rank's (E1, V2, V3).

use std::io::Write;
use std::time::Duration;

use accl_peer::ErrorKind::{Mismatch, Refused, TimedOut};
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Communicator, Family, Fault, RankKind, Result};

use crate::fpga::{message, start, with_fpgas};
use crate::rig::*;

/// A cluster with one card. Its mock sends offers over TCP, as a card does over RDMA.
fn with_limit(max_eager_bytes: usize) -> Cluster {
    let mut cluster = with_fpgas(1, TransportKind::Tcp);
    cluster.firmware.max_eager_bytes = max_eager_bytes;
    cluster.firmware.fixed_faults.push(Fault::U1);
    cluster
}

/// An offer from rank 1, laid out by H1.
fn offer(count: u32, tag: u32) -> Vec<u8> {
    let mut header = message(1, 0, tag, &[]);
    header[..4].copy_from_slice(&count.to_le_bytes());
    header[22] = 2;
    header
}

/// Two ranks with these eager limits, each of which takes the other for a card.
fn over_roce(limits: [usize; 2]) -> [Communicator; 2] {
    let mut cluster = cluster(2, TransportKind::Roce, Family::Firmware);
    (cluster.linger, cluster.settle) = (Duration::ZERO, Duration::ZERO);
    // A card is reached on RoCE's own port, so each rank needs an address that no other test has.
    let [high, low] = cluster.ranks[0].address.port().to_be_bytes();
    let mut listeners = [0, 1].map(|rank| {
        let mut cluster = cluster.clone();
        for (entry, last) in cluster.ranks.iter_mut().zip(1..) {
            entry.address.set_ip([127, high, low, last].into());
        }
        cluster.ranks[1 - rank].kind = RankKind::Fpga;
        cluster.firmware.max_eager_bytes = limits[rank];
        accl_peer::listen(&cluster, rank).unwrap()
    });
    for (from, to) in [(0, 1), (1, 0)] {
        let endpoint = listeners[from].export_endpoint(to).unwrap();
        listeners[to].import_endpoint(from, &endpoint).unwrap();
    }
    listeners.map(|listener| listener.connect().unwrap())
}

/// The side of a transfer that only waits: an eager recv, or a rendezvous send.
fn stuck_call(world: &Communicator, count: usize, limit: usize) -> Result<()> {
    let mut buffer = vec![0; count];
    if 4 * count > limit { world.send(&buffer, 1, 5) } else { world.recv(&mut buffer, 1, 5).map(drop) }
}

#[test]
fn a_refusal_names_the_limit_that_cards_have() {
    for (limit, count, advice) in
        [(1024, 257, "set max_eager_bytes = 32768"), (32768, 8193, "smaller calls: a card's limit is 32768")]
    {
        let mut cluster = with_limit(limit);
        cluster.firmware.fixed_faults.clear();
        fails(start(&cluster).0.send(vec![0; count], 1, 0), Refused, &["U1", advice]);
    }
}

#[test]
fn eager_data_in_place_of_a_write_is_named() {
    for (limit, count, words) in [
        (1024, 512, ["max_eager_bytes = 1024", "has sent eager data", "A card's limit is 32768"]),
        (32768, 10_000, ["max_eager_bytes = 32768", "has sent eager data", "at least 40000: a Coyote card"]),
    ] {
        let [world, card] = over_roce([limit, 4 * count]);
        world.set_timeout(5 * SHORT);
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| card.send(vec![0; count], 0, 5).unwrap());
            world.recv(&mut vec![0; count], 1, 5)
        });
        fails(outcome, TimedOut, &words);
        side_by_side([world, card], drop);
    }
}

#[test]
fn a_silent_card_is_named_if_its_usual_limit_would_explain_that() {
    for (limit, count, named) in
        [(1024, 512, true), (1 << 20, 8193, true), (1 << 20, 8192, false), (32768, 9000, false)]
    {
        let (world, _fpgas) = start(&with_limit(limit));
        world.set_timeout(SHORT);
        let error = fails(stuck_call(&world, count, limit), TimedOut, &[]).to_string();
        assert_eq!(error.contains("A card's limit is 32768"), named, "{error}");
    }
}

#[test]
fn an_offer_for_an_eager_send_is_named_by_whatever_comes_next() {
    let words = ["FPGA rank 1", "max_eager_bytes = 32768", "a rendezvous offer", "below 2048"];
    let sent = || {
        let (world, mut fpgas) = start(&with_limit(32768));
        fpgas[0].write_all(&[offer(512, 5), message(1, 0, 6, &[1])].concat()).unwrap();
        world.recv(&mut [0], 1, 6).unwrap();
        world.send([0; 512], 1, 5).unwrap();
        (world, fpgas)
    };
    let (world, _fpgas) = sent();
    fails(world.close(), Mismatch, &words);
    let (world, _fpgas) = sent();
    fails(world.send(vec![0; 9000], 1, 5), Mismatch, &words);
    let (world, _fpgas) = sent();
    world.set_timeout(SHORT);
    fails(world.recv(&mut [0], 1, 6), TimedOut, &words);
}

#[test]
fn an_offer_for_a_larger_call_is_no_disagreement() {
    let (world, mut fpgas) = start(&with_limit(32768));
    fpgas[0].write_all(&[offer(9000, 5), message(1, 0, 6, &[1])].concat()).unwrap();
    world.recv(&mut [0], 1, 6).unwrap();
    world.send([0; 512], 1, 7).unwrap();
    world.close().unwrap();
}

/// X2.
#[test]
fn cpu_ranks_with_different_files_do_not_start() {
    let cluster = cluster(2, TransportKind::Tcp, Family::Firmware);
    side_by_side([(0, 1024), (1, 2048)], |(rank, limit)| {
        let mut cluster = cluster.clone();
        cluster.firmware.max_eager_bytes = limit;
        fails(
            accl_peer::join(&cluster, rank),
            Mismatch,
            &["max_eager_bytes = 1024", "max_eager_bytes = 2048"],
        );
    });
}

/// X8. With an eager root each has a message that it cannot use. With the other root, neither sends.
#[test]
fn cpu_ranks_that_choose_different_protocols_are_told() {
    for root in [0, 1] {
        let cluster = cluster(2, TransportKind::Tcp, Family::Firmware);
        let ranks = pair(&cluster);
        let mut firmware = cluster.firmware.clone();
        firmware.max_eager_bytes = 4096;
        ranks[0].set_firmware(&firmware, &[1024; 2]).unwrap();
        let outcomes = side_by_side(&ranks, |world| world.bcast(&mut [0; 512], root));
        fails(outcomes[1].clone(), Mismatch, &["the protocol, which max_eager_bytes"]);
    }
}
