//! The caller's memory and streams as operands, and memory from the library.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use accl_peer::{DType, Input, Layout, Output, SharedBuffer, Source, Target};

use crate::argument::{array, create, number, region, required};
use crate::communicator::{accl_comm, communicator};
use crate::error::{Result, accl_error, free, invalid};

/// An input or output of a call. Fields that are not needed are zero.
#[repr(C)]
pub struct accl_buffer {
    /// The elements, at any alignment. It may be NULL if this rank's call touches none of them.
    pub data: *const c_void,
    /// How many elements there are, if the library is to check that they are enough.
    pub length: usize,
    /// An `accl_dtype`, if it is not the call's. Only f16 and f32 can be mixed.
    pub dtype: c_int,
    /// Whether it is this rank's stream `stream_id`, and not `data`.
    pub streamed: bool,
    /// See `streamed`.
    pub stream_id: c_int,
    /// Where the blocks differ in length: the elements in each rank's.
    pub counts: *const usize,
    /// The element at which each of those starts. With NULL they follow one another.
    pub displacements: *const usize,
}

/// Memory that the ranks on this host read in place.
pub struct accl_shared(SharedBuffer<u8>);

/// Allocates `bytes` zeros, aligned for any element, that calls send without a copy. A send from them
/// ends only when the receiver has taken the data.
#[unsafe(no_mangle)]
pub extern "C" fn accl_shared_create(
    comm: Option<&accl_comm>,
    bytes: usize,
    shared: Option<&mut MaybeUninit<*mut accl_shared>>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> accl_error {
    create(shared, || {
        let data = required(data, "data")?;
        let mut shared = accl_shared(communicator(comm)?.shared_buffer(bytes)?);
        data.write(shared.0.as_mut_ptr().cast());
        Ok(shared)
    })
}

/// Frees the memory, which no call may still be using.
#[unsafe(no_mangle)]
pub extern "C" fn accl_shared_free(shared: Option<Box<accl_shared>>) {
    free(shared);
}

/// A buffer that has been checked, with the length that its call needs.
pub(crate) struct Operand {
    dtype: DType,
    memory: NonNull<[u8]>,
    stream: Option<(u8, usize)>,
}

// SAFETY: whoever makes one promises that the memory is the call's alone, on whichever thread.
unsafe impl Send for Operand {}

impl Operand {
    /// # Safety
    ///
    /// Unless null, `data` holds `count` elements for as long as the operand lives. Nothing else
    /// writes to them meanwhile, or reads them if it is used as an output.
    #[inline]
    pub unsafe fn memory(data: *const c_void, count: usize, dtype: DType, name: &str) -> Result<Self> {
        Ok(Self { dtype, memory: region(data.cast(), count, dtype.width(), name)?, stream: None })
    }

    /// Fails if this output has a byte in common with `input`.
    #[inline]
    pub fn check_apart(&self, input: &Self) -> Result<()> {
        let [(start, end), (other_start, other_end)] = [self.memory, input.memory]
            .map(|memory| (memory.addr().get(), memory.addr().get() + memory.len()));
        if start.max(other_start) < end.min(other_end) {
            return Err(invalid(
                "the output overlaps an input; a collective with one buffer takes ACCL_IN_PLACE",
            ));
        }
        Ok(())
    }
}

impl accl_buffer {
    /// The first `count` elements.
    ///
    /// # Safety
    ///
    /// As for [`Operand::memory`].
    #[inline(always)]
    pub(crate) unsafe fn operand(&self, count: usize, dtype: DType, name: &str) -> Result<Operand> {
        if self.streamed {
            let stream = Some((number(self.stream_id, "stream")?, count));
            return Ok(Operand { dtype, memory: NonNull::from_ref(&[]), stream });
        } else if (1..count).contains(&self.length) {
            return Err(invalid(format_args!(
                "`{name}` holds {} elements, but the call needs {count}",
                self.length
            )));
        }
        // SAFETY: the caller's promise.
        unsafe { Operand::memory(self.data, count, dtype, name) }
    }

    /// # Safety
    ///
    /// Unless null, `counts` and `displacements` have an entry for each of the `ranks`.
    pub(crate) unsafe fn layout(&self, ranks: usize) -> Result<Layout> {
        // SAFETY: the caller's promise.
        let read = |entries, name| unsafe { array(entries, ranks, name) };
        let counts = read(self.counts, "counts")?;
        if self.displacements.is_null() {
            return Ok(Layout::packed(counts));
        }
        let starts = read(self.displacements, "displacements")?;
        Ok(Layout::placed(starts.iter().copied().zip(counts.iter().copied())))
    }
}

impl Input for Operand {
    #[inline]
    fn dtype(&self) -> Option<DType> {
        Some(self.dtype)
    }

    #[inline]
    fn source(&self) -> Source<'_> {
        match self.stream {
            Some((id, count)) => Source::Stream { id, count },
            // SAFETY: promised when it was made.
            None => Source::Bytes(unsafe { self.memory.as_ref() }),
        }
    }
}

impl Output for Operand {
    #[inline]
    fn dtype(&self) -> Option<DType> {
        Some(self.dtype)
    }

    #[inline]
    fn target(&mut self) -> Target<'_> {
        match self.stream {
            Some((id, count)) => Target::Stream { id, count },
            // SAFETY: promised when it was made.
            None => Target::Bytes(unsafe { self.memory.as_mut() }),
        }
    }
}
