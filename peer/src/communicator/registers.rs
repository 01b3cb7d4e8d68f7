//! What an FPGA's host can do to a communicator between calls, for programs that stand in for one.

use std::sync::Arc;

use accl_protocol::group::{Group, Sequence};
use accl_protocol::roster::Roster;
use accl_protocol::settings::Firmware;

use super::Communicator;
use crate::cluster::check_sizes;
use crate::{Error, ErrorKind, Result};

impl Communicator {
    /// The next eager sequence numbers between this rank and each rank, in order.
    ///
    /// In the `tuned` family they count whole sends, and collectives have numbers of their own (X4).
    pub fn sequences(&self) -> Vec<Sequence> {
        if self.shared().is_inherited() {
            return Vec::new();
        }
        let core = &mut self.shared().engine.lock().core;
        (0..self.size()).map(|rank| *core.group(self.0.index).pair_sequence(rank)).collect()
    }

    /// Replaces the [`sequences`](Self::sequences). The other ranks must change theirs to match.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if a call is under way, or there is not one entry for each rank.
    pub fn set_sequences(&self, sequences: &[Sequence]) -> Result<()> {
        self.between_calls(sequences.len(), |group| {
            sequences.iter().enumerate().for_each(|(rank, sequence)| *group.pair_sequence(rank) = *sequence);
        })
    }

    /// Replaces the cluster file's firmware settings and each rank's `max_segment_size`, for this
    /// communicator and the subsets made from it later. Every rank must use the same in any one call.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if a call is under way, a size is too small to work with, or there is
    /// not one segment size for each rank.
    pub fn set_firmware(&self, firmware: &Firmware, max_segment_sizes: &[usize]) -> Result<()> {
        check_sizes(firmware, max_segment_sizes).map_err(|reason| self.invalid_change(reason))?;
        self.between_calls(max_segment_sizes.len(), |group| group.set_firmware(firmware, max_segment_sizes))
    }

    /// Fails the calls that are under way, on any thread, and all later ones, with [`ErrorKind::Closed`].
    ///
    /// The other ranks are not told, as an FPGA's reset tells nobody.
    pub fn abandon(&self) {
        if self.shared().is_inherited() {
            return;
        }
        let mut engine = self.shared().engine.lock();
        engine.core.abandon(self.0.index, Error::new(ErrorKind::Closed, "it was abandoned"));
        engine.announce();
    }

    /// The roster with the settings that are in force.
    pub(super) fn current_roster(&self) -> Result<Arc<Roster>> {
        self.shared().check_process()?;
        Ok(self.shared().engine.lock().core.group(self.0.index).roster().clone())
    }

    fn between_calls(&self, entries: usize, change: impl FnOnce(&mut Group)) -> Result<()> {
        self.shared().check_process()?;
        let core = &mut self.shared().engine.lock().core;
        if entries != self.size() {
            return Err(self.invalid_change(format!("there are {entries} entries for {} ranks", self.size())));
        } else if core.is_busy(self.0.index) {
            return Err(self.invalid_change("a call is under way".into()));
        }
        change(core.group(self.0.index));
        Ok(())
    }

    fn invalid_change(&self, reason: String) -> Error {
        Error::new(ErrorKind::Invalid, format!("rank {}: changing a communicator: {reason}", self.rank()))
    }
}
