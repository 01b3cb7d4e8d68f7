//! What a rank that closes must know to have arrived, and the words for when it does not.

use std::time::Duration;

use accl_protocol::header::{Header, Kind};
use accl_protocol::links::LinkError;

/// Whether the loss of a message is a loss of the program's data. Greetings, notices and offers may go to
/// a rank that has finished and closed.
#[inline]
pub(crate) fn holds_data(header: &Header) -> bool {
    matches!(header.kind, Kind::Eager | Kind::Write | Kind::Done)
}

/// The peer is still there, and this rank gives up.
pub(crate) fn untaken(waited: Duration) -> LinkError {
    LinkError::Lost(format!("it has not taken all that was sent to it after {waited:.1?}"))
}

/// The link has ended, for the reason `cause`, with data unacknowledged.
pub(crate) fn cut_short(cause: &LinkError) -> LinkError {
    match cause {
        LinkError::Closed => {
            LinkError::Lost("it has ended without acknowledging all that was sent to it".into())
        }
        other => other.clone(),
    }
}
