//! The program's signals stay the program's.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Family};
use libc::{SIG_DFL, SIGUSR1, c_int};

use crate::process::*;
use crate::rig::*;

fn lone_rank() -> Communicator {
    accl_peer::join(&cluster(1, TransportKind::Auto, Family::Tuned), 0).unwrap()
}

fn raise(signal: c_int) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(libc::getpid(), signal) };
}

fn set_handler(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: the handlers here are the default, or only count.
    unsafe { libc::signal(signal, handler) };
}

/// The mask `field` of `/proc/TASK/status`.
fn mask(task: &str, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{task}/status")).unwrap();
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim(), 16).unwrap()
}

fn has_usr1(field: &str) -> bool {
    mask("self", field) >> (SIGUSR1 - 1) & 1 == 1
}

#[test]
fn the_librarys_threads_block_every_signal() {
    alone(|| {
        let _ranks = pair(&cluster(2, TransportKind::Quic, Family::Tuned));
        let ours = || {
            let tasks = fs::read_dir("/proc/self/task").unwrap();
            let tasks = tasks.map(|task| format!("self/task/{}", task.unwrap().file_name().display()));
            let is_ours = |task: &String| {
                fs::read_to_string(format!("/proc/{task}/comm")).is_ok_and(|name| name.starts_with("accl-"))
            };
            Vec::from_iter(tasks.filter(is_ours))
        };
        eventually(|| ours().len() == 4);
        // The kernel and the C library keep these for themselves.
        let kept =
            [libc::SIGKILL, libc::SIGSTOP, 32, 33].map(|signal| 1u64 << (signal - 1)).iter().sum::<u64>();
        for task in ours() {
            assert_eq!(mask(&task, "SigBlk:") | kept, u64::MAX);
        }
    });
}

#[test]
fn sigusr1_writes_a_record_until_the_last_rank_closes_and_never_in_a_child() {
    alone(|| {
        let [first, second] = [lone_rank(), lone_rank()];
        let record = second.write_record().unwrap();
        fs::remove_file(&record).unwrap();
        first.close().unwrap();
        assert_eq!(fork(|| raise(SIGUSR1)).status().terminating_signal(), Some(SIGUSR1));
        raise(SIGUSR1);
        eventually(|| fs::remove_file(&record).is_ok());
        second.close().unwrap();
        assert!(!has_usr1("SigCgt:"));
    });
}

#[test]
fn a_handler_for_sigusr1_stays_whenever_it_was_set() {
    static SEEN: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: c_int) {
        SEEN.fetch_add(1, Ordering::Relaxed);
    }
    alone(|| {
        let mut world = lone_rank();
        set_handler(SIGUSR1, count as extern "C" fn(c_int) as libc::sighandler_t);
        for seen in 1..3 {
            world.close().unwrap();
            world = lone_rank();
            raise(SIGUSR1);
            eventually(|| SEEN.load(Ordering::Relaxed) == seen);
        }
    });
}

#[test]
fn a_blocked_sigusr1_stays_pending() {
    fn block() {
        // SAFETY: zeros are an empty set.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&mut set, SIGUSR1);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        }
    }
    alone(|| {
        for before in [true, false] {
            // In a child, no thread of the test harness can take it.
            fork(|| {
                if before {
                    block();
                }
                let _world = lone_rank();
                block();
                raise(SIGUSR1);
                std::thread::sleep(NAP);
                assert!(has_usr1("ShdPnd:"));
                assert_eq!(has_usr1("SigCgt:"), !before);
            })
            .succeeds();
        }
    });
}

#[test]
fn nothing_raises_sigpipe() {
    alone(|| {
        set_handler(libc::SIGPIPE, SIG_DFL);
        let single = cluster(1, TransportKind::Auto, Family::Tuned);
        for _ in 0..300 {
            accl_peer::join(&single, 0).unwrap().close().unwrap();
        }
        for cluster in clusters(2) {
            let [first, second] = pair(&cluster);
            drop(second);
            eventually(|| first.send(vec![0; 9000], 1, 0).is_err());
        }
    });
}
