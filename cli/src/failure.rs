//! How a command ends badly: a message and an exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use accl_interop::rig::RigError;
use accl_peer::cluster::ClusterError;

/// Why a command did not finish.
#[derive(Debug)]
pub enum Failure {
    /// It failed while running: exit status 1.
    Failed(String),
    /// It was refused before anything was sent: exit status 2.
    Refused(String),
    /// The cause has been printed already, and only this exit status is left to give.
    Reported(u8),
}

impl Failure {
    /// A failure while running.
    pub fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    /// A refusal before anything was sent.
    pub fn refused(cause: impl Display) -> Self {
        Self::Refused(cause.to_string())
    }

    /// A failure to print results. A reader that has left needs no message.
    pub fn output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::Reported(1),
            _ => Self::failed(format!("cannot write to standard output: {error}")),
        }
    }

    /// What to tell the user.
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Failed(message) | Self::Refused(message) => Some(message),
            Self::Reported(_) => None,
        }
    }

    /// Prints the message, and returns the exit status.
    pub fn report(self) -> ExitCode {
        if let Some(message) = self.message() {
            // One write, so that the lines of several ranks do not mix. If it fails, the status still tells.
            let _ = io::stderr().write_all(format!("error: {message}\n").as_bytes());
        }
        self.status()
    }

    /// The exit status of the process.
    pub fn status(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Failed(_) => 1,
            Self::Refused(_) => 2,
            Self::Reported(status) => *status,
        })
    }
}

impl From<ClusterError> for Failure {
    fn from(error: ClusterError) -> Self {
        Self::refused(error)
    }
}

impl From<RigError> for Failure {
    fn from(error: RigError) -> Self {
        if matches!(error, RigError::Failed(_)) { Self::failed(error) } else { Self::refused(error) }
    }
}

impl From<accl_peer::Error> for Failure {
    fn from(error: accl_peer::Error) -> Self {
        if error.sent_nothing() { Self::refused(error) } else { Self::failed(error) }
    }
}
