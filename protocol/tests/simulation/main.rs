//! The schedules, the state machine and the refusals, on the simulator.

mod broken;
mod proofs;
mod rosters;
