//! TCP connections: their handshakes and acknowledgements, and which direction a segment is of.

mod direction;
mod handshake;

use std::net::SocketAddr;

use etherparse::TcpSlice;

use self::direction::Direction;
pub use self::handshake::Syn;
use super::packet::Packet;
use super::report::Report;
use super::table::{Followed, Table};

/// No window is wider (RFC 7323), so a segment further off is of another connection.
const MAX_WINDOW: u32 = 1 << 30;

#[derive(Default)]
pub struct Connections {
    flows: Table<(SocketAddr, SocketAddr), Direction>,
}

impl Connections {
    pub fn take(&mut self, packet: &Packet<'_>, header: &TcpSlice<'_>, report: &mut Report<'_>) {
        if header.syn() {
            self.shake_hands(packet, header, report);
        } else if header.ack() && !header.rst() {
            self.acknowledge(packet, header, report);
        }
        let (key, number) = ((packet.from, packet.to), header.sequence_number());
        if packet.payload.len == 0 && !header.fin() && !header.rst() {
            if !header.syn()
                && report.cards.is_card(packet.to.ip())
                && let Some(direction) = self.flows.find(&key)
            {
                direction.probe(number, report);
            }
            return;
        }
        let new = |report: &Report<'_>| Direction::new(packet, number, report);
        let Some(direction) = self.flows.follow(key, report, |report| Some(new(report))) else { return };
        let distance = number.wrapping_sub(direction.due as u32).cast_signed().unsigned_abs();
        if distance > MAX_WINDOW && !header.rst() {
            direction.finish(report);
            *direction = new(report);
        }
        let at = direction.position(number) + u64::from(header.syn());
        if header.rst() {
            return direction.reset(at, packet, report);
        } else if packet.payload.len > 0 {
            direction.take(at, packet, header.options().len(), report);
        }
        if header.fin() {
            direction.fin = Some(at + packet.payload.len as u64);
        }
        // What the receiver has, and the capture has not, will not come again.
        direction.release(direction.acknowledged, report);
    }

    pub fn finish(self, report: &mut Report<'_>) {
        self.flows.finish(report);
    }

    fn shake_hands(&mut self, packet: &Packet<'_>, header: &TcpSlice<'_>, report: &mut Report<'_>) {
        let (from, to, syn) = (packet.from, packet.to, Syn::of(header));
        let answered = |back: &&mut Direction| syn.is_answer && back.syn.is_some();
        let dial = self.flows.find(&(to, from)).filter(answered).and_then(|back| back.syn);
        report.cards.identify(from.ip(), &syn, dial.as_ref());
        let mss = syn.mss.into_iter().chain(dial.and_then(|dial| dial.mss)).min();
        if let Some(back) = self.flows.find(&(to, from)).filter(answered) {
            back.mss = mss;
            back.dialling = false;
            back.meet(dial.as_ref(), &syn, report);
        }

        let new = |report: &Report<'_>| Direction::new(packet, syn.number, report);
        let Some(direction) = self.flows.follow((from, to), report, |report| Some(new(report))) else {
            return;
        };
        // A card that was reset uses the same ports and numbers again.
        let is_unused = !direction.ended && direction.due as u32 == syn.number.wrapping_add(1);
        if !(is_unused && direction.syn.is_some_and(|earlier| earlier.number == syn.number)) {
            direction.finish(report);
            *direction = new(report);
            direction.syn = Some(syn);
            direction.mss = mss;
            direction.dialling = !syn.is_answer;
            direction.due += 1;
            direction.flow.start();
        }
        if let Some(dial) = &dial {
            direction.meet(Some(&syn), dial, report);
        }
        let link = direction.flow.link;
        if report.cluster.is_some() && !report.is_listed(from, to) {
            return;
        }
        if syn.is_answer {
            // One of the two numbers is a CPU rank's, or counts the card's cycles.
            report.cards.connect(&link.reversed(), syn.number ^ header.acknowledgment_number(), report.now);
            self.acknowledge(packet, header, report);
        } else {
            report.cards.dial(&link, &syn, report.now);
        }
    }

    /// Takes the acknowledgement in a segment, which is about the other direction.
    fn acknowledge(&mut self, packet: &Packet<'_>, header: &TcpSlice<'_>, report: &mut Report<'_>) {
        let with_card = [packet.from, packet.to].iter().any(|end| report.cards.is_card(end.ip()));
        if report.held == 0 && !with_card {
            return;
        }
        let Some(back) = self.flows.find(&(packet.to, packet.from)) else { return };
        let bare = packet.payload.len == 0 && !header.syn() && !header.fin();
        if back.dialling {
            if bare {
                report.cards.acknowledge(&back.flow.link.reversed(), report.now);
            }
            return;
        }
        back.acknowledged = back.position(header.acknowledgment_number());
        if let Some(receiver) = &mut back.receiver
            && *back.back_tap.get_or_insert(packet.tap) == packet.tap
        {
            receiver.acknowledge(&back.flow.link, back.acknowledged, header.window_size(), bare, report);
        }
    }
}
