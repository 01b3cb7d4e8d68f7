//! Telling from a card's acknowledgements that it lost a segment, and what it took when that came again (N8).
//!
//! A card acknowledges each segment that is out of order at once (`rx_engine.cpp:1289-1299`). A bypass build
//! drops it, and a DRAM build keeps it until the hole is filled (`rx_engine.cpp:1152-1217`).

use std::ops::Range;

use crate::decode::report::Moment;

/// An acknowledgement is taken to answer a retransmission if it follows this many times sooner than the sender waited.
const PROMPT: u32 = 10;

#[derive(Default)]
pub struct Recovery {
    /// The end of all that was sent.
    sent: Option<u64>,
    /// The highest acknowledgement, and when it first came.
    acknowledged: Option<(u64, Moment)>,
    /// Bytes that the capture lacks although it has later ones.
    gap: Option<Range<u64>>,
    /// Whether a repeated acknowledgement has shown a hole that is still open.
    has_hole: bool,
    /// Up to here, a repeated acknowledgement may answer a needless retransmission instead.
    echoes: u64,
    /// The segments that came again or late, from the first that is not acknowledged.
    repairs: Vec<Repair>,
    /// The end of all that came again.
    repeated: u64,
    /// The end of all that was sent before a segment that the card needed again. None of it is still on its way.
    overtaken: u64,
}

#[derive(Clone)]
struct Repair {
    bytes: Range<u64>,
    moment: Moment,
    /// The end of all that was sent before it.
    sent: u64,
    fills_gap: bool,
}

/// A segment that the card took only when it came again, or after later ones.
pub struct Loss {
    pub segment: Range<u64>,
    pub moment: Moment,
    /// What the card acknowledged with it, of all that was sent before it.
    pub taken: Range<u64>,
    /// Whether some of that never came again, so that the card must have kept it.
    pub shows_dram: bool,
}

impl Recovery {
    /// A sender repeats fewer at once.
    const MAX_REPAIRS: usize = 256;

    /// Whether the stream ends at `end`, and all of it is acknowledged.
    pub fn is_idle_at(&self, end: u64) -> bool {
        self.acknowledged.is_some_and(|(upto, _)| upto == end) && self.sent.is_none_or(|sent| sent <= end)
    }

    pub fn segment(&mut self, bytes: Range<u64>, now: Moment) {
        let acknowledged = self.acknowledged.map(|(upto, _)| upto);
        let sent = self.sent.max(acknowledged).unwrap_or(bytes.start);
        self.sent = Some(sent.max(bytes.end));
        if bytes.start > sent {
            self.gap.get_or_insert(sent..bytes.start);
        } else if bytes.start < sent {
            self.echoes = sent;
            self.repeated = self.repeated.max(bytes.end);
            let is_new = self.repairs.last().is_none_or(|last| bytes.start >= last.bytes.end);
            if is_new && acknowledged < Some(bytes.end) && self.repairs.len() < Self::MAX_REPAIRS {
                let fills_gap = self.gap.as_ref().is_some_and(|gap| gap.contains(&bytes.start));
                self.repairs.push(Repair { bytes, moment: now, sent, fills_gap });
            }
        }
    }

    /// Takes an acknowledgement of all before `upto`. It is `bare` if its segment has nothing else.
    pub fn acknowledge(&mut self, upto: u64, bare: bool, now: Moment) -> Option<Loss> {
        let Some((before, since)) = self.acknowledged else {
            self.acknowledged = Some((upto, now));
            return None;
        };
        if upto <= before {
            self.has_hole |= bare && upto == before && self.sent > Some(upto) && upto > self.echoes;
            return None;
        }
        self.acknowledged = Some((upto, now));
        self.gap.take_if(|gap| gap.end <= upto);
        let covered = self.repairs.iter().take_while(|repair| repair.bytes.end <= upto).count();
        let mut covered = self.repairs.drain(..covered);
        let Some(first) = covered.next() else {
            self.has_hole = false;
            return None;
        };
        let last = covered.next_back().unwrap_or_else(|| first.clone());
        drop(covered);
        let had_hole = self.has_hole;
        // A hole of several segments stays open while each is acknowledged alone.
        self.has_hole &= upto == first.bytes.end && upto < first.sent;
        // With one segment behind the hole, or none, no acknowledgement need be repeated.
        let is_answer = now.since(first.moment).saturating_mul(PROMPT) < first.moment.since(since);
        let was_due = first.bytes.start <= before;
        // A card that was only slow would go on in steps, with the segments that it had first.
        let is_settled = upto >= first.sent || upto == first.bytes.end;
        let is_lost = first.fills_gap || (was_due && (had_hole || (is_answer && is_settled)));
        if !is_lost && before >= self.overtaken {
            return None;
        }
        self.overtaken = self.overtaken.max(last.sent);
        let repair = if is_lost { first } else { last };
        let end = upto.min(repair.sent).max(repair.bytes.end);
        // Among repeated segments a card acknowledges two at once. Only what never came again shows a further hole.
        let was_kept = end > self.repeated;
        (is_lost || was_kept).then_some(Loss {
            taken: repair.bytes.start..end,
            segment: repair.bytes,
            moment: repair.moment,
            shows_dram: had_hole && was_kept,
        })
    }
}
