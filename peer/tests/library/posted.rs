//! Receives that are posted long before their send, or whose send never comes.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use accl_peer::ErrorKind::{Cancelled, PeerLost, TimedOut};
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind::{Shm, Tcp};
use accl_peer::{ANY_SOURCE, Communicator, Family, Streamed, op, wait_all, wait_any};
use tokio::runtime::Builder;

use crate::rig::*;

/// More elements than a posted receive reads past by itself.
const BACKLOG: usize = 10 << 20;

#[test]
fn only_a_wait_has_a_deadline() {
    side_by_side(each_setup(2), |cluster| {
        let [first, second] = hasty(pair(&cluster));
        let [idle, polled, limited] = [0, 1, 2].map(|tag| first.start(op::recv([0], 1, tag)));
        let other = first.duplicate().unwrap();
        let barrier = other.start(op::barrier());
        for _ in 0..15 {
            assert!(!polled.test() && !barrier.test() && !polled.wait_for(NAP));
        }
        assert!(!limited.wait_for(2 * SHORT));
        [&first, &second].into_iter().for_each(|world| world.set_timeout(PATIENCE));
        (0..3).for_each(|tag| second.send([tag], 0, tag).unwrap());
        assert_eq!([idle, polled, limited].map(|request| request.wait().unwrap().output), [[0u32], [1], [2]]);
        second.duplicate().unwrap().barrier().unwrap();
        barrier.wait().unwrap();
    });
}

#[test]
fn deadlines_run_side_by_side() {
    let [first, _second] = hasty(pair(&cluster(2, Shm, Family::Tuned)));
    let silent = || Vec::from_iter((0..50).map(|_| first.duplicate().unwrap().start(op::recv([0], 1, 0))));
    // One after the other, they would take longer than `promptly` allows.
    let requests = silent();
    promptly(|| wait_all(&requests));
    requests.into_iter().for_each(|request| drop(fails(request.wait(), TimedOut, &["after 200ms"])));
    promptly(|| side_by_side(silent(), |request| fails(request.wait(), TimedOut, &["after 200ms"])));
    let runtime = Builder::new_current_thread().build().unwrap();
    for task in Vec::from_iter(silent().into_iter().map(|request| runtime.spawn(request))) {
        fails(promptly(|| runtime.block_on(task).unwrap()), TimedOut, &["after 200ms"]);
    }
}

#[test]
fn a_wait_for_several_goes_on_while_any_of_them_ends() {
    const TURNS: u32 = 50;
    let [first, second] = pair(&cluster(2, Shm, Family::Tuned));
    first.set_timeout(NAP * TURNS * 2 / 3);
    let stop = first.start(op::recv([0], 1, 99));
    scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2 * TURNS {
                sleep(NAP);
                second.send([1], 0, 0).unwrap();
            }
            second.send([2], 0, 99).unwrap();
        });
        for _ in 0..TURNS {
            assert_eq!(wait_any(&[&stop, &first.start(op::recv([0], 1, 0))]), Some(1));
        }
        let mut rest = Vec::from_iter((0..TURNS).map(|_| first.start(op::recv([0], 1, 0))));
        rest.insert(0, stop);
        wait_all(&rest);
        assert_eq!(
            rest.into_iter().map(|request| request.wait().unwrap().output[0]).sum::<i32>(),
            TURNS as i32 + 2
        );
    });
}

#[test]
fn a_call_behind_a_stuck_request_times_out() {
    for cluster in [Family::Tuned, Family::Firmware].map(|family| cluster(2, Shm, family)) {
        let [first, _second] = hasty(pair(&cluster));
        let [other, last] = [(); 2].map(|()| first.duplicate().unwrap());
        let _ahead = [&first, &other].map(|comm| comm.start(op::barrier()));
        fails(promptly(|| first.bcast(&mut [0], 0)), TimedOut, &["barrier"]);
        fails(promptly(|| other.start(op::bcast([0], 0)).wait()), TimedOut, &["barrier"]);
        let _ahead = last.start(op::recv(Streamed::<i32>::new(1, 1), 1, 0));
        fails(promptly(|| last.copy([1], Streamed::<i32>::new(1, 1))), TimedOut, &["recv"]);
    }
}

#[test]
fn a_future_that_is_no_longer_awaited_has_no_deadline() {
    let [first, second] = pair(&cluster(2, Shm, Family::Tuned));
    first.set_timeout(5 * SHORT);
    let mut request = first.start(op::recv([0], 1, 0));
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    assert!(runtime.block_on(async { tokio::time::timeout(NAP, &mut request).await }).is_err());
    sleep(8 * SHORT);
    second.send([4], 0, 0).unwrap();
    assert_eq!(runtime.block_on(request).unwrap().output, [4]);
}

#[test]
fn a_peer_that_closes_fails_only_the_receives_that_it_never_sent_to() {
    for [first, second] in each_transport(2).map(|cluster| pair(&cluster)) {
        let [waited, cancelled, dropped] = [7, 8, 9].map(|tag| first.start(op::recv([0], 1, tag)));
        let any = first.start(op::recv([0], ANY_SOURCE, 6));
        second.send([1, 2], 0, 1).unwrap();
        second.close().unwrap();
        fails(promptly(|| waited.wait()), PeerLost, &["rank 1"]);
        assert!(cancelled.test() && cancelled.cancel() && !any.test());
        drop(dropped);

        let mut values = [0; 2];
        assert_eq!(first.probe(1, 1).unwrap().bytes, 8);
        first.recv(&mut values, ANY_SOURCE, 1).unwrap();
        assert_eq!((values, first.try_probe(ANY_SOURCE, 1).unwrap()), ([1, 2], None));
        first.send([3], 0, 6).unwrap();
        assert_eq!(any.wait().unwrap().output, [3]);
        first.close().unwrap();
    }
}

#[test]
fn a_thread_that_listens_to_any_source_outlasts_the_other_ranks() {
    let [first, second] = pair(&cluster(2, Tcp, Family::Tuned));
    first.nop().unwrap();
    second.close().unwrap();
    scope(|scope| {
        let prober = scope.spawn(|| first.probe(ANY_SOURCE, 1).unwrap().source);
        let listener = scope.spawn(|| first.recv(&mut [0], ANY_SOURCE, 0).unwrap().source);
        sleep(Duration::from_secs(4));
        [0, 1].into_iter().for_each(|tag| first.send([1], 0, tag).unwrap());
        assert_eq!([prober, listener].map(|thread| thread.join().unwrap()), [0, 0]);
    });
}

#[test]
fn a_wait_for_all_ends_once_one_of_its_senders_has_gone() {
    let [first, second, _third] = join_all(&cluster(3, Shm, Family::Tuned)).try_into().unwrap();
    let requests = [1, 2].map(|source| first.start(op::recv([0], source, 0)));
    drop(second);
    promptly(|| wait_all(&requests));
    requests.into_iter().for_each(|request| drop(fails(request.wait(), PeerLost, &["rank 1"])));
}

/// X5.
#[test]
fn posted_requests_hold_a_sender_back_even_while_they_are_polled_between_receives() {
    const MESSAGES: usize = 96;
    for [producer, consumer] in each_transport(2).map(|cluster| pair(&cluster)) {
        let stop = consumer.start(op::recv([0], 0, 99));
        let barrier = consumer.start(op::barrier());
        let message = std::sync::Arc::new(vec![7u8; 1 << 20]);
        let sends = Vec::from_iter((0..MESSAGES).map(|_| producer.start(op::send(message.clone(), 1, 1))));
        let last = producer.start(op::send([1], 1, 99));
        sleep(SHORT);
        let mut received = vec![0u8; 1 << 20];
        for taken in 0..MESSAGES {
            let sent = sends.iter().filter(|send| send.duration().is_some()).count();
            assert!(sent < taken + 64, "{sent} MiB were sent before {taken} were received");
            assert!((!stop.test() || taken > 0) && !barrier.test());
            consumer.recv(&mut received, 0, 1).unwrap();
        }
        assert_eq!(stop.wait().unwrap().output, last.wait().unwrap().input);
        producer.barrier().unwrap();
        barrier.wait().unwrap();
    }
}

/// X5.
#[test]
fn a_receive_that_is_waited_for_or_polled_reads_past_a_backlog() {
    type Find = fn(&Communicator);
    let ways: [Find; 5] = [
        |world| _ = world.start(op::recv([0], 0, 99)).wait().unwrap(),
        |world| _ = world.recv(&mut [0], ANY_SOURCE, 99).unwrap(),
        |world| _ = world.probe(0, 99).unwrap(),
        |world| eventually(|| world.try_probe(0, 99).unwrap().is_some()),
        |world| {
            let request = world.start(op::recv([0], 0, 99));
            eventually(|| request.test());
        },
    ];
    for find in ways {
        run([cluster(2, Shm, Family::Tuned)], |world| {
            if world.rank() == 0 {
                world.send(vec![0; BACKLOG], 1, 1).unwrap();
                return world.send([1], 1, 99).unwrap();
            }
            promptly(|| find(&world));
        });
    }
}

/// X5.
#[test]
fn a_collective_that_is_waited_for_reads_past_a_backlog() {
    run(each_transport(2), |world| {
        if world.rank() == 0 {
            world.send(vec![0; BACKLOG], 1, 1).unwrap();
        }
        promptly(|| world.start(op::barrier()).wait()).unwrap();
    });
}

/// X5.
#[test]
fn a_collective_that_nobody_waits_for_reads_past_a_backlog_before_its_sender_times_out() {
    side_by_side([(Shm, false), (Tcp, false), (Shm, true)], |(transport, is_busy)| {
        let [first, second] = pair(&cluster(2, transport, Family::Tuned));
        [&first, &second].into_iter().for_each(|world| world.set_timeout(Duration::from_secs(8)));
        let backlog = first.start(op::send(vec![7u8; 64 << 20], 1, 1));
        let started = second.start(op::allreduce([2], [0], Sum));
        let mut total = [0];
        scope(|scope| {
            let blocking = scope.spawn(|| first.allreduce([1], &mut total, Sum).unwrap());
            while is_busy && !blocking.is_finished() {
                second.nop().unwrap();
                sleep(Duration::from_micros(200));
            }
        });
        assert_eq!([total, started.wait().unwrap().output], [[3]; 2]);
        let mut received = vec![0u8; 64 << 20];
        second.recv(&mut received, 0, 1).unwrap();
        assert!(received == backlog.wait().unwrap().input);
    });
}

/// X5.
#[test]
fn an_idle_receive_and_an_early_barrier_beside_slow_receives_keep_holding_a_sender_back() {
    let [producer, consumer] = pair(&cluster(2, Shm, Family::Tuned));
    consumer.set_timeout(Duration::from_secs(4));
    let _stop = consumer.start(op::recv([0], 0, 99));
    let message = std::sync::Arc::new(vec![7u8; 1 << 20]);
    let sends = Vec::from_iter((0..64).map(|_| producer.start(op::send(message.clone(), 1, 1))));
    let mut received = vec![0u8; 1 << 20];
    sleep(Duration::from_millis(1500));
    let barrier = consumer.start(op::barrier());
    for taken in 0..sends.len() {
        if taken < 16 {
            sleep(SHORT / 2);
        }
        let sent = sends.iter().filter(|send| send.duration().is_some()).count();
        assert!(sent < taken + 32, "{sent} MiB were sent before {taken} were received");
        consumer.recv(&mut received, 0, 1).unwrap();
    }
    producer.barrier().unwrap();
    barrier.wait().unwrap();
}

#[test]
fn a_read_goes_on_while_its_stream_fills() {
    let [first, second] = pair(&cluster(2, Shm, Family::Tuned));
    first.set_timeout(NAP * 30);
    scope(|scope| {
        scope.spawn(|| first.stream(0).read(&mut [0; 50]).unwrap());
        for _ in 0..50 {
            sleep(NAP);
            second.stream_put([1], 0, 0).unwrap();
        }
    });
}

/// X5. MPI promises that a send ends once its receive is posted, wherever the receiver waits meanwhile.
#[test]
fn a_posted_receive_reads_past_a_backlog_for_a_rank_that_others_wait_for() {
    run([cluster(3, Shm, Family::Tuned)], |world| {
        let start = Instant::now();
        match world.rank() {
            0 => {
                let _backlog = world.start(op::send(vec![0; BACKLOG], 1, 1));
                world.send([1], 1, 99).unwrap();
                world.send([2], 2, 0).unwrap();
            }
            1 => {
                let _posted = world.start(op::recv([0], 0, 99));
                world.recv(&mut [0], 2, 0).unwrap();
                world.recv(&mut vec![0; BACKLOG], 0, 1).unwrap();
            }
            _ => {
                world.recv(&mut [0], 0, 0).unwrap();
                world.send([3], 1, 0).unwrap();
            }
        }
        assert!(start.elapsed() < PATIENCE / 2, "only the last resort helped");
        world.barrier().unwrap();
    });
}

#[test]
fn a_cancelled_receive_leaves_its_message_to_the_next() {
    for [first, second] in each_setup(2).map(|cluster| pair(&cluster)) {
        let [head, kept, queued, last] = [(); 4].map(|()| first.start(op::recv([-1], 1, 0)));
        for request in [queued, head] {
            assert!(request.cancel() && request.test() && request.cancel());
            let failed = request.wait().unwrap_err();
            assert_eq!((failed.error.kind(), failed.output), (Cancelled, [-1]));
        }
        let sends = [1, 2].map(|value| second.start(op::send([value], 0, 0)));
        assert!(!sends[1].cancel() && last.wait_for(PATIENCE) && !last.cancel());
        assert_eq!([kept, last].map(|request| request.wait().unwrap().output), [[1], [2]]);

        let barrier = first.start(op::barrier());
        assert!(!barrier.cancel());
        second.barrier().unwrap();
        barrier.wait().unwrap();
        assert!(first.start(op::recv([0], 1, 0)).cancel());
        first.close().unwrap();
    }
}

#[test]
fn cancelling_ends_the_wait_of_another_thread_and_keeps_the_order_of_streams() {
    let [first, second] = pair(&cluster(2, Tcp, Family::Tuned));
    let [early, middle, late] =
        [0, 1, 2].map(|tag| first.start(op::recv(Streamed::<i32>::new(4, 1), 1, tag)));
    scope(|scope| {
        scope.spawn(|| promptly(|| wait_all(&[&middle])));
        sleep(NAP);
        assert!(middle.cancel());
    });
    [2, 0].into_iter().for_each(|tag| second.send([tag], 0, tag as u32).unwrap());
    wait_all(&[early, late]);
    let mut values = [-1; 2];
    first.stream(4).read(&mut values).unwrap();
    assert_eq!(values, [0, 2]);
}

fn hasty(ranks: [Communicator; 2]) -> [Communicator; 2] {
    ranks.iter().for_each(|world| world.set_timeout(SHORT));
    ranks
}
