//! As much of ZeroMQ's wire protocol as upstream's emulator uses: ZMTP 3.0 over TCP, with no security.
//!
//! It is here because a transport must not block or need an async runtime, must sleep on a
//! descriptor, and must know per peer what has left. The `zeromq` crate offers none of these, and
//! libzmq needs a C++ compiler.

mod connection;
mod frame;
mod publisher;

pub use connection::{Connection, MAX_MESSAGE_BYTES, Message, Role};
pub use publisher::Publisher;
