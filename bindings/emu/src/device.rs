//! What the threads share: the memories, the streams and the queue of calls.

use std::collections::VecDeque;
use std::time::Duration;

use accl_peer::Communicator;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::exchange::Exchange;
use crate::memory::Memory;
use crate::order::Order;
use crate::streams::Streams;
use crate::{Config, Error};

/// One emulated node.
pub struct Device {
    pub config: Config,
    state: Mutex<State>,
    /// Announces a change to the calls, the stream input, the links or the outcome.
    pub changed: Condvar,
    /// Announces the outcome alone, so that its waiter sleeps through calls.
    ended: Condvar,
}

pub struct State {
    pub exchange: Exchange,
    pub memory: Memory,
    pub streams: Streams,
    /// The calls that have not ended. The first is under way (Z10).
    pub queue: VecDeque<Job>,
    /// The calls that have ended, until a poll reports them.
    pub finished: VecDeque<Job>,
    /// Set once the other ranks are reached.
    pub world: Option<Communicator>,
    /// The communicator of the call under way.
    pub in_use: Option<Communicator>,
    /// Why no more stream data will come from other ranks.
    pub stream_failure: Option<accl_peer::Error>,
    /// Set once the emulator is to end.
    pub outcome: Option<Result<(), Error>>,
}

/// A call in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub id: JobId,
    pub controller: u32,
    pub order: Order,
    /// Whether it may now wait for another rank or a kernel.
    pub admitted: bool,
}

/// The connection that started a call, and that call's number on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId {
    pub client: u64,
    pub number: u64,
}

impl Device {
    pub fn new(config: Config) -> std::io::Result<Self> {
        let state = State {
            exchange: Exchange::default(),
            memory: Memory::default(),
            streams: Streams::new(config.loopback)?,
            queue: VecDeque::new(),
            finished: VecDeque::new(),
            world: None,
            in_use: None,
            stream_failure: None,
            outcome: None,
        };
        Ok(Self { config, state: Mutex::new(state), changed: Condvar::new(), ended: Condvar::new() })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Ends the emulator. The first outcome counts.
    pub fn end(&self, outcome: Result<(), Error>) {
        self.lock().outcome.get_or_insert(outcome);
        self.changed.notify_all();
        self.ended.notify_all();
    }

    /// Waits for the outcome, and returns it with the world communicator.
    pub fn await_end(&self) -> (Result<(), Error>, Option<Communicator>) {
        let mut state = self.lock();
        self.ended.wait_while(&mut state, |state| state.outcome.is_none());
        (state.outcome.clone().unwrap_or(Ok(())), state.world.clone())
    }
}

impl State {
    /// The call `id`, if it is under way.
    pub fn current(&mut self, id: JobId) -> Option<&mut Job> {
        self.queue.front_mut().filter(|job| job.id == id && self.outcome.is_none())
    }

    /// Drops the calls of every connection but `client`, ended or not.
    ///
    /// A program that was killed may have left one, which would block the next program, or whose end
    /// that program would take for the end of its own call.
    pub fn drop_calls_of_others(&mut self, client: u64) {
        if self.queue.front().is_some_and(|job| job.id.client != client) {
            self.in_use.take().inspect(|comm| comm.abandon());
        }
        self.queue.retain(|job| job.id.client == client);
        self.finished.retain(|job| job.id.client == client);
    }

    /// Moves what other ranks have put in this rank's streams to the output, in the order of arrival.
    pub fn collect_streams(&mut self) -> Result<(), Error> {
        // A failure of the links is for `stream_failure` to hold.
        while let Some(stream) =
            self.world.as_ref().and_then(|world| world.ready_stream(Duration::ZERO).ok()?)
        {
            if let Some(chunk) = stream.next_chunk(Duration::ZERO)? {
                self.streams.emit(stream.id(), chunk.bytes)?;
            }
        }
        Ok(())
    }
}
