//! The library's one error type.

use std::fmt;
use std::sync::Arc;

use accl_protocol::failure::{Cause, Failure};
use accl_protocol::faults::Refusal;
use accl_protocol::links::LinkError;
use accl_transports::StartError;

use crate::cluster::ClusterError;

/// What the library's functions return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in words that name the rank, the call, the step and the peer.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// use accl_peer::ErrorKind;
///
/// let error = world.send([1i32], 5, 0).unwrap_err();
/// assert!(error.to_string().contains("there is no rank 5"));
/// assert_eq!((error.kind(), error.sent_nothing()), (ErrorKind::Invalid, true));
/// # Ok::<(), accl_peer::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    refusal: Option<Refusal>,
    cause: Option<Cause>,
    /// The message of another rank, if that failed first.
    first_cause: Option<String>,
    /// Whether it ended a receive that had taken nothing, and poisoned nothing.
    harmless: bool,
}

/// The kinds of [`Error`].
///
/// Every kind that a call returns, except [`Invalid`](Self::Invalid), poisons its communicator:
/// later calls on it fail at once with the same kind and the first cause. A receive request that is
/// cancelled, or whose sender closes without sending, poisons nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The cluster file or the rank is wrong, or does not suit this host. Nothing was sent.
    Config,
    /// The call's arguments make no sense. Nothing was sent, and the call can be made again.
    Invalid,
    /// The call would lead an FPGA into a fault. Nothing was sent.
    Refused,
    /// A wait reached its deadline, here or on a rank that this call needs.
    TimedOut,
    /// A link ended or lost data, or a rank that this call needs has failed.
    PeerLost,
    /// Ranks disagree on the cluster file or on a call.
    Mismatch,
    /// A peer broke the protocol, or ran further ahead than the stated limit.
    Protocol,
    /// The operating system reported a failure.
    System,
    /// This rank has been closed.
    Closed,
    /// The program ended the wait: see [`interruptible`](crate::interruptible).
    Interrupted,
    /// The program took the receive back: see [`Request::cancel`](crate::Request::cancel).
    Cancelled,
}

impl Error {
    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the work was turned down before anything was sent.
    pub fn sent_nothing(&self) -> bool {
        matches!(self.kind(), ErrorKind::Config | ErrorKind::Invalid | ErrorKind::Refused)
    }

    /// The fault behind [`ErrorKind::Refused`].
    pub fn refusal(&self) -> Option<&Refusal> {
        self.0.refusal.as_ref()
    }

    /// What a peer or a link did, if that is what ended the call.
    pub fn peer_cause(&self) -> Option<&Cause> {
        self.0.cause.as_ref()
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Inner {
            kind,
            message: message.to_string(),
            refusal: None,
            cause: None,
            first_cause: None,
            harmless: false,
        }))
    }

    #[cold]
    pub(crate) fn refused(refusal: Refusal) -> Self {
        let message = format!("refused because of {refusal}");
        Self::new(ErrorKind::Refused, message).with(|inner| inner.refusal = Some(refusal))
    }

    #[cold]
    pub(crate) fn failed(failure: Failure) -> Self {
        let kind = match failure.cause {
            Cause::Link(LinkError::Malformed(_)) => ErrorKind::Protocol,
            Cause::Link(LinkError::Limit(_)) => ErrorKind::System,
            Cause::Link(_) | Cause::Sequence { .. } | Cause::Unordered { .. } | Cause::Torn => {
                ErrorKind::PeerLost
            }
            Cause::Mismatch { .. }
            | Cause::EarlierMismatch { .. }
            | Cause::Tag { .. }
            | Cause::Overlong { .. } => ErrorKind::Mismatch,
            _ => ErrorKind::Protocol,
        };
        Self::new(kind, &failure).with(|inner| inner.cause = Some(failure.cause))
    }

    /// The failure of another rank, as `cause` tells it. `own` is what this rank has seen of it.
    #[cold]
    pub(crate) fn passed_on(kind: ErrorKind, cause: &str, own: Option<Self>) -> Self {
        let error = match own {
            Some(own) => own.and(format_args!("Another rank failed first: {cause}")),
            None => Self::new(kind, format_args!("another rank failed first: {cause}")),
        };
        error.with(|inner| (inner.kind, inner.first_cause) = (kind, Some(cause.into())))
    }

    /// The message of the rank that failed first, or else this one's.
    pub(crate) fn first_cause(&self) -> &str {
        self.0.first_cause.as_ref().unwrap_or(&self.0.message)
    }

    /// Marks it as the end of a receive that had taken nothing, and that poisoned nothing.
    pub(crate) fn harmless(self) -> Self {
        self.with(|inner| inner.harmless = true)
    }

    /// Undoes [`harmless`](Self::harmless).
    pub(crate) fn fatal(self) -> Self {
        self.with(|inner| inner.harmless = false)
    }

    pub(crate) fn is_harmless(&self) -> bool {
        self.0.harmless
    }

    /// The end of a wait for any source that every other rank has left.
    pub(crate) fn deserted() -> Self {
        let message = "every other rank has closed the link, and this rank has sent itself nothing that fits";
        Self::new(ErrorKind::PeerLost, message).with(|inner| inner.cause = Some(LinkError::Closed.into()))
    }

    /// Adds a sentence.
    #[cold]
    pub(crate) fn and(self, sentence: impl fmt::Display) -> Self {
        self.with(|inner| inner.message = format!("{}. {sentence}", inner.message))
    }

    /// Puts `context` before the message.
    #[cold]
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        self.with(|inner| inner.message = format!("{context}: {}", inner.message))
    }

    fn with(mut self, change: impl FnOnce(&mut Inner)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// The same words as `Display`, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<ClusterError> for Error {
    fn from(error: ClusterError) -> Self {
        Self::new(ErrorKind::Config, error)
    }
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        let kind = match error {
            StartError::Unusable { .. } | StartError::NoEndpoints => ErrorKind::Config,
            StartError::Unreached { .. } => ErrorKind::TimedOut,
            _ => ErrorKind::System,
        };
        Self::new(kind, error)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::System, error)
    }
}
