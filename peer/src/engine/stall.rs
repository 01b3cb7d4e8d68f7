//! A call that does not move: telling the others, learning that it never will, and how it times out.

use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::call::{ANY_SOURCE, Op};
use accl_protocol::eager_limit::Disagreement;
use accl_protocol::failure::Cause;
use accl_protocol::group::Channel;
use accl_protocol::header::Stamp;

use super::notices::{Notice, Waiting};
use super::{Core, Run, comm, report};
use crate::{Error, ErrorKind, Result};

/// A wait logs whom it awaits after this long.
pub(super) const SLOW: Duration = Duration::from_secs(10);

/// When a stuck call first tells the other ranks, unless a quarter of its deadline comes sooner.
const FIRST_NOTICE: Duration = Duration::from_secs(1);

/// When a stuck call starts to compare stamps. That costs time for every rank and held message,
/// which the many short waits of a healthy program must not pay.
pub(super) const COMPARE: Duration = Duration::from_millis(20);

/// How much of each link a stuck call reads past, to find notices.
const DIG: usize = 2 << 20;

/// A time in which a run has not moved.
pub(super) struct Stall {
    since: Instant,
    /// How long it had lasted when the others were last told.
    told: Option<Duration>,
    /// Whether the last look found it doomed. What it awaited may have come along with that news,
    /// so it fails only if it is still stuck after another attempt.
    doomed: bool,
}

impl Run {
    /// Fails a run that is stuck for good, or returns when to look again.
    pub fn check_stall(&mut self, core: &mut Core, now: Instant) -> Result<Duration> {
        if !self.has_turn(core) {
            return Ok(Duration::MAX);
        }
        let mut stall = self.stall.take().unwrap_or(Stall { since: now, told: None, doomed: false });
        let waited = now.saturating_duration_since(stall.since);
        let due = |told: Option<Duration>, core: &Core| match told {
            None => core.first_notice(),
            Some(told) => told + core.notice_period(),
        };
        let tells = waited >= due(stall.told, core);
        if tells {
            core.dig(DIG);
        }
        let compares = waited >= COMPARE || core.notices.has_failures();
        match compares.then(|| self.doom(core)).flatten() {
            Some(error) if stall.doomed => return Err(self.fail(core, error)),
            doom => stall.doomed = doom.is_some(),
        }
        if tells {
            stall.told = Some(waited);
            self.tell_waiting(core, now);
        }
        let next = if compares { due(stall.told, core) } else { due(stall.told, core).min(COMPARE) };
        Ok(if self.stall.insert(stall).doomed { Duration::ZERO } else { next.saturating_sub(waited) })
    }

    /// Fails a run that has held a wait up until its deadline.
    #[cold]
    pub fn time_out(&mut self, core: &mut Core) -> Error {
        core.dig(DIG);
        let error = if let Some(error) = self.doom(core) {
            error
        } else if self.is_deserted(core) {
            Error::deserted()
        } else {
            let stall = self.describe_stall(core, &format!("timed out after {:?}", core.timeout));
            match core.endpoint.is_full() {
                true => Error::new(ErrorKind::Protocol, Cause::Full { limit: core.endpoint.held_limit() })
                    .and(format_args!("It {stall}")),
                false => Error::new(ErrorKind::TimedOut, stall),
            }
        };
        self.give_up(core, error)
    }

    /// Logs whom the run awaits.
    #[cold]
    pub(super) fn log_stall(&self, core: &mut Core) {
        let stall = self.describe_stall(core, &format!("still waiting after {SLOW:?}"));
        tracing::warn!("{}: {stall}", report::call(core.group(self.comm), &self.plan.call));
    }

    /// Whether it fails at the next look, unless it moves.
    pub(super) fn is_doomed(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| stall.doomed)
    }

    /// When it was first seen to be stuck, unless it has moved since the last look.
    pub(super) fn stuck_since(&self) -> Option<Instant> {
        self.stall.as_ref().map(|stall| stall.since)
    }

    /// The nodes that the run cannot go on without, whichever way its messages go.
    pub(super) fn stuck_on(&self, core: &mut Core) -> Vec<Node> {
        let (seats, call) = (core.group(self.comm).roster().seats(), &self.plan.call);
        let mut ranks: Vec<_> = match &self.machine {
            Some(machine) => machine.waiting().filter_map(|step| Some(step.lane()?.0)).collect(),
            None => {
                (call.op == Op::Recv && call.peer != ANY_SOURCE).then_some(call.peer).into_iter().collect()
            }
        };
        if let Some(machine) = self.machine.as_ref().filter(|_| ranks.is_empty()) {
            ranks.extend(machine.unflushed());
        }
        ranks.sort_unstable();
        ranks.dedup();
        ranks.into_iter().map(|rank| seats[rank].node).collect()
    }

    /// Whether it is a collective that has started, and so is its communicator's last.
    pub(super) fn is_running_collective(&self) -> bool {
        self.plan.call.op.is_collective() && self.machine.is_some()
    }

    /// The stall in words. A disagreement on the eager limit explains all the rest, so it comes first.
    fn describe_stall(&self, core: &mut Core, duration: &str) -> String {
        let stall = report::stall(core, self);
        let group = &comm(&mut core.comms, self.comm).group;
        match Disagreement::behind(group, &core.endpoint, &self.plan) {
            Some(disagreement) => format!("{disagreement}. This rank: {duration} {stall}"),
            None => format!("{duration} {stall}"),
        }
    }

    /// Why the run will never end, if the other ranks have shown that.
    fn doom(&self, core: &mut Core) -> Option<Error> {
        let collective = self.is_running_collective();
        if let Some(error) = self.mismatch(core) {
            return Some(error);
        } else if !core.notices.has_failures() {
            return None;
        }
        let awaited = self.stuck_on(core);
        let group = core.group(self.comm);
        let (context, serial) = (group.context(), group.collectives().wrapping_sub(1));
        let includes_this = |first: u32| collective && serial.wrapping_sub(first).cast_signed() >= 0;
        let direct = awaited.iter().find_map(|&node| core.notices.failure(context, node));
        let mut all = core.notices.failures(context);
        Some(
            direct
                .or_else(|| all.find(|failed| failed.collective.is_some_and(includes_this)))?
                .to_error(None),
        )
    }

    /// A communicator speaks for one collective and one other call at a time, however many are stuck.
    fn tell_waiting(&self, core: &mut Core, now: Instant) {
        let (ranks, pause) = (self.stuck_on(core), core.first_notice());
        core.recorder.note_wait(self.number, &ranks);
        self.announce_send(core);
        let (collective, comm) = (self.is_running_collective(), comm(&mut core.comms, self.comm));
        let last = &mut comm.told[usize::from(collective)];
        if last.is_none_or(|last| now - last >= pause) {
            *last = Some(now);
            let other = Stamp {
                context: (comm.group.context() | Channel::Matched as u64).into(),
                ..Stamp::default()
            };
            let running = comm.group.last_collective().filter(|_| collective);
            let stamp = running.map_or(other, |running| running.stamp);
            let rendezvous = running.map(|running| running.rendezvous);
            let (roster, call) = (comm.group.roster().clone(), self.plan.call.to_string());
            core.tell(&roster, stamp, Notice::Waiting(Waiting { call, ranks, rendezvous }));
        }
    }
}

impl Core {
    /// See [`FIRST_NOTICE`].
    fn first_notice(&self) -> Duration {
        FIRST_NOTICE.min(self.notice_period())
    }

    /// How often a stuck call tells the others again.
    pub(super) fn notice_period(&self) -> Duration {
        SLOW.min(self.timeout / 4)
    }
}
