//! Messages that leave a card on the wrong connection, or on none (N6).
//!
//! The engine numbers its sessions as they come to be, accepted ones included, and a header's `dst` is the
//! number that the host's table gave. A true table holds the sessions that the card dialled. Upstream's holds ranks.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use accl_protocol::header::Header;

use super::run::{Activity, Timing};
use super::{Finding, name};
use crate::decode::event::Link;
use crate::decode::report::Moment;

/// A card dials from this port after a reset, and then from each next one (`port_table.cpp:135`).
const FIRST_PORT: usize = 32768;

/// A host takes at least this long from its last dial to its first call.
const SET_UP: Duration = Duration::from_millis(100);

const CURE: &str = "put the session numbers that the engine returned into the hosts' rank table";

#[derive(Default)]
pub struct Sessions {
    peers: BTreeMap<IpAddr, Peer>,
    /// How many connections the run has opened.
    opened: usize,
    /// The dial which showed that the card still counts the sessions of an earlier run.
    stale: Option<Connection>,
    /// Whether a message has shown that the host's table holds ranks.
    by_rank: bool,
}

#[derive(Default)]
struct Peer {
    dialled: Option<Connection>,
    accepted: Option<Connection>,
    /// The session of the card's first message to it.
    session: Option<u16>,
    reported: bool,
}

#[derive(Clone, Copy)]
struct Connection {
    /// From the card.
    link: Link,
    /// What tells its handshake from others on the same ports.
    number: u32,
    moment: Moment,
    /// How many of the run came before it.
    earlier: usize,
}

impl Sessions {
    pub fn knows(&self, peer: IpAddr) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.dialled.or(peer.accepted).is_some())
    }

    pub fn has_dialled(&self, peer: IpAddr) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.dialled.is_some())
    }

    /// Whether the card has dialled this rank before, other than in this very handshake.
    pub fn redials(&self, outward: &Link, number: u32) -> bool {
        let earlier = outward.to.ip().and_then(|ip| self.peers.get(&ip)?.dialled);
        earlier.is_some_and(|earlier| !earlier.link.is(outward) || earlier.number != number)
    }

    pub fn connect(
        &mut self,
        outward: &Link,
        is_dialler: bool,
        number: u32,
        ranks: Option<usize>,
        now: Moment,
    ) {
        let (Some(own), Some(ip)) = (outward.from.address, outward.to.ip()) else { return };
        let connection = Connection { link: *outward, number, moment: now, earlier: self.opened };
        let peer = self.peers.entry(ip).or_default();
        let slot = if is_dialler { &mut peer.dialled } else { &mut peer.accepted };
        self.opened += usize::from(slot.is_none());
        slot.get_or_insert(connection);
        // A run dials each other rank once.
        if is_dialler && ranks.is_some_and(|ranks| usize::from(own.port()) >= FIRST_PORT + ranks - 1) {
            self.stale.get_or_insert(connection);
        }
    }

    /// Takes a message from the card, in a cluster of so many `ranks` (N6).
    pub fn send(
        &mut self,
        link: &Link,
        header: &Header,
        ranks: Option<usize>,
        now: Moment,
    ) -> Option<Finding> {
        let peer = self.peers.entry(link.to.ip()?).or_default();
        let (session, first) = (header.session, *peer.session.get_or_insert(header.session));
        let is_accepted = usize::from(link.from.address?.port()) < FIRST_PORT;
        let as_rank = Some(usize::from(session));
        self.by_rank |= is_accepted && as_rank == link.to.rank;
        let names_a_third = as_rank < ranks && as_rank != link.to.rank && as_rank != link.from.rank;
        let is_current = [peer.dialled, peer.accepted].iter().flatten().any(|current| current.link.is(link));
        let what = if self.stale.is_some() && !is_current {
            "left on a connection of an earlier run, since the card was not reset".into()
        } else if names_a_third && (is_accepted || self.by_rank) {
            format!("is for rank {session}, but the card's session {session} leads to {}", link.to)
        } else if session != first {
            format!(
                "left on session {session} and an earlier one on session {first}. Both lead to {}, so one of the \
                 two was for another rank",
                link.to
            )
        } else {
            return None;
        };
        let text = format!("{} {what}; {CURE}", name(Some(header)));
        (!std::mem::replace(&mut peer.reported, true)).then(|| Finding::fault("N6", link, now, text))
    }

    /// Says why a card that has sent nothing kept a rank waiting, if its sessions show it (N6).
    pub fn explain_silence(
        self,
        timing: Timing,
        activity: impl Fn(IpAddr) -> Activity,
        findings: &mut Vec<Finding>,
    ) {
        let last_dial = self.peers.values().filter_map(|peer| peer.dialled).max_by_key(|it| it.earlier);
        for (&ip, peer) in &self.peers {
            let (activity, connection) = (activity(ip), peer.accepted.or(peer.dialled));
            let Some(((connection, rank), silence)) =
                connection.and_then(|it| Some((it, it.link.to.rank?))).zip(activity.silence)
            else {
                continue;
            };
            let is_late = last_dial.is_some_and(|dial| connection.moment.since(dial.moment) >= SET_UP);
            let waited =
                timing.timed_out(activity) || (activity.messages == 0 && timing.closed_late(activity));
            let (cause, moment) = match self.stale {
                Some(dial) if timing.closed_late(activity) => {
                    ("the card was not reset, so that session is of an earlier run", dial.moment)
                }
                None if is_late && connection.earlier <= rank && waited => (
                    "the rank dialled so late that the card was set up without that session",
                    connection.moment,
                ),
                _ => continue,
            };
            let text = format!(
                "the card never sent message 0, and rank {rank} closed after waiting {} s. Upstream's hosts send to \
                 rank {rank} on session {rank}, but {cause}; {CURE}",
                silence.as_secs()
            );
            findings.push(Finding::fault("N6", &connection.link, moment, text));
        }
    }
}
