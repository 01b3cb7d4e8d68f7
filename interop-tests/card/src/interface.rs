//! A card's Ethernet port and ARP table, which EasyNet and VNx treat alike.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;

use crate::frame::{BROADCAST, Frame, Mac, Packet};

pub struct Interface {
    ip: Ipv4Addr,
    pub mac: Mac,
    /// By the last octet. Only replies fill it, and nothing empties it.
    neighbours: HashMap<u8, Mac>,
    pub outgoing: VecDeque<Frame>,
}

impl Interface {
    pub fn new(ip: Ipv4Addr) -> Self {
        let mac = [0x00, 0x0a, 0x35, 0x02, 0x9d, ip.octets()[3]];
        Self { ip, mac, neighbours: HashMap::new(), outgoing: VecDeque::new() }
    }

    /// Attends to ARP, and returns any other packet that is for this card. Its Ethernet address is not checked.
    pub fn receive<'a>(&mut self, frame: &'a Frame) -> Option<&'a Packet> {
        match frame.packet {
            _ if frame.packet.destination() != self.ip => {}
            Packet::Arp { is_reply: true, sender, .. } => {
                self.neighbours.insert(sender.octets()[3], frame.source);
            }
            Packet::Arp { is_reply: false, sender, .. } => {
                self.emit(frame.source, Packet::Arp { is_reply: true, sender: self.ip, target: sender });
            }
            _ => return Some(&frame.packet),
        }
        None
    }

    /// Sends `packet`, or loses it and asks for the address that was missing (N4).
    pub fn send(&mut self, packet: Packet) {
        if let Some(mac) = self.look_up(packet.destination()) {
            self.emit(mac, packet);
        }
    }

    /// Asks for each address of the /24 that is not known yet, its own included.
    pub fn scan(&mut self) {
        let [a, b, c, _] = self.ip.octets();
        for last in 0..=u8::MAX {
            self.look_up(Ipv4Addr::new(a, b, c, last));
        }
    }

    fn look_up(&mut self, ip: Ipv4Addr) -> Option<Mac> {
        let mac = self.neighbours.get(&ip.octets()[3]).copied();
        if mac.is_none() {
            self.emit(BROADCAST, Packet::Arp { is_reply: false, sender: self.ip, target: ip });
        }
        mac
    }

    fn emit(&mut self, destination: Mac, packet: Packet) {
        self.outgoing.push_back(Frame { source: self.mac, destination, packet });
    }
}
