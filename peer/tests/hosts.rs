//! What needs privileges: several hosts, made of network namespaces, and a second user.

use std::io::ErrorKind::PermissionDenied;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use accl_peer::Function::Sum;
use accl_peer::cluster::{Cluster, ClusterBuilder, TransportKind};
use accl_peer::{Communicator, ErrorKind, Family, op};
use accl_testbed::Host;

/// Holds the cluster file, in the process that runs as the second user.
const STRANGER: &str = "ACCL_TEST_STRANGER";
/// Holds the numbers of the first process's descriptors of shared memory.
const MEMORIES: &str = "ACCL_TEST_MEMORIES";
const NOBODY: u32 = 65534;

fn main() -> ExitCode {
    if let Ok(text) = env::var(STRANGER) {
        be_a_stranger(&text);
        return ExitCode::SUCCESS;
    }
    let mut tests: Vec<(&str, fn())> = vec![
        ("auto_spans_two_hosts", auto_spans_two_hosts),
        ("udp_keeps_to_the_lower_mtu", udp_keeps_to_the_lower_mtu),
        ("dials_share_ports_and_avoid_those_of_ranks", dials_share_ports_and_avoid_those_of_ranks),
    ];
    match Command::new("/bin/true").uid(NOBODY).status() {
        Ok(_) if rustix::process::geteuid().is_root() => {
            tests.push(("another_user_is_kept_out", another_user_is_kept_out))
        }
        _ => eprintln!("another_user_is_kept_out did NOT run, since it needs root"),
    }
    accl_testbed::main(&tests)
}

fn auto_spans_two_hosts() {
    let hosts = Host::pair(1500);
    for (family, port) in [(Family::Tuned, 5000), (Family::Firmware, 5100)] {
        // Neither host's ranks are consecutive.
        let places = [0, 1, 0, 1, 0].map(|host| &hosts[host]);
        run_on(
            &places,
            ClusterBuilder::new().transport(TransportKind::Auto).schedule(family),
            port,
            make_calls,
        );
    }
}

/// D8.
fn udp_keeps_to_the_lower_mtu() {
    let hosts = Host::pair(9000);
    hosts[1].run(&format!("ip link set {} mtu 1500", accl_testbed::INTERFACE));
    run_on(&[&hosts[0], &hosts[1]], ClusterBuilder::new().transport(TransportKind::Udp), 5000, |world| {
        let mut values = vec![1i64; 50_000];
        world.allreduce_in_place(&mut values, Sum).unwrap();
        expect(&values, |_| 2);
    });
}

/// T1. There are 66 links and 40 ephemeral ports, and the ranks listen at twelve of those.
fn dials_share_ports_and_avoid_those_of_ranks() {
    let [host, _other] = Host::pair(1500);
    host.set("ipv4/ip_local_port_range", "5000 5039");
    run_on(&[&host; 12], ClusterBuilder::new().transport(TransportKind::Tcp), 5000, |world| {
        world.barrier().unwrap()
    });
}

/// Runs a rank on each of `places`, at the ports from `port`.
fn run_on(places: &[&Host], builder: ClusterBuilder, port: u16, work: impl Fn(&Communicator) + Sync) {
    let entry =
        |(host, port): (&&Host, u16)| format!("[[rank]]\nkind = \"cpu\"\naddress = \"{}:{port}\"\n", host.ip);
    let text: String = places.iter().zip(port..).map(entry).collect();
    let cluster = &builder.timeout(Duration::from_secs(60)).parse(&text).unwrap();
    let work = &work;
    thread::scope(|scope| {
        for (rank, host) in places.iter().enumerate() {
            scope.spawn(move || {
                host.enter(|| {
                    let world = accl_peer::join(cluster, rank).unwrap();
                    work(&world);
                    world.close().unwrap();
                })
            });
        }
    });
}

fn make_calls(world: &Communicator) {
    let (rank, size) = (world.rank(), world.size());
    let value = |rank: usize, index: usize| (rank * 1_000_003 + index) as i64;
    for count in [1, 3000, 40_001] {
        let all = count * size;
        let mut input = world.shared_buffer(all).unwrap();
        input.iter_mut().enumerate().for_each(|(index, element)| *element = value(rank, index));
        let total = |index| (0..size).map(|rank| value(rank, index)).sum();
        let mut output = vec![0i64; all];

        world.allreduce(&input, &mut output, Sum).unwrap();
        expect(&output, total);
        world.alltoall(&input, &mut output).unwrap();
        expect(&output, |index| value(index / count, rank * count + index % count));
        world.allgather(&input[..count], &mut output).unwrap();
        expect(&output, |index| value(index / count, index % count));
        world.reduce_scatter(&input, &mut output[..count], Sum).unwrap();
        expect(&output[..count], |index| total(rank * count + index));
        if rank == 3 {
            // The others fall asleep on both kinds of link.
            thread::sleep(Duration::from_millis(20));
        }
        let input = world.start(op::bcast(input, 3)).wait().unwrap().output;
        expect(&input, |index| value(3, index));
        world.barrier().unwrap();
    }
    // No link to a neighbour is over TCP. The columns are the two ends' addresses.
    for row in fs::read_to_string("/proc/thread-self/net/tcp").unwrap().lines().skip(1) {
        let ips: Vec<_> = row.split_whitespace().skip(1).take(2).map(|end| end.split(':').next()).collect();
        assert_ne!(ips[0], ips[1], "{row}");
    }
    // TCP between neighbours would have put megabytes on the loopback interface.
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let received = table.split_once("lo:").unwrap().1.split_whitespace().next().unwrap();
    assert!(received.parse::<usize>().unwrap() < 100_000, "{table}");
}

#[track_caller]
fn expect(values: &[i64], expected: impl Fn(usize) -> i64) {
    assert_eq!((0..values.len()).find(|&index| values[index] != expected(index)), None);
}

/// X6. The stranger claims to be rank 1, and is turned away; then the real rank 1 comes.
fn another_user_is_kept_out() {
    let builder = ClusterBuilder::new().transport(TransportKind::Shm).timeout(Duration::from_secs(60));
    let cluster = &builder.local(2).unwrap();
    let _owner_of_memory = accl_peer::join(&Cluster::local(1, TransportKind::Shm).unwrap(), 0).unwrap();
    let memories = fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|entry| {
        let target = fs::read_link(entry.path()).ok()?;
        target.to_str()?.starts_with("/memfd:accl-peer").then(|| entry.file_name().into_string().unwrap())
    });
    let memories = memories.collect::<Vec<_>>().join(" ");

    let total = |world: Communicator| world.start(op::allreduce_in_place([1], Sum)).wait().unwrap().output;
    let listener = accl_peer::listen(cluster, 0).unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(|| total(listener.connect().unwrap()));
        let mut stranger = Command::new("/proc/self/exe");
        stranger.uid(NOBODY).gid(NOBODY).env(STRANGER, cluster.to_toml()).env(MEMORIES, memories);
        assert!(stranger.status().unwrap().success());
        assert_eq!(total(accl_peer::join(cluster, 1).unwrap()), [2]);
        assert_eq!(first.join().unwrap(), [2]);
    });
}

fn be_a_stranger(text: &str) {
    let cluster = ClusterBuilder::new().timeout(Duration::from_millis(300)).parse(text).unwrap();
    let error = accl_peer::join(&cluster, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert!(error.to_string().contains("no process of this user"), "{error}");
    for number in env::var(MEMORIES).unwrap().split(' ') {
        let path = format!("/proc/{}/fd/{}", parent_id(), number.parse::<u32>().unwrap());
        assert_eq!(fs::File::open(path).unwrap_err().kind(), PermissionDenied);
    }
}
