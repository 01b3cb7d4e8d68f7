//! The packets of a trace, which are the emulator's (Z4, Z5).

use std::collections::BTreeMap;
use std::io::Read;

use accl_transports::emulator::packet::Unpacker;

use super::event::{End, Link, Transport};
use super::flow::Flow;
use super::guess::Framing;
use super::packet::Span;
use super::report::Report;
use crate::trace::{Backend, Trace};

/// Reports the messages of the trace in `input`, in the order in which they were seen.
pub fn decode(input: impl Read, report: &mut Report<'_>) -> Result<(), String> {
    let trace = Trace::read(input).map_err(|reason| format!("it is no capture, and no trace: {reason}"))?;
    let transport = match trace.backend {
        Backend::Tcp => Transport::Tcp,
        Backend::Udp => Transport::Udp,
        Backend::CytRdma => Transport::Roce,
    };
    let ranks: BTreeMap<_, _> = trace.ranks.iter().map(|record| (record.node, record.rank)).collect();
    let mut packets: Vec<_> = trace
        .ranks
        .iter()
        .flat_map(|record| record.packets.iter().map(|packet| (record.rank, packet)))
        .collect();
    packets.sort_by_key(|(_, packet)| packet.order);

    let mut flows = BTreeMap::new();
    for (rank, packet) in packets {
        report.advance(None);
        let (flow, unpacker) = flows.entry((rank, packet.dest)).or_insert_with(|| {
            let [from, to] =
                [Some(rank), ranks.get(&packet.dest).copied()].map(|rank| End { rank, ..End::default() });
            let mut flow = Flow::new(Link { transport, from, to }, true);
            flow.framing = Some(Framing::Fpga);
            flow.start();
            (flow, Unpacker::new(trace.backend))
        });
        if trace.backend != Backend::CytRdma {
            let shape = flow.feed(Span::whole(&packet.hex.0), report);
            flow.judge(shape, |_| false, report);
            continue;
        }
        match unpacker.unpack(&packet.hex.0) {
            Ok((header, payload)) => {
                header.into_iter().for_each(|header| flow.begin(header, report));
                flow.feed(Span::whole(payload), report);
            }
            Err(reason) => {
                flow.lose(report);
                flow.fault(("Z5", reason), report);
                *unpacker = Unpacker::new(trace.backend);
            }
        }
    }
    flows.values_mut().for_each(|(flow, _)| flow.finish(report));
    Ok(())
}
