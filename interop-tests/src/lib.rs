//! Checks against upstream ACCL: recordings of its emulator, their replay, and the conformance suite.

pub mod agent;
pub mod conform;
pub mod decode;
pub mod host;
pub mod intercept;
pub mod messages;
pub mod model;
pub mod records;
pub mod replay;
pub mod rig;
mod tap;
pub mod tether;
pub mod trace;
