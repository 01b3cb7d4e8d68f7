//! The program's own code panics inside a wait.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{scope, sleep};

use accl_peer::ErrorKind::{Interrupted, PeerLost, System};
use accl_peer::cluster::TransportKind::Shm;
use accl_peer::{Family, Reduction, interruptible, op};

use crate::rig::*;

#[test]
fn a_hook_that_panics_ends_the_call_and_recalls_its_buffer() {
    let [first, second] = pair(&cluster(2, Shm, Family::Tuned));
    let other = first.duplicate().unwrap();
    let mut buffer = first.shared_buffer::<i32>(5000).unwrap();
    let send = || interruptible(|| panic!("the hook"), || first.send(&buffer, 1, 0));
    assert!(catch_unwind(AssertUnwindSafe(send)).is_err());
    buffer.fill(1);
    fails(second.recv(&mut vec![0; 5000], 0, 0), PeerLost, &["one of its calls failed"]);
    fails(promptly(|| first.send([1], 1, 0)), Interrupted, &["failed earlier"]);

    // The progress thread does not take the wait to be still under way.
    let request = other.start(op::recv([0], 0, 0));
    other.start(op::send([1], 0, 0)).wait().unwrap();
    eventually(|| request.duration().is_some());
}

#[test]
fn a_waker_that_panics_harms_neither_a_blocking_call_nor_the_progress_thread() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("the waker");
        }
    }

    let [first, second] = pair(&cluster(2, Shm, Family::Tuned));
    let waker = Waker::from(Arc::new(Panics));
    let mut requests = [0, 1, 2].map(|tag| first.start(op::recv([0], 1, tag)));
    for request in &mut requests {
        assert!(Pin::new(request).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    scope(|scope| {
        scope.spawn(|| first.barrier().unwrap());
        sleep(NAP);
        second.send([0], 0, 0).unwrap();
        sleep(NAP);
        second.barrier().unwrap();
    });
    for tag in [1, 2] {
        second.send([0], 0, tag).unwrap();
        eventually(|| requests[tag as usize].duration().is_some());
    }
}

#[test]
fn a_reduction_that_panics_in_a_request_leaves_the_blocking_call_that_ran_it_alone() {
    let ranks = pair(&cluster(2, Shm, Family::Tuned));
    let panics = Reduction::commutative(|_: i32, _| panic!("the reduction"));
    side_by_side(&ranks, |world| {
        let request = world.duplicate().unwrap().start(op::allreduce_in_place([1], &panics));
        world.barrier().unwrap();
        assert!(matches!(promptly(|| request.wait()).unwrap_err().error.kind(), System | PeerLost));
        world.barrier().unwrap();
    });
}
