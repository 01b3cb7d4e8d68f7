//! Clusters on loopback, and a caller that waits as the library does.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Taken};
use accl_protocol::settings::RankKind;
use accl_transports::{Listening, Member, Network, StartError, Transport, Watch};

pub type Listen = fn(&Network) -> Result<Box<dyn Listening>, StartError>;
pub type Message = (Header, Vec<u8>);

/// Long enough for a loaded machine. A sleep this long also means that `watch` missed an event.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Rank 0's view of a cluster whose addresses no other test or test process has.
pub fn cluster(kinds: &[RankKind], shared_ip: bool) -> Network {
    static PORT: AtomicU16 = AtomicU16::new(10_000);
    let [_, _, high, low] = std::process::id().to_be_bytes();
    let member = |(node, &kind)| {
        let ip = Ipv4Addr::new(127, high | 128, low, if shared_ip { 1 } else { 1 + node as u8 });
        Member {
            kind,
            address: SocketAddr::from((ip, PORT.fetch_add(1, Ordering::Relaxed))),
            max_segment_size: 1 << 20,
        }
    };
    Network {
        local: 0,
        members: kinds.iter().enumerate().map(member).collect(),
        timeout: PATIENCE,
        linger: Duration::ZERO,
        settle: Duration::ZERO,
        tcp_build: None,
        rx_buffer_count: 16,
        pacing_rate: 10_000_000_000,
    }
}

/// Runs `rank` on a thread for each rank of `network`, between start-up and closing.
pub fn run(listen: Listen, network: &Network, rank: impl Fn(Node, &mut Caller) + Sync) {
    std::thread::scope(|scope| {
        for local in 0..network.members.len() {
            let rank = &rank;
            scope.spawn(move || {
                let mut caller = Caller::start(listen, &Network { local, ..network.clone() });
                rank(local, &mut caller);
                caller.0.close(PATIENCE);
            });
        }
    });
}

/// A message whose bytes depend on its sender, its number and their position.
pub fn message(src: Node, seqn: usize, len: usize) -> Message {
    let mut payload = vec![0; len];
    fastrand::Rng::with_seed((src << 32 | seqn) as u64).fill(&mut payload);
    (Header { count: len as u32, src: src as u32, seqn: seqn as u32, ..Header::default() }, payload)
}

/// A message as it is on a TCP connection.
pub fn wire((header, payload): &Message) -> Vec<u8> {
    [&header.encode()[..], payload].concat()
}

/// The message of a start-up that must fail.
pub fn refusal<T>(result: Result<T, StartError>) -> String {
    result.err().expect("start-up should have failed").to_string()
}

pub struct Caller(pub Box<dyn Transport>);

impl Caller {
    pub fn start(listen: Listen, network: &Network) -> Self {
        Self(listen(network).unwrap().connect().unwrap())
    }

    pub fn send(&mut self, to: Node, (header, payload): &Message) -> Result<(), LinkError> {
        self.wait(None, |links| {
            Ok((links.send(to, header, payload, Hint::default())? == Taken::All).then_some(()))
        })
    }

    pub fn flush(&mut self, to: Node) -> Result<(), LinkError> {
        self.wait(None, |links| Ok(links.flush(to)?.then_some(())))
    }

    pub fn post(&mut self, to: Node, message: &Message) {
        self.send(to, message).and_then(|()| self.flush(to)).unwrap();
    }

    /// Receives a message, by turns through `read` and through `payload`.
    pub fn receive(&mut self, from: Node) -> Result<Message, LinkError> {
        let header = self.wait(Some(from), |links| links.header(from))?;
        let mut payload = vec![0; header.payload_len()];
        let mut at = 0;
        while at < payload.len() {
            let rest = &mut payload[at..];
            at += self.wait(Some(from), |links| {
                if header.seqn % 2 == 0 {
                    return Ok(Some(links.read(from, rest)?).filter(|&len| len > 0));
                }
                let run = links.payload(from)?;
                let len = run.len().div_ceil(2);
                rest[..len].copy_from_slice(&run[..len]);
                links.consume(from, len)?;
                Ok((len > 0).then_some(len))
            })?;
        }
        Ok((header, payload))
    }

    #[track_caller]
    pub fn expect(&mut self, from: Node, expected: &Message) {
        let (header, payload) = self.receive(from).unwrap();
        assert_eq!(header, expected.0);
        assert!(payload == expected.1, "the payload of {header:?} differs");
    }

    /// Sleeps after every attempt that fails, so that each wait also tests `watch`.
    pub fn wait<T>(
        &mut self,
        reading: Option<Node>,
        mut attempt: impl FnMut(&mut dyn Transport) -> Result<Option<T>, LinkError>,
    ) -> Result<T, LinkError> {
        let began = Instant::now();
        loop {
            if let Some(value) = attempt(&mut *self.0)? {
                return Ok(value);
            }
            let mut watch = Watch::new(PATIENCE);
            self.0.watch(&|node| Some(node) == reading, &mut watch);
            watch.sleep();
            assert!(began.elapsed() < PATIENCE, "the wait timed out");
            self.0.progress();
        }
    }
}
