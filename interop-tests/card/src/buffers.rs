//! The receive buffers and the DMA that fills them (`rxbuf_session.cpp`).
//!
//! The depacketizer announces fragments on one stream and sends their words on another. Nothing
//! ties the two together, so a transfer that ends early or late shifts every later one.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::SessionId;
use crate::message::{Message, Word};

/// Counts the messages that were given a buffer.
type Serial = u64;

#[derive(Default)]
pub struct Buffers {
    count: usize,
    size: usize,
    next_serial: Serial,
    filling: BTreeMap<Serial, Message>,
    descriptors: HashMap<SessionId, Descriptor>,
    transfers: VecDeque<Transfer>,
    words: VecDeque<Word>,
    /// Transfers that have ended and are not yet matched with a fragment's end.
    statuses: usize,
    /// For each fragment's end that awaits a status: its message, if it is the last of that.
    fragment_ends: VecDeque<Option<Serial>>,
    /// The stream messages that are on their way.
    streaming: HashMap<SessionId, Message>,
    /// What the firmware can take, in order of arrival.
    pub ready: VecDeque<Message>,
}

/// Where a session's message goes on.
struct Descriptor {
    serial: Serial,
    offset: usize,
}

/// A command to the DMA.
struct Transfer {
    serial: Serial,
    offset: usize,
    left: usize,
}

impl Buffers {
    pub fn new(count: usize, size: usize) -> Self {
        Self { count, size, ..Self::default() }
    }

    /// Gives `message` a buffer, whatever its length. False if it must wait for one, and all behind it.
    pub fn start_message(&mut self, message: &Message) -> bool {
        if message.is_for_stream() {
            self.streaming.insert(message.session, message.clone());
            return true;
        }
        let held = self.ready.iter().filter(|message| !message.is_for_stream()).count();
        if held + self.filling.len() == self.count {
            return false;
        }
        let serial = self.next_serial;
        self.next_serial += 1;
        let payload = vec![0; message.count().min(self.size)];
        self.filling.insert(serial, Message { payload, ..message.clone() });
        self.descriptors.insert(message.session, Descriptor { serial, offset: 0 });
        true
    }

    /// Starts a transfer of at most `len` bytes.
    pub fn start_fragment(&mut self, session: SessionId, len: usize) {
        if let Some(&Descriptor { serial, offset }) = self.descriptors.get(&session) {
            self.transfers.push_back(Transfer { serial, offset, left: len });
            self.run_dma();
        }
    }

    /// Takes a word of the message that is under way on `session`.
    pub fn write(&mut self, session: SessionId, word: Word) {
        match self.streaming.get_mut(&session) {
            Some(message) => message.payload.extend(&word.bytes[..word.len]),
            None => {
                self.words.push_back(word);
                self.run_dma();
            }
        }
    }

    /// Ends a fragment that the depacketizer took for `len` bytes of its message.
    pub fn end_fragment(&mut self, session: SessionId, len: usize, is_last: bool) {
        if let Some(descriptor) = self.descriptors.get_mut(&session) {
            descriptor.offset += len;
            self.fragment_ends.push_back(is_last.then_some(descriptor.serial));
            if is_last {
                self.descriptors.remove(&session);
            }
            self.run_dma();
        } else if is_last && let Some(mut message) = self.streaming.remove(&session) {
            message.payload.truncate(message.count());
            self.ready.push_back(message);
        }
    }

    /// A transfer ends with its length or with a packet. A wrong length is not held against a message.
    fn run_dma(&mut self) {
        while let Some(transfer) = self.transfers.front_mut() {
            if transfer.left > 0 {
                let Some(word) = self.words.pop_front() else { break };
                let message = self.filling.get_mut(&transfer.serial).expect("it awaits this transfer");
                let room = message.payload.get_mut(transfer.offset..).unwrap_or_default();
                let len = word.len.min(room.len());
                room[..len].copy_from_slice(&word.bytes[..len]);
                transfer.offset += word.len;
                transfer.left = if word.last { 0 } else { transfer.left.saturating_sub(word.len) };
            } else {
                self.transfers.pop_front();
                self.statuses += 1;
            }
        }
        while self.statuses > 0
            && let Some(end) = self.fragment_ends.pop_front()
        {
            self.statuses -= 1;
            if let Some(serial) = end {
                self.ready.extend(self.filling.remove(&serial));
            }
        }
    }
}
