//! The checksum that ends a packet. It also covers the IP and UDP headers, which a socket hides (Q4).

use std::net::SocketAddrV4;
use std::sync::LazyLock;

use super::packet::{BTH, ICRC, OVERHEAD};
use crate::packets::MAX_PACKET;
use crate::rdma::Dialect;

/// What Coyote sends in its place (Q7).
pub const COYOTE: [u8; ICRC] = 0xdead_beef_u32.to_le_bytes();

/// The IPv4 and UDP headers.
pub(super) const HEADERS: usize = 20 + 8;

const DONT_FRAGMENT: u8 = 0x40;

/// The polynomial of CRC-32, and the number one, with the lowest power in the highest bit.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// The two ends of a datagram.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The sender.
    pub from: SocketAddrV4,
    /// The receiver.
    pub to: SocketAddrV4,
}

impl Flow {
    /// Fills in the checksum of a packet that is number `index` of one send, which Linux makes its IP ID.
    #[inline]
    pub(super) fn seal(&self, dialect: Dialect, packet: &mut [u8], index: usize) {
        let checksum = match dialect {
            Dialect::Standard => self.checksum(packet, index as u16).to_le_bytes(),
            Dialect::Coyote => COYOTE,
        };
        let at = packet.len() - ICRC;
        packet[at..].copy_from_slice(&checksum);
    }

    /// Whether some IP ID makes the checksum of `packet` right.
    pub fn verifies(&self, packet: &[u8]) -> bool {
        let (Some(stated), BTH..) = (packet.last_chunk(), packet.len().saturating_sub(ICRC)) else {
            return false;
        };
        // A CRC is linear, so running the difference back to the ID's place shows what was there.
        let Some(&rewind) = REWIND.get(HEADERS - 4 + packet.len() - ICRC) else { return false };
        let difference = self.checksum(packet, 0) ^ u32::from_le_bytes(*stated);
        matches!(multiply(difference, rewind).to_le_bytes(), [_, _, 0 | DONT_FRAGMENT, 0])
    }

    /// The fields that may change on the way count as ones, and so do eight bytes before the IP header.
    fn checksum(&self, packet: &[u8], id: u16) -> u32 {
        let mut masked = [0xff; 8 + HEADERS + BTH];
        let mut set = |at: usize, bytes: &[u8]| masked[8 + at..][..bytes.len()].copy_from_slice(bytes);
        set(0, &[0x45]);
        set(2, &((HEADERS + packet.len()) as u16).to_be_bytes());
        set(4, &id.to_be_bytes());
        set(6, &[DONT_FRAGMENT, 0]);
        set(9, &[libc::IPPROTO_UDP as u8]);
        set(12, &self.from.ip().octets());
        set(16, &self.to.ip().octets());
        set(20, &self.from.port().to_be_bytes());
        set(22, &self.to.port().to_be_bytes());
        set(24, &((8 + packet.len()) as u16).to_be_bytes());
        set(HEADERS, &packet[..4]);
        set(HEADERS + 5, &packet[5..BTH]);
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&masked);
        hasher.update(&packet[BTH..packet.len() - ICRC]);
        hasher.finalize()
    }
}

/// By a number of bytes: the factor that undoes a CRC's steps over that many zeros.
static REWIND: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let back = |value: u32, _| if value & ONE == 0 { value << 1 } else { (value ^ POLYNOMIAL) << 1 | 1 };
    let factors = std::iter::successors(Some(ONE), |&factor| Some((0..8).fold(factor, back)));
    factors.take(HEADERS + OVERHEAD + MAX_PACKET).collect()
});

fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= right * (left >> bit & 1);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}
