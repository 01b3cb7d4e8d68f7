//! A call's buffers, and the arithmetic on places in them.

use std::ops::Range;

use accl_simd::{View, ViewMut};

use crate::arithmetic::{Arithmetic, Operands, Source};
use crate::call::Types;
use crate::element::DType;
use crate::schedule::{Buffer, Landing, Place};

/// A reduction of the caller's own: `out = left ∘ right`, on whole elements.
pub type CustomReduction<'a> = &'a (dyn Fn(&mut [u8], Operands<'_>) + Sync);

/// The caller's buffers, as little-endian bytes of the lengths that the call gives.
#[derive(Default)]
pub struct Buffers<'a> {
    /// What the call reads; empty if it is in place.
    pub input: View<'a>,
    /// The second operand of a combine.
    pub operand: &'a [u8],
    /// What the call writes.
    pub output: ViewMut<'a>,
    /// Replaces the call's function, in a call with no compression.
    pub reduction: Option<CustomReduction<'a>>,
}

impl<'a> Buffers<'a> {
    /// Those of a call with one input and a built-in function.
    pub fn new(input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self { input: input.into(), output: output.into(), ..Self::default() }
    }
}

pub(super) struct Memory<'a> {
    pub input: View<'a>,
    pub operand: &'a [u8],
    pub output: ViewMut<'a>,
    pub scratch: &'a mut [u8],
    pub reduction: Option<CustomReduction<'a>>,
    pub types: Types,
    pub arithmetic: Arithmetic,
    /// Whether copies to the output bypass the cache.
    pub streaming: bool,
}

impl Memory<'_> {
    #[inline]
    pub fn dtype(&self, place: Place) -> DType {
        match place.buffer {
            Buffer::Input => self.types.input,
            Buffer::Operand => self.types.operand,
            Buffer::Output => self.types.output,
            Buffer::Scratch => self.types.wire,
        }
    }

    #[inline]
    pub fn bytes(&self, place: Place, len: usize) -> &[u8] {
        let buffer = match place.buffer {
            Buffer::Input => self.input,
            Buffer::Operand => self.operand.into(),
            Buffer::Output => self.output.view(),
            Buffer::Scratch => View::from(&*self.scratch),
        };
        buffer.get(self.range(place, len))
    }

    #[inline]
    pub fn bytes_mut(&mut self, place: Place, len: usize) -> &mut [u8] {
        let range = self.range(place, len);
        if place.buffer == Buffer::Scratch {
            &mut self.scratch[range]
        } else {
            self.output.reborrow().split(range).1
        }
    }

    pub fn copy(&mut self, from: Place, into: Place, len: usize) {
        let store = self.storer(into);
        if let (out, [Source { bytes: Some(bytes), dtype: source }]) = self.split(into, [from], len) {
            store(out, bytes, source);
        }
    }

    pub fn combine(&mut self, left: Place, right: Place, into: Place, len: usize) {
        let reducer = self.reducer(into);
        let (out, [left, right]) = self.split(into, [left, right], len);
        reducer(out, left, right);
    }

    /// Lands whole elements from the wire, `skip` elements into `landing`.
    #[inline]
    pub fn land(&mut self, landing: &Landing, skip: usize, bytes: &[u8]) {
        let (into, wire) = (landing.into.skip(skip), self.types.wire);
        let len = bytes.len() >> wire.width().trailing_zeros();
        let Some(local) = landing.local else {
            return self.storer(into)(self.bytes_mut(into, len), bytes, wire);
        };
        let reducer = self.reducer(into);
        let received = Source { bytes: Some(bytes), dtype: wire };
        let (out, [local]) = self.split(into, [local.skip(skip)], len);
        if landing.received_first { reducer(out, received, local) } else { reducer(out, local, received) }
    }

    #[inline]
    fn range(&self, place: Place, len: usize) -> Range<usize> {
        let width = self.dtype(place).width();
        place.at * width..(place.at + len) * width
    }

    /// Borrows `into` for writing and `sources` for reading. A source is `into` or lies clear of it.
    #[inline]
    fn split<const N: usize>(
        &mut self,
        into: Place,
        sources: [Place; N],
        len: usize,
    ) -> (&mut [u8], [Source<'_>; N]) {
        let target = self.range(into, len);
        let sources = sources.map(|place| (place, self.dtype(place), self.range(place, len)));
        let (written, other) = match into.buffer {
            Buffer::Scratch => (ViewMut::from(&mut *self.scratch), self.output.view()),
            _ => (self.output.reborrow(), View::from(&*self.scratch)),
        };
        let (before, out, after) = written.split(target.clone());
        let (input, operand) = (self.input, self.operand);
        let sources = sources.map(|(place, dtype, range)| {
            let bytes = match place.buffer {
                _ if place == into => None,
                Buffer::Input => Some(input.get(range)),
                Buffer::Operand => Some(&operand[range]),
                buffer if buffer != into.buffer => Some(other.get(range)),
                _ if place.at < into.at => Some(before.get(range)),
                _ => Some(after.get(range.start - target.end..range.end - target.end)),
            };
            Source { bytes, dtype }
        });
        (out, sources)
    }
}

impl<'a> Memory<'a> {
    #[inline]
    fn storer(&self, into: Place) -> impl Fn(&mut [u8], &[u8], DType) + use<> {
        let (arithmetic, dtype) = (self.arithmetic, self.dtype(into));
        let streaming = self.streaming && into.buffer == Buffer::Output;
        move |out, bytes, source| match streaming && source == dtype {
            true => accl_simd::stream(out, bytes),
            false => arithmetic.convert(out, dtype, bytes, source),
        }
    }

    #[inline]
    fn reducer(&self, into: Place) -> impl Fn(&mut [u8], Source<'_>, Source<'_>) + use<'a> {
        let (arithmetic, dtype, custom) = (self.arithmetic, self.dtype(into), self.reduction);
        move |out, left, right| {
            let operands = match (left.bytes, right.bytes) {
                _ if [dtype, left.dtype, right.dtype] != [arithmetic.dtype; 3] => {
                    return arithmetic.apply_mixed(out, dtype, left, right);
                }
                (Some(left), Some(right)) => Operands::Both(left, right),
                (Some(left), None) => Operands::Left(left),
                (None, right) => Operands::Right(right.expect("no schedule reduces a place with itself")),
            };
            match custom {
                Some(custom) => custom(out, operands),
                None => arithmetic.apply(out, operands),
            }
        }
    }
}
