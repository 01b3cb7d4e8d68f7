//! VNx's UDP stack (`udp.cpp`), with ACCL's packetizer and depacketizer.

use std::net::SocketAddrV4;

use crate::buffers::Buffers;
use crate::depacketizer::UdpDepacketizer;
use crate::frame::{Datagram, Packet};
use crate::interface::Interface;
use crate::message::{Message, WORD, words};

/// The words that can wait for the depacketizer. This stands for all the FIFOs from the port on.
const FIFO_WORDS: usize = 1024;

/// The packetizer pads with whatever was in memory.
const PADDING: u8 = 0xa5;

pub struct Vnx {
    /// The socket table: a slot for each rank.
    sockets: Vec<SocketAddrV4>,
    rank: usize,
    pub depacketizer: UdpDepacketizer,
}

impl Vnx {
    pub fn new(ranks: &[SocketAddrV4], rank: usize) -> Self {
        Self { sockets: ranks.into(), rank, depacketizer: UdpDepacketizer::default() }
    }

    /// A datagram that matches no slot, or finds no room, is lost without a sign.
    pub fn receive(&mut self, datagram: &Datagram, buffers: &mut Buffers) {
        let slot = self.sockets.iter().position(|&socket| socket == datagram.source);
        let fits = self.depacketizer.backlog() + datagram.payload.len().div_ceil(WORD) <= FIFO_WORDS;
        if let Some(slot) = slot
            && datagram.destination == self.sockets[self.rank]
            && fits
        {
            self.depacketizer.push(slot, words(&datagram.payload));
            self.depacketizer.run(buffers);
        }
    }

    pub fn send(&self, message: &Message, interface: &mut Interface) {
        for mut payload in message.packets() {
            payload.resize(payload.len().next_multiple_of(WORD), PADDING);
            let source = self.sockets[self.rank];
            let destination = self.sockets[message.session];
            interface.send(Packet::Udp(Datagram { source, destination, payload }));
        }
    }
}
