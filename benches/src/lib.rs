//! The sweep behind `accl bench`, its results, and their comparison.

pub mod compare;
pub mod coyote;
pub mod mixed;
pub mod pattern;
pub mod results;
pub mod sweep;
mod timing;
pub mod workload;
