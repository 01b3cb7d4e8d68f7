//! Wording that errors and reports share.

use std::fmt;

use crate::Rank;

/// Ranks in words, with runs shortened. A precision is the most entries to show.
///
/// ```
/// use accl_protocol::words::Ranks;
///
/// assert_eq!(Ranks(&[3]).to_string(), "rank 3");
/// assert_eq!(Ranks(&[0, 1, 2, 4, 5]).to_string(), "ranks 0 to 2, 4, 5");
/// assert_eq!(format!("{:.2}", Ranks(&[0, 1, 2, 4, 6, 7, 8])), "ranks 0 to 2, 4, 3 more");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Ranks<'a>(pub &'a [Rank]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        let runs = self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        let entries = runs.flat_map(|run| run.chunks(if run.len() > 2 { run.len() } else { 1 }));
        let mut shown = 0;
        for entry in entries.take(f.precision().unwrap_or(usize::MAX)) {
            write!(f, "{} {}", if shown == 0 { "" } else { "," }, entry[0])?;
            if let [_, .., last] = entry {
                write!(f, " to {last}")?;
            }
            shown += entry.len();
        }
        match self.0.len() - shown {
            0 => Ok(()),
            more => write!(f, ", {more} more"),
        }
    }
}
