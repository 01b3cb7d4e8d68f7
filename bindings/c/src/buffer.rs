//! The caller's memory and streams as operands, and memory from the library.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;

use accl_peer::{DType, Input, Layout, Output, SharedBuffer, Source, Target, View, ViewMut};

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
    /// Unless null, `data` holds those of `count` elements that the call uses, until it is over. Nothing
    /// else writes to them meanwhile, or reads those that the call writes.
    #[inline]
    pub unsafe fn memory(data: *const c_void, count: usize, dtype: DType, name: &str) -> Result<Self> {
        Ok(Self { dtype, memory: region(data.cast(), count, dtype.width(), name)?, stream: None })
    }

    /// Fails if this output has a byte in common with `input`. Where `layouts`, of the input and of
    /// the output, have blocks, only those count.
    #[inline]
    pub fn check_apart(&self, input: &Self, layouts: &[Option<Layout>; 2]) -> Result<()> {
        if intersect(&self.span(), &input.span()) { self.check_blocks_apart(input, layouts) } else { Ok(()) }
    }

    #[cold]
    fn check_blocks_apart(&self, input: &Self, [reads, writes]: &[Option<Layout>; 2]) -> Result<()> {
        let mut written = self.blocks(writes.as_ref());
        written.sort_unstable_by_key(|block| block.start);
        // Written blocks that overlap each other are refused later.
        let is_written = |read: &Range<usize>| {
            let next = written.partition_point(|block| block.end <= read.start);
            written.get(next).is_some_and(|block| intersect(block, read))
        };
        if input.blocks(reads.as_ref()).iter().any(is_written) {
            return Err(invalid(
                "the output overlaps an input; a collective with one buffer takes ACCL_IN_PLACE",
            ));
        }
        Ok(())
    }

    /// The addresses of its blocks that are not empty. It reaches to the end of the last.
    fn blocks(&self, layout: Option<&Layout>) -> Vec<Range<usize>> {
        let Some(layout) = layout else { return vec![self.span()] };
        let address = |element: usize| self.span().start + element * self.dtype.width();
        let blocks = (0..layout.ranks()).map(|rank| layout.block(rank)).filter(|(_, len)| *len > 0);
        blocks.map(|(start, len)| address(start)..address(start + len)).collect()
    }

    #[inline]
    fn span(&self) -> Range<usize> {
        let start = self.memory.addr().get();
        start..start + self.memory.len()
    }
}

#[inline]
fn intersect(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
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
            None => Source::View(unsafe { View::from_raw(self.memory) }),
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
            None => Target::View(unsafe { ViewMut::from_raw(self.memory) }),
        }
    }
}
