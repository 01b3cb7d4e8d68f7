//! The stamp by which CPU ranks notice that they are in different calls (X1).

use std::fmt::Display;

use crate::call::{Call, Op};
use crate::element::{DType, Function};
use crate::failure::Cause;
use crate::header::Stamp;

/// Marks the `dtype` of a collective that computes in f16 because something is compressed.
const COMPRESSED: u8 = 0x80;

/// The stamp that both ends of each of the call's messages arrive at.
#[inline]
pub(super) fn of(call: &Call, context: u64, serial: u32) -> Stamp {
    let mut stamp = Stamp {
        context: context.into(),
        count: (call.count as u64).into(),
        serial: serial.into(),
        op: Op::Send as u8,
        wire: call.types.wire as u8,
        ..Stamp::default()
    };
    if call.op == Op::Barrier {
        (stamp.count, stamp.wire) = (0.into(), 0);
    } else if call.op.is_collective() {
        stamp.dtype = call.types.full() as u8 | if call.types.compressed() { COMPRESSED } else { 0 };
        stamp.root = (if call.op.is_rooted() { call.root as u32 } else { 0 }).into();
        stamp.function = if call.op.reduces() { call.function as u8 } else { 0 };
    }
    if call.op.is_collective() {
        stamp.op = call.op as u8;
    }
    stamp
}

/// Names the first argument in which two unequal stamps differ.
#[cold]
pub(super) fn mismatch(ours: &Stamp, theirs: &Stamp) -> Cause {
    let ([ours, theirs], last) = ([ours, theirs].map(words), FIELDS.len() - 1);
    let index = (0..last).find(|&index| ours[index] != theirs[index]).unwrap_or(last);
    Cause::Mismatch { what: FIELDS[index], ours: ours[index].clone(), theirs: theirs[index].clone() }
}

const FIELDS: [&str; 7] =
    ["call", "type", "type on the wire", "count", "root", "function", "number of earlier collectives"];

fn words(stamp: &Stamp) -> [String; FIELDS.len()] {
    fn name(known: Option<impl Display>, code: u8) -> String {
        known.map_or_else(|| format!("number {code}"), |known| known.to_string())
    }
    let dtype = stamp.dtype & !COMPRESSED;
    [
        if stamp.op == Op::Send as u8 {
            "send or recv".into()
        } else {
            name(Op::from_repr(stamp.op), stamp.op)
        },
        name(DType::from_repr(dtype), dtype) + if dtype == stamp.dtype { "" } else { " with compression" },
        name(DType::from_repr(stamp.wire), stamp.wire),
        stamp.count.to_string(),
        stamp.root.to_string(),
        name(Function::from_repr(stamp.function), stamp.function),
        stamp.serial.to_string(),
    ]
}
