//! The socket calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;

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

/// Reads `TCP_INFO`.
pub(crate) fn tcp_info(socket: impl AsFd) -> io::Result<TcpInfo> {
    // Offsets in `struct tcp_info` of linux/tcp.h, and states from net/tcp_states.h.
    const SND_MSS: usize = 16;
    const SND_WND: usize = 228;
    const CLOSE: u8 = 7;
    let mut info = [0u8; SND_WND + 4];
    let mut len = info.len() as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `info`.
    check(unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
    })?;
    if (len as usize) < info.len() {
        return Err(io::Error::other(
            "this kernel does not report a TCP peer's window; Linux 5.4 or later does",
        ));
    }
    let field = |at: usize| u32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]) as usize;
    Ok(TcpInfo { open: info[0] != CLOSE, segment: field(SND_MSS), window: field(SND_WND) })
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

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
