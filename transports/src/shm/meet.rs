//! How the ranks of one host find each other, and hand each other their memory.
//!
//! Each listens on an abstract Unix socket named after its address, which leaves no file behind. A
//! connection from or to another user is dropped before any descriptor crosses it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};

use crate::dropped::Dropped;
use crate::{Deadline, Network, StartError, Watch, sys};

/// The pause between tries to reach a rank that is not listening yet.
const RETRY: Duration = Duration::from_millis(2);

/// The most connections that have not said whose they are.
const MAX_UNNAMED: usize = 1024;

/// Another rank, and its two memories.
pub struct Neighbour {
    pub node: Node,
    pub socket: Arc<UnixStream>,
    pub files: [OwnedFd; 2],
}

pub fn listen(network: &Network) -> Result<Arc<UnixListener>, StartError> {
    let (rank, address) = (network.local, network.members[network.local].address);
    let listener = UnixListener::bind_addr(&name(network, rank)?).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            StartError::Unusable { rank, address, reason: "another process on this host is that rank".into() }
        }
        _ => error.into(),
    })?;
    listener.set_nonblocking(true)?;
    Ok(Arc::new(listener))
}

/// Swaps `files` with each of `nodes`, which are in order. The higher rank of a pair dials.
pub fn meet(
    network: &Network,
    listener: &Arc<UnixListener>,
    nodes: &[Node],
    files: [BorrowedFd<'_>; 2],
) -> Result<Vec<Neighbour>, StartError> {
    let (mut deadline, local) = (Deadline::after(network.timeout), network.local);
    let card = [local as u32, network.members.len() as u32];
    let mut undialled: Vec<Node> = nodes.iter().copied().filter(|&node| node < local).collect();
    let (mut unnamed, mut met) = (Vec::new(), Vec::<Neighbour>::new());
    let mut dropped = Dropped::default();
    loop {
        let dial = |node: &mut Node| name(network, *node).and_then(|name| UnixStream::connect_addr(&name));
        let mut fresh = Vec::new();
        undialled.retain_mut(|node| dial(node).map(|socket| fresh.push(socket)).is_err());
        fresh.extend(std::iter::from_fn(|| Some(listener.accept().ok()?.0)).take(MAX_UNNAMED));
        for socket in fresh {
            match introduce(&socket, card, files) {
                Ok(()) if unnamed.len() < MAX_UNNAMED => unnamed.push(Arc::new(socket)),
                Ok(()) => {}
                Err(error) => dropped.log(format_args!("a local connection: {error}")),
            }
        }
        for socket in std::mem::take(&mut unnamed) {
            match hear(&socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => unnamed.push(socket),
                Ok(([rank, size], _)) if size != card[1] && nodes.contains(&(rank as Node)) => {
                    let (rank, reason) =
                        (rank as Node, format!("its cluster has {size} ranks, and this one {}", card[1]));
                    return Err(StartError::Unusable {
                        rank,
                        address: network.members[rank].address,
                        reason,
                    });
                }
                Ok(([rank, _], files))
                    if nodes.contains(&(rank as Node))
                        && met.iter().all(|other| other.node != rank as Node) =>
                {
                    met.push(Neighbour { node: rank as Node, socket, files });
                }
                _ => dropped.log(format_args!("a local connection that is from no missing rank")),
            }
        }
        let Some(&rank) = nodes.iter().find(|&&node| met.iter().all(|other| other.node != node)) else {
            return Ok(met);
        };
        let Some(left) = deadline.nap() else {
            let reason = "no process of this user on this host answers as that rank".into();
            return Err(StartError::Unreached {
                rank,
                address: network.members[rank].address,
                waited: network.timeout,
                reason,
            });
        };
        let mut watch =
            Watch::new(if undialled.is_empty() { left } else { RETRY.max(deadline.waited() / 64).min(left) });
        watch.readable(listener);
        unnamed.iter().for_each(|socket| watch.readable(socket));
        watch.sleep();
    }
}

fn name(network: &Network, node: Node) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("accl-peer/{}", network.members[node].address))
}

/// Sends this rank's number, the cluster's size and `files`, if the other end is the same user.
fn introduce(socket: &UnixStream, card: [u32; 2], files: [BorrowedFd<'_>; 2]) -> io::Result<()> {
    let user = sys::other_user(socket)?;
    if user != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("the other end belongs to user {user}")));
    }
    socket.set_nonblocking(true)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let card: [u8; 8] = zerocopy::transmute!(card);
    net::sendmsg(socket, &[IoSlice::new(&card)], &mut control, net::SendFlags::NOSIGNAL)?;
    Ok(())
}

fn hear(socket: &UnixStream) -> io::Result<([u32; 2], [OwnedFd; 2])> {
    let (mut card, mut space) = ([0u8; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len =
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut card)], &mut control, net::RecvFlags::CMSG_CLOEXEC)?
            .bytes;
    let files: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) if len == card.len() => files.collect(),
        _ => Vec::new(),
    };
    Ok((zerocopy::transmute!(card), files.try_into().map_err(|_| io::ErrorKind::InvalidData)?))
}
