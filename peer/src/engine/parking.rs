//! Keeps the cost of an attempt flat when very many communicators have a request under way.
//!
//! A few requests that wait on a link are enough to read it, and to find room on it. The others are
//! *parked* until a message for their communicator is held, or those few have gone on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use accl_protocol::Node;

use super::requests::Lane;
use super::timer::Queue;
use super::{Core, Run, comm};

/// How many lanes are tried for each direction of a link.
const QUOTA: usize = 16;

/// The shortest time between the reviews at which every lane is tried, and checked for a stall.
const REVIEW: Duration = Duration::from_millis(250);

/// That time for each parked lane. A review must stay a small part of it, even on a busy host.
const REVIEW_PER_LANE: Duration = Duration::from_micros(200);

/// A node, and whether it is sent to.
type Link = (Node, bool);

#[derive(Default)]
pub(super) struct Parking {
    lanes: BTreeMap<Queue, Parked>,
    by_context: BTreeSet<(u64, Queue)>,
    /// For each link, the lanes that wait on it, by the number of their head.
    by_link: BTreeMap<Link, BTreeMap<usize, Queue>>,
    /// The first look after the last review.
    parked_since: Option<Instant>,
}

struct Parked {
    lane: Lane,
    context: u64,
    links: Vec<Link>,
}

impl Parking {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn get(&self, queue: &Queue) -> Option<&Lane> {
        self.lanes.get(queue).map(|parked| &parked.lane)
    }

    pub fn get_mut(&mut self, queue: &Queue) -> Option<&mut Lane> {
        self.lanes.get_mut(queue).map(|parked| &mut parked.lane)
    }

    pub fn heads(&self) -> impl Iterator<Item = &Run> {
        self.lanes.values().map(|parked| &parked.lane[0].0)
    }

    /// The heads on the communicator `index`.
    pub fn heads_on(&self, index: usize) -> impl Iterator<Item = &Run> {
        self.lanes.range((index, Ok(0))..(index + 1, Ok(0))).map(|(_, parked)| &parked.lane[0].0)
    }

    /// Parks those of the `active` lanes that are over the quota, and fills it up where it is not met.
    /// Says whether any lane has become active.
    #[inline]
    pub fn balance(&mut self, active: &mut Vec<Lane>, core: &mut Core) -> bool {
        let is_crowded = active.len() > QUOTA && core.comms.len() > QUOTA;
        (is_crowded || !self.is_empty()) && self.rebalance(active, core)
    }

    /// Makes active the lanes of the communicators for which a message has been held.
    #[inline]
    pub fn take_arrivals(&mut self, active: &mut Vec<Lane>, core: &mut Core) {
        while let Some(context) = core.endpoint.next_arrival() {
            while let Some(&(_, queue)) =
                self.by_context.range((context, (0, Ok(0)))..(context + 1, (0, Ok(0)))).next()
            {
                active.extend(self.take(&queue));
            }
        }
        core.endpoint.note_arrivals(!self.is_empty());
    }

    /// Makes every lane active if a review is due, and returns when the next one is.
    pub fn review(&mut self, active: &mut Vec<Lane>, now: Instant) -> Duration {
        if self.is_empty() {
            self.parked_since = None;
            return Duration::MAX;
        }
        let period = REVIEW.max(REVIEW_PER_LANE * self.lanes.len() as u32);
        let left =
            period.saturating_sub(now.saturating_duration_since(*self.parked_since.get_or_insert(now)));
        if left.is_zero() {
            self.take_all(active);
        }
        left
    }

    pub fn take(&mut self, queue: &Queue) -> Option<Lane> {
        let Parked { lane, context, links } = self.lanes.remove(queue)?;
        self.by_context.remove(&(context, *queue));
        for link in links {
            self.by_link.entry(link).or_default().remove(&lane[0].0.number);
        }
        Some(lane)
    }

    pub fn take_all(&mut self, active: &mut Vec<Lane>) {
        active.extend(std::mem::take(&mut self.lanes).into_values().map(|parked| parked.lane));
        self.by_context.clear();
        self.by_link.clear();
        self.parked_since = None;
    }

    #[inline(never)]
    fn rebalance(&mut self, active: &mut Vec<Lane>, core: &mut Core) -> bool {
        let (mut tried, mut links) = (BTreeMap::<Link, usize>::new(), Vec::new());
        active.retain_mut(|lane| {
            let head = &lane[0].0;
            head.links(core, &mut links);
            let is_spare = |link| tried.get(link).is_some_and(|&count| count >= QUOTA);
            if !links.is_empty() && links.iter().all(is_spare) && head.can_rest(core, &links) {
                self.park(std::mem::take(lane), links.clone(), core);
                return false;
            }
            for &link in &links {
                *tried.entry(link).or_default() += 1;
            }
            true
        });
        let before = active.len();
        for link in Vec::from_iter(self.by_link.keys().copied()) {
            for _ in tried.get(&link).copied().unwrap_or(0)..QUOTA {
                let Some((_, &oldest)) = self.by_link[&link].first_key_value() else { break };
                active.extend(self.take(&oldest));
            }
        }
        active.len() > before
    }

    fn park(&mut self, lane: Lane, links: Vec<Link>, core: &mut Core) {
        let head = &lane[0].0;
        let (queue, context) = (head.id().queue(), core.group(head.comm).context());
        for &link in &links {
            self.by_link.entry(link).or_default().insert(head.number, queue);
        }
        self.by_context.insert((context, queue));
        self.lanes.insert(queue, Parked { lane, context, links });
        core.endpoint.note_arrivals(true);
    }
}

impl Run {
    /// Sets `links` to those that stopped its last attempt. An FPGA's messages name no communicator, so
    /// beside one there are none.
    fn links(&self, core: &mut Core, links: &mut Vec<Link>) {
        links.clear();
        let roster = core.group(self.comm).roster();
        let Some(machine) = self.machine.as_ref().filter(|_| !self.withdrawn && !roster.has_fpga()) else {
            return;
        };
        let steps = machine.waiting().filter_map(|step| step.lane());
        let unflushed = machine.unflushed().iter().map(|&rank| (rank, true));
        links.extend(steps.chain(unflushed).map(|(rank, sends)| (roster.seats()[rank].node, sends)));
        links.sort_unstable();
        links.dedup();
    }

    /// Whether nothing has come for it since that attempt, and no other call waits for the rest of its message.
    fn can_rest(&self, core: &mut Core, links: &[Link]) -> bool {
        let comm = comm(&mut core.comms, self.comm);
        let is_quiet = |&(node, sends): &Link| match sends {
            true => self.machine.as_ref().is_some_and(|machine| !machine.is_sending(&core.endpoint, node)),
            false => !core
                .endpoint
                .untaken_on(node, comm.group.context())
                .any(|header| self.channel.carries(header)),
        };
        comm.poison.is_none() && !self.is_doomed() && links.iter().all(is_quiet)
    }
}
