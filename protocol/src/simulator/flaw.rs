//! What a simulation can find wrong.

use std::fmt;

use crate::Rank;
use crate::failure::Failure;

/// How many ranks a description lists.
pub(super) const LISTED: usize = 8;

/// A flaw, and the seed that shows it again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{flaw} (seed {seed})")]
pub struct Finding {
    /// The network's seed.
    pub seed: u64,
    /// What went wrong.
    pub flaw: Flaw,
}

/// A way in which a run went wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Flaw {
    /// The call of `rank` ended in an error.
    #[error("rank {rank} failed {failure}")]
    Failed { rank: Rank, failure: Box<Failure> },
    /// No rank can move. These have not finished.
    #[error("deadlock: {}", Waits(.0))]
    Deadlock(Vec<Wait>),
    /// Every call ended, but `to` never took these messages of `from`.
    #[error("no call of rank {to} took what rank {from} sent: {messages}")]
    Unclaimed { from: Rank, to: Rank, messages: String },
    /// The schedule of `from` gave a [`Hint`](crate::links::Hint) that was not true.
    #[error("rank {from} changed bytes that it sent to rank {to} as `{hint}`")]
    FalseHint { from: Rank, to: Rank, hint: &'static str },
    /// An element of the output of `rank` is not made of what it should be.
    #[error("element {element} of rank {rank}'s output holds {found}; expected {expected}")]
    Wrong { rank: Rank, element: usize, found: String, expected: String },
    /// In an allreduce, `rank` reduced an element in another order than rank 0.
    #[error("rank {rank} and rank 0 reduced element {element} in different orders")]
    Disagreement { rank: Rank, element: usize },
    /// The order of a `tuned` reduction depends on timing.
    #[error("the reductions were in another order than with seed {other_seed}")]
    Unrepeatable { other_seed: u64 },
}

/// What one rank of a deadlock waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// The rank that waits.
    pub rank: Rank,
    /// The rank that it waits for.
    pub peer: Rank,
    /// Its first open step, in words.
    pub step: String,
}

struct Waits<'a>(&'a [Wait]);

impl fmt::Display for Waits<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Wait { rank, step, .. }) in self.0.iter().take(LISTED).enumerate() {
            write!(f, "{}rank {rank} is {step}", if index == 0 { "" } else { "; " })?;
        }
        match self.0.len().saturating_sub(LISTED) {
            0 => Ok(()),
            more => write!(f, "; and {more} more ranks wait"),
        }
    }
}
