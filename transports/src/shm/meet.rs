//! How the ranks of one host find each other, and hand each other their memory (X6).
//!
//! Each listens on an abstract Unix socket named after its address, which leaves no file behind. The higher
//! rank of a pair dials and says who it is, the lower offers its file, and the higher answers with its own.
//!
//! Linux counts the descriptors that a user has in flight against `ulimit -n`. So one is sent only to a rank
//! that is reading, and a rank has few offers open at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use rustix::io::Errno;

use super::file::File;
use super::limits;
use super::socket::{self, Card, PollSet, Socket};
use crate::awaited::Awaited;
use crate::dropped::Dropped;
use crate::process::{Descriptor, is_out_of_descriptors};
use crate::{Deadline, Network, StartError, Watch};

/// The pause between tries to reach a rank that is not listening yet, or to send a file.
const RETRY: Duration = Duration::from_millis(2);

/// The most connections that have not said whose they are, beyond one for each neighbour. The oldest are closed.
const MAX_STRANGERS: usize = 64;

/// The ranks of a job have at most this part of `ulimit -n` in flight.
const FLIGHT_PARTS: usize = 4;

/// An offer that has had no answer for this long no longer holds back others.
const SLOW: Duration = Duration::from_secs(2);

/// Descriptors that a rank needs besides the two for each neighbour.
const SPARE_DESCRIPTORS: usize = 4;

/// Another rank, and its memory.
pub struct Neighbour {
    pub node: Node,
    pub socket: Socket,
    pub file: File,
}

/// Swaps `file` with each of `nodes`, which are in order.
pub fn meet(
    network: &Network,
    listener: &Arc<Descriptor<UnixListener>>,
    nodes: &[Node],
    file: &File,
) -> Result<Vec<Neighbour>, StartError> {
    check_descriptors(file, nodes.len())?;
    let mut deadline = Deadline::after(network.timeout);
    let mut meeting = Meeting {
        network,
        file,
        card: Card {
            rank: network.local as u32,
            size: network.members.len() as u32,
            seats: nodes.len() as u32 + 1,
        },
        missing: nodes.iter().copied().collect(),
        undialled: nodes.iter().copied().filter(|&node| node < network.local).collect(),
        pending: BTreeMap::new(),
        unnamed: VecDeque::new(),
        owed: VecDeque::new(),
        offers: BTreeMap::new(),
        congested: false,
        sockets: PollSet::new()?,
        met: Vec::new(),
        dropped: Dropped::default(),
    };
    let mut awaited = Awaited::new();
    loop {
        meeting.dial()?;
        meeting.accept(listener)?;
        meeting.hear_all()?;
        meeting.send_files()?;
        if meeting.missing.is_empty() {
            return Ok(meeting.met);
        }
        awaited.log(deadline.waited(), meeting.missing.iter().copied());
        let mut watch = Watch::new(deadline.nap().ok_or_else(|| meeting.overdue())?);
        if !meeting.undialled.is_empty() || meeting.congested {
            watch.at_most(RETRY.max(deadline.waited() / 64));
        }
        watch.readable(listener);
        meeting.sockets.watch(&mut watch);
        watch.sleep();
    }
}

struct Meeting<'a> {
    network: &'a Network,
    file: &'a File,
    card: Card,
    missing: BTreeSet<Node>,
    undialled: VecDeque<Node>,
    /// The connections that are under way.
    pending: BTreeMap<RawFd, Pending>,
    /// Those of them that have not said whose they are, the oldest first.
    unnamed: VecDeque<RawFd>,
    /// Those that await this rank's file. Answers come before offers.
    owed: VecDeque<RawFd>,
    /// Those that owe an answer, and since when.
    offers: BTreeMap<RawFd, Instant>,
    /// Whether the last file could not be sent, since this user has too many in flight.
    congested: bool,
    sockets: PollSet,
    met: Vec<Neighbour>,
    dropped: Dropped,
}

struct Pending {
    socket: Socket,
    node: Option<Node>,
    file: Option<File>,
}

impl Meeting<'_> {
    /// Dials until one rank is not there, which then goes last.
    fn dial(&mut self) -> io::Result<()> {
        while let Some(node) = self.undialled.pop_front() {
            let socket = socket::dial(self.network, node);
            match socket.and_then(|socket| socket::send(&socket, self.card, None).map(|()| socket)) {
                Ok(socket) => _ = self.add(socket, Some(node))?,
                Err(error) if is_out_of_descriptors(&error) => return Err(error),
                Err(error) => {
                    if error.kind() == io::ErrorKind::PermissionDenied {
                        self.dropped.log(format_args!("a local connection: {error}"));
                    }
                    self.undialled.push_back(node);
                    break;
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self, listener: &UnixListener) -> Result<(), StartError> {
        // No more than can be kept, so that each is heard once before a flood pushes it out.
        for _ in 0..MAX_STRANGERS {
            match socket::accept(listener) {
                Ok(socket) => {
                    let key = self.add(socket, None)?;
                    self.unnamed.push_back(key);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if is_out_of_descriptors(&error) => return Err(error.into()),
                Err(error) => self.dropped.log(format_args!("a local connection: {error}")),
            }
            if self.unnamed.len() > MAX_STRANGERS + self.missing.len() {
                self.reject(self.unnamed[0], "that says nothing");
            }
        }
        Ok(())
    }

    fn hear_all(&mut self) -> Result<(), StartError> {
        for (key, _) in self.sockets.ready() {
            let key = key as RawFd;
            match socket::receive(&self.pending[&key].socket) {
                Ok((card, file)) => self.hear(key, card, file)?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if is_out_of_descriptors(&error) => return Err(error.into()),
                Err(_) => self.reject(key, "that is from no missing rank"),
            }
        }
        Ok(())
    }

    fn hear(&mut self, key: RawFd, card: Card, file: Option<File>) -> Result<(), StartError> {
        let node = card.rank as Node;
        let Some(pending) = self.pending.get_mut(&key) else { return Ok(()) };
        let expected = pending.node.map_or(node > self.network.local, |known| known == node);
        let difference = card.difference(self.card);
        if difference.is_some() {
            // It should learn of that too, even if this cluster has no such rank.
            let _ = socket::send(&pending.socket, self.card, None);
        }
        if !expected || !self.missing.contains(&node) {
            self.reject(key, "that is from no missing rank");
            return Ok(());
        }
        if let Some(reason) = difference {
            return Err(StartError::Unusable {
                rank: node,
                address: self.network.members[node].address,
                reason,
            });
        }
        match (pending.node, file) {
            (None, None) => {
                pending.node = Some(node);
                self.unnamed.retain(|&other| other != key);
                self.owed.push_back(key);
            }
            (Some(_), Some(file)) if node < self.network.local && pending.file.is_none() => {
                pending.file = Some(file);
                self.owed.push_front(key);
            }
            (Some(_), Some(file)) if self.offers.contains_key(&key) => {
                pending.file = Some(file);
                self.complete(key);
            }
            _ => self.reject(key, "that spoke out of turn"),
        }
        Ok(())
    }

    fn send_files(&mut self) -> io::Result<()> {
        let allowed = (limits::descriptors() / FLIGHT_PARTS / self.card.seats as usize).max(1);
        self.congested = false;
        while let Some(&key) = self.owed.front() {
            let Pending { socket, file: theirs, .. } = &self.pending[&key];
            let is_answer = theirs.is_some();
            if !is_answer && self.offers.values().filter(|since| since.elapsed() < SLOW).count() >= allowed {
                break;
            }
            match socket::send(socket, self.card, Some(self.file)) {
                Ok(()) if is_answer => self.complete(key),
                Ok(()) => {
                    self.owed.pop_front();
                    self.offers.insert(key, Instant::now());
                }
                Err(error) if Errno::from_io_error(&error) == Some(Errno::TOOMANYREFS) => {
                    self.congested = true;
                    break;
                }
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => return Err(error),
                Err(_) => self.reject(key, "that has ended"),
            }
        }
        Ok(())
    }

    fn add(&mut self, socket: Socket, node: Option<Node>) -> io::Result<RawFd> {
        let key = socket.as_fd().as_raw_fd();
        self.sockets.add(&socket, key as usize)?;
        self.pending.insert(key, Pending { socket, node, file: None });
        Ok(key)
    }

    fn remove(&mut self, key: RawFd) -> Option<Pending> {
        let pending = self.pending.remove(&key)?;
        self.sockets.remove(&pending.socket);
        self.unnamed.retain(|&other| other != key);
        self.owed.retain(|&other| other != key);
        self.offers.remove(&key);
        Some(pending)
    }

    fn complete(&mut self, key: RawFd) {
        if let Some(Pending { socket, node: Some(node), file: Some(file) }) = self.remove(key)
            && self.missing.remove(&node)
        {
            self.met.push(Neighbour { node, socket, file });
        }
    }

    /// Closes a connection. One that this rank has dialled is dialled again.
    fn reject(&mut self, key: RawFd, why: &str) {
        match self.remove(key).and_then(|pending| pending.node) {
            Some(node) if node < self.network.local => self.undialled.push_back(node),
            Some(_) => {}
            None => self.dropped.log(format_args!("a local connection {why}")),
        }
    }

    fn overdue(&self) -> StartError {
        if self.congested {
            return io::Error::other(format!(
                "this user's processes have more descriptors in flight on Unix sockets than the limit of {}; \
                 raise `ulimit -n`",
                limits::descriptors()
            ))
            .into();
        }
        let rank = self.missing.first().copied().unwrap_or_default();
        StartError::Unreached {
            rank,
            address: self.network.members[rank].address,
            waited: self.network.timeout,
            reason: "no process of this user on this host answers as that rank".into(),
        }
    }
}

/// Fails before any link is made if there are too few descriptors for all, so that no rank blames another.
fn check_descriptors(file: &File, neighbours: usize) -> io::Result<()> {
    let needed = 2 * neighbours + SPARE_DESCRIPTORS;
    let copies: io::Result<Vec<_>> =
        (0..needed).map(|_| Descriptor::open(|| file.as_fd().try_clone_to_owned())).collect();
    copies.map(drop).map_err(|error| {
        let message =
            format!("shared memory among {} ranks needs {needed} more descriptors: {error}", neighbours + 1);
        io::Error::new(error.kind(), message)
    })
}
