//! Ranks under `ulimit`: they work if they can, and otherwise name the limit at once.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use accl_peer::ErrorKind::{System, TimedOut};
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind::{Auto, Shm, Tcp};
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Communicator, Family, Streamed};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::ordinary_user::{again, alone, brief, passes};
use crate::rig::*;

const MIB: usize = 1 << 20;

#[test]
fn many_ranks_start_with_ordinary_limits_though_some_are_late() {
    processes(&[(256, Auto), (48, Shm)], |cluster, rank| {
        limit(Resource::Nofile, 1024);
        limit(Resource::Fsize, 64 * MIB);
        limit_growth(512 * MIB);
        let listener = accl_peer::listen(cluster, rank).unwrap();
        if rank < cluster.ranks.len() / 2 {
            sleep(Duration::from_secs(1));
        }
        let world = listener.connect().unwrap();
        let mut total = [rank as u64];
        world.allreduce_in_place(&mut total, Sum).unwrap();
        assert_eq!(total, [(0..world.size() as u64).sum::<u64>()]);
        world.close().unwrap();
    });
}

#[test]
fn too_few_descriptors_are_named_before_any_rank_is_awaited() {
    alone(|| {
        let cluster = cluster(40, Shm, Family::Tuned);
        limit(Resource::Nofile, open_descriptors() + 60);
        fails(promptly(|| accl_peer::join(&cluster, 3)), System, &["ulimit -n", "among 40 ranks"]);
    });
}

#[test]
fn start_up_outlasts_other_descriptors_in_flight() {
    alone(|| {
        let cluster = cluster(2, Shm, Family::Tuned);
        let (near, far) = UnixStream::pair().unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
        let (mut control, input) = (SendAncillaryBuffer::new(&mut space), std::io::stdin());
        let files = [input.as_fd(); 100];
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        rustix::net::sendmsg(&near, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
        limit(Resource::Nofile, 90);
        std::thread::scope(|scope| {
            let ranks = scope.spawn(|| pair(&cluster));
            sleep(SHORT);
            assert!(!ranks.is_finished());
            drop(far);
        });
    });
}

#[test]
fn calls_and_buffers_may_be_larger_than_the_file_size_limit() {
    alone(|| {
        for bytes in [16 * MIB, MIB, 100 << 10] {
            limit(Resource::Fsize, bytes);
            run(each_transport(3), |world| [MIB / 8, MIB].into_iter().for_each(|len| adds_up(&world, len)));
        }
        limit(Resource::Fsize, 0);
        run([cluster(2, Tcp, Family::Tuned)], |world| adds_up(&world, 9000));
        fails(promptly(|| accl_peer::join(&cluster(2, Shm, Family::Tuned), 0)), System, &["ulimit -f"]);
    });
}

#[test]
fn a_rank_maps_its_own_buffers_and_little_of_its_neighbours() {
    processes(&[(4, Shm), (2, Tcp)], |cluster, rank| {
        // The C library reserves 64 MiB for a thread that allocates.
        limit_growth(160 * MIB);
        let world = accl_peer::join(cluster, rank).unwrap();
        fails(world.shared_buffer::<u8>(1024 * MIB), System, &["ulimit -v"]);
        let mut buffer = world.shared_buffer::<u8>(64 * MIB).unwrap();
        for root in 0..world.size() {
            if root == rank {
                buffer
                    .chunks_mut(4096)
                    .enumerate()
                    .for_each(|(page, bytes)| bytes[0] = (page % 251 + root) as u8);
            }
            world.bcast(&mut buffer, root).unwrap();
            assert!(
                buffer.chunks(4096).enumerate().all(|(page, bytes)| bytes[0] == (page % 251 + root) as u8)
            );
        }
        world.close().unwrap();
    });
}

#[test]
fn a_rank_whose_address_space_is_full_still_receives() {
    processes(&[(2, Shm)], |cluster, rank| {
        let world = accl_peer::join(cluster, rank).unwrap();
        let (mut buffer, expected) = (world.shared_buffer::<i32>(MIB).unwrap(), input(0, MIB));
        if rank == 0 {
            buffer.copy_from_slice(&expected);
        } else {
            limit_growth(0);
        }
        world.bcast(&mut buffer, 0).unwrap();
        limit_growth(64 * MIB);
        same(&buffer, &expected);
        world.close().unwrap();
    });
}

#[test]
fn a_call_with_no_room_for_partial_results_names_the_limit() {
    processes(&[(2, Shm), (2, Tcp)], |cluster, rank| {
        let mut cluster = cluster.clone();
        cluster.schedule = Family::Firmware;
        let world = accl_peer::join(&cluster, rank).unwrap();
        let mut elements = vec![0u8; 256 * MIB];
        world.barrier().unwrap();
        limit_growth(32 * MIB);
        fails(promptly(|| world.alltoall_in_place(&mut elements)), System, &["ulimit -v"]);
    });
}

#[test]
fn a_stream_with_no_room_names_the_limit() {
    alone(|| {
        let world = accl_peer::join(&cluster(1, Shm, Family::Tuned), 0).unwrap();
        let elements = vec![0u8; 256 * MIB];
        limit_growth(32 * MIB);
        fails(world.stream(0).write(&elements), System, &["ulimit -v"]);
        fails(world.copy(&elements, Streamed::<u8>::new(0, elements.len())), System, &["ulimit -v"]);
    });
}

#[test]
fn a_rank_that_is_short_of_memory_holds_its_sender_back() {
    const MESSAGES: usize = 160;
    processes(&[(3, Shm)], |cluster, rank| {
        let world = accl_peer::join(cluster, rank).unwrap();
        let mut message = vec![0u8; 2 * MIB];
        limit_growth(32 * MIB);
        if rank == 2 {
            sleep(Duration::from_secs(2));
        }
        for number in 0..MESSAGES as u8 {
            if rank == 0 {
                message[0] = number;
            } else {
                world.recv(&mut message, rank - 1, 0).unwrap();
                assert_eq!(message[0], number);
            }
            if rank < 2 {
                world.send(&message, rank + 1, 0).unwrap();
            }
        }
        world.close().unwrap();
    });
}

#[test]
fn a_receive_behind_more_messages_than_fit_names_the_limit() {
    processes(&[(2, Shm)], |cluster, rank| {
        let world = accl_peer::join(cluster, rank).unwrap();
        let message = vec![0u8; MIB];
        if rank == 0 {
            assert!((0..400).any(|_| world.send(&message, 1, 0).is_err()));
        } else {
            limit_growth(32 * MIB);
            fails(promptly(|| world.recv(&mut [0u8], 0, 1)), System, &["ulimit -v"]);
        }
    });
}

#[test]
fn a_record_that_exceeds_the_file_size_limit_is_an_error_and_no_signal() {
    alone(|| {
        let [first, _second] = impatient_pair(Tcp);
        limit(Resource::Fsize, 10);
        fails(first.barrier(), TimedOut, &["There is no record", "ulimit -f"]);
    });
}

/// Runs `work` in a process for each rank of each of `clusters`, which are sizes and transports.
fn processes(clusters: &[(usize, TransportKind)], work: impl FnOnce(&Cluster, usize)) {
    if let Some(brief) = brief() {
        let (rank, text) = brief.split_once(' ').unwrap();
        return work(&Cluster::parse(text).unwrap(), rank.parse().unwrap());
    }
    alone(|| {
        for &(size, transport) in clusters {
            let text = cluster(size, transport, Family::Tuned).to_toml();
            let ranks: Vec<_> = (0..size).map(|rank| again(&format!("{rank} {text}"))).collect();
            ranks.into_iter().for_each(passes);
        }
    });
}

/// Sums `len` elements, from a library buffer and from ordinary memory.
fn adds_up(world: &Communicator, len: usize) {
    let (mut buffer, mut plain) = (world.shared_buffer::<i32>(len).unwrap(), input::<i32>(world.rank(), len));
    buffer.copy_from_slice(&plain);
    world.allreduce_in_place(&mut buffer, Sum).unwrap();
    world.allreduce_in_place(&mut plain, Sum).unwrap();
    same(&buffer, &sum(0..world.size(), len));
    same(&plain, &buffer);
}

fn limit(resource: Resource, value: usize) {
    setrlimit(resource, Rlimit { current: Some(value as u64), ..getrlimit(resource) }).unwrap();
}

/// Lets the process map only `bytes` more than it has.
fn limit_growth(bytes: usize) {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
    limit(Resource::As, pages * rustix::param::page_size() + bytes);
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}
