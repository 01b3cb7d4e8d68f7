//! A bound PUB socket that knows its subscribers, and drops no message.

use std::collections::HashSet;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use super::{Connection, Role};
use crate::Watch;
use crate::process::Descriptor;

/// A subscriber that falls this many bytes behind is cut off, so that it sees an end and not a gap.
const MAX_BACKLOG: usize = 64 << 20;
const MAX_SUBSCRIBERS: usize = 16 << 10;
const MAX_TOPICS: usize = 256;

/// A publisher. No method blocks.
#[derive(Debug)]
pub struct Publisher {
    listener: Arc<Descriptor<TcpListener>>,
    subscribers: Vec<Subscriber>,
    /// The topics of those who left before all that they were sent.
    cut_short: HashSet<Vec<u8>>,
}

#[derive(Debug)]
struct Subscriber {
    connection: Connection,
    topics: Vec<Vec<u8>>,
}

impl Publisher {
    /// Listens at `address`.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = Descriptor::open(|| TcpListener::bind(address))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener: Arc::new(listener), subscribers: Vec::new(), cut_short: HashSet::new() })
    }

    /// Takes new subscribers and subscriptions, sends what waits, and forgets those who have left.
    pub fn progress(&mut self) {
        while let Ok(socket) = Descriptor::open(|| Ok(self.listener.accept()?.0)) {
            if self.subscribers.len() < MAX_SUBSCRIBERS
                && let Ok(connection) = Connection::start(socket, Role::Pub)
            {
                self.subscribers.push(Subscriber { connection, topics: Vec::new() });
            }
        }
        self.retain(|subscriber| subscriber.progress().is_ok());
    }

    /// Queues a message for each subscriber to a prefix of its first frame.
    pub fn send(&mut self, frames: &[&[u8]]) {
        let first = frames.first().copied().unwrap_or_default();
        self.retain(|Subscriber { connection, topics }| {
            if topics.iter().any(|topic| first.starts_with(topic)) {
                connection.send(frames);
            }
            connection.backlog() <= MAX_BACKLOG
        });
    }

    /// Sends what it can.
    pub fn flush(&mut self) {
        self.retain(|subscriber| subscriber.connection.flush().is_ok());
    }

    /// The most bytes that wait for a subscriber to exactly `topic`, if there is one.
    pub fn backlog(&self, topic: &[u8]) -> Option<usize> {
        self.subscribed(topic).map(Connection::backlog).max()
    }

    /// Whether a subscriber to exactly `topic` has left while messages waited for it.
    pub fn was_cut_short(&self, topic: &[u8]) -> bool {
        self.cut_short.contains(topic)
    }

    /// Tells the subscribers to exactly `topic` that nothing more follows. Each then leaves.
    pub fn finish(&self, topic: &[u8]) {
        self.subscribed(topic).for_each(Connection::finish);
    }

    /// Ends a sleep when [`progress`](Self::progress) has work.
    pub fn watch(&self, watch: &mut Watch) {
        watch.readable(&self.listener);
        self.subscribers.iter().for_each(|subscriber| subscriber.connection.watch(watch));
    }

    fn retain(&mut self, mut stays: impl FnMut(&mut Subscriber) -> bool) {
        for gone in self.subscribers.extract_if(.., |subscriber| !stays(subscriber)) {
            if gone.connection.backlog() > 0 && self.cut_short.len() < MAX_SUBSCRIBERS {
                self.cut_short.extend(gone.topics);
            }
        }
    }

    fn subscribed(&self, topic: &[u8]) -> impl Iterator<Item = &Connection> {
        let wants = move |subscriber: &&Subscriber| subscriber.topics.iter().any(|own| own == topic);
        self.subscribers.iter().filter(wants).map(|subscriber| &subscriber.connection)
    }
}

impl Subscriber {
    fn progress(&mut self) -> io::Result<()> {
        while let Some(message) = self.connection.receive()? {
            match message[0].split_first() {
                Some((1, _)) if self.topics.len() == MAX_TOPICS => {
                    return Err(io::ErrorKind::QuotaExceeded.into());
                }
                Some((1, topic)) => self.topics.push(topic.to_vec()),
                Some((0, topic)) => self.topics.retain(|own| own != topic),
                _ => {}
            }
        }
        self.connection.flush().map(drop)
    }
}
