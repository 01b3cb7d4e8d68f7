//! Waiting: for requests, and for messages that nobody receives yet.

use std::collections::HashSet;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::Duration;

use accl_peer::{Error, ErrorKind, Request, Status};

use crate::argument::{answer, array, offer, region, required, source};
use crate::buffer::Operand;
use crate::call::Inputs;
use crate::communicator::{accl_comm, communicator};
use crate::error::{Result, accl_error, free, guard, invalid};

/// A call in progress. It advances whether or not anyone waits for it.
pub struct accl_request(pub(crate) Request<Inputs, Operand>);

/// The message of a receive or a probe, and the time that a request took. What does not apply is 0.
#[repr(C)]
#[derive(Default)]
pub struct accl_status {
    /// The sender.
    pub source: c_int,
    /// The send's tag.
    pub tag: u32,
    /// The send's length on the wire.
    pub bytes: usize,
    /// From a request's start to its end.
    pub duration_ns: u64,
}

/// Waits for a request, frees it, sets it to NULL, and returns the call's outcome. `status` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn accl_wait(
    request: Option<&mut Option<Box<accl_request>>>,
    status: Option<&mut MaybeUninit<accl_status>>,
) -> accl_error {
    guard(|| {
        offer(status, required(request.and_then(Option::take), "request")?.finish()?);
        Ok(())
    })
}

/// Waits at most about `timeout_ms`, which may be 0, and says whether `accl_wait` would return at once.
/// The limit takes the place of the rank's timeout, and fails nothing.
#[unsafe(no_mangle)]
pub extern "C" fn accl_wait_for(
    request: Option<&accl_request>,
    timeout_ms: u64,
    over: Option<&mut MaybeUninit<bool>>,
) -> accl_error {
    answer(over, || Ok(required(request, "request")?.0.wait_for(Duration::from_millis(timeout_ms))))
}

/// Takes back a receive that no send has matched, and says in `cancelled`, which may be NULL, whether it
/// did. If so, `accl_wait` returns `ACCL_ERROR_CANCELLED` at once. Otherwise the call goes on. Either way
/// the request remains to be waited for or freed.
#[unsafe(no_mangle)]
pub extern "C" fn accl_cancel(
    request: Option<&accl_request>,
    cancelled: Option<&mut MaybeUninit<bool>>,
) -> accl_error {
    guard(|| {
        offer(cancelled, required(request, "request")?.0.cancel());
        Ok(())
    })
}

/// `accl_wait` for each request that is not NULL, under one deadline. It returns the failure of the first
/// that has one, and takes a cancelled receive for none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_wait_all(requests: *mut *mut accl_request, count: usize) -> accl_error {
    guard(|| {
        let mut seen = HashSet::new();
        // SAFETY: the header asks for an array of `count` requests.
        let listed = unsafe { array(requests, count, "requests") }?;
        if let Some(index) = listed.iter().position(|&request| !request.is_null() && !seen.insert(request)) {
            return Err(invalid(format_args!("request {index} is in the list twice")));
        }
        // SAFETY: as above.
        accl_peer::wait_all(&unsafe { pending(requests, count) }?);
        let mut outcome = Ok(());
        for index in 0..count {
            // SAFETY: as above; each is null or a box from `accl_start`, and none is there twice.
            let request = unsafe { (*requests.add(index).cast::<Option<Box<accl_request>>>()).take() };
            if let Some(request) = request
                && let Err(failed) = request.0.wait()
                && failed.error.kind() != ErrorKind::Cancelled
            {
                outcome = outcome.and(Err(failed.error.into()));
            }
        }
        outcome
    })
}

/// Waits until a request is over, and gives the place of the one that ended first, to pass to `accl_wait`.
/// NULL requests are passed over; if all are, `index` is `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_wait_any(
    requests: *const *mut accl_request,
    count: usize,
    index: Option<&mut MaybeUninit<usize>>,
) -> accl_error {
    // SAFETY: the header asks for an array of `count` requests.
    answer(index, || Ok(accl_peer::wait_any(&unsafe { pending(requests, count) }?).unwrap_or(count)))
}

/// As `accl_wait_any`, but gives the places of all `found` that are over. `indices` has room for `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_wait_some(
    requests: *const *mut accl_request,
    count: usize,
    indices: *mut usize,
    found: Option<&mut MaybeUninit<usize>>,
) -> accl_error {
    // SAFETY: the header asks for two arrays of `count` entries, and no more than that many are over.
    answer(found, || unsafe {
        let room = region(indices.cast(), count, size_of::<usize>(), "indices")?.cast::<u8>();
        let over = accl_peer::wait_some(&pending(requests, count)?);
        room.as_ptr().copy_from(over.as_ptr().cast(), size_of_val(&over[..]));
        Ok(over.len())
    })
}

/// Gives up a request without cancelling it. Its buffers must stay valid until it is over, which
/// `accl_close` ensures; that also reports its failure.
#[unsafe(no_mangle)]
pub extern "C" fn accl_request_free(request: Option<Box<accl_request>>) {
    free(request);
}

/// Waits for a send that a receive from `from` with `tag` would take, and describes it.
#[unsafe(no_mangle)]
pub extern "C" fn accl_probe(
    comm: Option<&accl_comm>,
    from: c_int,
    tag: u32,
    status: Option<&mut MaybeUninit<accl_status>>,
) -> accl_error {
    answer(status, || Ok(communicator(comm)?.probe(source(from)?, tag)?.into()))
}

/// As `accl_probe`, but waits at most about `timeout_ms`, which may be 0. `status` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn accl_probe_for(
    comm: Option<&accl_comm>,
    from: c_int,
    tag: u32,
    timeout_ms: u64,
    found: Option<&mut MaybeUninit<bool>>,
    status: Option<&mut MaybeUninit<accl_status>>,
) -> accl_error {
    answer(found, || {
        let found = communicator(comm)?.probe_for(source(from)?, tag, Duration::from_millis(timeout_ms))?;
        Ok(found.map(|found| offer(status, found.into())).is_some())
    })
}

impl accl_request {
    pub(crate) fn finish(self) -> Result<accl_status> {
        let finished = self.0.wait().map_err(Error::from)?;
        let status = finished.status.map(accl_status::from).unwrap_or_default();
        Ok(accl_status { duration_ns: finished.duration.as_nanos() as u64, ..status })
    }
}

impl From<Status> for accl_status {
    #[inline]
    fn from(status: Status) -> Self {
        Self { source: status.source as c_int, tag: status.tag, bytes: status.bytes, duration_ns: 0 }
    }
}

/// # Safety
///
/// Unless null, `requests` holds `count` entries, each null or a request that lives during `'a`.
unsafe fn pending<'a>(
    requests: *const *mut accl_request,
    count: usize,
) -> Result<Vec<Option<&'a Request<Inputs, Operand>>>> {
    // SAFETY: the caller's promise.
    unsafe {
        Ok(array(requests, count, "requests")?.iter().map(|request| Some(&request.as_ref()?.0)).collect())
    }
}
