//! A model of a stock ACCL card at packet level, with its faults (`spec/cards.md`).
//!
//! A [`Card`] is upstream's network stack and ACCL's receive path, with no I/O and no clock. A
//! [`Network`] puts cards behind a TAP device, so that Linux's own stack talks to them, and a
//! [`CardHost`] does to one what upstream's host program does.
//!
//! The model judges the library, so it shares no code with it. Its own test is the captures in
//! `captures/card`. `docs/card-model.md` says what it leaves out.

mod buffers;
mod card;
mod depacketizer;
pub mod frame;
mod host;
mod interface;
mod message;
mod network;
mod tcp;
mod udp;

pub use card::Card;
pub use host::{CardHost, SessionTable};
pub use message::Message;
pub use network::Network;
pub use tcp::{Connection, State};

/// The number by which a network stack knows a connection, or a slot of its socket table.
pub type SessionId = usize;

/// The network stack in a card's bitstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// EasyNet's TCP engine.
    Tcp(TcpOptions),
    /// VNx's UDP stack.
    Udp,
}

/// How EasyNet's engine was built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpOptions {
    /// Whether received data waits in one FIFO, and not in a ring in DRAM for each session.
    pub bypass: bool,
    /// Whether it offers window scaling, and has rings of 256 KiB in place of 64.
    pub scaled: bool,
}

impl Build {
    /// TCP with rings in DRAM.
    pub const DRAM: Self = Self::Tcp(TcpOptions { bypass: false, scaled: false });
    /// The same with window scaling.
    pub const DRAM_SCALED: Self = Self::Tcp(TcpOptions { bypass: false, scaled: true });
    /// TCP with a FIFO.
    pub const BYPASS: Self = Self::Tcp(TcpOptions { bypass: true, scaled: false });
    /// The same with window scaling.
    pub const BYPASS_SCALED: Self = Self::Tcp(TcpOptions { bypass: true, scaled: true });
}
