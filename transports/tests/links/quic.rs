//! What is particular to `quic`: credentials, strangers, and peers that pause.

use std::net::UdpSocket;
use std::sync::LazyLock;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_transports::quic::{self, Credentials};
use accl_transports::{Listening, Network, StartError};

use crate::rig::{Caller, PATIENCE, cluster, message, refusal, run};

static OURS: LazyLock<Credentials> = LazyLock::new(fresh);

pub fn listen(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    quic::listen(network, &OURS)
}

/// K5.
#[test]
fn ranks_with_other_credentials_both_say_so() {
    let (network, began) = (cluster(&[Cpu; 2], true), Instant::now());
    scope(|scope| {
        for local in 0..2 {
            let network = Network { local, ..network.clone() };
            scope.spawn(move || {
                let error = refusal(quic::listen(&network, &fresh()).unwrap().connect());
                assert!(error.starts_with(&format!("rank {}", 1 - local)), "{error}");
                assert!(error.contains("it has other credentials"), "{error}");
            });
        }
    });
    assert!(began.elapsed() < PATIENCE / 2);
}

/// K3, K5.
#[test]
fn strangers_do_not_keep_a_late_rank_out() {
    for late in 0..2 {
        let network = Network { local: late, ..cluster(&[Cpu; 2], true) };
        let early = Network { local: 1 - late, ..network.clone() };
        let listening = listen(&early).unwrap();
        scope(|scope| {
            scope.spawn(|| exchange(Caller(listening.connect().unwrap()), late));
            let [own, target] = [late, 1 - late].map(|rank| network.members[rank].address);
            send_junk(&UdpSocket::bind((own.ip(), 0)).unwrap(), &early);
            send_junk(&UdpSocket::bind(own).unwrap(), &early);

            // From another port, it is never answered.
            let brief = Network { timeout: Duration::from_millis(90), ..network.clone() };
            let mut elsewhere = Network { local: 1, ..brief.clone() };
            elsewhere.members = vec![early.members[1 - late], cluster(&[Cpu], true).members[0]];
            let error = refusal(quic::listen(&elsewhere, &fresh()).unwrap().connect());
            assert!(error.contains(&target.to_string()) && error.contains("did not answer"), "{error}");

            // From the late rank's own, it is refused.
            let visit = |_| refusal(quic::listen(&brief, &fresh()).unwrap().connect());
            assert!((0..300).map(visit).any(|error| error.contains("other credentials")));
            exchange(Caller::start(listen, &network), 1 - late);
        });
    }
}

/// K8: neither acknowledgements nor answers to pings come for a while.
#[test]
fn a_rank_that_pauses_keeps_its_link() {
    run(listen, &cluster(&[Cpu; 2], true), |rank, caller| {
        if rank == 0 {
            caller.post(1, &message(0, 0, 3 << 20));
            return caller.expect(1, &message(1, 0, 10));
        }
        sleep(Duration::from_millis(1500));
        caller.expect(0, &message(0, 0, 3 << 20));
        caller.post(0, &message(1, 0, 10));
    });
}

/// K10, with nothing to keep a rank from starting the next round while another is in the last.
#[test]
fn rounds_on_the_same_ports_lose_no_final_message() {
    let network = cluster(&[Cpu; 3], true);
    scope(|scope| {
        for local in 0..3 {
            let network = Network { local, ..network.clone() };
            scope.spawn(move || {
                for round in 0..200 {
                    let (mut caller, last) = (Caller::start(listen, &network), round % 3);
                    let word = message(last, round, 100 * round);
                    if local == last {
                        (0..3).filter(|&node| node != local).for_each(|node| caller.post(node, &word));
                    } else {
                        caller.expect(last, &word);
                        assert_eq!(caller.receive(last), Err(LinkError::Closed));
                    }
                    caller.0.close(PATIENCE);
                }
            });
        }
    });
}

#[test]
fn an_fpga_is_refused() {
    let error = refusal(listen(&cluster(&[Cpu, Fpga], false)));
    assert!(error.starts_with("rank 1") && error.contains("CPU ranks only"), "{error}");
}

fn fresh() -> Credentials {
    Credentials::parse(Credentials::generate().unwrap().as_bytes()).unwrap()
}

fn exchange(mut caller: Caller, other: usize) {
    caller.post(other, &message(1 - other, 0, 5000));
    caller.expect(other, &message(other, 0, 5000));
    caller.0.close(PATIENCE);
}

/// Datagrams of every size class, of which half begin as QUIC's first packet does.
fn send_junk(socket: &UdpSocket, to: &Network) {
    let mut rng = fastrand::Rng::with_seed(9);
    for (index, len) in [0, 1, 20, 64, 1199, 1200, 9000].repeat(20).into_iter().enumerate() {
        let mut junk = vec![0; len];
        rng.fill(&mut junk);
        if index % 2 == 0 && len >= 20 {
            junk[..6].copy_from_slice(&[0xc0, 0, 0, 0, 1, 8]);
            junk[14..18].copy_from_slice(&[0, 0, 0x44, 0]);
        }
        socket.send_to(&junk, to.members[to.local].address).unwrap();
    }
}
