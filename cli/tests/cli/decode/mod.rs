//! `accl decode` on traces, and on captures that tcpdump and tshark wrote, as they are and changed.

mod card;
mod rig;
mod segment;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use accl_interop::messages;
use accl_interop::trace::{self, Trace};
use pcap_file::pcap::PcapTsResolution;
use pcap_file::{DataLink, Endianness};
use serde_json::json;

use self::rig::{CAPTURES, Capture, Decoded, IP, UDP_PAYLOAD, essence, path, recorded};
use crate::{accl, assert_ends, text};

const ETHERNET: [&str; 4] = ["fpga-tcp.pcap", "fpga-udp.pcapng", "fpga-roce.pcap", "cpu-roce.pcapng"];

#[test]
fn captures_show_the_messages_of_upstreams_recordings() {
    CAPTURES.iter().for_each(|name| Decoded::file(&path("captures").join(name), "").assert_is(name));
}

#[test]
fn traces_show_their_messages_and_no_fault() {
    for file in trace::files(&path("traces")).unwrap() {
        let (trace, decoded) = (Trace::load(&file).unwrap(), Decoded::file(&file, ""));
        assert_ends(&decoded.output, 0, "0 faults");
        for (from, to) in
            (0..trace.world_size).flat_map(|from| (0..trace.world_size).map(move |to| (from, to)))
        {
            let found =
                decoded.events.iter().filter(|event| event["from_rank"] == from && event["to_rank"] == to);
            let expected = messages::recorded(&trace, from, to).unwrap();
            let expected = expected
                .iter()
                .map(|it| json!([it.header.kind.to_string(), it.header.count, hex::encode(&it.payload)]));
            assert!(found.map(essence).eq(expected), "{}, rank {from} to rank {to}", trace.name);
        }
    }
}

#[test]
fn text_names_ranks_calls_and_kinds() {
    let run = |flags: &str, name: &str| accl(flags).arg(path("captures").join(name)).output().unwrap().stdout;
    let line =
        "tcp rank 0 > rank 1: eager 4096 bytes, src 0, seqn 4, tag any [allreduce #0 of 2300 f32, sum, comm";
    assert!(text(&run("decode", "cpu-tcp.pcap")).contains(line));
    assert!(text(&run("decode", "cpu-udp.pcap")).contains("bytes: {\"version\":"));

    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, "192.0.2.1\r\n192.0.2.2\r\n").unwrap();
    let flags =
        format!("decode --cluster {} --transport tcp --cpu-ranks 0 --start-port 5500", list.path().display());
    let named = run(&flags, "fpga-tcp.pcap");
    assert!(
        text(&named)
            .contains("tcp rank 0 > rank 1 (fpga): eager 4096 bytes, src 0, seqn 4, tag any: dbcdcac2")
    );
}

#[test]
fn the_form_of_a_capture_makes_no_difference() {
    for name in ETHERNET {
        let mut capture = Capture::load(name);
        (capture.header.endianness, capture.header.ts_resolution) =
            (Endianness::Big, PcapTsResolution::NanoSecond);
        let decoded = capture.decode("");
        decoded.assert_is(name);
        assert!(
            decoded
                .events
                .iter()
                .all(|event| event["time_ns"] == 1000 * (event["packet"].as_u64().unwrap() - 1))
        );

        let mut tagged = capture.clone();
        for frame in &mut tagged.frames {
            frame.splice(12..12, [0x88, 0xa8, 0, 7, 0x81, 0, 0, 9]);
            frame.extend([0xfc; 4]);
        }
        tagged.decode("").assert_is(name);
        capture.header.datalink = DataLink::RAW;
        capture.frames.iter_mut().for_each(|frame| drop(frame.drain(..IP)));
        capture.decode("").assert_is(name);
    }
}

/// T6, Q5.
#[test]
fn tcp_and_roce_packets_may_come_late_and_twice() {
    for name in ["fpga-tcp.pcap", "fpga-roce.pcap"] {
        let mut capture = Capture::load(name);
        let [_, second, third, ..] = capture.data_frames()[..] else { panic!("{name}") };
        capture.frames.swap(second, third);
        capture.frames.insert(third + 1, capture.frames[second].clone());
        let decoded = capture.decode("");
        decoded.assert_is(name);
        assert!(decoded.says("1 packet came again\n1 packet came out of order"), "{name}");
    }
}

#[test]
fn a_capture_may_start_anywhere() {
    for name in CAPTURES {
        let (mut capture, mut partial) = (Capture::load(name), 0);
        while !capture.frames.is_empty() {
            capture.frames.remove(0);
            let decoded = capture.decode("");
            assert_eq!(decoded.faults(), [""; 0], "{name}, the last {} frames", capture.frames.len());
            let (sent, all) = (decoded.sent(0), recorded(name, 0));
            assert!(all.ends_with(&sent), "{name}, the last {} frames", capture.frames.len());
            partial += usize::from((1..all.len()).contains(&sent.len()));
        }
        assert!(partial > 0, "{name}");
    }
}

#[test]
fn a_short_snap_length_loses_payload_and_blames_nobody() {
    for (name, snap) in CAPTURES.iter().flat_map(|name| [60, 96, 160, 1000].map(|snap| (name, snap))) {
        let decoded = Decoded::bytes(&Capture::load(name).file(snap), "");
        assert_ends(&decoded.output, 0, "lost bytes to the snap length");
        let (sent, all) = (decoded.sent(0), recorded(name, 0));
        // Between CPU ranks a header may be anywhere in a packet.
        if name.starts_with("fpga") && snap >= 160 {
            assert_eq!(sent.len(), all.len(), "{name}");
            for (sent, whole) in sent.iter().zip(all) {
                assert!(
                    sent[1] == whole[1] && whole[2].as_str().unwrap().starts_with(sent[2].as_str().unwrap())
                );
            }
        }
    }
}

/// H5, D4, D9. On TCP and RoCE the receiver has what the capture lacks.
#[test]
fn a_missing_packet_is_a_fault_on_udp_alone() {
    let cases = [
        ("fpga-udp.pcapng", 2..4, "H5: seqn 6 came where 5 was due: 1 message is missing"),
        ("fpga-udp.pcapng", 3..4, "D4: the first datagram of message 6 came within message 5"),
        ("fpga-udp.pcapng", 2..3, "D4: a datagram of 64 bytes starts no message"),
        ("cpu-udp.pcap", 2..3, "D9: datagram"),
    ];
    for (name, lost, fault) in cases {
        let mut capture = Capture::load(name);
        capture.data_frames()[lost].iter().rev().for_each(|&at| drop(capture.frames.remove(at)));
        let decoded = capture.decode("");
        assert!(decoded.faults()[0].starts_with(fault), "{:?}", decoded.faults());
        assert_eq!(
            (decoded.output.status.code(), decoded.sent(0).last()),
            (Some(1), recorded(name, 0).last())
        );
    }
    for name in ["fpga-tcp.pcap", "fpga-roce.pcap"] {
        let mut capture = Capture::load(name);
        capture.frames.remove(capture.data_frames()[2]);
        let decoded = capture.decode("");
        assert!(decoded.says("the capture lacks") && decoded.says("0 faults"), "{name}");
        assert_eq!(decoded.sent(0).last(), recorded(name, 0).last());
    }
}

#[test]
fn a_changed_byte_names_its_rule() {
    // The capture, which of rank 0's frames, the place in the datagram, and the new bytes.
    let cases: [(_, usize, usize, &[u8], _); 6] = [
        ("fpga-udp.pcapng", 4, 40, &[1], "H2: bytes 32 to 63"),
        ("fpga-udp.pcapng", 4, 16, &[20], "H4: a message for stream 11 has tag"),
        ("fpga-udp.pcapng", 4, 12, &[4], "H5: seqn 4 came where 6 was due: it is repeated or late"),
        ("fpga-roce.pcap", 2, 0, &[12], "Q3: packet"),
        ("fpga-roce.pcap", 2, 0, &[1], "Q3: packet"),
        ("cpu-roce.pcapng", usize::MAX, 20, &[0x55], "Q4: packet"),
    ];
    for (name, index, at, bytes, fault) in cases {
        let mut capture = Capture::load(name);
        let frames: Vec<_> =
            capture.data_frames().into_iter().filter(|&at| capture.frames[at][IP + 9] == 17).collect();
        capture.frames[frames[index.min(frames.len() - 1)]][UDP_PAYLOAD + at..][..bytes.len()]
            .copy_from_slice(bytes);
        let faults = capture.decode("--faults").faults();
        assert!(faults.first().is_some_and(|first| first.starts_with(fault)), "{fault}: {faults:?}");
    }
}

#[test]
fn a_changed_frame_names_its_rule() {
    // It gets the frames of rank 0 that hold data.
    type Change = fn(&mut [&mut Vec<u8>]);
    const BTH: usize = 12;
    let cases: [(_, Change, _); 7] = [
        ("fpga-udp.pcapng", |frames| frames[4][UDP_PAYLOAD + 22] = 2, "U1"),
        ("fpga-tcp.pcap", |frames| frames[0][IP + 20 + 13] |= 1, "T4"),
        (
            "cpu-udp.pcap",
            |frames| {
                // Its link layer is not Ethernet, so the prefix is found from the IP addresses.
                let addresses = frames[2].windows(4).position(|bytes| bytes == [192, 0, 2, 1]).unwrap();
                frames[2][addresses + 16] = 0x11;
            },
            "D8",
        ),
        ("fpga-roce.pcap", |frames| frames.last_mut().unwrap()[UDP_PAYLOAD + BTH + 22] = 0, "Q1"),
        ("fpga-roce.pcap", |frames| frames.last_mut().unwrap()[IP + 3] += 4, "Q9"),
        (
            "cpu-tcp.pcap",
            |frames| {
                let last = frames.last_mut().unwrap();
                let context = last.len() - 504 - 32;
                last[context..][..8].fill(0);
            },
            "X1",
        ),
        // The address list leaves the FPGA with upstream's default segment, which these messages exceed.
        ("fpga-tcp.pcap", |_| {}, "E3"),
    ];
    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, "192.0.2.1\n192.0.2.2\n").unwrap();
    let cluster =
        format!("--cluster {} --transport tcp --cpu-ranks 0 --start-port 5500", list.path().display());
    for (name, change, rule) in cases {
        let mut capture = Capture::load(name);
        // The capture of CPU ranks over TCP is of IPv6, so there it is the frames of both ranks.
        let (ours, both) = (capture.data_frames(), name == "cpu-tcp.pcap");
        let frames = capture.frames.iter_mut().enumerate();
        let chosen = frames.filter(|(at, frame)| if both { frame.len() > 600 } else { ours.contains(at) });
        change(&mut chosen.map(|(_, frame)| frame).collect::<Vec<_>>());
        let faults = capture.decode(if rule == "E3" { &cluster } else { "" }).faults();
        assert!(faults.first().is_some_and(|first| first.starts_with(rule)), "{rule}: {faults:?}");
    }
}

/// Z5.
#[test]
fn a_trace_with_a_packet_shorter_than_its_prefix_says_so() {
    let files = trace::files(&path("traces")).unwrap();
    let mut traces = files.iter().map(|file| Trace::load(file).unwrap());
    let mut trace = traces.find(|trace| trace.name.starts_with("cyt_rdma-allreduce")).unwrap();
    trace.ranks[0].packets[0].hex.0.truncate(3);
    let faults = Decoded::bytes(&serde_json::to_vec(&trace).unwrap(), "").faults();
    assert_eq!(faults[0], "Z5: a packet is shorter than its prefix");
}

/// In a trace every packet is as it was sent.
#[test]
fn a_packet_cut_wrongly_names_its_rule() {
    type Change = fn(&mut Vec<trace::Packet>);
    fn shift(packets: &mut [trace::Packet], at: usize) {
        let tail = packets[0].hex.0.split_off(at);
        packets[1].hex.0.splice(..0, tail);
    }
    let cases: [(_, Change, _); 7] = [
        ("tcp", |packets| shift(packets, 4000), "P2"),
        ("tcp", |packets| shift(packets, 64), "P3"),
        ("tcp", |packets| shift(&mut packets[3..], 32), "P2 P1"),
        ("tcp", |packets| packets[4].hex.0[..4].fill(0), "P5"),
        ("tcp", |packets| packets[4].hex.0[22] = 9, "H1"),
        ("udp", |packets| packets[4].hex.0.truncate(64 + 504), "D2"),
        ("udp", |packets| packets.truncate(1), ""),
    ];
    for (backend, change, rules) in &cases {
        let mut trace =
            Trace::load(&path(&format!("traces/{backend}-allreduce-n2-f32-c2300-buf8k.json"))).unwrap();
        change(&mut trace.ranks[0].packets);
        let decoded = Decoded::bytes(&serde_json::to_vec(&trace).unwrap(), "");
        let broken: Vec<_> = decoded.events.iter().filter_map(|event| event["rule"].as_str()).collect();
        assert_eq!(broken.join(" "), *rules);
        assert_eq!(decoded.says("\"lacks\":64"), rules.is_empty());
    }
}

#[test]
fn other_traffic_is_passed_over_and_quic_is_named() {
    let mut capture = Capture::load("fpga-udp.pcapng");
    let model = capture.frames[capture.data_frames()[0]].clone();
    // More flows than are kept at once, of datagrams that begin as a CPU rank's do.
    let strangers = (0..70_000u32).map(|flow| {
        let mut frame = model[..UDP_PAYLOAD + 16].to_vec();
        frame[IP + 2..][..2].copy_from_slice(&44u16.to_be_bytes());
        frame[IP + 18..][..6]
            .copy_from_slice(&[[9, (flow >> 16) as u8], [(flow >> 8) as u8, flow as u8], [0, 9]].concat());
        frame[UDP_PAYLOAD..].copy_from_slice(b"\xa4\0\0\0seven\0\0\0\0\0\0\0");
        frame
    });
    let mut quic = model.clone();
    quic[IP + 21] ^= 1;
    quic[UDP_PAYLOAD..].fill(0x5a);
    quic[UDP_PAYLOAD..][..6].copy_from_slice(&[0xc3, 0, 0, 0, 1, 8]);
    let middle = capture.data_frames()[3];
    capture.frames.splice(middle..middle, strangers.chain([quic]));
    let decoded = capture.decode("");
    decoded.assert_is("fpga-udp.pcapng");
    assert!(decoded.says("1 packet showed QUIC, which is encrypted"));
}

#[test]
fn a_file_cut_short_gives_what_it_holds() {
    for name in ["fpga-tcp.pcap", "fpga-udp.pcapng"] {
        let bytes = fs::read(path("captures").join(name)).unwrap();
        let decoded = Decoded::bytes(&bytes[..bytes.len() * 3 / 4], "");
        assert_ends(&decoded.output, 1, "it is cut short");
        assert_eq!(decoded.sent(0)[0], recorded(name, 0)[0]);
    }
    let refusals: [(&[u8], _); 4] = [
        (b"", "it is empty"),
        (b"\x1f\x8b\x08\0", "zcat"),
        (b"GIF89a", "no pcap file"),
        (b"{}", "no trace: missing field"),
    ];
    refusals.iter().for_each(|(bytes, reason)| assert_ends(&Decoded::bytes(bytes, "").output, 2, reason));
}

#[test]
fn a_pipe_is_decoded_as_it_comes_until_the_reader_leaves() {
    let mut command = accl("decode -");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut input, file) = (child.stdin.take().unwrap(), Capture::load("fpga-udp.pcapng").file(200));
    input.write_all(&file).unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(line.contains("eager 4096 bytes"), "{line}");
    // The same records again and again: only the closed output can end this.
    while input.write_all(&file[24..]).is_ok() {}
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(1), ""));
}
