//! The C interface of `accl-peer`. See `docs/c.md`.
//!
//! cbindgen makes `include/accl_peer_abi.h` of this crate, so names and comments are written for C.
//! A pointer to one object is an `Option` of a reference or a box, which has the same ABI and cannot
//! be used without a check for null. Enumerations arrive as integers, since C may pass any value.

// Every module exports symbols, and most read the caller's memory.
#![allow(unsafe_code, non_camel_case_types)]

mod argument;
mod buffer;
mod call;
mod cluster;
mod communicator;
mod error;
mod reduction;
mod request;
mod startup;
mod stream;
