//! A trial as a trace.

use accl_peer::cluster::TransportKind;
use accl_protocol::call::Op;
use accl_protocol::header::{Kind, WORD};
use accl_protocol::roster::Seat;
use accl_protocol::settings::{Family, Rounding};

use super::script::{Line, Script};
use super::trial::Trial;
use crate::host::Memory;
use crate::model::Model;
use crate::rig::{self, Rig};
use crate::tap::Flow;
use crate::trace::{
    Backend, CallRecord, Config, FORMAT, Hex, Outcome, Packet, RankRecord, Sequences, StreamRecord, Trace,
};

/// The trace of `trial`, which took the sequence numbers from `before` to `after`.
///
/// A trace holds one communicator, with every link seen, and no streamed call. Other
/// cases have none. Local calls are left out.
pub(super) fn trace(
    script: &Script<'_>,
    trial: &Trial,
    rig: &Rig,
    [before, after]: [&Model; 2],
) -> Option<Trace> {
    let (nodes, roster) = (&script.comms[0], &script.rosters[0]);
    let is_local = |line: &Line| !line.order.op.is_collective() && !line.order.op.is_point_to_point();
    let fits = |Line { order, .. }: &Line| !order.call().streamed;
    let mut lines = trial.lines.iter().flatten().flatten().filter(|line| !is_local(line)).peekable();
    let all_seen = nodes.iter().all(|&from| nodes.iter().all(|&to| from == to || rig.sees((from, to))));
    let one_communicator = script.comms.iter().all(|comm| comm == nodes);
    // A trace does not say which ranks are CPUs, and a cut that is no whole word depends on that (F8).
    let aligned = |seat: &Seat| {
        seat.max_segment_size.is_multiple_of(WORD)
            || seat.max_segment_size >= roster.firmware().rx_buffer_size
    };
    let firmware_cuts = roster.family() == Family::Firmware && roster.seats().iter().all(aligned);
    if !(lines.peek().is_some() && lines.all(fits) && all_seen && one_communicator && firmware_cuts) {
        return None;
    }

    let messages = || {
        trial.traffic.iter().flat_map(|(link, flow)| flow.messages.iter().map(move |message| (link, message)))
    };
    let eager = messages().all(|(_, message)| message.header.kind == Kind::Eager);
    let backend = match (rig::backend(rig.cluster.transport), rig.cluster.transport) {
        _ if !eager || roster.medium().rdma => Backend::CytRdma,
        (Some(backend), _) => backend,
        (None, TransportKind::Udp) => Backend::Udp,
        (None, _) => Backend::Tcp,
    };
    let rank_record = |(rank, &node): (usize, &usize)| {
        let sequences = |model: &Model| {
            let both = (0..nodes.len()).map(|peer| model.sequence(roster, rank, peer));
            let (inbound, outbound) = both.map(|sequence| (sequence.inbound, sequence.outbound)).unzip();
            Sequences { inbound, outbound }
        };
        let calls = trial.lines.iter().enumerate().flat_map(|(step, lines)| {
            let outputs = trial.outputs.get(step).map(|outputs| &outputs[rank]);
            let calls = lines[rank].iter().enumerate().filter(|(_, line)| !is_local(line));
            calls.map(move |(index, line)| call_record(line, outputs.and_then(|outputs| outputs.get(index))))
        });
        let sent = trial.traffic.iter().filter(|((from, _), _)| *from == node);
        let mut packets = Vec::from_iter(sent.flat_map(|((_, to), flow)| packets(backend, *to, flow)));
        packets.sort_by_key(|packet| packet.order);
        let puts = trial.lines.iter().flatten().flatten();
        let puts = puts.filter(|line| line.order.op == Op::StreamPut && line.order.peer == rank);
        let stream_out =
            puts.map(|line| StreamRecord { stream_id: line.order.stream_id, hex: Hex(line.result.bytes()) });
        RankRecord {
            rank,
            node,
            seq_before: sequences(before),
            seq_after: sequences(after),
            calls: calls.collect(),
            packets,
            stream_out: stream_out.collect(),
        }
    };
    let firmware = roster.firmware();
    Some(Trace {
        format: FORMAT,
        name: format!("{}-{}", rig.cluster.transport, script.case.id.replace('/', "-")),
        upstream_commit: String::new(),
        backend,
        node_count: rig.cluster.ranks.len(),
        world_size: nodes.len(),
        config: Config {
            rx_buffer_count: firmware.rx_buffer_count,
            rx_buffer_size: firmware.rx_buffer_size,
            max_eager_bytes: firmware.max_eager_bytes,
            max_rendezvous_bytes: firmware.max_rendezvous_bytes,
            sessions: nodes.clone(),
            max_segment_size: roster.seats().iter().map(|seat| seat.max_segment_size).collect(),
            tuning: firmware.tuning,
            spare_buffer_addrs: Vec::new(),
            f16_rounds_to_nearest: firmware.f16_rounding == Rounding::Nearest,
        },
        start_order: None,
        outcome: match (&trial.error, trial.findings.is_empty()) {
            (Some(_), _) => Outcome::Error,
            (None, true) => Outcome::Ok,
            (None, false) => Outcome::WrongResult,
        },
        suspected_cause: None,
        ranks: nodes.iter().enumerate().map(rank_record).collect(),
    })
}

/// A call, with its output if it returned.
fn call_record(Line { order, .. }: &Line, output: Option<&Hex>) -> CallRecord {
    let (op, call) = (order.op, order.call());
    CallRecord {
        op,
        count: order.count,
        dtype: Some(call.types.input),
        output_dtype: Some(call.types.output).filter(|&dtype| dtype != call.types.input),
        wire_dtype: order.compressed.then_some(call.types.wire),
        root: op.is_rooted().then_some(order.root),
        peer: op.is_point_to_point().then_some(order.peer),
        tag: matches!(op, Op::Send | Op::Recv).then_some(order.tag),
        stream_id: (op == Op::StreamPut).then_some(order.stream_id),
        function: op.reduces().then_some(order.function),
        host_memory: order.input.memory == Memory::Host,
        input: Some(order.input.data.clone()).filter(|_| order.input.bytes > 0),
        output: output.filter(|_| order.output.bytes > 0).cloned(),
        return_code: output.map(|_| 0),
    }
}

/// The packets that were seen, or else those that the emulator would make of the messages.
fn packets(backend: Backend, dest: usize, flow: &Flow) -> Vec<Packet> {
    let mut packets = flow.packets.clone();
    for message in flow.messages.iter().filter(|_| flow.packets.is_empty()) {
        let cut = backend.packets(dest, &message.header, &message.payload);
        packets.extend(cut.map(|bytes| Packet { order: message.order, dest, hex: Hex(bytes) }));
    }
    packets
}
