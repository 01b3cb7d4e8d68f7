//! What each collective gives, computed plainly, one element at a time.

use accl_protocol::Rank;
use accl_protocol::call::{Call, Op};
use accl_protocol::element::{DType, Function, f16};
use accl_protocol::settings::Rounding;
use fastrand::Rng;

/// An element of any type. Floats are zero or normal in f16.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    Integer(i64),
    Float(f64),
}

/// One call's inputs, by rank.
pub struct Reference {
    pub call: Call,
    pub rounding: Rounding,
    pub inputs: Vec<Vec<Number>>,
}

impl Reference {
    /// Inputs that differ per rank. Floats for a sum are whole once they are rounded to f16, so that
    /// the order of the sum does not matter, unless they are to be `inexact`.
    pub fn new(call: Call, size: usize, rounding: Rounding, inexact: bool, rng: &mut Rng) -> Self {
        let whole = call.op.reduces() && call.function == Function::Sum && !inexact;
        let excess = if call.types.compressed() { 1.0 + 1.0 / 8192.0 } else { 1.0 };
        let mut number = || match call.types.input {
            DType::I32 | DType::I64 => Number::Integer(rng.i64(..)),
            _ if whole => Number::Float(f64::from(rng.i8(-60..=60)) * excess),
            _ if inexact => Number::Float(f64::from(rng.u32(1 << 16..1 << 26)) / 65536.0),
            _ => Number::Float(f64::from(rng.i32(..) >> 8) / 8192.0),
        };
        let mut reference = Self { call, rounding, inputs: Vec::new() };
        for rank in 0..size {
            let input = (0..call.blocks(rank, size).0 * call.count).map(|_| number());
            reference.inputs.push(input.map(|number| reference.cast(number, call.types.input)).collect());
        }
        reference
    }

    pub fn input(&self, rank: Rank) -> Vec<u8> {
        encode(self.inputs[rank].iter().copied(), self.call.types.input)
    }

    pub fn output(&self, rank: Rank) -> Vec<u8> {
        let (Call { op, count, root, types, .. }, size) = (self.call, self.inputs.len());
        // A2: what stays on its rank never takes the wire's type.
        let moved = |from: Rank, at: usize| {
            self.cast(self.inputs[from][at], if from == rank { types.input } else { types.wire })
        };
        let elements = (0..self.call.blocks(rank, size).1 * count).map(|at| match op {
            Op::Bcast => moved(root, at),
            Op::Scatter => moved(root, rank * count + at),
            Op::Gather | Op::Allgather => moved(at / count, at % count),
            Op::Alltoall => moved(at / count, rank * count + at % count),
            Op::ReduceScatter => self.reduced(rank, rank * count + at),
            _ => self.reduced(rank, at),
        });
        encode(elements.map(|number| self.cast(number, types.output)), types.output)
    }

    /// In the order of the firmware's eager chain that ends at `last` (C7, C8).
    fn reduced(&self, last: Rank, at: usize) -> Number {
        let (size, dtype) = (self.inputs.len(), self.call.types.arithmetic());
        let chain = (1..=size).map(|place| self.inputs[(last + place) % size][at]);
        let step =
            |received, local| match (self.cast(local, dtype), self.cast(received, dtype), self.call.function)
            {
                (Number::Integer(a), Number::Integer(b), Function::Sum) => Number::Integer(a.wrapping_add(b)),
                (Number::Integer(a), Number::Integer(b), _) => Number::Integer(a.max(b)),
                (Number::Float(a), Number::Float(b), Function::Sum) => Number::Float(a + b),
                (Number::Float(a), Number::Float(b), _) => Number::Float(a.max(b)),
                _ => unreachable!("a call has integers or floats"),
            };
        chain.reduce(|received, local| self.cast(step(received, local), dtype)).unwrap()
    }

    fn cast(&self, number: Number, dtype: DType) -> Number {
        match (number, dtype) {
            (Number::Integer(value), DType::I32) => Number::Integer((value as i32).into()),
            (Number::Float(value), DType::F32) => Number::Float((value as f32).into()),
            (Number::Float(value), DType::F16) => {
                // A3: toward zero, the 13 bits that f16 lacks are dropped.
                let kept = if self.rounding == Rounding::Zero { !0x1fff } else { !0 };
                Number::Float(f16::from_f32(f32::from_bits((value as f32).to_bits() & kept)).to_f64())
            }
            _ => number,
        }
    }
}

fn encode(numbers: impl Iterator<Item = Number>, dtype: DType) -> Vec<u8> {
    let bits = numbers.map(|number| match (number, dtype) {
        (Number::Integer(value), _) => value as u64,
        (Number::Float(value), DType::F16) => f16::from_f64(value).to_bits().into(),
        (Number::Float(value), DType::F32) => (value as f32).to_bits().into(),
        (Number::Float(value), _) => value.to_bits(),
    });
    bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.width())).collect()
}
