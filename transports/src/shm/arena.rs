//! Buffers that the other ranks on this host can read in place, so that sending one copies nothing.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{fmt, io};

use rustix::fs::FallocateFlags;

use super::memory::{self, Mapping};

/// A rank's memory for such buffers. It is as large as the host's, and sparse.
#[derive(Debug)]
pub struct Arena {
    file: OwnedFd,
    /// Made on first use, so that a rank with no such buffers needs no address space for them.
    mapping: OnceLock<Mapping>,
    /// The length of each free range, by its start.
    free: Mutex<BTreeMap<usize, usize>>,
    registrar: Option<Arc<dyn Registrar>>,
}

/// Makes an [`Arena`]'s buffers known to a device.
pub trait Registrar: fmt::Debug + Send + Sync {
    /// Takes note of a new buffer. A failure is that of the allocation.
    fn register(&self, bytes: &[u8]) -> io::Result<()>;

    /// Forgets a buffer, registered or not, that is about to be freed.
    fn deregister(&self, bytes: &[u8]);
}

/// Bytes in an [`Arena`], aligned to a page and zero at first.
#[derive(Debug)]
pub struct ArenaBytes {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

impl Arena {
    /// An empty arena.
    pub fn new() -> io::Result<Arc<Self>> {
        Self::with_registrar(None)
    }

    /// An empty arena that shows each of its buffers to `registrar`.
    pub(crate) fn with_registrar(registrar: Option<Arc<dyn Registrar>>) -> io::Result<Arc<Self>> {
        let host = rustix::system::sysinfo();
        let len = pages(host.totalram as usize * host.mem_unit as usize);
        let file = memory::create("accl-peer buffers", len)?;
        Ok(Arc::new(Self {
            file,
            mapping: OnceLock::new(),
            free: Mutex::new(BTreeMap::from([(0, len)])),
            registrar,
        }))
    }

    /// Takes `len` bytes of memory.
    pub fn allocate(self: &Arc<Self>, len: usize) -> io::Result<ArenaBytes> {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        if self.mapping.get().is_none() {
            _ = self.mapping.set(Mapping::new(self.file.as_fd(), true)?);
        }
        let too_large = || {
            io::Error::new(io::ErrorKind::OutOfMemory, format!("this host has no {len} bytes for a buffer"))
        };
        let (&offset, &room) = free.iter().find(|(_, room)| **room >= len).ok_or_else(too_large)?;
        // Taking the pages now turns a shortage into an error, and not a signal at first touch.
        rustix::fs::fallocate(&self.file, FallocateFlags::empty(), offset as u64, pages(len) as u64)?;
        free.remove(&offset);
        free.extend((room > pages(len)).then(|| (offset + pages(len), room - pages(len))));
        drop(free);
        let bytes = ArenaBytes { arena: self.clone(), offset, len };
        self.registrar.iter().try_for_each(|registrar| registrar.register(&bytes))?;
        Ok(bytes)
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Where `bytes` is in the arena, if it is.
    #[inline]
    pub(super) fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        self.mapping.get()?.offset_of(bytes)
    }
}

impl ArenaBytes {
    #[inline]
    fn pointer(&self) -> *mut u8 {
        self.arena.mapping.get().expect("allocation maps the arena").pointer(self.offset).as_ptr()
    }
}

impl Deref for ArenaBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is this value's alone, and other processes map it read-only.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.len) }
    }
}

impl DerefMut for ArenaBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Other processes read it only during a call, which borrows or owns it.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.len) }
    }
}

impl Drop for ArenaBytes {
    fn drop(&mut self) {
        self.arena.registrar.iter().for_each(|registrar| registrar.deregister(self));
        let (mut start, mut len) = (self.offset, pages(self.len));
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if rustix::fs::fallocate(&self.arena.file, punch, start as u64, len as u64).is_err() {
            // The range still holds old bytes, so it is not used again.
            return;
        }
        let mut free = self.arena.free.lock().unwrap_or_else(PoisonError::into_inner);
        len += free.remove(&(start + len)).unwrap_or(0);
        if let Some((&before, &room)) =
            free.range(..start).next_back().filter(|(at, room)| *at + *room == start)
        {
            (start, len) = (before, room + len);
        }
        free.insert(start, len);
    }
}

/// `len` rounded up to whole pages, and at least one.
fn pages(len: usize) -> usize {
    len.max(1).next_multiple_of(rustix::param::page_size())
}

#[cfg(test)]
mod tests {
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
        assert_eq!(arena.free.lock().unwrap().len(), 1);
        assert!(arena.allocate(90000).unwrap().iter().all(|&byte| byte == 0));
        assert_eq!(arena.allocate(usize::MAX).unwrap_err().kind(), io::ErrorKind::OutOfMemory);
    }
}
