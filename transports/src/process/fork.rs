//! What happens at a `fork`: the child loses the library's descriptors, and can tell what it has inherited.
//!
//! `vfork` and `posix_spawn` run no handlers. Their children lose the descriptors at `exec`.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, PipeReader, PipeWriter};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::shm::Inheritance;

/// How long `fork` waits for the child to let go of the descriptors. Only a debugger makes it take so long.
const RELEASE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// How many forks lie between the process that first used the library and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The library's descriptors in this process. A fork waits for this lock, so it misses none.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        install_handlers();
        Self(generation())
    }

    /// Whether this process is a forked descendant of that one. It costs one load.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != generation()
    }
}

#[inline]
pub(super) fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

/// The descriptors that a child will lose. No thread can fork while this is held.
pub(super) fn registry() -> MutexGuard<'static, BTreeSet<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A descriptor on which every read, write, mapping and socket call fails.
pub(super) fn inert() -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// A fork that is under way.
struct Fork {
    open: MutexGuard<'static, BTreeSet<RawFd>>,
    buffers: Inheritance,
    /// The child closes it once it holds none of the descriptors.
    pipe: Option<(PipeReader, PipeWriter)>,
}

thread_local! {
    /// With no destructor it can be used at any point of a thread's life.
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

/// A `Once` would stay locked in a child that was forked during this. Instead the handlers bear being installed twice.
fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Ordering::Acquire) {
        // SAFETY: the handlers are safe functions, and the C library forgets them if this library is unloaded.
        let result = unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        INSTALLED.fetch_or(result == 0, Ordering::Release);
    }
}

extern "C" fn prepare() {
    let fork = FORK.take().unwrap_or_else(|| {
        let open = registry();
        let buffers = Inheritance::prepare();
        let pipe = if open.is_empty() { None } else { io::pipe().ok() };
        ManuallyDrop::new(Fork { open, buffers, pipe })
    });
    FORK.set(Some(fork));
}

/// Waits for the child, so that a port which the parent closes next is free at once.
extern "C" fn in_parent() {
    let Some(Fork { open, buffers, pipe }) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    // If the fork has failed, the program is about to read why.
    let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
    if let Some((reader, writer)) = pipe {
        drop(writer);
        while poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&RELEASE)) == Err(Errno::INTR) {}
    }
    drop(buffers);
    drop(open);
    // SAFETY: the pointer is to this thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
}

extern "C" fn in_child() {
    let Some(Fork { mut open, buffers, pipe }) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    GENERATION.fetch_add(1, Ordering::Relaxed);
    buffers.in_child();
    // It is leaked, since the allocator's own handler may not have run yet.
    let inherited = ManuallyDrop::new(std::mem::take(&mut *open));
    make_inert(&inherited);
    super::signal::give_back();
    drop(pipe);
}

/// The numbers stay taken, so that code which still holds one cannot reach a file that the child opens.
fn make_inert(descriptors: &BTreeSet<RawFd>) {
    let Some(&first) = descriptors.first() else { return };
    // SAFETY: the descriptor is the library's, and an inherited `Descriptor` never closes its number. This
    // makes room for the inert one in a process that is at its limit.
    unsafe { libc::close(first) };
    let inert = inert().ok();
    let source = inert.as_ref().map(AsRawFd::as_raw_fd);
    for &descriptor in descriptors.iter().filter(|&&descriptor| Some(descriptor) != source) {
        // SAFETY: as above, and this is the only thread.
        unsafe {
            match source {
                Some(source) => libc::dup3(source, descriptor, libc::O_CLOEXEC),
                None => libc::close(descriptor),
            }
        };
    }
    if source == Some(first) {
        let _ = inert.map(IntoRawFd::into_raw_fd);
    }
}
