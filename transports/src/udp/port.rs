//! The rank's UDP address, and sending through it with segmentation offload (D1, D7).

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::process::Descriptor;
use crate::sys;

/// Room for whatever one read returns.
pub(crate) const READ: usize = 64 << 10;

/// The most bytes in one send: what fits an IP packet before it is cut.
pub(crate) const SEND_BYTES: usize = 65_507;

/// The most datagrams in one send, on every kernel that has offload.
pub(crate) const SEND_DATAGRAMS: usize = 64;

/// The receive buffer that is asked for FPGAs' datagrams, which nothing holds back.
const FPGA_BUFFER: i32 = 32 << 20;

/// The receive buffer that is asked for one CPU rank's datagrams.
const CPU_BUFFER: i32 = 2 << 20;

/// Lends `read` room for one read. It is the thread's, since a buffer for each link adds up in a large job.
#[inline]
pub(crate) fn with_scratch<T>(read: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    // A thread that is ending has none.
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    scratch.resize(READ, 0);
    let result = read(&mut scratch);
    let _ = SCRATCH.try_with(|slot| slot.set(scratch));
    result
}

/// A socket at the rank's exact address and port.
#[derive(Clone)]
pub(crate) struct Port {
    pub socket: Arc<Descriptor<Socket>>,
    /// Whether the route takes many datagrams in one send.
    offload: bool,
}

impl Port {
    /// Claims `address`, and returns the socket for FPGAs and one for each of the CPU ranks `peers`.
    ///
    /// The kernel sorts datagrams among them by source, so each CPU rank has a receive buffer of its own.
    pub fn claim(address: SocketAddr, peers: &[SocketAddr]) -> io::Result<(Self, Vec<Self>)> {
        let mut ports = Vec::new();
        for peer in peers {
            let port = Self::bind(address, !ports.is_empty(), CPU_BUFFER)?;
            port.socket.connect(&(*peer).into())?;
            ports.push(port);
        }
        let shared = Self::bind(address, !ports.is_empty(), FPGA_BUFFER)?;
        // No other program may join in.
        ports.iter().chain([&shared]).try_for_each(|port| port.socket.set_reuse_address(false))?;
        Ok((shared, ports))
    }

    /// Sends a prefix of `bytes` as datagrams of `segment` bytes, and returns how many went.
    pub fn send(&mut self, to: Option<&SockAddr>, bytes: &[u8], segment: usize) -> io::Result<usize> {
        if self.offload {
            match sys::send_datagrams(&*self.socket, to, bytes, segment) {
                // Linux refuses offload on some routes, such as those through IPsec.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => self.offload = false,
                result => return result.map(|()| bytes.len().div_ceil(segment)),
            }
        }
        sys::send_datagrams(&*self.socket, to, &bytes[..segment.min(bytes.len())], segment).map(|()| 1)
    }

    /// The first socket binds without `SO_REUSEADDR`, so that a port in use is noticed.
    fn bind(address: SocketAddr, ours: bool, buffer: i32) -> io::Result<Self> {
        let socket =
            Descriptor::open(|| Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None))?;
        // Only a privileged process may pass net.core.rmem_max.
        sys::set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, buffer)
            .or_else(|_| socket.set_recv_buffer_size(buffer as usize))?;
        sys::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1)?;
        match address {
            SocketAddr::V4(_) => {
                sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)
            }
            SocketAddr::V6(_) => sys::set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1),
        }?;
        socket.set_reuse_address(ours)?;
        socket.bind(&address.into())?;
        socket.set_reuse_address(true)?;
        Ok(Self { socket: Arc::new(socket), offload: true })
    }
}
