//! The Unix sockets between the ranks of one host. None blocks, and none raises SIGPIPE.
//!
//! A connection from or to another user is dropped before anything crosses it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;

use accl_protocol::Node;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::file::File;
use crate::process::Descriptor;
use crate::{Network, StartError, Watch, sys};

/// The most sockets that one look at a [`PollSet`] reports.
pub const EVENTS: usize = 64;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub type Socket = Descriptor;

/// What a rank says of itself.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Card {
    pub rank: u32,
    /// Ranks in the cluster.
    pub size: u32,
    /// Ranks on this host.
    pub seats: u32,
}

impl Card {
    /// Why its rank cannot work with that of `ours`.
    pub fn difference(self, ours: Self) -> Option<String> {
        if self.size != ours.size {
            Some(format!("its cluster has {} ranks, and this one {}", self.size, ours.size))
        } else if self.seats != ours.seats {
            Some(format!("its cluster has {} ranks on this host, and this one {}", self.seats, ours.seats))
        } else {
            None
        }
    }
}

/// Sockets that are waited on together, at a cost that does not grow with their number.
pub struct PollSet(Arc<Descriptor>);

impl PollSet {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Descriptor::open(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?)))
    }

    pub fn add(&self, socket: &Socket, key: usize) -> io::Result<()> {
        match epoll::add(&self.0, socket, epoll::EventData::new_u64(key as u64), epoll::EventFlags::IN) {
            Err(Errno::NOSPC) => Err(io::Error::other("this user has reached fs.epoll.max_user_watches")),
            result => Ok(result?),
        }
    }

    pub fn remove(&self, socket: &Socket) {
        // It fails only for a socket that has been removed.
        let _ = epoll::delete(&self.0, socket);
    }

    /// The keys of sockets that can be read, each with whether its other end has closed.
    pub fn ready(&self) -> SmallVec<[(usize, bool); EVENTS]> {
        let mut space = [MaybeUninit::uninit(); EVENTS];
        let Ok((events, _)) = epoll::wait(&self.0, &mut space, Some(&Timespec::default())) else {
            return SmallVec::new();
        };
        let describe =
            |&epoll::Event { flags, data, .. }| (data.u64() as usize, flags.contains(epoll::EventFlags::HUP));
        events.iter().map(describe).collect()
    }

    /// Ends a sleep when any can be read.
    pub fn watch(&self, watch: &mut Watch) {
        watch.readable(&self.0);
    }
}

pub fn listen(network: &Network) -> Result<Descriptor<UnixListener>, StartError> {
    let (rank, address) = (network.local, network.members[network.local].address);
    let name = SocketAddr::from_abstract_name(name(network, rank))?;
    let listener =
        Descriptor::open(|| UnixListener::bind_addr(&name)).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => StartError::Unusable {
                rank,
                address,
                reason: "another process on this host is that rank".into(),
            },
            _ => error.into(),
        })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub fn dial(network: &Network, node: Node) -> io::Result<Socket> {
    let socket =
        Descriptor::open(|| Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?))?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name(network, node).as_bytes())?)?;
    check_user(socket)
}

pub fn accept(listener: &UnixListener) -> io::Result<Socket> {
    check_user(Descriptor::open(|| Ok(net::accept_with(listener, FLAGS)?))?)
}

pub fn send(socket: &Socket, card: Card, file: Option<&File>) -> io::Result<()> {
    let files = file.map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if files.is_some() {
        control.push(SendAncillaryMessage::ScmRights(files.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(card.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub fn receive(socket: &Socket) -> io::Result<(Card, Option<File>)> {
    let (mut card, mut len) = (Card::default(), None);
    // The file arrives while no thread can fork.
    let file = Descriptor::open(|| -> io::Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(card.as_mut_bytes())];
        let received = net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next(),
            _ => None,
        };
        // The kernel drops a descriptor for which the process has no room.
        if file.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        len = Some(received.bytes);
        file.ok_or(io::ErrorKind::NotFound.into())
    });
    match file {
        _ if len.is_some_and(|len| len != size_of::<Card>()) => Err(io::ErrorKind::InvalidData.into()),
        Ok(file) => Ok((card, Some(File::received(file)?))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok((card, None)),
        Err(error) => Err(error),
    }
}

fn name(network: &Network, node: Node) -> String {
    format!("accl-peer/{}", network.members[node].address)
}

fn check_user(socket: Socket) -> io::Result<Socket> {
    let user = sys::other_user(&socket)?;
    if user != rustix::process::geteuid().as_raw() {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!("the other end belongs to user {user}"),
        ));
    }
    Ok(socket)
}
