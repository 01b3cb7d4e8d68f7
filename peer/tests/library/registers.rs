//! What a program that stands in for an FPGA can change between calls.

use std::time::Duration;

use accl_peer::ErrorKind::{Closed, Invalid, Mismatch};
use accl_peer::cluster::{Firmware, TransportKind};
use accl_peer::{Family, Sequence, SubsetOptions, op};

use crate::rig::*;

/// E2, E3, H5: 1200 bytes in pieces of 512, each cut at 256, are five messages.
#[test]
fn later_settings_and_sequence_numbers_are_used() {
    let firmware = Firmware { rx_buffer_size: 512, max_eager_bytes: 4096, ..Firmware::default() };
    let [first, second] = pair(&cluster(2, TransportKind::Tcp, Family::Firmware));
    for world in [&first, &second] {
        world.set_firmware(&firmware, &[256; 2]).unwrap();
        world.set_sequences(&[Sequence { inbound: u32::MAX, outbound: u32::MAX }; 2]).unwrap();
    }
    let receive = second.start(op::recv(blank::<i32>(300), 0, 0));
    fails(second.set_firmware(&firmware, &[256; 2]), Invalid, &["a call is under way"]);
    first.run(op::send(input::<i32>(0, 300), 1, 0)).unwrap();
    same(&receive.wait().unwrap().output, &input(0, 300));
    assert_eq!((first.sequences()[1].outbound, second.sequences()[0].inbound), (4, 4));

    fails(first.set_firmware(&firmware, &[256, 0]), Invalid, &["max_segment_size (0)"]);
    fails(first.set_sequences(&[]), Invalid, &["0 entries for 2 ranks"]);
}

#[test]
fn a_stated_generation_outlives_an_abandoned_communicator() {
    let [first, second] = pair(&cluster(2, TransportKind::Auto, Family::Tuned));
    let options = SubsetOptions::default().generation(7);
    let stuck = first.subset_with(&[0, 1], options).unwrap();
    std::thread::scope(|scope| {
        let receive = scope.spawn(|| stuck.run(op::recv(&mut [0i32], 1, 0)));
        stuck.abandon();
        fails(promptly(|| receive.join().unwrap()), Closed, &["abandoned"]);
    });
    let [first, second] = [first, second].map(|world| world.subset_with(&[0, 1], options).unwrap());
    second.run(op::send([5i32], 0, 0)).unwrap();
    assert_eq!(first.start(op::recv([0i32], 1, 0)).wait().unwrap().output, [5]);
}

/// X8.
#[test]
fn a_stated_generation_outlives_a_failed_communicator() {
    let ranks = pair(&cluster(2, TransportKind::Auto, Family::Tuned));
    let options = SubsetOptions::default().generation(7);
    let fresh = || ranks.each_ref().map(|world| world.subset_with(&[0, 1], options).unwrap());
    let [first, second] = fresh();
    first.send([1], 1, 0).unwrap();
    fails(second.recv(&mut [0; 2], 0, 0), Mismatch, &["count: 2 here"]);
    drop((first, second));

    let [first, second] = fresh();
    let receive = first.start(op::recv([0], 1, 0));
    assert!(!receive.wait_for(NAP), "the earlier failure has ended it");
    second.send([5], 0, 0).unwrap();
    assert_eq!(receive.wait().unwrap().output, [5]);
}

#[test]
fn streams_are_ready_in_the_order_of_their_messages() {
    let [first, second] = pair(&cluster(2, TransportKind::Auto, Family::Tuned));
    assert!(second.ready_stream(Duration::ZERO).unwrap().is_none());
    for id in [9, 2, 9] {
        first.run(op::stream_put([i32::from(id)], 1, id)).unwrap();
    }
    for id in [9, 2, 9] {
        let stream = second.ready_stream(Duration::from_secs(60)).unwrap().unwrap();
        let chunk = stream.next_chunk(Duration::ZERO).unwrap().unwrap();
        assert_eq!((stream.id(), chunk.bytes), (id, vec![id, 0, 0, 0]));
    }
}
