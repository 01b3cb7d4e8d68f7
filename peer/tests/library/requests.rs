//! Calls that run in the background, and calls that could block one another.

use std::thread::sleep;
use std::time::{Duration, Instant};

use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{ErrorKind, Family, op};

use crate::rig::*;

#[test]
fn a_request_says_whether_it_is_over_and_how_long_it_took() {
    for [first, second] in each_transport(2).map(|cluster| pair(&cluster)) {
        let start = Instant::now();
        let request = first.start(op::recv(vec![0i32], 1, 0));
        assert!(!request.test() && !request.wait_for(NAP));
        assert!(start.elapsed() >= NAP);
        assert_eq!(request.duration(), None);
        second.send([5], 0, 0).unwrap();
        assert!(promptly(|| request.wait_for(Duration::MAX)) && request.test());
        let duration = request.duration().unwrap();
        assert!((NAP..=start.elapsed()).contains(&duration));
        let finished = request.wait().unwrap();
        assert_eq!((finished.output, finished.duration), (vec![5], duration));
    }
}

#[test]
fn requests_finish_while_nobody_waits() {
    for ranks in each_setup(3).map(|cluster| join_all(&cluster)) {
        let start = |rank: usize| ranks[rank].start(op::allreduce_in_place(input::<f32>(rank, 600_000), Sum));
        for request in [0, 1, 2].map(start) {
            eventually(|| request.duration().is_some());
            same(&request.wait().unwrap().output, &sum(0..3, 600_000));
        }
    }
}

#[test]
fn requests_finish_between_calls_that_never_wait() {
    let [first, second] = pair(&cluster(2, TransportKind::Shm, Family::Tuned));
    let request = first.start(op::recv([0i32], 1, 0));
    second.send([5], 0, 0).unwrap();
    promptly(|| {
        while request.duration().is_none() {
            first.nop().unwrap();
        }
    });
    assert_eq!(request.wait().unwrap().output, [5]);
}

#[test]
fn a_thousand_requests_take_effect_in_the_order_issued() {
    run(each_setup(2), |world| {
        let (rank, peer) = (world.rank() as i32, 1 - world.rank());
        let mut requests = Vec::new();
        for turn in 0..334 {
            let len = if turn % 50 == 0 { 3000 } else { 2 };
            requests.push((
                world.start(op::recv(vec![0; len], peer, turn as u32)),
                world.start(op::send(vec![turn + rank; len], peer, turn as u32)),
                world.start(op::allreduce_in_place([turn * rank], Sum)),
            ));
        }
        for (turn, (recv, send, allreduce)) in requests.into_iter().enumerate().rev() {
            let turn = turn as i32;
            assert_eq!(allreduce.wait().unwrap().output, [turn]);
            assert!(recv.wait().unwrap().output.iter().all(|&value| value == turn + 1 - rank));
            send.wait().unwrap();
        }
    });
}

#[test]
fn a_blocking_call_comes_after_the_requests_before_it() {
    run(each_setup(2), |world| {
        let mut last = [world.rank() as i32];
        let earlier = world.start(op::bcast(input::<i32>(world.rank(), 400_000), 0));
        world.bcast(&mut last, 1).unwrap();
        assert!(earlier.duration().is_some());
        same(&earlier.wait().unwrap().output, &input(0, 400_000));
        assert_eq!(last, [1]);
    });
}

#[test]
fn both_ranks_may_send_64_mib_first() {
    const COUNT: usize = 8 << 20;
    let inputs = [0, 1].map(|rank| input::<i64>(rank, COUNT));
    run(each_transport(2), |world| {
        let (peer, mut output) = (1 - world.rank(), vec![0; COUNT]);
        world.send(&inputs[world.rank()], peer, 0).unwrap();
        world.recv(&mut output, peer, 0).unwrap();
        same(&output, &inputs[peer]);
    });
}

#[test]
fn both_ranks_may_send_a_shared_buffer_first() {
    run([cluster(2, TransportKind::Shm, Family::Tuned)], |world| {
        let (peer, mut buffer) = (1 - world.rank(), world.shared_buffer::<i32>(1 << 20).unwrap());
        buffer.copy_from_slice(&input(world.rank(), 1 << 20));
        world.send(&buffer, peer, 0).unwrap();
        world.recv(&mut buffer, peer, 0).unwrap();
        same(&buffer, &input(peer, 1 << 20));
    });
}

#[test]
fn a_sleeping_thread_wakes_when_another_takes_its_message_off_the_link() {
    for ranks in each_transport(2).map(|cluster| pair(&cluster)) {
        let others = ranks.each_ref().map(|world| world.subset(&[0, 1]).unwrap());
        // This request reads the link all along, and never gets anything.
        let idle = others[0].start(op::recv([0i32], 1, 0));
        for turn in 0..10 {
            std::thread::scope(|scope| {
                let sleeper = scope.spawn(|| {
                    let mut value = [-1];
                    promptly(|| ranks[0].recv(&mut value, 1, 0)).unwrap();
                    assert_eq!(value, [turn]);
                });
                sleep(NAP / 3);
                ranks[1].send([turn], 0, 0).unwrap();
                while !sleeper.is_finished() {
                    assert!(!idle.test());
                }
            });
        }
    }
}

#[test]
fn a_failed_request_hands_back_its_buffers() {
    for [first, second] in each_transport(2).map(|cluster| pair(&cluster)) {
        let failed = first.start(op::allreduce(vec![1, 2], vec![3], Sum)).wait().unwrap_err();
        assert_eq!(
            (failed.error.kind(), failed.input, failed.output),
            (ErrorKind::Invalid, vec![1, 2], vec![3])
        );

        let requests = [4, 5].map(|value| first.start(op::allreduce(vec![value], vec![0], Sum)));
        drop(second);
        for (request, value) in requests.into_iter().zip([4, 5]) {
            let failed = promptly(|| request.wait()).unwrap_err();
            assert_eq!((failed.error.kind(), failed.input), (ErrorKind::PeerLost, vec![value]));
        }
    }
}
