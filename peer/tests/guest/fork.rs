//! A forked child is harmless, and its calls are errors.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;

use accl_peer::ErrorKind::{Closed, PeerLost};
use accl_peer::Function::Sum;
use accl_peer::{Communicator, op};

use crate::process::*;
use crate::rig::*;

fn add_up(ranks: &[Communicator]) {
    let sums = side_by_side(ranks, |world| world.start(op::allreduce([1], [0], Sum)).wait().unwrap().output);
    assert_eq!(sums, vec![[ranks.len() as i32]; ranks.len()]);
}

#[test]
fn every_call_of_a_child_fails_and_what_it_drops_stays_the_parents() {
    alone(|| {
        for cluster in clusters(2) {
            let mut ranks = join_all(&cluster);
            let mut posted = Vec::from_iter((1..4).map(|tag| ranks[0].start(op::recv([0], 1, tag))));
            fork(|| {
                let world = &ranks[0];
                let refused = |result: accl_peer::Result<()>| fails(result, Closed, &["rank 0", "forked"]);
                refused(world.send([1], 1, 0));
                refused(world.sendrecv([1], (1, 0), &mut [0], (1, 0)).map(drop));
                refused(world.barrier());
                refused(world.probe(1, 0).map(drop));
                refused(world.try_probe(1, 0).map(drop));
                refused(world.duplicate().map(drop));
                refused(world.split(Some(0), 0).map(drop));
                refused(world.shared_buffer::<f32>(9000).map(drop));
                refused(world.stream(0).write(&[1]));
                refused(world.stream(0).read(&mut [0]).map(drop));
                refused(world.write_record().map(drop));
                refused(world.start(op::send([1], 1, 0)).wait().map(drop).map_err(Into::into));
                assert!(!posted[0].cancel());
                assert_eq!(accl_peer::wait_any(&posted[..1]), Some(0));
                refused(posted.remove(0).wait().map(drop).map_err(Into::into));
                refused(posted.remove(0).wait().map(drop).map_err(Into::into));
                refused(world.clone().close());
                posted.clear();
                ranks.clear();
            })
            .succeeds();
            for (tag, request) in (1..).zip(posted) {
                ranks[1].send([7], 0, tag).unwrap();
                assert_eq!(request.wait().unwrap().output, [7]);
            }
            add_up(&ranks);
            side_by_side(ranks, |world| world.close().unwrap());
        }
    });
}

#[test]
fn a_child_holds_none_of_its_parents_ports() {
    alone(|| {
        for cluster in clusters(2) {
            let mut listener = Some(accl_peer::listen(&cluster, 0).unwrap());
            fork(|| _ = fails(listener.take().unwrap().connect(), Closed, &["forked"])).succeeds();
            let _early = fork(|| sleep(PATIENCE));
            drop(listener);
            let ranks = join_all(&cluster);
            let _worker = fork(|| sleep(PATIENCE));
            side_by_side(ranks, |world| world.close().unwrap());
            add_up(&join_all(&cluster));
        }
    });
}

#[test]
fn a_child_does_not_hide_its_parents_death() {
    alone(|| {
        for cluster in clusters(2) {
            let (mut reader, writer) = std::io::pipe().unwrap();
            let mut writer = Some(writer);
            let peer = fork(|| {
                drop(writer.take());
                let world = accl_peer::join(&cluster, 1).unwrap();
                // It lives until the test drops its end of the pipe.
                let _worker = fork(|| _ = reader.read(&mut [0]));
                world.barrier().unwrap();
                sleep(PATIENCE);
            });
            let world = accl_peer::join(&cluster, 0).unwrap();
            world.barrier().unwrap();
            drop(peer);
            fails(promptly(|| world.recv(&mut [0], 1, 0)), PeerLost, &["rank 1"]);
        }
    });
}

#[test]
fn a_child_of_a_busy_rank_runs_a_job_of_its_own() {
    alone(|| {
        for (parents, own) in clusters(2).zip(clusters(2)) {
            let ([first, second], stop) = (pair(&parents), AtomicBool::new(false));
            std::thread::scope(|scope| {
                for world in [&first, &second] {
                    let stop = &stop;
                    scope.spawn(move || {
                        let mut votes = [0];
                        while votes == [0] {
                            world
                                .allreduce([i32::from(stop.load(Ordering::Relaxed))], &mut votes, Sum)
                                .unwrap();
                        }
                    });
                }
                let child = |_| {
                    let status = fork(|| {
                        fails(first.barrier(), Closed, &["forked"]);
                        add_up(&join_all(&own));
                    });
                    status.status().exit_status()
                };
                let statuses = [(); 4].map(child);
                stop.store(true, Ordering::Relaxed);
                assert_eq!(statuses, [Some(0); 4]);
            });
        }
    });
}
