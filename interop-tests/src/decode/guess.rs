//! Telling a header from other bytes. ACCL has no port of its own, and its header no magic number.

use accl_peer::cluster::MAX_RANKS;
use accl_protocol::call::Op;
use accl_protocol::element::{DType, Function};
use accl_protocol::header::{Header, Kind, Stamp, WORD};
use accl_transports::wire::Greeting;

use super::packet::Span;

/// The longest payload that a header without a stamp is believed to have.
const MAX_PLAIN_PAYLOAD: usize = 16 << 20;

/// Whose framing a flow has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// An FPGA is at one end: no stamps, and packets that follow P1 to P5.
    Fpga,
    /// Two CPU ranks: stamps, and messages end to end.
    Cpu,
}

/// Whether messages of this kind are CPU ranks' own, with text for a payload.
pub fn is_text(kind: Kind) -> bool {
    kind as u8 >= Kind::Hello as u8
}

/// The header that `bytes` start with, and its framing, if every field is one that a rank would send.
#[inline]
pub fn header(bytes: &[u8]) -> Option<(Header, Framing)> {
    let header = Header::decode(bytes.first_chunk()?).ok()?;
    let Header { kind, count, tag, src, session, stream, stamp, .. } = header;
    let small = (1..=MAX_PLAIN_PAYLOAD).contains(&(count as usize));
    let (likely, framing) = match kind {
        _ if is_text(kind) => {
            // A notice may have a whole stamp, or only a context (X8).
            let stamped = stamp == Stamp { context: stamp.context, ..Stamp::default() } || is_stamp(&stamp);
            (small && stamped && (tag, stream, header.address) == (0, None, 0), Framing::Cpu)
        }
        _ if stamp != Stamp::default() => (is_stamp(&stamp), Framing::Cpu),
        Kind::Eager => (small && stream.is_none_or(|id| tag == u32::from(id)), Framing::Fpga),
        _ => (kind != Kind::Write && stream.is_none(), Framing::Fpga),
    };
    (likely && (src as usize).max(session.into()) < MAX_RANKS).then_some((header, framing))
}

/// Where the first header in a packet is, when the bytes before the packet are not known.
///
/// A flow that is known to be `ours` may cut its packets anywhere.
pub fn find(packet: Span<'_>, framing: Option<Framing>, ours: bool) -> Option<usize> {
    let fits = |(header, found): (Header, Framing)| {
        let len = WORD + header.payload_len();
        // Without a stamp a header is mostly zeros, so the packet's length has to bear it out.
        let borne_out = packet.len >= len || (packet.len > WORD && packet.len.is_multiple_of(WORD));
        framing.is_none_or(|framing| framing == found) && (found == Framing::Cpu || borne_out || ours)
    };
    if header(packet.seen).is_some_and(fits) || packet.seen.get(..WORD).and_then(Greeting::decode).is_some() {
        return Some(0);
    } else if framing == Some(Framing::Fpga) {
        return None;
    }
    // This reads all traffic that is not ACCL. A stamp ends in four zeros, so every fourth byte is enough to look at.
    let stamped = |word: &[u8]| word[60..] == [0; 4] && word[56] != 0 && header(word).is_some();
    let zeros = (WORD - 4..packet.seen.len()).step_by(4).filter(|&at| packet.seen[at] == 0);
    let mut starts = zeros.flat_map(|at| at.saturating_sub(WORD - 1)..=at - (WORD - 4));
    starts.find(|&at| packet.seen.get(at..at + WORD).is_some_and(stamped))
}

/// How many of the bytes that follow a payload in a TCP packet are padding, with `to_word` left in its last word (P2).
///
/// An FPGA pads nothing, and a CPU rank pads with zeros. No header starts with four zeros (P5). A further word
/// would not be padding: a card reads it as a header (`tcp_depacketizer.cpp:147`).
pub fn padding(rest: Span<'_>, to_word: usize) -> usize {
    let zeros = rest.seen.iter().take(to_word).take_while(|&&byte| byte == 0).count();
    let fits = |&len: &usize| {
        if len == rest.len {
            return zeros >= rest.seen.len();
        }
        len <= zeros && rest.seen.get(len..).and_then(header).is_some() && header(rest.seen).is_none()
    };
    let partial = if (4..to_word).contains(&rest.len) { rest.len } else { 0 };
    [to_word, partial].into_iter().find(fits).unwrap_or(0)
}

fn is_stamp(stamp: &Stamp) -> bool {
    let is_type = |code| DType::from_repr(code).is_some();
    let types = match Op::from_repr(stamp.op) {
        Some(Op::Barrier) => (stamp.dtype, stamp.wire, stamp.count.get()) == (0, 0, 0),
        Some(Op::Send) => stamp.dtype == 0 && is_type(stamp.wire),
        Some(op) => op.is_collective() && is_type(stamp.dtype & !Stamp::COMPRESSED) && is_type(stamp.wire),
        None => false,
    };
    // A context is a hash, so small numbers in a payload do not pass for one.
    let context = matches!(stamp.context.get() & 7, 4..=6) && stamp.context.get() >> 40 != 0;
    let ranges = (stamp.root.get() as usize) < MAX_RANKS && stamp.count.get() >> 48 == 0;
    types && context && ranges && Function::from_repr(stamp.function).is_some() && stamp.reserved == [0; 4]
}
