//! Sources and sinks (C2).

use std::thread::sleep;
use std::time::Duration;

use accl_peer::ErrorKind::TimedOut;
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Streamed, op};

use crate::rig::*;

#[test]
fn the_reader_learns_the_sender_and_senders_are_not_mixed() {
    run(each_setup(3), |world| {
        // The reader is told world ranks, whichever communicator was used.
        let reversed = world.subset(&[2, 1, 0]).unwrap();
        if world.rank() > 0 {
            for part in input::<i32>(world.rank(), 1001).chunks(333) {
                reversed.stream_put(part, 2, 9).unwrap();
            }
            return world.stream_put([world.rank() as i64], 0, 0).unwrap();
        }
        let mut senders = [(); 2].map(|()| {
            let mut whole = blank::<i32>(1001);
            let sender = world.stream(9).read(&mut whole).unwrap();
            same(&whole, &input(sender, 1001));
            let chunk = world.stream(0).next_chunk(PATIENCE).unwrap().unwrap();
            assert_eq!(chunk.bytes, (chunk.sender as i64).to_le_bytes());
            sender
        });
        senders.sort_unstable();
        assert_eq!(senders, [1, 2]);
        assert_eq!(world.stream(9).next_chunk(Duration::ZERO).unwrap(), None);
    });
}

#[test]
fn calls_take_from_sources_and_add_to_sinks() {
    run(each_setup(2), |world| {
        for count in [3, 20_001] {
            let (rank, stream) = (world.rank(), |id| Streamed::<f32>::new(id, count));
            let expect = |id, sender, expected: Vec<f32>| {
                let mut values = blank(count);
                assert_eq!(world.stream(id).read(&mut values).unwrap(), sender);
                same(&values, &expected);
            };
            let write = |seed| world.stream(1).write(&input::<f32>(seed, count)).unwrap();
            if rank == 0 {
                [5, 6, 7].into_iter().for_each(write);
                world.send(stream(1), 1, 4).unwrap();
                world.stream_put(stream(1), 1, 3).unwrap();
                world.copy(stream(1), stream(2)).unwrap();
                expect(2, 0, input(7, count));
            } else {
                world.recv(stream(2), 0, 4).unwrap();
                expect(2, 0, input(5, count));
                expect(3, 0, input(6, count));
            }
            write(rank);
            world.reduce(stream(1), stream(4), 1, Sum).unwrap();
            if rank == 1 {
                expect(4, 1, sum(0..2, count));
            }
            assert_eq!(world.stream(4).next_chunk(Duration::ZERO).unwrap(), None);
        }
    });
}

#[test]
fn calls_wait_for_their_source_in_the_order_issued() {
    for [first, second] in each_transport(2).map(|cluster| pair(&cluster)) {
        let send = first.start(op::send(Streamed::<i32>::new(0, 3), 1, 0));
        let copy = first.start(op::copy(Streamed::<i32>::new(0, 1), [0]));
        first.stream(0).write(&[1, 2]).unwrap();
        assert!(!copy.wait_for(NAP) && !send.test());
        sleep(NAP);
        first.stream(0).write(&[3, 4]).unwrap();
        assert_eq!(promptly(|| second.start(op::recv([0; 3], 0, 0)).wait()).unwrap().output, [1, 2, 3]);
        assert_eq!(copy.wait().unwrap().output, [4]);
    }
}

#[test]
fn stream_data_passes_messages_that_nobody_has_asked_for() {
    run(each_transport(2), |world| {
        let mut buffer = input::<i32>(world.rank(), 2 << 20);
        if world.rank() == 0 {
            sleep(NAP);
            world.send(&buffer, 1, 0).unwrap();
            world.stream_put([77], 1, 0).unwrap();
        } else {
            let mut value = [0];
            promptly(|| world.stream(0).read(&mut value)).unwrap();
            assert_eq!(value, [77]);
            world.recv(&mut buffer, 0, 0).unwrap();
            same(&buffer, &input(0, 2 << 20));
        }
    });
}

#[test]
fn a_timeout_on_a_stream_loses_nothing() {
    let [first, second] = impatient_pair(TransportKind::Shm);
    let mut values = [0; 2];
    second.stream_put([1], 0, 5).unwrap();
    fails(first.stream(5).read(&mut values), TimedOut, &["rank 0: stream 5", "8 bytes"]);
    second.stream_put([2], 0, 5).unwrap();
    assert_eq!((first.stream(5).read(&mut values).unwrap(), values), (1, [1, 2]));
    fails(first.send(Streamed::<i32>::new(6, 2), 1, 0), TimedOut, &["8 bytes to be written to stream 6"]);
}

#[test]
fn a_read_keeps_the_deadline_that_was_set() {
    let [first, _second] = pair(&cluster(2, TransportKind::Shm, accl_peer::Family::Tuned));
    first.set_timeout(SHORT);
    fails(promptly(|| first.stream(5).read(&mut [0])), TimedOut, &["timed out after 200ms"]);
}
