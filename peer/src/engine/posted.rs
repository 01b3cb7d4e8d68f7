//! Receives that no send has matched: how far they read ahead, and how they end without harm (X5, X7).

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::call::{ANY_SOURCE, Op};
use accl_protocol::endpoint::ANY_NODE;
use accl_protocol::failure::Cause;
use accl_protocol::group::{Channel, Group};
use accl_protocol::links::LinkError;

use super::order::Order;
use super::process::is_only_thread;
use super::{Core, Run, comm, report};
use crate::{Error, ErrorKind};

/// How often polling doubles what a receive may read past.
const WIDENING: Duration = Duration::from_millis(50);

/// How long a wait for any source outlasts the other ranks, if the program has no other thread.
const DESERTED: Duration = Duration::from_secs(3);

/// What is known of how the program uses this rank.
#[derive(Default)]
pub(super) struct Usage {
    /// When a poll last let a receive read further.
    widened: Option<Instant>,
    /// By sender: the sends that have stood in the way of a request that other ranks depend on.
    backlogs: BTreeMap<Node, Backlog>,
}

/// A time in which the program has taken nothing of what is held from one sender.
struct Backlog {
    since: Instant,
    taken: u64,
}

impl Core {
    /// Whether a communicator has other ranks, and all of them have closed.
    pub fn is_deserted(&self, index: usize) -> bool {
        let seats = self.group_of(index).roster().seats();
        seats.len() > 1
            && seats.iter().all(|seat| seat.node == self.local || self.endpoint.has_ended(seat.node))
    }

    /// How long a wait for any source then goes on, since another thread may still send to this rank.
    pub fn patience_when_deserted(&self) -> Duration {
        if is_only_thread() { DESERTED.min(self.timeout) } else { self.timeout }
    }

    /// Lets requests and probes read further on the links from `nodes`, and from the ranks that those have
    /// said they wait for. Says whether any link was held back.
    pub fn make_way(&mut self, mut nodes: BTreeSet<Node>) -> bool {
        let mut unvisited = Vec::from_iter(nodes.iter().copied());
        let mut widened = false;
        while let Some(node) = unvisited.pop() {
            widened |= self.endpoint.widen(node);
            for (wait, _, heard) in self.notices.waits(node) {
                if heard.elapsed() < 2 * self.notice_period() {
                    // One that waits for this rank may be waiting for any of its requests.
                    let is_open = wait.ranks.is_empty() || wait.ranks.contains(&self.local);
                    let awaited = if is_open { &[ANY_NODE] } else { &wait.ranks[..] };
                    unvisited.extend(awaited.iter().filter(|&&other| nodes.insert(other)));
                }
            }
        }
        widened
    }

    /// [`make_way`](Self::make_way) for a poll, and returns when to do so again. A program that also
    /// receives what stands in the way so keeps holding its sender back.
    pub fn make_way_slowly(&mut self, nodes: BTreeSet<Node>, now: Instant) -> Duration {
        let is_due = self.usage.widened.is_none_or(|last| now.saturating_duration_since(last) >= WIDENING);
        if is_due && self.make_way(nodes) {
            self.usage.widened = Some(now);
            return Duration::ZERO;
        }
        WIDENING
    }

    /// Lets requests read further on the link from `node` if the program has long taken nothing of what stands
    /// in their way, and returns when to look again.
    ///
    /// Whether `node` has entered the same collective cannot be seen, since its notice stands behind those sends too.
    /// But it would time out if it were held back for good.
    pub(super) fn make_way_if_neglected(&mut self, node: Node, now: Instant) -> Duration {
        if !self.endpoint.holds_back_from(node) {
            return Duration::MAX;
        }
        let (taken, period) = (self.endpoint.taken_from(node), self.notice_period());
        let backlog = self.usage.backlogs.entry(node).or_insert(Backlog { since: now, taken });
        if backlog.taken != taken {
            *backlog = Backlog { since: now, taken };
        }
        let left = period.saturating_sub(now.saturating_duration_since(backlog.since));
        if left.is_zero() {
            self.endpoint.widen(node);
        }
        left
    }

    pub(super) fn order(&self, index: usize) -> &Order {
        &self.comms[index].as_ref().expect("a communicator stays while it has users").order
    }

    fn group_of(&self, index: usize) -> &Group {
        &self.comms[index].as_ref().expect("a communicator stays while it has users").group
    }
}

impl Run {
    /// Whether it is a receive that has neither got a send nor told its sender anything.
    pub(super) fn is_unmatched(&self, core: &Core) -> bool {
        match (self.posting, &self.machine) {
            _ if self.plan.call.op != Op::Recv || self.withdrawn => false,
            (Some(posting), _) => core.endpoint.envelope(posting).is_none(),
            (None, Some(machine)) => self.channel != Channel::Matched && !machine.has_begun(),
            (None, None) => true,
        }
    }

    /// The node that an unmatched receive awaits, which may be any.
    fn sender(&self, core: &Core) -> Option<Node> {
        let call = &self.plan.call;
        self.is_unmatched(core).then(|| core.group_of(self.comm).pattern(call.peer, call.tag).from)
    }

    /// The nodes that it cannot go on without, which may be any.
    pub(super) fn needs(&self, core: &mut Core) -> Vec<Node> {
        match self.sender(core) {
            Some(sender) => vec![sender],
            None => self.stuck_on(core),
        }
    }

    /// Whether it is a receive from any source that only this rank could still send to.
    pub(super) fn is_deserted(&self, core: &Core) -> bool {
        self.plan.call.peer == ANY_SOURCE && self.is_unmatched(core) && core.is_deserted(self.comm)
    }

    /// Ends the run with `error`. A request that merely will get no send leaves the ranks in step.
    #[cold]
    pub(super) fn give_up(&mut self, core: &mut Core, error: Error) -> Error {
        let closed = core.closed || error.peer_cause() == Some(&Cause::Link(LinkError::Closed));
        let Some(sender) = self.sender(core).filter(|_| self.request && closed) else {
            return self.fail(core, error);
        };
        core.hear();
        match core.notices.failure(core.group_of(self.comm).context(), sender) {
            Some(_) if !core.closed => self.fail(core, error),
            _ => self.withdraw(core, error),
        }
    }

    /// Takes back an unmatched receive. It stays in the order of calls until [`pass_turn`](Self::pass_turn).
    pub(super) fn withdraw(&mut self, core: &mut Core, error: Error) -> Error {
        let group = &comm(&mut core.comms, self.comm).group;
        if let Some(posting) = self.posting.take() {
            core.endpoint.end_receive(posting);
        }
        if let Some(machine) = &mut self.machine {
            machine.abandon(group, &mut core.endpoint, &mut *core.transport);
        }
        core.recorder.end(&core.endpoint.journal, self.number, error.kind() != ErrorKind::Cancelled);
        self.withdrawn = true;
        error.within(report::call(group, &self.plan.call)).harmless()
    }

    /// Ends a withdrawn run if the calls before it have ended, and says whether it did.
    pub(super) fn pass_turn(&mut self, core: &mut Core) -> bool {
        let over = self.has_turn(core) || core.closed || core.poison(self.comm).is_some();
        if over {
            self.end(core);
        }
        over
    }

    /// Whether the calls that it is queued behind have ended.
    pub fn has_turn(&self, core: &Core) -> bool {
        self.machine.is_some() || core.order(self.comm).may_run(&self.ticket)
    }
}
