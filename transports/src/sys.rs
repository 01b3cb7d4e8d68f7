//! The socket calls that no safe wrapper offers.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;
use socket2::{MsgHdr, SockAddr, SockRef};
use zerocopy::IntoBytes;

/// The most records that one [`send_records`] hands over.
const RECORDS: usize = 64;

/// The most reads that one [`receive_many`] makes.
pub(crate) const ARRIVALS: usize = 32;

/// What the kernel knows of a TCP connection's sending side.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TcpInfo {
    /// Whether the connection can still send.
    pub open: bool,
    /// Whether the handshake agreed on timestamps.
    pub timestamps: bool,
    /// Whether it agreed on selective acknowledgements.
    pub sack: bool,
    /// The shift of the peer's window. Zero if it is not scaled.
    pub window_scale: u8,
    /// The largest segment.
    pub segment: usize,
    /// The peer's window, counted from the first byte that it has not acknowledged.
    pub window: usize,
    /// The bytes that it has acknowledged.
    pub acknowledged: u64,
    /// The segments that it has sent, with data or without.
    pub segments_received: u32,
    /// The segments with data that have been sent, repeats included.
    pub segments_sent: u32,
    /// The bytes that have been written and not yet sent.
    pub unsent: u32,
    /// The segments that have been sent and are not acknowledged.
    pub in_flight: u32,
    /// Those of them that have been sent again.
    pub in_flight_again: u32,
    /// Without SACK: the duplicate acknowledgements of the first of them.
    pub duplicate_acks: u32,
    /// The segments that have been sent again since the start.
    pub retransmissions: u32,
    /// The retransmission timeouts since the peer last acknowledged anything new.
    pub timeouts: u8,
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
    const SND_WND: usize = 228;
    const CLOSE: u8 = 7;
    let mut info = [0u8; SND_WND + 4];
    if option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info)? < info.len() {
        return Err(io::Error::other(
            "this kernel does not report a TCP peer's window; Linux 5.4 or later does",
        ));
    }
    let field = |at: usize| u32::from_ne_bytes(std::array::from_fn(|byte| info[at + byte]));
    Ok(TcpInfo {
        open: info[0] != CLOSE,
        timeouts: info[2],
        timestamps: info[5] & 1 != 0,
        sack: info[5] & 2 != 0,
        window_scale: if cfg!(target_endian = "little") { info[6] & 15 } else { info[6] >> 4 },
        segment: field(16) as usize,
        in_flight: field(24),
        duplicate_acks: field(28),
        in_flight_again: field(36),
        retransmissions: field(100),
        acknowledged: u64::from_ne_bytes(std::array::from_fn(|byte| info[120 + byte])),
        segments_received: field(140),
        unsent: field(144),
        segments_sent: field(156),
        window: field(SND_WND) as usize,
    })
}

/// The user at the other end of a Unix socket (`SO_PEERCRED`).
///
/// A process in another PID namespace has the id 0 here, which rustix's wrapper cannot hold.
pub(crate) fn other_user(socket: impl AsFd) -> io::Result<u32> {
    let mut process_user_group = [0u32; 3];
    option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, process_user_group.as_mut_bytes())?;
    Ok(process_user_group[1])
}

/// Whether the peer of a TCP socket has yet to acknowledge more than `slack` bytes, and still can.
pub(crate) fn is_owing(socket: &TcpStream, slack: usize) -> bool {
    unacknowledged(socket) > slack && tcp_info(socket).is_ok_and(|info| info.open)
}

/// The bytes written to a TCP socket that its peer has not acknowledged (`SIOCOUTQ`). A reset leaves the count as it was.
pub(crate) fn unacknowledged(socket: &TcpStream) -> usize {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one int.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })
        .map_or(0, |_| bytes as usize)
}

/// Has `hook` run when the process calls `exit`, or this library is unloaded.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: `hook` is a safe function, and the C library runs it before the code is unmapped.
    unsafe { libc::atexit(hook) };
}

/// Sets a socket option whose value is an int.
pub(crate) fn set_option(socket: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is the size of `value`.
    check(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) }).map(drop)
}

/// Writes each record so that TCP never joins it to the next (`MSG_EOR`), in one system call.
///
/// Returns how many bytes the kernel took.
pub(crate) fn send_records<'a>(
    socket: impl AsFd,
    records: impl Iterator<Item = &'a [u8]>,
) -> io::Result<usize> {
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
    Ok(bytes.sum())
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
    let mut envelope = MaybeUninit::uninit();
    let mut message = Envelope::address(&mut envelope, into);
    // SAFETY: each pointer in `message` is to live memory of the length given beside it.
    let len = check(unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut message, 0) } as c_int)? as usize;
    // SAFETY: the kernel has filled it in.
    Ok(unsafe { arrival(&message, len) })
}

/// Does what [`receive_datagrams`] does for each of `slots`, in one system call, for as long as datagrams wait.
///
/// One that is too long for its slot is cut, and keeps its true length.
#[inline]
pub(crate) fn receive_many<'a>(
    socket: impl AsFd,
    slots: impl Iterator<Item = &'a mut [u8]>,
    arrivals: &mut Vec<Arrival>,
) -> io::Result<()> {
    arrivals.clear();
    let mut envelopes = [const { MaybeUninit::uninit() }; ARRIVALS];
    let mut messages = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; ARRIVALS];
    let mut count = 0;
    for ((message, envelope), slot) in messages.iter_mut().zip(&mut envelopes).zip(slots) {
        message.write(libc::mmsghdr { msg_hdr: Envelope::address(envelope, slot), msg_len: 0 });
        count += 1;
    }
    let (fd, no_timeout) = (socket.as_fd().as_raw_fd(), std::ptr::null_mut());
    // SAFETY: the first `count` messages are initialised, and point to envelopes and slots that outlive the call.
    let read = check(unsafe {
        libc::recvmmsg(fd, messages.as_mut_ptr().cast(), count, libc::MSG_TRUNC as _, no_timeout)
    })?;
    for message in &messages[..read as usize] {
        // SAFETY: `read` is at most `count`, and the kernel has filled in that many.
        arrivals.push(unsafe {
            let message = message.assume_init_ref();
            arrival(&message.msg_hdr, message.msg_len as usize)
        });
    }
    Ok(())
}

/// How many slots are worth offering after a read that gave `arrivals`. Each costs time, also when nothing waits.
#[inline]
pub(crate) fn slots_after(arrivals: &[Arrival]) -> usize {
    (8 * arrivals.len()).clamp(4, ARRIVALS)
}

/// What the kernel needs and tells about one read, besides its bytes.
struct Envelope {
    slice: libc::iovec,
    /// Either family's address fits, and starts with the family.
    source: libc::sockaddr_in6,
    control: MaybeUninit<[u64; 6]>,
}

impl Envelope {
    /// A message that points to `into` and to `place`, which must stay where they are until it has been used.
    #[inline]
    fn address(place: &mut MaybeUninit<Self>, into: &mut [u8]) -> libc::msghdr {
        // SAFETY: zeros are valid for both types.
        let (source, mut message): (_, libc::msghdr) = unsafe { std::mem::zeroed() };
        let slice = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let envelope = place.write(Self { slice, source, control: MaybeUninit::uninit() });
        message.msg_iov = &raw mut envelope.slice;
        message.msg_iovlen = 1;
        message.msg_name = (&raw mut envelope.source).cast();
        message.msg_namelen = size_of_val(&envelope.source) as _;
        message.msg_control = envelope.control.as_mut_ptr().cast();
        message.msg_controllen = size_of_val(&envelope.control) as _;
        message
    }
}

/// Describes a read of `len` bytes.
///
/// # Safety
///
/// `message` comes from [`Envelope::address`], its envelope is alive, and the kernel has filled it in.
#[inline]
unsafe fn arrival(message: &libc::msghdr, len: usize) -> Arrival {
    // SAFETY: the envelope's address is initialised, and is large and aligned enough for both types.
    let (v4, v6) = unsafe {
        (*message.msg_name.cast::<libc::sockaddr_in>(), *message.msg_name.cast::<libc::sockaddr_in6>())
    };
    let source = match c_int::from(v4.sin_family) {
        libc::AF_INET => Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()),
        libc::AF_INET6 => Some((v6.sin6_addr.s6_addr, u16::from_be(v6.sin6_port)).into()),
        _ => None,
    };
    let mut arrival = Arrival { len, segment: len.max(1), source, drops: 0 };
    // SAFETY: the kernel has filled the control data with well-formed entries, and the two that are read hold an int.
    unsafe {
        let mut entry = libc::CMSG_FIRSTHDR(message);
        while !entry.is_null() {
            let value = libc::CMSG_DATA(entry).cast::<u32>();
            match ((*entry).cmsg_level, (*entry).cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => arrival.segment = value.read_unaligned().max(1) as usize,
                (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => arrival.drops = value.read_unaligned(),
                _ => {}
            }
            entry = libc::CMSG_NXTHDR(message, entry);
        }
    }
    arrival
}

/// How many datagrams the socket has dropped so far (`SO_MEMINFO`).
pub(crate) fn drops(socket: impl AsFd) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut counters = [0u32; DROPS + 1];
    option(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, counters.as_mut_bytes())?;
    Ok(counters[DROPS])
}

/// Reads a socket option, and returns its length.
pub(crate) fn option(socket: impl AsFd, level: c_int, name: c_int, value: &mut [u8]) -> io::Result<usize> {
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
