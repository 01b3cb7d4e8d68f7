//! What a SYN or a SYN-ACK says of its sender.

use accl_protocol::header::WORD;
use accl_transports::wire::MAX_PACKET;
use etherparse::{TcpOptionElement, TcpSlice};

/// No window is shifted further (RFC 7323).
const MAX_SHIFT: u8 = 14;

#[derive(Clone, Copy)]
pub struct Syn {
    pub number: u32,
    /// Whether it is a SYN-ACK.
    pub is_answer: bool,
    pub mss: Option<usize>,
    /// The window scale that it offers, or 0.
    pub shift: u8,
    /// Whether it offers what no card has: SACK or timestamps.
    pub has_other_options: bool,
    window: u16,
}

impl Syn {
    pub fn of(header: &TcpSlice<'_>) -> Self {
        let mut syn = Self {
            number: header.sequence_number(),
            is_answer: header.ack(),
            mss: None,
            shift: 0,
            has_other_options: false,
            window: header.window_size(),
        };
        for option in header.options_iterator().map_while(Result::ok) {
            match option {
                TcpOptionElement::MaximumSegmentSize(mss) => syn.mss = Some(mss.into()),
                TcpOptionElement::WindowScale(shift) => syn.shift = shift.min(MAX_SHIFT),
                TcpOptionElement::Noop => {}
                _ => syn.has_other_options = true,
            }
        }
        syn
    }

    /// Whether it is as EasyNet's engine makes them, with a stream that starts on a word (`tx_engine.cpp:488-503`).
    pub fn is_a_cards(&self) -> bool {
        let is_aligned = (self.number.wrapping_add(1) as usize).is_multiple_of(WORD);
        is_aligned && self.mss == Some(MAX_PACKET) && self.window == u16::MAX && !self.has_other_options
    }
}
