//! A host whose cable ends in this process.
#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use crate::{Host, INTERFACE};

const DEVICE: &str = "/dev/net/tun";

/// How many frames wait for the reader before the host loses one.
const QUEUE_FRAMES: usize = 16_384;

impl Host {
    /// A host whose [`INTERFACE`] is a TAP device with these addresses, and the device's other end.
    ///
    /// Each read or write of that file is one Ethernet frame, as a cable would carry it. It never blocks.
    pub fn with_tap(ips: &[Ipv4Addr], mtu: usize) -> (Self, File) {
        let host = Self::new(ips[0]).expect("cannot make a namespace");
        let tap = host.enter(open).expect("cannot make a TAP device");
        let mut lines = vec![format!("link set dev {INTERFACE} txqueuelen {QUEUE_FRAMES}")];
        lines.extend(ips[1..].iter().map(|ip| format!("address add {ip}/24 dev {INTERFACE}")));
        host.bring_up(mtu);
        host.ip(&lines);
        (host, tap)
    }
}

/// Like [`obstacle`](crate::obstacle), for tests that need [`Host::with_tap`].
pub fn tap_obstacle() -> Option<String> {
    crate::obstacle(&[]).or_else(|| {
        let opened = Host::new(Ipv4Addr::LOCALHOST).and_then(|host| host.enter(open));
        opened.err().map(|error| format!("cannot make a TAP device with {DEVICE}: {error}"))
    })
}

/// Makes the device in this thread's namespace.
fn open() -> io::Result<File> {
    let tap = OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(DEVICE)?;
    // SAFETY: the request is plain data, for which all zeros is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(INTERFACE.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(tap),
        _ => Err(io::Error::last_os_error()),
    }
}
