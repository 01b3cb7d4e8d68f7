//! The transport `quic` between network namespaces: on a bad network, and as a capture shows it.

use std::process::ExitCode;
use std::thread::{scope, sleep};
use std::time::Duration;

use accl_peer::cluster::{Cluster, CredentialsFile};
use accl_peer::{Communicator, ErrorKind, Function};
use accl_testbed::{Capture, Host};

fn main() -> ExitCode {
    accl_testbed::main_with(
        &["nft"],
        &[
            ("calls_are_exact_under_loss", calls_are_exact_under_loss),
            ("final_messages_arrive_under_loss", final_messages_arrive_under_loss),
            ("a_call_outlasts_a_partition", a_call_outlasts_a_partition),
            ("a_route_that_drops_large_datagrams_is_used", a_route_that_drops_large_datagrams_is_used),
            ("false_reports_of_a_closed_port_end_nothing", false_reports_of_a_closed_port_end_nothing),
            ("a_rank_that_ends_with_no_goodbye_is_noticed", a_rank_that_ends_with_no_goodbye_is_noticed),
            ("a_capture_shows_no_payload", a_capture_shows_no_payload),
            ("an_mtu_too_small_is_refused", an_mtu_too_small_is_refused),
        ],
    )
}

/// One datagram in twenty.
const LOSS: &str = "meta l4proto udp numgen random mod 20 0 counter drop";

/// K6, K7: from the handshake on, and in each direction.
fn calls_are_exact_under_loss() {
    let hosts = Host::pair(1500);
    hosts.iter().for_each(|host| filter(host, LOSS));
    run(&hosts, "quic", |world| {
        (1..200).chain([2 << 20]).for_each(|count| allreduce(world, count));
    });
    hosts.iter().for_each(|host| assert!(caught(host) > 200));
}

/// K10.
fn final_messages_arrive_under_loss() {
    let hosts = Host::pair(1500);
    hosts.iter().for_each(|host| filter(host, LOSS));
    for round in 0..30 {
        run(&hosts, "quic", |world| {
            let root = round as usize % 2;
            let mut values = vec![if world.rank() == root { round } else { -1 }; 3000];
            world.bcast(&mut values, root).unwrap();
            assert_eq!(values, [round; 3000]);
        });
    }
    assert!(caught(&hosts[0]) + caught(&hosts[1]) > 5);
}

/// K8.
fn a_call_outlasts_a_partition() {
    let hosts = Host::pair(1500);
    let worlds = run(&hosts, "quic", Communicator::clone);
    hosts.iter().for_each(|host| filter(host, "meta l4proto udp counter drop"));
    scope(|scope| {
        worlds.iter().for_each(|world| _ = scope.spawn(|| allreduce(world, 1 << 20)));
        sleep(Duration::from_millis(1500));
        for host in &hosts {
            assert!(caught(host) > 0);
            host.run("nft flush ruleset");
        }
    });
}

fn a_route_that_drops_large_datagrams_is_used() {
    let hosts = Host::pair(9000);
    hosts.iter().for_each(|host| filter(host, "ip length > 1400 counter drop"));
    run(&hosts, "quic", |world| allreduce(world, 1 << 18));
    assert!(caught(&hosts[0]) > 0);
}

/// K9.
fn false_reports_of_a_closed_port_end_nothing() {
    let hosts = Host::pair(1500);
    let worlds = run(&hosts, "quic", Communicator::clone);
    filter(&hosts[1], "meta l4proto udp numgen inc mod 100000 0 counter reject");
    scope(|scope| {
        for world in &worlds {
            scope.spawn(|| {
                allreduce(world, 1000);
                sleep(Duration::from_secs(1));
                allreduce(world, 1000);
            });
        }
    });
    assert_eq!(caught(&hosts[1]), 1);
}

/// K9.
fn a_rank_that_ends_with_no_goodbye_is_noticed() {
    let hosts = Host::pair(1500);
    let [first, second] = run(&hosts, "quic", Communicator::clone);
    // By now all that they have sent is acknowledged.
    sleep(Duration::from_millis(300));
    filter(&hosts[0], "meta l4proto udp counter drop");
    second.close().unwrap();
    let error = first.recv(&mut [0], 1, 0).unwrap_err();
    assert!(error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 1"), "{error}");
    assert!(caught(&hosts[0]) > 0);
}

/// K2. The same job over `udp` shows that the search would find a payload.
fn a_capture_shows_no_payload() {
    const SECRET: [u8; 16] = *b"a secret payload";
    for (transport, in_clear) in [("udp", true), ("quic", false)] {
        let hosts = Host::pair(1500);
        let capture = Capture::start(&hosts[1]);
        run(&hosts, transport, |world| {
            let words = SECRET.as_chunks().0.iter().map(|&word| i32::from_ne_bytes(word));
            world.bcast(&mut words.cycle().take(4000).collect::<Vec<_>>(), 0).unwrap();
        });
        let bytes = capture.finish().concat();
        assert!(bytes.len() > 16_000, "the capture missed the payload");
        for text in [&SECRET[..], b"accl-peer link", b"\"settings\""] {
            assert_eq!(bytes.windows(text.len()).any(|window| window == text), in_clear, "{transport}");
        }
    }
}

fn an_mtu_too_small_is_refused() {
    let hosts = Host::pair(1227);
    let error = hosts[0].enter(|| accl_peer::listen(&cluster(&hosts, "quic"), 0)).unwrap_err().to_string();
    assert!(error.starts_with("rank 1") && error.contains("QUIC needs 1228"), "{error}");
    run(&Host::pair(1228), "quic", |world| allreduce(world, 10_000));
}

fn cluster(hosts: &[Host; 2], transport: &str) -> Cluster {
    let ranks = hosts.each_ref().map(|host| format!("{{ kind = 'cpu', address = '{}:5500' }}", host.ip));
    let text = format!("transport = '{transport}'\ntimeout = '60s'\nrank = [{}]", ranks.join(","));
    let mut cluster = Cluster::parse(&text).unwrap();
    cluster.credentials = Some(CredentialsFile::temporary().unwrap());
    cluster
}

fn run<T: Send>(hosts: &[Host; 2], transport: &str, work: impl Fn(&Communicator) -> T + Sync) -> [T; 2] {
    let cluster = cluster(hosts, transport);
    let rank = |rank: usize| hosts[rank].enter(|| work(&accl_peer::join(&cluster, rank).unwrap()));
    scope(|scope| [0, 1].map(|index| scope.spawn(move || rank(index))).map(|thread| thread.join().unwrap()))
}

fn allreduce(world: &Communicator, count: i32) {
    let mut values: Vec<i32> = (0..count).map(|index| index * (1 + world.rank() as i32)).collect();
    world.allreduce_in_place(&mut values, Function::Sum).unwrap();
    assert!(values.into_iter().eq((0..count).map(|index| 3 * index)));
}

/// Applies a rule with a counter to what `host` receives.
fn filter(host: &Host, rule: &str) {
    host.run("nft add table ip test");
    host.run("nft add chain ip test input { type filter hook input priority 0 ; }");
    host.run(&format!("nft add rule ip test input {rule}"));
}

/// How many packets that rule has counted.
fn caught(host: &Host) -> usize {
    let rules = host.run("nft list ruleset");
    rules.split(' ').skip_while(|&word| word != "packets").nth(1).unwrap().parse().unwrap()
}
