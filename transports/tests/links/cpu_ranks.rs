//! What every transport owes CPU ranks.

use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use accl_protocol::header::{Header, Kind, Stamp};
use accl_protocol::links::{Hint, LinkError, Taken};
use accl_protocol::settings::RankKind::Cpu;
use accl_transports::tcp::listen as tcp;
use accl_transports::udp::listen as udp;
use accl_transports::{Listening, Network, StartError};

use crate::emulator::listen_udp as emulator;
use crate::quic::listen as quic;
use crate::rig::{Caller, Listen, PATIENCE, cluster, message, refusal, run};

/// Makes a module for each test, which runs it on the transports listed.
macro_rules! tests {
    ($($test:ident: $($transport:ident),*;)*) => {$(
        mod $test {
            $(#[test] fn $transport() { super::$test(super::$transport) })*
        }
    )*};
}

tests! {
    messages_of_any_size_arrive_in_order: tcp, udp, roce, quic, emulator;
    ranks_start_in_any_order: tcp, udp, roce, quic, emulator;
    a_slow_reader_holds_its_senders_back: tcp, udp, roce, quic, emulator;
    closing_with_unread_input_loses_nothing: tcp, udp, roce, quic, emulator;
    a_missing_rank_is_named: tcp, udp, roce, quic, emulator;
    one_rank_needs_nobody: tcp, udp, roce, quic, emulator;
    // An RDMA write does not keep its header.
    every_kind_and_the_stamp_pass_through: tcp, udp, quic, emulator;
    // The others need the library's progress thread for this.
    closing_does_not_wait_for_a_computing_peer: tcp, udp, emulator;
    // The emulator's network has no greeting, and no address of a rank's own.
    a_cluster_of_another_size_is_named: tcp, udp, roce, quic;
    an_address_that_cannot_be_had_is_explained: tcp, udp, roce, quic;
}

fn roce(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    accl_transports::roce::listen(network, &Default::default())
}

/// T8, D9.
fn messages_of_any_size_arrive_in_order(listen: Listen) {
    let edges = [
        0, 1, 63, 64, 65, 1400, 4000, 4096, 16383, 16384, 16385, 65_000, 65_536, 262_144, 524_288, 9_000_001,
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut sizes: Vec<_> = (0..3000).map(|_| rng.usize(..2000)).chain(edges).chain(edges).collect();
    rng.shuffle(&mut sizes);
    run(listen, &cluster(&[Cpu; 2], true), |rank, caller| {
        for sender in 0..2 {
            for (seqn, &len) in sizes.iter().enumerate() {
                if rank == sender {
                    caller.send(1 - rank, &message(sender, seqn, len)).unwrap();
                } else {
                    caller.expect(sender, &message(sender, seqn, len));
                }
            }
            caller.flush(1 - rank).unwrap();
        }
    });
}

fn every_kind_and_the_stamp_pass_through(listen: Listen) {
    let stamp = Stamp { context: 7.into(), count: u64::MAX.into(), op: 5, function: 1, ..Stamp::default() };
    let messages = [Kind::Hello, Kind::Offer, Kind::Write, Kind::Done, Kind::Eager].map(|kind| {
        let header = Header { kind, stamp, count: 300, address: 1 << 40, host: true, ..Header::default() };
        (header, vec![kind as u8; header.payload_len()])
    });
    run(listen, &cluster(&[Cpu; 2], false), |rank, caller| {
        messages.iter().for_each(|message| caller.post(1 - rank, message));
        messages.iter().for_each(|message| caller.expect(1 - rank, message));
    });
}

/// T1, D8.
fn ranks_start_in_any_order(listen: Listen) {
    let network = cluster(&[Cpu; 5], true);
    std::thread::scope(|scope| {
        for local in [3, 0, 4, 2, 1] {
            let network = Network { local, ..network.clone() };
            scope.spawn(move || {
                let mut caller = Caller::start(listen, &network);
                let others = (0..5).filter(|&node| node != local);
                others.clone().for_each(|node| caller.post(node, &message(local, node, 100)));
                others.for_each(|node| caller.expect(node, &message(node, local, 100)));
                caller.0.close(PATIENCE);
            });
            sleep(Duration::from_millis(20));
        }
    });
}

/// D10.
fn a_slow_reader_holds_its_senders_back(listen: Listen) {
    let all_full = Barrier::new(4);
    run(listen, &cluster(&[Cpu; 4], true), |rank, caller| {
        if rank == 0 {
            all_full.wait();
            for sender in 1..4 {
                let mut seqn = 0;
                while let Ok(received) = caller.receive(sender) {
                    assert!(received == message(sender, seqn, 3000));
                    seqn += 1;
                }
                assert_eq!(caller.receive(sender), Err(LinkError::Closed));
                assert!(seqn >= 2000);
            }
            return;
        }
        let taken = |seqn: &usize| {
            let (header, payload) = message(rank, *seqn, 3000);
            caller.0.send(0, &header, &payload, Hint::default()).unwrap() == Taken::All
        };
        let held_at = (0..20_000).take_while(taken).count();
        all_full.wait();
        assert!(held_at < 20_000, "60 MB were taken for a rank that reads nothing");
        (held_at..held_at + 2000).for_each(|seqn| caller.send(0, &message(rank, seqn, 3000)).unwrap());
        caller.flush(0).unwrap();
    });
}

/// T9, D11.
fn closing_does_not_wait_for_a_computing_peer(listen: Listen) {
    let closed = Barrier::new(2);
    let network = Network { timeout: Duration::from_secs(3600), ..cluster(&[Cpu; 2], true) };
    run(listen, &network, |rank, caller| {
        if rank == 0 {
            caller.post(1, &message(0, 0, 10_000));
            caller.0.close(PATIENCE);
            closed.wait();
        } else {
            closed.wait();
            caller.expect(0, &message(0, 0, 10_000));
            assert_eq!(caller.receive(0), Err(LinkError::Closed));
        }
    });
}

/// T9, D11.
fn closing_with_unread_input_loses_nothing(listen: Listen) {
    run(listen, &cluster(&[Cpu; 2], true), |rank, caller| {
        if rank == 0 {
            return caller.post(1, &message(0, 0, 6 << 20));
        }
        caller.post(0, &message(1, 0, 100));
        sleep(Duration::from_millis(100));
        caller.expect(0, &message(0, 0, 6 << 20));
        assert_eq!(caller.receive(0), Err(LinkError::Closed));
        let (header, payload) = message(1, 1, 100);
        let sending = (0..1000).try_for_each(|_| {
            sleep(Duration::from_millis(1));
            caller.0.send(0, &header, &payload, Hint::default()).and_then(|_| caller.0.flush(0)).map(drop)
        });
        assert_eq!(sending, Err(LinkError::Closed));
    });
}

fn a_missing_rank_is_named(listen: Listen) {
    for local in 0..2 {
        let network = Network { local, timeout: Duration::from_millis(50), ..cluster(&[Cpu; 2], true) };
        let result = listen(&network).unwrap().connect();
        assert!(matches!(result, Err(StartError::Unreached { rank, .. }) if rank == 1 - local));
    }
}

/// T7, D8.
fn a_cluster_of_another_size_is_named(listen: Listen) {
    let three = cluster(&[Cpu; 3], true);
    let two = Network { local: 1, members: three.members[..2].to_vec(), ..three.clone() };
    let (first, second) = (listen(&three).unwrap(), listen(&two).unwrap());
    let second = std::thread::spawn(|| refusal(second.connect()));
    let (first, second) = (refusal(first.connect()), second.join().unwrap());
    assert!(first.starts_with("rank 1") && first.contains("has 2 ranks and this rank's has 3"), "{first}");
    assert!(second.starts_with("rank 0") && second.contains("has 3 ranks and this rank's has 2"), "{second}");
}

fn an_address_that_cannot_be_had_is_explained(listen: Listen) {
    let mut network = cluster(&[Cpu; 2], true);
    let _holder = listen(&network).unwrap();
    assert!(refusal(listen(&network)).contains("the port is in use"));
    // Binding sends nothing, and this address is reserved for documentation.
    network.members[0].address = "192.0.2.1:5500".parse().unwrap();
    assert!(refusal(listen(&network)).starts_with("rank 0 (192.0.2.1:5500): this host has no such address"));
}

fn one_rank_needs_nobody(listen: Listen) {
    run(listen, &cluster(&[Cpu], true), |_, caller| assert!(caller.0.header(0).is_err()));
}
