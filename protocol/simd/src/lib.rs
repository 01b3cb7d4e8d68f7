//! The vector instructions behind reductions, chosen at run time, and views of a caller's memory.
//!
//! They need `unsafe`, which the protocol crate forbids, so they live here. Elements are
//! little-endian and need no alignment.

mod portable;
mod view;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use view::{View, ViewMut};

/// The two sides of `out = left ∘ right`, each as long as `out`.
#[derive(Clone, Copy, Debug)]
pub enum Operands<'a> {
    /// Left, then right; `out` is only written.
    Both(&'a [u8], &'a [u8]),
    /// The left side; `out` holds the right.
    Left(&'a [u8]),
    /// The right side; `out` holds the left.
    Right(&'a [u8]),
}

/// Applies `op` to each pair of `N`-byte elements, with the widest vectors that this CPU has.
#[inline]
pub fn zip<const N: usize>(out: &mut [u8], operands: Operands<'_>, op: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.zip(out, operands, op);
    }
    portable::zip(out, operands, op);
}

/// Starts to load into the cache as many bytes as `bytes` has, from `ahead` bytes further on. They need not exist.
#[inline]
pub fn prefetch(bytes: &[u8], ahead: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch(bytes, ahead);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (bytes, ahead);
}

/// Adds or multiplies f16 values. `TRUNCATE` is as in [`narrow`]; of two NaNs the left one survives.
pub fn compute_f16<const PRODUCT: bool, const TRUNCATE: bool>(out: &mut [u8], operands: Operands<'_>) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.compute_f16::<PRODUCT, TRUNCATE>(out, operands);
    }
    portable::zip(out, operands, portable::compute_f16::<PRODUCT, TRUNCATE>);
}

/// Adds or multiplies bf16 values, and rounds to the nearest, with ties to even. Of two NaNs the left one survives.
pub fn compute_bf16<const PRODUCT: bool>(out: &mut [u8], operands: Operands<'_>) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.compute_bf16::<PRODUCT>(out, operands);
    }
    portable::zip(out, operands, portable::compute_bf16::<PRODUCT>);
}

/// The element types whose maximum and minimum a compiler does not vectorise by itself.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is the type of that name")]
pub enum Lanes {
    F16,
    Bf16,
    F32,
    F64,
    I64,
    U64,
}

/// Takes the left element if it is the greater, or without `MAX` the lesser, and otherwise the right.
pub fn extreme<const MAX: bool>(lanes: Lanes, out: &mut [u8], operands: Operands<'_>) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.extreme::<MAX>(lanes, out, operands);
    }
    portable::extreme::<MAX>(lanes, out, operands);
}

/// Converts f32 to f16: to the nearest, or with `TRUNCATE` by dropping the low bits, where
/// magnitudes from 65536 become infinite and so may a NaN.
pub fn narrow<const TRUNCATE: bool>(out: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.narrow::<TRUNCATE>(out, from);
    }
    portable::map(out, from, portable::narrow::<TRUNCATE>);
}

/// Converts f16 to f32. A NaN keeps its bits.
pub fn widen(out: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.widen(out, from);
    }
    portable::map(out, from, portable::widen);
}

/// Copies with stores that go to memory and not to this core's cache, where the CPU has them.
///
/// They do not fetch the lines that they overwrite, which suits a destination that is too large for
/// the cache, or that a distant core holds.
pub fn stream(out: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.stream(out, from);
    }
    out.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_f16() -> Vec<u8> {
        (0..=u16::MAX).flat_map(u16::to_le_bytes).collect()
    }

    /// Every high half, with low bits on each side of a rounding tie.
    fn many_f32() -> Vec<u8> {
        let lows = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0xe000, 0xefff, 0xf000, 0xffff];
        (0..=0xffffu32).flat_map(|high| lows.map(|low| high << 16 | low)).flat_map(u32::to_le_bytes).collect()
    }

    fn agree<const TRUNCATE: bool>() {
        let floats = &many_f32()[4..];
        let (mut fast, mut plain) = (vec![0; floats.len() / 2], vec![0; floats.len() / 2]);
        narrow::<TRUNCATE>(&mut fast, floats);
        portable::map(&mut plain, floats, portable::narrow::<TRUNCATE>);
        assert!(fast == plain, "narrow");

        let halves = every_f16();
        for shift in [0, 2, 6, 2048, 4098, 60000, 65536, 65538] {
            let (left, right) = (&halves[shift..], &halves[..halves.len() - shift]);
            let (mut fast, mut plain) = (left.to_vec(), vec![0; left.len()]);
            compute_f16::<false, TRUNCATE>(&mut fast, Operands::Right(right));
            portable::zip(&mut plain, Operands::Both(left, right), portable::compute_f16::<false, TRUNCATE>);
            assert!(fast == plain, "add, shifted by {shift}");
            for operands in [Operands::Both(left, right), Operands::Both(right, left)] {
                for lanes in [Lanes::F16, Lanes::Bf16, Lanes::F32, Lanes::F64, Lanes::I64, Lanes::U64] {
                    extreme::<TRUNCATE>(lanes, &mut fast, operands);
                    plain.copy_from_slice(&fast);
                    portable::extreme::<TRUNCATE>(lanes, &mut plain, operands);
                    assert!(fast == plain, "{lanes:?}, shifted by {shift}");
                }
                compute_f16::<true, TRUNCATE>(&mut fast, operands);
                portable::zip(&mut plain, operands, portable::compute_f16::<true, TRUNCATE>);
                assert!(fast == plain, "product, shifted by {shift}");
                compute_bf16::<TRUNCATE>(&mut fast, operands);
                portable::zip(&mut plain, operands, portable::compute_bf16::<TRUNCATE>);
                assert!(fast == plain, "bf16, shifted by {shift}");
            }
        }
    }

    #[test]
    fn streaming_copies_any_length_at_any_alignment() {
        let from = every_f16();
        for (skip, len) in (0..70).flat_map(|skip| [0, 1, 63, 64, 65, 200, 4096].map(|len| (skip, len))) {
            let mut out = vec![0xee; skip + len + 1];
            stream(&mut out[skip..][..len], &from[1001..][..len]);
            assert_eq!(out, [&vec![0xee; skip], &from[1001..][..len], &[0xee]].concat());
        }
    }

    #[test]
    fn vector_code_agrees_with_portable_code() {
        agree::<true>();
        agree::<false>();
        let halves = &every_f16()[2..];
        let (mut fast, mut plain) = (vec![0; halves.len() * 2], vec![0; halves.len() * 2]);
        widen(&mut fast, halves);
        portable::map(&mut plain, halves, portable::widen);
        assert!(fast == plain, "widen");
    }
}
