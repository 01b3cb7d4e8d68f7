//! The end of a rank.

use std::sync::Mutex;
use std::thread::sleep;

use accl_peer::ErrorKind::{Closed, Invalid, PeerLost};
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Family, interruptible, op};

use crate::rig::*;

#[test]
fn the_last_message_outlives_its_sender() {
    for count in [1, 100_000] {
        run(each_transport(2), |world| {
            let mut buffer = input::<i32>(world.rank(), count);
            if world.rank() == 0 {
                return world.send(&buffer, 1, 0).unwrap();
            }
            // Input that the closing rank never reads must not cost it its output. It may be gone already.
            let _ = world.subset(&[0, 1]).unwrap().send([1], 0, 0);
            sleep(NAP);
            world.recv(&mut buffer, 0, 0).unwrap();
            same(&buffer, &input(0, count));
        });
    }
}

/// X8: rank 1 waits long enough to tell rank 0, which is gone or going.
#[test]
fn the_last_message_outlives_notices_to_its_sender() {
    side_by_side(each_transport(3), |cluster| {
        side_by_side(join_all(&cluster), |world| match world.rank() {
            0 => world.send(input::<i32>(0, 20_000), 1, 0).unwrap(),
            1 => {
                let mut buffer = blank::<i32>(20_000);
                world.recv(&mut [0], 2, 0).unwrap();
                world.recv(&mut buffer, 0, 0).unwrap();
                same(&buffer, &input(0, 20_000));
                assert_eq!(world.stream(0).next_chunk(NAP).unwrap(), None);
            }
            _ => {
                sleep(50 * NAP);
                world.send([1], 1, 0).unwrap();
            }
        });
    });
}

#[test]
fn a_dropped_receive_does_not_fail_a_root_that_listens_as_it_closes() {
    let [root, second, _third] = join_all(&cluster(3, TransportKind::Shm, Family::Tuned)).try_into().unwrap();
    drop(root.start(op::recv([0], 1, 0)));
    root.bcast(&mut [1], 0).unwrap();
    // The hook runs only in a wait, so rank 1 leaves while the root listens.
    static LEAVING: Mutex<Option<Communicator>> = Mutex::new(None);
    *LEAVING.lock().unwrap() = Some(second);
    let leave = || {
        let second = LEAVING.lock().unwrap().take();
        drop(second);
        false
    };
    interruptible(leave, || root.close()).unwrap();
}

#[test]
fn closing_waits_for_dropped_sends_but_not_for_receives() {
    run(each_setup(2), |world| {
        if world.rank() == 0 {
            let unanswered = world.start(op::recv([0], 0, 0));
            (0..3).for_each(|seed| drop(world.start(op::send(input::<i32>(seed, 1 << 20), 1, 0))));
            promptly(|| world.close()).unwrap();
            fails(unanswered.wait(), Closed, &["this rank has been closed"]);
        } else {
            sleep(NAP);
            for seed in 0..3 {
                same(
                    &world.start(op::recv(vec![0; 1 << 20], 0, 0)).wait().unwrap().output,
                    &input(seed, 1 << 20),
                );
            }
        }
    });
}

#[test]
fn closing_reports_the_failure_of_a_dropped_request() {
    for [first, second] in each_transport(2).map(|cluster| pair(&cluster)) {
        drop(first.start(op::barrier()));
        drop(second.start(op::send([1], 2, 0)));
        fails(second.close(), Invalid, &["there is no rank 2"]);
        fails(first.close(), PeerLost, &["rank 0: barrier"]);
    }
}

#[test]
fn closing_ends_the_waits_of_other_threads() {
    for [first, _second] in each_transport(2).map(|cluster| pair(&cluster)) {
        std::thread::scope(|scope| {
            scope.spawn(|| fails(promptly(|| first.recv(&mut [0], 1, 0)), Closed, &["recv"]));
            scope.spawn(|| fails(promptly(|| first.stream(0).read(&mut [0])), Closed, &["stream 0"]));
            sleep(NAP);
            first.clone().close().unwrap();
        });
        fails(first.barrier(), Closed, &[]);
        fails(first.start(op::barrier()).wait(), Closed, &[]);
        first.close().unwrap();
    }
}
