//! A software peer for ACCL, AMD's collective library for FPGAs: CPU ranks that join FPGA
//! communicators, or work among themselves.
//!
//! A program calls [`init`], and gets the world [`Communicator`]. Here two ranks are threads:
//!
//! ```
//! use accl_peer::cluster::{Cluster, TransportKind};
//! use accl_peer::{Function, op};
//!
//! # fn main() -> accl_peer::Result<()> {
//! let cluster = Cluster::local(2, TransportKind::Auto)?;
//! let rank = |rank| -> accl_peer::Result<()> {
//!     let world = accl_peer::join(&cluster, rank)?;
//!
//!     // A blocking call borrows its buffers.
//!     let mut sums = [1.0 + world.rank() as f32; 4];
//!     world.allreduce_in_place(&mut sums, Function::Sum)?;
//!     assert_eq!(sums, [3.0; 4]);
//!
//!     // A request owns them, and hands them back. It can also be awaited.
//!     let request = world.start(op::allgather(vec![world.rank() as i32], vec![0; 2]));
//!     assert_eq!(request.wait()?.output, [0, 1]);
//!     world.close()
//! };
//! std::thread::scope(|scope| {
//!     let other = scope.spawn(|| rank(1));
//!     rank(0).and(other.join().unwrap())
//! })
//! # }
//! ```

mod blocking;
pub mod cluster;
mod communicator;
mod engine;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod greeting;
mod interrupt;
pub mod op;
mod operand;
mod operation;
mod probe;
pub mod record;
mod reduction;
mod request;
mod shared_buffer;
mod split;
mod startup;
mod stream;
mod waiting;

pub use accl_protocol::call::{ANY_SOURCE, Call, Op, Types};
pub use accl_protocol::element::{DType, Element, Function, bf16, f16};
pub use accl_protocol::endpoint::StreamChunk;
pub use accl_protocol::failure::Cause;
pub use accl_protocol::faults::Refusal;
pub use accl_protocol::group::{Sequence, Status};
pub use accl_protocol::header::TAG_ANY;
pub use accl_protocol::layout::Layout;
pub use accl_protocol::machine::{View, ViewMut};
pub use accl_protocol::schedule::Algorithm;
pub use accl_protocol::settings::{Family, Fault, RankKind};
pub use communicator::{Communicator, SubsetOptions};
pub use error::{Error, ErrorKind, Result};
pub use interrupt::interruptible;
pub use operand::{Borrowed, Input, Output, Source, Streamed, Target, Untyped};
pub use operation::Operation;
pub use reduction::Reduction;
pub use request::{Failed, Finished, Request};
pub use shared_buffer::SharedBuffer;
pub use startup::{Listener, init, join, listen};
pub use stream::Stream;
pub use waiting::{Pending, wait_all, wait_any, wait_some};

// A link to docs/library.md, so that the package holds a copy.
#[cfg(doctest)]
#[doc = include_str!("../guide.md")]
struct Guide;
