//! What `spec/` says that calls send and give, worked out for all ranks at once.
//!
//! It is the conformance suite's judge, so on purpose it shares no schedule, cut or arithmetic with
//! the library that it judges. Its own test is upstream's recordings.

mod array;
mod eager;
mod rendezvous;

use std::collections::{BTreeMap, HashMap, VecDeque};

use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_protocol::group::Sequence;
use accl_protocol::header::{Header, Kind, TAG_ANY, WORD};
use accl_protocol::roster::Roster;
use accl_protocol::{Node, Rank};

pub use self::array::Array;
use crate::messages::Message;

/// The links of a network.
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// The messages so far, by sender and receiver. Offered addresses are made up: see [`resolve`](Self::resolve).
    pub links: BTreeMap<(Node, Node), Vec<Message>>,
    /// By communicator, sender and receiver: the next sequence number (H5).
    sequences: HashMap<(Vec<Node>, Rank, Rank), u32>,
    /// What has been sent and awaits its recv.
    mail: HashMap<(Node, Node), VecDeque<u8>>,
    offers: u64,
}

/// The bits of a made-up address that are the offset in its window.
const OFFSET_BITS: u32 = 40;

impl Model {
    /// Makes a collective call with each rank's input, and returns each rank's output.
    pub fn collective(&mut self, roster: &Roster, call: &Call, inputs: &[Array]) -> Vec<Array> {
        let (mut scene, size) = (Scene::new(self, roster, call), roster.size());
        let outputs = match call.op {
            Op::Barrier => scene.barrier(),
            _ if call.count == 0 => Vec::new(),
            _ if size == 1 => inputs.into(),
            _ if is_rendezvous(roster, call) => scene.rendezvous(inputs),
            _ => scene.eager(inputs),
        };
        let output = |rank| outputs.get(rank).filter(|_| call.blocks(rank, size).1 > 0);
        (0..size)
            .map(|rank| output(rank).map_or(Array::empty(call.types.output), |data| scene.stored(data)))
            .collect()
    }

    /// Makes a call of one rank, and returns its output. For a stream_put that is what the stream gets.
    /// A recv whose data has not been sent yet gives `None`.
    pub fn single(
        &mut self,
        roster: &Roster,
        rank: Rank,
        call: &Call,
        input: &Array,
        operand: &Array,
    ) -> Option<Array> {
        let mut scene = Scene::new(self, roster, call);
        let node = |rank: Rank| roster.seats()[rank].node;
        Some(match call.op {
            Op::Send => {
                let sent = if is_rendezvous(roster, call) {
                    scene.offer_and_write(rank, call.peer, input)
                } else {
                    scene.in_pieces(rank, call.peer, input)
                };
                self.mail.entry((node(rank), node(call.peer))).or_default().extend(sent.bytes());
                Array::empty(call.types.output)
            }
            Op::Recv => {
                let mail = scene.model.mail.entry((node(call.peer), node(rank))).or_default();
                let len = Some(call.count * call.types.wire.width()).filter(|&len| len <= mail.len())?;
                let bytes = Vec::from_iter(mail.drain(..len));
                scene.stored(&Array::from_bytes(call.types.wire, &bytes))
            }
            Op::StreamPut => scene.in_pieces(rank, call.peer, input),
            Op::Combine => scene.stored(&scene.reduce(input, operand)),
            _ => scene.stored(input),
        })
    }

    /// The sequence numbers of `rank` with `peer`.
    pub fn sequence(&self, roster: &Roster, rank: Rank, peer: Rank) -> Sequence {
        let next = |from, to| self.sequences.get(&(nodes(roster), from, to)).copied().unwrap_or(0);
        Sequence { inbound: next(peer, rank), outbound: next(rank, peer) }
    }

    /// Sets the next sequence number from `from` to `to`.
    pub fn set_sequence(&mut self, roster: &Roster, from: Rank, to: Rank, next: u32) {
        self.sequences.insert((nodes(roster), from, to), next);
    }

    /// The messages of `link`, with the addresses of the offers that were really `offered` the other way.
    pub fn resolve(&self, link: (Node, Node), offered: &[Message]) -> Vec<Message> {
        fn addresses(messages: &[Message]) -> impl Iterator<Item = u64> {
            messages
                .iter()
                .filter(|message| message.header.kind == Kind::Offer)
                .map(|offer| offer.header.address)
        }
        let of = |link| self.links.get(&link).map_or(&[][..], Vec::as_slice);
        let real: HashMap<u64, u64> = addresses(of((link.1, link.0))).zip(addresses(offered)).collect();
        let mut messages = of(link).to_vec();
        for Message { header, .. } in &mut messages {
            let window = header.address >> OFFSET_BITS << OFFSET_BITS;
            if let (Kind::Write | Kind::Done, Some(real)) = (header.kind, real.get(&window)) {
                header.address = real.wrapping_add(header.address - window);
            }
        }
        messages
    }
}

/// Whether `call` is a rendezvous (E1).
pub(crate) fn is_rendezvous(roster: &Roster, call: &Call) -> bool {
    let large = call.count * call.types.full().width() > roster.firmware().max_eager_bytes;
    match call.op {
        Op::Barrier | Op::Alltoall => true,
        Op::StreamPut | Op::Copy | Op::Combine | Op::Nop => false,
        _ => large && !call.types.compressed() && !call.streamed,
    }
}

/// Whether the order of the reduction steps in `call` depends on timing, as in a flat tree (C7).
pub fn reduces_in_arrival_order(roster: &Roster, call: &Call) -> bool {
    call.op.reduces()
        && is_rendezvous(roster, call)
        && roster.size() > 2
        && rendezvous::reduce_is_flat(roster, call)
}

/// One call on one communicator.
struct Scene<'a> {
    model: &'a mut Model,
    roster: &'a Roster,
    call: &'a Call,
    size: usize,
    wire: DType,
}

impl<'a> Scene<'a> {
    fn new(model: &'a mut Model, roster: &'a Roster, call: &'a Call) -> Self {
        Self { model, roster, call, size: roster.size(), wire: call.types.wire }
    }

    /// Sends one transfer, cut by the receiver's segment size (E3), and returns it as it arrives.
    fn transfer(&mut self, from: Rank, to: Rank, data: &Array) -> Array {
        let data = data.to(self.wire, self.roster.firmware().f16_rounding);
        let (bytes, mut segment) = (data.bytes(), self.roster.seats()[to].max_segment_size);
        if bytes.len() > segment && segment > WORD && self.roster.is_fpga(to) && !self.roster.is_fpga(from) {
            segment -= segment % WORD;
        }
        let stream = (self.call.op == Op::StreamPut).then_some(self.call.stream_id);
        let first = *self.counter(from, to);
        for (index, payload) in bytes.chunks(segment).enumerate() {
            let seqn = first.wrapping_add(index as u32);
            if stream.is_none() {
                *self.counter(from, to) = seqn.wrapping_add(1);
            }
            self.post(
                from,
                to,
                Header { count: payload.len() as u32, seqn, stream, ..Header::default() },
                payload,
            );
        }
        data
    }

    /// Sends a transfer for each piece (E2).
    fn in_pieces(&mut self, from: Rank, to: Rank, data: &Array) -> Array {
        let piece = self.piece();
        let pieces = (0..data.bits.len().div_ceil(piece))
            .map(|index| self.transfer(from, to, &data.block(index, piece)));
        let bits = pieces.flat_map(|piece| piece.bits).collect();
        Array { dtype: self.wire, bits }
    }

    fn piece(&self) -> usize {
        self.roster.firmware().rx_buffer_size / self.call.types.full().width()
    }

    /// `from` offers `to` a window (R1), whose address is returned.
    fn offer(&mut self, from: Rank, to: Rank, count: usize) -> u64 {
        self.model.offers += 1;
        let address = self.model.offers << OFFSET_BITS;
        self.post(
            from,
            to,
            Header { kind: Kind::Offer, count: count as u32, address, ..Header::default() },
            &[],
        );
        address
    }

    /// A write and its done (R2, R3).
    fn write(&mut self, from: Rank, to: Rank, address: u64, data: &Array) {
        let bytes = data.bytes();
        let header =
            Header { count: bytes.len() as u32, seqn: *self.counter(from, to), address, ..Header::default() };
        self.post(from, to, Header { kind: Kind::Write, ..header }, &bytes);
        self.post(from, to, Header { kind: Kind::Done, ..header }, &[]);
    }

    /// A whole rendezvous that moves `data` from `from` to `to`.
    fn offer_and_write(&mut self, from: Rank, to: Rank, data: &Array) -> Array {
        let address = self.offer(to, from, data.bits.len());
        self.write(from, to, address, data);
        data.clone()
    }

    fn post(&mut self, from: Rank, to: Rank, header: Header, payload: &[u8]) {
        let tag = match self.call.op {
            Op::Send => self.call.tag,
            Op::StreamPut => self.call.stream_id.into(),
            _ => TAG_ANY,
        };
        let message =
            Message { header: Header { tag, src: from as u32, ..header }, payload: payload.into(), order: 0 };
        let seats = self.roster.seats();
        if from != to {
            self.model.links.entry((seats[from].node, seats[to].node)).or_default().push(message);
        }
    }

    fn counter(&mut self, from: Rank, to: Rank) -> &mut u32 {
        self.model.sequences.entry((nodes(self.roster), from, to)).or_default()
    }

    /// `first ⊕ second`, in f16 if anything is compressed (A1, A2).
    fn reduce(&self, first: &Array, second: &Array) -> Array {
        let (dtype, rounding) = (self.call.types.arithmetic(), self.roster.firmware().f16_rounding);
        first.to(dtype, rounding).reduce(&second.to(dtype, rounding), self.call.function, rounding)
    }

    /// `data` as it is in an output buffer.
    fn stored(&self, data: &Array) -> Array {
        data.to(self.call.types.output, self.roster.firmware().f16_rounding)
    }

    /// One output buffer that holds `blocks` end to end.
    fn joined<'b>(&self, blocks: impl IntoIterator<Item = &'b Array>) -> Array {
        let bits = blocks.into_iter().flat_map(|block| self.stored(block).bits).collect();
        Array { dtype: self.call.types.output, bits }
    }

    /// The rank that is `places` after `rank`.
    fn after(&self, rank: Rank, places: usize) -> Rank {
        (rank + places) % self.size
    }
}

fn nodes(roster: &Roster) -> Vec<Node> {
    roster.seats().iter().map(|seat| seat.node).collect()
}
