//! Choosing a connection's sequence numbers, and seeing them, with no privilege (N1).
//!
//! Linux keeps a socket's send sequence when it is disconnected, and adds a step that depends only on
//! the windows that it has seen. A *lap* connects the socket to a listener of its own, reads the
//! sequence number, queues filler, and disconnects. Laps measure the step, and the last one's filler
//! makes up the difference to the number that is wanted.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use socket2::{Domain, Socket, Type};

use crate::packets::LINE;
use crate::process::Descriptor;
use crate::sys;

/// Three are enough, unless the send buffer cannot take the filler at once.
const LAPS: usize = 12;

/// A lap never leaves the host, so only a firewall makes it wait.
const LAP_LIMIT: Duration = Duration::from_millis(250);

/// A socket that is not connected, and whose next connection's first byte should have the number `first`.
pub(super) struct Steered {
    pub socket: Descriptor<Socket>,
    pub first: u32,
    /// Whether this host agrees on timestamps with itself.
    pub timestamps: bool,
}

/// Makes a socket whose first byte will lie `offset` behind a line. The laps run at the address `own`.
pub(super) fn steer(own: IpAddr, offset: usize) -> io::Result<Steered> {
    let listener = Descriptor::open(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
    // The smallest buffer keeps its window, and so the step, the same in every lap.
    listener.set_recv_buffer_size(1)?;
    listener.bind(&SocketAddr::new(own, 0).into())?;
    listener.listen(LAPS as i32)?;
    let socket = Descriptor::open(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
    socket.set_write_timeout(Some(LAP_LIMIT))?;
    let filler = vec![0; LINE];
    let (mut end, mut step) = (None, None);
    for _ in 0..LAPS {
        net::connect(&socket, &listener.local_addr()?.as_socket().ok_or(Errno::AFNOSUPPORT)?)?;
        report_segments(&socket, true)?;
        net::send(&socket, &[0], SendFlags::NOSIGNAL)?;
        report_segments(&socket, false)?;
        let number = reported_number(&socket)?.ok_or_else(|| {
            io::Error::other(
                "the kernel does not show a socket its own segments; set net.core.tstamp_allow_data=1",
            )
        })?;
        let measured = end.map(|end| number.wrapping_sub(end));
        let unfilled = number.wrapping_add(1).wrapping_add(measured.unwrap_or(0));
        let wanted = (offset as u32).wrapping_sub(unfilled) as usize % LINE;
        let queued = net::send(&socket, &filler[..wanted], SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        let timestamps = sys::tcp_info(&socket)?.timestamps;
        net::connect_unspec(&socket)?;
        if measured.is_some() && measured == step && queued == wanted {
            return Ok(Steered { socket, first: unfilled.wrapping_add(queued as u32), timestamps });
        }
        end = Some(number.wrapping_add(1 + queued as u32));
        step = measured;
    }
    Err(io::Error::other("the kernel does not keep a socket's sequence numbers between connections"))
}

/// Asks for a copy of each segment that is written from now on, or stops that.
pub(super) fn report_segments(socket: impl AsFd, on: bool) -> io::Result<()> {
    let flags = if on { libc::SOF_TIMESTAMPING_TX_SCHED } else { 0 };
    sys::set_option(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, flags as libc::c_int)
}

/// The sequence number in the next copy, which the kernel makes as the segment enters the device's queue.
pub(super) fn reported_number(socket: &Socket) -> io::Result<Option<u32>> {
    let mut frame = [0; 192];
    let len = match net::recv(socket, &mut frame, RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN) => return Ok(None),
        result => result?.0,
    };
    let ends = (socket.local_addr()?.as_socket_ipv4(), socket.peer_addr()?.as_socket_ipv4());
    let (Some(from), Some(to)) = ends else { return Err(Errno::AFNOSUPPORT.into()) };
    // The frame starts with the device's own header. IP's ends with the addresses, and TCP's starts with the ports.
    let mark =
        [&from.ip().octets()[..], &to.ip().octets(), &from.port().to_be_bytes(), &to.port().to_be_bytes()];
    let mark = mark.concat();
    let number =
        frame[..len].windows(mark.len() + 4).find_map(|bytes| bytes.strip_prefix(&mark[..])?.first_chunk());
    let number =
        number.ok_or_else(|| io::Error::other("the kernel's copy of a segment has no TCP header"))?;
    Ok(Some(u32::from_be_bytes(*number)))
}

/// Throws away copies, which would keep waking whoever polls the socket.
pub(super) fn discard_reports(socket: &TcpStream) {
    while net::recv(socket, &mut [0; 1], RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT).is_ok() {}
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    /// N1. The listener's kernel keeps the SYN, which shows the number apart from our own way of reading it.
    #[test]
    fn a_steered_connection_starts_at_the_wanted_offset() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        sys::set_option(&listener, libc::IPPROTO_TCP, libc::TCP_SAVE_SYN, 1).unwrap();
        for offset in [0, 64, 1024, 40_000, LINE - 128] {
            let Steered { socket, first, .. } = steer(Ipv4Addr::LOCALHOST.into(), offset).unwrap();
            socket.connect(&listener.local_addr().unwrap().into()).unwrap();
            let mut syn = [0; 128];
            sys::option(listener.accept().unwrap().0, libc::IPPROTO_TCP, libc::TCP_SAVED_SYN, &mut syn)
                .unwrap();
            assert_eq!(u32::from_be_bytes(*syn[24..].first_chunk().unwrap()).wrapping_add(1), first);
            assert_eq!(first as usize % LINE, offset);
        }
    }
}
