//! Carrying notices between CPU ranks (X8). What they say is the caller's business.

use std::collections::VecDeque;

use super::Endpoint;
use super::held::cost;
use crate::Node;
use crate::failure::Cause;
use crate::header::{Header, Kind, Stamp};
use crate::links::{Hint, Links, Taken};

/// The longest notice.
pub const MAX_NOTICE_BYTES: usize = 16 << 10;

/// The most notices that wait for room on one link. The oldest go first.
const MAX_UNSENT: usize = 16;

/// Stands for the call that sends a notice. No real call has this number.
const OWNER: u64 = 0;

/// A notice on its way.
#[derive(Debug)]
pub struct Notice {
    /// The other end.
    pub node: Node,
    /// What it is about.
    pub stamp: Stamp,
    /// What it says.
    pub text: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct Notices {
    /// For each node that is owed any. An empty queue still has to be flushed.
    unsent: Vec<(Node, VecDeque<Notice>)>,
    pub arrived: VecDeque<Notice>,
}

impl Endpoint {
    /// Queues `notice` for [`deliver`](Self::deliver).
    pub fn notify(&mut self, notice: Notice) {
        debug_assert!(notice.text.len() <= MAX_NOTICE_BYTES);
        match self.notices.unsent.iter_mut().find(|(node, _)| *node == notice.node) {
            None => self.notices.unsent.push((notice.node, [notice].into())),
            Some((_, queue)) => {
                if queue.len() == MAX_UNSENT {
                    // The first may be half sent.
                    queue.remove(1);
                }
                queue.push_back(notice);
            }
        }
    }

    /// Sends the notices that the links have room for. Those for a link that has failed are dropped.
    pub fn deliver<L: Links + ?Sized>(&mut self, links: &mut L) {
        let mut unsent = std::mem::take(&mut self.notices.unsent);
        unsent.retain_mut(|(node, queue)| self.deliver_to(links, *node, queue) == Ok(false));
        self.notices.unsent = unsent;
    }

    /// Whether [`deliver`](Self::deliver) has more to do.
    #[inline]
    pub fn owes_notices(&self) -> bool {
        !self.notices.unsent.is_empty()
    }

    /// The oldest notice that has arrived and has not been taken.
    pub fn take_notice(&mut self) -> Option<Notice> {
        self.notices.arrived.pop_front().inspect(|notice| self.pool.held -= cost(&notice.text))
    }

    fn deliver_to<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        node: Node,
        queue: &mut VecDeque<Notice>,
    ) -> Result<bool, Cause> {
        while let Some(Notice { stamp, text, .. }) = queue.front() {
            let header =
                Header { kind: Kind::Notice, count: text.len() as u32, stamp: *stamp, ..Header::default() };
            match self.hand_over(links, (OWNER, node), &header, text, Hint::default())? {
                Taken::All => drop(queue.pop_front()),
                Taken::Part => {}
                Taken::Nothing => break,
            }
        }
        Ok(links.flush(node)? && queue.is_empty())
    }
}
