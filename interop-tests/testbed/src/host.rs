//! One network namespace.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::{env, io, panic, thread};

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// The name of the interface on each host of a [`Host::pair`].
pub const INTERFACE: &str = "wire";

/// A network namespace with no way out. It ends with this value and the last socket made in it.
pub struct Host {
    namespace: File,
    /// Its address on [`INTERFACE`], from a range that is reserved for documentation.
    pub ip: Ipv4Addr,
}

impl Host {
    /// Two hosts joined by a cable. Offloads are off, so a capture shows the frames that a real cable would carry.
    pub fn pair(mtu: usize) -> [Self; 2] {
        let hosts =
            [1, 2].map(|last| Self::new(Ipv4Addr::new(192, 0, 2, last)).expect("cannot make a namespace"));
        let far = format!("/proc/{}/fd/{}", std::process::id(), hosts[1].namespace.as_raw_fd());
        hosts[0].run(&format!("ip link add name {INTERFACE} type veth peer name {INTERFACE} netns {far}"));
        for host in &hosts {
            host.run(&format!("ip address add {}/24 dev {INTERFACE}", host.ip));
            host.run(&format!("ethtool -K {INTERFACE} tso off gso off gro off tx-udp-segmentation off"));
            host.run(&format!("ip link set dev {INTERFACE} mtu {mtu} up"));
            host.run("ip link set dev lo up");
        }
        hosts
    }

    /// Runs `work` on this host. Sockets and processes that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_new_thread(|| {
            move_into_link_name_space(self.namespace.as_fd(), None).expect("cannot enter a namespace");
            work()
        })
    }

    /// Runs a command, given as words with spaces between, on this host.
    pub fn run(&self, line: &str) {
        let mut words = line.split(' ');
        let output = self.enter(|| tool(words.next().unwrap_or_default()).args(words).output());
        let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Changes one of this host's settings under `/proc/sys/net`, such as `ipv4/tcp_sack`.
    pub fn set(&self, setting: &str, value: &str) {
        let written = self.enter(|| fs::write(format!("/proc/sys/net/{setting}"), value));
        written.unwrap_or_else(|error| panic!("{setting}: {error}"));
    }

    /// Why hosts cannot be made here, if they cannot.
    pub(crate) fn obstacle(tools: &[&str]) -> Option<String> {
        if let Some(missing) =
            ["ip", "ethtool"].iter().chain(tools).find(|name| tool(name).arg("-h").output().is_err())
        {
            return Some(format!("`{missing}` is not installed"));
        }
        Self::new(Ipv4Addr::LOCALHOST).err().map(|error| format!("cannot make a network namespace: {error}"))
    }

    fn new(ip: Ipv4Addr) -> io::Result<Self> {
        on_new_thread(|| {
            // SAFETY: only unsharing the descriptor table is unsound, and this unshares the network alone.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            Ok(Self { namespace: File::open("/proc/thread-self/ns/net")?, ip })
        })
    }
}

/// A system tool, which an ordinary user's path may not reach.
pub fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
    command
}

/// A namespace belongs to a thread, so the caller's own is left as it was.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}
