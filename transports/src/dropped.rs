//! The log of what strangers send, which they must not be able to fill.

use std::fmt;

/// The first so many are logged as warnings. After them, one is whenever their count has doubled.
const WARNINGS: u64 = 8;

/// A count of the connections or packets that one socket has dropped.
#[derive(Default)]
pub(crate) struct Dropped(u64);

impl Dropped {
    #[cold]
    pub fn log(&mut self, what: fmt::Arguments<'_>) {
        self.0 += 1;
        if self.0 <= WARNINGS || self.0.is_power_of_two() {
            tracing::warn!("dropped {what} ({} so far)", self.0);
        } else {
            tracing::debug!("dropped {what}");
        }
    }
}
