//! What CPU ranks tell each other when a call is stuck or has failed (X8).
//!
//! A rank sees only its own links, so the peer that it awaits may be as helpless as itself. Notices
//! let each name the first cause.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use accl_protocol::Node;
use accl_protocol::endpoint::{self, MAX_NOTICE_BYTES};
use accl_protocol::group::{Group, communicator};
use accl_protocol::header::Stamp;
use accl_protocol::pairing::WaitingSend;
use accl_protocol::roster::Roster;
use accl_protocol::settings::RankKind;
use serde::{Deserialize, Serialize};

use super::Core;
use crate::{Error, ErrorKind};

/// In place of a communicator: the sender is closing, after a failure on any of them.
pub(super) const CLOSING: u64 = 0;

/// The most notices of each sort that are kept. Forgetting one only leaves a call to its deadline.
const MAX_KEPT: usize = 1 << 14;

/// The most ranks that a notice names.
const MAX_AWAITED: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Notice {
    Waiting(Waiting),
    /// A rendezvous send waits for this rank's offer. See [`WaitingSend`].
    Sending {
        number: u32,
        seqn: u32,
    },
    Failed(Failed),
}

/// A call has not moved for a while.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Waiting {
    pub call: String,
    /// The world ranks that it is stuck on.
    pub ranks: Vec<Node>,
    /// Whether it is a rendezvous, if it is a collective.
    pub rendezvous: Option<bool>,
}

/// The sender will make no more calls on the communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failed {
    /// The first collective that it will not finish.
    pub collective: Option<u32>,
    kind: FailureKind,
    /// The error of the rank that failed first.
    cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FailureKind {
    Mismatch,
    TimedOut,
    Other,
}

/// The notices that have come.
#[derive(Default)]
pub(super) struct Notices {
    /// The latest by sender and context, with its stamp and when it was read.
    waiting: BTreeMap<(Node, u64), (Waiting, Stamp, Instant)>,
    /// By communicator and sender.
    failed: BTreeMap<(u64, Node), Failed>,
    /// The latest by communicator and sender.
    sending: BTreeMap<(u64, Node), WaitingSend>,
    /// The senders of failures, on whichever communicator.
    failed_nodes: BTreeSet<Node>,
}

impl Notices {
    /// The waits that `node` has reported, each with its stamp and when it was read.
    pub fn waits(&self, node: Node) -> impl Iterator<Item = &(Waiting, Stamp, Instant)> {
        self.waiting.range((node, 0)..=(node, u64::MAX)).map(|(_, wait)| wait)
    }

    /// Those of them that are on the communicator with `context`.
    pub fn waits_on(&self, node: Node, context: u64) -> impl Iterator<Item = &(Waiting, Stamp, Instant)> {
        self.waiting.range((node, context)..=(node, context | 3)).map(|(_, wait)| wait)
    }

    /// The last rendezvous send to this rank that `node` has reported on a communicator.
    pub fn sending(&self, context: u64, node: Node) -> Option<&WaitingSend> {
        self.sending.get(&(context, node))
    }

    /// Drops what is about a communicator that has been freed, to leave the room to others.
    pub fn forget(&mut self, group: &Group) {
        let context = group.context();
        for seat in group.roster().seats() {
            self.failed.remove(&(context, seat.node));
            self.sending.remove(&(context, seat.node));
            for channel in 0..=3 {
                self.waiting.remove(&(seat.node, context | channel));
            }
        }
    }

    /// The failure that keeps `node` from any more calls on a communicator.
    #[inline]
    pub fn failure(&self, context: u64, node: Node) -> Option<&Failed> {
        self.failed.get(&(context, node)).or_else(|| self.failed.get(&(CLOSING, node)))
    }

    /// The failures that were reported on a communicator.
    pub fn failures(&self, context: u64) -> impl Iterator<Item = &Failed> {
        self.failed.range((context, 0)..=(context, Node::MAX)).map(|(_, failed)| failed)
    }

    /// Whether any rank has reported a failure.
    #[inline]
    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Whether `node` has reported any failure.
    pub fn has_failed(&self, node: Node) -> bool {
        self.failed_nodes.contains(&node)
    }
}

impl Failed {
    pub fn new(error: &Error, collective: Option<u32>) -> Self {
        let kind = match error.kind() {
            ErrorKind::Mismatch => FailureKind::Mismatch,
            ErrorKind::TimedOut => FailureKind::TimedOut,
            _ => FailureKind::Other,
        };
        Self { collective, kind, cause: printable(error.first_cause()) }
    }

    pub fn is_mismatch(&self) -> bool {
        self.kind == FailureKind::Mismatch
    }

    /// The error of a call that this failure dooms. `own` is what the call has met by itself.
    pub fn to_error(&self, own: Option<Error>) -> Error {
        let kind = match self.kind {
            FailureKind::Mismatch => ErrorKind::Mismatch,
            FailureKind::TimedOut => ErrorKind::TimedOut,
            FailureKind::Other => ErrorKind::PeerLost,
        };
        Error::passed_on(kind, &self.cause, own)
    }
}

impl Core {
    /// Sends `notice` to the other CPU ranks of `roster`, as far as their links have room.
    pub(super) fn tell(&mut self, roster: &Roster, stamp: Stamp, mut notice: Notice) {
        if let Notice::Waiting(waiting) = &mut notice {
            waiting.ranks.truncate(MAX_AWAITED);
        }
        self.tell_each(other_cpus(roster, self.local), stamp, &notice);
    }

    /// Sends `notice` to `nodes`, likewise.
    pub(super) fn tell_each(&mut self, nodes: impl IntoIterator<Item = Node>, stamp: Stamp, notice: &Notice) {
        let text = serde_json::to_vec(notice).expect("a notice holds only text and numbers");
        for node in nodes {
            self.endpoint.notify(endpoint::Notice { node, stamp, text: text.clone() });
        }
        self.endpoint.deliver(&mut *self.transport);
    }

    /// Files the notices that have come off the links.
    #[inline]
    pub(super) fn hear(&mut self) {
        while let Some(notice) = self.endpoint.take_notice() {
            self.file(notice);
        }
    }

    /// Reads past up to `limit` bytes on each link, for the notices behind them.
    pub(super) fn dig(&mut self, limit: usize) {
        self.transport.progress();
        // Each turn is bounded, and so must their number be against a rank that never stops sending.
        let _ = (0..64).all(|_| self.endpoint.dig(&mut *self.transport, limit));
        self.hear();
    }

    #[cold]
    fn file(&mut self, endpoint::Notice { node, stamp, text }: endpoint::Notice) {
        let Notices { waiting, failed, sending, failed_nodes } = &mut self.notices;
        let context = stamp.context.get();
        let (context, failure) = match serde_json::from_slice(&text) {
            Ok(Notice::Sending { number, seqn }) => {
                if sending.len() == MAX_KEPT {
                    sending.clear();
                }
                sending.insert((context, node), WaitingSend { stamp, number, seqn });
                return;
            }
            Ok(Notice::Waiting(wait)) => {
                if waiting.len() == MAX_KEPT {
                    waiting.clear();
                }
                let wait = Waiting { call: printable(&wait.call), ..wait };
                waiting.insert((node, context), (wait, stamp, Instant::now()));
                return;
            }
            Ok(Notice::Failed(failure)) => {
                (communicator(context), Failed { cause: printable(&failure.cause), ..failure })
            }
            Err(error) => {
                let error =
                    Error::new(ErrorKind::Protocol, format!("rank {node} sent a malformed notice: {error}"));
                (CLOSING, Failed::new(&error, None))
            }
        };
        failed_nodes.insert(node);
        if self.endpoint.is_freed(context) {
            return;
        } else if failed.len() == MAX_KEPT {
            failed.pop_last();
        }
        failed.entry((context, node)).or_insert(failure);
        self.failures += 1;
    }
}

/// The nodes of `roster` that notices go to.
pub(super) fn other_cpus(roster: &Roster, local: Node) -> impl Iterator<Item = Node> {
    roster
        .seats()
        .iter()
        .filter(move |seat| seat.kind == RankKind::Cpu && seat.node != local)
        .map(|seat| seat.node)
}

/// `text` as one line that is safe to print, and that fits a notice even once it is quoted.
fn printable(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_NOTICE_BYTES / 4)].replace(char::is_control, " ")
}
