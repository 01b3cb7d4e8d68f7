//! What a DRAM build reads wrongly from its receive ring (N1, N2).
//!
//! The ring is addressed by sequence number. A read across a multiple of 64 KiB is made in two parts
//! (`toe.cpp:137-149`), which are then joined (`toe.cpp:257-308`).

use accl_protocol::header::WORD;

/// Reads are split at each multiple of this. It is the ring's size, or a quarter of it on a scaled build.
const LINE: u64 = 1 << 16;

/// The width of the datapath for which the two parts are joined.
const JOINED_WORD: usize = 8;

/// A read that crosses a line.
#[derive(Clone, Copy)]
pub struct Crossing {
    /// Its bytes before the line, and those behind it that are not padding.
    before: usize,
    behind: usize,
}

impl Crossing {
    /// How the `len` bytes from position `at` cross a line, if they do.
    pub fn of(at: u64, len: usize) -> Option<Self> {
        let before = (LINE - at % LINE) as usize;
        (len > before).then(|| Self { before, behind: len - before })
    }

    pub fn is_aligned(self) -> bool {
        self.before.is_multiple_of(WORD)
    }

    /// The rule that it breaks on a build that is `scaled` or not, and how.
    pub fn breach(self, scaled: bool) -> Option<(&'static str, String)> {
        let Self { before, behind } = self;
        if scaled {
            let text = format!(
                "crosses a 64 KiB line of the card's receive ring after {before} bytes, and a scaled DRAM build \
                 reads the other {behind} from the wrong place"
            );
            return Some(("N2", text));
        }
        let is_joined_right = self.is_aligned() || before % WORD + behind <= JOINED_WORD;
        let text = format!(
            "crosses the end of the card's receive ring after {before} bytes, which is no multiple of 64, so a DRAM \
             build garbles the other {behind}"
        );
        (!is_joined_right).then_some(("N1", text))
    }
}
