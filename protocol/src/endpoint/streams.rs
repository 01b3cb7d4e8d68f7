//! Queues of stream data (C2): the CPU's stand-in for an FPGA's kernel streams.

use std::collections::{BTreeMap, VecDeque};

use crate::Node;

/// Bytes from one sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StreamChunk {
    /// Who sent them, as a rank of the world communicator.
    pub sender: Node,
    /// The payload, with no padding.
    pub bytes: Vec<u8>,
}

/// A queue of bytes for each stream id and sender.
#[derive(Debug, Default)]
pub struct Streams {
    queues: BTreeMap<(u8, Node), Queue>,
    /// Messages pushed so far, which orders the senders.
    pushed: u64,
    bytes: usize,
}

#[derive(Debug, Default)]
struct Queue {
    bytes: VecDeque<u8>,
    /// When each message came, and how much of it is left.
    messages: VecDeque<(u64, usize)>,
}

impl Streams {
    /// Appends a message from `sender` to stream `id`.
    pub fn push(&mut self, id: u8, sender: Node, bytes: &[u8]) {
        if !bytes.is_empty() {
            let queue = self.queues.entry((id, sender)).or_default();
            queue.bytes.extend(bytes);
            queue.messages.push_back((self.pushed, bytes.len()));
            self.pushed += 1;
            self.bytes += bytes.len();
        }
    }

    /// Fills `into` from the earliest sender that has that many bytes in stream `id`.
    ///
    /// Bytes of different senders are never mixed.
    pub fn read(&mut self, id: u8, into: &mut [u8]) -> Option<Node> {
        let (sender, queue) = self.earliest(id, into.len())?;
        std::io::Read::read_exact(&mut queue.bytes, into).ok()?;
        let mut left = into.len();
        while let Some((_, len)) = queue.messages.front_mut().filter(|_| left > 0) {
            let used = left.min(*len);
            (*len, left) = (*len - used, left - used);
            if *len == 0 {
                queue.messages.pop_front();
            }
        }
        self.bytes -= into.len();
        Some(sender)
    }

    /// Takes the earliest message of stream `id`, or what is left of it.
    pub fn pop(&mut self, id: u8) -> Option<StreamChunk> {
        let mut bytes = vec![0; self.earliest(id, 1)?.1.messages.front()?.1];
        Some(StreamChunk { sender: self.read(id, &mut bytes)?, bytes })
    }

    /// The id of the stream that holds the earliest message of all.
    pub fn oldest(&self) -> Option<u8> {
        let fronts = self.queues.iter().filter_map(|(key, queue)| Some((queue.messages.front()?, key.0)));
        fronts.min().map(|(_, id)| id)
    }

    /// The bytes that wait in all streams.
    pub fn cost(&self) -> usize {
        self.bytes
    }

    fn earliest(&mut self, id: u8, len: usize) -> Option<(Node, &mut Queue)> {
        let senders = self.queues.range_mut((id, 0)..=(id, Node::MAX));
        let ready = senders.filter(|(_, queue)| queue.bytes.len() >= len.max(1));
        ready.min_by_key(|(_, queue)| queue.messages.front().copied()).map(|(key, queue)| (key.1, queue))
    }
}
