//! The TCP segments of an Ethernet capture, for a test to change. Their checksums stay as they were.

use super::rig::{Capture, IP};

const TCP: usize = IP + 20;

#[derive(Clone)]
pub struct Segment {
    pub frame: Vec<u8>,
}

impl Capture {
    /// Each with its place among the frames.
    pub fn segments(&self) -> impl Iterator<Item = (usize, Segment)> {
        self.frames.iter().enumerate().filter_map(|(at, frame)| Some((at, Segment::of(frame)?)))
    }

    /// Adds `shift` to the sequence numbers of the host whose address ends in `host`.
    pub fn renumber(&mut self, host: u8, shift: u32) {
        for (at, mut segment) in Vec::from_iter(self.segments()) {
            let field = if segment.is_from(host) { 4 } else { 8 };
            segment.set(field, &segment.word(field).wrapping_add(shift).to_be_bytes());
            self.frames[at] = segment.frame;
        }
    }
}

impl Segment {
    pub const SYN: u8 = 2;
    pub const RST: u8 = 4;

    pub fn of(frame: &[u8]) -> Option<Self> {
        let is_tcp = frame[12..14] == [8, 0] && frame[IP + 9] == 6;
        let len = usize::from(u16::from_be_bytes([frame[IP + 2], frame[IP + 3]]));
        is_tcp.then(|| Self { frame: frame[..IP + len].to_vec() })
    }

    pub fn is_from(&self, host: u8) -> bool {
        self.frame[IP + 15] == host
    }

    pub fn flags(&self) -> u8 {
        self.frame[TCP + 13]
    }

    pub fn acknowledgement(&self) -> u32 {
        self.word(8)
    }

    pub fn payload(&self) -> &[u8] {
        &self.frame[TCP + usize::from(self.frame[TCP + 12] >> 4) * 4..]
    }

    pub fn set_flags(&mut self, flags: u8) {
        self.set(13, &[flags]);
    }

    pub fn set_acknowledgement(&mut self, number: u32) {
        self.set(8, &number.to_be_bytes());
    }

    /// The MSS is a SYN's first option.
    pub fn set_mss(&mut self, mss: u16) {
        self.set(22, &mss.to_be_bytes());
    }

    pub fn append(&mut self, payload: &[u8]) {
        self.frame.extend(payload);
        let len = (self.frame.len() - IP) as u16;
        self.frame[IP + 2..][..2].copy_from_slice(&len.to_be_bytes());
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(*self.frame[TCP + at..].first_chunk().unwrap())
    }

    fn set(&mut self, at: usize, bytes: &[u8]) {
        self.frame[TCP + at..][..bytes.len()].copy_from_slice(bytes);
    }
}
