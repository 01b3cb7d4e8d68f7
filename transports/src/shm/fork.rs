//! The process's buffers that lie in shared memory, and what a `fork` does to them.
//!
//! A child gets each as a private mapping of the same pages, so it can read them, and what it writes stays
//! its own. It also holds a lock on their range of the file. The parent does not reuse a range that is locked.
//! The lock belongs to the child's mappings, so it lasts until the child ends or calls `exec`.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{Mode, OFlags};
use rustix::mm::{MapFlags, ProtFlags};

use super::file::File;
use super::memory::READ_WRITE;

/// By address. A fork waits for this lock, so it misses none.
static BUFFERS: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());

/// Counts the changes to [`BUFFERS`].
static CHANGES: AtomicU64 = AtomicU64::new(0);

struct Buffer {
    file: Arc<File>,
    range: Range<usize>,
    /// Whether a child may have it and hold no lock.
    pinned: bool,
}

/// Lists the buffer at `address`.
///
/// # Safety
///
/// It must be a shared, writable mapping of `range` of `file`, in whole pages, until [`remove`].
pub unsafe fn insert(address: usize, file: Arc<File>, range: Range<usize>) {
    buffers().insert(address, Buffer { file, range, pinned: false });
    CHANGES.fetch_add(1, Ordering::Release);
}

/// Takes a buffer off the list. Says whether its range may be used again once [`is_inherited`] denies it.
pub fn remove(address: usize) -> bool {
    let buffer = buffers().remove(&address);
    CHANGES.fetch_add(1, Ordering::Release);
    buffer.is_some_and(|buffer| !buffer.pinned)
}

/// How many buffers are listed.
pub fn count() -> usize {
    buffers().len()
}

/// Whether a forked child can still read `range` of `file`.
pub fn is_inherited(file: &File, range: &Range<usize>) -> bool {
    lock(file.as_fd(), libc::F_OFD_GETLK, libc::F_WRLCK, range).map_or(true, |held| held != libc::F_UNLCK)
}

/// Freezes the pages of the buffer that holds `offset` of `file`, for a neighbour that may be reading them.
///
/// The buffer keeps its address and its contents. From now on it is private memory.
pub fn detach(file: &Arc<File>, offset: usize) {
    let mut buffers = buffers();
    let holds = |buffer: &Buffer| Arc::ptr_eq(&buffer.file, file) && buffer.range.contains(&offset);
    let Some((&address, buffer)) = buffers.iter().find(|(_, buffer)| holds(buffer)) else { return };
    // SAFETY: the buffer is listed, and stays so while the lock is held.
    if unsafe { make_private(address, file.as_fd(), &buffer.range, READ_WRITE) } {
        buffers.remove(&address);
        CHANGES.fetch_add(1, Ordering::Release);
    }
}

/// A link's copy of the list, for one file, so that a send takes no lock.
#[derive(Default)]
pub struct Lendable {
    changes: u64,
    /// The address of each buffer, in order, and its range of the file.
    buffers: Vec<(usize, Range<usize>)>,
}

impl Lendable {
    /// Where `bytes` is in `file`, if it is.
    #[inline]
    pub fn offset_of(&mut self, file: &Arc<File>, bytes: &[u8]) -> Option<usize> {
        if self.changes != CHANGES.load(Ordering::Acquire) {
            self.refresh(file);
        }
        let address = bytes.as_ptr().addr();
        let before = self.buffers.partition_point(|(start, _)| *start <= address);
        let (start, range) = self.buffers[..before].last()?;
        (address - start + bytes.len() <= range.len()).then(|| range.start + (address - start))
    }

    #[cold]
    fn refresh(&mut self, file: &Arc<File>) {
        self.changes = CHANGES.load(Ordering::Acquire);
        let all = buffers();
        let own = all.iter().filter(|(_, buffer)| Arc::ptr_eq(&buffer.file, file));
        self.buffers.clear();
        self.buffers.extend(own.map(|(&address, buffer)| (address, buffer.range.clone())));
    }
}

/// The buffers during a fork. The parent drops this afterwards.
pub(crate) struct Inheritance {
    buffers: MutexGuard<'static, BTreeMap<usize, Buffer>>,
    /// By the descriptor of a file: the same file opened again, which owns the child's locks.
    reopened: BTreeMap<RawFd, Option<OwnedFd>>,
}

impl Inheritance {
    /// Locks every buffer for the child that is about to be made.
    pub fn prepare() -> Self {
        let (mut buffers, mut reopened) = (buffers(), BTreeMap::new());
        for buffer in buffers.values_mut() {
            let number = buffer.file.as_fd().as_raw_fd();
            let file = reopened.entry(number).or_insert_with(|| reopen(number).ok());
            let locked =
                |file: &OwnedFd| lock(file.as_fd(), libc::F_OFD_SETLK, libc::F_RDLCK, &buffer.range).is_ok();
            buffer.pinned |= !file.as_ref().is_some_and(locked);
        }
        Self { buffers, reopened }
    }

    /// Makes the buffers the child's own. It neither allocates nor frees, and needs the parent's descriptors.
    pub fn in_child(self) {
        let Self { mut buffers, reopened } = self;
        let mut reopened = ManuallyDrop::new(reopened);
        for (&address, Buffer { file, range, .. }) in ManuallyDrop::new(std::mem::take(&mut *buffers)).iter()
        {
            let locked = reopened.get(&file.as_fd().as_raw_fd()).and_then(Option::as_ref);
            // SAFETY: the buffer was listed at the fork, and this is the only thread. If the child can have no
            // copy, a write had better end it than change its parent's data.
            unsafe {
                make_private(address, locked.map_or(file.as_fd(), AsFd::as_fd), range, ProtFlags::READ)
            };
        }
        for file in reopened.values_mut() {
            *file = None;
        }
    }
}

fn buffers() -> MutexGuard<'static, BTreeMap<usize, Buffer>> {
    BUFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn reopen(file: RawFd) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(format!("/proc/thread-self/fd/{file}"), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// Maps `range` of `file` at `address` so that writes go to copies, and says whether it could. If not, the
/// mapping is shared as before, with the protection `otherwise`.
///
/// # Safety
///
/// `address` must be a shared mapping of just that range.
unsafe fn make_private(
    address: usize,
    file: BorrowedFd<'_>,
    range: &Range<usize>,
    otherwise: ProtFlags,
) -> bool {
    let map = |protection, flags| {
        let (start, flags) = (std::ptr::with_exposed_provenance_mut(address), flags | MapFlags::FIXED);
        // SAFETY: the same bytes take the place of those that were there, in one step.
        unsafe { rustix::mm::mmap(start, range.len(), protection, flags, file, range.start as u64) }.is_ok()
    };
    let private = map(READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    if !private {
        // A call that fails may have removed the old mapping.
        map(otherwise, MapFlags::SHARED);
    }
    private
}

/// Sets or tests a lock of the open file, not of the process. Returns the kind that the kernel answers with.
fn lock(file: BorrowedFd<'_>, command: c_int, kind: c_int, range: &Range<usize>) -> io::Result<c_int> {
    // SAFETY: it is made of integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    lock.l_whence = libc::SEEK_SET as _;
    lock.l_start = range.start as _;
    lock.l_len = range.len() as _;
    // SAFETY: both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
