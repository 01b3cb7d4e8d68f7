//! ACCL's two depacketizers, word by word (`tcp_depacketizer.cpp`, `udp_depacketizer.cpp`).
//!
//! Both read without looking ahead, so a step that lacks a word waits for the next, whoever sends it.

use std::collections::{HashMap, VecDeque};

use crate::SessionId;
use crate::buffers::Buffers;
use crate::message::{Message, WORD, Word};

/// A notification's length has 23 bits, and so has a DMA command's.
const MAX_LENGTH: usize = (1 << 23) - 1;

/// How many notifications fit between `tcp_rxHandler` and the depacketizer, as the captures show.
const NOTIFICATIONS: usize = 2;

/// Word from the TCP engine that a session has bytes to read. With none, it has closed.
#[derive(Clone, Copy, Default)]
pub struct Notification {
    pub session: SessionId,
    pub len: usize,
}

#[derive(Default)]
enum Step {
    #[default]
    Idle,
    ReadHeader,
    AwaitBuffer(Message),
    Copy,
}

/// What both depacketizers keep.
#[derive(Default)]
struct Progress {
    step: Step,
    session: SessionId,
    /// By session: the bytes that its message still lacks.
    remaining: HashMap<SessionId, usize>,
    /// The bytes of the message in this fragment so far.
    copied: usize,
}

impl Progress {
    fn remaining(&self) -> usize {
        self.remaining.get(&self.session).copied().unwrap_or(0)
    }

    fn read_header(&mut self, word: Word) {
        let message = Message::announced(self.session, word.bytes);
        self.remaining.insert(self.session, message.count());
        self.step = Step::AwaitBuffer(message);
    }

    fn start_fragment(&mut self, len: usize, buffers: &mut Buffers) {
        buffers.start_fragment(self.session, len);
        self.copied = 0;
        self.step = Step::Copy;
    }

    /// A word counts as 64 bytes of the message, however few it has.
    fn copy(&mut self, word: Word, buffers: &mut Buffers) {
        let remaining = self.remaining.entry(self.session).or_default();
        let len = WORD.min(*remaining);
        *remaining -= len;
        self.copied += len;
        buffers.write(self.session, word);
    }

    /// Ends the fragment if its packet or its message has ended, or the DMA could take no more.
    fn finish_fragment(&mut self, packet_ended: bool, buffers: &mut Buffers) {
        let is_last = self.remaining() == 0;
        if packet_ended || is_last || self.copied >= MAX_LENGTH - WORD {
            buffers.end_fragment(self.session, self.copied, is_last);
            self.step = Step::Idle;
        }
    }
}

/// It finds the ends of packets by the lengths in notifications alone.
#[derive(Default)]
pub struct TcpDepacketizer {
    progress: Progress,
    notifications: VecDeque<Notification>,
    words: VecDeque<Word>,
    /// What is left of the current notification.
    left: usize,
}

impl TcpDepacketizer {
    /// Whether `tcp_rxHandler` can pass on another notification, and so read from the engine.
    pub fn has_room(&self) -> bool {
        self.notifications.len() < NOTIFICATIONS
    }

    pub fn push(&mut self, notification: Notification, words: impl Iterator<Item = Word>) {
        self.notifications.push_back(notification);
        self.words.extend(words);
    }

    /// Goes on until it lacks a notification, a word or a buffer.
    pub fn run(&mut self, buffers: &mut Buffers) {
        let progress = &mut self.progress;
        loop {
            match &progress.step {
                Step::Idle => {
                    if self.left == 0 {
                        let Some(notification) = self.notifications.pop_front() else { return };
                        progress.session = notification.session;
                        self.left = notification.len;
                    }
                    if progress.remaining() == 0 {
                        progress.step = Step::ReadHeader;
                    } else {
                        progress.start_fragment(self.left, buffers);
                    }
                }
                Step::ReadHeader => {
                    let Some(word) = self.words.pop_front() else { return };
                    progress.read_header(word);
                    // A closed session's empty notification becomes one of 8 MiB here (N7).
                    self.left = self.left.wrapping_sub(WORD) & MAX_LENGTH;
                }
                Step::AwaitBuffer(message) => {
                    if !buffers.start_message(message) {
                        return;
                    }
                    progress.start_fragment(self.left, buffers);
                }
                Step::Copy => {
                    let Some(word) = self.words.pop_front() else { return };
                    progress.copy(word, buffers);
                    self.left = self.left.saturating_sub(WORD);
                    progress.finish_fragment(self.left == 0, buffers);
                }
            }
        }
    }
}

/// It finds the end of a packet by its last word, but does not look for that in a packet's first.
#[derive(Default)]
pub struct UdpDepacketizer {
    progress: Progress,
    words: VecDeque<(SessionId, Word)>,
}

impl UdpDepacketizer {
    pub fn push(&mut self, session: SessionId, words: impl Iterator<Item = Word>) {
        self.words.extend(words.map(|word| (session, word)));
    }

    /// The words that it has been sent and has not read.
    pub fn backlog(&self) -> usize {
        self.words.len()
    }

    /// Goes on until it lacks a word or a buffer.
    pub fn run(&mut self, buffers: &mut Buffers) {
        let progress = &mut self.progress;
        loop {
            match &progress.step {
                Step::Idle | Step::ReadHeader => {
                    let Some((session, word)) = self.words.pop_front() else { return };
                    progress.session = session;
                    if progress.remaining() == 0 {
                        progress.read_header(word);
                    } else {
                        progress.start_fragment(MAX_LENGTH, buffers);
                        progress.copy(word, buffers);
                        progress.finish_fragment(false, buffers);
                    }
                }
                Step::AwaitBuffer(message) => {
                    if !buffers.start_message(message) {
                        return;
                    }
                    progress.start_fragment(MAX_LENGTH, buffers);
                    progress.finish_fragment(false, buffers);
                }
                Step::Copy => {
                    let Some((_, word)) = self.words.pop_front() else { return };
                    progress.copy(word, buffers);
                    progress.finish_fragment(word.last, buffers);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    //! The packet rules P1 to P5, as each depacketizer shows them.

    use super::*;
    use crate::message::words;

    /// Whether two messages of `count` bytes arrive whole over TCP and over UDP, when `cut` makes their packets.
    fn survives(count: usize, cut: impl Fn(Vec<u8>, Vec<u8>) -> Vec<Vec<u8>>) -> [bool; 2] {
        let payload = Vec::from_iter((1..=251).cycle().take(count + 1));
        let sent = [0, 1].map(|seqn| Message::new(0, 1, seqn as u32, &payload[seqn..][..count]));
        let [first, second] = sent.each_ref().map(|message| [&message.header[..], &message.payload].concat());
        let mut buffers = [Buffers::new(16, 4096), Buffers::new(16, 4096)];
        let mut tcp = TcpDepacketizer::default();
        let mut udp = UdpDepacketizer::default();
        for packet in cut(first, second) {
            tcp.push(Notification { session: 0, len: packet.len() }, words(&packet));
            tcp.run(&mut buffers[0]);
            udp.push(0, words(&packet));
            udp.run(&mut buffers[1]);
        }
        buffers.map(|buffers| buffers.ready == sent)
    }

    /// Cuts the first message at `ends`.
    fn at(ends: &[usize]) -> impl Fn(Vec<u8>, Vec<u8>) -> Vec<Vec<u8>> {
        move |mut first, second| {
            let mut packets = vec![second];
            for &end in ends.iter().rev() {
                packets.insert(0, first.split_off(end));
            }
            packets.insert(0, first);
            packets
        }
    }

    fn padded(len: usize) -> impl Fn(Vec<u8>, Vec<u8>) -> Vec<Vec<u8>> {
        move |mut first, second| {
            first.resize(len, 0);
            vec![first, second]
        }
    }

    #[test]
    fn whole_messages_cuts_at_words_and_padding_are_taken() {
        assert_eq!(survives(1001, at(&[])), [true, true]);
        assert_eq!(survives(1001, at(&[128, 1024])), [true, true]);
        assert_eq!(survives(1001, padded(1088)), [true, true]);
    }

    #[test]
    fn other_cuts_break_both() {
        assert_eq!(survives(2000, at(&[1460])), [false, false]);
        assert_eq!(survives(2000, at(&[32])), [false, false]);
        assert_eq!(survives(1024, |first, second| vec![[first, second].concat()]), [false, false]);
        assert_eq!(survives(0, at(&[])), [false, false]);
        assert_eq!(survives(1001, padded(1152)), [false, false]);
    }

    #[test]
    fn a_packet_of_one_word_breaks_tcp_at_the_start_and_udp_in_the_middle() {
        assert_eq!(survives(1024, at(&[64])), [false, true]);
        assert_eq!(survives(1024, at(&[128, 192])), [true, false]);
    }
}
