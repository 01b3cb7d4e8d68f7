//! UDP messages from an FPGA that are too long for their datagrams' order to be checked (U4).

use std::net::UdpSocket;

use accl_peer::ErrorKind::{PeerLost, Refused};
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Call, Communicator, DType, Fault, Op};

use crate::fpga::{message, with_fpgas};
use crate::rig::*;

/// The most i32 in a message of which only one datagram after the first is full.
const SAFE: usize = 3040;

const WAYS_OUT: [&str; 2] = ["max_segment_size of at most 12160", "ordered_network = true"];

#[test]
fn only_calls_that_bring_a_long_message_are_refused() {
    let cluster = large_buffers();
    let fault = |op, count, root| {
        let mut call = Call::new(op, count, DType::I32);
        (call.peer, call.root) = (1, root);
        cluster.check(0, &call).err().map(|error| error.refusal().unwrap().fault)
    };
    for (op, blocks) in
        [(Op::Recv, 1), (Op::Bcast, 1), (Op::Scatter, 1), (Op::Allgather, 1), (Op::Allreduce, 2)]
    {
        assert_eq!(fault(op, blocks * SAFE, 1), None, "{op}");
        assert_eq!(fault(op, blocks * (SAFE + 1), 1), Some(Fault::U4), "{op}");
    }
    for (op, root) in [(Op::Send, 0), (Op::Bcast, 0), (Op::Gather, 1), (Op::Reduce, 1)] {
        assert_eq!(fault(op, 2 * SAFE, root), None, "{op}");
    }
    let error = fails(start(&cluster).0.recv(&mut vec![0; 4096], 1, 5), Refused, &WAYS_OUT);
    assert_eq!(error.refusal().unwrap().safe_count, Some(SAFE));
}

#[test]
fn both_ways_out_work() {
    let data = input::<i32>(1, 4096);
    let mut ordered = large_buffers();
    ordered.ordered_network = true;
    let mut segmented = large_buffers();
    segmented.ranks[0].max_segment_size = 4 * SAFE;
    for (cluster, segment) in [(ordered, 4096), (segmented, SAFE)] {
        let (world, fpga) = start(&cluster);
        for (seqn, payload) in (0..).zip(data.chunks(segment)) {
            for datagram in message(1, seqn, 5, payload).chunks(4096) {
                fpga.send(datagram).unwrap();
            }
        }
        let mut output = blank::<i32>(4096);
        world.recv(&mut output, 1, 5).unwrap();
        same(&output, &data);
    }
}

/// D4.
#[test]
fn every_swap_within_the_longest_safe_message_is_noticed() {
    let bytes = message(1, 0, 5, &input::<i32>(1, SAFE));
    for order in [[0, 2, 1], [1, 0, 2], [2, 1, 0]] {
        let (world, fpga) = start(&large_buffers());
        for index in order {
            fpga.send(bytes.chunks(4096).nth(index).unwrap()).unwrap();
        }
        let error = world.recv(&mut vec![0; SAFE], 1, 5).unwrap_err();
        assert!(error.to_string().contains("datagram"), "{error}");
    }
}

/// No call foresees a message for a stream, or one that is longer than the cluster's segments.
#[test]
fn a_long_message_that_no_call_foresaw_is_not_delivered() {
    for to_stream in [false, true] {
        let mut cluster = large_buffers();
        cluster.ranks[0].max_segment_size = 1024;
        let (world, fpga) = start(&cluster);
        let mut bytes = message(1, 0, 0, &input::<i32>(1, 4096));
        bytes[16] = if to_stream { 9 } else { 0 };
        for index in [0, 2, 1, 3, 4] {
            fpga.send(bytes.chunks(4096).nth(index).unwrap()).unwrap();
        }
        let outcome = match to_stream {
            true => world.stream(0).next_chunk(PATIENCE).map(drop),
            false => world.recv(&mut vec![0; 4096], 1, 0).map(drop),
        };
        fails(outcome, PeerLost, &WAYS_OUT);
    }
}

fn large_buffers() -> Cluster {
    let mut cluster = with_fpgas(1, TransportKind::Udp);
    (cluster.firmware.rx_buffer_size, cluster.firmware.max_eager_bytes) = (32768, 32768);
    cluster.ranks.iter_mut().for_each(|rank| rank.max_segment_size = 32768);
    cluster
}

fn start(cluster: &Cluster) -> (Communicator, UdpSocket) {
    let fpga = UdpSocket::bind(cluster.ranks[1].address).unwrap();
    fpga.connect(cluster.ranks[0].address).unwrap();
    (accl_peer::join(cluster, 0).unwrap(), fpga)
}
