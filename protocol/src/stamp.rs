//! The stamp by which CPU ranks notice that they are in different calls (X1).

use std::fmt::Display;

use crate::call::{Call, Op};
use crate::element::{DType, Function};
use crate::failure::Cause;
use crate::header::Stamp;
use crate::roster::Roster;
use crate::schedule::allreduce_piece;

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

/// A communicator's latest collectives, each in the place that its serial gives.
#[derive(Debug, Default)]
pub(crate) struct History([Collective; 8]);

/// A collective that this rank has started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Collective {
    /// Its stamp.
    pub stamp: Stamp,
    /// Whether it is a rendezvous, which its stamp does not show (E1).
    pub rendezvous: bool,
}

impl History {
    #[inline]
    pub fn push(&mut self, collective: Collective) {
        self.0[collective.stamp.serial.get() as usize % self.0.len()] = collective;
    }

    /// The collective `serial`, if it is kept.
    pub fn get(&self, serial: u32) -> Option<&Collective> {
        let collective = &self.0[serial as usize % self.0.len()];
        (collective.stamp.serial == serial && collective.stamp.context != 0).then_some(collective)
    }

    /// How another rank's collective differs from the one that this rank made in its place, if it is
    /// known to. `rendezvous` is that rank's protocol, if that is known.
    pub fn disagreement(
        &self,
        roster: &Roster,
        theirs: &Stamp,
        rendezvous: Option<bool>,
        under_way: Option<u32>,
    ) -> Option<Cause> {
        let (own, op) = (self.get(theirs.serial.get())?, Op::from_repr(theirs.op)?);
        let ours = &own.stamp;
        if !op.is_collective() || communicator(ours.context.get()) != communicator(theirs.context.get()) {
            return None;
        }
        // Uneven blocks differ in count, and a rank with none may have named any type.
        let theirs = match op.is_varied() {
            true => Stamp { op: theirs.op, root: theirs.root, ..*ours },
            false => without_buffer_types(roster, ours, theirs),
        };
        let (what, [here, there]) = if *ours != (Stamp { context: ours.context, ..theirs }) {
            difference(ours, &theirs)?
        } else if rendezvous? != own.rendezvous {
            protocols(own.rendezvous)
        } else {
            return None;
        };
        Some(match under_way == Some(ours.serial.get()) {
            true => Cause::Mismatch { what, ours: here, theirs: there },
            false => Cause::EarlierMismatch { op: words(ours)[0].clone(), what, ours: here, theirs: there },
        })
    }

    /// Judges a message whose stamp is not the one that its receive expects.
    #[cold]
    pub fn compare(&self, roster: &Roster, ours: &Stamp, theirs: &Stamp) -> Result<(), Cause> {
        if ours.serial != theirs.serial
            && let Some(earlier) = self.disagreement(roster, theirs, None, None)
        {
            return Err(earlier);
        }
        let theirs = without_buffer_types(roster, ours, theirs);
        if *ours == theirs {
            return Ok(());
        }
        let whole = || ("stamp", [ours, &theirs].map(|stamp| format!("{stamp:?}")));
        let (what, [ours, theirs]) = difference(ours, &theirs).unwrap_or_else(whole);
        Err(Cause::Mismatch { what, ours, theirs })
    }
}

/// `theirs` with the buffers' type of `ours`, wherever the two may differ in that.
///
/// Beside an FPGA each rank chooses its buffers' types, as FPGAs do, and only the wire's must agree
/// (A2). But an allreduce of several pieces puts its blocks where the uncompressed type says (C9).
fn without_buffer_types(roster: &Roster, ours: &Stamp, theirs: &Stamp) -> Stamp {
    let count = ours.count.get() as usize;
    let piece = |stamp: &Stamp| {
        let full = DType::from_repr(stamp.dtype & !Stamp::COMPRESSED)?;
        Some(allreduce_piece(roster, &Call::new(Op::Allreduce, count, full)).min(count))
    };
    let same_blocks = ours.op != Op::Allreduce as u8 || piece(ours) == piece(theirs);
    if roster.has_fpga() && ours.wire == theirs.wire && same_blocks {
        Stamp { dtype: ours.dtype, ..*theirs }
    } else {
        *theirs
    }
}

const PROTOCOL: &str = "protocol, which max_eager_bytes, compression and streams decide";

/// How a receive differs from a send that has chosen the other protocol.
pub(crate) fn across_protocols(ours: &Stamp, rendezvous: bool, theirs: &Stamp) -> Cause {
    let (what, [ours, theirs]) = difference(ours, theirs).unwrap_or_else(|| protocols(rendezvous));
    Cause::Mismatch { what, ours, theirs }
}

/// The difference between calls that agree in all but their protocol, given this rank's.
fn protocols(rendezvous: bool) -> (&'static str, [String; 2]) {
    (PROTOCOL, [protocol(rendezvous).into(), protocol(!rendezvous).into()])
}

/// A protocol's name.
pub(crate) fn protocol(rendezvous: bool) -> &'static str {
    if rendezvous { "rendezvous" } else { "eager" }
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
