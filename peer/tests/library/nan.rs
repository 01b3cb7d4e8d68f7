//! What max and min do with NaN and with zeros of either sign (A1).

use accl_peer::Function::{Max, Min};
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, DType, Family, Untyped};

use crate::rig::*;

/// Each float type, and the bits of its positive infinity.
const TYPES: [(DType, u64); 4] =
    [(DType::F16, 0x7c00), (DType::Bf16, 0x7f80), (DType::F32, 0x7f80_0000), (DType::F64, 0x7ff << 52)];

/// The bits of +0, -0, a signalling NaN, a negative quiet NaN and both infinities.
fn specials((dtype, infinity): (DType, u64)) -> [u64; 6] {
    let sign = 1 << (8 * dtype.width() - 1);
    [0, sign, infinity + 1, sign | (sign - 1), infinity, sign | infinity]
}

fn bytes(dtype: DType, elements: impl IntoIterator<Item = u64>) -> Vec<u8> {
    elements.into_iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.width())).collect()
}

/// One element takes the portable kernel, and 67 the vector kernel and its tail.
#[test]
fn the_second_operand_is_kept_unless_the_first_compares_beyond_it() {
    const VALUES: [f64; 6] = [0.0, -0.0, f64::NAN, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    let world = join_all(&cluster(1, TransportKind::Shm, Family::Tuned)).remove(0);
    for (dtype, bits) in TYPES.map(|entry| (entry.0, specials(entry))) {
        for (first, second) in (0..36).map(|pair| (pair / 6, pair % 6)) {
            let (a, b) = (VALUES[first], VALUES[second]);
            for (function, beyond, count) in
                [(Max, a > b, 1), (Max, a > b, 67), (Min, a < b, 1), (Min, a < b, 67)]
            {
                let [left, right] = [first, second].map(|at| bytes(dtype, vec![bits[at]; count]));
                let mut output = vec![0x55; left.len()];
                let result = Untyped(dtype, &mut output);
                world.combine(Untyped(dtype, &left), Untyped(dtype, &right), result, function).unwrap();
                assert_eq!(output, if beyond { left } else { right }, "{function} of {dtype} {a} and {b}");
            }
        }
    }
}

#[test]
fn every_rank_gets_the_same_bits_which_are_some_rank_s_own() {
    for size in [2, 3, 5] {
        for (transport, family) in [
            (TransportKind::Shm, Family::Tuned),
            (TransportKind::Tcp, Family::Tuned),
            (TransportKind::Shm, Family::Firmware),
        ] {
            let results =
                side_by_side(join_all(&cluster(size, transport, family)), |world| allreduces(&world));
            assert!(results.iter().all(|result| *result == results[0]));
        }
    }
}

/// The results at sizes on each side of the thresholds that choose an algorithm.
fn allreduces(world: &Communicator) -> Vec<Vec<u8>> {
    let mut results = Vec::new();
    for (index, len) in [512, 3 << 10, 40 << 10, 72 << 10, 136 << 10].into_iter().enumerate() {
        for (function, entry) in [(Max, TYPES[index % 4]), (Min, TYPES[(index + 2) % 4])] {
            let (dtype, bits) = (entry.0, specials(entry));
            let input = |rank: usize| {
                let mut rng = fastrand::Rng::with_seed(rank as u64);
                bytes(dtype, (0..len / dtype.width()).map(|_| bits[rng.usize(..6)]))
            };
            let (inputs, mut output) = (Vec::from_iter((0..world.size()).map(input)), vec![0x55; len]);
            world
                .allreduce(Untyped(dtype, &inputs[world.rank()]), Untyped(dtype, &mut output), function)
                .unwrap();
            for at in (0..len).step_by(dtype.width()).map(|start| start..start + dtype.width()) {
                assert!(inputs.iter().any(|input| input[at.clone()] == output[at.clone()]));
            }
            results.push(output);
        }
    }
    results
}
