//! The library beside a stand-in card, over a veth pair: Linux with the engine's options, which does as little as it can.
//!
//! The CPU host has segmentation offload, as with a network card. The stand-in cuts what it sends in software.

use std::hint::black_box;
use std::net::SocketAddr;

use accl_peer::cluster::Cluster;
use accl_peer::{Communicator, Function};
use accl_protocol::header::{Header, TAG_ANY, WORD};
use accl_testbed::Host;
use rustix::net::{self, RecvFlags, SendFlags};
use socket2::{Domain, Socket, Type};

use crate::{Contest, Part, bare};

/// The bytes of one call.
const BYTES: usize = 16 << 20;

/// The bytes of one write of the bare loop, at most.
const WRITE: usize = 64 << 10;

const PACKET: usize = 4096;

/// A payload whose message is a prime number of words. No write can hold two of those and keep the packet rules.
const UNDIVIDED: usize = 16_384;

/// The stand-in's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// 64 KiB. The rank is not told the build, and so allows for all.
    Plain,
    /// 256 KiB. The rank is told that it is a bypass build.
    Scaled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Call {
    Send,
    /// The same, against a bare loop that makes a write for each message.
    SendByMessage,
    BcastFromCpu,
    BcastFromCard,
    Allreduce,
}

#[derive(Clone, Copy)]
struct Case {
    call: Call,
    window: Window,
    /// The card's receive buffers, and so its largest payload.
    buffer: usize,
}

pub fn run(filter: &str) {
    let sizes = [1024, 1984, 2048, 3072, 4032, 4096, 8192, UNDIVIDED, 65_536, 1 << 20];
    let sends = sizes.map(|buffer| (Call::Send, buffer));
    let collectives = [Call::BcastFromCpu, Call::BcastFromCard, Call::Allreduce]
        .map(|call| [(call, 1024), (call, 1 << 20)]);
    for (call, buffer) in
        sends.into_iter().chain([(Call::SendByMessage, UNDIVIDED)]).chain(collectives.into_iter().flatten())
    {
        for window in [Window::Plain, Window::Scaled] {
            let (case, name) =
                (Case { call, window, buffer }, format!("card {call:?} {buffer} {window:?}").to_lowercase());
            if name.contains(filter) {
                let hosts = hosts(window);
                Contest { ours: case.ours(&hosts), bare: case.bare(&hosts) }.print_speed(&name, BYTES, 0.7);
            }
        }
    }
}

/// The CPU host and the card.
pub fn hosts(window: Window) -> [Host; 2] {
    let hosts = Host::pair(9000);
    hosts[0].run("ethtool -K wire tso on gso on");
    hosts[1].set("ipv4/tcp_sack", "0");
    hosts[1].set("ipv4/tcp_timestamps", "0");
    hosts[1].set("ipv4/tcp_window_scaling", if window == Window::Plain { "0" } else { "1" });
    hosts
}

/// The card's listener. What it sends is cut at `segment` bytes.
pub fn listen(host: &Host, address: SocketAddr, window: Window, segment: usize) -> Socket {
    let listener = socket(host, segment);
    listener.set_recv_buffer_size(1 << 20).unwrap();
    listener.set_send_buffer_size(1 << 20).unwrap();
    let clamp = if window == Window::Plain { 65_535 } else { 262_140 };
    bare::set_option(&listener, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, clamp);
    listener.bind(&address.into()).unwrap();
    listener.listen(1).unwrap();
    listener
}

pub fn accept(listener: &Socket) -> Socket {
    bare::tcp(listener.accept().unwrap().0.into())
}

pub fn dial(host: &Host, to: SocketAddr, segment: usize) -> Socket {
    let socket = socket(host, segment);
    socket.set_recv_buffer_size(1 << 20).unwrap();
    socket.connect(&to.into()).unwrap();
    bare::tcp(socket.into())
}

fn socket(host: &Host, segment: usize) -> Socket {
    let socket = host.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    socket.set_tcp_mss(segment as u32).unwrap();
    socket.set_tcp_congestion(b"reno").unwrap();
    socket
}

impl Case {
    fn ours(self, hosts: &[Host; 2]) -> [Part; 2] {
        let (card, buffer) = (SocketAddr::from((hosts[1].ip, 5500)), self.buffer);
        let build = if self.window == Window::Scaled { "tcp_build = 'bypass'" } else { "" };
        let cluster = Cluster::parse(&format!(
            "transport = 'tcp'\nsettle = '0s'\ntimeout = '10s'\n\
             rank = [{{ kind = 'fpga', address = '{card}' }}, {{ kind = 'cpu', address = '{}:5501' }}]\n\
             [firmware]\nrx_buffer_size = {buffer}\nmax_eager_bytes = {BYTES}\n{build}",
            hosts[0].ip
        ));
        let listener = listen(&hosts[1], card, self.window, PACKET);
        let world: Communicator = hosts[0].enter(|| accl_peer::join(&cluster.unwrap(), 1).unwrap());
        let (input, mut output) = (vec![1f32; BYTES / 4], vec![1f32; BYTES / 4]);
        let rank = move || {
            match self.call {
                Call::Send | Call::SendByMessage => world.send(&input[..], 0, 0),
                Call::BcastFromCpu => world.bcast(&mut output[..], 1),
                Call::BcastFromCard => world.bcast(&mut output[..], 0),
                Call::Allreduce => world.allreduce(&input[..], &mut output[..], Function::Sum),
            }
            .unwrap();
        };
        [Box::new(rank), self.stand_in(accept(&listener))]
    }

    /// For a stream to the card: a write of equal packets for each 64 KiB of the caller's buffer, with no
    /// headers to add and no look at the window. Otherwise a loop that makes the same exchanges.
    fn bare(self, hosts: &[Host; 2]) -> [Part; 2] {
        let (card, packet) = (SocketAddr::from((hosts[1].ip, 5502)), PACKET.min(WORD + self.buffer));
        let listener = listen(&hosts[1], card, self.window, PACKET);
        let socket = dial(&hosts[0], card, packet);
        let rank: Part = if matches!(self.call, Call::Send | Call::SendByMessage | Call::BcastFromCpu) {
            let data = vec![1; self.stream_len()];
            let write =
                if self.call == Call::SendByMessage { WORD + UNDIVIDED } else { WRITE / packet * packet };
            Box::new(move || data.chunks(write).for_each(|run| bare::send_with(&socket, run, SendFlags::EOR)))
        } else {
            self.bare_exchanges(socket)
        };
        [rank, self.stand_in(accept(&listener))]
    }

    fn bare_exchanges(self, socket: Socket) -> Part {
        let (input, mut output) = (vec![1f32; BYTES / 4], vec![1f32; BYTES / 4]);
        let (payload, mut reader) = (self.payload(), Reader::new());
        let mut message = vec![0; WORD + payload];
        Box::new(move || {
            if self.call == Call::BcastFromCard {
                return output
                    .chunks_mut(payload / 4)
                    .for_each(|piece| piece.copy_from_slice(reader.message(&socket, payload)));
            }
            let mut send = |elements: &[f32]| {
                message[..WORD].copy_from_slice(&black_box(Header::default()).encode());
                message[WORD..].copy_from_slice(bytemuck::cast_slice(elements));
                bare::send_with(&socket, &message, SendFlags::EOR);
            };
            for (input, output) in input.chunks(payload / 2).zip(output.chunks_mut(payload / 2)) {
                let (own, other) = output.split_at_mut(payload / 4);
                send(&input[own.len()..]);
                for ((sum, local), received) in
                    own.iter_mut().zip(input).zip(reader.message(&socket, payload))
                {
                    *sum = local + received;
                }
                send(own);
                other.copy_from_slice(reader.message(&socket, payload));
            }
        })
    }

    /// It copies what it gets to one small buffer, and sends messages that are ready but for their numbers.
    fn stand_in(self, socket: Socket) -> Part {
        let (payload, mut sink, mut seqn) = (self.payload(), vec![0; 256 << 10], 0);
        let in_one_write = if self.call == Call::BcastFromCard { WRITE.div_ceil(payload) } else { 1 };
        let mut wire = vec![0; in_one_write * (WORD + payload)];
        Box::new(move || {
            let mut exchange = |mut unsent: &[u8], mut unread: usize| {
                while !unsent.is_empty() || unread > 0 {
                    if !unsent.is_empty() {
                        unsent = &unsent[net::send(&socket, unsent, SendFlags::EOR).unwrap_or(0)..];
                    }
                    if unread > 0 {
                        let len = unread.min(sink.len());
                        unread -= net::recv(&socket, &mut sink[..len], RecvFlags::empty())
                            .map_or(0, |(len, _)| len);
                    }
                }
            };
            if matches!(self.call, Call::Send | Call::SendByMessage | Call::BcastFromCpu) {
                return exchange(&[], self.stream_len());
            }
            for _ in 0..BYTES / payload / in_one_write {
                for message in wire.chunks_mut(WORD + payload) {
                    let header = Header { count: payload as u32, tag: TAG_ANY, seqn, ..Header::default() };
                    message[..WORD].copy_from_slice(&header.encode());
                    seqn += 1;
                }
                exchange(&wire, if self.call == Call::Allreduce { WORD + payload } else { 0 });
            }
        })
    }

    /// The payload of each message. An allreduce sends each piece in two halves.
    fn payload(self) -> usize {
        if self.call == Call::Allreduce { self.buffer / 2 } else { self.buffer }
    }

    /// The bytes that one call puts on the wire in one direction.
    fn stream_len(self) -> usize {
        BYTES + BYTES.div_ceil(self.payload()) * WORD
    }
}

/// Reads a stream in large runs, and lends each payload whole.
struct Reader {
    words: Vec<f32>,
    start: usize,
    end: usize,
}

impl Reader {
    fn new() -> Self {
        Self { words: vec![0.0; (2 << 20) / 4], start: 0, end: 0 }
    }

    fn message(&mut self, socket: &Socket, payload: usize) -> &[f32] {
        let (bytes, len): (&mut [u8], _) = (bytemuck::cast_slice_mut(&mut self.words), WORD + payload);
        if self.end - self.start < len {
            bytes.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        while self.end < len {
            self.end += bare::receive(socket, &mut bytes[self.end..len.max(256 << 10)], RecvFlags::empty());
        }
        self.start += len;
        &self.words[(self.start - payload) / 4..self.start / 4]
    }
}
