//! First messages that are lost because one side was not ready (N4).
//!
//! `initialize()` leaves no trace on the wire. So an early message is a fault only where the capture also shows
//! the loss: in the sequence numbers, in a bounce, or in a card that stops where it needs that message.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use accl_protocol::header::{Header, TAG_ANY, WORD};

use super::run::{Activity, Timing};
use super::{Finding, name};
use crate::decode::event::Link;
use crate::decode::report::Moment;

/// For this long after a card's first sign of life, its host may not have called `initialize()`.
const EARLY: Duration = Duration::from_secs(1);

const CURE: &str = "give the CPU ranks a `settle`, or put a barrier after the hosts' initialize()";

#[derive(Default)]
pub struct Start {
    /// Whether the capture has the card's ARP scan, after which every counter starts at 0 (H5).
    pub scanned: bool,
    /// The card's first handshake, or the end of its scan.
    sign: Option<Moment>,
    /// The card's first message.
    opening: Option<Header>,
    /// The ranks that it has sent to, and those that it has received from.
    receivers: BTreeSet<IpAddr>,
    senders: BTreeSet<IpAddr>,
    /// Each rank's first message, if it came before the card had sent any.
    firsts: BTreeMap<IpAddr, First>,
}

struct First {
    link: Link,
    header: Header,
    moment: Moment,
    /// Whether the card's host dialled after it, and so had surely not called `initialize()`.
    before_dial: bool,
    /// Whether the sender sent more after the card's first message.
    followed: bool,
}

impl Start {
    pub fn connect(&mut self, now: Moment) {
        self.sign.get_or_insert(now);
    }

    pub fn dial(&mut self, now: Moment) {
        for first in self.firsts.values_mut() {
            first.before_dial = true;
        }
        self.connect(now);
    }

    /// Takes a request of the card's ARP scan. What came before it is lost.
    pub fn scan(&mut self, now: Moment, findings: &mut Vec<Finding>) {
        self.scanned = true;
        self.sign = Some(now);
        let firsts = std::mem::take(&mut self.firsts);
        for first in firsts.into_values().filter(|_| self.opening.is_none()) {
            let text = format!(
                "{} is lost: the card's host was still scanning by ARP in packet {}, and resets the card after that; \
                 {CURE}",
                name(Some(&first.header)),
                now.packet
            );
            findings.push(Finding::fault("N4", &first.link, first.moment, text));
        }
    }

    pub fn send(&mut self, link: &Link, header: &Header, now: Moment) -> Option<Finding> {
        self.opening.get_or_insert(*header);
        let is_first = header.stream.is_none() && self.receivers.insert(link.to.ip()?);
        let cause = "the card drops what it sends to an address whose ARP reply it lacks; \
                     bring that address up before the card's host starts";
        (is_first && self.scanned).then(|| missing(link, header, cause, now))?
    }

    /// Takes a message to the card, which has `sent` so many itself.
    pub fn receive(&mut self, link: &Link, header: &Header, sent: u64, now: Moment) -> Option<Finding> {
        let ip = link.from.ip().filter(|_| header.stream.is_none())?;
        if !self.senders.insert(ip) {
            self.firsts.get_mut(&ip)?.followed |= sent > 0;
            return None;
        }
        if header.seqn == 0 && sent == 0 {
            let first =
                First { link: *link, header: *header, moment: now, before_dial: false, followed: false };
            self.firsts.insert(ip, first);
        }
        let cause = format!("the sender started before the card answered ARP; {CURE}");
        self.scanned.then(|| missing(link, header, &cause, now))?
    }

    /// Judges the first messages by what followed. The card has `sent` so many in all.
    pub fn conclude(
        self,
        sent: u64,
        timing: Timing,
        activity: impl Fn(IpAddr) -> Activity,
        findings: &mut Vec<Finding>,
    ) {
        // A card makes a collective's first send unaided. A second shows that it has gone on.
        let Some(sign) = self.sign.filter(|_| sent <= 1) else { return };
        for (ip, first) in self.firsts {
            let when = match first.moment.since(sign) {
                _ if first.before_dial => "before the card's host had dialled".into(),
                after if after < EARLY => {
                    format!("{} ms after the card's first sign of life", after.as_millis())
                }
                _ => continue,
            };
            let (peer, message) = (activity(ip), name(Some(&first.header)));
            // In a ring every rank sends as many messages as it receives, all of about one size (C9).
            let in_ring = self.opening.is_some_and(|opening| {
                [opening.tag, first.header.tag] == [TAG_ANY; 2]
                    && opening.count.abs_diff(first.header.count) as usize <= WORD
            });
            let finished = peer.silence.is_some() && !timing.closed_late(peer);
            let gave_up = if first.before_dial { timing.closed_late(peer) } else { timing.timed_out(peer) };
            if gave_up || (in_ring && first.followed && !finished) {
                let text = format!(
                    "{message} came {when}, and the card never went on, as when the soft reset in initialize() \
                     discards a message; {CURE}"
                );
                findings.push(Finding::fault("N4", &first.link, first.moment, text));
            } else if first.before_dial {
                let text =
                    format!("{message} came {when}, so its initialize() may have discarded it; {CURE}");
                findings.push(Finding::note(&first.link, first.moment, text));
            }
        }
    }
}

/// A card's datagram has met a closed port. Later ones do so when the receiver has left, which is another matter.
pub fn bounce(link: &Link, header: &Header, now: Moment) -> Option<Finding> {
    let text = format!(
        "{} is lost: the receiver had not opened its port yet; start the CPU ranks before the card's host",
        name(Some(header))
    );
    (header.seqn == 0).then(|| Finding::fault("N4", link, now, text))
}

/// The messages before `header`, which is the first of its link since the card's set-up.
fn missing(link: &Link, header: &Header, cause: &str, now: Moment) -> Option<Finding> {
    let lost = match header.seqn {
        0 => return None,
        1 => "message 0 is".into(),
        seqn => format!("messages 0 to {} are", seqn - 1),
    };
    let text =
        format!("message {} is the first since the card's set-up, so {lost} lost: {cause}", header.seqn);
    Some(Finding::fault("N4", link, now, text))
}
