//! Writing the record on `SIGUSR1`. That takes a thread, since a rank that is late is in no call.

use std::io;
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};

use signal_hook::consts::SIGUSR1;
use signal_hook::iterator::{Handle, Signals};

/// Whether the program had left the signal alone when its first rank started. If not, it stays the program's.
static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let masks =
        status.lines().filter_map(|line| line.strip_prefix("SigCgt:").or(line.strip_prefix("SigIgn:")));
    masks
        .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .all(|mask| mask >> (SIGUSR1 - 1) & 1 == 0)
});

/// A thread that sleeps until the signal comes, and ends when this is dropped.
pub(crate) struct SignalThread {
    signals: Handle,
    thread: Option<JoinHandle<()>>,
}

impl SignalThread {
    pub fn start(action: impl Fn() + Send + 'static) -> io::Result<Option<Self>> {
        if !*IS_OURS {
            return Ok(None);
        }
        let mut signals = Signals::new([SIGUSR1])?;
        let handle = signals.handle();
        let thread = thread::Builder::new().name("accl-signal".into());
        let thread = thread.spawn(move || signals.forever().for_each(|_| action()))?;
        Ok(Some(Self { signals: handle, thread: Some(thread) }))
    }
}

impl Drop for SignalThread {
    fn drop(&mut self) {
        self.signals.close();
        // A panic on that thread has been printed, and closing goes on regardless.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
