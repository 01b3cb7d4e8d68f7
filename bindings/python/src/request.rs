//! Calls that run while the program does something else.

use std::sync::OnceLock;
use std::time::Duration;

use accl_peer::{ErrorKind, Failed, Finished};
use accl_transports::process::Origin;
use parking_lot::RwLock;
use pyo3::prelude::*;

use crate::buffer::Operand;
use crate::call::Inputs;
use crate::error::{ClosedError, raise, seconds};
use crate::wait::{drop_detached, waiting};

type Running = accl_peer::Request<Inputs, Operand>;
type Ended = Result<Finished<Inputs, Operand>, Failed<Inputs, Operand>>;

/// A call in progress. It keeps its buffers alive until it is over, even if it is dropped.
#[pyclass(frozen, module = "accl_peer")]
pub struct Request {
    running: RwLock<Option<Running>>,
    origin: Origin,
    outcome: OnceLock<accl_peer::Result<(Duration, Option<accl_peer::Status>)>>,
}

#[pymethods]
impl Request {
    /// Waits for the call and raises its error, if any. A receive returns its status.
    pub fn wait(&self, py: Python<'_>) -> PyResult<Option<Status>> {
        self.settle(py, Duration::MAX)?;
        let (_, status) = self.outcome.wait().clone().map_err(raise)?;
        Ok(status.map(Status::from))
    }

    /// Says whether the call is over, after waiting up to `timeout` seconds for that.
    #[pyo3(signature = (timeout = 0.0))]
    fn test(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        self.settle(py, seconds(timeout)?)
    }

    /// Takes back a receive that no send has matched, and says whether it did.
    ///
    /// If so, its buffer is untouched and `wait` raises `CancelledError`. Otherwise the call goes on.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.settle_if(py, Running::cancel)?;
        Ok(self.is_cancelled())
    }

    /// The seconds from the call's issue to its end, once `wait` or `test` has seen it succeed.
    #[getter]
    fn duration(&self) -> Option<f64> {
        Some(self.outcome.get()?.as_ref().ok()?.0.as_secs_f64())
    }
}

impl Request {
    /// In a forked child, a thread that is gone may hold the lock.
    fn check_process(&self) -> PyResult<()> {
        if self.origin.is_inherited() {
            return Err(ClosedError::new_err(
                "this request belongs to the process that this one was forked from",
            ));
        }
        Ok(())
    }

    fn is_cancelled(&self) -> bool {
        matches!(self.outcome.get(), Some(Err(error)) if error.kind() == ErrorKind::Cancelled)
    }

    /// Waits at most `limit`, and says whether the call is then over. If so, keeps its outcome.
    fn settle(&self, py: Python<'_>, limit: Duration) -> PyResult<bool> {
        self.settle_if(py, |running| running.wait_for(limit))?;
        Ok(self.outcome.get().is_some())
    }

    /// Keeps the outcome if there is none yet and `ends` says that the call is over.
    fn settle_if(&self, py: Python<'_>, ends: impl FnOnce(&Running) -> bool + Send) -> PyResult<()> {
        self.check_process()?;
        let _buffers = waiting(py, || {
            let guard = self.running.read_recursive();
            if let Some(running) = self.unsettled(&guard)
                && ends(running)
                && let Some(outcome) = running.outcome()
            {
                self.outcome.get_or_init(|| outcome);
            }
            drop(guard);
            self.release()
        })?;
        Ok(())
    }

    fn unsettled<'a>(&self, running: &'a Option<Running>) -> Option<&'a Running> {
        running.as_ref().filter(|_| self.outcome.get().is_none())
    }

    /// Takes the buffers of a settled call, unless another wait still reads it. Every reader ends with this.
    ///
    /// It must not block: that wait may go on for long, or be the one under this thread's signal handler.
    fn release(&self) -> Option<Ended> {
        self.outcome.get()?;
        let running = self.running.try_write()?.take()?;
        Some(running.wait())
    }
}

impl From<Running> for Request {
    fn from(request: Running) -> Self {
        Self { running: RwLock::new(Some(request)), origin: Origin::here(), outcome: OnceLock::new() }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.running.get_mut().take().into_iter().for_each(drop_detached);
    }
}

/// Waits for all of `requests` under one deadline, and returns what their `wait` does, or `None` for one
/// that was cancelled. It raises the failure of the first that has one.
#[pyfunction]
pub fn wait_all(py: Python<'_>, requests: Vec<Py<Request>>) -> PyResult<Vec<Option<Status>>> {
    among(py, &requests, |running| accl_peer::wait_all(running))?;
    let outcome = |request: &Request| {
        request.settle(py, Duration::MAX)?;
        if request.is_cancelled() { Ok(None) } else { request.wait(py) }
    };
    requests.iter().map(Py::get).map(outcome).collect()
}

/// Waits until one of `requests` is over, and returns its place; `None` if there is no request.
#[pyfunction]
pub fn wait_any(py: Python<'_>, requests: Vec<Py<Request>>) -> PyResult<Option<usize>> {
    among(py, &requests, |running| {
        running.iter().position(Option::is_none).or_else(|| accl_peer::wait_any(running))
    })
}

/// Waits until one of `requests` is over, and returns the places of all that are.
#[pyfunction]
pub fn wait_some(py: Python<'_>, requests: Vec<Py<Request>>) -> PyResult<Vec<usize>> {
    among(py, &requests, |running| {
        if running.iter().all(Option::is_some) {
            return accl_peer::wait_some(running);
        }
        (0..running.len()).filter(|&index| running[index].is_none_or(Running::test)).collect()
    })
}

/// Applies `wait` to `requests`, in which those that have been settled are `None`.
fn among<T: Send>(
    py: Python<'_>,
    requests: &[Py<Request>],
    wait: fn(&[Option<&Running>]) -> T,
) -> PyResult<T> {
    requests.iter().try_for_each(|request| request.get().check_process())?;
    let requests = requests.iter().map(Py::get);
    let (result, _buffers) = waiting(py, || {
        let guards = Vec::from_iter(requests.clone().map(|request| request.running.read_recursive()));
        let running = requests.clone().zip(&guards).map(|(request, guard)| request.unsettled(guard));
        let result = wait(&Vec::from_iter(running));
        drop(guards);
        (result, Vec::from_iter(requests.filter_map(Request::release)))
    })?;
    Ok(result)
}

/// The sender of a message, its tag, and its bytes on the wire.
#[pyclass(frozen, get_all, module = "accl_peer")]
pub struct Status {
    source: usize,
    tag: u32,
    nbytes: usize,
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("Status(source={}, tag={}, nbytes={})", self.source, self.tag, self.nbytes)
    }
}

impl From<accl_peer::Status> for Status {
    fn from(status: accl_peer::Status) -> Self {
        Self { source: status.source, tag: status.tag, nbytes: status.bytes }
    }
}
