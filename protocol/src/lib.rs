//! ACCL's wire protocol and collective schedules, with no socket, thread or clock.
//!
//! A [`call::Call`] on a [`roster::Roster`] becomes a [`schedule::Plan`], which yields steps. A
//! [`machine::Machine`] runs them through an [`endpoint::Endpoint`], over any [`links::Links`].
//!
//! Rule numbers such as `H1` refer to `spec/`.
#![forbid(unsafe_code)]

pub mod arithmetic;
pub mod call;
pub mod context;
pub mod eager_limit;
pub mod element;
pub mod endpoint;
pub mod failure;
pub mod faults;
pub mod group;
pub mod header;
pub mod heap;
pub mod journal;
pub mod layout;
pub mod links;
pub mod machine;
pub mod pairing;
pub mod roster;
pub mod schedule;
pub mod settings;
pub mod simulator;
mod stamp;
pub mod words;

/// A rank's position in the cluster file, which is its rank in the world communicator.
pub type Node = usize;

/// A position in one communicator.
pub type Rank = usize;
