//! The header, and the endpoint and state machine behind it.
//!
//! Random bytes would fail a rank's first check. So a few ranks make real calls, and the input says
//! which calls, and how each message is changed, repeated, dropped or replaced on its way.

use std::collections::VecDeque;
use std::sync::Arc;

use accl_protocol::Node;
use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_protocol::endpoint::Endpoint;
use accl_protocol::group::Group;
use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::machine::{Buffers, Machine, Ports, Progress};
use accl_protocol::roster::{Medium, Roster, Seat};
use accl_protocol::schedule::Plan;
use accl_protocol::settings::{Family, Firmware, RankKind};

const CALLS: usize = 3;

/// Far more turns than any of these calls takes.
const MAX_TURNS: usize = 10_000;

const OPS: [Op; 13] = {
    use Op::*;
    [
        Send,
        StreamPut,
        Bcast,
        Scatter,
        Gather,
        Reduce,
        Allgather,
        Allreduce,
        ReduceScatter,
        Barrier,
        Alltoall,
        Scan,
        Exscan,
    ]
};

/// What is decoded must be encoded as bytes that decode the same.
pub fn header(input: &[u8]) {
    if let Some(Ok(header)) = input.first_chunk().map(Header::decode) {
        assert_eq!(Header::decode(&header.encode()), Ok(header));
    }
}

/// A few calls among two to five ranks.
pub fn calls(input: &[u8]) {
    let mut network = Network { input, local: 0, size: 0, wires: Vec::new() };
    let [size, mode] = network.take();
    let size = 2 + usize::from(size % 4);
    (network.size, network.wires) = (size, (0..size * size).map(|_| Wire::default()).collect());
    let calls = [(); CALLS].map(|()| {
        let [op, low, high, dtype, root] = network.take().map(usize::from);
        let dtype_of = DType::FIRMWARE[dtype % DType::FIRMWARE.len()];
        let mut call = Call::new(OPS[op % OPS.len()], low + 256 * (high % 3), dtype_of);
        call.root = root % size;
        if dtype >= 128 && dtype_of == DType::F32 {
            call.types.wire = DType::F16;
        }
        call
    });
    let mut ranks: Vec<_> = (0..size).map(|rank| Rank::new(rank, size, mode, &calls)).collect();
    for _ in 0..MAX_TURNS {
        if ranks.iter_mut().filter_map(|rank| rank.turn(&mut network).then_some(())).count() == 0 {
            return;
        }
    }
    panic!("the ranks never come to rest");
}

struct Rank {
    group: Group,
    endpoint: Endpoint,
    machine: Machine,
    calls: VecDeque<Call>,
    /// The call under way, with its input and output.
    current: Option<(Call, Vec<u8>, Vec<u8>)>,
}

impl Rank {
    /// In `mode`, one bit has it take the others for FPGAs, and the rest pick schedules and sizes.
    fn new(rank: usize, size: usize, mode: u8, calls: &[Call]) -> Self {
        let bit = |at: u8| mode >> at & 1 == 1;
        let kind = |node| if node != rank && bit(0) { RankKind::Fpga } else { RankKind::Cpu };
        let seat = |node| Seat {
            node,
            kind: kind(node),
            max_segment_size: if bit(1) { 384 } else { 1024 },
            host: if bit(2) { node / 2 } else { 0 },
            crowded: false,
            core: None,
        };
        let family = if bit(3) { Family::Firmware } else { Family::Tuned };
        let medium = Medium { rdma: true, ..Medium::default() };
        let roster = Roster::new((0..size).map(seat).collect(), Firmware::default(), family, medium);
        // Rank 0 sends to rank 1.
        let own = |mut call: Call| {
            match (call.op, rank) {
                (Op::Send | Op::StreamPut, 0) => call.peer = 1,
                (Op::Send, 1) => call.op = Op::Recv,
                _ if call.op.is_collective() => {}
                _ => return None,
            }
            Some(call)
        };
        Self {
            calls: calls
                .iter()
                .copied()
                .filter_map(own)
                .filter(|call| roster.validate(call).is_ok())
                .collect(),
            group: Group::new(Arc::new(roster), rank, 0),
            endpoint: Endpoint::new(rank, (0..size).map(kind)),
            machine: Machine::default(),
            current: None,
        }
    }

    /// Does what can be done, and says whether that was anything.
    fn turn(&mut self, network: &mut Network<'_>) -> bool {
        let Self { group, endpoint, machine, calls, current } = self;
        let (roster, rank) = (group.roster().clone(), group.rank());
        network.local = rank;
        let Some((call, input, output)) = current else {
            let Some(call) = calls.pop_front() else { return endpoint.sweep(network, true) };
            let (reads, writes) = call.lengths(rank, roster.size());
            machine.start(&call, group, endpoint);
            *current = Some((
                call,
                vec![1; reads * call.types.input.width()],
                vec![0; writes * call.types.output.width()],
            ));
            return true;
        };
        let mut buffers = Buffers::new(input, output);
        let mut ports = Ports { group, endpoint, links: network };
        match machine.advance(&Plan::new(&roster, rank, *call), &mut ports, &mut buffers) {
            Ok(Progress::Done) => *current = None,
            Ok(progress) => return endpoint.sweep(network, true) || progress == Progress::Moved,
            Err(failure) => {
                assert!(!failure.to_string().is_empty());
                (0..roster.size()).for_each(|node| drop(endpoint.describe_held(node)));
                machine.abandon(group, endpoint, network);
                (*current, *calls) = (None, VecDeque::new());
            }
        }
        true
    }
}

/// Every link, as the rank `local` sees them.
struct Network<'a> {
    input: &'a [u8],
    local: Node,
    size: usize,
    wires: Vec<Wire>,
}

#[derive(Default)]
struct Wire {
    bytes: VecDeque<u8>,
    /// What is due of the current payload.
    left: usize,
}

impl Network<'_> {
    /// The next bytes of the input, or zeros after its end.
    fn take<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.input.split_off_first().map_or(0, |byte| *byte))
    }

    fn wire(&mut self, from: Node, to: Node) -> &mut Wire {
        &mut self.wires[from * self.size + to]
    }

    /// Sends a header with the payload that it claims, or the start of one that is very long.
    fn put(&mut self, to: Node, word: [u8; WORD]) {
        let len = Header::decode(&word).map_or(0, |header| header.payload_len().min(1 << 14));
        let bytes = &mut self.wire(self.local, to).bytes;
        bytes.extend(word);
        bytes.resize(bytes.len() + len, 1);
    }
}

impl Links for Network<'_> {
    fn send(&mut self, to: Node, header: &Header, _: &[u8], _: Hint) -> Result<Taken, LinkError> {
        let mut word = header.encode();
        for _ in 0..16 {
            match self.take::<1>()[0] {
                action @ 64..128 => word[usize::from(action) % WORD] = self.take::<1>()[0],
                action @ 128..192 => {
                    word[usize::from(action) % WORD / 4 * 4..][..4].copy_from_slice(&self.take::<4>())
                }
                192..224 => self.put(to, word),
                224..240 => word = self.take(),
                240.. => return Ok(Taken::All),
                _ => break,
            }
        }
        self.put(to, word);
        Ok(Taken::All)
    }

    fn flush(&mut self, _: Node) -> Result<bool, LinkError> {
        Ok(true)
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        let wire = self.wire(from, self.local);
        assert_eq!(wire.left, 0, "the payload before a header must be used up");
        if wire.bytes.len() < WORD {
            return Ok(None);
        }
        let header = Header::decode(&std::array::from_fn(|at| wire.bytes[at]))?;
        wire.bytes.drain(..WORD);
        wire.left = header.payload_len();
        Ok(Some(header))
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        let Wire { bytes, left } = self.wire(from, self.local);
        let bytes = bytes.as_slices().0;
        // An odd length cuts elements in two, as a network may.
        Ok(&bytes[..bytes.len().min(*left).min(1461)])
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        let wire = self.wire(from, self.local);
        wire.bytes.drain(..len);
        wire.left -= len;
        Ok(())
    }
}
