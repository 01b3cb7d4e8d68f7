//! The library through its public API, over real transports. Ranks are threads unless a test says otherwise.

mod allocation;
mod buffers;
mod calls;
mod closing;
mod failures;
mod fpga;
mod processes;
mod requests;
mod rig;
mod soak;
mod streams;
mod subsets;
mod tasks;
