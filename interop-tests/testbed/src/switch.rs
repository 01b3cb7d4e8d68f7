//! Many hosts on one network.

use std::net::Ipv4Addr;

use crate::{Host, INTERFACE};

/// Hosts that are joined by a bridge. Offloads stay on, as they are on a real host.
pub struct Switch {
    /// Their addresses end in 1, 2 and so on.
    pub hosts: Vec<Host>,
    bridge: Host,
}

impl Switch {
    /// A network of `hosts` hosts.
    pub fn new(hosts: usize, mtu: usize) -> Self {
        let host = |last| Host::new(Ipv4Addr::new(192, 0, 2, last)).expect("cannot make a namespace");
        let switch = Self { hosts: (1..=hosts as u8).map(host).collect(), bridge: host(0) };
        let mut lines =
            vec!["link add name bridge type bridge".to_owned(), "link set dev bridge up".to_owned()];
        for (port, host) in switch.hosts.iter().enumerate() {
            let far = format!("name {INTERFACE} mtu {mtu} netns {}", host.path());
            lines.push(format!("link add name port{port} mtu {mtu} master bridge up type veth peer {far}"));
        }
        switch.bridge.ip(&lines);
        switch.hosts.iter().for_each(|host| host.bring_up(mtu));
        switch
    }

    /// Drops all that `host` sends and is sent, with no sign to anyone.
    pub fn cut(&self, host: usize) {
        self.bridge.ip(&[format!("link set dev port{host} nomaster")]);
    }
}
