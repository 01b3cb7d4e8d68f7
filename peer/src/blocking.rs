//! Calls on borrowed buffers, which only the caller's thread can advance.

use std::time::{Duration, Instant};

use accl_protocol::Rank;
use accl_protocol::group::Status;
use accl_protocol::machine::{Buffers, Progress};

use crate::engine::{Core, Engine, Patience, Run, Task, Waiter};
use crate::{Borrowed, Communicator, Error, ErrorKind, Input, Operation, Result, op};

impl Communicator {
    /// Makes a call and waits for it, on this thread.
    ///
    /// # Errors
    ///
    /// See [`ErrorKind`](crate::ErrorKind). After a failure in mid-call the output's contents are unspecified.
    #[inline]
    pub fn run<I: Input, O: Borrowed>(&self, operation: Operation<I, O>) -> Result<()> {
        self.run_reporting(operation).map(drop)
    }

    /// Fills `output` with the next message from `peer` that has `tag`. See [`op::recv`].
    #[inline]
    pub fn recv<O: Borrowed>(&self, output: O, peer: Rank, tag: u32) -> Result<Status> {
        self.run_reporting(op::recv(output, peer, tag))
    }

    /// As [`recv`](Self::recv), but the message may be shorter than `output`. See [`op::recv_up_to`].
    #[inline]
    pub fn recv_up_to<O: Borrowed>(&self, output: O, peer: Rank, tag: u32) -> Result<Status> {
        self.run_reporting(op::recv_up_to(output, peer, tag))
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) side by side, so that ranks in a ring cannot
    /// deadlock at any size. Two requests do the same without blocking.
    pub fn sendrecv<I: Input, O: Borrowed>(
        &self,
        input: I,
        (to, send_tag): (Rank, u32),
        output: O,
        (from, recv_tag): (Rank, u32),
    ) -> Result<Status> {
        let (mut send, mut recv) = (op::send(input, to, send_tag), op::recv(output, from, recv_tag));
        let (mut sending, mut receiving) = (self.resolve(&mut send)?, self.resolve(&mut recv)?);
        let (mut inputs, mut outputs) = (send.buffers(), recv.buffers());
        self.shared().check_process()?;
        let mut engine = self.shared().engine.lock();
        // Neither may be issued unless both can be.
        [&sending, &receiving]
            .into_iter()
            .try_for_each(|task| engine.core.admit(self.index(), &task.call))?;
        // The peer's time runs until the send leaves, so the recv is set up after it.
        let mut sending = Run::issue(&mut engine.core, self.index(), &mut sending, false);
        let mut sending = Blocking::new(&mut sending, &mut inputs);
        let sent = sending.attempt(&mut engine) == Progress::Done;
        let mut receiving = Run::issue(&mut engine.core, self.index(), &mut receiving, false);
        receiving.persistence = if sent { self.shared().persistence(&engine) } else { 0 };
        let mut both = [sending, Blocking::new(&mut receiving, &mut outputs)];
        if !self.shared().wait(&mut engine, Patience::Unlimited, &mut both) {
            self.shared().check_process()?;
        }
        let [sent, received] = both.map(Blocking::outcome);
        // The first to fail has the cause, and the other only says that the communicator is poisoned.
        let failure = engine.core.poison(self.index()).filter(|_| sent.is_err() || received.is_err());
        failure.inspect(|_| self.shared().deliver_later(&mut engine)).map_or(received, Err)
    }

    /// As [`run`](Self::run), and returns what a recv has received. For other calls that means nothing.
    #[inline(always)]
    pub fn run_reporting<I: Input, O: Borrowed>(&self, mut operation: Operation<I, O>) -> Result<Status> {
        // Tasks and runs stay where they were built: moving them is a measurable part of a small call.
        let mut task = self.resolve(&mut operation);
        self.block_on(task.as_mut().map_err(|error| Error::clone(error))?, &mut operation.buffers())
    }

    fn block_on(&self, task: &mut Task, buffers: &mut Buffers<'_>) -> Result<Status> {
        self.shared().check_process()?;
        let mut engine = self.shared().engine.lock();
        engine.core.admit(self.index(), &task.call)?;
        let mut run = Run::issue(&mut engine.core, self.index(), task, false);
        run.persistence = self.shared().persistence(&engine);
        let _entered = run.span.take().map(|span| span.entered());
        let mut blocking = Blocking::new(&mut run, buffers);
        if !self.shared().wait(&mut engine, Patience::Unlimited, &mut blocking) {
            self.shared().check_process()?;
        }
        blocking.outcome().inspect_err(|_| self.shared().deliver_later(&mut engine))
    }
}

struct Blocking<'a, 'b> {
    run: &'a mut Run,
    buffers: &'a mut Buffers<'b>,
    outcome: Option<Result<()>>,
}

impl<'a, 'b> Blocking<'a, 'b> {
    #[inline]
    fn new(run: &'a mut Run, buffers: &'a mut Buffers<'b>) -> Self {
        Self { run, buffers, outcome: None }
    }

    #[inline]
    fn outcome(self) -> Result<Status> {
        self.outcome.unwrap_or(Ok(())).map(|()| self.run.status())
    }
}

impl Waiter for Blocking<'_, '_> {
    #[inline]
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        if self.outcome.is_none() {
            match self.run.advance(&mut engine.core, self.buffers) {
                Ok(progress @ (Progress::Stuck | Progress::Moved)) => return progress,
                over => self.outcome = Some(over.map(drop)),
            }
        }
        Progress::Done
    }

    fn check_deadline(&mut self, core: &mut Core, now: Instant) -> Duration {
        if self.outcome.is_some() {
            return Duration::MAX;
        }
        self.run.check_stall(core, now).unwrap_or_else(|error| {
            self.outcome = Some(Err(error));
            Duration::ZERO
        })
    }

    fn time_out(&mut self, core: &mut Core) {
        if self.outcome.is_none() && self.run.has_turn(core) {
            self.outcome = Some(Err(self.run.time_out(core)));
        }
    }

    fn interrupt(&mut self, core: &mut Core) {
        let interrupted = || Err(self.run.fail(core, Error::new(ErrorKind::Interrupted, "interrupted")));
        self.outcome.get_or_insert_with(interrupted);
    }

    fn runs(&self) -> [Option<&Run>; 2] {
        [self.outcome.is_none().then_some(self.run), None]
    }
}

impl Waiter for [Blocking<'_, '_>; 2] {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        match self.each_mut().map(|one| one.attempt(engine)) {
            [Progress::Done, Progress::Done] => Progress::Done,
            both if both.contains(&Progress::Moved) => Progress::Moved,
            _ => Progress::Stuck,
        }
    }

    fn check_deadline(&mut self, core: &mut Core, now: Instant) -> Duration {
        self[0].check_deadline(core, now).min(self[1].check_deadline(core, now))
    }

    fn time_out(&mut self, core: &mut Core) {
        self.iter_mut().for_each(|one| one.time_out(core));
    }

    fn interrupt(&mut self, core: &mut Core) {
        self.iter_mut().for_each(|one| one.interrupt(core));
    }

    fn runs(&self) -> [Option<&Run>; 2] {
        self.each_ref().map(|one| one.runs()[0])
    }
}
