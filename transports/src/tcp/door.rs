//! The listening socket, and callers that have not yet shown who they are (T3).

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::{Header, WORD};
use accl_protocol::settings::RankKind;
use socket2::{Domain, Socket, Type};

use crate::dropped::Dropped;
use crate::greeting::Greeting;
use crate::process::{Descriptor, is_out_of_descriptors};
use crate::{Network, Watch, sys};

/// Connections that the kernel may hold for us. It lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// Connections accepted in one go, so that a flood of them cannot hold up the links.
const ACCEPTS: usize = 32;

/// Silent callers kept from one address, beyond one for each rank there.
const SPARE_CALLERS: usize = 16;

/// How long to leave the listener alone after it failed, as it does with no descriptors left.
const REST: Duration = Duration::from_millis(100);

/// Bytes that a connection should be able to hold for a rank that is not reading.
const RECEIVE_BUFFER: i32 = 4 << 20;

pub(super) struct Door {
    listener: Arc<Descriptor<TcpListener>>,
    callers: Vec<Caller>,
    failed: Option<Instant>,
    /// The last failure to accept for want of a descriptor.
    pub exhausted: Option<io::Error>,
    dropped: Dropped,
}

/// A connection from one of the cluster's addresses.
pub(super) struct Caller {
    pub word: FirstWord,
    pub address: SocketAddr,
}

/// Who a caller turned out to be.
pub(super) enum Identity {
    Fpga(Node),
    Cpu(Greeting),
}

/// A connection, and as much of its first word as has arrived.
pub(super) struct FirstWord {
    pub socket: Arc<Descriptor<TcpStream>>,
    bytes: [u8; WORD],
    len: usize,
}

impl Door {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = new_socket(address)?;
        bind(&socket, address)?;
        // A card's SYN shows how it was built (N2).
        sys::set_option(&socket, libc::IPPROTO_TCP, libc::TCP_SAVE_SYN, 1)?;
        socket.listen(BACKLOG)?;
        Ok(Self {
            listener: Arc::new(socket.convert()),
            callers: Vec::new(),
            failed: None,
            exhausted: None,
            dropped: Dropped::default(),
        })
    }

    /// Accepts who is waiting, and offers each caller that can be named to `admit`, which may refuse it.
    pub fn answer(
        &mut self,
        network: &Network,
        mut admit: impl FnMut(Identity, &Caller) -> Result<(), String>,
    ) {
        self.accept(network);
        let mut index = 0;
        while let Some(caller) = self.callers.get_mut(index) {
            let Some(identity) = caller.identify(network).transpose() else {
                index += 1;
                continue;
            };
            let caller = self.callers.remove(index);
            // A rank may give up a dial before it greets, or dial for the next job while this one still runs.
            let is_ordinary = match &identity {
                Ok(Identity::Cpu(greeting)) => {
                    let node = greeting.sender();
                    greeting.check(network, node).is_ok()
                        && ranks_at(network, caller.address.ip()).any(|at| at == node)
                }
                Ok(Identity::Fpga(_)) => false,
                Err(_) => caller.word.bytes().is_empty(),
            };
            match identity.and_then(|identity| admit(identity, &caller)) {
                Ok(()) => {}
                Err(reason) if is_ordinary => {
                    tracing::debug!("dropped a connection from {}: {reason}", caller.address)
                }
                Err(reason) => self.refuse(caller.address, &reason),
            }
        }
        self.thin_out(network);
    }

    /// Whether a caller from `ip` has yet to show who it is.
    pub fn has_caller(&self, ip: IpAddr) -> bool {
        self.callers.iter().any(|caller| caller.address.ip() == ip)
    }

    pub fn watch(&self, watch: &mut Watch) {
        match self.failed {
            Some(_) => watch.at_most(REST),
            None => watch.readable(&self.listener),
        }
        self.callers.iter().for_each(|caller| watch.readable(&caller.word.socket));
    }

    fn accept(&mut self, network: &Network) {
        self.failed.take_if(|when| when.elapsed() >= REST);
        if self.failed.is_some() || !self.knocked() {
            return;
        }
        for _ in 0..ACCEPTS {
            match accept(&self.listener) {
                Ok((_, address)) if ranks_at(network, address.ip()).next().is_none() => {
                    self.refuse(address, "its address is not in the cluster file");
                }
                Ok((socket, address)) => match FirstWord::new(socket) {
                    Ok(word) => self.callers.push(Caller { word, address }),
                    Err(error) => self.refuse(address, &error.to_string()),
                },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.failed = Some(Instant::now());
                    self.dropped.log(format_args!("a connection that could not be accepted: {error}"));
                    self.exhausted = Some(error).filter(is_out_of_descriptors);
                    return;
                }
            }
        }
    }

    /// Whether a connection waits. An accept that finds none costs ten times as much as asking.
    fn knocked(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(&*self.listener, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    /// Drops the oldest silent callers of any address that has too many.
    fn thin_out(&mut self, network: &Network) {
        let mut index = 0;
        while self.callers.len() > SPARE_CALLERS
            && let Some(&Caller { address, .. }) = self.callers.get(index)
        {
            let alike = self.callers.iter().filter(|caller| caller.address.ip() == address.ip()).count();
            if alike > ranks_at(network, address.ip()).count() + SPARE_CALLERS {
                self.callers.remove(index);
                self.refuse(address, "too many silent connections came from its address");
            } else {
                index += 1;
            }
        }
    }

    fn refuse(&mut self, address: SocketAddr, reason: &str) {
        self.dropped.log(format_args!("a connection from {address}: {reason}"));
    }
}

impl Caller {
    fn identify(&mut self, network: &Network) -> Result<Option<Identity>, String> {
        let ranks = || ranks_at(network, self.address.ip());
        let fpgas = || ranks().filter(|&node| network.members[node].kind == RankKind::Fpga);
        let sole_fpga = fpgas().next().filter(|_| fpgas().count() == 1);
        if sole_fpga.is_some() && ranks().all(|node| Some(node) == sole_fpga || node == network.local) {
            return Ok(sole_fpga.map(Identity::Fpga));
        }
        let Some(word) = self.word.poll().map_err(|error| error.to_string())? else {
            return Ok(None);
        };
        if let Some(greeting) = Greeting::decode(word) {
            return Ok(Some(Identity::Cpu(greeting)));
        }
        let header = Header::decode(word).ok();
        let node =
            header.and_then(|header| sole_fpga.or_else(|| fpgas().find(|&node| node == header.src as Node)));
        Ok(Some(Identity::Fpga(node.ok_or("its first bytes name no rank at its address")?)))
    }
}

impl FirstWord {
    /// Takes charge of a new connection, and sets the options that every connection has.
    pub fn new(socket: Descriptor<TcpStream>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        // A low-water mark grows the receive buffer to fit. SO_RCVBUF would be capped far lower, and end auto-tuning.
        for mark in [RECEIVE_BUFFER, 1] {
            sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark)?;
        }
        Ok(Self { socket: Arc::new(socket), bytes: [0; WORD], len: 0 })
    }

    /// The word, once all of it has arrived. Nothing beyond it is read.
    pub fn poll(&mut self) -> io::Result<Option<&[u8; WORD]>> {
        match (&**self.socket).read(&mut self.bytes[self.len..]) {
            Ok(0) => return Err(io::Error::other("it closed the connection before saying who it is")),
            Ok(len) => self.len += len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok((self.len == WORD).then_some(&self.bytes))
    }

    /// What was read so far.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

pub(super) fn new_socket(address: SocketAddr) -> io::Result<Descriptor<Socket>> {
    Descriptor::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))
}

/// Puts `socket` at `address`, so that it does not block, and does not keep a rank from listening at its port.
pub(super) fn bind(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())
}

fn accept(listener: &TcpListener) -> io::Result<(Descriptor<TcpStream>, SocketAddr)> {
    let mut from = SocketAddr::from(([0; 4], 0));
    let socket = Descriptor::open(|| {
        let (socket, address) = listener.accept()?;
        from = address;
        Ok(socket)
    })?;
    Ok((socket, from))
}

fn ranks_at(network: &Network, ip: IpAddr) -> impl Iterator<Item = Node> {
    (0..network.members.len()).filter(move |&node| network.members[node].address.ip() == ip)
}
