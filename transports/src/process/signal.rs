//! Borrowing `SIGUSR1` from a program that has no use for it.
//!
//! The handler runs on one of the program's threads, since ours block every signal, and only wakes a thread of ours.
//! So a program that blocks the signal later, or sets a handler, takes it back by doing so.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::JoinHandle;

use libc::{SIG_DFL, SIGUSR1, c_int, sighandler_t};
use rustix::thread::futex::{self, Flags};

use super::fork::{self, Origin};

/// How many [`SignalThread`]s run in this process. It changes, like the handler, only while no thread can fork.
static THREADS: AtomicU32 = AtomicU32::new(0);
/// How many signals have come.
static SIGNALS: AtomicU32 = AtomicU32::new(0);
/// What the threads sleep on.
static WAKES: AtomicU32 = AtomicU32::new(0);

/// A thread that acts on each `SIGUSR1`. When the last is dropped, the signal has its default action again.
pub struct SignalThread {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl SignalThread {
    /// Whether the calling thread blocks the signal, as a program does that reads it itself.
    pub fn is_blocked() -> bool {
        let mut mask = MaybeUninit::zeroed();
        // SAFETY: zeros are a valid set, and the first call only fills it in.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, null(), mask.as_mut_ptr());
            libc::sigismember(mask.as_ptr(), SIGUSR1) == 1
        }
    }

    /// Starts the thread, unless the program handles or ignores the signal.
    pub fn start(action: impl Fn() + Send + 'static) -> io::Result<Option<Self>> {
        let mut this = {
            let origin = Origin::here();
            let _no_fork = fork::registry();
            if handler() != SIG_DFL && handler() != ours() {
                return Ok(None);
            }
            THREADS.fetch_add(1, SeqCst);
            Self { stop: Arc::default(), thread: None, origin }
        };
        let (stop, seen) = (this.stop.clone(), SIGNALS.load(SeqCst));
        set_handler(ours());
        this.thread = Some(super::spawn("accl-signal", move || serve(&stop, seen, action))?);
        Ok(Some(this))
    }
}

impl Drop for SignalThread {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.stop.store(true, SeqCst);
        wake_all();
        // A panic on that thread has been printed, and closing goes on regardless.
        let _ = self.thread.take().map(JoinHandle::join);
        let _no_fork = fork::registry();
        if THREADS.load(SeqCst) == 1 {
            give_back();
        } else {
            THREADS.fetch_sub(1, SeqCst);
        }
    }
}

/// Notes that no thread is left, as is so in a forked child. A handler that the program has set since stays.
pub(super) fn give_back() {
    if handler() == ours() {
        set_handler(SIG_DFL);
    }
    THREADS.store(0, SeqCst);
}

fn serve(stop: &AtomicBool, mut seen: u32, action: impl Fn()) {
    loop {
        let wakes = WAKES.load(SeqCst);
        let signals = SIGNALS.load(SeqCst);
        if stop.load(SeqCst) {
            return;
        } else if signals != seen {
            seen = signals;
            action();
        }
        // It fails if there is news already.
        let _ = futex::wait(&WAKES, Flags::PRIVATE, wakes, None);
    }
}

extern "C" fn on_signal(_: c_int) {
    if THREADS.load(SeqCst) == 0 && handler() == ours() {
        // The program had saved this handler, and has put it back since the last rank closed.
        set_handler(SIG_DFL);
        // SAFETY: `raise` may be called in a handler.
        unsafe { libc::raise(SIGUSR1) };
    }
    SIGNALS.fetch_add(1, SeqCst);
    wake_all();
}

fn wake_all() {
    WAKES.fetch_add(1, SeqCst);
    // It cannot fail on a word that exists.
    let _ = futex::wake(&WAKES, Flags::PRIVATE, i32::MAX as u32);
}

fn ours() -> sighandler_t {
    on_signal as extern "C" fn(c_int) as sighandler_t
}

fn handler() -> sighandler_t {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGUSR1, null(), &mut action);
        action.sa_sigaction
    }
}

/// `handler` is the default or [`ours`].
fn set_handler(handler: sighandler_t) {
    // SAFETY: zeros are a valid `sigaction`, and `on_signal` uses only atomics and calls that a handler may make.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(SIGUSR1, &action, null_mut());
    }
}
