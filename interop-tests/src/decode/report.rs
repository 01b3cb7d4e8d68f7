//! Where events go, and what all flows share.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use accl_peer::cluster::{Cluster, RankKind};

use super::card::Cards;
use super::event::{End, Event, Link, Summary, Transport, What};
use super::rules::Sequences;
use super::{MAX_PAYLOAD_BYTES, Options};

pub struct Report<'a> {
    pub summary: Summary,
    pub sequences: Sequences,
    pub cards: Cards,
    pub cluster: Option<&'a Cluster>,
    pub payload_bytes: usize,
    /// The bytes that wait in all flows for a missing packet.
    pub held: usize,
    /// The packet that events are put down to.
    pub now: Moment,
    start: Option<Duration>,
    by_address: HashMap<SocketAddr, usize>,
    /// `None` where ranks share the address.
    by_ip: HashMap<IpAddr, Option<usize>>,
    sink: &'a mut dyn FnMut(&Event<'_>) -> io::Result<()>,
    failure: Option<io::Error>,
}

/// A packet's number and time.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub packet: u64,
    time: Option<Duration>,
}

impl Moment {
    /// The time since `earlier`, or none if that is later or the capture has no times.
    pub fn since(self, earlier: Self) -> Duration {
        self.time.zip(earlier.time).map_or(Duration::ZERO, |(now, earlier)| now.saturating_sub(earlier))
    }
}

impl<'a> Report<'a> {
    pub fn new(options: Options<'a>, sink: &'a mut dyn FnMut(&Event<'_>) -> io::Result<()>) -> Self {
        let (mut by_address, mut by_ip) = (HashMap::new(), HashMap::new());
        for (rank, entry) in options.cluster.iter().flat_map(|cluster| &cluster.ranks).enumerate() {
            by_address.insert(entry.address, rank);
            by_ip.entry(entry.address.ip()).and_modify(|only| *only = None).or_insert(Some(rank));
        }
        Self {
            summary: Summary::default(),
            sequences: Sequences::default(),
            cards: Cards::new(options.cluster, options.tcp_build),
            cluster: options.cluster,
            payload_bytes: options.payload_bytes.min(MAX_PAYLOAD_BYTES),
            held: 0,
            now: Moment::default(),
            start: None,
            by_address,
            by_ip,
            sink,
            failure: None,
        }
    }

    /// Moves on to the next packet.
    pub fn advance(&mut self, time: Option<Duration>) {
        self.summary.packets += 1;
        self.now = Moment { packet: self.summary.packets, time };
        self.start = self.start.or(time);
    }

    /// The link between two addresses, with what the cluster file says of them.
    pub fn link(&self, transport: Transport, from: SocketAddr, to: SocketAddr) -> Link {
        let end = |address: SocketAddr| {
            let rank = self.by_address.get(&address).copied().or_else(|| *self.by_ip.get(&address.ip())?);
            let kind = self.cluster.zip(rank).map(|(cluster, rank)| cluster.ranks[rank].kind);
            let kind = kind.or_else(|| self.cards.is_card(address.ip()).then_some(RankKind::Fpga));
            End { address: Some(address), rank, kind }
        };
        Link { transport, from: end(from), to: end(to) }
    }

    /// Whether the cluster file has both hosts, and gives one of the two ports to a rank.
    pub fn is_listed(&self, from: SocketAddr, to: SocketAddr) -> bool {
        [from, to].iter().any(|end| self.by_address.contains_key(end))
            && [from, to].iter().all(|end| self.by_ip.contains_key(&end.ip()))
    }

    pub fn fault(&mut self, link: &Link, rule: &'static str, text: &str) {
        self.cards.blame(link);
        self.emit(link, What::Fault { rule, text });
    }

    pub fn note(&mut self, link: &Link, text: &str) {
        self.emit(link, What::Note(text));
    }

    /// Reports what `cards` has found, each at the packet that it is about.
    pub fn emit_findings(&mut self) {
        let now = self.now;
        for finding in std::mem::take(&mut self.cards.findings) {
            self.now = finding.moment;
            match finding.rule {
                Some(rule) => self.emit(&finding.link, What::Fault { rule, text: &finding.text }),
                None => self.note(&finding.link, &finding.text),
            }
        }
        self.now = now;
    }

    pub fn emit(&mut self, link: &Link, what: What<'_>) {
        self.summary.messages += u64::from(matches!(what, What::Message(_)));
        self.summary.faults += u64::from(matches!(what, What::Fault { .. }));
        let Moment { packet, time } = self.now;
        let elapsed = time.unwrap_or_default().saturating_sub(self.start.unwrap_or_default());
        if !self.has_failed() {
            self.failure = (self.sink)(&Event { packet, time, elapsed, link, what }).err();
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn finish(self) -> io::Result<Summary> {
        self.failure.map_or(Ok(self.summary), Err)
    }
}
