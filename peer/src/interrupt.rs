//! Lets a program end a wait, for example on a signal.

use std::cell::Cell;
use std::time::Duration;

/// How often a wait asks whether it should end.
pub(crate) const PERIOD: Duration = Duration::from_millis(50);

thread_local! {
    static HOOK: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `body`, whose waits call `interrupted` for every 50 ms in which nothing moves, and end if it
/// says so. It is called on this thread, with no lock held. If it panics, the wait ends in the same way before
/// the panic goes on. If it forks, the child's call fails with [`Closed`](crate::ErrorKind::Closed).
///
/// A blocking call then fails with [`Interrupted`](crate::ErrorKind::Interrupted), which poisons its
/// communicator. A probe, a stream's read and `wait_for` end as at their deadline, and the waits
/// for several requests of one rank return early. `close` gives up the requests that remain. Start-up and
/// [`Request::wait`](crate::Request::wait) go on.
#[inline]
pub fn interruptible<T>(interrupted: fn() -> bool, body: impl FnOnce() -> T) -> T {
    let _outer = Restore(HOOK.replace(Some(interrupted)));
    body()
}

/// Runs `body`, whose waits nothing interrupts.
pub(crate) fn suspended<T>(body: impl FnOnce() -> T) -> T {
    let _outer = Restore(HOOK.replace(None));
    body()
}

/// What this thread's waits ask.
pub(crate) fn hook() -> Option<fn() -> bool> {
    HOOK.get()
}

struct Restore(Option<fn() -> bool>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        HOOK.set(self.0);
    }
}
