//! An interrupt hook may fork, as a Python signal handler does. The child then returns into the wait.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use accl_peer::ErrorKind::Closed;
use accl_peer::{Communicator, Result, interruptible, op, wait_all};

use crate::process::*;
use crate::rig::*;

thread_local! {
    /// What `fork` has returned.
    static FORKED: Cell<Option<libc::pid_t>> = const { Cell::new(None) };
    /// The rank that ends the parent's wait, once the child has gone.
    static PEER: Cell<Option<Communicator>> = const { Cell::new(None) };
    static STATUS: Cell<i32> = const { Cell::new(-1) };
}

fn fork_once() -> bool {
    let Some(peer) = PEER.take() else { return false };
    let mut status = -1;
    // SAFETY: as in `process::fork`, and `status` outlives the call.
    unsafe {
        let pid = libc::fork();
        FORKED.set(Some(pid));
        if pid == 0 {
            libc::alarm(10);
            return false;
        }
        libc::waitpid(pid, &mut status, 0);
    }
    STATUS.set(status);
    peer.send([7], 0, 0).unwrap();
    peer.stream_put([7], 0, 0).unwrap();
    drop(peer.start(op::barrier()));
    false
}

#[test]
fn the_child_ends_the_wait_with_closed_and_the_parent_goes_on() {
    let waits: [fn(Communicator) -> Result<()>; 8] = [
        |world| world.recv(&mut [0], 1, 0).map(drop),
        |world| world.sendrecv([1], (1, 0), &mut [0], (1, 0)).map(drop),
        |world| world.probe(1, 0).map(drop),
        |world| world.stream(0).read(&mut [0]).map(drop),
        |world| world.stream(0).next_chunk(PATIENCE).map(drop),
        |world| {
            let request = world.start(op::recv([0], 1, 0));
            assert!(request.wait_for(PATIENCE));
            request.wait().map(drop).map_err(Into::into)
        },
        |world| {
            let request = world.start(op::recv([0], 1, 0));
            wait_all(&[&request]);
            request.wait().map(drop).map_err(Into::into)
        },
        |world| {
            drop(world.start(op::barrier()));
            world.close()
        },
    ];
    alone(|| {
        for (index, wait) in waits.into_iter().enumerate() {
            for cluster in clusters(2).take(2) {
                let [first, second] = pair(&cluster);
                PEER.set(Some(second.clone()));
                let outcome =
                    catch_unwind(AssertUnwindSafe(|| interruptible(fork_once, || wait(first.clone()))));
                if FORKED.take() == Some(0) {
                    let is_closed = matches!(outcome, Ok(Err(error)) if error.kind() == Closed);
                    // SAFETY: it only ends the child.
                    unsafe { libc::_exit(i32::from(!is_closed)) };
                }
                assert_eq!(STATUS.replace(-1), 0, "the child of wait {index}");
                outcome.unwrap().unwrap();
                // The barrier that ends the last wait must end for the others too.
                drop(first.start(op::barrier()));
                side_by_side([first, second], drop);
            }
        }
    });
}
