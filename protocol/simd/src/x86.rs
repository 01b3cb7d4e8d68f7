//! AVX2, F16C and FMA.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use crate::{Lanes, Operands, portable};

/// See [`prefetch`](super::prefetch).
#[inline]
pub fn prefetch(bytes: &[u8], ahead: usize) {
    for line in bytes.chunks(64) {
        // SAFETY: every x86-64 has SSE, and a prefetch neither reads nor faults, whatever its address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(ahead).cast()) };
    }
}

/// Proof that this CPU has AVX2, F16C and FMA.
#[derive(Clone, Copy)]
pub struct Cpu(());

impl Cpu {
    #[inline]
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("fma"))
        .then_some(Self(()))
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

    pub fn compute_f16<const PRODUCT: bool, const TRUNCATE: bool>(
        self,
        out: &mut [u8],
        operands: Operands<'_>,
    ) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { compute_f16::<PRODUCT, TRUNCATE>(out, operands) }
    }

    pub fn compute_bf16<const PRODUCT: bool>(self, out: &mut [u8], operands: Operands<'_>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { compute_bf16::<PRODUCT>(out, operands) }
    }

    pub fn extreme<const MAX: bool>(self, lanes: Lanes, out: &mut [u8], operands: Operands<'_>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { extreme::<MAX>(lanes, out, operands) }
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

#[target_feature(enable = "avx2,f16c,fma")]
fn zip<const N: usize>(out: &mut [u8], operands: Operands<'_>, op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    portable::zip(out, operands, op);
}

#[target_feature(enable = "avx2,f16c,fma")]
fn extreme<const MAX: bool>(lanes: Lanes, out: &mut [u8], operands: Operands<'_>) {
    macro_rules! each {
        ($vector:ty, $op:expr) => {{
            // SAFETY: any 32 bytes are a vector.
            let load = |bytes| unsafe { transmute::<[u8; 32], $vector>(bytes) };
            // SAFETY: any vector is 32 bytes.
            let store = |vector| unsafe { transmute::<$vector, [u8; 32]>(vector) };
            in_vectors(out, operands, |left, right| store($op(load(left), load(right))))
        }};
    }
    macro_rules! by {
        ($greater:expr) => {
            each!(__m256i, |left, right| {
                _mm256_blendv_epi8(
                    right,
                    left,
                    if MAX { $greater(left, right) } else { $greater(right, left) },
                )
            })
        };
    }
    let signed = |unsigned| _mm256_xor_si256(unsigned, _mm256_set1_epi64x(i64::MIN));
    let (out, operands) = match lanes {
        Lanes::F16 => by!(|a, b| greater_halves(a, b, f16::INFINITY.to_bits())),
        Lanes::Bf16 => by!(|a, b| greater_halves(a, b, bf16::INFINITY.to_bits())),
        Lanes::F32 => each!(__m256, |a, b| if MAX { _mm256_max_ps(a, b) } else { _mm256_min_ps(a, b) }),
        Lanes::F64 => each!(__m256d, |a, b| if MAX { _mm256_max_pd(a, b) } else { _mm256_min_pd(a, b) }),
        Lanes::I64 => by!(_mm256_cmpgt_epi64),
        Lanes::U64 => by!(|a, b| _mm256_cmpgt_epi64(signed(a), signed(b))),
    };
    portable::extreme::<MAX>(lanes, out, operands);
}

/// Compares 16-bit floats as magnitudes with their signs applied, which makes the two zeros equal.
#[inline]
#[target_feature(enable = "avx2,f16c,fma")]
fn greater_halves(left: __m256i, right: __m256i, infinity: u16) -> __m256i {
    let magnitude = _mm256_set1_epi16(i16::MAX);
    let (a, b) = (_mm256_and_si256(left, magnitude), _mm256_and_si256(right, magnitude));
    let nan = _mm256_cmpgt_epi16(_mm256_max_epi16(a, b), _mm256_set1_epi16(infinity as i16));
    _mm256_andnot_si256(nan, _mm256_cmpgt_epi16(_mm256_sign_epi16(a, left), _mm256_sign_epi16(b, right)))
}

/// Applies `vector` to as much as it can, and returns the rest.
#[inline(always)]
fn in_vectors<'a, 'b, const V: usize>(
    out: &'a mut [u8],
    operands: Operands<'b>,
    vector: impl Fn([u8; V], [u8; V]) -> [u8; V],
) -> (&'a mut [u8], Operands<'b>) {
    portable::zip(out, operands, vector);
    let whole = out.len() / V * V;
    let rest = match operands {
        Operands::Both(left, right) => Operands::Both(&left[whole..], &right[whole..]),
        Operands::Left(left) => Operands::Left(&left[whole..]),
        Operands::Right(right) => Operands::Right(&right[whole..]),
    };
    (&mut out[whole..], rest)
}

#[target_feature(enable = "avx2,f16c,fma")]
fn compute_f16<const PRODUCT: bool, const TRUNCATE: bool>(out: &mut [u8], operands: Operands<'_>) {
    // On Zen the adders also convert, so a sum is quicker on the multipliers, as `left × 1 + right`.
    let one = std::hint::black_box(_mm256_set1_ps(1.0));
    let (out, operands) = in_vectors(out, operands, |left, right| {
        let (left, right) = (load_halves(left), load_halves(right));
        let right = _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(left, left), right);
        store_halves::<TRUNCATE>(if PRODUCT {
            _mm256_mul_ps(left, right)
        } else {
            _mm256_fmadd_ps(left, one, right)
        })
    });
    portable::zip(out, operands, portable::compute_f16::<PRODUCT, TRUNCATE>);
}

/// The even and the odd elements are computed apart, which takes no shuffle, and rounded together.
#[target_feature(enable = "avx2,f16c,fma")]
fn compute_bf16<const PRODUCT: bool>(out: &mut [u8], operands: Operands<'_>) {
    let compute = |left, right| {
        let (left, right) = (_mm256_castsi256_ps(left), _mm256_castsi256_ps(right));
        _mm256_castps_si256(if PRODUCT { _mm256_mul_ps(left, right) } else { _mm256_add_ps(left, right) })
    };
    let (out, operands) = in_vectors(out, operands, |left, right| {
        // SAFETY: any 32 bytes are a vector.
        let [left, right] = [left, right].map(|bytes| unsafe { transmute::<[u8; 32], __m256i>(bytes) });
        let (magnitude, infinity) =
            (_mm256_set1_epi16(i16::MAX), _mm256_set1_epi16(bf16::INFINITY.to_bits() as i16));
        let nan = _mm256_cmpgt_epi16(_mm256_and_si256(left, magnitude), infinity);
        let (right, mask) = (_mm256_andnot_si256(nan, right), _mm256_set1_epi32(-1 << 16));
        let even = compute(_mm256_slli_epi32::<16>(left), _mm256_slli_epi32::<16>(right));
        let odd = compute(_mm256_and_si256(left, mask), _mm256_and_si256(right, mask));
        let kept = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(even), odd);
        let dropped = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
        // Over a half rounds up, and so does a half if the kept bits are odd.
        let tipped = _mm256_or_si256(dropped, _mm256_and_si256(kept, _mm256_set1_epi16(1)));
        let up =
            _mm256_cmpgt_epi16(_mm256_xor_si256(tipped, _mm256_set1_epi16(i16::MIN)), _mm256_setzero_si256());
        // SAFETY: any vector is 32 bytes.
        unsafe { transmute::<__m256i, [u8; 32]>(_mm256_sub_epi16(kept, up)) }
    });
    portable::zip(out, operands, portable::compute_bf16::<PRODUCT>);
}

#[target_feature(enable = "avx2,f16c,fma")]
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

#[target_feature(enable = "avx2,f16c,fma")]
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

#[target_feature(enable = "avx2,f16c,fma")]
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
#[target_feature(enable = "avx2,f16c,fma")]
fn with_nans(marks: __m256, floats: __m256) -> __m256 {
    _mm256_or_ps(marks, _mm256_cmp_ps::<_CMP_UNORD_Q>(floats, floats))
}

#[inline]
#[target_feature(enable = "avx2,f16c,fma")]
fn load_halves(halves: [u8; 16]) -> __m256 {
    // SAFETY: any 16 bytes are a vector of integers.
    _mm256_cvtph_ps(unsafe { transmute::<[u8; 16], __m128i>(halves) })
}

#[inline]
#[target_feature(enable = "avx2,f16c,fma")]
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
