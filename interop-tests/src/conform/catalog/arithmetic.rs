//! Types, functions, operand order and compression.

use accl_protocol::call::Op;
use accl_protocol::element::DType::{self, F16, F32, F64};
use accl_protocol::element::Function;

use super::{COLLECTIVES, PAIRS};
use crate::conform::case::{Act, Case, Count};

const TRIPLES: [&str; 2] = ["fcf", "cfc"];
const SINGLES: [&str; 2] = ["c", "f"];

pub(super) fn add(cases: &mut Vec<Case>) {
    for (rule, op) in COLLECTIVES.into_iter().chain([("C10", Op::Alltoall)]) {
        let functions = if op.reduces() { Function::FIRMWARE } else { &[Function::Sum] };
        for (&function, &dtype) in functions.iter().flat_map(|f| DType::FIRMWARE.iter().map(move |t| (f, t)))
        {
            let (rule, name) =
                if op.reduces() { ("A1", format!("{op}-{function}")) } else { (rule, op.to_string()) };
            let act = |count: Count| [Act::all(op, count).of(dtype).function(function)];
            let turn = (dtype as usize + function as usize) % 2;
            cases.push(Case::new(format!("{rule}/{name}-{dtype}-small"), TRIPLES[turn], act(15.into())));
            cases.push(Case::new(
                format!("{rule}/{name}-{dtype}-large"),
                PAIRS[turn],
                act(Count::EagerLimit(3)),
            ));
        }
    }
    for (_, op) in COLLECTIVES {
        compression(cases, op);
    }
    operand_order(cases);
    for seats in SINGLES {
        local(cases, seats);
    }
}

fn compression(cases: &mut Vec<Case>, op: Op) {
    for seats in TRIPLES {
        let act = Act::all(op, 15).compressed();
        cases.push(Case::new(format!("A2/{op}-compressed"), seats, [act]));
        if op.reduces() {
            cases.push(Case::new(format!("A2/{op}-max-compressed"), seats, [act.function(Function::Max)]));
        }
    }
    for seats in PAIRS {
        let large = Act::all(op, Count::EagerLimit(2)).compressed();
        cases.push(Case::new(format!("E1/{op}-compressed-over-eager-limit"), seats, [large]));
        // Bcast has one buffer, and so one type.
        for (input, output) in [(F16, F32), (F32, F16)].into_iter().filter(|_| op != Op::Bcast) {
            let (name, act) =
                (format!("A2/{op}-{input}-to-{output}"), Act::all(op, 16).converting(input, output));
            cases.push(Case::new(&name, seats, [act]));
            cases.push(Case::new(format!("{name}-compressed"), seats, [act.compressed()]));
        }
    }
}

fn operand_order(cases: &mut Vec<Case>) {
    let max = |op, count: Count| Act::all(op, count).function(Function::Max);
    for op in [Op::Reduce, Op::ReduceScatter, Op::Allreduce] {
        for seats in ["cff", "fcf", "ffc", "fcc", "cfc", "ccf"] {
            cases.push(Case::new(format!("A1/{op}-operand-order"), seats, [max(op, 24.into())]).ties());
        }
        for (seats, dtype) in [("cf", F16), ("fc", F64)] {
            let large = max(op, Count::EagerLimit(2)).of(dtype);
            cases.push(Case::new(format!("A1/{op}-operand-order-{dtype}-rendezvous"), seats, [large]).ties());
        }
    }
    let tree = max(Op::Reduce, Count::FlatReduceLimit(1));
    cases.push(Case::new("A1/reduce-operand-order-tree", "cfffcff", [tree]).ties());
    for seats in SINGLES {
        cases.push(Case::new("A1/combine-operand-order", seats, [max(Op::Combine, 24.into()).by(0)]).ties());
    }
}

fn local(cases: &mut Vec<Case>, seats: &str) {
    let mut add = |name: String, act: Act| cases.push(Case::new(name, seats, [act.by(0)]));
    let (copy, combine) = (Act::all(Op::Copy, 37), Act::all(Op::Combine, 37));
    for &dtype in DType::FIRMWARE {
        add(format!("C12/copy-{dtype}"), copy.of(dtype));
        for &function in Function::FIRMWARE {
            add(format!("C12/combine-{function}-{dtype}"), combine.of(dtype).function(function));
        }
    }
    add("A3/copy-f32-to-f16".into(), copy.converting(F32, F16));
    add("A3/copy-f16-to-f32".into(), copy.converting(F16, F32));
    add("A2/combine-f32-with-f16".into(), combine.set(|call| call.types.operand = F16));
    add("C13/copy-no-elements".into(), Act::all(Op::Copy, 0));
}
