//! Checks against upstream ACCL: recordings of its emulator, and their replay.

pub mod messages;
pub mod replay;
pub mod trace;
