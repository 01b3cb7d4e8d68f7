//! A CPU rank beside mock FPGAs, which are sockets that the test reads and writes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use accl_peer::ErrorKind::{Config, Refused, TimedOut};
use accl_peer::Function::Sum;
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Call, Communicator, DType, Family, Fault, Op, RankKind, SubsetOptions, TAG_ANY, op};

use crate::rig::*;

#[test]
fn a_refusal_poisons_and_a_check_does_not() {
    let (world, mut fpgas) = start(&with_fpgas(2, TransportKind::Tcp));
    let error = fails(world.check(&Call::new(Op::Allreduce, 1, DType::I32)), Refused, &["F1", "FPGA rank 1"]);
    assert_eq!(
        error.refusal().map(|refusal| (refusal.fault, refusal.safe_count)),
        Some((Fault::F1, Some(3)))
    );
    world.send([1], 1, 5).unwrap();

    let earlier = world.start(op::recv([0], 1, TAG_ANY));
    assert!(
        fails(world.allreduce_in_place(&mut [0], Sum), Refused, &["F1", "safe count is 3"]).sent_nothing()
    );
    fails(world.send([2], 1, 5), Refused, &["the communicator failed earlier", "F1"]);
    fpgas[0].write_all(&message(1, 0, TAG_ANY, &[9])).unwrap();
    assert_eq!(earlier.wait().unwrap().output, [9]);

    // The FPGA got the first send and nothing else: no greeting, and no stamp (H2).
    world.close().unwrap();
    let [first, second] = [0, 1].map(|index| {
        let mut bytes = Vec::new();
        fpgas[index].read_to_end(&mut bytes).unwrap();
        bytes
    });
    let mut expected = message(0, 0, 5, &[1]);
    expected[20] = 1;
    assert_eq!((first, second), (expected, vec![]));
}

#[test]
fn a_communicator_that_exposes_an_fpga_to_f11_must_be_kept_apart() {
    let mut cluster = with_fpgas(2, TransportKind::Tcp);
    fails(accl_peer::join(&cluster, 1), Config, &["rank 1 is an FPGA"]);
    let (world, _fpgas) = start(&cluster);
    fails(world.subset(&[0, 1]), Refused, &["F11", "FPGA rank 1", "apart in time"]);
    assert_eq!(world.subset_with(&[0, 1], kept_apart()).unwrap().family(), Family::Firmware);
    assert_eq!(world.subset(&[0]).unwrap().family(), Family::Tuned);
    world.send([1], 1, 0).unwrap();

    cluster = with_fpgas(2, TransportKind::Tcp);
    cluster.firmware.fixed_faults.push(Fault::F11);
    start(&cluster).0.subset(&[0, 1]).unwrap();
}

/// M4: the link and `src` name the communicator.
#[test]
fn an_fpga_may_have_different_ranks_in_two_communicators() {
    let (world, mut fpgas) = start(&with_fpgas(2, TransportKind::Tcp));
    let swapped = world.subset_with(&[0, 2, 1], kept_apart()).unwrap();
    fpgas[0].write_all(&[message(2, 0, 0, &[12]), message(1, 0, 0, &[11])].concat()).unwrap();
    fpgas[1].write_all(&[message(2, 0, 0, &[22]), message(1, 0, 0, &[21])].concat()).unwrap();
    let cases = [(&world, 1, 11), (&swapped, 1, 21), (&world, 2, 22), (&swapped, 2, 12)];
    for (communicator, peer, value) in cases {
        assert_eq!(received(communicator, peer), value);
    }
}

/// M4: with equal ranks, only the sequence numbers and the order of calls are left.
#[test]
fn an_fpga_may_have_the_same_rank_in_two_communicators() {
    let (world, mut fpgas) = start(&with_fpgas(2, TransportKind::Tcp));
    let two = world.subset_with(&[0, 1], kept_apart()).unwrap();
    let sent =
        [(0, 10), (1, 11), (0, 20), (2, 12), (1, 21)].map(|(seqn, value)| message(1, seqn, 0, &[value]));
    fpgas[0].write_all(&sent.concat()).unwrap();
    for (communicator, value) in [(&world, 10), (&world, 11), (&world, 12), (&two, 20), (&two, 21)] {
        assert_eq!(received(communicator, 1), value);
    }
}

#[test]
fn a_timeout_names_the_faults_that_no_rank_can_foresee() {
    let mut cluster = with_fpgas(1, TransportKind::Tcp);
    (cluster.timeout, cluster.ranks[1].max_segment_size) = (5 * SHORT, 256);
    let (world, _fpgas) = start(&cluster);
    // Each is four messages for one receive.
    (0..2).for_each(|_| world.send([0; 256], 1, 0).unwrap());
    let words = [
        "rank 0: recv of 1 i32 from rank 1",
        "F7, since receives that span messages have left at least 6 entries",
        "on FPGA rank 1",
        "a full receive pool, if an FPGA holds 16 messages",
    ];
    fails(world.recv(&mut [0], 1, 0), TimedOut, &words);
}

/// A cluster of this rank and then `fpgas` FPGAs, each with a loopback address of its own.
pub fn with_fpgas(fpgas: usize, transport: TransportKind) -> Cluster {
    let mut cluster = cluster(1 + fpgas, transport, Family::Tuned);
    cluster.linger = Duration::ZERO;
    cluster.settle = Duration::ZERO;
    for (entry, last) in cluster.ranks[1..].iter_mut().zip(2..) {
        entry.kind = RankKind::Fpga;
        entry.address.set_ip([127, 0, 0, last].into());
    }
    cluster
}

/// An eager message, laid out by H1.
pub fn message(src: u32, seqn: u32, tag: u32, payload: &[i32]) -> Vec<u8> {
    let mut header = [0; 16];
    header[..4].copy_from_slice(&[size_of_val(payload) as u32, tag, src, seqn]);
    [bytemuck::cast_slice(&header), bytemuck::cast_slice(payload)].concat()
}

pub fn start(cluster: &Cluster) -> (Communicator, Vec<TcpStream>) {
    let listeners: Vec<_> =
        cluster.ranks[1..].iter().map(|fpga| TcpListener::bind(fpga.address).unwrap()).collect();
    let world = accl_peer::join(cluster, 0).unwrap();
    (world, listeners.iter().map(|listener| listener.accept().unwrap().0).collect())
}

fn received(communicator: &Communicator, peer: usize) -> i32 {
    communicator.start(op::recv([0], peer, 0)).wait().unwrap().output[0]
}

fn kept_apart() -> SubsetOptions {
    SubsetOptions::default().kept_apart()
}
