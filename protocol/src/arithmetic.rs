//! Reductions and conversions on unaligned little-endian bytes (A1 to A3).

pub use accl_simd::Operands;
use accl_simd::zip;

use crate::element::{DType, Function};
use crate::settings::Rounding;

/// Elements converted at a time when the operands of a reduction differ in type.
const BATCH: usize = 1024;

/// One side of a reduction or the source of a copy.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// The elements, or `None` if they are in the destination already.
    pub bytes: Option<&'a [u8]>,
    /// Their type.
    pub dtype: DType,
}

/// How one call computes.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    /// The type that it computes in: f16 as soon as anything is compressed (A2).
    pub dtype: DType,
    /// The reduction.
    pub function: Function,
    /// How results become f16.
    pub rounding: Rounding,
}

impl Arithmetic {
    /// Sets `out` to `left ∘ right`, all in this arithmetic's own type.
    #[inline]
    pub fn apply(self, out: &mut [u8], operands: Operands<'_>) {
        macro_rules! each {
            ($type:ty, $op:expr) => {{
                let op: fn($type, $type) -> $type = $op;
                zip(out, operands, |a, b| {
                    op(<$type>::from_le_bytes(a), <$type>::from_le_bytes(b)).to_le_bytes()
                })
            }};
        }
        // A compiler may swap the sides of a sum, so the NaN that survives is chosen here.
        match (self.function, self.dtype) {
            (Function::Sum, DType::F16) => match self.rounding {
                Rounding::Nearest => accl_simd::add_f16::<false>(out, operands),
                Rounding::Zero => accl_simd::add_f16::<true>(out, operands),
            },
            (Function::Sum, DType::F32) => each!(f32, |a, b| a + if a.is_nan() { 0.0 } else { b }),
            (Function::Sum, DType::F64) => each!(f64, |a, b| a + if a.is_nan() { 0.0 } else { b }),
            (Function::Sum, DType::I32) => each!(i32, i32::wrapping_add),
            (Function::Sum, DType::I64) => each!(i64, i64::wrapping_add),
            (Function::Max, DType::F16) => each!(i16, |a, b| if f16_greater(a, b) { a } else { b }),
            (Function::Max, DType::F32) => each!(f32, |a, b| if a > b { a } else { b }),
            (Function::Max, DType::F64) => each!(f64, |a, b| if a > b { a } else { b }),
            (Function::Max, DType::I32) => each!(i32, Ord::max),
            (Function::Max, DType::I64) => each!(i64, Ord::max),
        }
    }

    /// Sets `out`, of type `dtype`, to `left ∘ right` when some of the three are f32 and the
    /// arithmetic is f16.
    pub fn apply_mixed(self, out: &mut [u8], dtype: DType, left: Source<'_>, right: Source<'_>) {
        let (mut a, mut b) = ([0; BATCH * 2], [0; BATCH * 2]);
        for (index, out) in out.chunks_mut(BATCH * dtype.width()).enumerate() {
            let len = out.len() / dtype.width();
            let (a, b) = (&mut a[..len * 2], &mut b[..len * 2]);
            for (side, halves) in [(left, &mut *a), (right, &mut *b)] {
                let width = side.dtype.width();
                let bytes = side.bytes.map_or(&*out, |bytes| &bytes[index * BATCH * width..][..len * width]);
                self.convert(halves, DType::F16, bytes, side.dtype);
            }
            self.apply(a, Operands::Right(b));
            self.convert(out, dtype, a, DType::F16);
        }
    }

    /// Copies elements, converting between f32 and f16 if the types differ.
    #[inline]
    pub fn convert(self, out: &mut [u8], to: DType, bytes: &[u8], from: DType) {
        match (to == from, to, self.rounding) {
            (true, ..) => out.copy_from_slice(bytes),
            (_, DType::F16, Rounding::Nearest) => accl_simd::narrow::<false>(out, bytes),
            (_, DType::F16, Rounding::Zero) => accl_simd::narrow::<true>(out, bytes),
            _ => accl_simd::widen(out, bytes),
        }
    }
}

/// `a > b` on the bits of two f16 values, in integer operations that vectorise.
#[inline(always)]
fn f16_greater(a: i16, b: i16) -> bool {
    const INFINITY: i16 = 0x7c00;
    let signed = |bits: i16| ((bits & i16::MAX) ^ (bits >> 15)).wrapping_sub(bits >> 15);
    // A NaN on the left is never greater: a negative one already sorts lowest, and likewise a
    // positive one on the right sorts highest.
    (signed(a) > signed(b)) & (signed(a) <= INFINITY) & (signed(b) >= -INFINITY)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn f16_comparison_agrees_with_floats() {
        let edges = [0u16, 1, 0x3c00, 0x7bff, 0x7c00, 0x7c01, 0x7e00, 0x7fff];
        for a in 0..=u16::MAX {
            for b in edges.into_iter().flat_map(|edge| [edge, edge | 0x8000]) {
                for (a, b) in [(a, b), (b, a)] {
                    let expected = f16::from_bits(a).to_f32() > f16::from_bits(b).to_f32();
                    assert_eq!(f16_greater(a as i16, b as i16), expected, "{a:#x} > {b:#x}");
                }
            }
        }
    }

    /// A3: 2049 lies halfway between two f16 values, 2051 too, and 65535 is past the last one.
    #[test]
    fn rounding_modes_differ() {
        let narrowed = |rounding| {
            let arithmetic = Arithmetic { dtype: DType::F16, function: Function::Sum, rounding };
            let floats = [2049f32, 2051., -2051., 65535., 65536.];
            let mut halves = [f16::ZERO; 5];
            let out = bytemuck::cast_slice_mut(&mut halves);
            arithmetic.convert(out, DType::F16, bytemuck::cast_slice(&floats), DType::F32);
            halves.map(f16::to_f32)
        };
        assert_eq!(narrowed(Rounding::Nearest), [2048., 2052., -2052., f32::INFINITY, f32::INFINITY]);
        assert_eq!(narrowed(Rounding::Zero), [2048., 2050., -2050., 65504., f32::INFINITY]);
    }
}
