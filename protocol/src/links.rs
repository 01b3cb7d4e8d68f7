//! What the state machine needs of a network: an ordered flow of messages to and from each node.

use std::num::NonZeroU64;

use crate::Node;
use crate::header::{Header, HeaderError};

/// Links to every other node. No method blocks.
///
/// Receiving is by pull, so a payload can go from a ring or socket straight to where it belongs,
/// and a message that nobody asks for holds its sender back.
pub trait Links {
    /// Hands over a message whose payload is `header.payload_len()` bytes.
    ///
    /// The link may keep it until [`flush`](Self::flush), to batch it with others. After
    /// [`Taken::Part`] the caller repeats this message, and no other to this node, until
    /// [`Taken::All`]; the link remembers how far it came.
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError>;

    /// Pushes out what was taken. True once delivery needs nothing more from the caller.
    fn flush(&mut self, to: Node) -> Result<bool, LinkError>;

    /// Ends the promise of [`Hint::stable`] before a flush has, because the call failed. A link that
    /// still refers to the caller's bytes must see to it that the receiver does not accept them.
    fn recall(&mut self, _to: Node) {}

    /// Takes the next header, if it has arrived. The payload before it must be used up.
    ///
    /// A link that has ended fails only after everything that came before the end.
    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError>;

    /// The next bytes of the current payload, cut anywhere. Empty if none have arrived.
    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError>;

    /// Uses up the first `len` bytes that [`payload`](Self::payload) last returned.
    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError>;

    /// Moves the next bytes of the current payload to `into`, which is no longer than the rest of it.
    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        let bytes = self.payload(from)?;
        let len = bytes.len().min(into.len());
        if len > 0 {
            into[..len].copy_from_slice(&bytes[..len]);
            self.consume(from, len)?;
        }
        Ok(len)
    }
}

/// How much of a message one [`Links::send`] took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// Nothing this time: the link is full.
    Nothing,
    /// Some more, but not the end.
    Part,
    /// The whole message, or the rest of it.
    All,
}

/// Facts about a payload that let a link save a copy. A link may ignore them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hint {
    /// Set if other nodes get the same bytes. Payloads at one address, of one length and with the
    /// same number here are equal.
    pub edition: Option<NonZeroU64>,
    /// The bytes stay as they are until the receiver has them or [`Links::flush`] returns true.
    pub stable: bool,
    /// With an offer: what the other node may write.
    pub window: Window,
}

/// What an offer opens, for a link that must set memory aside for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// Its bytes. A barrier's offer has none.
    pub len: usize,
    /// How many writes, each with its done, come before it closes.
    pub writes: usize,
}

/// Why a link can no longer be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The other end closed the link, or its process ended.
    #[error("it closed the link")]
    Closed,
    /// Data went missing or came twice, and the link cannot recover it.
    #[error("data was lost: {0}")]
    Lost(String),
    /// The other end broke the link's format.
    #[error("it sent malformed data: {0}")]
    Malformed(String),
    /// The operating system reported a failure.
    #[error("{0}")]
    System(String),
    /// This rank has reached a limit of its process or its host. The other end is not at fault.
    #[error("{0}")]
    Limit(String),
}

impl From<HeaderError> for LinkError {
    fn from(error: HeaderError) -> Self {
        Self::Malformed(error.to_string())
    }
}
