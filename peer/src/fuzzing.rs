//! What the targets in `fuzz/` need of this crate.

use std::cell::Cell;

thread_local! {
    /// While it is set, host names get made-up addresses, so that no name server is asked about a fuzzer's.
    pub static OFFLINE: Cell<bool> = const { Cell::new(false) };
}
