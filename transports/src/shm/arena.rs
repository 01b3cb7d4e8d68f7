//! Buffers that the other ranks on this host can read in place, so that sending one copies nothing.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::{fmt, io};

use super::file::File;
use super::memory::Exclusive;
use super::{fork, limits};
use crate::process::Origin;

/// A payload shorter than this is copied even if it could be lent, since a loan must be waited for.
pub const MIN_LOAN: usize = 8192;

/// Each buffer in a file is a mapping, of which Linux allows a process 65,530 by default.
const MAX_SHARED: usize = 16384;

/// A rank's source of such buffers. It takes memory and addresses for each as it is made.
#[derive(Debug)]
pub struct Arena {
    /// Absent if no other process or device reads the buffers.
    shared: Option<Shared>,
    registrar: Option<Arc<dyn Registrar>>,
    origin: Origin,
}

/// Makes an [`Arena`]'s buffers known to a device.
pub trait Registrar: fmt::Debug + Send + Sync {
    /// Takes note of a new buffer. A failure is that of the allocation.
    fn register(&self, bytes: &[u8]) -> io::Result<()>;

    /// Forgets a buffer, registered or not, that is about to be freed.
    fn deregister(&self, bytes: &[u8]);
}

/// Bytes in an [`Arena`], aligned to a page and zero at first.
///
/// A forked child may read, write and drop those that it inherits, with no effect on its parent's.
#[derive(Debug)]
pub struct ArenaBytes {
    memory: ManuallyDrop<Exclusive>,
    len: usize,
    /// Where they are in the arena's file, unless they are private.
    range: Option<Range<usize>>,
    arena: Arc<Arena>,
}

/// The part of a file that buffers come from.
#[derive(Debug)]
struct Shared {
    file: Arc<File>,
    ranges: Mutex<Ranges>,
    /// Whether a buffer may be private where sharing it is of no use, or meets a limit. A device's may not:
    /// before Linux 5.12, a fork can leave the device with other pages than the program.
    optional: bool,
}

#[derive(Debug)]
struct Ranges {
    /// The length of each free range, by its start.
    free: BTreeMap<usize, usize>,
    /// Those of freed buffers that a forked child can still read.
    inherited: Vec<Range<usize>>,
    /// Bytes that are not free.
    taken: usize,
}

impl Arena {
    /// An arena of ordinary memory, for a rank whose buffers nothing else reads.
    pub fn private() -> Arc<Self> {
        Arc::new(Self { shared: None, registrar: None, origin: Origin::here() })
    }

    /// An arena of memory that a device can use.
    pub fn new() -> io::Result<Arc<Self>> {
        Self::with_registrar(None)
    }

    /// The same, which shows each of its buffers to `registrar`.
    pub(crate) fn with_registrar(registrar: Option<Arc<dyn Registrar>>) -> io::Result<Arc<Self>> {
        let shared = Shared::new(Arc::new(File::create()?), 0, false);
        Ok(Arc::new(Self { shared: Some(shared), registrar, origin: Origin::here() }))
    }

    /// An arena in `file` from `start` on, which is a multiple of the page size.
    ///
    /// # Safety
    ///
    /// Nothing else may write to that part of the file, or discard it.
    pub(super) unsafe fn after(file: Arc<File>, start: usize) -> Arc<Self> {
        Arc::new(Self {
            shared: Some(Shared::new(file, start, true)),
            registrar: None,
            origin: Origin::here(),
        })
    }

    /// Takes `len` bytes of memory.
    ///
    /// # Errors
    ///
    /// One that names the limit that was reached.
    pub fn allocate(self: &Arc<Self>, len: usize) -> io::Result<ArenaBytes> {
        if self.origin.is_inherited() {
            return Err(io::Error::other("a forked child cannot take buffers from its parent's rank"));
        } else if len > limits::host_memory() {
            return Err(no_memory(len));
        }
        let shared = self.shared.as_ref().map(|shared| shared.allocate(len)).transpose()?.flatten();
        let (memory, range) = match shared {
            Some((memory, range)) => (memory, Some(range)),
            None => (Exclusive::private(pages(len))?, None),
        };
        let bytes = ArenaBytes { memory: ManuallyDrop::new(memory), len, range, arena: self.clone() };
        if let Some(registrar) = &self.registrar {
            registrar.register(&bytes)?;
        }
        Ok(bytes)
    }
}

impl Deref for ArenaBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.memory.get(0..self.len)
    }
}

impl DerefMut for ArenaBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memory.get_mut(0..self.len)
    }
}

impl Drop for ArenaBytes {
    fn drop(&mut self) {
        let mut reusable = None;
        if self.arena.origin.is_inherited() {
            // The file, the locks and the device are the parent's.
            std::mem::forget(self.arena.clone());
        } else {
            if let Some(registrar) = &self.arena.registrar {
                registrar.deregister(self);
            }
            if self.range.is_some() && fork::remove(self.memory.address()) {
                reusable = self.range.take();
            }
        }
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.memory) };
        if let (Some(shared), Some(range)) = (&self.arena.shared, reusable) {
            shared.give_back(range);
        }
    }
}

impl Shared {
    fn new(file: Arc<File>, start: usize, optional: bool) -> Self {
        let free = BTreeMap::from([(start, isize::MAX as usize - start)]);
        Self { file, ranges: Mutex::new(Ranges { free, inherited: Vec::new(), taken: 0 }), optional }
    }

    /// Maps a free range for `len` bytes. `None` means that private memory should serve.
    fn allocate(&self, len: usize) -> io::Result<Option<(Exclusive, Range<usize>)>> {
        if self.optional && (len < MIN_LOAN || fork::count() >= MAX_SHARED) {
            return Ok(None);
        }
        let range = match self.take(len) {
            Err(error) if self.optional && error.kind() == io::ErrorKind::FileTooLarge => {
                static WARNED: Once = Once::new();
                WARNED
                    .call_once(|| tracing::warn!("a shared buffer will be copied when it is sent: {error}"));
                return Ok(None);
            }
            range => range?,
        };
        // SAFETY: the range was free, and is given back only once this is dropped.
        let mapped = unsafe { Exclusive::map(&self.file, range.clone()) };
        match mapped.and_then(|memory| self.file.commit(range.clone()).map(|()| memory)) {
            Ok(memory) => {
                // SAFETY: it is that mapping, and `ArenaBytes` takes it off the list before dropping it.
                unsafe { fork::insert(memory.address(), self.file.clone(), range.clone()) };
                Ok(Some((memory, range)))
            }
            Err(error) => {
                self.give_back(range);
                Err(error)
            }
        }
    }

    /// Takes the first free range that holds `len` bytes.
    fn take(&self, len: usize) -> io::Result<Range<usize>> {
        let (mut ranges, whole) = (self.ranges(), pages(len));
        for range in std::mem::take(&mut ranges.inherited) {
            ranges.reclaim(&self.file, range);
        }
        let found = ranges.free.iter().find(|(_, room)| **room >= whole);
        // Taking more than the host has would wake its out-of-memory killer.
        let Some((&start, &room)) = found.filter(|_| ranges.taken + whole <= limits::host_memory()) else {
            return Err(no_memory(len));
        };
        self.file.grow(start + whole)?;
        ranges.free.remove(&start);
        if room > whole {
            ranges.free.insert(start + whole, room - whole);
        }
        ranges.taken += whole;
        Ok(start..start + whole)
    }

    fn give_back(&self, range: Range<usize>) {
        self.ranges().reclaim(&self.file, range);
    }

    fn ranges(&self) -> MutexGuard<'_, Ranges> {
        self.ranges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ranges {
    /// Frees `range`, now or when no forked child can read it.
    fn reclaim(&mut self, file: &File, range: Range<usize>) {
        if fork::is_inherited(file, &range) || file.discard(range.clone()).is_err() {
            return self.inherited.push(range);
        }
        self.taken -= range.len();
        let end = range.end + self.free.remove(&range.end).unwrap_or(0);
        let start = match self.free.range(..range.start).next_back() {
            Some((&before, &room)) if before + room == range.start => before,
            _ => range.start,
        };
        self.free.insert(start, end - start);
    }
}

/// `len` rounded up to whole pages, and at least one.
fn pages(len: usize) -> usize {
    len.max(1).next_multiple_of(rustix::param::page_size())
}

fn no_memory(len: usize) -> io::Error {
    io::Error::new(io::ErrorKind::OutOfMemory, format!("this host has no {len} bytes for a buffer"))
}

#[cfg(test)]
mod tests {
    use super::super::memory::Window;
    use super::*;

    #[test]
    fn freed_ranges_merge_and_come_back_as_zeros() {
        let arena = Arena::new().unwrap();
        let mut buffers: Vec<_> = [0, 5000, 100, 70000].map(|len| arena.allocate(len).unwrap()).into();
        buffers.iter_mut().enumerate().for_each(|(index, buffer)| buffer.fill(index as u8));
        assert!(
            buffers.iter().enumerate().all(|(index, buffer)| buffer.iter().all(|&byte| byte == index as u8))
        );
        [2, 0, 1, 0].into_iter().for_each(|index| drop(buffers.remove(index)));
        assert_eq!(arena.shared.as_ref().unwrap().ranges().free.len(), 1);
        assert!(arena.allocate(90000).unwrap().iter().all(|&byte| byte == 0));
        assert_eq!(arena.allocate(usize::MAX).unwrap_err().kind(), io::ErrorKind::OutOfMemory);
    }

    #[test]
    fn what_a_neighbour_reads_of_a_detached_buffer_never_changes() {
        let arena = Arena::new().unwrap();
        let file = &arena.shared.as_ref().unwrap().file;
        let (mut buffer, mut lendable) = (arena.allocate(MIN_LOAN).unwrap(), fork::Lendable::default());
        buffer.fill(1);
        assert_eq!(lendable.offset_of(file, &buffer[7..]), Some(7));
        let window = Window::map(file, 0..MIN_LOAN, false).unwrap();

        fork::detach(file, 7);
        // SAFETY: detached pages stay as they are.
        let lent = unsafe { window.handed_over(0, MIN_LOAN) };
        buffer[1..].fill(2);
        assert_eq!((buffer[0], buffer[1], lendable.offset_of(file, &buffer)), (1, 2, None));
        drop(buffer);
        arena.allocate(MIN_LOAN).unwrap().fill(3);
        assert_eq!(std::hint::black_box(lent), [1; MIN_LOAN]);
    }
}
