//! The one way in which the library comes to own a descriptor.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::process::{Resource, getrlimit};

use super::fork::{self, Origin};

/// The lowest number that is not a standard stream's.
const FIRST_FREE: RawFd = 3;

/// A socket or file of the library's. It never has the number of a standard stream, and in a forked child it is
/// inert: every call on it fails, and it holds nothing open.
#[derive(Debug)]
pub struct Descriptor<T: AsFd = OwnedFd> {
    /// Absent only while it is dropped or converted.
    inner: Option<T>,
    origin: Origin,
}

impl<T: AsFd + From<OwnedFd> + Into<OwnedFd>> Descriptor<T> {
    /// Owns what `open` makes, which must be close-on-exec.
    ///
    /// No thread can fork meanwhile, so `open` must not wait long, nor make or drop another `Descriptor`.
    ///
    /// # Errors
    ///
    /// That of `open`. One for which [`is_out_of_descriptors`] holds names the limit.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let origin = Origin::here();
        let mut registry = fork::registry();
        let placeholders = hold_closed_streams();
        let mut inner = open().map_err(name_limit)?;
        drop(placeholders);
        if inner.as_fd().as_raw_fd() < FIRST_FREE {
            let moved = rustix::io::fcntl_dupfd_cloexec(&inner, FIRST_FREE);
            inner = moved.map_err(|error| name_limit(error.into()))?.into();
        }
        registry.insert(inner.as_fd().as_raw_fd());
        Ok(Self { inner: Some(inner), origin })
    }

    /// Owns a descriptor that is open already. A child that was forked before this call keeps its copy.
    pub fn adopt(inner: T) -> io::Result<Self> {
        Self::open(|| Ok(inner))
    }

    /// The same descriptor as another type.
    pub fn convert<U: AsFd + From<OwnedFd>>(mut self) -> Descriptor<U> {
        Descriptor { inner: self.inner.take().map(|inner| U::from(inner.into())), origin: self.origin }
    }
}

impl<T: AsFd> Descriptor<T> {
    /// Whether this process is a forked child of the one that opened it.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }
}

impl<T: AsFd> Deref for Descriptor<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.inner.as_ref().expect("it is taken only by methods that consume the descriptor")
    }
}

impl<T: AsFd> AsFd for Descriptor<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsFd> Drop for Descriptor<T> {
    fn drop(&mut self) {
        let Some(inner) = self.inner.take() else { return };
        if self.is_inherited() {
            // The child may have closed every descriptor, and given the number to a file of its own.
            return std::mem::forget(inner);
        }
        let mut registry = fork::registry();
        registry.remove(&inner.as_fd().as_raw_fd());
        drop(inner);
    }
}

/// Whether `error` says that this process, or the host, may open no more descriptors. No peer is to blame for that.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
        || error.get_ref().is_some_and(|inner| inner.is::<Limit>())
}

#[derive(Debug, thiserror::Error)]
enum Limit {
    #[error("too many open files: this process has reached its limit of {0} descriptors; raise `ulimit -n`")]
    Process(u64),
    #[error("too many open files: this host has reached its limit on descriptors; raise fs.file-max")]
    Host,
}

fn name_limit(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            io::Error::other(Limit::Process(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)))
        }
        Some(libc::ENFILE) => io::Error::other(Limit::Host),
        _ => error,
    }
}

/// Takes the numbers of closed standard streams, so that what another thread prints cannot reach a new socket.
fn hold_closed_streams() -> Vec<OwnedFd> {
    std::iter::from_fn(|| fork::inert().ok().filter(|placeholder| placeholder.as_raw_fd() < FIRST_FREE))
        .collect()
}
