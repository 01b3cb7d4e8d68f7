//! One end of a connection, as CPU ranks and Coyote's hosts describe it (Q6, Q13).

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::packets::MAX_PACKET;

/// The bytes in the record that Coyote's hosts exchange, its `ibvQ`.
pub const ENDPOINT_BYTES: usize = size_of::<Record>();

/// The UDP port of RoCE v2.
pub const ROCE_PORT: u16 = 4791;

/// The bit of a partition key that marks a full member. The others name the partition.
pub const FULL_MEMBER: u16 = 1 << 15;

/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBERS: u32 = 1 << 24;

/// What a peer must know to reach a queue pair. CPU ranks send it as it is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QueuePair {
    /// The first address that takes a WRITE, and the one after the last.
    pub writable: [u64; 2],
    pub gid: [u8; 16],
    pub number: u32,
    /// The number of the first packet that it sends.
    pub psn: u32,
    pub rkey: u32,
    /// The most payload bytes in a packet.
    pub mtu: u32,
    pub udp_port: u16,
    /// Its port's address on InfiniBand. Zero on Ethernet.
    pub lid: u16,
    pub partition_key: u16,
    pub reserved: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    ip: U32,
    number: U32,
    psn: U32,
    rkey: U32,
    address: U64,
    size: U32,
    /// The IP address as eight hex digits, four times.
    gid: [[u8; 8]; 4],
    nul_and_padding: [u8; 4],
}

impl QueuePair {
    /// A queue pair at `ip` that takes any write and full packets, and starts at a random number.
    pub fn new(ip: Ipv6Addr, number: u32, rkey: u32) -> Self {
        Self {
            writable: [0, u64::MAX],
            gid: ip.octets(),
            number,
            psn: fastrand::u32(..NUMBERS),
            rkey,
            mtu: MAX_PACKET as u32,
            udp_port: ROCE_PORT,
            lid: 0,
            partition_key: u16::MAX,
            reserved: 0,
        }
    }

    /// Fails if either end would drop the other's packets for their partition key.
    pub fn check_partition(&self, theirs: &Self) -> Result<(), String> {
        let (ours, theirs) = (self.partition_key, theirs.partition_key);
        if ours | FULL_MEMBER == theirs | FULL_MEMBER && (ours | theirs) & FULL_MEMBER != 0 {
            return Ok(());
        }
        Err(format!(
            "its partition key is {theirs:#06x} and this rank's {ours:#06x}; set partition_key under [rdma] to a \
             partition of both, in which at least one is a full member"
        ))
    }

    /// Reads what a CPU rank sent.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let fits = |mtu: u32| mtu.is_power_of_two() && (256..=MAX_PACKET as u32).contains(&mtu);
        Self::read_from_bytes(bytes).ok().filter(|end| end.number.max(end.psn) < NUMBERS && fits(end.mtu))
    }

    /// Reads the record of the rank at `ip`.
    pub fn from_record(bytes: &[u8], ip: Ipv4Addr) -> Result<Self, String> {
        let record = Record::read_from_bytes(bytes).map_err(|_| {
            format!("its endpoint has {} bytes, but Coyote's `ibvQ` has {ENDPOINT_BYTES}", bytes.len())
        })?;
        let theirs = Ipv4Addr::from(record.ip.get());
        if theirs != ip {
            return Err(format!("the endpoint that was imported for it is that of {theirs}"));
        }
        // Coyote too keeps only the low bits.
        let end = Self::new(ip.to_ipv6_mapped(), record.number.get() % NUMBERS, record.rkey.get());
        Ok(Self { psn: record.psn.get() % NUMBERS, ..end })
    }

    /// The record of this queue pair at `ip`. It names no memory, since offers do that.
    pub fn to_record(self, ip: Ipv4Addr) -> [u8; ENDPOINT_BYTES] {
        let mut digits = [0; 8];
        digits.copy_from_slice(format!("{:08x}", ip.to_bits()).as_bytes());
        zerocopy::transmute!(Record {
            ip: ip.to_bits().into(),
            number: self.number.into(),
            psn: self.psn.into(),
            rkey: self.rkey.into(),
            address: 0.into(),
            size: 0.into(),
            gid: [digits; 4],
            nul_and_padding: [0; 4],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_need_one_partition_and_a_full_member() {
        let end = |partition_key| QueuePair { partition_key, ..QueuePair::new(Ipv6Addr::LOCALHOST, 1, 1) };
        for (ours, theirs, fits) in
            [(0xffff, 0x7fff, true), (0x8001, 0x8001, true), (1, 1, false), (0x8001, 0xffff, false)]
        {
            assert_eq!(end(ours).check_partition(&end(theirs)).is_ok(), fits, "{ours:x} and {theirs:x}");
        }
    }
}
