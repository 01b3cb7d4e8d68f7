//! Which habits the other end has, from its handshake and the cluster file.

use std::net::TcpStream;

use accl_protocol::settings::TcpBuild;

use crate::sys::{self, TcpInfo};

/// The shift that EasyNet offers if it is built with window scaling (`toe_config.hpp.in`).
const EASYNET_SCALE: u8 = 2;

/// A shift that a ring for each session would not fit, and the least that an operating system offers.
const HOST_SCALE: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Engine {
    /// Whether it is a card's TCP engine, and not a program that stands in for a card.
    pub is_card: bool,
    /// Absent if it may be either.
    pub build: Option<TcpBuild>,
    /// The shift of its window. Zero if it has shown none.
    pub scale: u8,
}

impl Engine {
    pub fn new(handshake: &TcpInfo, build: Option<TcpBuild>) -> Self {
        let scale = handshake.window_scale;
        let is_card = build.is_some() || !(handshake.sack || handshake.timestamps || scale >= HOST_SCALE);
        Self { is_card, build, scale }
    }

    /// Whether it may keep data in a ring that sequence numbers address (N1, N8).
    #[inline]
    pub fn has_ring(self) -> bool {
        self.is_card && self.build != Some(TcpBuild::Bypass)
    }

    /// Whether it may misread a packet that crosses a line (N2).
    pub fn has_lines(self) -> bool {
        self.has_ring() && if self.build.is_some() { self.scale > 0 } else { self.scale == EASYNET_SCALE }
    }
}

/// The shift that a card offered when it dialled, or zero. Its answer to a dial shows one only if this host offered one.
pub(super) fn offered_scale(accepted: &TcpStream) -> u8 {
    let mut headers = [0; 120];
    let len = sys::option(accepted, libc::IPPROTO_TCP, libc::TCP_SAVED_SYN, &mut headers).unwrap_or(0);
    // EasyNet has no IP options, and sends the MSS and then the shift (`tx_engine.cpp:557`).
    match headers[..len].get(40..) {
        Some(&[2, 4, _, _, 3, 3, scale, ..]) => scale,
        _ => 0,
    }
}
