//! Send, recv and streams: tags, cuts and matching.

use accl_protocol::call::Op;
use accl_protocol::element::DType;
use accl_protocol::header::{MAX_STREAM_ID, TAG_ANY};

use super::PAIRS;
use crate::conform::case::{Act, Case, Count, Profile};
use crate::host::Memory::Stream;

pub(super) fn add(cases: &mut Vec<Case>) {
    for seats in PAIRS {
        let pair = |name: String, count: Count| Case::new(name, seats, Act::pair(0, 1, count));
        for &dtype in DType::FIRMWARE {
            for (mode, count) in [("eager", 7.into()), ("rendezvous", Count::EagerLimit(7))] {
                let acts = Act::pair(0, 1, count).map(|act| act.of(dtype).tag(5));
                cases.push(Case::new(format!("C1/send-{mode}-{dtype}"), seats, acts));
            }
        }
        for (name, more) in [("under", -1), ("at", 0), ("over", 1)] {
            cases.push(pair(format!("E1/send-{name}-eager-limit"), Count::EagerLimit(more)));
            for times in [1, 3] {
                let name = format!("E2/send-{name}-{times}-pieces");
                cases.push(pair(name, Count::Pieces(times, more)).with(Profile::Wide));
            }
            for times in [1, 2] {
                let name = format!("E3/send-{name}-{times}-segments");
                cases.push(pair(name, Count::Segments(times, more)).with(Profile::Cut));
            }
            // With its header, an eager message of 1008 f32 fills a packet. A write has no header.
            let near = |count: usize| Count::Elements(count.saturating_add_signed(more));
            cases.push(pair(format!("P4/send-{name}-1-packet"), near(1008)).with(Profile::Large));
            cases.push(pair(format!("R2/send-{name}-2-packets"), near(2048)));
            cases.push(pair(format!("P2/send-{name}-1-word"), near(16)));
        }
        cases.extend([
            pair("C1/send-1-element".into(), 1.into()),
            pair("E4/send-no-elements".into(), 0.into()).then(Act::pair(0, 1, 4)),
            pair("E3/send-cut-in-each-piece".into(), Count::Pieces(2, 44)).with(Profile::Cut),
            pair("E2/send-odd-pieces".into(), Count::Pieces(2, 82)).with(Profile::Odd),
            pair("P4/send-pieces-of-3-packets".into(), Count::Pieces(2, 1)).with(Profile::Large),
            pair("R1/send-before-the-offer".into(), Count::EagerLimit(9)).late(1),
            pair("R1/send-after-the-offer".into(), Count::EagerLimit(9)).late(0),
            pair("R2/send-host-memory".into(), Count::EagerLimit(9)).with(Profile::HostMemory),
            pair("M1/send-before-the-recv".into(), 9.into()).late(1),
        ]);
        matching(cases, seats);
        streams(cases, seats);
    }
}

fn matching(cases: &mut Vec<Case>, seats: &str) {
    for (name, sent, wanted) in
        [("0", 0, 0), ("highest", TAG_ANY - 1, TAG_ANY - 1), ("any", TAG_ANY, TAG_ANY)]
    {
        for (rule, mode, count) in [("H3", "eager", 5.into()), ("M5", "rendezvous", Count::EagerLimit(5))] {
            let [send, recv] = Act::pair(0, 1, count);
            cases.push(Case::new(
                format!("{rule}/send-{mode}-tag-{name}"),
                seats,
                [send.tag(sent), recv.tag(wanted)],
            ));
        }
    }
    let ([send, recv], [_, long]) = (Act::pair(0, 1, 16), Act::pair(0, 1, 32));
    let compressed = Act::pair(0, 1, Count::Pieces(2, 3)).map(Act::compressed);
    cases.extend([
        Case::new("M2/send-any-tag-to-tag-7", seats, [send, recv.tag(7)]),
        Case::new("M3/send-twice-to-one-recv", seats, [send, send, Act { sends: 2, ..long }]),
        Case::new("E1/send-compressed-over-eager-limit", seats, compressed),
        Case::new("A2/send-compressed-to-f16-buffer", seats, [send.compressed(), recv.of(DType::F16)]),
    ]);
}

/// A stream carries whole words, since over UDP an FPGA's is also given the padding (H4).
fn streams(cases: &mut Vec<Case>, seats: &str) {
    let put = |name: &str, id: u8, count: Count| {
        let read = Act::all(Op::Copy, count).by(1).input(Stream).stream(id);
        Case::new(name, seats, [Act::between(Op::StreamPut, 0, 1, count).stream(id)]).then([read])
    };
    for id in [0, 9, MAX_STREAM_ID] {
        cases.push(put(&format!("H4/stream_put-id-{id}"), id, 32.into()));
    }
    let ([send, recv], copy) = (Act::pair(0, 1, 32).map(|act| act.tag(3)), Act::all(Op::Copy, 32));
    let (to_other, read) = (Act::between(Op::StreamPut, 0, 1, 32).stream(9), copy.input(Stream).stream(9));
    cases.extend([
        put("C2/stream_put-over-eager-limit", 9, Count::EagerLimit(16)),
        put("E3/stream_put-cut-in-each-piece", 9, Count::Pieces(1, 112)).with(Profile::Cut),
        Case::new("C2/stream_put-compressed", seats, [to_other.compressed()])
            .then([read.by(1).of(DType::F16)]),
        Case::new("C2/stream_put-to-itself", seats, [to_other.by(1), read.by(1)]),
        Case::new("C2/stream_put-from-stream", seats, [copy.by(0).output(Stream)])
            .then([to_other.input(Stream).stream(0)])
            .then([read.by(1).stream(0)]),
        Case::new("H5/stream_put-between-sends", seats, [send, to_other, send, recv, recv])
            .then([read.by(1)]),
        Case::new("C1/send-from-stream", seats, [copy.by(0).output(Stream)]).then([send.input(Stream), recv]),
        Case::new("C1/recv-to-stream", seats, [send, recv.output(Stream)]).then([read.by(1).stream(3)]),
    ]);
}
