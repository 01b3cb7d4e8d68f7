//! The log of what strangers send, which they must not be able to fill.

use std::fmt;

/// The first so many are logged as warnings. After them, one is whenever their count has doubled.
const WARNINGS: u64 = 8;

/// A count of the connections or packets that one socket has dropped.
#[derive(Default)]
pub(crate) struct Dropped {
    count: u64,
    /// Set while a rank closes: what members send to its links that have ended looks like a stranger's.
    pub expected: bool,
}

impl Dropped {
    #[cold]
    pub fn log(&mut self, what: fmt::Arguments<'_>) {
        self.count += 1;
        if !self.expected && (self.count <= WARNINGS || self.count.is_power_of_two()) {
            tracing::warn!("dropped {what} ({} so far)", self.count);
        } else {
            tracing::debug!("dropped {what}");
        }
    }
}
