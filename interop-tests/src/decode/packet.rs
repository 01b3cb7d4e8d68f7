//! From a frame to the TCP segment or UDP datagram in it, or to what ARP and ICMP say of a link.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    ArpOperation, EtherType, Icmpv4Type, IpNumber, LaxNetSlice, LaxSlicedPacket, TcpSlice, TransportSlice,
    UdpSlice,
};

use super::capture::Frame;

/// A run of bytes, of which the capture may hold only the first.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub seen: &'a [u8],
    pub len: usize,
}

/// What a frame holds.
pub enum Content<'a> {
    Packet(Packet<'a>),
    /// The start of a datagram that came back with "port unreachable".
    Bounce(Packet<'a>),
    ArpRequest {
        sender: Ipv4Addr,
        target: Ipv4Addr,
    },
}

/// A segment or a datagram. Offload may have joined several.
pub struct Packet<'a> {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub protocol: Protocol<'a>,
    pub payload: Span<'a>,
    /// Tells apart the places at which one capture may have seen the same packet.
    pub tap: (u32, u8),
    /// Whether this is only the first IP fragment.
    pub fragmented: bool,
    /// Whether the IP header claims more bytes than the frame had.
    pub overstated: bool,
    /// What the capture holds of it, from its TCP or UDP header on.
    bytes: &'a [u8],
}

pub enum Protocol<'a> {
    Tcp(TcpSlice<'a>),
    Udp,
}

impl<'a> Span<'a> {
    pub fn whole(seen: &'a [u8]) -> Self {
        Self { seen, len: seen.len() }
    }

    pub fn is_whole(&self) -> bool {
        self.seen.len() == self.len
    }

    /// Removes and returns the first `len` bytes, or all if there are fewer.
    pub fn take(&mut self, len: usize) -> Self {
        let len = len.min(self.len);
        let (seen, rest) = self.seen.split_at(len.min(self.seen.len()));
        *self = Self { seen: rest, len: self.len - len };
        Self { seen, len }
    }
}

impl<'a> Content<'a> {
    /// What `frame` holds, if it is of use. The error is a link type that is not known.
    #[inline]
    pub fn parse(frame: &Frame<'a>) -> Result<Option<Self>, u32> {
        let (bytes, mut tap) = (frame.bytes, (frame.interface, 0));
        let typed = |high, low, rest| {
            LaxSlicedPacket::from_ether_type(EtherType::from(u16::from_be_bytes([high, low])), rest)
        };
        let sliced = match frame.link_type {
            ETHERNET => LaxSlicedPacket::from_ethernet(bytes).ok(),
            LINUX_SLL => bytes.split_first_chunk::<16>().map(|(&[_, direction, .., high, low], rest)| {
                tap.1 = direction;
                typed(high, low, rest)
            }),
            LINUX_SLL2 => bytes.split_first_chunk::<20>().map(|(header, rest)| {
                let [high, low, _, _, a, b, c, d, _, _, direction, ..] = *header;
                tap = (u32::from_be_bytes([a, b, c, d]), direction);
                typed(high, low, rest)
            }),
            RAW | IPV4 | IPV6 => LaxSlicedPacket::from_ip(bytes).ok(),
            NULL | LOOP => bytes.get(4..).and_then(|rest| LaxSlicedPacket::from_ip(rest).ok()),
            other => return Err(other),
        };
        Ok(sliced.and_then(|sliced| Self::within(sliced, frame.len.saturating_sub(bytes.len()), tap)))
    }

    #[inline]
    fn within(sliced: LaxSlicedPacket<'a>, snapped: usize, tap: (u32, u8)) -> Option<Self> {
        match (&sliced.net, &sliced.transport) {
            (Some(LaxNetSlice::Arp(arp)), _) if arp.operation() == ArpOperation::REQUEST => {
                let address = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(Ipv4Addr::from);
                let sender = address(arp.sender_protocol_addr())?;
                Some(Self::ArpRequest { sender, target: address(arp.target_protocol_addr())? })
            }
            (_, Some(TransportSlice::Icmpv4(icmp)))
                if icmp.icmp_type() == Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port) =>
            {
                let quoted = Packet::within(LaxSlicedPacket::from_ip(icmp.payload()).ok()?, 0, tap)?;
                matches!(quoted.protocol, Protocol::Udp).then_some(Self::Bounce(quoted))
            }
            _ => Packet::within(sliced, snapped, tap).map(Self::Packet),
        }
    }
}

impl<'a> Packet<'a> {
    /// Whether its checksum shows that it crossed a wire as it is. Offload leaves the checksum unfinished.
    pub fn is_as_on_the_wire(&self) -> bool {
        let protocol = match self.protocol {
            Protocol::Udp if self.bytes[6..8] == [0, 0] => return true,
            Protocol::Udp => IpNumber::UDP,
            Protocol::Tcp(_) => IpNumber::TCP,
        };
        let sum = [self.from, self.to].iter().fold(Sum16BitWords::new(), |mut sum, end| match end.ip() {
            IpAddr::V4(ip) => sum.add_4bytes(ip.octets()),
            IpAddr::V6(ip) => sum.add_slice(&ip.octets()),
        });
        let sum = sum.add_2bytes([0, protocol.0]).add_4bytes((self.bytes.len() as u32).to_be_bytes());
        self.payload.is_whole() && sum.add_slice(self.bytes).ones_complement() == 0
    }

    /// `snapped` bytes at the end of the frame were not captured.
    #[inline]
    fn within(sliced: LaxSlicedPacket<'a>, snapped: usize, tap: (u32, u8)) -> Option<Self> {
        let net = sliced.net.as_ref()?;
        let (from, to, stated, before, ip, starts): (IpAddr, IpAddr, _, _, _, _) = match net {
            LaxNetSlice::Ipv4(ip) => {
                let header = ip.header();
                let (from, to) = (header.source_addr().into(), header.destination_addr().into());
                let starts = header.fragments_offset().value() == 0;
                (from, to, header.total_len(), header.slice().len(), ip.payload(), starts)
            }
            LaxNetSlice::Ipv6(ip) => {
                let header = ip.header();
                let (from, to) = (header.source_addr().into(), header.destination_addr().into());
                (from, to, header.payload_length(), ip.extensions().slice().len(), ip.payload(), false)
            }
            LaxNetSlice::Arp(_) => return None,
        };
        // Offload states no length where it would pass 64 KiB.
        let mut unseen =
            if stated == 0 { snapped } else { usize::from(stated).saturating_sub(before + ip.payload.len()) };
        let (bytes, fragmented, overstated) = (ip.payload, ip.fragmented, unseen > snapped);
        let (ports, seen, protocol) = match sliced.transport {
            Some(TransportSlice::Tcp(tcp)) => {
                ([tcp.source_port(), tcp.destination_port()], tcp.payload(), Protocol::Tcp(tcp))
            }
            _ if ip.ip_number == IpNumber::UDP && (starts || !fragmented) => {
                let udp = UdpSlice::from_slice_lax(bytes).ok()?;
                if fragmented {
                    unseen = usize::from(udp.length()).saturating_sub(bytes.len());
                }
                ([udp.source_port(), udp.destination_port()], udp.payload(), Protocol::Udp)
            }
            _ => return None,
        };
        let (from, to) = (SocketAddr::new(from, ports[0]), SocketAddr::new(to, ports[1]));
        let payload = Span { seen, len: seen.len() + unseen };
        Some(Self { from, to, protocol, payload, tap, fragmented, overstated, bytes })
    }
}

// The link types, from tcpdump's list.
const NULL: u32 = 0;
const ETHERNET: u32 = 1;
const RAW: u32 = 101;
const LOOP: u32 = 108;
const LINUX_SLL: u32 = 113;
const IPV4: u32 = 228;
const IPV6: u32 = 229;
const LINUX_SLL2: u32 = 276;
