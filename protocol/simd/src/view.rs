//! A call's buffer, of which slices are made only where a step reads or writes.
//!
//! Another language's buffer may not be one slice. What lies between its blocks can be unmapped or
//! another call's, and an output that a call only reads can be constant or shared.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

/// Bytes to read.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    bytes: NonNull<[u8]>,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes to read and write.
#[derive(Debug)]
pub struct ViewMut<'a> {
    bytes: NonNull<[u8]>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: each grants no more than the reference that it stands for.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}
// SAFETY: as above.
unsafe impl Send for ViewMut<'_> {}
// SAFETY: as above.
unsafe impl Sync for ViewMut<'_> {}

impl<'a> View<'a> {
    /// # Safety
    ///
    /// Each range that is passed to [`get`](Self::get) is initialised, and stays as it is during `'a`.
    /// A call asks only for the elements that it is defined to read.
    #[inline]
    pub unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self { bytes, borrow: PhantomData }
    }

    /// Its length, gaps included.
    #[inline]
    pub fn size(self) -> usize {
        self.bytes.len()
    }

    /// Where it starts.
    pub fn address(self) -> usize {
        self.bytes.addr().get()
    }

    /// The bytes in `range`. It panics if that is out of bounds.
    #[inline]
    pub fn get(self, range: Range<usize>) -> &'a [u8] {
        // SAFETY: it came from a slice, or was promised to `from_raw`.
        unsafe { part(self.bytes, range).as_ref() }
    }
}

impl<'a> ViewMut<'a> {
    /// # Safety
    ///
    /// As for [`View::from_raw`]. Besides, each range that is asked for writing is initialised and
    /// writable, and nothing else uses it during `'a`. A call asks only for the elements that it is
    /// defined to write.
    #[inline]
    pub unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self { bytes, borrow: PhantomData }
    }

    /// The same bytes, to read.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View { bytes: self.bytes, borrow: PhantomData }
    }

    /// The same bytes, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { bytes: self.bytes, borrow: PhantomData }
    }

    /// The bytes in `range`, and views of those before and after. It panics if that is out of bounds.
    #[inline]
    pub fn split(self, range: Range<usize>) -> (View<'a>, &'a mut [u8], View<'a>) {
        let view = |range| View { bytes: part(self.bytes, range), borrow: PhantomData };
        // SAFETY: it came from a slice, or was promised to `from_raw`. The views lie clear of it.
        let middle = unsafe { part(self.bytes, range.clone()).as_mut() };
        (view(0..range.start), middle, view(range.end..self.bytes.len()))
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes: NonNull::from_ref(bytes), borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for ViewMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { bytes: NonNull::from_mut(bytes), borrow: PhantomData }
    }
}

impl Default for View<'_> {
    #[inline]
    fn default() -> Self {
        <&[u8]>::default().into()
    }
}

impl Default for ViewMut<'_> {
    #[inline]
    fn default() -> Self {
        <&mut [u8]>::default().into()
    }
}

#[inline]
fn part(bytes: NonNull<[u8]>, range: Range<usize>) -> NonNull<[u8]> {
    assert!(range.start <= range.end && range.end <= bytes.len(), "a step reaches beyond its buffer");
    // An offset in bounds would claim that all before it is one allocation.
    let start = bytes.cast::<u8>().as_ptr().wrapping_add(range.start);
    // SAFETY: no buffer wraps round the address space.
    NonNull::slice_from_raw_parts(unsafe { NonNull::new_unchecked(start) }, range.end - range.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Under Miri, a slice of either whole buffer would be an error.
    #[test]
    fn two_views_write_interleaved_blocks() {
        let mut bytes = [1, 2, 3, 4];
        let whole = NonNull::from_mut(&mut bytes[..]);
        // SAFETY: one uses only the even bytes, and the other only the odd ones.
        let [even, odd] = [(); 2].map(|()| unsafe { ViewMut::from_raw(whole) });
        let ((_, first, after), (before, last, _)) = (even.split(0..1), odd.split(3..4));
        first.copy_from_slice(after.get(1..2));
        last.copy_from_slice(before.get(1..2));
        assert_eq!(bytes, [3, 2, 3, 2]);
    }

    #[test]
    #[should_panic(expected = "beyond its buffer")]
    fn a_range_is_checked() {
        View::from(&[0; 4][..]).get(2..5);
    }
}
