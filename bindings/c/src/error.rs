//! Error codes, each thread's last failure, and the guard that every exported function runs under.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null;

use accl_peer::cluster::ClusterError;
use accl_peer::{Error, ErrorKind};

/// What a function returns. `accl_last_error` has the message.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum accl_error {
    /// Success.
    ACCL_OK = 0,
    /// The cluster file or the rank is wrong, or does not suit this host. Nothing was sent.
    ACCL_ERROR_CONFIG = 1,
    /// An argument is wrong. Nothing was sent, and the communicator is still usable.
    ACCL_ERROR_INVALID = 2,
    /// The call would lead an FPGA into a fault. Nothing was sent. See `accl_last_refusal`.
    ACCL_ERROR_REFUSED = 3,
    /// A wait reached its deadline.
    ACCL_ERROR_TIMED_OUT = 4,
    /// A link ended, or lost data.
    ACCL_ERROR_PEER_LOST = 5,
    /// Ranks disagree on the cluster file or on a call.
    ACCL_ERROR_MISMATCH = 6,
    /// A peer broke the protocol.
    ACCL_ERROR_PROTOCOL = 7,
    /// The operating system reported a failure.
    ACCL_ERROR_SYSTEM = 8,
    /// This rank has been closed.
    ACCL_ERROR_CLOSED = 9,
    /// A bug in the library. The rank should not be used again.
    ACCL_ERROR_INTERNAL = 10,
    /// The receive was taken back by `accl_cancel`. Its buffer is untouched.
    ACCL_ERROR_CANCELLED = 11,
}

/// Why a call was refused.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct accl_refusal {
    /// The number of the firmware's fault: 1 for F1.
    pub fault: c_int,
    /// The FPGA that would have it.
    pub rank: c_int,
    /// The nearest count at which the call is safe, or 0 if none is known.
    pub safe_count: usize,
}

/// The message of this thread's last failure, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn accl_last_error() -> *const c_char {
    last(|failure| Some(failure.message.as_ptr())).unwrap_or(c"".as_ptr())
}

/// The details of this thread's last failure if that was a refusal, or NULL. Valid as long as the message.
#[unsafe(no_mangle)]
pub extern "C" fn accl_last_refusal() -> *const accl_refusal {
    last(|failure| failure.refusal.as_ref().map(std::ptr::from_ref)).unwrap_or(null())
}

pub(crate) type Result<T> = std::result::Result<T, Box<Failure>>;

pub(crate) struct Failure {
    code: accl_error,
    message: CString,
    refusal: Option<accl_refusal>,
}

/// Runs `body`, and turns its failure or panic into a code.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> accl_error {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let message = format_args!("a bug in accl-peer: {}", text.unwrap_or("it panicked"));
        Err(Failure::new(accl_error::ACCL_ERROR_INTERNAL, message))
    });
    outcome.map_or_else(record, |()| accl_error::ACCL_OK)
}

/// Drops what a handle holds, which may close the rank.
pub(crate) fn free<T>(handle: T) {
    guard(move || {
        drop(handle);
        Ok(())
    });
}

/// A wrong argument.
#[cold]
pub(crate) fn invalid(message: impl Display) -> Box<Failure> {
    Failure::new(accl_error::ACCL_ERROR_INVALID, message)
}

impl Failure {
    fn new(code: accl_error, message: impl Display) -> Box<Self> {
        let message = CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default();
        Box::new(Self { code, message, refusal: None })
    }
}

impl From<Error> for Box<Failure> {
    #[cold]
    fn from(error: Error) -> Self {
        use accl_error::*;
        let code = match error.kind() {
            ErrorKind::Config => ACCL_ERROR_CONFIG,
            ErrorKind::Invalid => ACCL_ERROR_INVALID,
            ErrorKind::Refused => ACCL_ERROR_REFUSED,
            ErrorKind::TimedOut => ACCL_ERROR_TIMED_OUT,
            ErrorKind::PeerLost => ACCL_ERROR_PEER_LOST,
            ErrorKind::Mismatch => ACCL_ERROR_MISMATCH,
            ErrorKind::Protocol => ACCL_ERROR_PROTOCOL,
            ErrorKind::System => ACCL_ERROR_SYSTEM,
            ErrorKind::Closed => ACCL_ERROR_CLOSED,
            ErrorKind::Cancelled => ACCL_ERROR_CANCELLED,
            _ => ACCL_ERROR_INTERNAL,
        };
        let mut failure = Failure::new(code, &error);
        failure.refusal = error.refusal().map(|refusal| accl_refusal {
            fault: refusal.fault.to_string().trim_start_matches('F').parse().unwrap_or(0),
            rank: refusal.rank as c_int,
            safe_count: refusal.safe_count.unwrap_or(0),
        });
        failure
    }
}

impl From<ClusterError> for Box<Failure> {
    fn from(error: ClusterError) -> Self {
        Error::from(error).into()
    }
}

// C++ runs its static destructors after this has gone, hence `try_with`.
thread_local!(static LAST: RefCell<Option<Box<Failure>>> = const { RefCell::new(None) });

#[cold]
fn record(failure: Box<Failure>) -> accl_error {
    let code = failure.code;
    let _ = LAST.try_with(|last| last.replace(Some(failure)));
    code
}

fn last<T>(read: impl FnOnce(&Failure) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| read(last.borrow().as_ref()?)).ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("out of step")), accl_error::ACCL_ERROR_INTERNAL);
        let message = last(|failure| Some(failure.message.clone()));
        assert_eq!(message.as_deref(), Some(c"a bug in accl-peer: out of step"));
    }
}
