//! What a call can read and write: slices, owned buffers, and streams.

use std::marker::PhantomData;
use std::sync::Arc;

use accl_protocol::element::{DType, Element};
use accl_protocol::machine::{View, ViewMut};

use crate::SharedBuffer;

/// Something that a call can read.
///
/// It must give the same answers for as long as the call runs.
pub trait Input {
    /// The element type, unless there is no input.
    fn dtype(&self) -> Option<DType>;

    /// Where the elements are.
    fn source(&self) -> Source<'_>;

    /// The second operand of a combine.
    fn operand(&self) -> Option<(DType, &[u8])> {
        None
    }
}

/// Something that a call can write.
///
/// It must give the same answers for as long as the call runs.
pub trait Output {
    /// The element type, unless there is no output.
    fn dtype(&self) -> Option<DType>;

    /// Where the elements go.
    fn target(&mut self) -> Target<'_>;
}

/// An [`Output`] whose elements the caller still has after giving it to a blocking call.
#[diagnostic::on_unimplemented(
    message = "a blocking call would fill `{Self}` and then drop it",
    note = "pass the output as `&mut`, or use `start`, which hands it back"
)]
pub trait Borrowed: Output {}

impl<O: Output + ?Sized> Borrowed for &mut O {}
impl<B: AsMut<[u8]> + ?Sized> Borrowed for Untyped<&mut B> {}
impl<T: Element> Borrowed for Streamed<T> {}
impl Borrowed for () {}

/// Where an [`Input`] is.
#[derive(Debug)]
pub enum Source<'a> {
    /// In memory, little-endian, at any alignment.
    Bytes(&'a [u8]),
    /// Likewise, but only the elements that the call reads need be the caller's.
    View(View<'a>),
    /// The next elements written to one of this rank's streams.
    Stream {
        /// The stream.
        id: u8,
        /// How many elements.
        count: usize,
    },
}

/// Where an [`Output`] is.
#[derive(Debug)]
pub enum Target<'a> {
    /// In memory, little-endian, at any alignment.
    Bytes(&'a mut [u8]),
    /// Likewise, but only the elements that the call reads or writes need be the caller's.
    View(ViewMut<'a>),
    /// One of this rank's streams, for its reader.
    Stream {
        /// The stream.
        id: u8,
        /// How many elements.
        count: usize,
    },
}

/// `count` elements of a stream, as an input or an output. See [`Stream`](crate::Stream).
///
/// A call with a stream is eager at any size. In a call with an FPGA, that must hold for every
/// rank: above the eager limit, all ranks must stream or compress.
#[derive(Clone, Copy, Debug)]
pub struct Streamed<T> {
    id: u8,
    count: usize,
    element: PhantomData<T>,
}

impl<T: Element> Streamed<T> {
    /// `count` elements of stream `id`.
    pub fn new(id: u8, count: usize) -> Self {
        Self { id, count, element: PhantomData }
    }
}

impl<T: Element> Input for Streamed<T> {
    fn dtype(&self) -> Option<DType> {
        Some(T::DTYPE)
    }

    fn source(&self) -> Source<'_> {
        Source::Stream { id: self.id, count: self.count }
    }
}

impl<T: Element> Output for Streamed<T> {
    fn dtype(&self) -> Option<DType> {
        Some(T::DTYPE)
    }

    fn target(&mut self) -> Target<'_> {
        Target::Stream { id: self.id, count: self.count }
    }
}

/// Little-endian bytes at any alignment, whose element type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub struct Untyped<B>(pub DType, pub B);

impl<B: AsRef<[u8]>> Input for Untyped<B> {
    fn dtype(&self) -> Option<DType> {
        Some(self.0)
    }

    fn source(&self) -> Source<'_> {
        Source::Bytes(self.1.as_ref())
    }
}

impl<B: AsMut<[u8]>> Output for Untyped<B> {
    fn dtype(&self) -> Option<DType> {
        Some(self.0)
    }

    fn target(&mut self) -> Target<'_> {
        Target::Bytes(self.1.as_mut())
    }
}

/// No buffer: for a rank that is not the root, for example.
impl Input for () {
    fn dtype(&self) -> Option<DType> {
        None
    }

    fn source(&self) -> Source<'_> {
        Source::Bytes(&[])
    }
}

/// No buffer: for a rank that is not the root, for example.
impl Output for () {
    fn dtype(&self) -> Option<DType> {
        None
    }

    fn target(&mut self) -> Target<'_> {
        Target::Bytes(&mut [])
    }
}

/// The two inputs of a combine. The second must be in memory.
impl<L: Input, R: Input> Input for (L, R) {
    fn dtype(&self) -> Option<DType> {
        self.0.dtype()
    }

    fn source(&self) -> Source<'_> {
        self.0.source()
    }

    fn operand(&self) -> Option<(DType, &[u8])> {
        match self.1.source() {
            Source::Bytes(bytes) => Some((self.1.dtype()?, bytes)),
            Source::View(view) => Some((self.1.dtype()?, view.get(0..view.size()))),
            Source::Stream { .. } => None,
        }
    }
}

macro_rules! slices {
    ($([$($extra:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($extra)*> Input for $type {
            #[inline]
            fn dtype(&self) -> Option<DType> {
                Some(T::DTYPE)
            }

            #[inline]
            fn source(&self) -> Source<'_> {
                Source::Bytes(bytemuck::cast_slice(&self[..]))
            }
        }

        impl<T: Element, $($extra)*> Output for $type {
            #[inline]
            fn dtype(&self) -> Option<DType> {
                Some(T::DTYPE)
            }

            #[inline]
            fn target(&mut self) -> Target<'_> {
                Target::Bytes(bytemuck::cast_slice_mut(&mut self[..]))
            }
        }
    )*};
}

slices!([] [T], [const N: usize] [T; N], [] Vec<T>, [] SharedBuffer<T>);

macro_rules! input_pointers {
    ($($pointer:ty),*) => {$(
        impl<I: Input + ?Sized> Input for $pointer {
            #[inline]
            fn dtype(&self) -> Option<DType> {
                I::dtype(self)
            }

            #[inline]
            fn source(&self) -> Source<'_> {
                I::source(self)
            }

            #[inline]
            fn operand(&self) -> Option<(DType, &[u8])> {
                I::operand(self)
            }
        }
    )*};
}

input_pointers!(&I, &mut I, Box<I>, Arc<I>);

macro_rules! output_pointers {
    ($($pointer:ty),*) => {$(
        impl<O: Output + ?Sized> Output for $pointer {
            #[inline]
            fn dtype(&self) -> Option<DType> {
                O::dtype(self)
            }

            #[inline]
            fn target(&mut self) -> Target<'_> {
                O::target(self)
            }
        }
    )*};
}

output_pointers!(&mut O, Box<O>);
