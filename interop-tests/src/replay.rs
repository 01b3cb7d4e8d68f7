//! Takes each rank of a trace in turn, in memory, with the other ranks played from the recording.

use std::collections::VecDeque;
use std::sync::Arc;

use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_protocol::endpoint::Endpoint;
use accl_protocol::group::{Group, Sequence};
use accl_protocol::header::{Header, Kind, MAX_STREAM_ID, WORD};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::machine::{Buffers, Machine, Ports, Progress};
use accl_protocol::schedule::Plan;
use accl_protocol::settings::{Fault, RankKind};
use accl_protocol::{Node, Rank, faults};

use crate::messages::{self, Message, bytes_difference};
use crate::trace::{Backend, CallRecord, Outcome, Sequences, Trace};

/// What replaying a trace showed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// In every role, in place and not, the messages and outputs were the recorded ones.
    Matched,
    /// The case went wrong upstream, and a CPU rank refuses it for this fault.
    Refused(Fault),
    /// The case went wrong upstream in a way that no single call reveals beforehand.
    Skipped,
    /// The first difference in each role that has one.
    Failed(Vec<String>),
}

/// Replays `trace`. A good trace is replayed even if a CPU rank would refuse its call.
pub fn replay(trace: &Trace) -> Verdict {
    if trace.outcome != Outcome::Ok {
        return refusal(trace);
    }
    let failure = |rank| {
        let two_buffers = play(trace, rank, false).map_err(|reason| format!("as rank {rank}: {reason}"));
        two_buffers
            .and_then(|()| {
                play(trace, rank, true).map_err(|reason| format!("as rank {rank}, in place: {reason}"))
            })
            .err()
    };
    let failures: Vec<String> = (0..trace.world_size).filter_map(failure).collect();
    if failures.is_empty() { Verdict::Matched } else { Verdict::Failed(failures) }
}

fn refusal(trace: &Trace) -> Verdict {
    let roster = trace.roster(None);
    let mut calls =
        trace.ranks.iter().flat_map(|record| record.calls.iter().map(|call| (record.rank, call.call())));
    let refused = calls.find_map(|(rank, call)| {
        roster.validate(&call).ok().and_then(|()| faults::check(&roster, rank, &call).err())
    });
    match (refused, &trace.suspected_cause) {
        (Some(refusal), _) => Verdict::Refused(refusal.fault),
        (None, Some(cause)) if matches!(&*cause.kind, "firmware" | "unsupported") && !hidden(trace) => {
            Verdict::Failed(vec![format!("it is not refused, though it went wrong upstream: {}", cause.text)])
        }
        (None, _) => Verdict::Skipped,
    }
}

/// Whether the FPGA hosts made a choice that neither a cluster file nor a CPU rank's call shows:
/// buffers in both kinds of memory (F14), or an f16 wire named for f16 buffers (F16).
fn hidden(trace: &Trace) -> bool {
    let calls = || trace.ranks.iter().flat_map(|record| &record.calls);
    let mixed = calls().any(|call| call.host_memory) && calls().any(|call| !call.host_memory);
    mixed || calls().any(|call| call.wire_dtype == Some(DType::F16) && !call.call().types.compressed())
}

fn play(trace: &Trace, rank: Rank, in_place: bool) -> Result<(), String> {
    let record = &trace.ranks[rank];
    let kinds =
        (0..trace.node_count).map(|node| if node == record.node { RankKind::Cpu } else { RankKind::Fpga });
    let mut group = Group::new(Arc::new(trace.roster(Some(rank))), rank, 0);
    let (mut endpoint, mut stage) = (Endpoint::new(record.node, kinds), Stage::new(trace, rank)?);
    let sequence = |peer: Rank, recorded: &Sequences| Sequence {
        inbound: recorded.inbound[peer],
        outbound: recorded.outbound[peer],
    };
    (0..trace.world_size).for_each(|peer| *group.sequence(peer) = sequence(peer, &record.seq_before));

    let mut ports = Ports { group: &mut group, endpoint: &mut endpoint, links: &mut stage };
    for (index, recorded) in record.calls.iter().enumerate() {
        let mut call = recorded.call();
        call.in_place = in_place && call.op.is_collective() && call.types.input == call.types.output;
        run(call, recorded, &mut ports).map_err(|reason| format!("call {index}, {call}: {reason}"))?;
    }
    for node in 0..trace.node_count {
        while stage.deliver(node) {}
    }
    while endpoint.sweep(&mut stage, true) {}

    for (peer, other) in trace.ranks.iter().enumerate() {
        let link = &stage.0[other.node];
        if let Some(difference) = messages::difference(&link.sent, &link.expected) {
            return Err(format!("to rank {peer}, {difference}"));
        } else if let Some(held) = endpoint.describe_held(other.node) {
            return Err(format!("no call took what rank {peer} sent: {held}"));
        }
        let (ours, theirs) = (*group.sequence(peer), sequence(peer, &record.seq_after));
        if ours != theirs {
            return Err(format!("sequence numbers with rank {peer} end as {ours:?}; expected {theirs:?}"));
        }
    }
    for id in 0..=MAX_STREAM_ID {
        let chunks = record.stream_out.iter().filter(|chunk| chunk.stream_id == id);
        let expected: Vec<u8> = chunks.flat_map(|chunk| chunk.hex.0.iter().copied()).collect();
        let mut found = Vec::new();
        while let Some(chunk) = endpoint.streams().pop(id) {
            found.extend(chunk.bytes);
            if trace.backend == Backend::Udp {
                // An FPGA's kernel is handed the leftovers that pad a datagram. A CPU's reader is not.
                found.extend(
                    expected.get(found.len()..found.len().next_multiple_of(WORD)).unwrap_or_default(),
                );
            }
        }
        if let Some(difference) = bytes_difference(&found, &expected) {
            return Err(format!("stream {id} {difference}"));
        }
    }
    Ok(())
}

/// Makes one call, and compares its output.
fn run(call: Call, recorded: &CallRecord, ports: &mut Ports<'_, Stage>) -> Result<(), String> {
    let (roster, rank) = (ports.group.roster().clone(), ports.group.rank());
    roster.validate(&call).map_err(|error| error.to_string())?;
    let [input, expected] =
        [&recorded.input, &recorded.output].map(|hex| hex.as_ref().map_or(&[][..], |hex| &hex.0));
    let (reads, writes) = call.blocks(rank, roster.size());
    let [read, block] =
        [call.types.input, call.types.output].map(|dtype| call.count.saturating_mul(dtype.width()));
    for (name, bytes, blocks, block) in [("input", input, reads, read), ("output", expected, writes, block)] {
        if blocks > 0 && bytes.len() != block.saturating_mul(blocks) {
            return Err(format!("its {name} has {} bytes, which does not fit the count", bytes.len()));
        }
    }
    let input = &input[..reads * read];
    // In place, the shorter of the input and the output is this rank's block of the longer.
    let within =
        |own: usize, other: usize| if call.in_place && own == 1 && other > 1 { rank * block } else { 0 };
    let mut output = vec![0xee; block * if call.in_place { reads.max(writes) } else { writes }];
    if call.in_place {
        output[within(reads, writes)..][..input.len()].copy_from_slice(input);
    }
    let mut wanted = output.clone();
    wanted[within(writes, reads)..][..writes * block].copy_from_slice(&expected[..writes * block]);
    if call.op == Op::Bcast && reads == 1 && recorded.output.is_some() && input != expected {
        return Err("the root's recorded output is not its input".into());
    } else if call.op == Op::Combine {
        return Err("a trace has no field for the second operand".into());
    }

    let (plan, mut machine) = (Plan::new(&roster, rank, call), Machine::default());
    let mut buffers = Buffers::new(input, &mut output);
    machine.start(&call, ports.group, ports.endpoint);
    while machine.advance(&plan, ports, &mut buffers).map_err(|failure| failure.to_string())?
        != Progress::Done
    {
        // One message at a time, so that a flat tree meets them in the recorded order.
        let awaited =
            machine.waiting().filter_map(|step| step.lane()).map(|(peer, _)| roster.seats()[peer].node);
        let next = awaited.filter_map(|node| Some((ports.links.next_order(node)?, node))).min();
        if !next.is_some_and(|(_, node)| ports.links.deliver(node)) {
            let step = machine.waiting().next().map(ToString::to_string).unwrap_or_default();
            return Err(format!("the recording has nothing more while {step}"));
        }
    }
    bytes_difference(&output, &wanted).map_or(Ok(()), |difference| Err(format!("the output {difference}")))
}

/// The recorded ranks, by node.
struct Stage(Vec<Link>);

#[derive(Default)]
struct Link {
    /// What the node sent, and has not been delivered yet.
    script: VecDeque<Message>,
    delivered: VecDeque<Message>,
    payload: VecDeque<u8>,
    sent: Vec<Message>,
    expected: Vec<Message>,
    offers: usize,
    /// What to add to an address in the recorded rank's latest offer, to get the one in ours.
    shift: u64,
}

impl Stage {
    fn new(trace: &Trace, rank: Rank) -> Result<Self, String> {
        let mut links: Vec<Link> = (0..trace.node_count).map(|_| Link::default()).collect();
        for (peer, record) in trace.ranks.iter().enumerate() {
            links[record.node].script = messages::recorded(trace, peer, rank)?.into();
            links[record.node].expected = messages::recorded(trace, rank, peer)?;
        }
        let member = |node| trace.ranks.iter().any(|record| record.node == node);
        match trace.ranks[rank].packets.iter().find(|packet| !member(packet.dest)) {
            Some(packet) => Err(format!("a recorded packet goes to node {}, which is no rank", packet.dest)),
            None => Ok(Self(links)),
        }
    }

    /// When the next message from `node` was seen. A write counts from its done.
    fn next_order(&self, node: Node) -> Option<u64> {
        self.0[node]
            .script
            .iter()
            .find(|message| message.header.kind != Kind::Write)
            .map(|message| message.order)
    }

    /// Delivers the next message from `node`, and with a write its done.
    fn deliver(&mut self, node: Node) -> bool {
        let link = &mut self.0[node];
        while let Some(mut message) = link.script.pop_front() {
            let kind = message.header.kind;
            if matches!(kind, Kind::Write | Kind::Done) {
                message.header.address = message.header.address.wrapping_add(link.shift);
            }
            link.delivered.push_back(message);
            if kind != Kind::Write {
                return true;
            }
        }
        false
    }
}

impl Links for Stage {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        let link = &mut self.0[to];
        let is_offer = |message: &&Message| message.header.kind == Kind::Offer;
        if header.kind == Kind::Offer
            && let Some(recorded) = link.expected.iter().filter(is_offer).nth(link.offers)
        {
            link.offers += 1;
            link.shift = header.address.wrapping_sub(recorded.header.address);
        }
        // What is compared has been through the encoder.
        let header = Header::decode(&header.encode())?;
        link.sent.push(Message { header, payload: payload.to_vec(), order: 0 });
        Ok(Taken::All)
    }

    fn flush(&mut self, _: Node) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        let link = &mut self.0[from];
        Ok(link.delivered.pop_front().map(|message| {
            link.payload = message.payload.into();
            message.header
        }))
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        // An odd length cuts elements in two, as a network may.
        let bytes = self.0[from].payload.as_slices().0;
        Ok(&bytes[..bytes.len().min(1461)])
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.0[from].payload.drain(..len);
        Ok(())
    }
}
