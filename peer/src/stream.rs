//! A rank's streams, which stand where an FPGA's kernel streams do.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::element::Element;
use accl_protocol::endpoint::{MAX_HELD_BYTES, StreamChunk, Streams};
use accl_protocol::machine::Progress;
use accl_transports::Deadline;

use crate::communicator::Session;
use crate::engine::{Core, Engine, Patience, Shared, Waiter};
use crate::{Communicator, Error, ErrorKind, Result};

/// The two queues of one stream id.
///
/// What the program [`write`](Self::write)s is the *source* of calls whose input is
/// [`Streamed`](crate::Streamed). What calls write to such an output, and what any rank sends with
/// `stream_put`, goes to the *sink*, which the program reads. Each holds up to 1 GiB.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// world.stream_put([10i64, 20], world.rank(), 9)?;
///
/// let mut values = [0i64; 2];
/// let sender = world.stream(9).read(&mut values)?;
/// assert_eq!((sender, values), (world.rank(), [10, 20]));
/// # Ok::<(), accl_peer::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    session: Arc<Session>,
    id: u8,
}

impl Communicator {
    /// The stream whose sink holds this rank's earliest message, waiting at most `limit` for one.
    ///
    /// It takes nothing, so it suits a program that serves every id: see [`Stream::next_chunk`].
    pub fn ready_stream(&self, limit: Duration) -> Result<Option<Stream>> {
        let shared = self.shared();
        let id = await_sinks(shared, limit, |streams| streams.oldest())
            .map_err(|error| error.within(format_args!("rank {}: streams", shared.local)))?;
        Ok(id.map(|id| self.stream(id)))
    }
}

impl Stream {
    /// The stream's id.
    pub fn id(&self) -> u8 {
        self.id
    }

    /// Appends `elements` to the source. It never blocks.
    pub fn write<T: Element>(&self, elements: &[T]) -> Result<()> {
        self.write_bytes(bytemuck::cast_slice(elements))
    }

    /// [`write`](Self::write), for little-endian bytes.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.session.0.check_process()?;
        let mut engine = self.session.0.engine.lock();
        if engine.core.sources.cost() + bytes.len() > MAX_HELD_BYTES {
            let message =
                format!("stream sources hold at most {MAX_HELD_BYTES} bytes that no call has taken");
            return Err(self.context(Error::new(ErrorKind::Invalid, message)));
        }
        let mut message = engine.core.sources.buffer(bytes.len());
        accl_protocol::heap::reserve(&mut message, bytes.len())
            .map_err(|limit| self.context(Error::new(ErrorKind::System, limit)))?;
        message.extend_from_slice(bytes);
        engine.core.sources.push(self.id, self.session.0.local, message);
        engine.announce();
        Ok(())
    }

    /// Fills `elements` from the sink, and returns the world rank that sent them.
    ///
    /// It blocks until one sender has sent enough; data of different senders is never mixed. It times out
    /// once none has got closer to that for the timeout. That poisons nothing, and what has arrived is still there.
    pub fn read<T: Element>(&self, elements: &mut [T]) -> Result<Node> {
        self.read_bytes(bytemuck::cast_slice_mut(elements))
    }

    /// [`read`](Self::read), for little-endian bytes.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> Result<Node> {
        self.session.0.check_process()?;
        if bytes.is_empty() {
            return Ok(self.session.0.local);
        }
        let shared = &self.session.0;
        let mut engine = shared.engine.lock();
        let limit = engine.core.timeout;
        let take = |streams: &mut Streams| streams.read(self.id, bytes);
        let filling = Filling { id: self.id, len: 0, deadline: None };
        let mut reader = Reader { take, outcome: Ok(None), filling: Some(filling), timed_out: false };
        shared.wait(&mut engine, Patience::Unlimited, &mut reader);
        shared.check_process()?;
        reader.outcome.map_err(|error| self.context(error))?.ok_or_else(|| {
            let message = format!("timed out after {limit:?} awaiting {} bytes from one sender", bytes.len());
            self.context(Error::new(ErrorKind::TimedOut, message))
        })
    }

    /// Takes the sink's next message, of whatever length, waiting at most `limit` for one.
    pub fn next_chunk(&self, limit: Duration) -> Result<Option<StreamChunk>> {
        await_sinks(&self.session.0, limit, |streams| streams.pop(self.id))
            .map_err(|error| self.context(error))
    }

    pub(crate) fn new(session: Arc<Session>, id: u8) -> Self {
        Self { session, id }
    }

    fn context(&self, error: Error) -> Error {
        error.within(format_args!("rank {}: stream {}", self.session.0.local, self.id))
    }
}

/// Drives the links until `take` finds something in the sinks, or `limit` has passed.
fn await_sinks<T>(
    shared: &Shared,
    limit: Duration,
    take: impl FnMut(&mut Streams) -> Option<T>,
) -> Result<Option<T>> {
    shared.check_process()?;
    let mut reader = Reader { take, outcome: Ok(None), filling: None, timed_out: false };
    shared.wait(&mut shared.engine.lock(), Patience::Within(limit), &mut reader);
    shared.check_process()?;
    reader.outcome
}

struct Reader<F, T> {
    take: F,
    outcome: Result<Option<T>>,
    filling: Option<Filling>,
    timed_out: bool,
}

/// The deadline of a read, which starts again whenever the read comes closer to being filled.
struct Filling {
    id: u8,
    len: usize,
    deadline: Option<Deadline>,
}

impl Filling {
    fn nap(&mut self, core: &mut Core, now: Instant) -> Option<Duration> {
        let len = core.endpoint.streams().longest(self.id);
        if std::mem::replace(&mut self.len, len) != len {
            self.deadline = None;
        }
        self.deadline.get_or_insert(Deadline::starting(now, core.timeout)).nap_at(now)
    }
}

impl<T, F: FnMut(&mut Streams) -> Option<T>> Waiter for Reader<F, T> {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        let core = &mut engine.core;
        if let Ok(None) = self.outcome {
            self.outcome = Ok((self.take)(core.endpoint.streams()));
        }
        if let Ok(None) = self.outcome {
            self.outcome = core.check_open().map(|()| None);
        }
        match self.outcome {
            _ if self.timed_out => Progress::Done,
            // Any rank may send, and earlier messages of its own must not stand in the way.
            Ok(None) if core.endpoint.sweep(&mut *core.transport, true) => Progress::Moved,
            Ok(None) => Progress::Stuck,
            _ => Progress::Done,
        }
    }

    fn sweeps(&self) -> bool {
        true
    }

    /// A link that lost or garbled data may have held this stream, so that is an error at once.
    fn check_deadline(&mut self, core: &mut Core, now: Instant) -> Duration {
        let (Ok(None), Some((node, cause))) = (&self.outcome, core.endpoint.stream_failure()) else {
            let nap = self.filling.as_mut().map_or(Some(Duration::MAX), |filling| filling.nap(core, now));
            self.timed_out = nap.is_none();
            return nap.unwrap_or_default();
        };
        let error = Error::new(ErrorKind::PeerLost, format_args!("while awaiting rank {node}: {cause}"));
        self.outcome = (self.take)(core.endpoint.streams()).map(Some).ok_or(error);
        Duration::ZERO
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.id).finish_non_exhaustive()
    }
}
