//! The library's errors, as the exceptions of `accl_peer.errors`.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use accl_peer::ErrorKind;
use pyo3::prelude::*;

/// The exception for `error`.
#[cold]
pub fn raise(error: impl Into<accl_peer::Error>) -> PyErr {
    let error = error.into();
    if let Some(refusal) = error.refusal() {
        return RefusedError::new_err((error.to_string(), refusal.fault.to_string(), refusal.safe_count));
    }
    let new = match error.kind() {
        ErrorKind::Config => ConfigError::new_err,
        ErrorKind::Invalid => InvalidError::new_err,
        ErrorKind::TimedOut => TimedOutError::new_err,
        ErrorKind::PeerLost => PeerLostError::new_err,
        ErrorKind::Mismatch => MismatchError::new_err,
        ErrorKind::Protocol => ProtocolError::new_err,
        ErrorKind::Closed => ClosedError::new_err,
        ErrorKind::Cancelled => CancelledError::new_err,
        _ => Error::new_err,
    };
    new(error.to_string())
}

/// The exception for an argument that makes no sense.
#[cold]
pub fn invalid(message: impl Display) -> PyErr {
    InvalidError::new_err(message.to_string())
}

/// The `what` that is called `name`.
pub fn named<T: FromStr + strum::VariantNames>(what: &str, name: &str) -> PyResult<T> {
    name.parse().map_err(|_| invalid(format!("there is no {what} {name:?}; use {}", T::VARIANTS.join(", "))))
}

/// A time limit. One that is too long to represent never ends.
pub fn seconds(seconds: f64) -> PyResult<Duration> {
    match seconds >= 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        false => Err(invalid(format!("a time cannot be {seconds} seconds"))),
    }
}

pyo3::import_exception!(accl_peer.errors, Error);
pyo3::import_exception!(accl_peer.errors, CancelledError);
pyo3::import_exception!(accl_peer.errors, ClosedError);
pyo3::import_exception!(accl_peer.errors, ConfigError);
pyo3::import_exception!(accl_peer.errors, InvalidError);
pyo3::import_exception!(accl_peer.errors, MismatchError);
pyo3::import_exception!(accl_peer.errors, PeerLostError);
pyo3::import_exception!(accl_peer.errors, ProtocolError);
pyo3::import_exception!(accl_peer.errors, RefusedError);
pyo3::import_exception!(accl_peer.errors, TimedOutError);
