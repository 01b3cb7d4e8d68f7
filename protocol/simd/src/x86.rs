//! AVX2 and F16C.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use half::f16;

use crate::{Lanes, Operands, portable};

/// Proof that this CPU has AVX2 and F16C.
#[derive(Clone, Copy)]
pub struct Cpu(());

impl Cpu {
    #[inline]
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }

    #[inline]
    pub fn zip<const N: usize>(
        self,
        out: &mut [u8],
        operands: Operands<'_>,
        op: impl Fn([u8; N], [u8; N]) -> [u8; N],
    ) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { zip(out, operands, op) }
    }

    pub fn add_f16<const TRUNCATE: bool>(self, out: &mut [u8], operands: Operands<'_>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { add_f16::<TRUNCATE>(out, operands) }
    }

    pub fn max(self, lanes: Lanes, out: &mut [u8], operands: Operands<'_>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { max(lanes, out, operands) }
    }

    pub fn narrow<const TRUNCATE: bool>(self, out: &mut [u8], from: &[u8]) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { narrow::<TRUNCATE>(out, from) }
    }

    pub fn stream(self, out: &mut [u8], from: &[u8]) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { stream(out, from) }
    }

    pub fn widen(self, out: &mut [u8], from: &[u8]) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { widen(out, from) }
    }
}

#[target_feature(enable = "avx2,f16c")]
fn zip<const N: usize>(out: &mut [u8], operands: Operands<'_>, op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    portable::zip(out, operands, op);
}

#[target_feature(enable = "avx2,f16c")]
fn max(lanes: Lanes, out: &mut [u8], operands: Operands<'_>) {
    macro_rules! each {
        ($vector:ty, $element:ty, $op:expr) => {{
            // SAFETY: any 32 bytes are a vector.
            let load = |bytes| unsafe { transmute::<[u8; 32], $vector>(bytes) };
            // SAFETY: any vector is 32 bytes.
            let store = |vector| unsafe { transmute::<$vector, [u8; 32]>(vector) };
            let vector = |left, right| store($op(load(left), load(right)));
            in_vectors(out, operands, vector, portable::max(<$element>::from_le_bytes))
        }};
    }
    match lanes {
        Lanes::F16 => each!(__m256i, f16, max_f16),
        Lanes::F32 => each!(__m256, f32, _mm256_max_ps),
        Lanes::F64 => each!(__m256d, f64, _mm256_max_pd),
        Lanes::I64 => each!(__m256i, i64, |left, right| _mm256_blendv_epi8(
            right,
            left,
            _mm256_cmpgt_epi64(left, right)
        )),
    }
}

/// Compares magnitudes with their signs applied, which makes the two zeros equal.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn max_f16(left: __m256i, right: __m256i) -> __m256i {
    let magnitude = _mm256_set1_epi16(i16::MAX);
    let (a, b) = (_mm256_and_si256(left, magnitude), _mm256_and_si256(right, magnitude));
    let greater = _mm256_cmpgt_epi16(_mm256_sign_epi16(a, left), _mm256_sign_epi16(b, right));
    let nan = _mm256_cmpgt_epi16(_mm256_max_epi16(a, b), _mm256_set1_epi16(f16::INFINITY.to_bits() as i16));
    _mm256_blendv_epi8(right, left, _mm256_andnot_si256(nan, greater))
}

/// Applies `vector` to as much as it can, and `element` to the rest.
#[inline(always)]
fn in_vectors<const V: usize, const N: usize>(
    out: &mut [u8],
    operands: Operands<'_>,
    vector: impl Fn([u8; V], [u8; V]) -> [u8; V],
    element: impl Fn([u8; N], [u8; N]) -> [u8; N],
) {
    portable::zip(out, operands, vector);
    let whole = out.len() / V * V;
    let rest = match operands {
        Operands::Both(left, right) => Operands::Both(&left[whole..], &right[whole..]),
        Operands::Left(left) => Operands::Left(&left[whole..]),
        Operands::Right(right) => Operands::Right(&right[whole..]),
    };
    portable::zip(&mut out[whole..], rest, element);
}

#[target_feature(enable = "avx2,f16c")]
fn add_f16<const TRUNCATE: bool>(out: &mut [u8], operands: Operands<'_>) {
    let vector = |left, right| {
        let (left, right) = (load_halves(left), load_halves(right));
        let right = _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(left, left), right);
        store_halves::<TRUNCATE>(_mm256_add_ps(left, right))
    };
    in_vectors(out, operands, vector, portable::add_f16::<TRUNCATE>);
}

#[target_feature(enable = "avx2,f16c")]
fn narrow<const TRUNCATE: bool>(out: &mut [u8], from: &[u8]) {
    let mut nans = _mm256_setzero_ps();
    portable::map(out, from, |floats| {
        // SAFETY: any 32 bytes are eight floats.
        let floats = unsafe { transmute::<[u8; 32], __m256>(floats) };
        nans = with_nans(nans, floats);
        store_halves::<TRUNCATE>(floats)
    });
    let done = if TRUNCATE && _mm256_movemask_ps(nans) != 0 { 0 } else { out.len() / 16 * 16 };
    portable::map(&mut out[done..], &from[done * 2..], portable::narrow::<TRUNCATE>);
}

#[target_feature(enable = "avx2,f16c")]
fn widen(out: &mut [u8], from: &[u8]) {
    let mut nans = _mm256_setzero_ps();
    portable::map(out, from, |halves| {
        let floats = load_halves(halves);
        nans = with_nans(nans, floats);
        // SAFETY: any eight floats are 32 bytes.
        unsafe { transmute::<__m256, [u8; 32]>(floats) }
    });
    let done = if _mm256_movemask_ps(nans) != 0 { 0 } else { from.len() / 16 * 16 };
    portable::map(&mut out[done * 2..], &from[done..], portable::widen);
}

#[target_feature(enable = "avx2,f16c")]
fn stream(out: &mut [u8], from: &[u8]) {
    let (head, out) = out.split_at_mut(out.as_ptr().align_offset(64).min(out.len()));
    let (first, from) = from.split_at(head.len());
    head.copy_from_slice(first);
    let ((lines, tail), (sources, last)) = (out.as_chunks_mut::<64>(), from.as_chunks::<64>());
    for (line, source) in lines.iter_mut().zip(sources) {
        // SAFETY: the line is 64 bytes and aligned, any 64 bytes are two vectors, and the fence
        // below comes before any other access.
        unsafe {
            let [low, high] = transmute::<[u8; 64], [__m256i; 2]>(*source);
            _mm256_stream_si256(line.as_mut_ptr().cast(), low);
            _mm256_stream_si256(line.as_mut_ptr().add(32).cast(), high);
        }
    }
    _mm_sfence();
    tail.copy_from_slice(last);
}

/// Marks the lanes of `floats` that are NaN. The instructions make a NaN quiet, so a conversion that
/// must keep its bits is done again without them.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn with_nans(marks: __m256, floats: __m256) -> __m256 {
    _mm256_or_ps(marks, _mm256_cmp_ps::<_CMP_UNORD_Q>(floats, floats))
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn load_halves(halves: [u8; 16]) -> __m256 {
    // SAFETY: any 16 bytes are a vector of integers.
    _mm256_cvtph_ps(unsafe { transmute::<[u8; 16], __m128i>(halves) })
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn store_halves<const TRUNCATE: bool>(floats: __m256) -> [u8; 16] {
    let halves = if TRUNCATE {
        // The instruction would stop at the largest finite f16. Scaling up and back makes the
        // overflowing magnitudes infinite and changes no other.
        let scale = 2f32.powi(127) / portable::OVERFLOW * 2.0;
        let scaled =
            _mm256_mul_ps(_mm256_mul_ps(floats, _mm256_set1_ps(scale)), _mm256_set1_ps(scale.recip()));
        _mm256_cvtps_ph::<_MM_FROUND_TO_ZERO>(scaled)
    } else {
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats)
    };
    // SAFETY: any vector of integers is 16 bytes.
    unsafe { transmute::<__m128i, [u8; 16]>(halves) }
}
