//! Mapped memory, as three types: atomics that any rank may change, bytes that this rank alone writes,
//! and bytes that another rank has handed over.
//!
//! # What is trusted
//!
//! A rank's neighbours hold its file, and are processes of the same user, so no check here could stop one
//! from writing anywhere in it. They are trusted to run this code, which keeps two rules (X6):
//!
//! - A rank writes to another's file only through its rings and its alarm.
//! - A rank does not change bytes that it has handed over until their slot is released. If its call fails
//!   sooner, the buffer moves to other pages, and those that were handed over stay as they are.
//!
//! Every offset and length that comes from a neighbour is checked, and no payload byte is ever used as one.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use super::file::File;
use super::limits;
use super::ring::{Alarm, Ring};
use crate::process::Origin;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A type that is made of atomics alone.
///
/// # Safety
///
/// Any bits must be valid, and all of them may change behind a shared reference.
pub unsafe trait Atomic: Sync {}

// SAFETY: a ring holds only words, and padding that is never read.
unsafe impl<const SLOTS: usize> Atomic for Ring<AtomicU64, SLOTS> {}
// SAFETY: as above.
unsafe impl Atomic for Alarm<AtomicU64> {}

/// Values in a file that several ranks change. It gives the first, or by [`all`](Self::all) each.
pub struct Atomics<T> {
    bytes: Mapping,
    count: usize,
    values: PhantomData<T>,
}

impl<T: Atomic> Atomics<T> {
    /// Maps `count` values, at least one, from `offset`.
    ///
    /// # Safety
    ///
    /// No [`Exclusive`] may cover those bytes.
    pub unsafe fn map(file: &File, offset: usize, count: usize) -> io::Result<Self> {
        assert!(count > 0 && offset.is_multiple_of(align_of::<T>()));
        let bytes = Mapping::shared(file, offset..offset + count * size_of::<T>(), READ_WRITE)?;
        Ok(Self { bytes: bytes.hide_from_children()?, count, values: PhantomData })
    }

    #[inline]
    pub fn all(&self) -> &[T] {
        // SAFETY: `map` has checked the alignment, and `T` allows any bits and shared writes.
        unsafe { std::slice::from_raw_parts(self.bytes.start.cast().as_ptr(), self.count) }
    }
}

impl<T: Atomic> Deref for Atomics<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: as in `all`, and there is at least one.
        unsafe { self.bytes.start.cast().as_ref() }
    }
}

/// Bytes that are written only through this value.
#[derive(Debug)]
pub struct Exclusive(Mapping);

impl Exclusive {
    /// Maps a part of this rank's own file.
    ///
    /// # Safety
    ///
    /// While the value lives, nothing else may write to `range` or discard it.
    pub unsafe fn map(file: &File, range: Range<usize>) -> io::Result<Self> {
        Mapping::shared(file, range, READ_WRITE).map(Self)
    }

    /// `len` zeros, at least one, that no other process can reach.
    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that nothing else uses.
        let start = unsafe { rustix::mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Mapping::new(start, 0, len).map(Self)
    }

    /// See [`Mapping::hide_from_children`].
    pub fn hide_from_children(self) -> io::Result<Self> {
        self.0.hide_from_children().map(Self)
    }

    /// Where it starts. This makes no reference to the bytes.
    #[inline]
    pub fn address(&self) -> usize {
        self.0.start.addr().get()
    }

    #[inline]
    pub fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: only `get_mut` lets the bytes change.
        unsafe { self.0.part(range).as_ref() }
    }

    #[inline]
    pub fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the mapping is writable, and `&mut self` shows that there is no other slice of it.
        unsafe { self.0.part(range).as_mut() }
    }
}

/// A part of another rank's file, for reading.
pub struct Window {
    bytes: Mapping,
    offset: usize,
}

impl Window {
    /// Nothing is written through it, even if it is `writable`.
    pub fn map(file: &File, range: Range<usize>, writable: bool) -> io::Result<Self> {
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        let bytes = Mapping::shared(file, range.clone(), protection)?.hide_from_children()?;
        Ok(Self { bytes, offset: range.start })
    }

    /// The part of the file that it shows.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.bytes.len
    }

    /// As many as it shows of the `len` bytes at `offset` of the file, which must be in [`range`](Self::range).
    ///
    /// # Safety
    ///
    /// A slot must have handed those bytes over, and must not be released while the result lives.
    #[inline]
    pub unsafe fn handed_over(&self, offset: usize, len: usize) -> &[u8] {
        let start = offset.wrapping_sub(self.offset);
        // SAFETY: their owner leaves them alone until then.
        unsafe { self.bytes.part(start..start.saturating_add(len).min(self.bytes.len)).as_ref() }
    }
}

/// A range of addresses, all of which can be touched.
#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// How far `start` is from the start of its page.
    lead: usize,
    /// Set if only that process has it.
    only_in: Option<Origin>,
}

// SAFETY: a mapping belongs to no thread, and gives out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn shared(file: &File, range: Range<usize>, protection: ProtFlags) -> io::Result<Self> {
        if range.is_empty() || range.end > file.len()? {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "shared memory is too short"));
        }
        let (lead, len) = (range.start % page_size(), range.len());
        let offset = (range.start - lead) as u64;
        // SAFETY: the kernel picks an address that nothing else uses.
        let start =
            unsafe { rustix::mm::mmap(null_mut(), lead + len, protection, MapFlags::SHARED, file, offset) };
        Self::new(start, lead, len)
    }

    fn new(mapped: rustix::io::Result<*mut std::ffi::c_void>, lead: usize, len: usize) -> io::Result<Self> {
        let page = mapped.map_err(|errno| limits::cannot_map(len, errno))?.cast::<u8>();
        // `shm::fork` knows buffers by their addresses.
        page.expose_provenance();
        let start = NonNull::new(page.wrapping_add(lead)).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len, lead, only_in: None })
    }

    /// Leaves it out of forked children, which then can neither change it nor keep its memory in use.
    fn hide_from_children(mut self) -> io::Result<Self> {
        // SAFETY: this is the mapping's own range. A child makes no call on the links that it inherits.
        unsafe { rustix::mm::madvise(self.page(), self.lead + self.len, Advice::LinuxDontFork) }?;
        self.only_in = Some(Origin::here());
        Ok(self)
    }

    #[inline]
    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: it is in bounds.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(range.start) }, range.end - range.start)
    }

    fn page(&self) -> *mut std::ffi::c_void {
        self.start.as_ptr().wrapping_sub(self.lead).cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A child may have something else at these addresses.
        if !self.only_in.is_some_and(Origin::is_inherited) {
            // SAFETY: this is the mapping's own range, and every borrow of it has ended.
            let _ = unsafe { rustix::mm::munmap(self.page(), self.lead + self.len) };
        }
    }
}
