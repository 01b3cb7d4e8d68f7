//! Waiting without the interpreter's lock, until a signal handler raises.

use std::cell::Cell;

use pyo3::prelude::*;

thread_local! {
    /// What a signal handler has raised during this thread's wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `body` while other Python threads run. An exception from a signal handler ends its waits.
#[inline]
pub fn waiting<T: Send>(py: Python<'_>, body: impl FnOnce() -> T + Send) -> PyResult<T> {
    let outcome = py.detach(|| accl_peer::interruptible(handler_raised, body));
    RAISED.take().map_or(Ok(outcome), Err)
}

/// Drops what may take the engine's lock or close the rank.
pub fn drop_detached(value: impl Send) {
    Python::attach(|py| py.detach(move || drop(value)));
}

fn handler_raised() -> bool {
    let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) else { return false };
    RAISED.set(Some(error));
    true
}
