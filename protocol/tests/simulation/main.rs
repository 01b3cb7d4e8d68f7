//! The schedules, the state machine and the refusals, on the simulator.

mod broken;
mod data;
mod errors;
mod pools;
mod proofs;
mod reference;
mod refusals;
mod rosters;
