//! Once the other ranks have closed, only another thread can end a wait for any source.

use std::thread::{scope, sleep};
use std::time::Duration;

use accl_peer::ErrorKind::PeerLost;
use accl_peer::cluster::TransportKind::Tcp;
use accl_peer::{ANY_SOURCE, Communicator, Family, Result, op};

use crate::process::*;
use crate::rig::*;

const WAITS: [fn(&Communicator) -> Result<()>; 3] = [
    |world| world.recv(&mut [0], ANY_SOURCE, 0).map(drop),
    |world| world.probe(ANY_SOURCE, 0).map(drop),
    |world| world.start(op::recv([0], ANY_SOURCE, 0)).wait().map(drop).map_err(Into::into),
];

fn last_rank() -> Communicator {
    let [first, second] = pair(&cluster(2, Tcp, Family::Tuned));
    second.close().unwrap();
    first
}

#[test]
fn a_thread_that_has_made_no_call_yet_may_send_late() {
    side_by_side(WAITS, |wait| {
        let world = last_rank();
        scope(|scope| {
            scope.spawn(|| {
                sleep(Duration::from_secs(5));
                world.send([1], 0, 0).unwrap();
            });
            wait(&world).unwrap();
        });
    });
}

#[test]
fn a_program_with_one_thread_does_not_wait_for_the_timeout() {
    alone(|| {
        // A child has none of the harness's threads.
        let children = WAITS.map(|wait| {
            fork(|| {
                let world = last_rank();
                // The threads that joined the ranks stay in `/proc` for a moment.
                sleep(SHORT);
                fails(promptly(|| wait(&world)), PeerLost, &["every other rank has closed"]);
            })
        });
        children.into_iter().for_each(Child::succeeds);
    });
}
