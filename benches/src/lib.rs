//! The sweep behind `accl bench`, and its results.

pub mod pattern;
pub mod results;
pub mod sweep;
mod timing;
pub mod workload;
