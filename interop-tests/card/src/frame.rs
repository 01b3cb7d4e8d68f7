//! The Ethernet frames that a card understands.

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, LinkSlice, NetSlice, PacketBuilder, SlicedPacket, TcpHeader,
    TcpOptionElement, TcpSlice, TransportSlice,
};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The address of every station.
pub const BROADCAST: Mac = [0xff; 6];

const TIME_TO_LIVE: u8 = 64;

/// One frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Its sender.
    pub source: Mac,
    /// Its receiver.
    pub destination: Mac,
    /// What it carries.
    pub packet: Packet,
}

/// What a frame carries.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the protocols' own")]
pub enum Packet {
    Arp { is_reply: bool, sender: Ipv4Addr, target: Ipv4Addr },
    Tcp(Segment),
    Udp(Datagram),
}

/// A TCP segment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are TCP's own")]
pub struct Segment {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    pub control: Control,
    pub seq: u32,
    pub ack: u32,
    pub window: u16,
    pub mss: Option<u16>,
    pub window_scale: Option<u8>,
    pub payload: Vec<u8>,
}

/// The combinations of flags that EasyNet's engine tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names are TCP's own")]
pub enum Control {
    Syn,
    SynAck,
    Ack,
    FinAck,
    Rst,
}

/// A UDP datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are UDP's own")]
pub struct Datagram {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
    pub payload: Vec<u8>,
}

impl Frame {
    /// Reads a frame. A card has no use for any other than these, nor for IP fragments.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ethernet(bytes).ok()?;
        let Some(LinkSlice::Ethernet2(ethernet)) = &sliced.link else { return None };
        let packet = match (sliced.net?, sliced.transport) {
            (NetSlice::Arp(arp), _) => {
                let arp = arp.to_packet().try_eth_ipv4().ok()?;
                Packet::Arp {
                    is_reply: arp.operation == ArpOperation::REPLY,
                    sender: arp.sender_ipv4.into(),
                    target: arp.target_ipv4.into(),
                }
            }
            (NetSlice::Ipv4(ip), Some(TransportSlice::Tcp(tcp))) => {
                Packet::Tcp(Segment::parse(ip.header().source_addr(), ip.header().destination_addr(), &tcp)?)
            }
            (NetSlice::Ipv4(ip), Some(TransportSlice::Udp(udp))) => Packet::Udp(Datagram {
                source: SocketAddrV4::new(ip.header().source_addr(), udp.source_port()),
                destination: SocketAddrV4::new(ip.header().destination_addr(), udp.destination_port()),
                payload: udp.payload().into(),
            }),
            _ => return None,
        };
        Some(Self { source: ethernet.source(), destination: ethernet.destination(), packet })
    }

    /// The frame as it goes on the wire.
    pub fn to_bytes(&self) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2(self.source, self.destination);
        let mut bytes = Vec::new();
        let written = match &self.packet {
            Packet::Arp { is_reply, sender, target } => {
                let arp = ArpEthIpv4Packet {
                    operation: if *is_reply { ArpOperation::REPLY } else { ArpOperation::REQUEST },
                    sender_mac: self.source,
                    sender_ipv4: sender.octets(),
                    target_mac: if *is_reply { self.destination } else { Mac::default() },
                    target_ipv4: target.octets(),
                };
                ethernet.arp(arp.into()).write(&mut bytes)
            }
            Packet::Tcp(segment) => ethernet
                .ipv4(segment.source.ip().octets(), segment.destination.ip().octets(), TIME_TO_LIVE)
                .tcp_header(segment.header())
                .write(&mut bytes, &segment.payload),
            Packet::Udp(Datagram { source, destination, payload }) => ethernet
                .ipv4(source.ip().octets(), destination.ip().octets(), TIME_TO_LIVE)
                .udp(source.port(), destination.port())
                .write(&mut bytes, payload),
        };
        written.expect("a card's packets fit an IP packet");
        bytes
    }
}

impl Packet {
    /// The address that it is for.
    pub fn destination(&self) -> Ipv4Addr {
        match self {
            Self::Arp { target, .. } => *target,
            Self::Tcp(Segment { destination, .. }) | Self::Udp(Datagram { destination, .. }) => {
                *destination.ip()
            }
        }
    }
}

impl Segment {
    /// The sequence number behind its payload.
    pub fn end(&self) -> u32 {
        self.seq.wrapping_add(self.payload.len() as u32)
    }

    fn parse(source: Ipv4Addr, destination: Ipv4Addr, tcp: &TcpSlice<'_>) -> Option<Self> {
        let control = match (tcp.syn(), tcp.fin(), tcp.ack()) {
            _ if tcp.rst() => Control::Rst,
            (true, false, false) => Control::Syn,
            (true, false, true) => Control::SynAck,
            (false, false, true) => Control::Ack,
            (false, true, true) => Control::FinAck,
            _ => return None,
        };
        let mut segment = Self {
            source: SocketAddrV4::new(source, tcp.source_port()),
            destination: SocketAddrV4::new(destination, tcp.destination_port()),
            control,
            seq: tcp.sequence_number(),
            ack: tcp.acknowledgment_number(),
            window: tcp.window_size(),
            mss: None,
            window_scale: None,
            payload: tcp.payload().into(),
        };
        for option in tcp.options_iterator().flatten() {
            match option {
                TcpOptionElement::MaximumSegmentSize(mss) => segment.mss = Some(mss),
                TcpOptionElement::WindowScale(shift) => segment.window_scale = Some(shift),
                _ => {}
            }
        }
        Some(segment)
    }

    fn header(&self) -> TcpHeader {
        let mut header = TcpHeader::new(self.source.port(), self.destination.port(), self.seq, self.window);
        header.acknowledgment_number = self.ack;
        header.ack = self.control != Control::Syn;
        header.syn = matches!(self.control, Control::Syn | Control::SynAck);
        header.fin = self.control == Control::FinAck;
        header.rst = self.control == Control::Rst;
        let mut options = Vec::from_iter(self.mss.map(TcpOptionElement::MaximumSegmentSize));
        options.extend(self.window_scale.map(TcpOptionElement::WindowScale));
        header.set_options(&options).expect("two options fit a header");
        header
    }
}
