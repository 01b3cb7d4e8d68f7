//! The first failure on a communicator: finding its cause, and passing that on.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use accl_protocol::eager_limit::Disagreement;
use accl_protocol::failure::{Cause, Failure};
use accl_protocol::header::{Kind, Stamp};
use accl_protocol::links::LinkError;
use accl_protocol::pairing::{self, WaitingSend};

use super::notices::{Failed, Notice, other_cpus};
use super::{Core, Run, comm, report};
use crate::{Error, ErrorKind, Result};

/// How much of each link is read past when one has closed, to find out why.
const DIG: usize = 16 << 20;

/// The record lists every communicator. With more than so many, failures have it written only so often.
const MANY_COMMUNICATORS: usize = 256;
const RECORD_PERIOD: Duration = Duration::from_secs(10);

impl Run {
    /// Ends the run with `error`. The ranks are now out of step, so the communicator is poisoned.
    #[cold]
    pub fn fail(&mut self, core: &mut Core, mut error: Error) -> Error {
        let is_first = !core.closed && comm(&mut core.comms, self.comm).poison.is_none();
        let collective = self.is_running_collective();
        if is_first {
            let awaited = self.stuck_on(core);
            core.recorder.note_wait(self.number, &awaited);
            if error.peer_cause() == Some(&Cause::Link(LinkError::Closed)) {
                core.dig(DIG);
                error = self.mismatch(core).unwrap_or_else(|| core.explain_closed(self.comm, error));
            }
        }
        let group = &comm(&mut core.comms, self.comm).group;
        if error.kind() == ErrorKind::Mismatch
            && let Some(disagreement) = Disagreement::unanswered_offer(group, &core.endpoint)
        {
            error = error.and(disagreement);
        }
        error = error.within(report::call(group, &self.plan.call));
        core.failures += 1;
        self.posting.take().into_iter().for_each(|posting| core.endpoint.end_receive(posting));
        if let Some(machine) = &mut self.machine {
            machine.abandon(group, &mut core.endpoint, &mut *core.transport);
        }
        core.recorder.end(&core.endpoint.journal, self.number, true);
        if is_first {
            error = core.pass_on(self.comm, collective, error);
        }
        let poison = comm(&mut core.comms, self.comm).poison.get_or_insert_with(|| error.clone());
        if poison.kind() != ErrorKind::Closed {
            core.last_failure = Some((core.recorder.issued(), Failed::new(poison, None)));
        }
        self.end(core);
        error
    }

    /// The mismatch that keeps the run from moving, if notices or untaken messages show one.
    pub(super) fn mismatch(&self, core: &mut Core) -> Option<Error> {
        core.disagreement(self.comm, self.is_running_collective()).or_else(|| self.unpaired_receive(core))
    }

    /// Tells the receiver of a rendezvous send that is stuck, since an eager receive would never hear of it.
    pub(super) fn announce_send(&self, core: &mut Core) {
        let comm = comm(&mut core.comms, self.comm);
        if comm.is_unique
            && self.machine.is_some()
            && let Some(WaitingSend { stamp, number, seqn }) = WaitingSend::new(&comm.group, &self.plan)
        {
            let node = comm.group.roster().seats()[self.plan.call.peer].node;
            core.tell_each([node], stamp, &Notice::Sending { number, seqn });
        }
    }

    fn unpaired_receive(&self, core: &mut Core) -> Option<Error> {
        let (comm, rank) = (comm(&mut core.comms, self.comm), self.plan.call.peer);
        if !comm.is_unique || self.machine.is_none() {
            return None;
        }
        let waiting = core.notices.sending(comm.group.context(), comm.group.roster().seats().get(rank)?.node);
        let cause = pairing::mismatch(&comm.group, &core.endpoint, &self.plan, waiting)?;
        Some(Error::failed(Failure::new(rank, format!("receiving from rank {rank}"), cause)))
    }
}

impl Core {
    /// A mismatch that a notice shows, or a message that no call has taken.
    ///
    /// A receive checks its own messages. This finds ranks that wait for each other, or only send.
    pub(super) fn disagreement(&mut self, index: usize, running: bool) -> Option<Error> {
        let comm = comm(&mut self.comms, index);
        let context = comm.group.context();
        let seats = comm.group.roster().seats().iter().enumerate().filter(|_| comm.is_unique);
        seats.into_iter().find_map(|(rank, seat)| {
            let notices = self
                .notices
                .waits_on(seat.node, context)
                .map(|(waiting, stamp, _)| (stamp, waiting.rendezvous));
            let messages = self.endpoint.untaken_on(seat.node, context);
            let mut calls =
                messages.map(|header| (&header.stamp, Some(header.kind != Kind::Eager))).chain(notices);
            let cause =
                calls.find_map(|(stamp, rendezvous)| comm.group.disagreement(stamp, rendezvous, running))?;
            Some(Error::failed(Failure::new(rank, format!("comparing calls with rank {rank}"), cause)))
        })
    }

    /// A rank that closes a link has often failed because of another, and has said so first.
    fn explain_closed(&mut self, index: usize, error: Error) -> Error {
        let group = &comm(&mut self.comms, index).group;
        let ended: Vec<_> =
            other_cpus(group.roster(), self.local).filter(|&node| self.endpoint.has_ended(node)).collect();
        let any = self.notices.failures(group.context()).next();
        match ended.iter().find_map(|&node| self.notices.failure(group.context(), node)).or(any) {
            Some(failed) => failed.to_error(Some(error)),
            None if ended.len() > 1 => {
                error.and(format_args!("The links of {} have ended", report::ranks(&ended)))
            }
            None => error,
        }
    }

    /// Tells the other CPU ranks, and writes the record if the cause may lie with a rank's program.
    fn pass_on(&mut self, index: usize, running: bool, error: Error) -> Error {
        let group = self.group(index);
        let failed = Failed::new(&error, Some(group.collectives().wrapping_sub(running.into())));
        let (roster, stamp) =
            (group.roster().clone(), Stamp { context: group.context().into(), ..Stamp::default() });
        // The others would hold it against every later communicator with this context.
        if comm(&mut self.comms, index).is_unique {
            self.tell(&roster, stamp, Notice::Failed(failed));
        }
        self.recorder.note_failure(&error);
        if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Mismatch) {
            return error;
        }
        match self.record_failure() {
            Ok(path) => {
                error.and(format_args!("This rank's record, for `accl diagnose`, is {}", path.display()))
            }
            Err(unwritten) => error.and(format_args!("There is no record: {unwritten}")),
        }
    }

    fn record_failure(&mut self) -> Result<PathBuf> {
        if let Some((written, path)) = &self.last_record
            && self.comms.len() - self.vacant.len() > MANY_COMMUNICATORS
            && written.elapsed() < RECORD_PERIOD
        {
            return Ok(path.clone());
        }
        let path = self.write_record()?;
        self.last_record = Some((Instant::now(), path.clone()));
        Ok(path)
    }
}
