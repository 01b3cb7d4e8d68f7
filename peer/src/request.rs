//! Calls that run while the program does something else.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::group::Status;
use accl_protocol::machine::{Buffers, Progress};
use parking_lot::Mutex;

use crate::communicator::Session;
use crate::engine::{Engine, Patience, Run, Shared, Task, Waiter, Work};
use crate::{Error, Input, Operation, Output, Pending, Result};

/// How long a poll drives the links itself. Going through another thread costs about this much.
const POLL: Duration = Duration::from_micros(50);

/// A call in progress, which owns its buffers and hands them back.
///
/// Wait for it with [`wait`](Self::wait), or `.await` it on tokio or any other executor. It makes
/// progress whether or not it is polled. If it is dropped or leaked the call still runs to its end,
/// since other ranks depend on it, and the buffers are dropped then.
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
    /// Nanoseconds from the rank's start to the call's end, and 0 before that.
    ended: AtomicU64,
    born: Instant,
    receives: bool,
    issued: Instant,
    state: Mutex<State<I, O>>,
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
            ended: AtomicU64::new(0),
            born: session.0.born,
            receives: task.as_ref().is_ok_and(|task| task.call.op == Op::Recv),
            issued: Instant::now(),
            state: Mutex::new(state),
        });
        let mut engine = session.0.engine.lock();
        let run = task.and_then(|mut task| {
            session.0.rouse(&mut engine)?;
            engine.core.admit(comm, &task.call)?;
            Ok(Run::issue(&mut engine.core, comm, &mut task, true))
        });
        match run {
            Ok(run) => engine.submit(run, slot.clone()),
            Err(error) => _ = slot.finish(Err(error)),
        }
        drop(engine);
        Self { session, slot }
    }
}

impl<I, O> Request<I, O> {
    /// Blocks until the call is over.
    pub fn wait(self) -> Result<Finished<I, O>, Failed<I, O>> {
        while !self.drive(Patience::Unlimited) {}
        self.take()
    }

    /// Blocks until the call is over or about `limit` has passed, and says whether it is over.
    pub fn wait_for(&self, limit: Duration) -> bool {
        self.drive(Patience::Within(limit))
    }

    /// Makes what progress it can without blocking, and says whether the call is over.
    pub fn test(&self) -> bool {
        self.wait_for(Duration::ZERO)
    }

    /// How long the call took, once it has succeeded.
    pub fn duration(&self) -> Option<Duration> {
        Some(self.slot.state.lock().outcome.clone()?.ok()?.0)
    }

    fn drive(&self, patience: Patience) -> bool {
        let shared = &self.session.0;
        self.slot.is_over() || shared.wait(&mut shared.engine.lock(), patience, &mut Over(&self.slot.ended))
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
        // A request that has been pending once is in the progress thread's hands.
        let handed_over = self.slot.state.lock().waker.is_some();
        if handed_over || !self.drive(Patience::Within(POLL)) {
            let mut state = self.slot.state.lock();
            if !self.slot.is_over() {
                state.waker = Some(context.waker().clone());
                drop(state);
                if !handed_over {
                    self.session.0.hand_over(&mut self.session.0.engine.lock());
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
        if let Some(error) = unseen {
            self.session.0.engine.lock().note_unseen(error);
        }
    }
}

impl<I, O> Slot<I, O> {
    fn is_over(&self) -> bool {
        self.ended.load(Ordering::Acquire) > 0
    }
}

impl<I: Input + Send, O: Output + Send> Work for Slot<I, O> {
    fn with_buffers(&self, advance: &mut dyn FnMut(Buffers<'_>)) {
        if let Some(operation) = &mut self.state.lock().operation {
            advance(operation.buffers());
        }
    }

    fn finish(&self, outcome: Result<Status>) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.outcome = Some(outcome.map(|status| (now - self.issued, status)));
        self.ended.store(((now - self.born).as_nanos() as u64).max(1), Ordering::Release);
        !state.dropped
    }

    fn wake(&self) {
        let waker = self.state.lock().waker.take();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<I, O> Pending for Request<I, O> {
    fn watched(&self) -> Option<Watched<'_>> {
        Some(Watched { shared: &self.session.0, ended: &self.slot.ended })
    }
}

/// A request, whatever its buffers are.
pub struct Watched<'a> {
    pub(crate) shared: &'a Shared,
    ended: &'a AtomicU64,
}

impl Watched<'_> {
    /// When it ended, if it has.
    pub(crate) fn ended(&self) -> Option<u64> {
        Some(self.ended.load(Ordering::Acquire)).filter(|&ended| ended > 0)
    }
}

struct Over<'a>(&'a AtomicU64);

impl Waiter for Over<'_> {
    fn attempt(&mut self, _: &mut Engine) -> Progress {
        if self.0.load(Ordering::Acquire) > 0 { Progress::Done } else { Progress::Stuck }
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
