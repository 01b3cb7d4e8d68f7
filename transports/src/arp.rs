//! What this host's ARP table knows of a card.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};
use socket2::{Domain, Socket, Type};

use crate::process::Descriptor;
use crate::{Symptom, sys};

/// How old a card's own ARP request may be and still show that it is up: as long as Linux trusts a reply.
const RECENT: Duration = Duration::from_secs(30);

/// The port of the discard service. No card has a socket there.
const DISCARD: u16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Neighbour {
    /// It has answered or asked lately, or has a static entry.
    Present,
    /// It was asked, and has not answered.
    Silent,
    /// It has no entry, or an old one.
    Unknown,
    /// ARP says nothing of it, since it is on this host or behind a router.
    NotOnLink,
}

impl Neighbour {
    /// Looks up `card`, which is reached from the address `own`. Nothing is sent.
    pub fn look_up(own: IpAddr, card: IpAddr) -> io::Result<Self> {
        if !is_on_link(own, card)? {
            return Ok(Self::NotOnLink);
        }
        let is_card = |attribute: &NeighbourAttribute| matches!(attribute, NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) if *ip == card);
        let entries = table()?.into_iter().filter(|entry| entry.attributes.iter().any(is_card));
        let states: Vec<_> = entries.map(|entry| Self::of(&entry)).collect();
        Ok([Self::Present, Self::Silent]
            .into_iter()
            .find(|state| states.contains(state))
            .unwrap_or(Self::Unknown))
    }

    fn of(entry: &NeighbourMessage) -> Self {
        let recent = RECENT.as_secs() * rustix::param::clock_ticks_per_second();
        let is_recent = |attribute: &NeighbourAttribute| matches!(attribute, NeighbourAttribute::CacheInfo(ages) if u64::from(ages.updated) < recent);
        match entry.header.state {
            NeighbourState::Reachable | NeighbourState::Permanent | NeighbourState::Noarp => Self::Present,
            // Linux makes a stale entry for whoever asks for its address.
            NeighbourState::Stale if entry.attributes.iter().any(is_recent) => Self::Present,
            NeighbourState::Incomplete | NeighbourState::Failed => Self::Silent,
            _ => Self::Unknown,
        }
    }
}

/// The words for [`Neighbour::Silent`].
pub(crate) const SILENT: &str = "does not answer ARP: its link is down, its host has not given it this address, or it is on another network";

/// The cause of a stall, if `card` does not answer.
pub(crate) fn symptom(own: IpAddr, card: IpAddr) -> Option<Symptom> {
    matches!(Neighbour::look_up(own, card), Ok(Neighbour::Silent)).then(|| Symptom::Cause(SILENT.into()))
}

/// Makes the kernel ask for `card`. Without privilege only a packet does that, so this sends one that
/// the card's UDP stack drops (D1).
pub(crate) fn solicit(own: IpAddr, card: IpAddr) -> io::Result<()> {
    udp_socket(own)?.send_to(&[0; 64], &SocketAddr::new(card, DISCARD).into()).map(drop)
}

fn is_on_link(own: IpAddr, card: IpAddr) -> io::Result<bool> {
    let socket = udp_socket(own)?;
    sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_DONTROUTE, 1)?;
    if socket.connect(&SocketAddr::new(card, DISCARD).into()).is_err() {
        return Ok(false);
    }
    // A route to one of this host's addresses starts from that address.
    let probe = udp_socket(std::net::Ipv4Addr::UNSPECIFIED.into())?;
    probe.connect(&SocketAddr::new(card, DISCARD).into())?;
    Ok(!card.is_loopback() && probe.local_addr()?.as_socket().is_none_or(|source| source.ip() != card))
}

fn udp_socket(own: IpAddr) -> io::Result<Descriptor<Socket>> {
    let socket = Descriptor::open(|| Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None))?;
    socket.bind(&SocketAddr::new(own, 0).into())?;
    Ok(socket)
}

/// Every IPv4 neighbour. `/proc/net/arp` would not tell an old entry from a fresh one.
fn table() -> io::Result<Vec<NeighbourMessage>> {
    let socket = Descriptor::open(|| {
        Ok(net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
    })?;
    let mut query = NeighbourMessage::default();
    query.header.family = AddressFamily::Inet;
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetNeighbour(query));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut buffer = vec![0; 32 << 10];
    request.serialize(&mut buffer[..request.buffer_len()]);
    net::send(&socket, &buffer[..request.buffer_len()], SendFlags::empty())?;
    let mut entries = Vec::new();
    loop {
        // The kernel makes each part of its answer during the call before.
        let (len, _) = net::recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT)?;
        let mut rest = &buffer[..len];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNeighbour(entry)) => entries.push(entry),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                NetlinkPayload::Done(_) => return Ok(entries),
                _ => {}
            }
        }
    }
}
