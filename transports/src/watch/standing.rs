//! Descriptors that stay with the kernel from one sleep to the next.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use crate::process::Descriptor;

/// The most events read at once.
const EVENTS: usize = 64;

/// An epoll set in which each descriptor fires once. A sleep therefore costs a system call only for those that
/// are new or have fired, and one that is no longer wanted need not be taken out: it can end one sleep early.
pub(super) struct Standing {
    epoll: Descriptor,
    /// By descriptor number.
    entries: Vec<Entry>,
}

#[derive(Clone)]
struct Entry {
    /// Tells a descriptor from a later one of the same number, and does not keep it open.
    owner: Option<Weak<dyn AsFd + Send + Sync>>,
    armed: EventFlags,
}

impl Standing {
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: new_epoll()?, entries: Vec::new() })
    }

    /// Makes the set readable once `source` has any of `events`.
    pub fn arm(
        &mut self,
        source: &Arc<impl AsFd + Send + Sync + 'static>,
        events: EventFlags,
    ) -> io::Result<()> {
        let number = source.as_fd().as_raw_fd() as usize;
        if number >= self.entries.len() {
            self.entries.resize(number + 1, Entry { owner: None, armed: EventFlags::empty() });
        }
        let entry = &mut self.entries[number];
        let is_known =
            entry.owner.as_ref().is_some_and(|owner| std::ptr::addr_eq(owner.as_ptr(), Arc::as_ptr(source)));
        let armed = if is_known { entry.armed } else { EventFlags::empty() };
        if armed.contains(events) {
            return Ok(());
        }
        let (data, flags) = (EventData::new_u64(number as u64), armed | events | EventFlags::ONESHOT);
        match epoll::modify(&self.epoll, source, data, flags) {
            Err(Errno::NOENT) => epoll::add(&self.epoll, source, data, flags),
            other => other,
        }?;
        *entry = Entry { owner: Some(Arc::downgrade(source) as Weak<_>), armed: armed | events };
        Ok(())
    }

    /// Notes which descriptors have fired.
    pub fn collect(&mut self) {
        let mut space = [MaybeUninit::uninit(); EVENTS];
        while let Ok((events, room)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) {
            for event in events {
                self.entries[event.data.u64() as usize].armed = EventFlags::empty();
            }
            if !room.is_empty() {
                break;
            }
        }
    }
}

impl AsFd for Standing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

pub(super) fn new_epoll() -> io::Result<Descriptor> {
    Descriptor::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?))
}
