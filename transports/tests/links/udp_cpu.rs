//! UDP between CPU ranks, over a network that loses and repeats datagrams.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind::Cpu;
use accl_transports::{Network, udp};
use socket2::SockRef;

use crate::rig::{Caller, PATIENCE, cluster, message, run};

/// The first byte of a datagram (D8).
const DATA: u8 = 0xa0;
const HELLO: u8 = 0xa1;
const WELCOME: u8 = 0xa2;
const STATUS: u8 = 0xa4;
const GOODBYE: u8 = 0xa5;

/// D9: also the last datagram, which no other follows.
#[test]
fn a_lost_or_repeated_datagram_is_an_error() {
    for (victim, copies, error) in
        [(0, 0, "is missing"), (2, 0, "is missing"), (4, 0, "is missing"), (2, 2, "twice")]
    {
        let fate = |purpose, nth| if (purpose, nth) == (DATA, victim) { copies } else { 1 };
        let sender = |caller: &mut Caller| {
            (0..5)
                .for_each(|seqn| drop(caller.send(1, &message(0, seqn, 100)).and_then(|()| caller.flush(1))));
            assert_eq!(caller.receive(1), Err(LinkError::Closed));
        };
        relayed(fate, sender, |caller| {
            (0..victim + copies / 2).for_each(|seqn| caller.expect(0, &message(0, seqn, 100)));
            let failure = caller.receive(0).unwrap_err();
            assert!(matches!(&failure, LinkError::Lost(what) if what.contains(error)), "{failure}");
        });
    }
}

/// D8, D10.
#[test]
fn lost_greetings_and_lost_credit_are_made_good() {
    let fate = |purpose, nth| match purpose {
        HELLO | WELCOME if nth < 2 => 0,
        STATUS if nth < 4 => 0,
        DATA => 1,
        _ => 2,
    };
    // Small datagrams use up the credit in few bytes, which spares the relay's own socket.
    let sender = |caller: &mut Caller| {
        for seqn in 0..1200 {
            caller.post(1, &message(0, seqn, 8));
            std::thread::yield_now();
        }
    };
    relayed(fate, sender, |caller| (0..1200).for_each(|seqn| caller.expect(0, &message(0, seqn, 8))));
}

/// D11.
#[test]
fn the_goodbye_shows_a_lost_last_datagram() {
    relayed(
        |purpose, _| usize::from(purpose != DATA) + usize::from(purpose == GOODBYE),
        |caller| caller.post(1, &message(0, 0, 8)),
        |caller| assert!(matches!(caller.receive(0), Err(LinkError::Lost(_)))),
    );
}

/// D11.
#[test]
fn a_rank_that_ends_without_a_goodbye_is_noticed() {
    let network = cluster(&[Cpu; 2], true);
    let other = Network { local: 1, ..network.clone() };
    let other = std::thread::spawn(move || Caller::start(udp::listen, &other).post(0, &message(1, 0, 8)));
    let mut caller = Caller::start(udp::listen, &network);
    other.join().unwrap();
    caller.expect(1, &message(1, 0, 8));
    assert_eq!(caller.receive(1), Err(LinkError::Closed));
}

/// D7, D10.
#[test]
fn many_ranks_at_once_do_not_overflow_one() {
    run(udp::listen, &cluster(&[Cpu; 20], true), |rank, caller| {
        if rank > 0 {
            return caller.post(0, &message(rank, 0, 2 << 20));
        }
        std::thread::sleep(Duration::from_millis(200));
        (1..20).for_each(|sender| caller.expect(sender, &message(sender, 0, 2 << 20)));
    });
}

/// Runs two ranks through a relay. `fate` says how many copies to pass on of the nth datagram of a purpose.
fn relayed(
    fate: impl Fn(u8, usize) -> usize + Sync,
    first: impl Fn(&mut Caller) + Sync,
    second: impl Fn(&mut Caller) + Sync,
) {
    let all = cluster(&[Cpu; 4], true);
    let views = [[0, 3], [2, 1]].map(|entries| entries.map(|entry| all.members[entry]).to_vec());
    // Each socket plays one rank to the other.
    let sockets = [0, 1].map(|rank| UdpSocket::bind(all.members[2 + rank].address).unwrap());
    for socket in &sockets {
        socket.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        SockRef::from(socket).set_recv_buffer_size(2 << 20).unwrap();
    }
    let done = AtomicBool::new(false);
    let relay = |from: usize| {
        let (mut datagram, mut seen) = ([0; 4096], [0; 256]);
        while !done.load(Ordering::Relaxed) {
            let Ok(len) = sockets[1 - from].recv(&mut datagram) else { continue };
            let nth = &mut seen[usize::from(datagram[0])];
            for _ in 0..fate(datagram[0], *nth) {
                sockets[from].send_to(&datagram[..len], all.members[1 - from].address).unwrap();
            }
            *nth += 1;
        }
    };
    let rank = |local: usize| {
        let mut caller =
            Caller::start(udp::listen, &Network { local, members: views[local].clone(), ..all.clone() });
        if local == 0 {
            first(&mut caller)
        } else {
            second(&mut caller)
        }
        caller.0.close(PATIENCE);
    };
    std::thread::scope(|scope| {
        let _relays = [0, 1].map(|from| scope.spawn(move || relay(from)));
        let results = [0, 1].map(|local| scope.spawn(move || rank(local))).map(|rank| rank.join());
        done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
}
