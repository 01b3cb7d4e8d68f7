//! The stamp by which CPU ranks notice that they are in different calls (X1).

use std::fmt::Display;

use crate::call::{Call, Op};
use crate::element::{DType, Function};
use crate::failure::Cause;
use crate::header::Stamp;

/// The stamp that both ends of each of the call's messages arrive at.
#[inline]
pub(crate) fn of(call: &Call, context: u64, serial: u32) -> Stamp {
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
        stamp.dtype = call.types.full() as u8 | if call.types.compressed() { Stamp::COMPRESSED } else { 0 };
        stamp.root = (if call.op.is_rooted() { call.root as u32 } else { 0 }).into();
        stamp.function = if call.op.reduces() { call.function as u8 } else { 0 };
    }
    if call.op.is_collective() {
        stamp.op = call.op as u8;
    }
    stamp
}

/// The stamps of a communicator's latest collectives, each in the place that its serial gives.
#[derive(Debug, Default)]
pub(crate) struct History([Stamp; 8]);

impl History {
    #[inline]
    pub fn push(&mut self, stamp: Stamp) {
        self.0[stamp.serial.get() as usize % self.0.len()] = stamp;
    }

    /// The stamp of the collective `serial`, if it is kept.
    pub fn get(&self, serial: u32) -> Option<&Stamp> {
        let stamp = &self.0[serial as usize % self.0.len()];
        (stamp.serial == serial && stamp.context != 0).then_some(stamp)
    }

    /// How `theirs` differs from the collective that this rank made in its place, if it is known to.
    pub fn disagreement(&self, theirs: &Stamp, under_way: Option<u32>) -> Option<Cause> {
        let (ours, op) = (self.get(theirs.serial.get())?, Op::from_repr(theirs.op)?);
        if !op.is_collective() || communicator(ours.context.get()) != communicator(theirs.context.get()) {
            return None;
        }
        // Uneven blocks differ in count, and a rank with none may have named any type.
        let theirs =
            if op.is_varied() { Stamp { op: theirs.op, root: theirs.root, ..*ours } } else { *theirs };
        if *ours == (Stamp { context: ours.context, ..theirs }) {
            return None;
        }
        let (what, [here, there]) = difference(ours, &theirs)?;
        Some(match under_way == Some(ours.serial.get()) {
            true => Cause::Mismatch { what, ours: here, theirs: there },
            false => Cause::EarlierMismatch { op: words(ours)[0].clone(), what, ours: here, theirs: there },
        })
    }

    /// Explains a message whose stamp is not the one that its receive expects.
    #[cold]
    pub fn mismatch(&self, ours: &Stamp, theirs: &Stamp) -> Cause {
        let earlier = (ours.serial != theirs.serial).then(|| self.disagreement(theirs, None)).flatten();
        earlier.unwrap_or_else(|| {
            let whole = || ("stamp", [ours, theirs].map(|stamp| format!("{stamp:?}")));
            let (what, [ours, theirs]) = difference(ours, theirs).unwrap_or_else(whole);
            Cause::Mismatch { what, ours, theirs }
        })
    }
}

/// A stamp's context without its channel.
#[inline]
pub fn communicator(context: u64) -> u64 {
    context & !3
}

/// The first argument in which two stamps differ, and both values.
fn difference(ours: &Stamp, theirs: &Stamp) -> Option<(&'static str, [String; 2])> {
    let values = words(ours).into_iter().zip(words(theirs)).map(<[String; 2]>::from);
    FIELDS.into_iter().zip(values).find(|(_, [ours, theirs])| ours != theirs)
}

const FIELDS: [&str; 7] =
    ["call", "type", "type on the wire", "count", "root", "function", "number of earlier collectives"];

fn words(stamp: &Stamp) -> [String; FIELDS.len()] {
    fn name(known: Option<impl Display>, code: u8) -> String {
        known.map_or_else(|| format!("number {code}"), |known| known.to_string())
    }
    let dtype = stamp.dtype & !Stamp::COMPRESSED;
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
