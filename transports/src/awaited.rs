//! Telling the user whom a slow start-up awaits.

use std::time::Duration;

use accl_protocol::Node;

/// When the first line is logged. Each later one takes twice as long as the one before.
const FIRST: Duration = Duration::from_secs(10);

/// How many ranks a line names.
const NAMED: usize = 16;

/// The log of one step of start-up.
pub(crate) struct Awaited {
    due: Duration,
}

impl Awaited {
    pub fn new() -> Self {
        Self { due: FIRST }
    }

    /// Logs the ranks that are `missing` after `waited`, if a line is due.
    pub fn log(&mut self, waited: Duration, missing: impl IntoIterator<Item = Node>) {
        if waited < self.due {
            return;
        }
        self.due = 2 * waited;
        let missing = list(missing);
        if !missing.is_empty() {
            tracing::warn!("start-up has waited {} s for {missing}", waited.as_secs());
        }
    }
}

fn list(nodes: impl IntoIterator<Item = Node>) -> String {
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_unstable();
    let mut names: Vec<_> = nodes.iter().take(NAMED).map(|node| format!("rank {node}")).collect();
    if nodes.len() > NAMED {
        names.push(format!("and {} more", nodes.len() - NAMED));
    }
    names.join(", ")
}
