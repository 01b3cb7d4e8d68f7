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

/// What a message counts as besides its bytes, so that a flood of tiny ones meets the limit too.
const OVERHEAD: usize = 64;

/// A buffer larger than this is not kept for the next message.
const MAX_SPARE_BYTES: usize = 8 << 20;

/// A queue of bytes for each stream id and sender. A message keeps the buffer that it came in.
#[derive(Debug, Default)]
pub struct Streams {
    queues: BTreeMap<(u8, Node), Queue>,
    /// Messages pushed so far, which orders the senders.
    pushed: u64,
    cost: usize,
    /// The buffer of the last message that was read.
    spare: Vec<u8>,
}

#[derive(Debug, Default)]
struct Queue {
    /// Each with its place among all messages.
    messages: VecDeque<(u64, Vec<u8>)>,
    /// The bytes that have been read of the first, and those that are left of all.
    used: usize,
    len: usize,
}

impl Streams {
    /// An empty buffer for a message of `len` bytes, which may come with room.
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        // A small message must not sit in a large buffer, which its cost would not show.
        let fits = self.spare.capacity() <= len.saturating_mul(2).max(OVERHEAD);
        let mut buffer = if fits { std::mem::take(&mut self.spare) } else { Vec::new() };
        buffer.clear();
        buffer
    }

    /// Appends a message from `sender` to stream `id`.
    pub fn push(&mut self, id: u8, sender: Node, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            let queue = self.queues.entry((id, sender)).or_default();
            queue.len += bytes.len();
            self.cost += bytes.len() + OVERHEAD;
            queue.messages.push_back((self.pushed, bytes));
            self.pushed += 1;
        }
    }

    /// Fills `into` from the earliest sender that has that many bytes in stream `id`.
    ///
    /// Bytes of different senders are never mixed.
    pub fn read(&mut self, id: u8, mut into: &mut [u8]) -> Option<Node> {
        let (sender, queue) = earliest(&mut self.queues, id, into.len())?;
        queue.len -= into.len();
        self.cost -= into.len();
        while !into.is_empty() {
            let rest = &queue.messages.front()?.1[queue.used..];
            let part = into.split_off_mut(..rest.len().min(into.len()))?;
            part.copy_from_slice(&rest[..part.len()]);
            queue.used += part.len();
            if part.len() == rest.len() {
                (queue.used, self.cost) = (0, self.cost - OVERHEAD);
                self.spare = queue.messages.pop_front()?.1;
                self.spare.clear();
                self.spare.shrink_to(MAX_SPARE_BYTES);
            }
        }
        Some(sender)
    }

    /// As [`read`](Self::read), into a buffer of its own. That costs no copy if it is one whole message.
    pub fn take(&mut self, id: u8, len: usize) -> Option<StreamChunk> {
        let (sender, queue) = earliest(&mut self.queues, id, len)?;
        if let Some((_, bytes)) =
            queue.messages.pop_front_if(|(_, bytes)| queue.used == 0 && bytes.len() == len)
        {
            queue.len -= len;
            self.cost -= len + OVERHEAD;
            return Some(StreamChunk { sender, bytes });
        }
        let mut bytes = vec![0; len];
        Some(StreamChunk { sender: self.read(id, &mut bytes)?, bytes })
    }

    /// Takes the earliest message of stream `id`, or what is left of it.
    pub fn pop(&mut self, id: u8) -> Option<StreamChunk> {
        let (_, queue) = earliest(&mut self.queues, id, 1)?;
        let len = queue.messages.front()?.1.len() - queue.used;
        self.take(id, len)
    }

    /// The id of the stream that holds the earliest message of all.
    pub fn oldest(&self) -> Option<u8> {
        let fronts = self.queues.iter().filter_map(|(key, queue)| Some((queue.messages.front()?.0, key.0)));
        fronts.min().map(|(_, id)| id)
    }

    /// The most bytes that one sender has in stream `id`.
    pub fn longest(&self, id: u8) -> usize {
        self.queues.range((id, 0)..=(id, Node::MAX)).map(|(_, queue)| queue.len).max().unwrap_or(0)
    }

    /// The bytes that wait in all streams, and some for each message.
    pub fn cost(&self) -> usize {
        self.cost
    }
}

fn earliest(queues: &mut BTreeMap<(u8, Node), Queue>, id: u8, len: usize) -> Option<(Node, &mut Queue)> {
    let ready = queues.range_mut((id, 0)..=(id, Node::MAX)).filter(|(_, queue)| queue.len >= len.max(1));
    ready
        .min_by_key(|(_, queue)| queue.messages.front().map(|first| first.0))
        .map(|(key, queue)| (key.1, queue))
}
