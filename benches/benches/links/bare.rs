//! Spinning socket calls with nothing around them.
#![allow(unsafe_code)]

use std::io::{ErrorKind, Result};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;

use rustix::net::{self, RecvFlags, SendFlags};
use socket2::Socket;

/// A port of the kernel's choice on loopback.
pub const ANY_PORT: &str = "127.0.0.1:0";

/// Both ends of a TCP connection.
pub fn tcp_pair() -> [Socket; 2] {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [near, listener.accept().unwrap().0].map(tcp)
}

/// Readies a connection for spinning.
pub fn tcp(connection: TcpStream) -> Socket {
    connection.set_nodelay(true).unwrap();
    connection.set_nonblocking(true).unwrap();
    connection.into()
}

/// A UDP socket that sends datagrams of `segment` bytes, with offload both ways.
pub fn udp(segment: usize) -> Socket {
    udp_at(ANY_PORT, segment)
}

/// The same, at `address`.
pub fn udp_at(address: impl ToSocketAddrs, segment: usize) -> Socket {
    let socket = Socket::from(UdpSocket::bind(address).unwrap());
    socket.set_nonblocking(true).unwrap();
    socket.set_recv_buffer_size(4 << 20).unwrap();
    set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, segment as libc::c_int);
    set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    socket
}

pub fn set_option(socket: &Socket, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
    let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is the size of `value`.
    assert_eq!(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) }, 0);
}

pub fn address(socket: &Socket) -> SocketAddr {
    socket.local_addr().unwrap().as_socket().unwrap()
}

pub fn peer(socket: &Socket) -> SocketAddr {
    socket.peer_addr().unwrap().as_socket().unwrap()
}

pub fn send_all(socket: &Socket, bytes: &[u8]) {
    send_with(socket, bytes, SendFlags::empty());
}

pub fn send_with(socket: &Socket, mut bytes: &[u8], flags: SendFlags) {
    while !bytes.is_empty() {
        bytes = &bytes[spin(|| Ok(net::send(socket, bytes, flags)?))..];
    }
}

/// Names the destination, as a rank must whose one socket serves every FPGA.
pub fn send_to(socket: &Socket, bytes: &[u8], to: &SocketAddr) {
    spin(|| Ok(net::sendto(socket, bytes, SendFlags::empty(), to)?));
}

/// Room for the datagrams of one `recvmmsg`.
pub struct Datagrams {
    bytes: Vec<u8>,
    lens: Vec<usize>,
}

impl Datagrams {
    const COUNT: usize = 32;
    const SLOT: usize = 4224;

    pub fn new() -> Self {
        Self { bytes: vec![0; Self::COUNT * Self::SLOT], lens: Vec::new() }
    }

    /// Waits for some, and returns them. The kernel gives their sources, as a rank with one socket needs.
    pub fn receive(&mut self, socket: &Socket) -> impl Iterator<Item = &[u8]> {
        type Arrays = (
            [libc::iovec; Datagrams::COUNT],
            [libc::sockaddr_in; Datagrams::COUNT],
            [libc::mmsghdr; Datagrams::COUNT],
        );
        // SAFETY: zeros are valid for all three types.
        let (mut slices, mut sources, mut messages): Arrays = unsafe { std::mem::zeroed() };
        for (index, slot) in self.bytes.chunks_mut(Self::SLOT).enumerate() {
            slices[index] = libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            let message = &mut messages[index].msg_hdr;
            message.msg_iov = &raw mut slices[index];
            message.msg_iovlen = 1;
            message.msg_name = (&raw mut sources[index]).cast();
            message.msg_namelen = size_of::<libc::sockaddr_in>() as _;
        }
        let count = spin(|| {
            // SAFETY: each message points to an address and a slice, and each slice to a slot, that outlive the call.
            let count = unsafe {
                libc::recvmmsg(
                    socket.as_raw_fd(),
                    messages.as_mut_ptr(),
                    Self::COUNT as _,
                    0,
                    std::ptr::null_mut(),
                )
            };
            usize::try_from(count).map_err(|_| std::io::Error::last_os_error())
        });
        self.lens.clear();
        self.lens.extend(messages[..count].iter().map(|message| message.msg_len as usize));
        self.bytes.chunks(Self::SLOT).zip(&self.lens).map(|(slot, &len)| &slot[..len])
    }
}

/// Waits for some bytes. With `TRUNC` they are counted, and only those that fit are copied, if any.
pub fn receive(socket: &Socket, into: &mut [u8], flags: RecvFlags) -> usize {
    spin(|| Ok(net::recv(socket, &mut *into, flags)?.1))
}

fn spin(mut call: impl FnMut() -> Result<usize>) -> usize {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result.unwrap(),
        }
    }
}
