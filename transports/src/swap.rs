//! One message to and from each of some ranks, for start-up.

use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Taken};

use crate::awaited::Awaited;
use crate::{Deadline, Transport, Watch};

/// The longest message, which holds a cluster file.
const MAX_BYTES: usize = 4 << 20;

/// Why a [`swap`] failed.
#[derive(Debug)]
pub struct SwapError {
    /// The rank at fault.
    pub node: Node,
    /// What became of its link, or `None` if time ran out.
    pub cause: Option<LinkError>,
}

/// Sends `text(i)` to `peers[i]`, which are in order, and returns what each sent. It blocks.
pub fn swap<'a>(
    transport: &mut dyn Transport,
    peers: &[Node],
    text: impl Fn(usize) -> &'a [u8],
    timeout: Duration,
) -> Result<Vec<Vec<u8>>, SwapError> {
    let mut deadline = Deadline::after(timeout);
    let mut swaps: Vec<Swap> = peers.iter().map(|&node| Swap { node, ..Swap::default() }).collect();
    let (mut awaited, mut watch) = (Awaited::new(), Watch::new(timeout));
    loop {
        transport.progress();
        let mut missing = Vec::new();
        for (index, swap) in swaps.iter_mut().enumerate() {
            let node = swap.node;
            if !swap
                .advance(transport, text(index))
                .map_err(|cause| SwapError { node, cause: Some(cause) })?
            {
                missing.push(node);
            }
        }
        let Some(&node) = missing.first() else {
            return Ok(swaps.into_iter().map(|swap| swap.received).collect());
        };
        awaited.log(deadline.waited(), missing);
        watch.renew(deadline.nap().ok_or(SwapError { node, cause: None })?);
        let reading = |node| peers.binary_search(&node).is_ok_and(|at| !swaps[at].has_received());
        transport.watch(&reading, &mut watch);
        watch.sleep();
    }
}

#[derive(Default)]
struct Swap {
    node: Node,
    sent: bool,
    flushed: bool,
    expected: Option<usize>,
    received: Vec<u8>,
}

impl Swap {
    /// Does what can be done now, and says whether both directions are over.
    fn advance(&mut self, transport: &mut dyn Transport, text: &[u8]) -> Result<bool, LinkError> {
        let header = Header { kind: Kind::Hello, count: text.len() as u32, ..Header::default() };
        while !self.sent {
            match transport.send(self.node, &header, text, Hint::default())? {
                Taken::Nothing => break,
                taken => self.sent = taken == Taken::All,
            }
        }
        if !self.flushed {
            self.flushed = transport.flush(self.node)? && self.sent;
        }
        if self.expected.is_none() {
            self.expected = match transport.header(self.node)? {
                Some(header) if header.kind != Kind::Hello || header.payload_len() > MAX_BYTES => {
                    return Err(LinkError::Malformed(
                        "its first message is no greeting; is it an FPGA?".into(),
                    ));
                }
                header => header.map(|header| header.payload_len()),
            };
        }
        while self.expected.is_some() && !self.has_received() {
            let bytes = transport.payload(self.node)?;
            let len = bytes.len();
            if len == 0 {
                break;
            }
            self.received.extend_from_slice(bytes);
            transport.consume(self.node, len)?;
        }
        Ok(self.flushed && self.has_received())
    }

    fn has_received(&self) -> bool {
        self.expected == Some(self.received.len())
    }
}
