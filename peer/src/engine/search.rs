//! Looking for a message from one rank, or from any.

use accl_protocol::Rank;
use accl_protocol::call::ANY_SOURCE;
use accl_protocol::failure::{Cause, Failure};
use accl_protocol::links::LinkError;
use accl_protocol::machine::Ports;
use accl_transports::Transport;

use super::{Core, comm};
use crate::{Error, Result};

impl Core {
    /// Has `look` try the link from `source`, or for any source each link until it finds something.
    ///
    /// The ranks take turns at being first, so none is starved. For any source, a rank that has failed is an
    /// error only once no other is left, and one that has closed never is, since this rank may send too.
    /// A link whose next message belongs to an earlier receive is passed over.
    pub fn search<T>(
        &mut self,
        index: usize,
        source: Rank,
        mut look: impl FnMut(&mut Ports<'_, dyn Transport>, Rank) -> Result<Option<T>, Cause>,
    ) -> Result<Option<T>> {
        self.check_open()?;
        self.hear();
        let comm = comm(&mut self.comms, index);
        comm.check_healthy()?;
        let (size, context) = (comm.group.roster().size(), comm.group.context());
        let ranks =
            if source == ANY_SOURCE { comm.next_source..comm.next_source + size } else { source..source + 1 };
        let mut ports =
            Ports { group: &mut comm.group, endpoint: &mut self.endpoint, links: &mut *self.transport };
        let mut open = if source == ANY_SOURCE { size - 1 } else { 1 };
        let mut failed = None;
        for from in ranks.map(|rank| rank % size).filter(|&rank| !comm.order.receives_from(rank)) {
            let node = ports.group.roster().seats()[from].node;
            let closed = match look(&mut ports, from) {
                Ok(None) => false,
                Ok(found) => {
                    comm.next_source = (from + 1) % size;
                    return Ok(found);
                }
                Err(Cause::Link(LinkError::Closed)) if source == ANY_SOURCE => true,
                Err(cause) => {
                    let step = format!("awaiting a message from rank {from}");
                    return Err(Error::failed(Failure::new(from, step, cause)));
                }
            };
            let failure = self.notices.has_failures().then(|| self.notices.failure(context, node)).flatten();
            open -= usize::from(closed || failure.is_some());
            failed = failed.or(failure);
        }
        match failed {
            Some(failed) if open == 0 => Err(failed.to_error(None)),
            _ => Ok(None),
        }
    }
}
