//! Sleeping until a link has something to do.

mod quiet;
mod standing;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

pub(crate) use self::quiet::Quiet;
use self::standing::Standing;
use crate::process::Descriptor;

/// Up to this many descriptors are cheaper to list for each sleep than to keep in an epoll set.
const FEW: usize = 16;

/// The events that end one sleep. A transport may drop its descriptors during the sleep.
pub struct Watch {
    listed: SmallVec<[(Arc<dyn AsFd + Send + Sync>, PollFlags); FEW]>,
    /// The others, once the watch has been renewed and has had more than a few.
    standing: Option<Standing>,
    is_renewed: bool,
    limit: Duration,
}

impl Watch {
    /// A sleep of at most `limit`.
    pub fn new(limit: Duration) -> Self {
        Self { listed: SmallVec::new(), standing: None, is_renewed: false, limit }
    }

    /// Begins another sleep of at most `limit`, for which the events must be named again. The kernel is told
    /// only of those that differ, so a watch that is kept costs no more among many ranks than among few.
    pub fn renew(&mut self, limit: Duration) {
        self.listed.clear();
        self.is_renewed = true;
        self.limit = limit;
    }

    /// Ends the sleep when `source` can be read.
    pub fn readable(&mut self, source: &Arc<impl AsFd + Send + Sync + 'static>) {
        if !self.stands(source, EventFlags::IN) {
            self.listed.push((source.clone(), PollFlags::IN));
        }
    }

    /// Ends the sleep when `source` can be written.
    pub fn writable(&mut self, source: &Arc<impl AsFd + Send + Sync + 'static>) {
        if !self.stands(source, EventFlags::OUT) {
            self.listed.push((source.clone(), PollFlags::OUT));
        }
    }

    /// Ends the sleep after `limit` at the latest. Zero means that there is work already.
    pub fn at_most(&mut self, limit: Duration) {
        self.limit = self.limit.min(limit);
    }

    /// Sleeps. It may end early, on a signal for example.
    pub fn sleep(&mut self) {
        let listed = self.listed.iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd.as_fd(), *flags));
        let standing = self.standing.iter().map(|set| PollFd::new(set, PollFlags::IN));
        let mut fds: SmallVec<[PollFd<'_>; FEW + 1]> = standing.chain(listed).collect();
        // Whatever made poll fail shows again when the caller tries its links.
        let _ = rustix::event::poll(&mut fds, Timespec::try_from(self.limit).ok().as_ref());
        let has_fired = fds.first().is_some_and(|first| !first.revents().is_empty());
        drop(fds);
        if let Some(set) = self.standing.as_mut().filter(|_| has_fired) {
            set.collect();
        }
        self.listed.clear();
    }

    /// Puts `source` in the standing set if it belongs there. If that fails, the list still serves.
    fn stands(&mut self, source: &Arc<impl AsFd + Send + Sync + 'static>, events: EventFlags) -> bool {
        if self.is_renewed && self.listed.len() == FEW && self.standing.is_none() {
            self.standing = Standing::new().ok();
        }
        self.standing.as_mut().is_some_and(|set| set.arm(source, events).is_ok())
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

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    const LONG: Duration = Duration::from_secs(20);
    const SHORT: Duration = Duration::from_millis(20);

    fn sleep(watch: &mut Watch, bells: &[Arc<Bell>], limit: Duration) -> Duration {
        watch.renew(limit);
        bells.iter().for_each(|bell| watch.readable(bell));
        let start = Instant::now();
        watch.sleep();
        start.elapsed()
    }

    #[test]
    fn a_renewed_watch_lists_nothing_and_misses_nothing() {
        let mut bells: Vec<_> = (0..100).map(|_| Bell::new().unwrap()).collect();
        let watch = &mut Watch::new(LONG);
        assert!(sleep(watch, &bells, SHORT) >= SHORT);
        for index in [0, 50, 50, 99] {
            bells[index].ring();
            // It ends sleeps for as long as it is readable.
            assert!(sleep(watch, &bells, LONG) < LONG && sleep(watch, &bells, LONG) < LONG);
            // The next one probably gets the same number.
            drop(bells.remove(index));
            bells.push(Bell::new().unwrap());
            assert!(sleep(watch, &bells, SHORT) >= SHORT);
        }
        watch.renew(LONG);
        bells.iter().for_each(|bell| watch.readable(bell));
        assert!(watch.listed.is_empty());
    }

    #[test]
    fn a_descriptor_that_is_no_longer_wanted_ends_one_sleep_at_most() {
        let bells: Vec<_> = (0..40).map(|_| Bell::new().unwrap()).collect();
        let watch = &mut Watch::new(LONG);
        sleep(watch, &bells, Duration::ZERO);
        bells[39].ring();
        sleep(watch, &bells[..39], SHORT);
        assert!(sleep(watch, &bells[..39], SHORT) >= SHORT);
    }
}
