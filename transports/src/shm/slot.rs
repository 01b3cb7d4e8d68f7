//! What a slot holds: a run of payload, and for a message's first run its header.
//!
//! An eager header and up to 16 bytes of payload fit the slot's first cache line.

use accl_protocol::header::{Header, Kind, Stamp};
use accl_protocol::links::LinkError;

use super::ring::{NUMBER_BITS, WORDS};

/// The most payload that a slot itself holds.
pub const INLINE: usize = 16;

const PLACE_SHIFT: u32 = NUMBER_BITS;
/// The second half of the slot holds the whole header.
const LONG: u64 = 1 << (NUMBER_BITS + 2);

/// Where a run of payload is.
#[derive(Clone, Copy, Debug)]
pub enum Run {
    /// In the slot. It is the whole payload.
    Inline([u64; 2]),
    /// In the sender's pool.
    Pooled { offset: usize, len: usize },
    /// In the sender's arena, where the caller has it.
    Lent { offset: usize, len: usize },
}

impl Run {
    /// The run of at most [`INLINE`] `bytes`.
    #[inline]
    pub fn inline(bytes: &[u8]) -> Self {
        // Built in registers: reading back words that were stored as bytes would stall the CPU.
        let word = |bytes: &[u8]| match bytes.first_chunk() {
            Some(whole) => u64::from_le_bytes(*whole),
            None => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        Self::Inline([word(bytes), word(bytes.get(8..).unwrap_or_default())])
    }
}

/// Calls `publish` with the words of a slot.
#[inline]
pub fn encode(header: &Header, run: Run, publish: impl FnOnce(&[u64])) {
    let (place, data): (u64, [u64; 2]) = match run {
        Run::Inline(words) => (0, words),
        Run::Pooled { offset, len } => (1, [offset as u64, len as u64]),
        Run::Lent { offset, len } => (2, [offset as u64, len as u64]),
    };
    let stamp: [u64; 4] = zerocopy::transmute!(header.stamp);
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let short = [
        pair((place << PLACE_SHIFT) as u32, header.count),
        pair(header.tag, header.seqn),
        stamp[0],
        stamp[1],
        stamp[2],
        pair(stamp[3] as u32, header.src << 16 | u32::from(header.session)),
        data[0],
        data[1],
    ];
    let plain = header.kind == Kind::Eager && header.stream.is_none() && !header.host;
    if plain && header.address | stamp[3] >> 32 | u64::from(header.src >> 16) == 0 {
        return publish(&short);
    }
    let mut words: [u64; WORDS] = zerocopy::transmute!([short, zerocopy::transmute!(header.encode())]);
    words[0] |= LONG;
    publish(&words);
}

/// The header in a message's first slot.
#[inline]
pub fn header(word: impl Fn(usize) -> u64) -> Result<Header, LinkError> {
    if word(0) & LONG != 0 {
        let words: [u64; WORDS / 2] = std::array::from_fn(|index| word(WORDS / 2 + index));
        return Ok(Header::decode(&zerocopy::transmute!(words))?);
    }
    let stamp: Stamp = zerocopy::transmute!([word(2), word(3), word(4), u64::from(word(5) as u32)]);
    Ok(Header {
        count: (word(0) >> 32) as u32,
        tag: word(1) as u32,
        seqn: (word(1) >> 32) as u32,
        src: (word(5) >> 48) as u32,
        session: (word(5) >> 32) as u16,
        stamp,
        ..Header::default()
    })
}

/// The run in any slot.
#[inline]
pub fn run(word: impl Fn(usize) -> u64) -> Run {
    let (offset, len) = (word(6) as usize, word(7) as usize);
    match word(0) >> PLACE_SHIFT & 3 {
        0 => Run::Inline([word(6), word(7)]),
        1 => Run::Pooled { offset, len },
        _ => Run::Lent { offset, len },
    }
}
