//! One card, from its host's set-up to the next.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use accl_peer::cluster::Cluster;
use accl_protocol::header::Header;

use super::Finding;
use super::sessions::Sessions;
use super::start::Start;
use crate::decode::event::{Link, Transport};
use crate::decode::report::Moment;

/// How long a rank that has finished may take to close, beyond its linger.
const SLACK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Run {
    pub start: Start,
    pub sessions: Sessions,
    /// The first FIN or reset that the card took (N7).
    pub closed: Option<(Link, Moment)>,
    /// Whether another fault has been found in what it was sent.
    pub is_harmed: bool,
    /// How many messages the card has sent.
    sent: u64,
    peers: BTreeMap<IpAddr, Activity>,
}

/// What another rank has done toward the card.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub messages: u64,
    /// Its last message or handshake.
    last: Moment,
    /// How long after that it closed.
    pub silence: Option<Duration>,
}

/// What a rank's silence before its close says.
#[derive(Clone, Copy)]
pub struct Timing {
    linger: Duration,
    timeout: Option<Duration>,
}

impl Timing {
    pub fn of(cluster: Option<&Cluster>) -> Self {
        let linger = cluster.map_or(Duration::from_secs(1), |cluster| cluster.linger);
        Self { linger, timeout: cluster.map(|cluster| cluster.timeout) }
    }

    /// Whether it closed later than a rank that had finished would.
    pub fn closed_late(self, peer: Activity) -> bool {
        peer.silence.is_some_and(|silence| silence >= self.linger.saturating_add(SLACK))
    }

    /// Whether it closed as late as one whose call ran into the timeout.
    pub fn timed_out(self, peer: Activity) -> bool {
        let waited = peer.silence.zip(self.timeout);
        self.closed_late(peer) && waited.is_some_and(|(silence, timeout)| silence >= timeout - timeout / 10)
    }
}

impl Run {
    /// Takes the card's own SYN.
    pub fn dial(&mut self, link: &Link, now: Moment) {
        if !link.to.ip().is_some_and(|peer| self.sessions.has_dialled(peer)) {
            self.start.dial(now);
        }
    }

    /// Whether a handshake on `outward`, the card's direction of a connection, belongs to the next run.
    ///
    /// A card dials each rank once in a run. A CPU rank may dial again, to get past a line (N2).
    pub fn ends_with(&self, outward: &Link, is_dialler: bool, number: u32) -> bool {
        self.closed.is_some() || (is_dialler && self.sessions.redials(outward, number))
    }

    pub fn connect(
        &mut self,
        outward: &Link,
        is_dialler: bool,
        number: u32,
        ranks: Option<usize>,
        now: Moment,
    ) {
        self.start.connect(now);
        self.sessions.connect(outward, is_dialler, number, ranks, now);
        if let Some(ip) = outward.to.ip() {
            self.peers.entry(ip).or_default().last = now;
        }
    }

    pub fn close(&mut self, link: &Link, now: Moment) {
        self.closed.get_or_insert((*link, now));
        if let Some(peer) = link.from.ip().and_then(|ip| self.peers.get_mut(&ip)) {
            peer.silence.get_or_insert(now.since(peer.last));
        }
    }

    pub fn send(
        &mut self,
        link: &Link,
        header: &Header,
        ranks: Option<usize>,
        now: Moment,
        findings: &mut Vec<Finding>,
    ) {
        self.sent += 1;
        findings.extend(self.start.send(link, header, now));
        if link.transport == Transport::Tcp {
            findings.extend(self.sessions.send(link, header, ranks, now));
        }
    }

    pub fn receive(&mut self, link: &Link, header: &Header, now: Moment) -> Option<Finding> {
        let peer = self.peers.entry(link.from.ip()?).or_default();
        peer.messages += 1;
        peer.last = now;
        self.start.receive(link, header, self.sent, now)
    }

    /// Ends the run, and starts the next.
    pub fn conclude(&mut self, timing: Timing, findings: &mut Vec<Finding>) {
        let Self { start, sessions, is_harmed, sent, peers, .. } = std::mem::take(self);
        if is_harmed {
            return;
        }
        let activity = |ip: IpAddr| peers.get(&ip).copied().unwrap_or_default();
        let earlier = findings.len();
        if sent == 0 {
            sessions.explain_silence(timing, activity, findings);
        }
        if findings.len() == earlier {
            start.conclude(sent, timing, activity, findings);
        }
    }
}
