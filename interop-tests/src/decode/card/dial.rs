//! A card's dial that meets an earlier connection (N5).

use super::Finding;
use crate::decode::event::Link;
use crate::decode::report::Moment;

/// The card's SYN, while it is unanswered. Its host dials one rank at a time.
pub struct Dial {
    link: Link,
    number: u32,
    reported: bool,
}

impl Dial {
    pub fn new(link: &Link, number: u32) -> Self {
        Self { link: *link, number, reported: false }
    }

    /// Whether a SYN is this one again.
    pub fn is(&self, link: &Link, number: u32) -> bool {
        self.link.is(link) && self.number == number
    }

    /// Takes a bare acknowledgement that came back on `outward`, where a SYN-ACK was due.
    pub fn acknowledge(&mut self, outward: &Link, now: Moment) -> Option<Finding> {
        if self.reported || !self.link.is(outward) {
            return None;
        }
        self.reported = true;
        let text = format!(
            "the card's dial is not accepted, so no message can leave: {} answers for an earlier connection from \
             port {}, which the card uses again after each reset. Linux keeps that in TIME_WAIT for 60 s; wait, or \
             close without a FIN",
            outward.to,
            outward.from.address?.port()
        );
        Some(Finding::fault("N5", outward, now, text))
    }
}
