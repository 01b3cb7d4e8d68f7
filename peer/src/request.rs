//! Calls that run while the program does something else.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::group::Status;
use accl_protocol::machine::{Buffers, Progress};
use accl_transports::process::Mutex;

use crate::communicator::Session;
use crate::engine::{Awaited, Engine, Patience, Run, RunId, Shared, Task, Waiter, Work, settle};
use crate::{Error, ErrorKind, Input, Operation, Output, Pending, Result, interrupt};

/// How long a poll drives the links itself. Going through another thread costs about this much.
const POLL: Duration = Duration::from_micros(50);

/// A call in progress, which owns its buffers and hands them back.
///
/// Wait for it with [`wait`](Self::wait), or `.await` it on tokio or any other executor. It makes
/// progress whether or not it is polled. If it is dropped or leaked the call still runs to its end,
/// since other ranks depend on it, and the buffers are dropped then.
///
/// The timeout runs only while a thread or a task waits for it.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// use accl_peer::op;
///
/// let receiving = world.start(op::recv(vec![0i32; 2], world.rank(), 7));
/// world.send([1i32, 2], world.rank(), 7)?;
/// assert_eq!(receiving.wait()?.output, [1, 2]);
/// # Ok::<(), accl_peer::Error>(())
/// ```
#[must_use = "a request holds the call's outcome and its buffers"]
pub struct Request<I, O> {
    session: Arc<Session>,
    slot: Arc<Slot<I, O>>,
}

/// A call that has succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<I, O> {
    /// The input, unchanged.
    pub input: I,
    /// The output; in place, the one buffer.
    pub output: O,
    /// From the call's issue to its end.
    pub duration: Duration,
    /// Of a receive: the sender, the tag and the length.
    pub status: Option<Status>,
}

/// A call that has failed. It converts to [`Error`], so `?` works.
#[non_exhaustive]
pub struct Failed<I, O> {
    /// Why.
    pub error: Error,
    /// The input, unchanged.
    pub input: I,
    /// The output, whose contents are unspecified unless [`Error::sent_nothing`].
    pub output: O,
}

struct Slot<I, O> {
    marks: Marks,
    born: Instant,
    receives: bool,
    issued: Instant,
    state: Mutex<State<I, O>>,
}

/// What waits read of a request, with no lock.
#[derive(Default)]
struct Marks {
    /// Nanoseconds from the rank's start to the call's end, and 0 before that.
    ended: AtomicU64,
    id: OnceLock<RunId>,
    /// Its failure, if its sender closed without sending.
    lost: OnceLock<Error>,
    /// Whether it was cancelled after that.
    cancelled: AtomicBool,
}

struct State<I, O> {
    operation: Option<Operation<I, O>>,
    outcome: Option<Result<(Duration, Status)>>,
    waker: Option<Waker>,
    /// Whether the request has been dropped.
    dropped: bool,
}

impl<I: Input + Send + 'static, O: Output + Send + 'static> Request<I, O> {
    pub(crate) fn start(
        session: Arc<Session>,
        comm: usize,
        task: Result<Task>,
        operation: Operation<I, O>,
    ) -> Self {
        let state = State { operation: Some(operation), outcome: None, waker: None, dropped: false };
        let slot = Arc::new(Slot {
            marks: Marks::default(),
            born: session.0.born,
            receives: task.as_ref().is_ok_and(|task| task.call.op == Op::Recv),
            issued: Instant::now(),
            state: Mutex::new(state),
        });
        if let Err(error) = session.0.check_process() {
            slot.finish(Err(error));
            return Self { session, slot };
        }
        let mut engine = session.0.engine.lock();
        let run = task.and_then(|mut task| {
            session.0.rouse(&mut engine)?;
            engine.core.admit(comm, &task.call)?;
            Ok(Run::issue(&mut engine.core, comm, &mut task, true))
        });
        match run {
            Ok(run) => {
                slot.marks.id.get_or_init(|| run.id());
                engine.submit(run, slot.clone());
            }
            Err(error) => _ = slot.finish(Err(error)),
        }
        drop(engine);
        Self { session, slot }
    }
}

impl<I, O> Request<I, O> {
    /// Blocks until the call is over. It fails once it has not moved for the timeout.
    pub fn wait(self) -> Result<Finished<I, O>, Failed<I, O>> {
        while !interrupt::suspended(|| self.drive(Patience::Unlimited)) {}
        self.take()
    }

    /// Blocks until the call is over or about `limit` has passed, and says whether it is over.
    ///
    /// The limit takes the place of the timeout, and fails nothing. With `Duration::MAX` the timeout holds.
    pub fn wait_for(&self, limit: Duration) -> bool {
        self.drive(if limit == Duration::MAX { Patience::Unlimited } else { Patience::Within(limit) })
    }

    /// Makes what progress it can without blocking, and says whether the call is over.
    pub fn test(&self) -> bool {
        self.wait_for(Duration::ZERO)
    }

    /// Takes back a receive that no send has matched, and says whether it did.
    ///
    /// If so, the request is over with [`ErrorKind::Cancelled`], its output is untouched, and a later send
    /// goes to another receive. Otherwise it goes on, as every other kind of call does. It never blocks.
    pub fn cancel(&self) -> bool {
        if self.session.0.is_inherited() {
            return false;
        }
        let Some(&id) = self.slot.marks.id.get().filter(|_| self.slot.receives) else { return false };
        let mut engine = self.session.0.engine.lock();
        if !self.slot.is_over() {
            let cancelled = engine.cancel(id);
            settle(&mut engine);
            return cancelled;
        }
        match &mut self.slot.state.lock().outcome {
            Some(Err(error)) if error.kind() == ErrorKind::Cancelled => true,
            Some(Err(error)) if error.is_harmless() => {
                *error = Error::new(ErrorKind::Cancelled, "it was cancelled").harmless();
                self.slot.marks.cancelled.store(true, Ordering::Relaxed);
                true
            }
            _ => false,
        }
    }

    /// How long the call took, once it has succeeded.
    pub fn duration(&self) -> Option<Duration> {
        Some(self.slot.state.lock().outcome.clone()?.ok()?.0)
    }

    /// Once the call is over: its error, or its duration and, of a receive, its status. The buffers stay here.
    pub fn outcome(&self) -> Option<Result<(Duration, Option<Status>)>> {
        let outcome = self.slot.state.lock().outcome.clone()?;
        Some(outcome.map(|(duration, status)| (duration, self.slot.receives.then_some(status))))
    }

    /// In a forked child nothing would ever end the call.
    fn fail_if_inherited(&self) {
        if let Err(error) = self.session.0.check_process()
            && !self.slot.is_over()
        {
            self.slot.end(Err(error));
        }
    }

    fn drive(&self, patience: Patience) -> bool {
        self.fail_if_inherited();
        let shared = &self.session.0;
        if self.slot.is_over()
            || shared.wait(&mut shared.engine.lock(), patience, &mut Over(&self.slot.marks))
        {
            return true;
        }
        self.fail_if_inherited();
        self.slot.is_over()
    }

    fn take(&self) -> Result<Finished<I, O>, Failed<I, O>> {
        let mut state = self.slot.state.lock();
        let Operation { input, output, .. } =
            state.operation.take().expect("a request was polled after its end");
        match state.outcome.clone().expect("it is taken only once it is over") {
            Ok((duration, status)) => {
                Ok(Finished { input, output, duration, status: self.slot.receives.then_some(status) })
            }
            Err(error) => Err(Failed { error, input, output }),
        }
    }
}

impl<I, O> Future for Request<I, O> {
    type Output = Result<Finished<I, O>, Failed<I, O>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.fail_if_inherited();
        // A request that has been pending once is in the progress thread's hands.
        let handed_over = self.slot.state.lock().waker.is_some();
        if handed_over || !self.drive(Patience::Within(POLL)) {
            let mut state = self.slot.state.lock();
            if !self.slot.is_over() {
                state.waker = Some(context.waker().clone());
                drop(state);
                if !handed_over {
                    let mut engine = self.session.0.engine.lock();
                    if let Some(id) = self.slot.marks.open() {
                        engine.await_in_task(id);
                    }
                    self.session.0.hand_over(&mut engine);
                }
                return Poll::Pending;
            }
        }
        Poll::Ready(self.take())
    }
}

impl<I, O> Drop for Request<I, O> {
    fn drop(&mut self) {
        let mut state = self.slot.state.lock();
        state.dropped = true;
        let unseen = state.operation.as_ref().and_then(|_| state.outcome.clone()?.err());
        drop(state);
        if let Some(error) = unseen.filter(|_| !self.session.0.is_inherited()) {
            self.session.0.engine.lock().note_unseen(error);
        }
    }
}

impl<I, O> Slot<I, O> {
    /// Says whether the program still holds the request.
    fn end(&self, outcome: Result<Status>) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Err(error) = &outcome
            && error.is_harmless()
            && error.kind() == ErrorKind::PeerLost
        {
            self.marks.lost.get_or_init(|| error.clone());
        }
        state.outcome = Some(outcome.map(|status| (now - self.issued, status)));
        self.marks.ended.store(((now - self.born).as_nanos() as u64).max(1), Ordering::Release);
        !state.dropped
    }

    fn is_over(&self) -> bool {
        self.marks.ended().is_some()
    }
}

impl Marks {
    fn ended(&self) -> Option<u64> {
        Some(self.ended.load(Ordering::Acquire)).filter(|&ended| ended > 0)
    }

    fn open(&self) -> Option<RunId> {
        self.id.get().copied().filter(|_| self.ended().is_none())
    }
}

impl<I: Input + Send, O: Output + Send> Work for Slot<I, O> {
    fn with_buffers(&self, advance: &mut dyn FnMut(Buffers<'_>)) {
        if let Some(operation) = &mut self.state.lock().operation {
            advance(operation.buffers());
        }
    }

    fn finish(&self, outcome: Result<Status>) -> bool {
        self.end(outcome)
    }

    fn wake(&self) {
        let waker = self.state.lock().waker.take();
        waker.into_iter().for_each(Waker::wake);
    }

    fn has_waker(&self) -> bool {
        let state = self.state.lock();
        state.waker.is_some() && !state.dropped
    }

    fn is_over(&self) -> bool {
        Slot::is_over(self)
    }
}

impl<I, O> Pending for Request<I, O> {
    fn watched(&self) -> Option<Watched<'_>> {
        self.fail_if_inherited();
        Some(Watched { shared: &self.session.0, marks: &self.slot.marks })
    }
}

/// A request, whatever its buffers are.
pub struct Watched<'a> {
    pub(crate) shared: &'a Shared,
    marks: &'a Marks,
}

impl Watched<'_> {
    /// When it ended, if it has.
    pub(crate) fn ended(&self) -> Option<u64> {
        self.marks.ended()
    }

    /// Its call, if that is not over.
    pub(crate) fn open(&self) -> Option<RunId> {
        self.marks.open()
    }

    /// Its failure, if its sender closed without sending.
    pub(crate) fn lost(&self) -> Option<Error> {
        self.marks.lost.get().filter(|_| !self.marks.cancelled.load(Ordering::Relaxed)).cloned()
    }
}

struct Over<'a>(&'a Marks);

impl Waiter for Over<'_> {
    fn attempt(&mut self, _: &mut Engine) -> Progress {
        if self.0.ended().is_some() { Progress::Done } else { Progress::Stuck }
    }

    fn requests(&self, _: &Engine) -> Awaited {
        Awaited { open: self.0.open().into_iter().collect(), lost: None }
    }
}

impl<I, O> fmt::Debug for Request<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("over", &self.slot.is_over()).finish_non_exhaustive()
    }
}

impl<I, O> fmt::Debug for Failed<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<I, O> fmt::Display for Failed<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<I, O> std::error::Error for Failed<I, O> {}

impl<I, O> From<Failed<I, O>> for Error {
    fn from(failed: Failed<I, O>) -> Self {
        failed.error
    }
}
