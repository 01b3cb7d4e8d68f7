//! Loops that any CPU runs, and that the compiler vectorises for the instructions it is given.

use half::{bf16, f16};

use crate::{Lanes, Operands};

/// The first magnitude that truncation cannot hold in an f16.
pub const OVERFLOW: f32 = 65536.0;

#[inline(always)]
pub fn zip<const N: usize>(out: &mut [u8], operands: Operands<'_>, op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    let out = out.as_chunks_mut().0.iter_mut();
    match operands {
        Operands::Both(left, right) => {
            for ((out, left), right) in out.zip(left.as_chunks().0).zip(right.as_chunks().0) {
                *out = op(*left, *right);
            }
        }
        Operands::Left(left) => {
            for (out, left) in out.zip(left.as_chunks().0) {
                *out = op(*left, *out);
            }
        }
        Operands::Right(right) => {
            for (out, right) in out.zip(right.as_chunks().0) {
                *out = op(*out, *right);
            }
        }
    }
}

#[inline(always)]
pub fn map<const FROM: usize, const TO: usize>(
    out: &mut [u8],
    from: &[u8],
    mut op: impl FnMut([u8; FROM]) -> [u8; TO],
) {
    for (out, from) in out.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
        *out = op(*from);
    }
}

pub fn compute_f16<const PRODUCT: bool, const TRUNCATE: bool>(left: [u8; 2], right: [u8; 2]) -> [u8; 2] {
    let [left, right] = [left, right].map(|half| f32::from_le_bytes(widen(half)));
    let right = if left.is_nan() { left } else { right };
    narrow::<TRUNCATE>((if PRODUCT { left * right } else { left + right }).to_le_bytes())
}

/// Rounds with no branch. A NaN made from bf16 values has no low bits, so it stays one.
#[inline(always)]
pub fn compute_bf16<const PRODUCT: bool>(left: [u8; 2], right: [u8; 2]) -> [u8; 2] {
    let [left, right] = [left, right].map(|half| f32::from_bits(u32::from(u16::from_le_bytes(half)) << 16));
    let right = if left.is_nan() { left } else { right };
    let bits = (if PRODUCT { left * right } else { left + right }).to_bits();
    (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes()
}

pub fn extreme<const MAX: bool>(lanes: Lanes, out: &mut [u8], operands: Operands<'_>) {
    macro_rules! each {
        ($type:ty) => {
            zip(out, operands, |left, right| {
                let (a, b) = (<$type>::from_le_bytes(left), <$type>::from_le_bytes(right));
                if if MAX { a > b } else { a < b } { left } else { right }
            })
        };
    }
    match lanes {
        Lanes::F16 => each!(f16),
        Lanes::Bf16 => each!(bf16),
        Lanes::F32 => each!(f32),
        Lanes::F64 => each!(f64),
        Lanes::I64 => each!(i64),
        Lanes::U64 => each!(u64),
    }
}

pub fn narrow<const TRUNCATE: bool>(float: [u8; 4]) -> [u8; 2] {
    let float = f32::from_le_bytes(float);
    if TRUNCATE && float.is_nan() {
        let bits = float.to_bits();
        return ((bits >> 16 & 0xfc00 | bits >> 13 & 0x3ff) as u16).to_le_bytes();
    }
    let nearest = f16::from_f32(float);
    let grew = TRUNCATE && float.abs() < OVERFLOW && nearest.to_f32().abs() > float.abs();
    (nearest.to_bits() - u16::from(grew)).to_le_bytes()
}

pub fn widen(half: [u8; 2]) -> [u8; 4] {
    let half = f16::from_le_bytes(half);
    // The conversion would make a signalling NaN quiet.
    let signalling = half.is_nan() && half.to_bits() & 0x200 == 0;
    (half.to_f32().to_bits() ^ u32::from(signalling) << 22).to_le_bytes()
}
