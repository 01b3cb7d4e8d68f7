//! One call, from its issue to its end.

use std::panic::{AssertUnwindSafe, catch_unwind};

use accl_protocol::Node;
use accl_protocol::call::{Call, Op};
use accl_protocol::endpoint::Posting;
use accl_protocol::failure::{Cause, Failure};
use accl_protocol::faults;
use accl_protocol::group::{Channel, Status};
use accl_protocol::layout::Layouts;
use accl_protocol::machine::{Buffers, Machine, Ports, Progress};
use accl_protocol::schedule::Plan;
use tracing::Span;
use tracing::level_filters::LevelFilter;

use super::order::Ticket;
use super::staging::{Staging, Transfer};
use super::stall::Stall;
use super::{Comm, Core, comm, report};
use crate::{Error, ErrorKind, Result};

/// What a later call says before the first cause.
const POISONED: &str = "the communicator failed earlier";

/// A call whose buffers have been checked.
#[derive(Debug)]
pub(crate) struct Task {
    pub call: Call,
    pub layouts: Layouts,
    /// Set if the input is a stream.
    pub source: Transfer,
    /// Set if the output is.
    pub sink: Transfer,
}

/// A call that has been issued.
pub(crate) struct Run {
    pub(super) comm: usize,
    pub(super) ticket: Ticket,
    pub(super) plan: Plan,
    pub(super) channel: Channel,
    /// A recv on the matched channel, until its machine takes it over.
    pub(super) posting: Option<Posting>,
    /// Whether that recv takes a machine only once it has its send.
    deferred: bool,
    /// Set once the call's turn has come and its input is there.
    pub(super) machine: Option<Box<Machine>>,
    pub(super) staging: Option<Box<Staging>>,
    /// Its number in the rank's record.
    pub(super) number: usize,
    pub(super) stall: Option<Stall>,
    /// Whether it owns its buffers.
    pub(super) request: bool,
    /// Whether it has been taken back, and only keeps its place in the order.
    pub(super) withdrawn: bool,
    /// Open for as long as the call is, if a subscriber wants it.
    pub span: Option<Box<Span>>,
    /// See [`Machine::persist`].
    pub persistence: u32,
}

impl Core {
    /// Says whether `call` may be issued on a communicator. A refusal poisons it for later calls.
    #[inline(always)]
    pub fn admit(&mut self, index: usize, call: &Call) -> Result<()> {
        let comm = comm(&mut self.comms, index);
        let (roster, rank) = (comm.group.roster(), comm.group.rank());
        let context = |error: Error| error.within(report::call(&comm.group, call));
        roster.validate(call).map_err(|invalid| context(Error::new(ErrorKind::Invalid, invalid)))?;
        if !roster.has_fpga() {
            return Ok(());
        }
        comm.check_healthy().map_err(context)?;
        if let Some(refusal) = &comm.refusal {
            return Err(context(refusal.clone().within(POISONED)));
        } else if let Err(refusal) = faults::check(roster, rank, call) {
            // The FPGAs may have started the call all the same.
            let error = context(Error::refused(*refusal));
            comm.refusal = Some(error.clone());
            return Err(error);
        } else if call.op != Op::StreamPut {
            faults::receives(roster, rank, call, |receive| {
                self.leaked[roster.seats()[receive.to].node] += (receive.messages - 1) * receive.times;
            });
        }
        Ok(())
    }

    /// The first failure on a communicator.
    pub fn poison(&mut self, index: usize) -> Option<Error> {
        comm(&mut self.comms, index).poison.clone()
    }
}

impl Comm {
    #[inline]
    pub(super) fn check_healthy(&self) -> Result<()> {
        self.poison.as_ref().map_or(Ok(()), |poison| Err(poison.clone().within(POISONED)))
    }
}

impl Run {
    /// Gives `task`, which has been admitted, its place in the communicator's order.
    #[inline(always)]
    pub fn issue(core: &mut Core, index: usize, task: &mut Task, request: bool) -> Self {
        let (call, comm) = (&task.call, comm(&mut core.comms, index));
        let (roster, rank) = (comm.group.roster(), comm.group.rank());
        let channel = roster.channel(rank, call);
        let posted = channel == Channel::Matched && call.op == Op::Recv;
        let number =
            core.recorder.begin(&mut core.endpoint.journal, call, comm.group.context(), comm.collectives);
        comm.collectives = comm.collectives.wrapping_add(call.op.is_collective().into());
        comm.users += 1;
        Self {
            comm: index,
            ticket: comm.order.issue(call, channel, [task.source.is_some(), task.sink.is_some()]),
            plan: Plan { layouts: std::mem::take(&mut task.layouts), ..Plan::new(roster, rank, *call) },
            channel,
            posting: posted.then(|| core.endpoint.post(comm.group.pattern(call.peer, call.tag), request)),
            deferred: posted && (request || call.is_open()),
            machine: None,
            staging: call.streamed.then(|| Staging::new(task.source, task.sink)),
            number,
            stall: None,
            span: (LevelFilter::current() >= LevelFilter::DEBUG).then(|| span(core.local, number, call)),
            request,
            withdrawn: false,
            persistence: 0,
        }
    }

    /// What a recv that is done has received.
    #[inline]
    pub fn status(&self) -> Status {
        let call = &self.plan.call;
        Status::new(call.peer, call.tag, call.count, call.types.wire)
    }

    /// Does what can be done now. Once it is done or has failed, the run is over.
    #[inline]
    pub fn advance(&mut self, core: &mut Core, buffers: &mut Buffers<'_>) -> Result<Progress> {
        let progress = match buffers.reduction {
            None => self.step(core, buffers),
            Some(_) => self.step_guarded(core, buffers),
        };
        match progress {
            Ok(Progress::Stuck) => Ok(Progress::Stuck),
            Ok(Progress::Moved) => {
                self.stall = None;
                Ok(Progress::Moved)
            }
            Ok(Progress::Done) => {
                if let Some(sent) = self.machine.as_ref().and_then(|machine| machine.envelope()) {
                    self.plan.call.tag = sent.tag;
                }
                if let Some(staging) = self.staging.take() {
                    let call = &self.plan.call;
                    let seats = core.group(self.comm).roster().seats();
                    let sender = if call.op == Op::Recv { seats[call.peer].node } else { core.local };
                    let len = call.up_to.then(|| call.count * call.types.output.width());
                    staging.finish(core.endpoint.streams(), sender, len);
                }
                core.recorder.end(&core.endpoint.journal, self.number, false);
                self.end(core);
                Ok(Progress::Done)
            }
            Err(error) => Err(self.give_up(core, error)),
        }
    }

    /// Visits the nodes that the run awaits input from.
    pub fn awaits(&self, core: &mut Core, mut visit: impl FnMut(Node)) {
        let seats = core.group(self.comm).roster().seats();
        for step in self.machine.iter().flat_map(|machine| machine.waiting()) {
            if let Some((rank, false)) = step.lane() {
                visit(seats[rank].node);
            }
        }
    }

    /// Whether the run waits for room on a link.
    pub fn send_blocked(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.send_blocked())
    }

    /// [`step`](Self::step) with a reduction of the caller's own, which may panic.
    #[inline(never)]
    fn step_guarded(&mut self, core: &mut Core, buffers: &mut Buffers<'_>) -> Result<Progress> {
        let panicked = |_| Err(Error::new(ErrorKind::System, "its reduction function panicked"));
        catch_unwind(AssertUnwindSafe(|| self.step(core, buffers))).unwrap_or_else(panicked)
    }

    /// Says whether a deferred recv has its send. If so, the call takes the sender and count from it.
    #[inline(never)]
    fn find_send(&mut self, core: &mut Core) -> Result<bool> {
        let (Some(posting), call) = (self.posting, &mut self.plan.call) else { return Ok(true) };
        let found = core.search(self.comm, call.peer, |ports, from| {
            ports.endpoint.seek(ports.links, ports.group.roster().seats()[from].node, posting)
        })?;
        let Some(sent) = found else { return Ok(false) };
        let group = core.group(self.comm);
        let peer = group
            .roster()
            .seats()
            .get(sent.source)
            .filter(|seat| seat.node == sent.from)
            .map(|_| sent.source);
        let mismatch = |what, ours: String, theirs: usize| {
            let cause = Cause::Mismatch { what, ours, theirs: theirs.to_string() };
            Error::failed(Failure::new(sent.source, format!("receiving from rank {}", sent.source), cause))
        };
        call.peer =
            peer.ok_or_else(|| mismatch("sender's rank", format!("world rank {}", sent.from), sent.source))?;
        if call.up_to && sent.count > call.count {
            return Err(mismatch("count", format!("at most {}", call.count), sent.count));
        } else if call.up_to {
            call.count = sent.count;
        }
        (self.plan, self.deferred) = (Plan::new(group.roster(), group.rank(), *call), false);
        Ok(true)
    }

    #[inline(always)]
    fn step(&mut self, core: &mut Core, buffers: &mut Buffers<'_>) -> Result<Progress> {
        core.check_open()?;
        if self.deferred && !self.find_send(core)? {
            return Ok(Progress::Stuck);
        }
        let comm = comm(&mut core.comms, self.comm);
        comm.check_healthy()?;
        let machine = match &mut self.machine {
            Some(machine) => machine,
            None => {
                if !comm.order.may_run(&self.ticket) {
                    return Ok(Progress::Stuck);
                }
                if let Some(staging) = &mut self.staging {
                    let begun = staging.begin(&mut core.sources, core.endpoint.streams());
                    if !begun.map_err(|limit| Error::new(ErrorKind::System, limit))? {
                        return Ok(Progress::Stuck);
                    }
                }
                self.stall = None;
                let machine = self.machine.insert(core.machines.pop().unwrap_or_default());
                machine.start_on(
                    self.channel,
                    self.posting.take(),
                    &self.plan.call,
                    &mut comm.group,
                    &mut core.endpoint,
                );
                machine.persist(self.persistence);
                machine
            }
        };
        let mut buffers = Buffers { output: buffers.output.reborrow(), ..*buffers };
        if let Some(staging) = &mut self.staging {
            staging.replace(&mut buffers);
        }
        let mut ports =
            Ports { group: &mut comm.group, endpoint: &mut core.endpoint, links: &mut *core.transport };
        machine.advance(&self.plan, &mut ports, &mut buffers).map_err(|failure| Error::failed(*failure))
    }

    #[inline]
    pub(super) fn end(&mut self, core: &mut Core) {
        comm(&mut core.comms, self.comm).order.finish(&self.ticket);
        if let Some(machine) = self.machine.take() {
            core.machines.push(machine);
        }
        core.release(self.comm);
    }
}

#[cold]
fn span(rank: Node, number: usize, call: &Call) -> Box<Span> {
    Box::new(tracing::debug_span!(target: "accl_peer", "call", rank, number, op = %call.op, %call))
}
