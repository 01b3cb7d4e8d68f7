//! Decoding what tcpdump and tshark capture between network namespaces, and the dissector beside it.
//!
//! With `ACCL_KEEP_CAPTURES` set to a folder, the captures of the recorded calls are left there.

mod dissector;
mod sniffer;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::ExitCode;

use accl_interop::decode::{Options, Summary, decode};
use accl_interop::messages;
use accl_interop::trace::Trace;
use accl_peer::cluster::{Cluster, RankKind};
use accl_peer::{Communicator, Function, Sequence};
use accl_testbed::{Host, INTERFACE};
use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};

use crate::sniffer::Sniffer;

const TCPDUMP: &str = "tcpdump -i wire";

fn main() -> ExitCode {
    if std::fs::read_to_string("/proc/self/setgroups").is_ok_and(|setting| setting.starts_with("deny")) {
        eprintln!("these tests did NOT run: tcpdump cannot start in a user namespace; run them as root");
        let trial = Trial::test("live_captures", || Err("tcpdump needs root".into())).with_ignored_flag(true);
        return libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code();
    }
    accl_testbed::main_with(
        &["tcpdump", "tshark", "nft"],
        &[
            ("tcp_with_an_fpga", || recorded_call("fpga-tcp.pcap", TCPDUMP, Wire::Jumbo)),
            ("udp_with_an_fpga", || recorded_call("fpga-udp.pcapng", "tshark -i wire", Wire::Jumbo)),
            ("roce_with_an_fpga", || recorded_call("fpga-roce.pcap", "tcpdump -i wire --nano", Wire::Jumbo)),
            ("tcp_between_cpus", || {
                recorded_call("cpu-tcp.pcap", "tcpdump -i any -y LINUX_SLL2", Wire::Ipv6)
            }),
            ("udp_between_cpus", || {
                recorded_call("cpu-udp.pcap", "tcpdump -i any -y LINUX_SLL", Wire::Offload)
            }),
            ("roce_between_cpus", || recorded_call("cpu-roce.pcapng", "tshark -i wire", Wire::Offload)),
            ("the_dissector_reads_padded_messages", padded),
            ("a_notice_shows_its_text", notice),
            ("tcp_under_loss", || under_loss("tcp")),
            ("roce_under_loss", || under_loss("roce")),
            ("a_careless_tcp_sender_is_blamed_and_offload_is_not", careless_tcp),
            ("a_careless_udp_sender_is_blamed", careless_udp),
        ],
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Wire {
    /// With finished checksums, as a switch's mirror port shows packets.
    Plain,
    Jumbo,
    Ipv6,
    Offload,
}

/// Makes the allreduce of one of upstream's recordings. Each rank of an `fpga` case takes the other for one.
fn recorded_call(name: &str, tool: &str, wire: Wire) {
    let [kind, transport, _] = name.split(['-', '.']).collect::<Vec<_>>()[..] else { panic!("{name}") };
    let trace = recording(transport);
    let hosts = hosts(wire);
    let sniffer = Sniffer::start(&hosts, tool);
    let (config, ipv6) = (&trace.config, wire == Wire::Ipv6);
    let settings = format!(
        "schedule = 'firmware'\nfirmware = {{ rx_buffer_size = {}, max_eager_bytes = {}, max_rendezvous_bytes = {} }}",
        config.rx_buffer_size, config.max_eager_bytes, config.max_rendezvous_bytes
    );
    run(&hosts, &cluster(transport, &settings, ipv6), kind == "fpga", |world| {
        let record = &trace.ranks[world.rank()];
        let before = record.seq_before.inbound.iter().zip(&record.seq_before.outbound);
        world
            .set_sequences(&Vec::from_iter(
                before.map(|(&inbound, &outbound)| Sequence { inbound, outbound }),
            ))
            .unwrap();
        let input = &record.calls[0].input.as_ref().unwrap().0;
        let mut values: Vec<f32> =
            input.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
        world.allreduce_in_place(&mut values, Function::Sum).unwrap();
    });
    let file = sniffer.finish();
    if let Some(folder) = std::env::var_os("ACCL_KEEP_CAPTURES") {
        std::fs::write(Path::new(&folder).join(name), std::fs::read(&file).unwrap()).unwrap();
    }

    let (events, summary) = decoded(&file, None);
    assert_eq!((summary.faults, summary.damage), (0, None), "{:?}", broken(&events));
    for rank in 0..2 {
        let essence =
            |event: &Value| json!([event["type"], event["count"], event["data"].as_str().unwrap_or("")]);
        let found: Vec<_> = sent_by(&events, rank)
            .filter(|event| event["text"].is_null() && event["type"] != "hello")
            .map(essence)
            .collect();
        let expected = messages::recorded(&trace, rank, 1 - rank).unwrap().into_iter();
        let expected: Vec<_> = expected
            .map(|it| json!([it.header.kind.to_string(), it.header.count, hex::encode(it.payload)]))
            .collect();
        assert!(found == expected, "rank {rank} sent other messages");
    }
    dissector::agrees(&file, &events);
}

/// T8, Q5: the capture is at one end, so it has packets that never arrived, and gaps that are filled later.
fn under_loss(transport: &str) {
    let hosts = Host::pair(1500);
    for host in &hosts {
        host.run("nft add table ip lossy");
        host.run("nft add chain ip lossy input { type filter hook input priority 0 ; }");
        host.run("nft add rule ip lossy input ip length > 1000 numgen inc mod 97 50 drop");
    }
    let sniffer = Sniffer::start(&hosts, TCPDUMP);
    let rounds = 40u8;
    run(&hosts, &cluster(transport, "", false), false, |world| {
        (0..rounds).for_each(|round| world.bcast(&mut [round; 20_001], usize::from(round % 2)).unwrap())
    });
    let (events, summary) = decoded(&sniffer.finish(), None);
    assert!(summary.faults == 0 && summary.repeated > 0, "{summary}");
    for round in 0..rounds {
        let pieces = events.iter().filter(|event| event["call"]["serial"] == round);
        let data: String = pieces.map(|event| event["data"].as_str().unwrap()).collect();
        assert!(data == hex::encode([round; 20_001]), "round {round}");
    }
}

/// X8: two ranks that disagree on a count tell each other so.
fn notice() {
    let hosts = Host::pair(1500);
    let sniffer = Sniffer::start(&hosts, TCPDUMP);
    run(&hosts, &cluster("tcp", "", false), false, |world| {
        world.allreduce_in_place(&mut vec![1i32; 4 + world.rank()], Function::Sum).unwrap_err();
    });
    let file = sniffer.finish();
    let (events, summary) = decoded(&file, None);
    let tells = |event: &Value| event["text"].as_str().is_some_and(|text| text.starts_with("{\"failed\""));
    assert!(summary.faults == 0 && events.iter().any(tells), "{summary}");
    dissector::agrees(&file, &events);
}

/// P2: a recording's messages, padded as for a card, in packets of the MSS that offload may hold together.
fn padded() {
    let trace = recording("tcp");
    for wire in [Wire::Plain, Wire::Offload] {
        let hosts = hosts(wire);
        hosts[0].set("ipv4/tcp_timestamps", "0");
        hosts.iter().for_each(|host| drop(host.run(&format!("ip link set {INTERFACE} mtu {}", 1408 + 40))));
        let sniffer = Sniffer::start(&hosts, TCPDUMP);
        let address = SocketAddr::from((hosts[1].ip, 5500));
        let listener = hosts[1].enter(|| TcpListener::bind(address)).unwrap();
        let mut sockets =
            [hosts[0].enter(|| TcpStream::connect(address)).unwrap(), listener.accept().unwrap().0];
        for rank in 0..2 {
            sockets[rank].set_nodelay(true).unwrap();
            for message in messages::recorded(&trace, rank, 1 - rank).unwrap() {
                let mut bytes = [&message.header.encode()[..], &message.payload].concat();
                bytes.resize(bytes.len().next_multiple_of(64), 0);
                sockets[rank].write_all(&bytes).unwrap();
                sockets[1 - rank].read_exact(&mut bytes).unwrap();
            }
        }
        let file = sniffer.finish();
        let (events, summary) = decoded(&file, None);
        let sent = (0..2).map(|rank| messages::recorded(&trace, rank, 1 - rank).unwrap().len()).sum();
        assert_eq!((summary.messages as usize, events.len()), (sent, sent), "{summary}");
        dissector::agrees(&file, &events);
    }
}

/// P1, P2: all that rank 0 sent in a recording, in one write.
fn careless_tcp() {
    let trace = recording("tcp");
    let bytes: Vec<u8> = trace.ranks[0].packets.iter().flat_map(|packet| packet.hex.0.clone()).collect();
    for (wire, rules) in [(Wire::Plain, &["P1", "P2"][..]), (Wire::Offload, &[])] {
        let hosts = hosts(wire);
        let sniffer = Sniffer::start(&hosts, TCPDUMP);
        let address = SocketAddr::from((hosts[1].ip, 5500));
        let listener = hosts[1].enter(|| TcpListener::bind(address)).unwrap();
        hosts[0].enter(|| TcpStream::connect(address)).unwrap().write_all(&bytes).unwrap();
        listener.accept().unwrap().0.read_to_end(&mut Vec::new()).unwrap();
        let (events, summary) = decoded(&sniffer.finish(), None);
        assert_eq!(broken(&events), rules, "{summary}");
        assert_eq!(summary.messages as usize, messages::recorded(&trace, 0, 1).unwrap().len());
        let mentions_offload =
            |event: &Value| event["text"].as_str().is_some_and(|text| text.contains("offload"));
        assert_eq!(events.iter().any(mentions_offload), wire == Wire::Offload);
    }
}

/// D1, P2, P3: a recording's datagrams, which do not fit the route, and then cut where they must not be.
fn careless_udp() {
    let (hosts, trace) = (Host::pair(1500), recording("udp"));
    let mut cluster = cluster("udp", "", false);
    (cluster.ranks[1].kind, cluster.ranks[1].max_segment_size) = (RankKind::Fpga, 8192);
    let [from, to] = [0, 1].map(|rank| cluster.ranks[rank].address);
    let _receiver = hosts[1].enter(|| UdpSocket::bind(to)).unwrap();
    let sender = hosts[0].enter(|| UdpSocket::bind(from)).unwrap();
    for (cut, rules) in [(4096, &["D1"][..]), (1000, &["P2"]), (64, &["P2", "P3"])] {
        let sniffer = Sniffer::start(&hosts, TCPDUMP);
        for datagram in trace.ranks[0].packets.iter().flat_map(|packet| packet.hex.0.chunks(cut)) {
            sender.send_to(datagram, to).unwrap();
        }
        let (events, _) = decoded(&sniffer.finish(), Some(&cluster));
        assert_eq!(broken(&events), rules, "cut at {cut}");
    }
}

fn recording(transport: &str) -> Trace {
    let name = match transport {
        "roce" => "cyt_rdma-allreduce-n2-f32-c2300-rndzv".into(),
        _ => format!("{transport}-allreduce-n2-f32-c2300-buf8k"),
    };
    Trace::load(Path::new(&format!("{}/traces/{name}.json", env!("CARGO_MANIFEST_DIR")))).unwrap()
}

fn hosts(wire: Wire) -> [Host; 2] {
    let hosts = Host::pair(if wire == Wire::Jumbo { 9000 } else { 1500 });
    for (host, last) in hosts.iter().zip(1..) {
        host.run(&match wire {
            Wire::Plain => format!("ethtool -K {INTERFACE} tx off"),
            Wire::Jumbo => continue,
            Wire::Ipv6 => format!("ip address add 2001:db8::{last}/64 dev {INTERFACE} nodad"),
            Wire::Offload => format!("ethtool -K {INTERFACE} tso on gso on tx-udp-segmentation on"),
        });
    }
    hosts
}

fn cluster(transport: &str, settings: &str, ipv6: bool) -> Cluster {
    let ip = |last| if ipv6 { format!("[2001:db8::{last}]") } else { format!("192.0.2.{last}") };
    let ranks = [1, 2].map(|last| format!("{{ kind = 'cpu', address = '{}:5500' }}", ip(last))).join(",");
    let text =
        format!("transport = '{transport}'\ntimeout = '60s'\nlinger = '50ms'\n{settings}\nrank = [{ranks}]");
    Cluster::parse(&text).unwrap()
}

fn run(hosts: &[Host; 2], cluster: &Cluster, as_fpgas: bool, work: impl Fn(&Communicator) + Sync) {
    let mut listeners = [0, 1].map(|rank| {
        let mut cluster = cluster.clone();
        cluster.ranks[1 - rank].kind = if as_fpgas { RankKind::Fpga } else { RankKind::Cpu };
        hosts[rank].enter(|| accl_peer::listen(&cluster, rank)).unwrap()
    });
    for rank in (0..2).filter(|_| as_fpgas && cluster.transport.to_string() == "roce") {
        let endpoint = listeners[rank].export_endpoint(1 - rank).unwrap();
        listeners[1 - rank].import_endpoint(rank, &endpoint).unwrap();
    }
    std::thread::scope(|scope| {
        for (host, listener) in hosts.iter().zip(listeners) {
            scope.spawn(|| host.enter(|| work(&listener.connect().unwrap())));
        }
    });
}

/// The events as `accl decode --json` prints them.
fn decoded(file: &Path, cluster: Option<&Cluster>) -> (Vec<Value>, Summary) {
    let (mut events, options) = (Vec::new(), Options { cluster, tcp_build: None, payload_bytes: 64 << 10 });
    let summary = decode(std::fs::File::open(file).unwrap(), options, &mut |event| {
        events.push(serde_json::to_value(event)?);
        Ok(())
    });
    (events, summary.unwrap())
}

/// The messages from a rank, whose IP address ends in its number plus one.
fn sent_by(events: &[Value], rank: usize) -> impl Iterator<Item = &Value> {
    let host =
        |event: &Value| event["from"].as_str().unwrap().parse::<SocketAddr>().unwrap().ip().to_string();
    events
        .iter()
        .filter(move |event| event["count"].is_u64() && host(event).ends_with(&(rank + 1).to_string()))
}

fn broken(events: &[Value]) -> Vec<&str> {
    let rules: std::collections::BTreeSet<_> =
        events.iter().filter_map(|event| event["rule"].as_str()).collect();
    rules.into_iter().collect()
}
