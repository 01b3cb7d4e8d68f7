//! The progress thread, which drives the engine while the application does not.
//!
//! It advances requests, and drains links that would lose data. It must cost a busy application
//! nothing, so it learns that calls have stopped by looking every tick, not by being told.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use accl_protocol::machine::Progress;
use accl_transports::process::{self, MutexGuard};

use super::{Engine, Patience, Shared, Waiter};
use crate::Result;

/// How long the engine is left alone after a call, when an FPGA's data could be lost and otherwise.
const TICK: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(1)];

/// How many ticks in a row the thread lets pass while another holds the engine. Asking for the lock
/// puts its holder to sleep, which on a crowded host holds up every rank.
const SKIPPED_TICKS: usize = 16;

/// What the progress thread sleeps on. It needs no lock on the engine.
#[derive(Default)]
pub(super) struct Standby {
    rung: Mutex<bool>,
    bell: Condvar,
}

impl Standby {
    fn ring(&self) {
        *self.rung.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.bell.notify_one();
    }

    /// Sleeps until it is rung or for `limit`, and says whether it was rung.
    fn rest(&self, limit: Duration) -> bool {
        let rung = self.rung.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut rung, _) =
            self.bell.wait_timeout_while(rung, limit, |rung| !*rung).unwrap_or_else(PoisonError::into_inner);
        std::mem::take(&mut rung)
    }
}

#[derive(Default)]
pub(super) struct Background {
    thread: Option<JoinHandle<()>>,
    /// The application's threads that are in a wait.
    callers: usize,
    /// Whether one has entered a wait or started a request since the last tick.
    called: bool,
    /// Whether the thread waits to be told, and not for a tick.
    dormant: bool,
    /// Whether a task has stopped polling, so that only the thread can finish its request.
    urgent: bool,
    /// Whether the thread has taken over for such a task, which a new request must not hold up.
    serving: bool,
}

impl Background {
    #[inline]
    pub fn enter(&mut self, caller: bool) {
        self.callers += usize::from(caller);
        self.called |= caller;
    }
}

impl Shared {
    /// Makes sure that the progress thread will take over if the application does not come back.
    pub fn rouse(self: &Arc<Self>, engine: &mut Engine) -> Result<()> {
        if engine.background.thread.is_none() && !engine.core.closed {
            let shared = self.clone();
            engine.background.thread = Some(process::spawn("accl-progress", move || shared.stand_in())?);
        }
        // Otherwise the thread goes dormant between requests that end at once, and each must wake it.
        engine.background.called |= !engine.background.serving;
        if std::mem::take(&mut engine.background.dormant) {
            self.standby.ring();
        }
        Ok(())
    }

    /// Sees to the notices that a call which has just failed found no room for.
    #[cold]
    pub fn deliver_later(self: &Arc<Self>, engine: &mut Engine) {
        if engine.core.endpoint.owes_notices() {
            // Without a thread they go with the next call, or at the close.
            let _ = self.rouse(engine);
        }
    }

    /// Makes the progress thread take over now.
    pub fn hand_over(&self, engine: &mut Engine) {
        engine.background.urgent = true;
        self.standby.ring();
    }

    #[inline]
    pub(super) fn leave(&self, engine: &mut Engine, caller: bool) {
        engine.background.callers -= usize::from(caller);
        if engine.background.dormant && has_work(engine) {
            engine.background.dormant = false;
            self.standby.ring();
        }
    }

    pub(super) fn stop_background(&self, mut engine: MutexGuard<'_, Engine>) {
        let thread = engine.background.thread.take();
        drop(engine);
        self.standby.ring();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != std::thread::current().id()) {
            // A panic on that thread has been printed, and closing goes on regardless.
            let _ = thread.join();
        }
    }

    fn stand_in(&self) {
        let mut engine = self.engine.lock();
        let tick = TICK[usize::from(!(engine.core.transport.lossy() && self.cluster.has_fpga()))];
        while !engine.core.closed {
            let (called, urgent) = (std::mem::take(&mut engine.background.called), engine.background.urgent);
            let needed = engine.background.callers == 0 && has_work(&engine);
            if needed && (urgent || !called) {
                (engine.background.urgent, engine.background.serving) = (false, urgent);
                self.wait(&mut engine, Patience::Background, &mut Needed);
                engine.background.serving = false;
            } else if called {
                if needed {
                    // Calls that end at their first attempt do nothing for requests or other links.
                    self.wait(&mut engine, Patience::Within(Duration::ZERO), &mut Glance);
                    engine.background.called = false;
                }
                engine.background.urgent &= !engine.requests.is_empty();
                let is_due = |_| self.standby.rest(tick) || !self.engine.is_locked();
                MutexGuard::unlocked(&mut engine, || (0..SKIPPED_TICKS).any(is_due));
            } else {
                engine.background.dormant = true;
                MutexGuard::unlocked(&mut engine, || self.standby.rest(Duration::MAX));
                engine.background.dormant = false;
            }
        }
    }
}

fn has_work(engine: &Engine) -> bool {
    !engine.requests.is_empty() || engine.core.transport.lossy() || engine.core.endpoint.owes_notices()
}

/// Lasts for as long as its patience.
struct Glance;

impl Waiter for Glance {
    fn attempt(&mut self, _: &mut Engine) -> Progress {
        Progress::Stuck
    }
}

/// Lasts until there is no work, or the application is back.
struct Needed;

impl Waiter for Needed {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        let over = engine.core.closed || engine.background.called || !has_work(engine);
        if over { Progress::Done } else { Progress::Stuck }
    }
}
