//! Reductions and conversions on unaligned little-endian bytes (A1 to A3).

pub use accl_simd::Operands;
use accl_simd::{Lanes, zip};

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
    pub fn apply(self, out: &mut [u8], operands: Operands<'_>) {
        macro_rules! each {
            ($type:ty, |$a:ident, $b:ident| $result:expr) => {
                zip(out, operands, |left, right| {
                    let ($a, $b) = (<$type>::from_le_bytes(left), <$type>::from_le_bytes(right));
                    <$type>::to_le_bytes($result)
                })
            };
        }
        // A compiler may swap the sides of a sum, so the NaN that survives is chosen here.
        match (self.function, self.dtype) {
            (Function::Sum, DType::F16) => match self.rounding {
                Rounding::Nearest => accl_simd::add_f16::<false>(out, operands),
                Rounding::Zero => accl_simd::add_f16::<true>(out, operands),
            },
            (Function::Sum, DType::F32) => each!(f32, |a, b| a + if a.is_nan() { 0.0 } else { b }),
            (Function::Sum, DType::F64) => each!(f64, |a, b| a + if a.is_nan() { 0.0 } else { b }),
            (Function::Sum, DType::I32) => each!(i32, |a, b| a.wrapping_add(b)),
            (Function::Sum, DType::I64) => each!(i64, |a, b| a.wrapping_add(b)),
            (Function::Max, DType::F16) => accl_simd::max(Lanes::F16, out, operands),
            (Function::Max, DType::F32) => accl_simd::max(Lanes::F32, out, operands),
            (Function::Max, DType::F64) => accl_simd::max(Lanes::F64, out, operands),
            (Function::Max, DType::I32) => each!(i32, |a, b| a.max(b)),
            (Function::Max, DType::I64) => accl_simd::max(Lanes::I64, out, operands),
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

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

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
