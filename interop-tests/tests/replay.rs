//! A CPU rank against the recordings of upstream's emulator.

use std::path::Path;

use accl_interop::messages;
use accl_interop::replay::{Verdict, replay};
use accl_interop::trace::{self, Backend, Trace};
use accl_protocol::faults;
use accl_protocol::header::Header;
use accl_protocol::settings::Fault;

fn load(folder: &str) -> Vec<Trace> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("traces").join(folder);
    trace::files(&folder).unwrap().iter().map(|file| Trace::load(file).unwrap()).collect()
}

fn good_traces() -> Vec<Trace> {
    ["", "extra"].into_iter().flat_map(load).collect()
}

/// H1 to H5, E1 to E3, M1 to M3, R1 to R3, A1 to A3, C1 to C11.
#[test]
fn every_good_trace_matches_in_every_role() {
    let traces = good_traces();
    assert!(traces.len() >= 325);
    let verdicts = traces.iter().map(|trace| (&trace.name, replay(trace)));
    let failures: Vec<_> = verdicts.filter(|(_, verdict)| *verdict != Verdict::Matched).collect();
    assert!(failures.is_empty(), "{} failed: {:#?}", failures.len(), &failures[..failures.len().min(12)]);
}

#[test]
fn one_changed_bit_fails() {
    for trace in load("") {
        let sender = trace.ranks.iter().position(|record| !record.packets.is_empty()).unwrap();
        let prefix = if trace.backend == Backend::CytRdma { 64 } else { 0 };
        // The count, tag, source and sequence number of a header, or the start of a write.
        for byte in [0, 4, 8, 12, 64].map(|byte| prefix + byte) {
            let mut changed = trace.clone();
            let Some(byte) = changed.ranks[sender].packets[0].hex.0.get_mut(byte) else { continue };
            *byte ^= 1;
            assert!(matches!(replay(&changed), Verdict::Failed(_)), "{}", trace.name);
        }
        let mut changed = trace.clone();
        let calls = changed.ranks.iter_mut().flat_map(|record| &mut record.calls);
        if let Some(output) = calls.filter_map(|call| call.output.as_mut()).next_back() {
            *output.0.last_mut().unwrap() ^= 0x10;
            assert!(matches!(replay(&changed), Verdict::Failed(_)), "{}: output", trace.name);
        }
    }
}

/// H1: the encoder gives back upstream's own bytes.
#[test]
fn recorded_headers_survive_a_round_trip() {
    for trace in load("").iter().filter(|trace| trace.backend == Backend::Tcp) {
        for packet in trace.ranks.iter().filter_map(|record| record.packets.first()) {
            let bytes = packet.hex.0.first_chunk().unwrap();
            assert_eq!(&Header::decode(bytes).unwrap().encode(), bytes, "{}", trace.name);
        }
    }
}

#[test]
fn faulty_traces_are_refused_for_their_own_fault() {
    // By the words in which the recorder described each fault.
    let faults = [
        ("last chunk empty", Fault::F1),
        ("does not advance its read address", Fault::F2),
        ("offers an address to itself", Fault::F3),
        ("power-of-two world size", Fault::F4),
        ("four places after the root", Fault::F5),
        ("spare buffer", Fault::F6),
        ("16-deep status queue", Fault::F7),
        ("not a multiple of 64", Fault::F8),
        ("than there are receive buffers", Fault::F12),
        ("which this back end lacks", Fault::U1),
        ("wire compression is refused", Fault::U2),
    ];
    for trace in load("upstream-faults") {
        let cause = trace.suspected_cause.as_ref().unwrap();
        let fault = faults.iter().find(|(words, _)| cause.text.contains(words)).map(|(_, fault)| *fault);
        let expected = match fault {
            Some(fault) if trace.ranks[0].calls.len() == 1 => Verdict::Refused(fault),
            _ if trace.name == "tcp-bcast-n3-f32-c300-root2-seg128_512_256" => Verdict::Refused(Fault::F2),
            _ => Verdict::Skipped,
        };
        assert_eq!(replay(&trace), expected, "{}", trace.name);
    }
}

/// These recordings name their fault first. F10 and F19 depend on timing, and F14 and F16 on the FPGA hosts.
#[test]
fn extra_faulty_traces_are_refused_where_a_call_shows_the_fault() {
    for trace in load("extra/upstream-faults") {
        let expected = match trace.suspected_cause.as_ref().unwrap().text[..3].parse().unwrap() {
            Fault::F10 | Fault::F14 | Fault::F16 | Fault::F19 => Verdict::Skipped,
            fault => Verdict::Refused(fault),
        };
        assert_eq!(replay(&trace), expected, "{}", trace.name);
    }
}

/// A good trace is refused only where its result was luck: inside F5, F6 or F21.
#[test]
fn good_traces_are_not_refused() {
    for trace in good_traces() {
        let lucky = trace.name.contains("-mirrored") || trace.name.contains("n5-f32-c2048");
        let roster = trace.roster(None);
        for record in &trace.ranks {
            for call in &record.calls {
                let fault =
                    faults::check(&roster, record.rank, &call.call()).err().map(|refusal| refusal.fault);
                assert!(
                    fault.is_none_or(|fault| lucky && matches!(fault, Fault::F5 | Fault::F6 | Fault::F21)),
                    "{}: {fault:?}",
                    trace.name
                );
            }
        }
    }
}

/// The refusals count messages by formula; the recordings show what they really are.
#[test]
fn refusals_count_the_recorded_messages() {
    for trace in good_traces().iter().filter(|trace| trace.backend != Backend::CytRdma) {
        let roster = trace.roster(None);
        for (from, record) in trace.ranks.iter().enumerate() {
            let mut counted = vec![0; trace.world_size];
            for call in &record.calls {
                faults::receives(&roster, from, &call.call(), |receive| {
                    counted[receive.to] +=
                        if receive.from == from { receive.messages * receive.times } else { 0 };
                });
            }
            let recorded = (0..trace.world_size).map(|to| messages::recorded(trace, from, to).unwrap().len());
            assert_eq!(counted, recorded.collect::<Vec<_>>(), "{} from rank {from}", trace.name);
        }
    }
}
