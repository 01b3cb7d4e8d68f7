//! Who gets a TCP connection, and who does not.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_transports::{Network, tcp};

use crate::rig::{Caller, cluster, message, refusal, wire};
use crate::tcp_fpga::{dial, start};

/// T1.
#[test]
fn an_fpga_may_dial_and_send_before_it_listens() {
    let network = cluster(&[Cpu, Fpga], false);
    let listening = tcp::listen(&network).unwrap();
    let mut theirs = dial(&network, 1);
    theirs.write_all(&wire(&message(1, 0, 8))).unwrap();
    let connecting = std::thread::spawn(|| Caller(listening.connect().unwrap()));
    std::thread::sleep(Duration::from_millis(50));
    let _listener = TcpListener::bind(network.members[1].address).unwrap();
    connecting.join().unwrap().expect(1, &message(1, 0, 8));
}

#[test]
fn an_fpga_that_never_listens_is_named() {
    let network = Network { timeout: Duration::from_millis(200), ..cluster(&[Cpu, Fpga], false) };
    let error = refusal(tcp::listen(&network).unwrap().connect());
    assert!(error.starts_with("rank 1") && error.contains("was not reached within 200ms"), "{error}");
}

/// T3.
#[test]
fn a_connection_from_outside_the_cluster_is_dropped() {
    let wider = cluster(&[Cpu, Fpga, Fpga], false);
    let (mut caller, mut ours) = start(&Network { members: wider.members[..2].to_vec(), ..wider.clone() });
    let mut stranger = dial(&wider, 2);
    stranger.write_all(&wire(&message(1, 0, 99))).unwrap();
    await_drop(&mut caller, &mut stranger);
    ours[0].write_all(&wire(&message(1, 0, 8))).unwrap();
    caller.expect(1, &message(1, 0, 8));
}

/// T3.
#[test]
fn silent_and_garbled_callers_neither_pile_up_nor_keep_a_rank_out() {
    let network = cluster(&[Cpu, Fpga, Fpga], true);
    let (mut caller, _ours) = start(&network);
    let mut silent: Vec<_> = (0..60).map(|_| dial(&network, 1)).collect();
    let mut garbled = dial(&network, 1);
    garbled.write_all(&[b'x'; 100]).unwrap();
    dial(&network, 2).write_all(&wire(&message(2, 0, 8))).unwrap();
    caller.expect(2, &message(2, 0, 8));
    await_drop(&mut caller, &mut garbled);
    silent[..40].iter_mut().for_each(|connection| await_drop(&mut caller, connection));
}

fn await_drop(caller: &mut Caller, connection: &mut TcpStream) {
    connection.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    let dropped = (0..3000).any(|_| {
        caller.0.progress();
        !connection.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    });
    assert!(dropped);
}
