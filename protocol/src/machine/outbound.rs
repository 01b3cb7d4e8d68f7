//! The steps that send.

use super::{Cursor, Progress, State, Worker};
use crate::Rank;
use crate::failure::Cause;
use crate::group::{Channel, Group};
use crate::header::{Header, Kind, Stamp};
use crate::links::{Hint, Links, Taken, Window};
use crate::machine::Ports;
use crate::roster::TUNED_SEGMENT;
use crate::schedule::Place;

impl<L: Links + ?Sized> Worker<'_, '_, L> {
    /// Sends transfers of `piece` elements as eager messages (E3), to memory or to a `stream`.
    #[inline]
    pub(super) fn send(
        &mut self,
        to: Rank,
        (from, len, piece): (Place, usize, usize),
        mut hint: Hint,
        stream: Option<u8>,
        cursor: &mut Cursor,
    ) -> Result<Progress, Cause> {
        self.restamp(to, 0);
        let tag = stream.map_or(self.tag(), u32::from);
        let mut header = Header { tag, stream, ..address(self.ports.group, self.state, to) };
        let (wire, dtype) = (self.memory.types.wire, self.memory.dtype(from));
        let mut payload = self.memory.bytes(from, len);
        let mut staging = Vec::new();
        if dtype != wire {
            (staging, hint) = (std::mem::take(&mut self.state.staging.0), Hint::default());
            if self.state.staging.1.replace(to) != Some(to) {
                crate::heap::resize(&mut staging, len * wire.width())?;
                self.memory.arithmetic.convert(&mut staging, wire, payload, dtype);
            }
            payload = &staging;
        }
        let piece = piece * wire.width();
        let segment = match self.state.channel {
            Channel::Firmware => self.ports.group.roster.segment(self.ports.group.rank, to, piece),
            _ => TUNED_SEGMENT,
        };
        let mut moved = false;
        let mut piece_end =
            if cursor.bytes < piece || piece == 0 { piece } else { (cursor.bytes / piece + 1) * piece };
        let progress = loop {
            let message = &payload[cursor.bytes..payload.len().min(piece_end).min(cursor.bytes + segment)];
            let sequence = self.state.sequence(self.ports.group, to).outbound;
            // Stream messages count up within a transfer, but use up no number (H5).
            header.seqn =
                sequence.wrapping_add(if stream.is_some() { (cursor.bytes / segment) as u32 } else { 0 });
            header.count = message.len() as u32;
            match self.state.post(self.ports, to, &header, message, hint)? {
                Taken::All => moved = true,
                taken => break Progress::unless_done(moved || taken == Taken::Part),
            }
            if stream.is_none() {
                self.state.sequence(self.ports.group, to).outbound = sequence.wrapping_add(1);
            }
            cursor.bytes += message.len();
            if cursor.bytes == payload.len() {
                break Progress::Done;
            } else if cursor.bytes == piece_end {
                piece_end += piece;
            }
        };
        if dtype != wire {
            self.state.staging = (staging, (progress != Progress::Done).then_some(to));
        }
        Ok(progress)
    }

    /// Offers a window of `len` elements (R1). A barrier's offer is empty and opens none.
    pub(super) fn offer(&mut self, to: Rank, count: usize, len: usize) -> Result<Progress, Cause> {
        let roster = &self.ports.group.roster;
        // A window of several blocks is allgather's, in which all but this rank's own are written.
        let writes = len.checked_div(count).map_or(0, |blocks| blocks.max(2) - 1);
        let window = Window { len: len * self.memory.types.wire.width(), writes };
        let lane = &mut self.state.lanes[to];
        // No schedule offers one rank two windows, so an open one is from an earlier try at this step.
        if len > 0 && lane.window == 0 {
            lane.window = self.ports.endpoint.open_window(roster.seats()[to].node, window.len);
            self.state.offered.push(to);
        }
        let header = Header {
            kind: Kind::Offer,
            count: count as u32,
            tag: self.tag(),
            // The same flag as on the FPGAs' own buffers keeps their mix-ups harmless (F14).
            host: len > 0 && roster.firmware().host_buffers,
            address: self.state.lanes[to].window,
            ..address(self.ports.group, self.state, to)
        };
        Ok(self.state.post(self.ports, to, &header, &[], Hint { window, ..Hint::default() })?.into())
    }

    /// Writes to the offered window (R2), then sends the done (R3, X3).
    pub(super) fn write(
        &mut self,
        to: Rank,
        (from, len): (Place, usize),
        offset: usize,
        cursor: &mut Cursor,
    ) -> Result<Progress, Cause> {
        let (payload, (window, host)) = (self.memory.bytes(from, len), self.state.lanes[to].target);
        let mut header = Header {
            kind: Kind::Write,
            count: payload.len() as u32,
            tag: self.tag(),
            seqn: self.state.sequence(self.ports.group, to).outbound,
            host,
            address: window.wrapping_add((offset * self.memory.types.wire.width()) as u64),
            ..address(self.ports.group, self.state, to)
        };
        if cursor.bytes == 0 {
            let taken = self.state.post(self.ports, to, &header, payload, Hint::default())?;
            cursor.bytes = if taken == Taken::All { payload.len() } else { 0 };
            return Ok(Progress::unless_done(taken != Taken::Nothing));
        }
        header.kind = Kind::Done;
        Ok(self.state.post(self.ports, to, &header, &[], Hint::default())?.into())
    }
}

impl State {
    #[inline]
    fn post<L: Links + ?Sized>(
        &mut self,
        ports: &mut Ports<'_, L>,
        to: Rank,
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, Cause> {
        let node = ports.group.roster.seats()[to].node;
        let taken = ports.endpoint.send(ports.links, (self.owner, node), header, payload, hint)?;
        self.send_blocked |= taken != Taken::All;
        self.fresh |= taken != Taken::Nothing;
        if !std::mem::replace(&mut self.lanes[to].unflushed, true) {
            self.unflushed.push(to);
        }
        Ok(taken)
    }
}

impl From<Taken> for Progress {
    fn from(taken: Taken) -> Self {
        if taken == Taken::All { Self::Done } else { Self::unless_done(taken == Taken::Part) }
    }
}

/// The fields that every message to `to` has. An FPGA gets no stamp (H2).
#[inline]
fn address(group: &Group, state: &State, to: Rank) -> Header {
    Header {
        src: group.rank as u32,
        session: group.roster.seats()[to].node as u16,
        stamp: if group.roster.is_fpga(to) { Stamp::default() } else { state.stamp },
        ..Header::default()
    }
}
