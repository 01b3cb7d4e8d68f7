//! Memory that several processes map. It has no name, so only a process that is handed its
//! descriptor can open it, and it is gone when the last of them ends.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use super::ring::{Alarm, Ring};

/// Creates `len` bytes of zeros, which take memory only as they are touched.
pub fn create(name: &str, len: usize) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A type that is made of atomics alone, so that any bits are valid and other processes may change them.
///
/// # Safety
///
/// That must be so.
pub unsafe trait Atomics {}

// SAFETY: a ring holds only words, and padding.
unsafe impl<const SLOTS: usize> Atomics for Ring<AtomicU64, SLOTS> {}
// SAFETY: an alarm holds only a word, and padding.
unsafe impl Atomics for Alarm<AtomicU64> {}

/// The whole of such memory, mapped.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and its methods keep Rust's rules for sharing.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: BorrowedFd<'_>, writable: bool) -> io::Result<Self> {
        // Touching a part that had been cut off would end the process.
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("shared memory is not sealed"));
        }
        let len = rustix::fs::fstat(file)?.st_size as usize;
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an address that nothing else uses.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), len, protection, flags, file.as_fd(), 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Where `bytes` starts, if all of it is in here.
    #[inline]
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().wrapping_sub(self.start.addr().get());
        self.holds(offset, bytes.len()).then_some(offset)
    }

    #[inline]
    pub fn holds(&self, offset: usize, len: usize) -> bool {
        offset <= self.len && len <= self.len - offset
    }

    /// The atomics at `offset` of a writable mapping.
    #[inline]
    pub fn atomics<T: Atomics>(&self, offset: usize) -> &T {
        assert!(self.holds(offset, size_of::<T>()) && offset.is_multiple_of(align_of::<T>()));
        // SAFETY: it is in bounds and aligned, and `T` allows any bits and shared writes.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    /// Bytes that another process has handed over through a ring.
    #[inline]
    pub fn handed_over(&self, offset: usize, len: usize) -> &[u8] {
        assert!(self.holds(offset, len));
        // SAFETY: it is in bounds, and the sender leaves the bytes alone until their slot is released.
        // If it recalls them sooner, the receiver fails the call and discards what it made of them.
        unsafe { std::slice::from_raw_parts(self.start.add(offset).as_ptr(), len) }
    }

    /// Bytes of a writable mapping, clear of its atomics, that no other process has been handed.
    #[inline]
    pub fn vacant(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(self.holds(offset, len));
        // SAFETY: it is in bounds, and `&mut self` shows that this process holds no other slice of it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset).as_ptr(), len) }
    }

    /// The address of `offset`, for the one owner of what is there.
    pub fn pointer(&self, offset: usize) -> NonNull<u8> {
        assert!(offset <= self.len);
        // SAFETY: it is in bounds.
        unsafe { self.start.add(offset) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping's own range, and every borrow of it has ended.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
