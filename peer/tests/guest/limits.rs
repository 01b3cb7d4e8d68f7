//! Descriptors: which the library takes, how many, and what it says when there are none.

use std::fs::{self, File};

use accl_peer::ErrorKind;
use accl_peer::Function::Sum;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::*;
use crate::rig::*;

#[test]
fn closed_standard_streams_stay_closed() {
    alone(|| {
        fork(|| {
            for stream in 0..3 {
                // SAFETY: nothing owns the standard streams.
                unsafe { libc::close(stream) };
            }
            for cluster in clusters(2) {
                let _ranks = side_by_side(0..2, |rank| accl_peer::join(&cluster, rank).unwrap());
                assert!((0..3).all(|stream| fs::read_link(format!("/proc/self/fd/{stream}")).is_err()));
            }
        })
        .succeeds();
    });
}

#[test]
fn the_limit_on_descriptors_is_named_at_once_wherever_start_up_meets_it() {
    alone(|| {
        for cluster in clusters(2) {
            // One rank dials and the other accepts.
            for rank in 0..2 {
                let starts = |spare| {
                    let _peer = fork(|| {
                        let _world = accl_peer::join(&cluster, 1 - rank);
                        std::thread::sleep(PATIENCE);
                    });
                    let limit = getrlimit(Resource::Nofile);
                    setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..limit }).unwrap();
                    let mut filler = Vec::from_iter(std::iter::from_fn(|| File::open("/").ok()));
                    filler.truncate(filler.len() - spare);
                    let outcome = promptly(|| accl_peer::join(&cluster, rank));
                    setrlimit(Resource::Nofile, limit).unwrap();
                    let Err(error) = outcome else { return true };
                    let text = error.to_string();
                    assert!(
                        text.contains("ulimit -n") && !text.contains(&format!("rank {}", 1 - rank)),
                        "{}: {text}",
                        cluster.transport
                    );
                    assert_eq!(error.kind(), ErrorKind::System, "{text}");
                    false
                };
                assert!((0..20).position(starts).is_some_and(|spare| spare > 0));
            }
        }
    });
}

/// With this many links, sleeps use a standing set and progress asks the kernel which sockets have input.
#[test]
fn ranks_with_many_links_sleep_and_wake() {
    alone(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        run(clusters(19), |world| {
            for late in [0, 18] {
                if world.rank() == late {
                    std::thread::sleep(NAP);
                }
                let mut total = [0];
                promptly(|| world.allreduce([1], &mut total, Sum)).unwrap();
                assert_eq!(total, [19]);
            }
            world.close().unwrap();
        });
    });
}
