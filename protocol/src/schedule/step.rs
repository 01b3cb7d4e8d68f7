//! The steps that schedules are made of, and the rounds that hold them.

use std::fmt;

use crate::Rank;

/// One of a call's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The caller's input, which is only read.
    Input,
    /// The second operand of a combine, which is only read.
    Operand,
    /// The caller's output.
    Output,
    /// The state machine's own memory, in the wire's element type.
    Scratch,
}

/// A position in a buffer, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The buffer.
    pub buffer: Buffer,
    /// Elements from its start.
    pub at: usize,
}

impl Place {
    /// The place `at` elements into the scratch buffer.
    #[inline]
    pub const fn scratch(at: usize) -> Self {
        Self { buffer: Buffer::Scratch, at }
    }

    /// The place `elements` further on.
    #[inline]
    pub const fn skip(self, elements: usize) -> Self {
        Self { at: self.at + elements, ..self }
    }
}

/// What becomes of arriving elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Landing {
    /// Where the result goes.
    pub into: Place,
    /// What they are reduced with, if anything. It is `into` itself or does not overlap it.
    pub local: Option<Place>,
    /// Whether they are the left side of the reduction. In the firmware they never are (A1).
    pub received_first: bool,
}

impl Landing {
    /// `into = received`.
    #[inline]
    pub const fn store(into: Place) -> Self {
        Self { into, local: None, received_first: false }
    }

    /// `into = local ∘ received`.
    #[inline]
    pub const fn reduce(local: Place, into: Place) -> Self {
        Self { into, local: Some(local), received_first: false }
    }

    /// `into = received ∘ local`.
    #[inline]
    pub(crate) const fn reduce_after(local: Place, into: Place) -> Self {
        Self { into, local: Some(local), received_first: true }
    }
}

/// What a step does with its `len` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Action {
    /// Sends one eager transfer, which is cut into messages (E3). It is `stable` if the call does
    /// not overwrite the elements before the receiver has them, and `shared` if the round sends
    /// them, unchanged, to other ranks too. If `piece` is less than the step's length, each that many elements are a transfer of their own.
    Send { to: Rank, from: Place, piece: usize, stable: bool, shared: bool },
    /// Sends one eager transfer to the call's stream (C2).
    Put { to: Rank, from: Place },
    /// Receives eager messages (M3).
    Recv { from: Rank, landing: Landing },
    /// Offers a window of `len` elements, and names `count` in the offer (R1).
    Offer { to: Rank, count: usize },
    /// Takes an offer for `len` elements (M5).
    AwaitOffer { from: Rank },
    /// Writes at `offset` elements into the last window that `to` offered, then says so (R2, R3).
    Write { to: Rank, from: Place, offset: usize },
    /// Takes a write at `offset` elements into the last window offered to `from`, and its done.
    /// Steps that take turns run one at a time, in the order that their data starts to arrive.
    AwaitWrite { from: Rank, landing: Landing, offset: usize, takes_turns: bool },
    /// Copies on this rank.
    Copy { from: Place, into: Place },
    /// Sets `into = left ∘ right` on this rank.
    Combine { left: Place, right: Place, into: Place },
}

/// What must be over before a step starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum After {
    /// Only the round's earlier steps with the same peer and direction.
    #[default]
    Nothing,
    /// Those, and the round's step with this index.
    Step(u32),
    /// Every earlier step. Later steps wait for these too.
    Fence,
}

/// One step of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// How many elements it does that to.
    pub len: usize,
    /// What it waits for.
    pub after: After,
}

impl Step {
    /// The other rank, and whether the step sends to it.
    #[inline]
    pub fn lane(&self) -> Option<(Rank, bool)> {
        match self.action {
            Action::Send { to, .. }
            | Action::Put { to, .. }
            | Action::Offer { to, .. }
            | Action::Write { to, .. } => Some((to, true)),
            Action::Recv { from, .. } | Action::AwaitOffer { from } | Action::AwaitWrite { from, .. } => {
                Some((from, false))
            }
            Action::Copy { .. } | Action::Combine { .. } => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len;
        match self.action {
            Action::Send { to, .. } | Action::Offer { to, .. } if len == 0 => {
                write!(f, "signalling rank {to}")
            }
            Action::Recv { from, .. } | Action::AwaitOffer { from } if len == 0 => {
                write!(f, "awaiting a signal from rank {from}")
            }
            Action::Send { to, .. } | Action::Put { to, .. } => {
                write!(f, "sending {len} elements to rank {to}")
            }
            Action::Recv { from, .. } => write!(f, "receiving {len} elements from rank {from}"),
            Action::Offer { to, .. } => write!(f, "offering an address to rank {to}"),
            Action::AwaitOffer { from } => write!(f, "awaiting an address from rank {from}"),
            Action::Write { to, .. } => write!(f, "writing {len} elements to rank {to}"),
            Action::AwaitWrite { from, .. } => {
                write!(f, "awaiting a write of {len} elements from rank {from}")
            }
            Action::Copy { .. } => write!(f, "copying {len} elements"),
            Action::Combine { .. } => write!(f, "combining {len} elements"),
        }
    }
}

/// Steps that may run side by side. A round starts when the one before it is over.
///
/// A step of no elements is left out (E4), unless the round is made of signals.
#[derive(Debug, Default)]
pub struct Round {
    /// The steps, in order.
    pub steps: Vec<Step>,
    /// Elements of scratch that its steps write to.
    pub scratch: usize,
    pub(super) signals: bool,
    pub(super) next_after: After,
}

impl Round {
    /// Makes the next step wait for `after`.
    #[inline]
    pub(super) fn after(&mut self, after: After) -> &mut Self {
        if self.next_after != After::Fence {
            self.next_after = after;
        }
        self
    }

    /// Makes all later steps wait for all earlier ones.
    #[inline]
    pub(super) fn fence(&mut self) {
        self.next_after = After::Fence;
    }

    #[inline]
    pub(super) fn send(&mut self, to: Rank, from: Place, len: usize) -> After {
        self.push(Action::Send { to, from, piece: len, stable: false, shared: false }, len)
    }

    /// Sends elements that the call does not overwrite before the receiver has them.
    #[inline]
    pub(super) fn lend(&mut self, to: Rank, from: Place, len: usize) -> After {
        self.push(Action::Send { to, from, piece: len, stable: true, shared: false }, len)
    }

    /// Sends elements as a run of transfers of `piece` each.
    #[inline]
    pub(super) fn send_pieces(
        &mut self,
        to: Rank,
        from: Place,
        len: usize,
        piece: usize,
        stable: bool,
    ) -> After {
        self.push(Action::Send { to, from, piece: piece.min(len), stable, shared: false }, len)
    }

    /// Sends the same elements to each of `ranks`, all once the awaited step is over.
    #[inline]
    pub(super) fn multicast(
        &mut self,
        ranks: impl IntoIterator<Item = Rank>,
        from: Place,
        len: usize,
        stable: bool,
    ) {
        let after = self.next_after;
        for to in ranks {
            if after != After::Fence {
                self.next_after = after;
            }
            self.push(Action::Send { to, from, piece: len, stable, shared: true }, len);
        }
    }

    #[inline]
    pub(super) fn recv(&mut self, from: Rank, landing: Landing, len: usize) -> After {
        self.reserve(landing.into, len);
        self.push(Action::Recv { from, landing }, len)
    }

    #[inline]
    pub(super) fn copy(&mut self, from: Place, into: Place, len: usize) -> After {
        self.reserve(into, len);
        self.local(Action::Copy { from, into }, if from == into { 0 } else { len })
    }

    #[inline]
    pub(super) fn combine(&mut self, left: Place, right: Place, into: Place, len: usize) -> After {
        self.reserve(into, len);
        self.local(Action::Combine { left, right, into }, len)
    }

    /// Offers a window to `from` and takes the one write that fills it.
    pub(super) fn pull(&mut self, from: Rank, landing: Landing, len: usize) -> After {
        self.reserve(landing.into, len);
        let offered = self.push(Action::Offer { to: from, count: len }, len);
        self.after(offered).push(Action::AwaitWrite { from, landing, offset: 0, takes_turns: false }, len)
    }

    /// Takes an offer from `to` and fills its window.
    pub(super) fn write(&mut self, to: Rank, from: Place, len: usize) -> After {
        let offered = self.push(Action::AwaitOffer { from: to }, len);
        self.after(offered).push(Action::Write { to, from, offset: 0 }, len)
    }

    /// Adds a step, and returns what a step that needs its result must wait for.
    #[inline]
    pub(super) fn push(&mut self, action: Action, len: usize) -> After {
        if len == 0 && !self.signals {
            return self.skip();
        }
        self.steps.push(Step { action, len, after: std::mem::take(&mut self.next_after) });
        After::Step(self.steps.len() as u32 - 1)
    }

    #[inline]
    fn local(&mut self, action: Action, len: usize) -> After {
        if len == 0 { self.skip() } else { self.push(action, len) }
    }

    /// Passes on what a step that is left out would have waited for.
    #[inline]
    fn skip(&mut self) -> After {
        if self.next_after == After::Fence { After::Nothing } else { std::mem::take(&mut self.next_after) }
    }

    #[inline]
    fn reserve(&mut self, place: Place, len: usize) {
        if place.buffer == Buffer::Scratch {
            self.scratch = self.scratch.max(place.at + len);
        }
    }
}
