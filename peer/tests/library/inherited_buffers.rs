//! Library buffers in a forked child: it can use them, and neither process harms the other's.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fs, io};

use accl_peer::Family;
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind::Shm;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::ordinary_user::alone;
use crate::rig::*;

#[test]
fn a_child_reads_writes_and_frees_its_own_copy() {
    alone(|| {
        for (cluster, len) in each_transport(2).flat_map(|cluster| [(cluster.clone(), 1), (cluster, 50_000)])
        {
            let worlds = pair(&cluster);
            let mut buffers =
                vec![worlds[0].shared_buffer(len).unwrap(), worlds[1].shared_buffer(len).unwrap()];
            buffers[0].fill(20);
            buffers[1].fill(22);
            succeeds(fork(|| {
                assert!(buffers[0].iter().all(|&value| value == 20));
                buffers[0].fill(-1);
                succeeds(fork(|| assert!(buffers[0].iter().all(|&value| value == -1))));
                buffers.clear();
                assert!(worlds[0].shared_buffer::<i32>(len).is_err());
            }));
            side_by_side(worlds.iter().zip(&mut buffers), |(world, buffer)| {
                world.allreduce_in_place(&mut *buffer, Sum).unwrap();
                same(buffer, &vec![42; len]);
            });
        }
    });
}

#[test]
fn a_buffer_that_the_parent_frees_lasts_as_long_as_the_child() {
    const BYTES: usize = 4 << 20;
    alone(|| {
        let world = accl_peer::join(&cluster(1, Shm, Family::Tuned), 0).unwrap();
        let before = shared_bytes();
        let mut buffer = world.shared_buffer::<u8>(BYTES).unwrap();
        buffer.fill(7);
        let (mut reader, mut writer) = io::pipe().unwrap();
        let child = fork(|| {
            reader.read_exact(&mut [0]).unwrap();
            assert!(buffer.iter().all(|&byte| byte == 7));
        });
        drop(buffer);
        world.shared_buffer::<u8>(BYTES).unwrap().fill(9);
        let kept = shared_bytes() - before;
        writer.write_all(&[0]).unwrap();
        succeeds(child);
        drop(world.shared_buffer::<u8>(BYTES).unwrap());
        assert_eq!((kept, shared_bytes()), (BYTES, before));
    });
}

#[test]
fn a_child_has_no_ring_or_pool() {
    alone(|| {
        let _worlds = pair(&cluster(2, Shm, Family::Tuned));
        let mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:accl-peer");
        let has_file = || shared_bytes() > 0;
        assert!(mapped() && has_file());
        succeeds(fork(|| assert!(!mapped() && !has_file())));
    });
}

/// The memory in this process's shared files.
fn shared_bytes() -> usize {
    let paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_shared = |target: std::path::PathBuf| target.to_string_lossy().starts_with("/memfd:accl-peer");
    let shared = paths.filter(|path| fs::read_link(path).is_ok_and(is_shared));
    shared.map(|path| fs::metadata(path).unwrap().blocks() as usize * 512).sum()
}

fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the child uses no lock but the allocator's, which the C library resets.
    match unsafe { libc::fork() } {
        // SAFETY: it ends the process.
        0 => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()) },
        child => Pid::from_raw(child).unwrap(),
    }
}

#[track_caller]
fn succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}
