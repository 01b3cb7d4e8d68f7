//! Waiting without the interpreter's lock, until a signal handler raises.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use pyo3::prelude::*;

thread_local! {
    /// What a signal handler has raised during this thread's wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    /// Whether this thread is in a reduction, and so holds the engine's lock.
    static REDUCING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` while other Python threads run. An exception from a signal handler ends its waits.
#[inline]
pub fn waiting<T: Send>(py: Python<'_>, body: impl FnOnce() -> T + Send) -> PyResult<T> {
    let outcome = py.detach(|| accl_peer::interruptible(handler_raised, body));
    RAISED.take().map_or(Ok(outcome), Err)
}

/// Drops what may take the engine's lock or close the rank.
pub fn drop_detached(value: impl Send + 'static) {
    if REDUCING.get() {
        // The garbage collector may run inside any Python code. Without a thread the value is leaked.
        let value = ManuallyDrop::new(value);
        let _ = accl_transports::process::spawn("accl-drop", move || drop(ManuallyDrop::into_inner(value)));
        return;
    }
    Python::attach(|py| py.detach(move || drop(value)));
}

/// Runs the Python code of a reduction.
pub fn reducing<T>(body: impl FnOnce() -> T) -> T {
    let outer = REDUCING.replace(true);
    let outcome = body();
    REDUCING.set(outer);
    outcome
}

fn handler_raised() -> bool {
    let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) else { return false };
    RAISED.set(Some(error));
    true
}
