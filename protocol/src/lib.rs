//! ACCL's wire protocol and collective schedules, with no socket, thread or clock.
//!
//! Rule numbers such as `H1` refer to `spec/`.
#![forbid(unsafe_code)]

pub mod header;
pub mod links;
pub mod settings;

/// A rank's position in the cluster file, which is its rank in the world communicator.
pub type Node = usize;

/// A position in one communicator.
pub type Rank = usize;
