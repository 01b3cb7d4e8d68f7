//! Checks and conversions of what C passes in and gets back.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use accl_peer::{ANY_SOURCE, DType};

use crate::error::{Result, accl_error, guard, invalid};

/// As the peer of a receive or a probe, any rank.
pub const ACCL_ANY_SOURCE: c_int = -1;

/// A pointer that may not be null.
#[inline]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format_args!("`{name}` is NULL")))
}

/// Stores what `make` returns. It is not run if there is nowhere to store that.
pub(crate) fn answer<T>(out: Option<&mut MaybeUninit<T>>, make: impl FnOnce() -> Result<T>) -> accl_error {
    guard(|| {
        let out = out.ok_or_else(|| invalid("the pointer for the result is NULL"))?;
        out.write(make()?);
        Ok(())
    })
}

/// Stores a handle to what `make` returns, or null if that is nothing or a failure.
pub(crate) fn create<T, M: Into<Option<T>>>(
    mut out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<M>,
) -> accl_error {
    offer(out.as_deref_mut(), null_mut());
    answer(out, || Ok(make()?.into().map_or(null_mut(), |made| Box::into_raw(Box::new(made)))))
}

/// Stores a result that the caller may decline.
#[inline]
pub(crate) fn offer<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// A number that must fit the library's type for it.
#[inline]
pub(crate) fn number<T: TryFrom<c_int>>(value: c_int, what: &str) -> Result<T> {
    T::try_from(value).map_err(|_| invalid(format_args!("there is no {what} {value}")))
}

/// The sender of a receive or a probe.
#[inline]
pub(crate) fn source(rank: c_int) -> Result<usize> {
    if rank == ACCL_ANY_SOURCE { Ok(ANY_SOURCE) } else { number(rank, "rank") }
}

/// One of the values of the C enumeration `name`.
#[inline]
pub(crate) fn variant<T>(value: c_int, name: &str, from: impl FnOnce(u8) -> Option<T>) -> Result<T> {
    u8::try_from(value).ok().and_then(from).ok_or_else(|| invalid(format_args!("{value} is not an {name}")))
}

#[inline]
pub(crate) fn dtype(value: c_int) -> Result<DType> {
    variant(value, "accl_dtype", DType::from_repr)
}

/// `count` items of `width` bytes at `data`, which may be null if there are none.
#[inline]
pub(crate) fn region(data: *const u8, count: usize, width: usize, name: &str) -> Result<NonNull<[u8]>> {
    let fits = |&bytes: &usize| isize::try_from(bytes).is_ok() && data.addr().checked_add(bytes).is_some();
    let bytes = count.checked_mul(width).filter(fits);
    let bytes = bytes.ok_or_else(|| invalid(format_args!("`{name}` cannot be {count} elements long")))?;
    let start = if bytes == 0 { NonNull::dangling() } else { required(NonNull::new(data.cast_mut()), name)? };
    Ok(NonNull::slice_from_raw_parts(freeze(start), bytes))
}

/// Makes the compiler take whatever `start` reaches as initialised. It costs no instruction.
///
/// C passes outputs that it has never written, and inputs with padding. The hardware has some value for
/// each such byte, and for all that the compiler knows, this code has stored it there. So no optimisation,
/// even across the two languages, sees a slice of uninitialised memory.
#[inline(always)]
fn freeze(start: NonNull<u8>) -> NonNull<u8> {
    #[cfg(not(miri))]
    // SAFETY: it is only a comment.
    unsafe {
        std::arch::asm!("/* {} */", in(reg) start.as_ptr(), options(nostack, preserves_flags));
    }
    start
}

/// The caller's array, which may be null if it is empty.
///
/// # Safety
///
/// Unless null, `data` points to `count` items that stay as they are during `'a`.
pub(crate) unsafe fn array<'a, T>(data: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if region(data.cast(), count, size_of::<T>(), name)?.is_empty() {
        return Ok(&[]);
    } else if !data.is_aligned() {
        return Err(invalid(format_args!("`{name}` is not aligned for its type")));
    }
    // SAFETY: it is aligned, initialised and not null, and the rest is the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(data, count) })
}

/// # Safety
///
/// Unless null, `text` is a C string that stays as it is during `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char, name: &str) -> Result<&'a CStr> {
    let text = required(NonNull::new(text.cast_mut()), name)?;
    // SAFETY: it is not null, and the rest is the caller's promise.
    Ok(unsafe { CStr::from_ptr(text.as_ptr()) })
}

/// Writes `value` as `snprintf` would, and returns its whole length.
///
/// # Safety
///
/// Unless null, `text` has room for `capacity` bytes.
pub(crate) unsafe fn print(value: impl Display, text: *mut c_char, capacity: usize) -> Result<usize> {
    let (text, value) = (region(text.cast(), capacity, 1, "text")?.cast::<u8>(), value.to_string());
    if let Some(room) = capacity.checked_sub(1) {
        let kept = value.len().min(room);
        // SAFETY: the caller's promise, and `kept` is less than `capacity`.
        unsafe {
            text.as_ptr().copy_from_nonoverlapping(value.as_ptr(), kept);
            text.add(kept).write(0);
        }
    }
    Ok(value.len())
}
