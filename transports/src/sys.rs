//! The socket calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;
use socket2::{MsgHdr, SockAddr, SockAddrStorage, SockRef};
use zerocopy::IntoBytes;

/// The most records that one [`send_records`] hands over.
const RECORDS: usize = 64;

/// What the kernel knows of a TCP connection's sending side.
pub(crate) struct TcpInfo {
    /// Whether the connection can still send.
    pub open: bool,
    /// The largest segment.
    pub segment: usize,
    /// The peer's window, counted from the first byte that it has not acknowledged.
    pub window: usize,
}

/// What one read of a UDP socket gave: datagrams from one source, end to end.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    /// Their total size.
    pub len: usize,
    /// The size of each but the last. Never zero.
    pub segment: usize,
    /// Who sent them.
    pub source: Option<SocketAddr>,
    /// How many datagrams the socket had dropped when these came (`SO_RXQ_OVFL`).
    pub drops: u32,
}

/// Reads `TCP_INFO`.
pub(crate) fn tcp_info(socket: impl AsFd) -> io::Result<TcpInfo> {
    // Offsets in `struct tcp_info` of linux/tcp.h, and states from net/tcp_states.h.
    const SND_MSS: usize = 16;
    const SND_WND: usize = 228;
    const CLOSE: u8 = 7;
    let mut info = [0u8; SND_WND + 4];
    if option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info)? < info.len() {
        return Err(io::Error::other(
            "this kernel does not report a TCP peer's window; Linux 5.4 or later does",
        ));
    }
    let field = |at: usize| u32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]) as usize;
    Ok(TcpInfo { open: info[0] != CLOSE, segment: field(SND_MSS), window: field(SND_WND) })
}

/// The user at the other end of a Unix socket (`SO_PEERCRED`).
///
/// A process in another PID namespace has the id 0 here, which rustix's wrapper cannot hold.
pub(crate) fn other_user(socket: impl AsFd) -> io::Result<u32> {
    let mut process_user_group = [0u32; 3];
    option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, process_user_group.as_mut_bytes())?;
    Ok(process_user_group[1])
}

/// Bytes written to a TCP socket that the peer has not acknowledged (`SIOCOUTQ`).
pub(crate) fn unacknowledged(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one int.
    check(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}

/// Sets a socket option whose value is an int.
pub(crate) fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is the size of `value`.
    check(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) }).map(drop)
}

/// Writes each record so that TCP never joins it to the next (`MSG_EOR`), in one system call.
///
/// Returns how many records the kernel took, and how many bytes: the last may be short.
pub(crate) fn send_records<'a>(
    socket: impl AsFd,
    records: impl Iterator<Item = &'a [u8]>,
) -> io::Result<(usize, usize)> {
    let mut slices = [const { MaybeUninit::<libc::iovec>::uninit() }; RECORDS];
    let mut messages = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; RECORDS];
    let mut count = 0;
    for ((slice, message), record) in slices.iter_mut().zip(&mut messages).zip(records) {
        // SAFETY: zeros are a valid `mmsghdr`, with no address and no control data.
        let message = message.write(unsafe { std::mem::zeroed() });
        let iovec = libc::iovec { iov_base: record.as_ptr().cast_mut().cast(), iov_len: record.len() };
        message.msg_hdr.msg_iov = slice.write(iovec);
        message.msg_hdr.msg_iovlen = 1;
        count += 1;
    }
    let (fd, flags) = (socket.as_fd().as_raw_fd(), libc::MSG_EOR | libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
    // SAFETY: the first `count` messages are initialised, and point to records that outlive the call.
    let sent =
        check(unsafe { libc::sendmmsg(fd, messages.as_mut_ptr().cast(), count, flags as _) })? as usize;
    // SAFETY: `sent` is at most `count`.
    let bytes = messages[..sent].iter().map(|message| unsafe { message.assume_init_ref() }.msg_len as usize);
    Ok((sent, bytes.sum()))
}

/// Sends `bytes` as datagrams of `segment` bytes, the last perhaps shorter, in one system call.
pub(crate) fn send_datagrams(
    socket: impl AsFd,
    to: Option<&SockAddr>,
    bytes: &[u8],
    segment: usize,
) -> io::Result<()> {
    #[repr(C)]
    struct Control(libc::cmsghdr, [u16; 4]);
    // SAFETY: zeros are a valid `cmsghdr`.
    let mut control = Control(unsafe { std::mem::zeroed() }, [segment as u16, 0, 0, 0]);
    control.0.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
    (control.0.cmsg_level, control.0.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
    // SAFETY: `Control` is integers with no padding between or after them, and outlives the slice.
    let control = unsafe { std::slice::from_raw_parts((&raw const control).cast(), size_of::<Control>()) };
    let slices = [io::IoSlice::new(bytes)];
    let mut message = MsgHdr::new().with_buffers(&slices);
    if let Some(to) = to {
        message = message.with_addr(to);
    }
    if bytes.len() > segment {
        message = message.with_control(control);
    }
    SockRef::from(&socket).sendmsg(&message, 0).map(drop)
}

/// Reads one datagram, or several that the kernel has joined (`UDP_GRO`).
pub(crate) fn receive_datagrams(socket: impl AsFd, into: &mut [u8]) -> io::Result<Arrival> {
    let mut name = SockAddrStorage::zeroed();
    // SAFETY: zeros are a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    let mut slice = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let mut control = [0u64; 8];
    (message.msg_name, message.msg_namelen) = ((&raw mut name).cast(), size_of_val(&name) as _);
    (message.msg_iov, message.msg_iovlen) = (&raw mut slice, 1);
    (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
    // SAFETY: each pointer in `message` is to live memory of the length given beside it.
    let len = check(unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut message, 0) } as c_int)? as usize;
    // SAFETY: the kernel has written an address of this length to `name`.
    let source = unsafe { SockAddr::new(name, message.msg_namelen) }.as_socket();
    let mut arrival = Arrival { len, segment: len.max(1), source, drops: 0 };
    // SAFETY: the kernel has filled `control` with well-formed entries, and the two that are read hold an int.
    unsafe {
        let mut entry = libc::CMSG_FIRSTHDR(&message);
        while !entry.is_null() {
            let value = libc::CMSG_DATA(entry).cast::<u32>();
            match ((*entry).cmsg_level, (*entry).cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => arrival.segment = value.read_unaligned().max(1) as usize,
                (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => arrival.drops = value.read_unaligned(),
                _ => {}
            }
            entry = libc::CMSG_NXTHDR(&message, entry);
        }
    }
    Ok(arrival)
}

/// How many datagrams the socket has dropped so far (`SO_MEMINFO`).
pub(crate) fn drops(socket: impl AsFd) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut counters = [0u32; DROPS + 1];
    option(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, counters.as_mut_bytes())?;
    Ok(counters[DROPS])
}

/// Reads a socket option, and returns its length.
fn option(socket: impl AsFd, level: c_int, name: c_int, value: &mut [u8]) -> io::Result<usize> {
    let mut len = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `value`.
    check(unsafe {
        libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len)
    })?;
    Ok(len as usize)
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
