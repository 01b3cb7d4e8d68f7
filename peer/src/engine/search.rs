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
    /// The ranks take turns at being first, so none is starved. A rank that has closed or failed is an error
    /// only once no other is left. A link whose next message belongs to an earlier receive is passed over.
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
        for from in ranks.map(|rank| rank % size).filter(|&rank| !comm.order.receives_from(rank)) {
            let node = ports.group.roster().seats()[from].node;
            let failure =
                || self.notices.has_failures().then(|| self.notices.failure(context, node)).flatten();
            match look(&mut ports, from) {
                Ok(None) => match failure() {
                    None => {}
                    Some(_) if open > 1 => open -= 1,
                    Some(failed) => return Err(failed.to_error(None)),
                },
                Ok(found) => {
                    comm.next_source = (from + 1) % size;
                    return Ok(found);
                }
                Err(Cause::Link(LinkError::Closed)) if open > 1 => open -= 1,
                Err(cause) => {
                    return Err(Error::failed(Failure::new(
                        from,
                        format!("awaiting a message from rank {from}"),
                        cause,
                    )));
                }
            }
        }
        Ok(None)
    }
}
