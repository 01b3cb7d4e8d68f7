//! The error of everything that reads or checks a cluster.

use std::fmt;
use std::path::{Path, PathBuf};

/// Why a cluster or a rank cannot be used. Nothing has been sent to any rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterError {
    file: Option<PathBuf>,
    line: Option<usize>,
    rank: Option<usize>,
    reason: String,
}

impl ClusterError {
    /// The line of the file that is at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The rank whose entry is at fault.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    pub(super) fn new(reason: impl Into<String>) -> Self {
        Self { file: None, line: None, rank: None, reason: reason.into() }
    }

    pub(super) fn in_file(self, path: &Path) -> Self {
        Self { file: Some(path.to_owned()), ..self }
    }

    pub(super) fn at_line(self, line: impl Into<Option<usize>>) -> Self {
        Self { line: line.into(), ..self }
    }

    pub(super) fn of_rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }
}

impl fmt::Display for ClusterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{}: ", file.display())?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if let Some(rank) = self.rank {
            write!(f, "rank {rank}: ")?;
        }
        f.write_str(&self.reason)
    }
}

impl std::error::Error for ClusterError {}
