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
    for (name, value) in [(libc::UDP_SEGMENT, segment as libc::c_int), (libc::UDP_GRO, 1)] {
        let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the kernel reads `len` bytes, which is the size of `value`.
        assert_eq!(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, name, pointer, len) }, 0);
    }
    socket
}

pub fn address(socket: &Socket) -> SocketAddr {
    socket.local_addr().unwrap().as_socket().unwrap()
}

pub fn peer(socket: &Socket) -> SocketAddr {
    socket.peer_addr().unwrap().as_socket().unwrap()
}

pub fn send_all(socket: &Socket, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        bytes = &bytes[spin(|| Ok(net::send(socket, bytes, SendFlags::empty())?))..];
    }
}

/// Names the destination, as a rank must whose one socket serves every FPGA.
pub fn send_to(socket: &Socket, bytes: &[u8], to: &SocketAddr) {
    spin(|| Ok(net::sendto(socket, bytes, SendFlags::empty(), to)?));
}

/// Sends each packet as a TCP record of its own, many to a system call.
pub fn send_records<'a>(socket: &Socket, mut packets: impl Iterator<Item = &'a [u8]>) {
    const BATCH: usize = 64;
    // SAFETY: zeros are valid for both types.
    let (mut slices, mut messages): ([libc::iovec; BATCH], [libc::mmsghdr; BATCH]) =
        unsafe { std::mem::zeroed() };
    loop {
        let mut count = 0;
        for ((slice, message), packet) in slices.iter_mut().zip(&mut messages).zip(&mut packets) {
            *slice = libc::iovec { iov_base: packet.as_ptr().cast_mut().cast(), iov_len: packet.len() };
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (slice, 1);
            count += 1;
        }
        let mut rest = &mut messages[..count];
        while !rest.is_empty() {
            let sent = spin(|| {
                // SAFETY: each message points to a slice, and each slice to a packet, that outlive the call.
                let sent = unsafe {
                    libc::sendmmsg(socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, libc::MSG_EOR as _)
                };
                usize::try_from(sent).map_err(|_| std::io::Error::last_os_error())
            });
            rest = &mut rest[sent..];
        }
        if count < BATCH {
            return;
        }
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
