//! The targets in `fuzz/` that need this crate's insides.

use crate::inbox::Inbox;
pub use crate::roce::fuzzing::{queue_pair, roce};
pub use crate::udp::fuzzing::{udp_cpu, udp_fpga};

/// Cuts an input into packets, each of which follows its length in two little-endian bytes.
pub fn packets(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = input.split_first_chunk()?;
        let packet;
        (packet, input) = rest.split_at(rest.len().min(u16::from_le_bytes(*len).into()));
        Some(packet)
    })
}

/// Takes all that `inbox` offers, in odd pieces, as a caller would.
pub(crate) fn drain(inbox: &mut Inbox) {
    while inbox.has_next() {
        if inbox.left() > 0 {
            assert!(inbox.read(&mut [0; 999]).is_ok_and(|len| len > 0));
        } else if inbox.header().is_err() {
            return;
        }
    }
}
