//! Elements one at a time, as `spec/arithmetic.md` defines them.

use std::ops::Range;

use accl_protocol::element::{DType, Function, f16};
use accl_protocol::settings::Rounding;

/// Elements of one type, each as its bits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// Their type.
    pub dtype: DType,
    /// Their bits.
    pub bits: Vec<u64>,
}

impl Array {
    /// No elements.
    pub fn empty(dtype: DType) -> Self {
        Self { dtype, bits: Vec::new() }
    }

    /// The elements in little-endian `bytes`.
    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Self {
        let element = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        Self { dtype, bits: bytes.chunks_exact(dtype.width()).map(element).collect() }
    }

    /// The elements that are nearest to `values`.
    pub(crate) fn from_values(dtype: DType, values: impl IntoIterator<Item = f64>) -> Self {
        let element = |value: f64| match dtype {
            DType::F16 => f16::from_f64(value).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
            DType::I32 => (value as i32 as u32).into(),
            _ => value as i64 as u64,
        };
        Self { dtype, bits: values.into_iter().map(element).collect() }
    }

    /// The elements, little-endian.
    pub fn bytes(&self) -> Vec<u8> {
        self.bits.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(self.dtype.width())).collect()
    }

    /// The first element that differs from `expected`, and how many more do.
    pub fn difference(&self, expected: &Self) -> Option<String> {
        let len = self.bits.len();
        if len != expected.bits.len() {
            return Some(format!("it has {len} elements; expected {}", expected.bits.len()));
        }
        let mut differing = (0..len).filter(|&at| self.bits[at] != expected.bits[at]);
        let at = differing.next()?;
        let [found, wanted] = [self.bits[at], expected.bits[at]].map(|bits| match self.dtype {
            DType::I32 => (bits as i32).to_string(),
            DType::I64 => (bits as i64).to_string(),
            DType::F64 => format!("{:?} ({bits:#x})", f64::from_bits(bits)),
            dtype => format!("{:?} ({bits:#x})", float(dtype, bits) as f32),
        });
        Some(format!(
            "element {at} is {found}; expected {wanted}; {} more of {len} differ",
            differing.count()
        ))
    }

    /// The elements in `range`, as far as there are any.
    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        let end = range.end.min(self.bits.len());
        Self { dtype: self.dtype, bits: self.bits[range.start.min(end)..end].into() }
    }

    /// Block `index`, where each has `len` elements.
    pub(super) fn block(&self, index: usize, len: usize) -> Self {
        self.slice(index * len..(index + 1) * len)
    }

    /// The elements as `dtype`, which is their own type, or the other of f32 and f16 (A3).
    pub(super) fn to(&self, dtype: DType, rounding: Rounding) -> Self {
        let convert = |&bits: &u64| match dtype {
            _ if dtype == self.dtype => bits,
            DType::F16 => narrow(f32::from_bits(bits as u32), rounding),
            _ => widen(bits).to_bits().into(),
        };
        Self { dtype, bits: self.bits.iter().map(convert).collect() }
    }

    /// `self ⊕ other`, for two arrays of one type (A1).
    pub(super) fn reduce(&self, other: &Self, function: Function, rounding: Rounding) -> Self {
        let dtype = self.dtype;
        let step = |(&a, &b): (&u64, &u64)| match (function, dtype) {
            (Function::Max, DType::I32) => (a as i32).max(b as i32) as u32 as u64,
            (Function::Max, DType::I64) => (a as i64).max(b as i64) as u64,
            (Function::Max, _) if float(dtype, a) > float(dtype, b) => a,
            (Function::Max, _) => b,
            (_, DType::I32) => (a as u32).wrapping_add(b as u32).into(),
            (_, DType::I64) => a.wrapping_add(b),
            (_, DType::F16) => narrow(add(widen(a).into(), widen(b).into()) as f32, rounding),
            (_, DType::F32) => (add(float(dtype, a), float(dtype, b)) as f32).to_bits().into(),
            _ => add(float(dtype, a), float(dtype, b)).to_bits(),
        };
        Self { dtype, bits: self.bits.iter().zip(&other.bits).map(step).collect() }
    }
}

/// A sum in which the first NaN wins. An f64 sum of two f32 rounds to their f32 sum.
fn add(a: f64, b: f64) -> f64 {
    if a.is_nan() { a + 0.0 } else { a + b }
}

fn float(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => widen(bits).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn widen(bits: u64) -> f32 {
    let (half, bits) = (f16::from_bits(bits as u16), bits as u32);
    if half.is_nan() {
        f32::from_bits(bits >> 15 << 31 | 0x7f80_0000 | (bits & 0x3ff) << 13)
    } else {
        half.to_f32()
    }
}

fn narrow(value: f32, rounding: Rounding) -> u64 {
    let (nearest, bits) = (f16::from_f32(value), value.to_bits());
    let outward = nearest.to_f32().abs() > value.abs() && value.abs() < 65536.0;
    u64::from(match rounding {
        Rounding::Zero if value.is_nan() => (bits >> 31 << 15 | 0x7c00 | (bits >> 13 & 0x3ff)) as u16,
        Rounding::Zero if outward => nearest.to_bits() - 1,
        _ => nearest.to_bits(),
    })
}
