//! Holding the first message to a card until its host has had time for `initialize()` (N4).

use std::time::{Duration, Instant};

use crate::{Symptom, Watch};

pub(crate) struct Settle {
    pause: Duration,
    /// When the pause ends. Absent before the card's first sign of life.
    until: Option<Instant>,
    over: bool,
}

impl Settle {
    pub fn new(pause: Duration) -> Self {
        Self { pause, until: None, over: pause.is_zero() }
    }

    /// Starts the pause, or starts it again if nothing has been sent yet.
    pub fn sign_of_life(&mut self) {
        self.until = Some(Instant::now() + self.pause);
    }

    /// Does without a sign of life if none has come after `patience`.
    pub fn await_sign(&mut self, patience: Duration) {
        self.until = Some(Instant::now() + patience.max(self.pause));
    }

    /// Ends the pause: a card that sends a message has been initialised.
    #[inline]
    pub fn end(&mut self) {
        self.over = true;
    }

    /// Whether there is a pause at all.
    pub fn is_set(&self) -> bool {
        !self.pause.is_zero()
    }

    pub fn is_over(&self) -> bool {
        self.over
    }

    pub fn awaits_sign(&self) -> bool {
        !self.over && self.until.is_none()
    }

    /// Whether a message that is ready must still wait.
    #[inline]
    pub fn holds(&mut self) -> bool {
        self.over = self.over || self.until.is_some_and(|until| until <= Instant::now());
        !self.over
    }

    /// Wakes a sender at the end of the pause.
    pub fn watch(&self, watch: &mut Watch) {
        match self.until {
            _ if self.over => watch.at_most(Duration::ZERO),
            Some(until) => watch.at_most(until.saturating_duration_since(Instant::now())),
            None => {}
        }
    }

    /// Why a message that is ready has not been sent.
    pub fn holding(&self) -> Symptom {
        Symptom::Cause(format!(
            "has not been sent its first message, which `settle` holds for {:?} after the card's first sign of \
             life; the timeout must be longer than that",
            self.pause
        ))
    }

    /// What a card that has been sent messages, and has sent none, may have lost.
    pub fn too_short(&self) -> Symptom {
        Symptom::Hint(format!(
            "has sent nothing so far, and lost this rank's first messages if they came before its host's \
             initialize(); `settle` held them for {:?}",
            self.pause
        ))
    }
}
