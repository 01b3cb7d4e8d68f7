//! A rank in its process: the other threads, a fork and the exit.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use accl_transports::process::{self, Mutex, Origin};

use super::Shared;
use crate::{Error, ErrorKind, Result};

/// How long a process that exits tries for an engine that another thread holds.
const EXIT_LIMIT: Duration = Duration::from_millis(20);

/// The library's threads, as `/proc` names them.
const OWN_THREADS: [&str; 2] = ["accl-progress", "accl-signal"];

/// The ranks whose peers rely on them to acknowledge, and the process that they are in.
static RANKS: Mutex<Option<(Origin, Vec<Weak<Shared>>)>> = Mutex::new(None);

impl Shared {
    /// Whether this is a forked child's copy. Its engine may be half changed and shares memory with the
    /// parent's, so it is never locked or dropped.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Fails in a forked child. It comes before any use of the engine.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() { Err(inherited(self.local)) } else { Ok(()) }
    }

    /// If the program exits without closing, peers still learn what has arrived, and so can close without an error.
    pub(super) fn acknowledge_at_exit(self: &Arc<Self>) {
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.swap(true, Ordering::Relaxed) {
            process::at_exit(acknowledge_all);
        }
        let mut slot = RANKS.lock();
        std::mem::forget(slot.take_if(|(origin, _)| origin.is_inherited()));
        let (_, ranks) = slot.get_or_insert((self.origin, Vec::new()));
        ranks.retain(|rank| rank.strong_count() > 0);
        ranks.push(Arc::downgrade(self));
    }
}

/// The error of a forked child's calls.
#[cold]
pub(crate) fn inherited(rank: usize) -> Error {
    let message = format!(
        "rank {rank} belongs to the process that this one was forked from; a child can only join a job of its own"
    );
    Error::new(ErrorKind::Closed, message)
}

/// Whether the process is known to have no thread but this one and the library's own.
#[cold]
pub(super) fn is_only_thread() -> bool {
    let Ok(caller) = fs::read_link("/proc/thread-self") else { return false };
    let Ok(mut threads) = fs::read_dir("/proc/self/task") else { return false };
    threads.all(|thread| {
        let Ok(thread) = thread else { return false };
        caller.ends_with(thread.file_name())
            || fs::read_to_string(thread.path().join("comm"))
                .is_ok_and(|name| OWN_THREADS.contains(&name.trim_end()))
    })
}

extern "C" fn acknowledge_all() {
    let slot = RANKS.lock();
    let Some((_, ranks)) = slot.as_ref().filter(|(origin, _)| !origin.is_inherited()) else { return };
    for rank in ranks.iter().filter_map(Weak::upgrade) {
        let start = Instant::now();
        while start.elapsed() < EXIT_LIMIT {
            if let Some(mut engine) = rank.engine.try_lock() {
                if !engine.core.closed {
                    engine.core.transport.acknowledge();
                }
                break;
            }
            std::thread::yield_now();
        }
    }
}
