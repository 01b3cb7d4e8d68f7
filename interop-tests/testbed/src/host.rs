//! One network namespace.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::{env, io, panic, thread};

use rustix::thread::{
    CapabilitySet, CapabilitySets, UnshareFlags, move_into_link_name_space, set_capabilities, unshare_unsafe,
};

/// The name of the interface on each host.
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
        hosts[0].ip(&[format!(
            "link add name {INTERFACE} type veth peer name {INTERFACE} netns {}",
            hosts[1].path()
        )]);
        for host in &hosts {
            host.run(&format!("ethtool -K {INTERFACE} tso off gso off gro off tx-udp-segmentation off"));
            host.bring_up(mtu);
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

    /// Like [`enter`](Self::enter), with the rights that an ordinary user has over sockets.
    pub fn enter_unprivileged<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.enter(|| {
            drop_capabilities();
            work()
        })
    }

    /// Runs a command, given as words with spaces between, on this host, and returns what it printed.
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split(' ');
        let output = self.enter(|| tool(words.next().unwrap_or_default()).args(words).output());
        let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// From now on drops, at random, this many in a hundred of the packets that come by cable. It needs `nft`.
    pub fn lose(&self, percent: u32) {
        let rule = format!("iifname {INTERFACE} numgen random mod 100 < {percent} counter drop");
        self.run(&format!(
            "nft table ip lossy {{ chain input {{ type filter hook input priority 0 ; {rule} ; }} ; }}"
        ));
    }

    /// How many packets [`lose`](Self::lose) has dropped.
    pub fn lost(&self) -> usize {
        let rules = self.run("nft list ruleset");
        rules
            .split(' ')
            .skip_while(|&word| word != "packets")
            .nth(1)
            .and_then(|count| count.parse().ok())
            .expect(&rules)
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

    /// Gives [`INTERFACE`] its address, and turns it and loopback on.
    pub(crate) fn bring_up(&self, mtu: usize) {
        let address = format!("address add {}/24 dev {INTERFACE}", self.ip);
        self.ip(&[address, format!("link set dev {INTERFACE} mtu {mtu} up"), "link set dev lo up".into()]);
    }

    /// Has one `ip` process carry out all of `lines`.
    pub(crate) fn ip(&self, lines: &[String]) {
        let mut batch = tempfile::NamedTempFile::new().expect("cannot make a file");
        writeln!(batch, "{}", lines.join("\n")).expect("cannot write a file");
        let path = batch.path().to_str().expect("the temporary folder's name is not text");
        let output = self.enter(|| tool("ip").args(["-batch", path]).output()).expect("cannot run ip");
        assert!(output.status.success(), "{lines:?}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// How `ip` can be told of this namespace.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    pub(crate) fn new(ip: Ipv4Addr) -> io::Result<Self> {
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

/// Takes every capability from this thread, and from those that it starts.
pub fn drop_capabilities() {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .expect("cannot drop capabilities");
}

/// A namespace belongs to a thread, so the caller's own is left as it was.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}
