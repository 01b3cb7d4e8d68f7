//! Whole files, good and bad.

use std::collections::HashSet;
use std::net::{TcpListener, UdpSocket};

use strum::VariantNames;

use super::*;

const LIST: &str = "192.0.2.10\n192.0.2.11\n192.0.2.12\n";

/// A file with `settings` on its first line, then three lines per rank. Ranks read `kind address`.
fn file(settings: &str, ranks: &[&str]) -> String {
    let table = |rank: &&str| {
        let (kind, address) = rank.split_once(' ').unwrap();
        format!("[[rank]]\nkind = '{kind}'\naddress = '{address}'\n")
    };
    format!("{settings}\n{}", ranks.iter().map(table).collect::<String>())
}

fn lone_cpu(settings: &str) -> Result<Cluster, ClusterError> {
    Cluster::parse(&file(settings, &["cpu 127.0.0.1:5500"]))
}

fn tcp() -> ClusterBuilder {
    ClusterBuilder::new().transport(TransportKind::Tcp)
}

fn ports(cluster: &Cluster) -> Vec<u16> {
    cluster.ranks.iter().map(|entry| entry.address.port()).collect()
}

#[track_caller]
fn assert_refused(result: Result<Cluster, ClusterError>, expected: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(expected), "expected {expected:?} in {error:?}");
}

#[test]
fn defaults_are_the_drivers() {
    let cluster = lone_cpu("").unwrap();
    assert_eq!((cluster.transport, cluster.schedule), (TransportKind::Auto, Family::Tuned));
    assert_eq!((cluster.timeout.as_secs(), cluster.linger.as_secs()), (600, 1));
    assert_eq!(cluster.firmware, Firmware::default());
    assert_eq!(cluster.ranks[0].max_segment_size, 1024);
}

#[test]
fn some_defaults_follow_other_settings() {
    let settings =
        "transport = 'emulator-udp'\n[firmware]\nrx_buffer_size = 512\nmax_rendezvous_bytes = '4K'";
    let cluster = lone_cpu(settings).unwrap();
    assert_eq!(cluster.firmware.f16_rounding, Rounding::Zero);
    assert_eq!(cluster.firmware.tuning.reduce_flat_tree_max_bytes, 1024);
    assert_eq!(cluster.ranks[0].max_segment_size, 512);
}

#[test]
fn every_key_is_read_and_written() {
    let text = r#"transport = "emulator-rdma"
timeout = "1m 500ms"
linger = "0s"
settle = "500ms"
schedule = "firmware"
pacing_rate = "2500000000b/s"
ordered_network = true

[firmware]
rx_buffer_count = 5
rx_buffer_size = 2048
max_eager_bytes = 4096
max_rendezvous_bytes = 8192
host_buffers = true
f16_rounding = "nearest"
fixed_faults = ["F2", "F10"]
tcp_build = "bypass"
gather_flat_tree_max_fanin = 6
gather_flat_tree_max_bytes = 7
bcast_flat_tree_max_ranks = 8
reduce_flat_tree_max_ranks = 9
reduce_flat_tree_max_bytes = 10

[rdma]
dialect = "standard"
device = "mlx5_0"
port = 2
gid_index = 3
partition_key = 0x8001
service_level = 5
traffic_class = 106
window_size = 11

[[rank]]
kind = "fpga"
address = "127.0.0.1:5500"
max_segment_size = 100
"#;
    let cluster = Cluster::parse(text).unwrap();
    assert_eq!(cluster.to_toml(), text);
    assert_eq!((cluster.timeout.as_millis(), cluster.firmware.max_eager_bytes), (60_500, 4096));
    let typed = text.replace('\n', " \r\n").replace("fpga", "FPGA").replace("2048", "'2 KiB'");
    let typed = typed.replace(r#""F2", "F10""#, r#""f10", "F2", "F2""#);
    assert_eq!(Cluster::parse(&format!("\u{feff}{typed}")).unwrap(), cluster);
}

#[test]
fn mistakes_in_a_file_name_their_line() {
    for (settings, expected) in [
        ("\ntimeuot = '1s'", r#"line 2: unknown key "timeuot"; did you mean "timeout"?"#),
        ("transport = 'tpc'", r#"line 1: transport: unknown value "tpc""#),
        ("transport = 'emulator_udp'", r#"did you mean "emulator-udp"?"#),
        ("transport = tcp", "line 1: "),
        ("timeout = 10", r#"line 1: timeout: "10" is not a time with a unit"#),
        ("timeout = '0s'", "timeout must be above zero"),
        ("linger = '1000years'", "linger must be at most a year"),
        ("pacing_rate = 10", "pacing_rate is 10 bits a second"),
        ("gid_index = 3", "line 1: gid_index belongs under [rdma]"),
        ("[rdma]\ngid_index = 256", "line 2: gid_index: 256 is above 255"),
        ("[rdma]\npartition_key = 0x10000", "is not a key of 16 bits"),
        ("[rdma]\npartition_key = '0x8000'", "partition 0, which is invalid"),
        ("[rdma]\nservice_level = 16", "must be at most 15"),
        ("[rdma]\nport = 0", "ports count from 1"),
        ("[rdma]\nwindow_size = '2G'", "must be from 1 byte to 1G"),
        ("rx_buffer_size = 64", "line 1: rx_buffer_size belongs under [firmware]"),
        ("[firmware]\ntimeout = '1s'", "line 2: timeout belongs at the top"),
        ("[firmware]\nfixed_faults = ['F1',\n'F99']", r#"line 3: fixed_faults: unknown value "F99""#),
        ("[firmware]\nrx_buffer_count = -1", r#"line 2: rx_buffer_count: "-1" is not a count"#),
        ("[firmware]\nrx_buffer_count = 0", "rx_buffer_count must be at least 1"),
        ("[firmware]\nrx_buffer_size = 4", "rx_buffer_size (4) cannot hold one element"),
        ("[firmware]\nrx_buffer_size = '2K'", "max_eager_bytes (1024) is below rx_buffer_size (2048)"),
        ("[firmware]\nmax_eager_bytes = '32K'", "max_rendezvous_bytes (32768) is not above"),
        ("[firmware]\nmax_rendezvous_bytes = '4G'", "does not fit the firmware's 32 bits"),
        ("[[rank]]\naddress = '127.0.0.1:1'", "line 1: rank 0: the entry needs kind"),
    ] {
        assert_refused(lone_cpu(settings), expected);
    }
    assert_refused(Cluster::parse("[rank]\nkind = 'cpu'"), "in double brackets");
    assert_refused(Cluster::parse(""), "this one has 0");
}

#[test]
fn unusable_entries_are_named() {
    for (transport, first, second, expected) in [
        ("auto", "cpu 192.0.2.1:1", "fpga 192.0.2.2:1", "set the transport to tcp, udp"),
        ("shm", "cpu 192.0.2.1:1", "fpga 192.0.2.2:1", "serves CPU ranks only"),
        ("tcp", "fpga 192.0.2.1:1", "cpu [2001:db8::1]:1", "speaks only IPv4"),
        ("tcp", "cpu 192.0.2.1:1", "cpu [2001:db8::1]:1", "mix IPv4 and IPv6"),
        ("tcp", "cpu 192.0.2.1:1", "cpu localhost:1", "127.0.0.1:1 is a loopback address, which rank 0"),
        ("tcp", "cpu 192.0.2.1:1", "cpu [::ffff:192.0.2.1]:1", "also the address of rank 0"),
        ("tcp", "cpu 192.0.2.1:1", "cpu 0.0.0.0:1", "wildcard"),
        ("udp", "cpu 192.0.2.1:1", "cpu 224.0.0.1:1", "multicast"),
        ("udp", "cpu 192.0.2.1:1", "cpu 192.0.2.2:0", "port 0"),
        ("udp", "cpu 192.0.2.1:1", "cpu 192.0.2.2", "needs a port"),
        ("tcp", "cpu 192.0.2.1:1", "fpga 192.0.2.2:32768", "ports below 32768"),
        ("emulator-tcp", "cpu 127.0.0.1:5500", "fpga 127.0.0.1:5502", "127.0.0.1:5501"),
    ] {
        let result = Cluster::parse(&file(&format!("transport = '{transport}'"), &[first, second]));
        assert_refused(result.clone(), "line 5: rank 1: ");
        assert_refused(result, expected);
    }
}

#[test]
fn udp_holds_sixteen_ranks_only_beside_an_fpga() {
    let udp = ClusterBuilder::new().transport(TransportKind::Udp);
    let list = "127.0.0.1\n".repeat(17);
    assert_refused(udp.clone().parse(&list), "line 17: rank 16: ");
    assert_eq!(udp.cpu_ranks((0..17).collect::<Vec<_>>()).parse(&list).unwrap().ranks.len(), 17);
}

#[test]
fn upstreams_lists_are_fpgas_unless_named_cpus() {
    let builder = tcp().own_rank(2).cpu_ranks(vec![0]);
    let cluster = builder.clone().parse(LIST).unwrap();
    let kinds: Vec<_> = cluster.ranks.iter().map(|entry| entry.kind).collect();
    assert_eq!(kinds, [RankKind::Cpu, RankKind::Fpga, RankKind::Cpu]);
    assert_eq!(ports(&cluster), [5500, 5501, 5502]);
    for same in [
        "\u{feff}# a=b\r\n192.0.2.10 \r\n\r\n\t192.0.2.11 # two\r\n192.0.2.12",
        r#" {"ips": ["192.0.2.10", "192.0.2.11", "192.0.2.12"], "note": 1}"#,
    ] {
        assert_eq!(builder.clone().parse(same).unwrap(), cluster);
    }
}

#[test]
fn bad_lists_are_refused() {
    assert_refused(tcp().parse("192.0.2.1\n192.0.2.010"), r#"line 2: rank 1: "192.0.2.010" is neither"#);
    assert_refused(tcp().parse("192.0.2.1:4"), "holds no ports");
    assert_refused(tcp().parse("192.0.2.1\n192.0.2.2 slots=4"), "line 2: this is an MPI host file");
    assert_refused(tcp().parse(r#"{"ip": []}"#), "missing field `ips`");
    assert_refused(tcp().cpu_ranks(vec![3]).parse(LIST), "rank 3 is named a CPU");
    assert_refused(tcp().start_port(65534).parse(LIST), "rank 2: start port 65534");
}

#[test]
fn presets_match_upstreams_programs() {
    const M: usize = 1 << 20;
    for (preset, transport, mut sizes, expected_ports) in [
        (Preset::Test, TransportKind::Udp, [16, 3072, 3072, 49152, 1024], [5500, 5501, 5502]),
        (Preset::TestCoyote, TransportKind::Roce, [16, 1024, 3072, 32768, 1024], [5500, 5501, 5502]),
        (Preset::CoyoteEager, TransportKind::Tcp, [5, 4 * M, 4 * M, 8 * M, 4 * M], [5005, 5006, 5007]),
        (Preset::CoyoteRendezvous, TransportKind::Roce, [3, 64, 64, 4 * M, 4 * M], [5005; 3]),
    ] {
        let builder = ClusterBuilder::new().transport(transport).preset(preset);
        let cpus = builder.clone().cpu_ranks(vec![0, 1, 2]).parse(LIST).unwrap();
        assert_eq!(cpus.firmware.max_eager_bytes, sizes[2]);
        // V2.
        sizes[2] = 32768;
        let cluster = builder.parse(LIST).unwrap();
        assert_eq!(Cluster::parse(&cluster.to_toml()).unwrap(), cluster);
        let Firmware { rx_buffer_count, rx_buffer_size, max_eager_bytes, max_rendezvous_bytes, .. } =
            cluster.firmware;
        let segment = cluster.ranks[0].max_segment_size;
        assert_eq!([rx_buffer_count, rx_buffer_size, max_eager_bytes, max_rendezvous_bytes, segment], sizes);
        assert_eq!(ports(&cluster), expected_ports);
    }
}

/// V2.
#[test]
fn the_eager_limit_is_a_cards_only_beside_cards() {
    let limit = |transport: &str, firmware: &str, kind: &str| {
        let settings = format!("transport = '{transport}'\n[firmware]\n{firmware}");
        let cluster = Cluster::parse(&file(&settings, &[&format!("{kind} 127.0.0.1:5500")])).unwrap();
        assert_eq!(Cluster::parse(&cluster.to_toml()).unwrap(), cluster);
        cluster.firmware.max_eager_bytes
    };
    for transport in ["tcp", "udp", "roce", "verbs"] {
        for sizes in ["", "rx_buffer_size = '4M'", "max_rendezvous_bytes = '16K'"] {
            assert_eq!(limit(transport, sizes, "fpga"), 32768);
        }
        assert_eq!(limit(transport, "max_eager_bytes = 1024", "fpga"), 1024);
        assert_eq!(limit(transport, "", "cpu"), 1024);
    }
    assert_eq!(limit("emulator-tcp", "", "fpga"), 1024);
    assert_eq!(limit("emulator-rdma", "preset = 'test'", "fpga"), 3072);
}

#[test]
fn the_builder_outranks_the_file_and_the_file_its_preset() {
    let settings =
        "transport = 'udp'\n[firmware]\npreset = 'test'\nrx_buffer_count = 7\nmax_eager_bytes = 4000";
    let cluster = tcp().max_eager_bytes(5000).parse(&file(settings, &["fpga 192.0.2.1"])).unwrap();
    let Firmware { rx_buffer_count, rx_buffer_size, max_eager_bytes, .. } = cluster.firmware;
    assert_eq!((rx_buffer_count, rx_buffer_size, max_eager_bytes), (7, 3072, 5000));
    assert_eq!((cluster.transport, ports(&cluster)), (TransportKind::Tcp, vec![5500]));
}

#[test]
fn the_largest_cluster_round_trips_and_a_larger_is_refused() {
    let cluster = tcp().parse(&"localhost\n".repeat(MAX_RANKS)).unwrap();
    assert_eq!(Cluster::parse(&cluster.to_toml()).unwrap(), cluster);
    assert_refused(tcp().parse(&"localhost\n".repeat(MAX_RANKS + 1)), "1 to 16384 ranks");
    assert_refused(Cluster::load("/dev/zero"), "/dev/zero: a cluster file holds at most 4 MiB");
}

#[test]
fn local_clusters_made_at_once_share_no_port() {
    let make = |name: &str| Cluster::local(40, name.parse().unwrap()).unwrap();
    let threads = TransportKind::VARIANTS.iter().map(|name| std::thread::spawn(move || make(name)));
    let mut seen = HashSet::new();
    for thread in threads.collect::<Vec<_>>() {
        for entry in thread.join().unwrap().ranks {
            assert!(entry.address.port() < 32768 && seen.insert(entry.address), "{}", entry.address);
            TcpListener::bind(entry.address).and_then(|_| UdpSocket::bind(entry.address)).unwrap();
        }
    }
    assert_refused(Cluster::local(0, TransportKind::Tcp), "this one has 0");
}

#[test]
fn credentials_are_named_and_never_shown() {
    let named = |path: &str| lone_cpu(&format!("transport = 'quic'\ncredentials = {path}"));
    let cluster = named("'/keys/a \"b\".key'").unwrap();
    assert_eq!(cluster.credentials, Some(CredentialsFile::at("/keys/a \"b\".key")));
    assert_eq!(Cluster::parse(&cluster.to_toml()).unwrap(), cluster);
    let home = std::env::home_dir().unwrap().join("a.key");
    assert_eq!(named("'~/a.key'").unwrap().credentials.unwrap().path(), home);
    let built = ClusterBuilder::new().credentials(Path::new("/b.key").to_owned()).parse(&cluster.to_toml());
    assert_eq!(built.unwrap().credentials, Some(CredentialsFile::at("/b.key")));

    let local = Cluster::local(1, TransportKind::Quic).unwrap();
    let path = local.credentials.as_ref().unwrap().path().to_owned();
    let text = std::fs::read_to_string(&path).unwrap();
    let pasted = named(&format!("'''{text}'''")).unwrap_err();
    assert!(pasted.to_string().contains("expected the name of the file"), "{pasted}");
    let shown = format!("{local:?} {} {:?} {pasted}", local.to_toml(), local.load_credentials().unwrap());
    assert!(!shown.contains(text.lines().nth(1).unwrap()) && shown.contains("Credentials { .. }"));
    drop(local);
    assert!(!std::fs::read_link(path).is_ok_and(|file| file.to_string_lossy().contains("credentials")));
}
