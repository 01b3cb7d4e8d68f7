//! Communicators that the ranks derive together.

use accl_protocol::Rank;
use accl_protocol::faults;

use crate::engine::Constructor;
use crate::{Communicator, Error, Result, SubsetOptions};

impl Communicator {
    /// Divides the ranks by `colour`, and returns the communicator of this rank's colour, if it gave one.
    ///
    /// Ranks are ordered by `key`, and where keys are equal by their rank here. It is a collective,
    /// which an FPGA cannot take part in: with one, use [`subset`](Self::subset).
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        faults::unsupported(self.roster(), 0..self.size(), "split").map_err(|refusal| {
            Error::refused(*refusal).within(format_args!("rank {}: split", self.rank()))
        })?;
        self.shared().check_process()?;
        let earlier = self.shared().engine.lock().core.count_split(self.index());
        let mut all = vec![[0i64; 3]; self.size()];
        self.allgather([colour.map_or(-1, i64::from), key, earlier.cast_signed()], all.as_flattened_mut())?;
        let Some(colour) = colour else { return Ok(None) };
        let mut ranks: Vec<Rank> =
            (0..self.size()).filter(|&rank| all[rank][0] == i64::from(colour)).collect();
        ranks.sort_by_key(|&rank| all[rank][1]);
        // All take rank 0's count from the collective itself, so no timing of threads can make them differ.
        let constructor = Constructor::Split { parent: self.index(), generation: all[0][2].cast_unsigned() };
        self.derive(&ranks, SubsetOptions::default().schedule(self.family()), constructor).map(Some)
    }

    /// A communicator of the same ranks, whose messages never mix with this one's. Every rank must
    /// call it. It is the [`subset`](Self::subset) of all ranks: it sends nothing, keeps the same
    /// rule of order, and with an FPGA is refused likewise.
    pub fn duplicate(&self) -> Result<Self> {
        let schedule = (!self.roster().has_fpga()).then(|| self.family());
        self.subset_with(&Vec::from_iter(0..self.size()), SubsetOptions { schedule, ..Default::default() })
    }
}
