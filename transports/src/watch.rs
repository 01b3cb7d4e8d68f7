//! Sleeping until a link has something to do.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use crate::process::Descriptor;

/// Descriptors that can be watched with no allocation.
const INLINE: usize = 64;

/// The events that end one sleep.
///
/// It shares ownership of its descriptors, so a transport may drop them during the sleep.
pub struct Watch {
    sources: SmallVec<[(Arc<dyn AsFd + Send + Sync>, PollFlags); INLINE]>,
    limit: Duration,
}

impl Watch {
    /// A sleep of at most `limit`.
    pub fn new(limit: Duration) -> Self {
        Self { sources: SmallVec::new(), limit }
    }

    /// Ends the sleep when `source` can be read.
    pub fn readable(&mut self, source: &Arc<impl AsFd + Send + Sync + 'static>) {
        self.sources.push((source.clone(), PollFlags::IN));
    }

    /// Ends the sleep when `source` can be written.
    pub fn writable(&mut self, source: &Arc<impl AsFd + Send + Sync + 'static>) {
        self.sources.push((source.clone(), PollFlags::OUT));
    }

    /// Ends the sleep after `limit` at the latest. Zero means that there is work already.
    pub fn at_most(&mut self, limit: Duration) {
        self.limit = self.limit.min(limit);
    }

    /// Sleeps. It may end early, on a signal for example.
    pub fn sleep(self) {
        let mut fds: SmallVec<[PollFd<'_>; INLINE]> =
            self.sources.iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd.as_fd(), *flags)).collect();
        // Whatever made poll fail shows again when the caller tries its links.
        let _ = rustix::event::poll(&mut fds, Timespec::try_from(self.limit).ok().as_ref());
    }
}

/// Lets one thread end another's sleep. It is readable from a ring until it is cleared.
pub struct Bell(Descriptor);

impl Bell {
    /// A bell that has not rung.
    pub fn new() -> io::Result<Arc<Self>> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Arc::new(Self(Descriptor::open(|| Ok(rustix::event::eventfd(0, flags)?))?)))
    }

    /// Wakes whoever watches the bell.
    pub fn ring(&self) {
        // The only failure is a full counter, which is a bell that rings already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Silences the bell, and says whether it had rung.
    pub fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
