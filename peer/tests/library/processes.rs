//! What only a process of its own can show. Each test starts this binary again, to run just that test.

use std::fs;
use std::net::UdpSocket;
use std::thread::sleep;
use std::time::Duration;

use accl_peer::ErrorKind::PeerLost;
use accl_peer::Function::Sum;
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Family, op};
use rustix::time::{ClockId, clock_gettime};

use crate::fpga::{message, with_fpgas};
use crate::ordinary_user::{again, alone, brief};
use crate::rig::*;

#[test]
fn idle_and_waiting_ranks_use_no_cpu_and_wake() {
    alone(|| {
        let pairs: Vec<_> = each_transport(2).map(|cluster| pair(&cluster)).collect();
        let mixed = with_fpgas(1, TransportKind::Udp);
        let fpga = UdpSocket::bind(mixed.ranks[1].address).unwrap();
        let listening = accl_peer::join(&mixed, 0).unwrap();
        std::thread::scope(|scope| {
            let mut requests = Vec::new();
            for [first, second] in &pairs {
                // One thread receives, one reads a stream, one cannot send, and a request has no thread.
                let other = first.subset(&[0, 1]).unwrap();
                requests.push(other.start(op::recv([0], 1, 0)));
                scope.spawn(|| promptly(|| first.recv(&mut [0], 1, 0)).unwrap());
                scope.spawn(|| promptly(|| first.stream(0).read(&mut [0])).unwrap());
                scope.spawn(|| promptly(|| first.send(vec![0; 4 << 20], 1, 0)).unwrap());
                second.start(op::nop()).wait().unwrap();
            }
            // Any one thread that spun would use far more, even on a loaded machine.
            let quiet = |_| cpu_time_of(|| sleep(Duration::from_millis(400))) < Duration::from_millis(10);
            assert!((0..8).any(quiet), "the ranks never came to rest");

            for ([_, second], request) in pairs.iter().zip(requests) {
                second.send([1], 0, 0).unwrap();
                second.stream_put([2], 0, 0).unwrap();
                second.subset(&[0, 1]).unwrap().send([3], 0, 0).unwrap();
                second.recv(&mut vec![0; 4 << 20], 0, 0).unwrap();
                promptly(|| eventually(|| request.duration().is_some()));
            }
        });
        fpga.send_to(&message(1, 0, 0, &[6; 16]), mixed.ranks[0].address).unwrap();
        assert_eq!(listening.start(op::recv([0; 16], 1, 0)).wait().unwrap().output, [6; 16]);
    });
}

#[test]
fn a_rank_leaves_no_thread_descriptor_or_mapping() {
    alone(|| {
        let clusters: Vec<_> = each_transport(2).collect();
        let held = || {
            let [threads, files] =
                ["task", "fd"].map(|name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count());
            (threads, files, fs::read_to_string("/proc/self/maps").unwrap().matches("accl-peer ").count())
        };
        let before = held();
        run(clusters.clone(), |world| {
            world
                .start(op::allreduce_in_place(world.shared_buffer::<f32>(9000).unwrap(), Sum))
                .wait()
                .unwrap();
            assert!(world.cluster().transport != TransportKind::Shm || held().2 > before.2);
        });
        eventually(|| held() == before);
    });
}

#[test]
fn a_killed_neighbour_is_a_prompt_error_and_leaves_nothing_behind() {
    if let Some(text) = brief() {
        let world = accl_peer::join(&Cluster::parse(&text).unwrap(), 1).unwrap();
        world.send(world.shared_buffer::<f32>(9000).unwrap(), 0, 0).unwrap();
        return sleep(PATIENCE);
    }
    alone(kill_neighbours);
}

fn kill_neighbours() {
    for sending in [false, true] {
        let cluster = cluster(2, TransportKind::Shm, Family::Tuned);
        let mut neighbour = again(&cluster.to_toml());
        let world = accl_peer::join(&cluster, 0).unwrap();
        world.recv(&mut vec![0f32; 9000], 1, 0).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                sleep(NAP);
                neighbour.kill().and_then(|()| neighbour.wait()).unwrap();
            });
            let mut buffer = world.shared_buffer::<f32>(9000).unwrap();
            let result = promptly(|| {
                if sending { world.send(&buffer, 1, 0) } else { world.recv(&mut buffer, 1, 0).map(drop) }
            });
            fails(result, PeerLost, &["rank 1", "closed the link"]);
        });
        accl_peer::listen(&cluster, 1).expect("the dead rank's name is free");
        let files = fs::read_dir("/dev/shm").into_iter().flatten();
        assert!(!files.flatten().any(|file| file.file_name().to_string_lossy().contains("accl-peer")));
    }
}

fn cpu_time_of(work: impl FnOnce()) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let start = now();
    work();
    now() - start
}
