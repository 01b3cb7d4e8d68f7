//! One call, from its issue to its end.

use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::call::{Call, Op};
use accl_protocol::endpoint::MAX_HELD_BYTES;
use accl_protocol::faults;
use accl_protocol::machine::{Buffers, Machine, Ports, Progress};
use accl_protocol::schedule::Plan;

use super::order::Ticket;
use super::{Core, comm, report};
use crate::{Error, ErrorKind, Result};

/// A wait logs whom it awaits after this long.
const SLOW: Duration = Duration::from_secs(10);

/// What a later call says before the first cause.
const POISONED: &str = "the communicator failed earlier";

/// A call whose buffers have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Task {
    pub call: Call,
    /// The stream that the input comes from.
    pub source: Option<u8>,
    /// The stream that the output goes to.
    pub sink: Option<u8>,
}

/// A call that has been issued.
pub(crate) struct Run {
    pub(super) comm: usize,
    pub(super) ticket: Ticket,
    pub(super) plan: Plan,
    /// Set once the call's turn has come and its input is there.
    pub(super) machine: Option<Box<Machine>>,
    pub(super) source: Option<(u8, Vec<u8>)>,
    sink: Option<(u8, Vec<u8>)>,
    /// When the call was first seen stuck, since it last moved.
    stuck: Option<Instant>,
    logged: bool,
    /// See [`Machine::persist`].
    pub persistence: u32,
}

impl Run {
    /// Gives `task` its place in the communicator's order, unless it is invalid or refused.
    #[inline(always)]
    pub fn issue(core: &mut Core, index: usize, task: &Task) -> Result<Self> {
        let (call, comm) = (&task.call, comm(&mut core.comms, index));
        let (roster, rank) = (comm.group.roster(), comm.group.rank());
        let context = |error: Error| error.within(report::call(&comm.group, call));
        roster.validate(call).map_err(|invalid| context(Error::new(ErrorKind::Invalid, invalid)))?;
        if roster.has_fpga() && comm.poison.is_none() {
            if let Some(refusal) = &comm.refusal {
                return Err(context(refusal.clone().within(POISONED)));
            } else if let Err(refusal) = faults::check(roster, rank, call) {
                // The FPGAs may have started the call all the same.
                let error = context(Error::refused(*refusal));
                comm.refusal = Some(error.clone());
                return Err(error);
            } else if call.op != Op::StreamPut {
                faults::receives(roster, rank, call, |receive| {
                    core.leaked[roster.seats()[receive.to].node] += (receive.messages - 1) * receive.times;
                });
            }
        }
        let (mut source, mut sink) = (None, None);
        if call.streamed {
            let (input, output) = call.lengths(rank, roster.size());
            let stage = |id: Option<u8>, bytes: usize| match id {
                Some(_) if bytes > MAX_HELD_BYTES => {
                    let message =
                        format!("{bytes} bytes are more than a stream holds, which is {MAX_HELD_BYTES}");
                    Err(context(Error::new(ErrorKind::Invalid, message)))
                }
                _ => Ok(id.map(|id| (id, vec![0; bytes]))),
            };
            source = stage(task.source, input.saturating_mul(call.types.input.width()))?;
            sink = stage(task.sink, output.saturating_mul(call.types.output.width()))?;
        }
        let plan = Plan::new(roster, rank, *call);
        comm.users += 1;
        let ticket = comm.order.issue(call, [source.is_some(), sink.is_some()]);
        Ok(Self {
            comm: index,
            ticket,
            plan,
            machine: None,
            source,
            sink,
            stuck: None,
            logged: false,
            persistence: 0,
        })
    }

    /// Does what can be done now. Once it is done or has failed, the run is over.
    #[inline]
    pub fn advance(&mut self, core: &mut Core, buffers: &mut Buffers<'_>) -> Result<Progress> {
        match self.step(core, buffers) {
            Ok(Progress::Stuck) => Ok(Progress::Stuck),
            Ok(Progress::Moved) => {
                self.stuck = None;
                Ok(Progress::Moved)
            }
            Ok(Progress::Done) => {
                if let Some((id, bytes)) = &self.sink {
                    let call = &self.plan.call;
                    let seats = comm(&mut core.comms, self.comm).group.roster().seats();
                    let sender = if call.op == Op::Recv { seats[call.peer].node } else { core.local };
                    core.endpoint.streams().push(*id, sender, bytes);
                }
                self.end(core);
                Ok(Progress::Done)
            }
            Err(error) => Err(self.fail(core, error)),
        }
    }

    /// Applies the deadline to a run that is stuck, and returns when to look again.
    ///
    /// A run that waits for its turn has no deadline, since the run ahead of it has one.
    pub fn check_deadline(&mut self, core: &mut Core, now: Instant) -> Result<Duration> {
        if self.machine.is_none() && !comm(&mut core.comms, self.comm).order.may_run(&self.ticket) {
            return Ok(Duration::MAX);
        }
        let waited = now - *self.stuck.get_or_insert(now);
        if waited >= core.timeout {
            let stall = report::stall(core, self);
            let message = format!("timed out after {:?} {stall}", core.timeout);
            return Err(self.fail(core, Error::new(ErrorKind::TimedOut, message)));
        } else if waited >= SLOW && !std::mem::replace(&mut self.logged, true) {
            let (stall, group) = (report::stall(core, self), core.group(self.comm));
            tracing::warn!("{}: still waiting after {SLOW:?} {stall}", report::call(group, &self.plan.call));
        }
        Ok(if self.logged { core.timeout } else { core.timeout.min(SLOW) }.saturating_sub(waited))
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

    #[inline]
    fn step(&mut self, core: &mut Core, buffers: &mut Buffers<'_>) -> Result<Progress> {
        core.check_open()?;
        let comm = comm(&mut core.comms, self.comm);
        if let Some(poison) = &comm.poison {
            return Err(poison.clone().within(POISONED));
        }
        let machine = match &mut self.machine {
            Some(machine) => machine,
            None => {
                let mut starved = |(id, bytes): &mut (u8, Vec<u8>)| {
                    !bytes.is_empty() && core.sources.read(*id, bytes).is_none()
                };
                if !comm.order.may_run(&self.ticket) || self.source.as_mut().is_some_and(&mut starved) {
                    return Ok(Progress::Stuck);
                }
                self.stuck = None;
                let machine = self.machine.insert(core.machines.pop().unwrap_or_default());
                machine.start(&self.plan.call, &mut comm.group, &mut core.endpoint);
                machine.persist(self.persistence);
                machine
            }
        };
        let mut buffers = Buffers {
            input: self.source.as_ref().map_or(buffers.input, |(_, bytes)| bytes),
            output: self.sink.as_mut().map_or(&mut *buffers.output, |(_, bytes)| bytes),
            ..*buffers
        };
        let mut ports =
            Ports { group: &mut comm.group, endpoint: &mut core.endpoint, links: &mut *core.transport };
        machine.advance(&self.plan, &mut ports, &mut buffers).map_err(|failure| Error::failed(*failure))
    }

    /// Ends the run with `error`. The wire has no abort, so the communicator is poisoned.
    #[cold]
    pub fn fail(&mut self, core: &mut Core, error: Error) -> Error {
        let comm = comm(&mut core.comms, self.comm);
        let error = error.within(report::call(&comm.group, &self.plan.call));
        comm.poison.get_or_insert_with(|| error.clone());
        if let Some(machine) = &mut self.machine {
            machine.abandon(&comm.group, &mut core.endpoint, &mut *core.transport);
        }
        self.end(core);
        error
    }

    #[inline]
    fn end(&mut self, core: &mut Core) {
        comm(&mut core.comms, self.comm).order.finish(&self.ticket);
        core.machines.extend(self.machine.take());
        core.release(self.comm);
    }
}
