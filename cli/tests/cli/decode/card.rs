//! `accl decode` on the captures taken at a simulated card, as they are and changed (N1 to N8).

use std::fs;
use std::time::Duration;

use super::rig::{Capture, Decoded, path};
use super::segment::Segment;
use crate::assert_ends;

/// A fault's rule, its packet, and words of its text.
type Expected = (&'static str, u64, &'static str);

/// Each capture, the build that made it, and its faults. The wrong calls are those that the hosts saw.
const CAPTURES: [(&str, &str, &[Expected]); 29] = [
    ("bad-ring-wrap-minimal/card0", "dram", &[("N1", 11, "message 0 ")]),
    // Calls 6 and 108, of two messages each.
    ("bad-ring-wrap-allreduce/card0", "dram", &[("N1", 56, "message 12 "), ("N1", 815, "message 217 ")]),
    // Call 59.
    (
        "bad-ring-wrap-fpgas-only-scaling/card0",
        "dram",
        &[("N2", 440, "message 118 "), ("N2", 443, "message 118 ")],
    ),
    (
        "bad-ring-wrap-fpgas-only-scaling/card1",
        "dram",
        &[("N2", 440, "message 118 "), ("N2", 443, "message 118 ")],
    ),
    (
        "bad-window-never-reopens/card0",
        "dram",
        &[("N3", 148, "after message 81: the card's window has been 1023")],
    ),
    ("bad-tcp-sent-before-initialize/card0", "bypass", &[("N4", 8, "message 0 came before")]),
    ("bad-udp-cpu-first/card0", "bypass", &[("N4", 517, "message 0 is lost")]),
    ("bad-udp-cpu-late/card0", "bypass", &[("N4", 514, "message 0 is lost")]),
    ("bad-time-wait/card0", "bypass", &[]),
    ("bad-time-wait/card0b", "bypass", &[("N5", 5, "port 32768")]),
    ("bad-second-run-no-reset/card0", "bypass", &[("N6", 31, "was not reset")]),
    ("bad-late-dial/card0", "bypass", &[("N6", 7, "dialled so late")]),
    // All that this card sent and received went the right way.
    ("bad-misrouted/card1", "bypass", &[]),
    ("bad-misrouted/card2", "bypass", &[("N6", 33, "message 0 is for rank 1")]),
    ("bad-fin-linger/card0", "bypass", &[("N7", 34, "as packet 28 shows")]),
    ("bad-fin-linger/card2", "bypass", &[("N7", 34, "to this card in packet 28")]),
    ("bad-loss-dram/card0", "dram", &[("N8", 26, "message 2 was lost or late, and came in packet 24")]),
    ("good-tcp-aligned-padded/card0", "dram", &[]),
    ("good-tcp-window-reserve/card0", "dram", &[]),
    ("good-tcp-call-allreduce/card0", "bypass", &[]),
    ("good-tcp-call-bcast/card0", "bypass", &[]),
    ("good-tcp-loss-bypass/card0", "bypass", &[]),
    ("good-tcp-mtu1500/card0", "bypass", &[]),
    ("good-tcp-mtu9000/card0", "bypass", &[]),
    ("good-tcp-three-ranks/card0", "bypass", &[]),
    ("good-tcp-three-ranks/card2", "bypass", &[]),
    ("good-udp-call-allreduce/card0", "bypass", &[]),
    ("good-udp-mtu1500/card0", "bypass", &[]),
    ("good-udp-mtu9000/card0", "bypass", &[]),
];

const UNCHECKED: &str = "not checked: whether a packet crosses a card's receive ring wrongly (N1, N2)";
const PADDED: &str = "good-tcp-aligned-padded/card0";

#[test]
fn each_capture_shows_its_faults_and_no_others() {
    let folders = fs::read_dir(path("captures/card")).unwrap().map(|entry| entry.unwrap().path());
    let files = folders.filter_map(|folder| fs::read_dir(folder).ok()).flatten();
    let is_capture = |file: &fs::DirEntry| file.path().extension().is_some_and(|end| end == "pcap");
    assert_eq!(files.map(Result::unwrap).filter(is_capture).count(), CAPTURES.len());

    for (name, build, expected) in CAPTURES {
        let decoded = Decoded::file(&path(&format!("captures/card/{name}.pcap")), &flags(name, build));
        assert_faults(name, &decoded, expected);
        assert!(!decoded.says("not checked") && !decoded.says("passed over"), "{name}");
    }
}

#[test]
fn a_card_is_known_by_its_handshake_or_its_scan() {
    // A card's silence says nothing without the ranks.
    let needs_cluster = |name: &str| name.contains("second-run") || name.contains("late-dial");
    for (name, build, expected) in CAPTURES {
        let decoded = load(name).decode(&format!("--tcp-build {build}"));
        let expected =
            expected.iter().filter(|_| !needs_cluster(name)).map(|&(rule, packet, _)| (rule, packet, ""));
        assert_faults(name, &decoded, &Vec::from_iter(expected));
    }
}

#[test]
fn without_a_build_only_what_the_capture_shows_is_flagged() {
    for (name, _, expected) in CAPTURES {
        let decoded = load(name).decode(&cluster(name));
        assert_faults(name, &decoded, if name.contains("ring-wrap") { &[] } else { expected });
        let shows_dram = name.contains("window") || name.contains("loss-dram") || name == PADDED;
        assert_eq!(decoded.says("taken for a DRAM build"), shows_dram, "{name}");
        if name.contains("ring-wrap") || name.contains("udp") {
            assert_eq!(decoded.says(UNCHECKED) && decoded.says("--tcp-build"), name.contains("ring-wrap"));
        }
    }
}

#[test]
fn the_cluster_file_may_name_the_build_and_the_flag_outranks_it() {
    let name = "bad-ring-wrap-minimal/card0";
    let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
    let text = fs::read_to_string(path("captures/card/bad-ring-wrap-minimal/cluster.toml")).unwrap();
    fs::write(&file, text + "tcp_build = 'dram'\n").unwrap();
    let cluster = format!("--cluster {}", file.path().display());
    assert_faults(name, &load(name).decode(&cluster), &[("N1", 11, "after 516 bytes")]);
    assert_faults(name, &load(name).decode(&format!("{cluster} --tcp-build bypass")), &[]);

    let name = "bad-loss-dram/card0";
    assert_ends(&load(name).decode(&flags(name, "bypass")).output, 0, "0 faults");
    assert!(load(name).decode(&flags(name, "bypass")).says("tcp_build should be dram"));
}

#[test]
fn a_capture_may_begin_after_the_handshake() {
    for (name, build, expected) in CAPTURES.into_iter().filter(|(name, ..)| !name.contains("udp")) {
        let mut capture = load(name);
        let Some(first) = capture.segments().find(|(_, segment)| !segment.payload().is_empty()) else {
            continue;
        };
        let first = first.0;
        capture.remove(0..first);
        let remaining = expected.iter().filter(|(_, packet, _)| *packet > first as u64);
        let expected = Vec::from_iter(remaining.map(|&(rule, packet, _)| (rule, packet - first as u64, "")));
        let decoded = capture.decode(&flags(name, build));
        assert_faults(name, &decoded, &expected);
    }
    let mut capture = load(PADDED);
    capture.remove(0..20);
    assert!(capture.decode("--tcp-build dram").says("name the cards with --cluster"));
}

#[test]
fn a_good_capture_is_good_from_any_packet_and_to_any() {
    for name in ["good-tcp-loss-bypass/card0", "good-tcp-call-bcast/card0"] {
        let whole = load(name);
        for cut in 1..whole.frames.len() {
            for part in [0..cut, cut..whole.frames.len()] {
                let mut capture = whole.clone();
                capture.remove(part.clone());
                assert_faults(
                    &format!("{name} without {part:?}"),
                    &capture.decode(&flags(name, "dram")),
                    &[],
                );
            }
        }
    }
}

/// N1, N2: the one message of 1088 bytes, moved so that a line falls so many bytes into it.
#[test]
fn a_crossing_is_wrong_where_the_engine_reads_it_wrongly() {
    let name = "bad-ring-wrap-minimal/card0";
    for (before, is_wrong) in [(1, true), (64, false), (512, false), (520, true), (1087, true), (1088, false)]
    {
        let mut capture = load(name);
        capture.renumber(CPU, 516u32.wrapping_sub(before));
        let expected: &[_] = if is_wrong { &[("N1", 11, "message 0")] } else { &[] };
        assert_faults(&format!("{before} bytes"), &capture.decode(&flags(name, "dram")), expected);
    }
    // A scaled build, whose first message of 1088 bytes starts at a line.
    let name = "good-tcp-loss-bypass/card0";
    for (before, is_wrong) in [(512, true), (516, true), (1088, false)] {
        let mut capture = load(name);
        capture.renumber(CPU, 0u32.wrapping_sub(before));
        let expected: &[_] = if is_wrong { &[("N2", 10, "message 0")] } else { &[] };
        assert_faults(&format!("{before} bytes, scaled"), &capture.decode(&flags(name, "dram")), expected);
    }
}

/// N1: 1064 bytes of message, and 24 of padding.
#[test]
fn a_line_in_the_padding_does_no_harm() {
    for (before, expected) in [(1063, &[("N1", 10, "the other 1")][..]), (1064, &[])] {
        let mut capture = load(PADDED);
        capture.remove(10..capture.frames.len());
        capture.renumber(CPU, 0x10000 - 0x5bc0 - before);
        assert_faults(PADDED, &capture.decode(&flags(PADDED, "dram")), expected);
    }
}

/// P5: a card drops the rest of a message's last word, and takes the next for a header.
#[test]
fn a_further_word_of_zeros_is_no_padding() {
    let mut capture = load(PADDED);
    capture.remove(10..capture.frames.len());
    let mut longer = Segment::of(&capture.frames[9]).unwrap();
    longer.append(&[0; 64]);
    capture.frames[9] = longer.frame;
    assert_faults(PADDED, &capture.decode(&flags(PADDED, "dram")), &[("P5", 10, "empty")]);
}

/// N8: a capture further down the wire lacks the lost segment.
#[test]
fn a_loss_shows_wherever_the_capture_was_taken() {
    let name = "bad-loss-dram/card0";
    let mut capture = load(name);
    capture.remove(12..13);
    assert_faults(name, &capture.decode(&cluster(name)), &[("N8", 25, "reaches into message 7")]);

    // Without the repeated acknowledgements, the segment came again for nothing.
    let mut capture = load(name);
    [24, 22, 20, 18, 16].into_iter().for_each(|at| capture.remove(at..at + 1));
    assert_faults(name, &capture.decode(&flags(name, "dram")), &[]);
}

/// N8: a bypass build's recovery, changed so that the card proves to have kept message 6 when message 5 comes again.
#[test]
fn a_further_hole_shows_during_a_recovery() {
    let name = "good-tcp-loss-bypass/card0";
    let mut capture = load(name);
    // Messages 3 and 4 are acknowledged together, which closes the first hole.
    capture.remove(30..32);
    capture.remove(26..27);
    let mut decoded = capture.decode(&flags(name, "dram"));
    decoded.events.retain(|event| event["packet"].as_u64() > Some(28));
    let expected = [("N8", 30, "a segment of message 5 was lost or late, and came in packet 29")];
    assert_faults(name, &decoded, &expected);
}

/// N8: a card sends again all that is unacknowledged as one segment, which any build takes for one packet.
#[test]
fn a_retransmission_that_joins_messages_is_flagged_once_it_is_taken() {
    let name = "bad-fin-linger/card2";
    let mut capture = load(name);
    let mut answer = Segment::of(&capture.frames[34]).unwrap();
    answer.set_acknowledgement(answer.acknowledgement() + 640);
    capture.frames.push(answer.frame);
    capture.times.push(capture.times[37]);
    capture.remove(27..33);
    assert_faults(
        name,
        &capture.decode(&flags(name, "bypass")),
        &[("N8", 33, "the sender joined its packets")],
    );
}

/// N4: the capture of a card's host that starts while a CPU rank is already sending.
#[test]
fn a_datagram_before_the_cards_scan_is_lost() {
    let name = "good-udp-call-allreduce/card0";
    let mut capture = load(name);
    capture.remove(513..516);
    capture.frames.rotate_right(1);
    assert_faults(name, &capture.decode(&cluster(name)), &[("N4", 1, "still scanning")]);
}

/// N4: a card that sends nothing may have had nothing to send, unless the other rank waited for it.
#[test]
fn a_message_before_the_cards_dial_is_a_fault_once_its_sender_gives_up() {
    let name = "good-tcp-call-allreduce/card0";
    let mut capture = load(name);
    // What remains is the first message, both handshakes and the CPU rank's FIN.
    capture.remove(20..24);
    capture.remove(12..19);
    let decoded = capture.decode(&flags(name, "bypass"));
    assert!(decoded.faults().is_empty() && decoded.says("may have discarded it"));
    capture.times[12] += Duration::from_secs(5);
    assert_faults(name, &capture.decode(&flags(name, "bypass")), &[("N4", 8, "message 0 came before")]);
}

/// N5: after a reset a card's SYN is the very same, and starts a new connection all the same.
#[test]
fn two_runs_may_be_in_one_capture() {
    let (mut capture, second) = (load("bad-time-wait/card0"), load("bad-time-wait/card0b"));
    let messages =
        |capture: &Capture| capture.decode("").events.iter().filter(|it| it["type"] == "eager").count();
    let (apart, first_len) = (messages(&capture) + messages(&second), capture.frames.len() as u64);
    capture.frames.extend(second.frames);
    capture.times.extend(second.times);
    let decoded = capture.decode(&flags("bad-time-wait/card0", "bypass"));
    assert_faults("both runs", &decoded, &[("N5", first_len + 5, "")]);
    assert_eq!(messages(&capture), apart);
}

/// N7: a reset does what a FIN does, and a close that reaches no card does nothing.
#[test]
fn any_close_that_a_card_takes_is_a_fault() {
    let name = "bad-fin-linger/card2";
    let mut capture = load(name);
    let mut reset = Segment::of(&capture.frames[27]).unwrap();
    reset.set_flags(Segment::RST);
    capture.remove(28..33);
    capture.frames[27] = reset.frame;
    assert_faults(name, &capture.decode(&flags(name, "bypass")), &[("N7", 29, "in packet 28")]);
    capture.remove(27..28);
    assert_faults(name, &capture.decode(&flags(name, "bypass")), &[]);
}

/// P1, T5: the sender's capture has frames of ten packets, which its network card cuts at the MSS of its SYN.
#[test]
fn a_frame_under_offload_is_judged_by_its_cuts() {
    let messages = |decoded: &Decoded| decoded.events.iter().filter(|it| it["type"] == "eager").count();
    let expected = messages(&load(PADDED).decode(""));
    for flags in [flags(PADDED, "dram"), "--tcp-build dram".into()] {
        let decoded = offloaded(1088).decode(&flags);
        assert_faults(PADDED, &decoded, &[]);
        assert!(messages(&decoded) == expected && !decoded.says("note"));

        let faults = offloaded(1152).decode(&flags).faults();
        assert!(faults[0].starts_with("P1: a packet of 1152 bytes, which offload cuts"), "{faults:?}");
    }
    // Without the handshake the cuts are not known.
    let mut late = offloaded(1088);
    late.remove(0..9);
    let decoded = late.decode(&flags(PADDED, "dram"));
    assert!(decoded.faults().is_empty() && messages(&decoded) == expected && decoded.says("offload"));

    // A frame crosses a line as its packets do. This sender ends one at each line.
    let mut moved = offloaded(1088);
    moved.renumber(CPU, 4);
    let crossings = moved.decode(&flags(PADDED, "dram")).faults();
    assert!(crossings.len() == 3 && crossings.iter().all(|it| it.contains("the other 4")), "{crossings:?}");
}

/// The last byte of the CPU rank's address.
const CPU: u8 = 11;

/// The padded messages in frames of ten, from a sender whose SYN names `mss`.
fn offloaded(mss: u16) -> Capture {
    let mut capture = load(PADDED);
    let (at, mut syn) =
        capture.segments().find(|(_, it)| it.is_from(CPU) && it.flags() == Segment::SYN).unwrap();
    syn.set_mss(mss);
    capture.frames[at] = syn.frame;
    let data: Vec<_> = capture.segments().filter(|(_, it)| !it.payload().is_empty()).collect();
    // Only the last packet of a frame can be short.
    let frames = data.chunk_by(|(_, earlier), _| earlier.payload().len() == 1088);
    for frame in Vec::from_iter(frames.flat_map(|run| run.chunks(10))).into_iter().rev() {
        let (at, mut joined) = frame[0].clone();
        frame[1..].iter().rev().for_each(|&(later, _)| capture.remove(later..later + 1));
        frame[1..].iter().for_each(|(_, segment)| joined.append(segment.payload()));
        capture.frames[at] = joined.frame;
    }
    capture
}

fn load(name: &str) -> Capture {
    Capture::load_timed(&format!("card/{name}.pcap"))
}

fn cluster(name: &str) -> String {
    let file = path(&format!("captures/card/{name}")).with_file_name("cluster.toml");
    format!("--cluster {}", file.display())
}

fn flags(name: &str, build: &str) -> String {
    format!("{} --tcp-build {build}", cluster(name))
}

#[track_caller]
fn assert_faults(name: &str, decoded: &Decoded, expected: &[Expected]) {
    let found: Vec<_> = decoded.events.iter().filter(|event| event["type"] == "fault").collect();
    let is_expected = found.len() == expected.len()
        && found.iter().zip(expected).all(|(event, (rule, packet, words))| {
            event["rule"] == *rule
                && event["packet"] == *packet
                && event["text"].as_str().unwrap().contains(words)
        });
    assert!(is_expected, "{name}: expected {expected:?}, found {:#?}", decoded.faults());
    assert_eq!(decoded.output.status.code(), Some(i32::from(!expected.is_empty())), "{name}");
}
