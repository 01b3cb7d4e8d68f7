//! Two connections on a pretend network with a pretend clock.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{LinkError, Taken};
use accl_protocol::settings::RankKind;
use fastrand::Rng;

use super::connection::Connection;
use super::icrc::Flow;
use super::packet::{ICRC, Packet, REPLY, pause};
use crate::rdma::{Dialect, Peer, QueuePair};

const TICK: Duration = Duration::from_micros(50);

type Message = (Header, Vec<u8>);

/// What the network does to a datagram, in percent.
#[derive(Clone, Copy, Debug, Default)]
struct Weather {
    lost: u8,
    late: u8,
    doubled: u8,
}

struct Side {
    connection: Connection,
    unsent: VecDeque<Message>,
    received: Vec<Message>,
    /// Datagrams on their way here, each with its time of arrival.
    incoming: Vec<(Duration, Vec<u8>)>,
    reads: bool,
}

struct World {
    sides: [Side; 2],
    weather: Weather,
    rng: Rng,
    now: Duration,
    datagrams: usize,
}

/// Q5. Each run crosses the end of the sequence numbers.
#[test]
fn messages_survive_loss_reordering_and_duplication() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let weather = Weather { lost: rng.u8(..20), late: rng.u8(..20), doubled: rng.u8(..20) };
        let mut world = World::new(Dialect::Standard, 256 << rng.u32(..5), weather, seed);
        let sent = [(); 2].map(|()| messages(&mut rng, 30));
        world.sides.iter_mut().zip(&sent).for_each(|(side, sent)| side.unsent = sent.clone().into());
        assert!(world.settle(), "seed {seed} stalled in {weather:?}");
        for (side, sent) in world.sides.iter().zip(sent.iter().rev()) {
            assert!(side.received == *sent, "seed {seed} changed the messages in {weather:?}");
        }
    }
}

/// Q10, Q11. A reply that is lost for good must not keep the sender from ending.
#[test]
fn coyotes_dialect_survives_loss_and_duplication() {
    for seed in 0..100 {
        let mut world = World::new(Dialect::Coyote, 4096, Weather { lost: 3, late: 3, doubled: 10 }, seed);
        let sent = messages(&mut Rng::with_seed(seed), 30);
        world.sides[0].unsent = sent.clone().into();
        assert!(world.settle() && world.sides[1].received == sent, "seed {seed}");
    }
}

/// Q15.
#[test]
fn a_reader_that_pauses_holds_its_sender_back_quietly() {
    let mut world = World::new(Dialect::Standard, 4096, Weather::default(), 0);
    let sent = vec![(Header { count: 3 << 20, ..Header::default() }, vec![7; 3 << 20]); 2];
    (world.sides[0].unsent, world.sides[1].reads) = (sent.clone().into(), false);
    (0..2000).for_each(|_| world.step());
    let before = world.datagrams;
    (0..20_000).for_each(|_| world.step());
    assert!(world.sides[1].connection.responder.inbox.len() <= (1 << 20) + (64 << 10));
    assert!(world.datagrams - before <= 200, "{} datagrams in a second", world.datagrams - before);
    world.sides[1].reads = true;
    assert!(world.settle() && world.sides[1].received == sent);
}

/// Q2, Q3. Each case changes one byte of a write's three packets, and ends the link at both ends.
#[test]
fn a_packet_that_breaks_the_rules_ends_the_link() {
    let cases = [
        ((0, 23, 0x55), "a key that it was not given", "refused a write"),
        ((0, 27, 0x59), "its operation lacks 89", "NAK code 1"),
        ((0, 26, 0x00), "its operation lacks 88", "NAK code 1"),
        ((0, 0, 12), "opcode 12", "NAK code 1"),
        ((1, 0, 1), "does not continue", "NAK code 1"),
        ((1, 0, 0), "does not continue", "NAK code 1"),
        ((2, 0, 7), "the path's MTU is 256", "NAK code 1"),
    ];
    for ((index, at, value), at_receiver, at_sender) in cases {
        let mut world = World::new(Dialect::Standard, 256, Weather::default(), 0);
        let header = Header { kind: Kind::Write, count: 600, address: 1 << 32, ..Header::default() };
        world.sides[0].unsent.push_back((header, vec![1; 600]));
        world.step();
        let flow = world.sides[0].connection.path.outbound;
        let packet = &mut world.sides[1].incoming[index].1;
        packet[at] = value;
        flow.seal(Dialect::Standard, packet, 0);
        world.sides[1].reads = false;
        (0..4).for_each(|_| world.step());
        let [sender, receiver] = world
            .sides
            .map(|side| side.connection.responder.inbox.ending().map(LinkError::to_string).unwrap());
        assert!(receiver.contains(at_receiver) && sender.contains(at_sender), "{receiver}; {sender}");
    }
}

#[test]
fn damaged_packets_cause_no_panic() {
    let mut ended = 0;
    for seed in 0..400 {
        let dialect = [Dialect::Standard, Dialect::Coyote][seed as usize % 2];
        let (mut world, mut rng) = (World::new(dialect, 256, Weather::default(), seed), Rng::with_seed(seed));
        world.sides[0].unsent = messages(&mut rng, 4).into();
        world.sides[1].reads = false;
        for _ in 0..10 {
            world.step();
            for side in &mut world.sides {
                let Flow { from: to, to: from } = side.connection.path.outbound;
                for (_, packet) in side.incoming.iter_mut().filter(|(_, packet)| packet.len() >= REPLY) {
                    let at = rng.usize(..packet.len().min(36));
                    match rng.u8(..12) {
                        0 => packet.truncate(at),
                        1..4 => packet[at] = rng.u8(..),
                        _ => {}
                    }
                    if packet.len() >= REPLY - ICRC {
                        Flow { from, to }.seal(dialect, packet, 0);
                    }
                }
            }
        }
        ended += usize::from(world.sides[1].connection.responder.inbox.ending().is_some());
    }
    assert!(ended > 20, "only {ended} links noticed");
}

/// Q3: the table of waits in Linux's `ib_verbs.h`, in microseconds.
#[test]
fn pauses_are_those_of_infiniband() {
    let table =
        [(0, 655_360), (1, 10), (2, 20), (3, 30), (5, 60), (8, 160), (13, 960), (20, 10_240), (31, 491_520)];
    table.into_iter().for_each(|(code, micros)| assert_eq!(pause(code), Duration::from_micros(micros)));
}

/// Eager messages and writes, from one word to several operations long.
fn messages(rng: &mut Rng, count: usize) -> Vec<Message> {
    let message = |index: usize| {
        let limit = if rng.u8(..30) == 0 { 300_000 } else { 5000 };
        let (len, is_write) = (rng.usize(4..limit), rng.bool());
        let mut payload = vec![0; if is_write { len / 4 * 4 } else { len }];
        rng.fill(&mut payload);
        let header = match is_write {
            true => Header { kind: Kind::Write, address: (index as u64 + 1) << 32, ..Header::default() },
            false => Header { seqn: index as u32, ..Header::default() },
        };
        (Header { count: payload.len() as u32, ..header }, payload)
    };
    (0..count).map(message).collect()
}

impl World {
    fn new(dialect: Dialect, mtu: u32, weather: Weather, seed: u64) -> Self {
        let kind = if dialect == Dialect::Coyote { RankKind::Fpga } else { RankKind::Cpu };
        let addresses = [1, 2].map(|last| SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, last), 4791));
        let ends = [0, 1].map(|side| QueuePair {
            psn: (1 << 24) - 5 - 20 * side,
            mtu,
            ..QueuePair::new(addresses[side as usize].ip().to_ipv6_mapped(), 17 + side, 0x100 + side)
        });
        let sides = [(0, 1), (1, 0)].map(|(own, other)| {
            let outbound = Flow { from: addresses[own], to: addresses[other] };
            let connection = Connection::new(&ends[own], Peer { kind, end: ends[other] }, dialect, outbound);
            Side {
                connection,
                unsent: VecDeque::new(),
                received: Vec::new(),
                incoming: Vec::new(),
                reads: true,
            }
        });
        Self { sides, weather, rng: Rng::with_seed(seed), now: Duration::ZERO, datagrams: 0 }
    }

    /// Runs until both sides have nothing more to send. False if that takes over a minute.
    fn settle(&mut self) -> bool {
        while self.now < Duration::from_secs(60) {
            self.step();
            if self.sides.iter().all(|side| side.unsent.is_empty() && side.connection.requester.is_settled())
            {
                return true;
            }
        }
        false
    }

    fn step(&mut self) {
        self.now += TICK;
        let sent = self.sides.each_mut().map(|side| side.step(self.now));
        for (side, datagrams) in self.sides.iter_mut().rev().zip(sent) {
            for datagram in datagrams {
                self.datagrams += 1;
                let copies = 1 + usize::from(self.rng.u8(..100) < self.weather.doubled);
                for _ in 0..copies {
                    let delay = if self.rng.u8(..100) < self.weather.late { self.rng.u32(2..120) } else { 1 };
                    if self.rng.u8(..100) >= self.weather.lost {
                        side.incoming.push((self.now + delay * TICK, datagram.clone()));
                    }
                }
            }
        }
    }
}

impl Side {
    /// Takes what has arrived by `now`, and returns the datagrams to send.
    fn step(&mut self, now: Duration) -> Vec<Vec<u8>> {
        let (connection, mut sent) = (&mut self.connection, Vec::new());
        for (_, datagram) in self.incoming.extract_if(.., |(due, _)| *due <= now) {
            if let Some(packet) = Packet::decode(&datagram) {
                let delivery =
                    connection.handle(connection.path.outbound.to, &datagram, packet, now).unwrap();
                delivery.iter().for_each(|delivery| delivery.push(&mut connection.responder.inbox));
            }
        }
        while let Some(replies) = connection.responder.poll(true) {
            let count = replies.len() / REPLY;
            sent.extend(replies.chunks(REPLY).map(<[u8]>::to_vec));
            connection.responder.sent(count);
        }
        while let Some((header, payload)) = self.unsent.front()
            && connection.requester.take(&connection.path.operation(header, payload).unwrap()) == Taken::All
        {
            self.unsent.pop_front();
        }
        while let Some((packets, segment)) = connection.requester.poll(now) {
            let count = packets.len().div_ceil(segment);
            sent.extend(packets.chunks(segment).map(<[u8]>::to_vec));
            connection.requester.sent(count, now);
        }
        while self.reads && self.connection.responder.inbox.has_next() {
            self.read();
        }
        sent
    }

    /// Takes a header or some payload, and joins the packets of a write again.
    fn read(&mut self) {
        let inbox = &mut self.connection.responder.inbox;
        if let (Some((_, payload)), 1..) = (self.received.last_mut(), inbox.left()) {
            let len = inbox.payload().unwrap().len();
            payload.extend_from_slice(inbox.payload().unwrap());
            return inbox.consume(len);
        }
        let header = inbox.header().unwrap().unwrap();
        match self.received.last_mut() {
            Some((write, _))
                if header.kind == Kind::Write && write.address + u64::from(write.count) == header.address =>
            {
                write.count += header.count;
            }
            _ => self.received.push((header, Vec::new())),
        }
    }
}
