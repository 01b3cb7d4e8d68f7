//! The steps that receive.

use zerocopy::IntoBytes;

use super::memory::Memory;
use super::{Cursor, Progress, Worker};
use crate::Rank;
use crate::endpoint::{Fragment, Want};
use crate::failure::Cause;
use crate::group::Group;
use crate::header::{Header, Kind, Stamp, TAG_ANY};
use crate::links::Links;
use crate::schedule::Landing;

impl<L: Links + ?Sized> Worker<'_, '_, L> {
    /// Takes eager messages, in sequence, until `len` elements have come (M1 to M3).
    #[inline]
    pub(super) fn recv(
        &mut self,
        from: Rank,
        landing: &Landing,
        len: usize,
        cursor: &mut Cursor,
    ) -> Result<Progress, Cause> {
        if !self.claim(from)? {
            return Ok(Progress::Stuck);
        }
        self.restamp(from, 1);
        let (total, tag) =
            (len * self.memory.types.wire.width(), self.state.envelope.map_or(self.tag(), |sent| sent.tag));
        let (node, mut want, stamp) = self.source(from, Kind::Eager);
        let mut moved = false;
        loop {
            let sequence = self.state.sequence(self.ports.group, from).inbound;
            want.key = self.ports.group.aliased[from].then_some(u64::from(sequence));
            let Some(fragment) = self.ports.endpoint.pull(self.ports.links, node, &want)? else {
                let Some(fewer) = self.state.persistence.1.checked_sub(1) else { break };
                self.state.persistence.1 = fewer;
                continue;
            };
            let (header, offset) = fragment.position();
            let (rest, lacking) = (header.payload_len() - offset, total - cursor.bytes);
            check_stamp(self.ports.group, &stamp, header)?;
            if header.seqn != sequence {
                return Err(Cause::Sequence { expected: sequence, arrived: header.seqn });
            } else if header.tag != tag && header.tag != TAG_ANY {
                return Err(Cause::Tag { expected: tag, arrived: header.tag });
            } else if rest > lacking {
                return Err(Cause::Overlong { expected: lacking, arrived: rest });
            }
            if rest == 0 {
                fragment.dismiss();
            } else {
                match absorb(fragment, rest, &mut self.memory, landing, cursor)? {
                    0 => break,
                    taken if taken < rest => {
                        moved = true;
                        continue;
                    }
                    _ => {}
                }
            }
            (self.state.sequence(self.ports.group, from).inbound, moved) = (sequence.wrapping_add(1), true);
            if cursor.bytes == total {
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::unless_done(moved))
    }

    /// Takes the next offer from `from` that has the call's tag (M5).
    ///
    /// An FPGA may have offers out for several of its calls. A CPU rank offers in the order of its calls.
    pub(super) fn await_offer(&mut self, from: Rank, len: usize) -> Result<Progress, Cause> {
        let tag = self.tag();
        let (node, mut want, stamp) = self.source(from, Kind::Offer);
        want.key = self.ports.group.roster.is_fpga(from).then_some(tag.into());
        let Some(fragment) = self.ports.endpoint.pull(self.ports.links, node, &want)? else {
            return Ok(Progress::Stuck);
        };
        let (header, _) = fragment.position();
        check_stamp(self.ports.group, &stamp, header)?;
        if header.tag != tag {
            return Err(Cause::Tag { expected: tag, arrived: header.tag });
        } else if header.count as usize != len {
            return Err(Cause::Mismatch {
                what: "count",
                ours: len.to_string(),
                theirs: header.count.to_string(),
            });
        }
        self.state.lanes[from].target = (header.address, header.host);
        fragment.dismiss();
        Ok(Progress::Done)
    }

    /// Takes `len` elements written at `offset` into the window, and then their done (R2, R3).
    pub(super) fn await_write(
        &mut self,
        from: Rank,
        landing: &Landing,
        (offset, len): (usize, usize),
        takes_turns: bool,
        cursor: &mut Cursor,
    ) -> Result<Progress, Cause> {
        if takes_turns && self.state.turn.is_some_and(|turn| turn != from) {
            return Ok(Progress::Stuck);
        }
        let (width, tag) = (self.memory.types.wire.width(), self.tag());
        let (total, start) = (len * width, self.state.lanes[from].window + (offset * width) as u64);
        let (node, done, stamp) = self.source(from, Kind::Done);
        let mut moved = false;
        while cursor.bytes < total {
            // A write comes in order, as one message or as one for each packet.
            let address = cursor.message.unwrap_or(start + cursor.bytes as u64);
            let want = Want { kind: Kind::Write, channel: 0, serial: 0, key: Some(address) };
            let Some(fragment) = self.ports.endpoint.pull(self.ports.links, node, &want)? else { break };
            let (header, offset) = fragment.position();
            let rest = header.payload_len() - offset;
            if rest == 0 || rest > total - cursor.bytes {
                return Err(Cause::StrayWrite { address, len: header.payload_len() });
            }
            match absorb(fragment, rest, &mut self.memory, landing, cursor)? {
                0 => break,
                taken => (cursor.message, moved) = ((taken < rest).then_some(address), true),
            }
            if takes_turns {
                self.state.turn = Some(from);
            }
        }
        // The done is looked for only now, since the emulator may deliver it before its write.
        let done = Want { key: Some(start), ..done };
        let fragment = if cursor.bytes < total {
            None
        } else {
            self.ports.endpoint.pull(self.ports.links, node, &done)?
        };
        let Some(fragment) = fragment else { return Ok(Progress::unless_done(moved)) };
        let (header, _) = fragment.position();
        check_stamp(self.ports.group, &stamp, header)?;
        if header.tag != tag {
            return Err(Cause::Tag { expected: tag, arrived: header.tag });
        } else if header.count as usize != total {
            return Err(Cause::StrayWrite { address: start, len: header.count as usize });
        }
        fragment.dismiss();
        if takes_turns {
            self.state.turn = None;
        }
        Ok(Progress::Done)
    }

    /// Says whether the call knows which send it receives, as only one on the matched channel may not.
    #[inline]
    fn claim(&mut self, from: Rank) -> Result<bool, Cause> {
        let (Some(posting), None) = (self.state.posting, self.state.envelope) else { return Ok(true) };
        let node = self.ports.group.roster.seats()[from].node;
        for _ in 0..=self.state.persistence.1 {
            if let Some(envelope) = self.ports.endpoint.seek(self.ports.links, node, posting)? {
                (self.state.envelope, self.state.stamp.serial) = (Some(envelope), envelope.serial.into());
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The node of `from`, what selects its messages of `kind`, and the stamp that they must have.
    #[inline]
    fn source(&self, from: Rank, kind: Kind) -> (usize, Want, Stamp) {
        let roster = &self.ports.group.roster;
        let (channel, stamp) = match roster.is_fpga(from) {
            true => (Want::fpga_channel(from as u32), Stamp::default()),
            false => (self.state.stamp.context.get(), self.state.stamp),
        };
        (
            roster.seats()[from].node,
            Want { kind, channel, serial: self.state.envelope.map_or(0, |sent| sent.serial), key: None },
            stamp,
        )
    }
}

#[inline]
fn check_stamp(group: &Group, ours: &Stamp, header: &Header) -> Result<(), Cause> {
    if ours.as_bytes() == header.stamp.as_bytes() {
        Ok(())
    } else {
        group.history.compare(&group.roster, ours, &header.stamp)
    }
}

/// Lands what has arrived of the `rest` of a message, and returns how many bytes that was.
#[inline]
fn absorb<L: Links + ?Sized>(
    fragment: Fragment<'_, L>,
    rest: usize,
    memory: &mut Memory<'_>,
    landing: &Landing,
    cursor: &mut Cursor,
) -> Result<usize, Cause> {
    let wire = memory.types.wire;
    let (shift, mask) = (wire.width().trailing_zeros(), wire.width() - 1);
    let (landed, cut) = (cursor.bytes >> shift, cursor.bytes & mask);
    let taken = if landing.local.is_none() && !memory.streaming && memory.dtype(landing.into) == wire {
        let into = memory.bytes_mut(landing.into.skip(landed), (cut + rest + mask) >> shift);
        fragment.read(&mut into[cut..cut + rest])?
    } else {
        fragment.visit(|mut bytes| {
            let mut landed = landed;
            if cut > 0 {
                let (end, others) = bytes.split_at(bytes.len().min(wire.width() - cut));
                cursor.carry[cut..cut + end.len()].copy_from_slice(end);
                if cut + end.len() < wire.width() {
                    return;
                }
                memory.land(landing, landed, &cursor.carry[..wire.width()]);
                (landed, bytes) = (landed + 1, others);
            }
            let (whole, start) = bytes.split_at(bytes.len() & !mask);
            memory.land(landing, landed, whole);
            if !start.is_empty() {
                cursor.carry[..start.len()].copy_from_slice(start);
            }
        })?
    };
    cursor.bytes += taken;
    Ok(taken)
}
