//! The faults of a stock card that a capture can show (N1 to N8).
//!
//! `receiver` follows one connection into a card, with `ring` for its reads and `loss` for its holes. `run`
//! follows a card from one set-up to the next, with `start` for the first messages and `sessions` for
//! the connections that they take.

mod dial;
mod loss;
mod receiver;
mod ring;
mod run;
mod scan;
mod sessions;
mod start;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use accl_peer::cluster::{Cluster, RankKind, TcpBuild};
use accl_protocol::header::{Header, Kind};

use self::dial::Dial;
pub use self::receiver::Receiver;
use self::run::{Run, Timing};
use self::scan::Scan;
use super::MAX_FLOWS;
use super::event::Link;
use super::report::Moment;
use super::tcp::Syn;

/// What is known of every card, by its address.
pub struct Cards {
    cards: BTreeMap<IpAddr, Card>,
    /// Each card with each host that it has dealt with. Pairs past [`MAX_FLOWS`] are not followed.
    pairs: BTreeSet<[IpAddr; 2]>,
    /// What has been found and not yet reported.
    pub findings: Vec<Finding>,
    stated_build: Option<TcpBuild>,
    /// How many ranks the cluster file has. With one, only its FPGAs are cards.
    ranks: Option<usize>,
    timing: Timing,
}

/// A fault, or without a rule a note.
pub struct Finding {
    pub link: Link,
    pub moment: Moment,
    pub rule: Option<&'static str>,
    pub text: String,
}

/// How a card's TCP engine was built, as far as is known.
#[derive(Clone, Copy, Default)]
pub struct Build {
    pub memory: Option<TcpBuild>,
    pub scaled: Option<bool>,
}

#[derive(Default)]
struct Card {
    /// Whether the cluster file or a handshake says that it is a card. An ARP scan alone does not.
    confirmed: bool,
    /// Whether a handshake shows another TCP than a card's, as a mock's does.
    is_mock: bool,
    shows_dram: bool,
    scaled: Option<bool>,
    dial: Option<Dial>,
    scan: Scan,
    run: Run,
}

impl Finding {
    fn fault(rule: &'static str, link: &Link, moment: Moment, text: String) -> Self {
        Self { link: *link, moment, rule: Some(rule), text }
    }

    fn note(link: &Link, moment: Moment, text: String) -> Self {
        Self { link: *link, moment, rule: None, text }
    }
}

impl Cards {
    pub fn new(cluster: Option<&Cluster>, build: Option<TcpBuild>) -> Self {
        let mut cards = BTreeMap::new();
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for entry in cluster.iter().flat_map(|cluster| &cluster.ranks) {
            hosts.entry(entry.address.ip()).or_default().push(entry.kind);
        }
        // FPGA ranks that share an address are mocks.
        for (ip, _) in hosts.into_iter().filter(|(_, kinds)| kinds == &[RankKind::Fpga]) {
            cards.insert(ip, Card { confirmed: true, ..Card::default() });
        }
        Self {
            cards,
            pairs: BTreeSet::new(),
            findings: Vec::new(),
            stated_build: build.or(cluster.and_then(|cluster| cluster.firmware.tcp_build)),
            ranks: cluster.map(|cluster| cluster.ranks.len()),
            timing: Timing::of(cluster),
        }
    }

    pub fn is_card(&self, ip: IpAddr) -> bool {
        self.cards.get(&ip).is_some_and(|card| card.confirmed)
    }

    /// The build of the card that `link` leads to. A stated one outranks what the capture shows.
    pub fn build(&self, link: &Link) -> Build {
        let card = link.to.ip().and_then(|ip| self.cards.get(&ip));
        let shown = card.is_some_and(|card| card.shows_dram).then_some(TcpBuild::Dram);
        Build { memory: self.stated_build.or(shown), scaled: card.and_then(|card| card.scaled) }
    }

    /// Takes what the SYN or SYN-ACK of `ip` says of it. A SYN-ACK answers `dial`.
    pub fn identify(&mut self, ip: IpAddr, syn: &Syn, dial: Option<&Syn>) {
        if syn.is_a_cards() {
            self.admit(ip);
        }
        let Some(card) = self.cards.get_mut(&ip) else { return };
        card.confirmed |= syn.is_a_cards();
        card.is_mock |= syn.has_other_options;
        // A scaled build answers with the option only where the dialler offered a shift (`rx_engine.cpp:1366`).
        if syn.shift > 0 || !syn.is_answer || dial.is_some_and(|dial| dial.shift > 0) {
            card.scaled = Some(syn.shift > 0);
        }
    }

    /// Takes a SYN, which `link` carried.
    pub fn dial(&mut self, link: &Link, syn: &Syn, now: Moment) {
        if let Some(card) = real(&mut self.cards, link.from.ip()) {
            if !card.dial.as_ref().is_some_and(|dial| dial.is(link, syn.number)) {
                card.dial = Some(Dial::new(link, syn.number));
            }
            // Its host calls `initialize()` after dialling, which forgets any close.
            if card.run.closed.is_some() {
                card.run.conclude(self.timing, &mut self.findings);
            }
            card.run.dial(link, now);
        }
    }

    /// Takes the SYN-ACK that accepts the dial of `link`. `number` tells this handshake from others.
    pub fn connect(&mut self, link: &Link, number: u32, now: Moment) {
        if !self.follows(link) {
            return;
        }
        for (outward, is_dialler) in [(*link, true), (link.reversed(), false)] {
            let Some(card) = real(&mut self.cards, outward.from.ip()) else { continue };
            if is_dialler {
                card.dial = None;
            }
            if card.run.ends_with(&outward, is_dialler, number) {
                card.run.conclude(self.timing, &mut self.findings);
            }
            card.run.connect(&outward, is_dialler, number, self.ranks, now);
        }
    }

    /// Takes a bare acknowledgement that `link` carried to a card.
    pub fn acknowledge(&mut self, link: &Link, now: Moment) {
        if let Some(dial) = real(&mut self.cards, link.to.ip()).and_then(|card| card.dial.as_mut()) {
            self.findings.extend(dial.acknowledge(&link.reversed(), now));
        }
    }

    /// Takes a FIN or a reset that `link` carried to a card.
    pub fn close(&mut self, link: &Link, now: Moment) {
        if let Some(card) = real(&mut self.cards, link.to.ip()) {
            card.run.close(link, now);
        }
    }

    /// Takes a message on a link with an FPGA.
    pub fn message(&mut self, link: &Link, header: &Header, now: Moment) {
        if header.kind != Kind::Eager || !self.follows(link) {
            return;
        }
        let mut sender_scanned = false;
        if let Some(card) = real(&mut self.cards, link.from.ip()) {
            sender_scanned = card.run.start.scanned;
            card.run.send(link, header, self.ranks, now, &mut self.findings);
        }
        if let Some(card) = real(&mut self.cards, link.to.ip()) {
            let lost = card.run.receive(link, header, now);
            // The sender's run has reported it.
            self.findings.extend(lost.filter(|_| !sender_scanned));
        }
    }

    /// Takes the header in a datagram of `link` that came back with "port unreachable".
    pub fn bounce(&mut self, link: &Link, header: &Header, now: Moment) {
        if real(&mut self.cards, link.from.ip()).is_some() {
            self.findings.extend(start::bounce(link, header, now));
        }
    }

    /// Takes an ARP request.
    pub fn ask(&mut self, sender: Ipv4Addr, target: Ipv4Addr, now: Moment) {
        self.admit(sender.into());
        let Some(card) = self.cards.get_mut(&sender.into()) else { return };
        let Some(is_same_set_up) = card.scan.ask(target, now) else { return };
        if !is_same_set_up {
            card.run.conclude(self.timing, &mut self.findings);
        }
        card.run.start.scan(now, &mut self.findings);
    }

    /// Notes a fault on `link`, which explains any silence of the card at its end.
    pub fn blame(&mut self, link: &Link) {
        if let Some(card) = real(&mut self.cards, link.to.ip()) {
            card.run.is_harmed = true;
        }
    }

    /// Draws the conclusions that need the whole capture.
    pub fn finish(&mut self) {
        for card in self.cards.values_mut() {
            card.run.conclude(self.timing, &mut self.findings);
        }
    }

    /// Whether `link` has a card at one end, and there is room to follow it.
    fn follows(&mut self, link: &Link) -> bool {
        let (Some(from), Some(to)) = (link.from.ip(), link.to.ip()) else { return false };
        let pair = [from.min(to), from.max(to)];
        if self.pairs.len() < MAX_FLOWS && pair.iter().any(|ip| self.cards.contains_key(ip)) {
            self.pairs.insert(pair);
        }
        self.pairs.contains(&pair)
    }

    /// Starts to follow a host that may be a card, unless the cluster file has said which are.
    fn admit(&mut self, ip: IpAddr) {
        if self.ranks.is_none() && self.cards.len() < MAX_FLOWS {
            self.cards.entry(ip).or_default();
        }
    }

    /// Notes that the card at the end of `link` has done what only a DRAM build does.
    fn show_dram(&mut self, link: &Link, evidence: &str, now: Moment) {
        let Some(card) = real(&mut self.cards, link.to.ip()).filter(|card| !card.shows_dram) else { return };
        card.shows_dram = true;
        let text = match self.stated_build {
            Some(TcpBuild::Dram) => return,
            Some(TcpBuild::Bypass) => format!("the card {evidence}, so tcp_build should be dram, not bypass"),
            None => format!("the card {evidence}, so it is taken for a DRAM build from here on"),
        };
        self.findings.push(Finding::note(link, now, text));
    }

    fn show_scaling(&mut self, link: &Link) {
        if let Some(card) = real(&mut self.cards, link.to.ip()) {
            card.scaled.get_or_insert(true);
        }
    }

    /// The close that has reached the card at the end of `link`, in words (N7).
    fn close_before(&self, link: &Link) -> Option<String> {
        let receiver = self.cards.get(&link.to.ip()?).filter(|card| !card.is_mock)?;
        if let Some((closed, moment)) = receiver.run.closed {
            return Some(format!(
                "{} closed a connection to this card in packet {}",
                closed.from, moment.packet
            ));
        }
        // A capture at the sending card lacks the receiver's other connections.
        let (closed, moment) = self.cards.get(&link.from.ip()?)?.run.closed?;
        let closer = closed.from.ip().filter(|&ip| !self.is_card(ip))?;
        let text = format!(
            "{} closed its connections, as packet {} shows of the one to the sender",
            closed.from, moment.packet
        );
        (!receiver.run.sessions.knows(closer)).then_some(text)
    }
}

/// The card at `ip`, unless it is a mock or has shown no sign of being a card.
fn real(cards: &mut BTreeMap<IpAddr, Card>, ip: Option<IpAddr>) -> Option<&mut Card> {
    cards.get_mut(&ip?).filter(|card| (card.confirmed || card.scan.has_scanned()) && !card.is_mock)
}

/// How a finding names a message.
fn name(header: Option<&Header>) -> String {
    match header {
        Some(Header { stream: Some(id), .. }) => format!("a message for stream {id}"),
        Some(header) => format!("message {}", header.seqn),
        None => "a message whose header the capture lacks".into(),
    }
}
