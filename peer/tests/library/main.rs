//! The library through its public API, over real transports. Ranks are threads unless a test says otherwise.

mod allocation;
mod buffers;
mod calls;
mod chained;
mod closing;
mod communicators;
mod datagram_order;
mod differing_calls;
mod eager_limit;
mod failures;
mod fpga;
mod matching;
mod mixed;
mod nan;
mod processes;
mod reductions;
mod registers;
mod requests;
mod rig;
mod size_mismatch;
mod streams;
mod subsets;
mod tasks;
mod uneven;
