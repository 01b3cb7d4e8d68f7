//! The faults of eager calls: first those of the schedules, then those of the datapath.

use super::{DATAGRAM_ORDER_ADVICE, F7_SLOTS, Inquiry, Receive, Refusal, Verdict};
use crate::Rank;
use crate::call::{Op, Types};
use crate::element::DType;
use crate::header::WORD;
use crate::schedule::{allreduce_piece, piece};
use crate::settings::Fault;

impl Inquiry<'_> {
    pub(super) fn eager(&self) -> Verdict {
        self.operand_types()?;
        match self.call.op {
            Op::Allreduce => self.allreduce()?,
            Op::Bcast => self.bcast()?,
            _ => {}
        }
        let (mut receiver, mut leaked) = (0, 0);
        self.receives(|receive| {
            let earlier = if receiver == receive.to { leaked } else { 0 };
            (receiver, leaked) = (receive.to, earlier + (receive.messages - 1) * receive.times);
            self.datapath(receive, leaked)
        })
    }

    fn operand_types(&self) -> Verdict {
        let (size, Types { input, output, wire, .. }) = (self.size, self.call.types);
        let narrows = (input, output) == (DType::F32, DType::F16);
        let unnamed = narrows && wire != DType::F16;
        let (one_type, f16_wire) =
            ("use buffers of one type, and convert with copy", "name f16 as the wire type on every rank");
        let sends_f16 = || "would send f16 where the call has f32 on the wire".into();
        match self.call.op {
            Op::Allreduce => self.refuse(Fault::F15, input != output, 0..size, one_type, || {
                format!("would read its {output} output as {input}")
            }),
            Op::Allgather if size > 2 => self.refuse(Fault::F15, narrows, 0..size, one_type, || {
                "would pass on its f16 output as if it were f32".into()
            }),
            Op::Allgather => self.refuse(Fault::F15, unnamed, 0..size, f16_wire, sends_f16),
            Op::Reduce => {
                self.refuse(Fault::F15, unnamed, [(self.call.root + 1) % size], f16_wire, sends_f16)
            }
            _ => Ok(()),
        }
    }

    fn allreduce(&self) -> Verdict {
        let (size, piece) = (self.size, allreduce_piece(self.roster, &self.call));
        self.refuse(Fault::F1, piece == 0, 0..size, "raise rx_buffer_size", || {
            format!("would hang, since a buffer holds fewer elements than the {size} ranks")
        })?;
        let last = self.call.count.checked_rem(piece).unwrap_or(0);
        let empty = last > 0 && last.div_ceil(size) * (size - 1) >= last;
        self.refuse(Fault::F1, empty, 0..size, "pad the buffer to a multiple of the ranks", || {
            format!("would hang, since its last piece, with a count of {last}, leaves one of {size} ranks no share")
        })
    }

    fn bcast(&self) -> Verdict {
        let (root, piece) = (self.call.root, piece(self.roster, &self.call));
        let repeats = root == self.size - 1 && self.call.count > piece;
        self.refuse(Fault::F2, repeats, [root], "use another root, or one call for each piece", || {
            format!("is the last rank, and as root would send its first {piece} elements over and over")
        })
    }

    /// U4 is the network's, so `fixed_faults` does not lift it.
    fn datagram_order(&self, from: Rank, to: Rank, payload: usize) -> Verdict {
        if !self.roster.is_fpga(from) || payload <= self.roster.medium().max_fpga_payload() {
            return Ok(());
        }
        Err(Box::new(Refusal {
            fault: Fault::U4,
            rank: from,
            effect: format!(
                "would send rank {to} a message of {payload} bytes, whose datagrams could change places \
                 unnoticed"
            ),
            advice: DATAGRAM_ORDER_ADVICE,
            safe_count: None,
        }))
    }

    /// `leaked` counts what the receiver's receives leave in the queue of F7, up to and with these.
    fn datapath(&self, receive: Receive, leaked: usize) -> Verdict {
        let (Receive { from, to, transfer, bytes, transfers, messages, .. }, firmware) =
            (receive, self.roster.firmware());
        let segment = self.roster.segment(from, to, transfer);
        let ragged = transfer > segment && !segment.is_multiple_of(WORD);
        let (align, loses) = ("make max_segment_size a multiple of 64", || {
            format!(
                "would lose bytes where {transfer} bytes from rank {from} to rank {to} are cut every {segment}"
            )
        });
        self.refuse(Fault::F8, ragged, [from], align, loses)?;
        if !self.roster.is_fpga(to) {
            self.whole_words(transfer | bytes, [from])?;
            self.datagram_order(from, to, transfer.min(segment))?;
        }
        if self.call.op == Op::StreamPut {
            return Ok(());
        }
        self.refuse(Fault::F17, ragged, [to], align, loses)?;
        let ragged = transfers > 1 && !transfer.is_multiple_of(WORD);
        self.refuse(Fault::F17, ragged, [to], "make rx_buffer_size a multiple of 128", || {
            format!(
                "would shift elements in a receive of pieces of {transfer} bytes, which are no multiple of 64"
            )
        })?;
        let (longest, room) = (transfer.min(segment), firmware.rx_buffer_size);
        self.refuse(
            Fault::F13,
            longest > room,
            [to],
            "lower its max_segment_size to rx_buffer_size",
            || format!("would overrun a receive buffer of {room} bytes with a message of {longest}"),
        )?;
        let (buffers, larger) = (firmware.rx_buffer_count, "raise rx_buffer_size and max_segment_size");
        self.refuse(Fault::F12, messages > buffers, [to], larger, || {
            format!("would hang on a receive of {messages} messages, having {buffers} buffers")
        })?;
        self.refuse(Fault::F7, leaked >= F7_SLOTS, [to], larger, || {
            format!("would hang: receives that span messages leave {leaked} entries in a queue of {F7_SLOTS}")
        })
    }
}
