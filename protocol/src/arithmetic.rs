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
        macro_rules! integers {
            ($type:ty) => {
                match self.function {
                    Function::Max => each!($type, |a, b| a.max(b)),
                    Function::Min => each!($type, |a, b| a.min(b)),
                    Function::Product => each!($type, |a, b| a.wrapping_mul(b)),
                    _ => each!($type, |a, b| a.wrapping_add(b)),
                }
            };
        }
        // A compiler may swap the sides of a sum or product, so the NaN that survives is chosen here.
        macro_rules! floats {
            ($type:ty) => {
                match self.function {
                    Function::Product => each!($type, |a, b| a * if a.is_nan() { 1.0 } else { b }),
                    _ => each!($type, |a, b| a + if a.is_nan() { 0.0 } else { b }),
                }
            };
        }
        let lanes = match self.dtype {
            DType::F16 => Some(Lanes::F16),
            DType::Bf16 => Some(Lanes::Bf16),
            DType::F32 => Some(Lanes::F32),
            DType::F64 => Some(Lanes::F64),
            DType::I64 => Some(Lanes::I64),
            DType::U64 => Some(Lanes::U64),
            _ => None,
        };
        match (self.function, lanes, self.dtype, self.rounding) {
            (Function::Max, Some(lanes), ..) => accl_simd::extreme::<true>(lanes, out, operands),
            (Function::Min, Some(lanes), ..) => accl_simd::extreme::<false>(lanes, out, operands),
            (Function::Product, _, DType::F16, Rounding::Nearest) => {
                accl_simd::compute_f16::<true, false>(out, operands)
            }
            (Function::Product, _, DType::F16, Rounding::Zero) => {
                accl_simd::compute_f16::<true, true>(out, operands)
            }
            (.., DType::F16, Rounding::Nearest) => accl_simd::compute_f16::<false, false>(out, operands),
            (.., DType::F16, Rounding::Zero) => accl_simd::compute_f16::<false, true>(out, operands),
            (Function::Product, _, DType::Bf16, _) => accl_simd::compute_bf16::<true>(out, operands),
            (.., DType::Bf16, _) => accl_simd::compute_bf16::<false>(out, operands),
            (.., DType::F32, _) => floats!(f32),
            (.., DType::F64, _) => floats!(f64),
            (.., DType::I8, _) => integers!(i8),
            (.., DType::U8, _) => integers!(u8),
            (.., DType::I32, _) => integers!(i32),
            (.., DType::U32, _) => integers!(u32),
            (.., DType::I64, _) => integers!(i64),
            (.., DType::U64, _) => integers!(u64),
        }
    }

    /// Sets `out`, of type `dtype`, to `left ∘ right` when some of the three are f32 and the
    /// arithmetic is f16.
    pub(crate) fn apply_mixed(self, out: &mut [u8], dtype: DType, left: Source<'_>, right: Source<'_>) {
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
    use std::convert::identity;

    use super::*;
    use crate::element::{Element, bf16, f16};

    /// Every built-in function on every type, past a whole vector, against scalar arithmetic.
    #[test]
    fn functions_agree_with_scalar_arithmetic() {
        macro_rules! check {
            ($($type:ty: $value:expr, $sum:expr, $product:expr;)*) => {$({
                let mut rng = fastrand::Rng::with_seed(1);
                let [left, right]: [Vec<$type>; 2] = [(); 2].map(|()| (0..101).map(|_| $value(rng.i64(..))).collect());
                let functions: [(Function, fn($type, $type) -> $type); 4] = [
                    (Function::Sum, $sum),
                    (Function::Product, $product),
                    (Function::Max, |a, b| if a > b { a } else { b }),
                    (Function::Min, |a, b| if a < b { a } else { b }),
                ];
                for (function, scalar) in functions {
                    let arithmetic = Arithmetic { dtype: <$type>::DTYPE, function, rounding: Rounding::Nearest };
                    let mut out = left.clone();
                    arithmetic.apply(bytemuck::cast_slice_mut(&mut out), Operands::Right(bytemuck::cast_slice(&right)));
                    let expected: Vec<$type> = left.iter().zip(&right).map(|(a, b)| scalar(*a, *b)).collect();
                    assert_eq!(out, expected, "{function} of {}", arithmetic.dtype);
                }
            })*};
        }
        let real = |n: i64| (n % 9000) as f32 / 97.0;
        check! {
            f16: |n| f16::from_f32(real(n)), |a, b| a + b, |a, b| a * b;
            bf16: |n| bf16::from_f32(real(n)), |a, b| a + b, |a, b| a * b;
            f32: real, |a, b| a + b, |a, b| a * b;
            f64: |n| f64::from(real(n)), |a, b| a + b, |a, b| a * b;
            i8: |n| n as i8, i8::wrapping_add, i8::wrapping_mul;
            u8: |n| n as u8, u8::wrapping_add, u8::wrapping_mul;
            i32: |n| n as i32, i32::wrapping_add, i32::wrapping_mul;
            u32: |n| n as u32, u32::wrapping_add, u32::wrapping_mul;
            i64: identity, i64::wrapping_add, i64::wrapping_mul;
            u64: |n| n as u64, u64::wrapping_add, u64::wrapping_mul;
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
