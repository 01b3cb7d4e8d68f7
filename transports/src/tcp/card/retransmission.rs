//! Judging from `TCP_INFO` whether a retransmission can have joined messages (N8).
//!
//! A DRAM build keeps what arrives behind a hole, and announces it with the segment that fills the hole.
//! A bypass build drops it, and drops segments in every job whose host is late, so there all of it is
//! sent again and nothing is joined. Whatever is not shown to be harmless counts as harmful.

use accl_protocol::settings::TcpBuild;

use crate::sys::TcpInfo;

/// What the samples of one connection have shown.
pub(super) struct Retransmissions {
    /// The last sample before any retransmission that has not been judged.
    clean: TcpInfo,
    /// The bytes that had been written when the card's last segment was seen. Later ones drew no answer.
    answered: u64,
    segments_received: u32,
    recovery: Option<Recovery>,
}

/// How far the sender has come, in the count of [`TcpInfo::acknowledged`].
#[derive(Clone, Copy)]
pub(super) struct Written {
    pub end: u64,
    /// No message starts, and no line falls, after this and before `end`.
    pub last_start: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Harmless,
    /// Nothing more may be written until it is known.
    Open,
    /// The card dropped all that came behind a hole, so it is a bypass build.
    Bypass,
    Joined,
}

struct Recovery {
    /// The first byte that was missing.
    hole: u64,
    /// The count of retransmissions at which everything in flight has been sent again. Zero if no harm is possible.
    resent_at: u32,
    /// Whether segments are known to have arrived behind the hole.
    overtaken: bool,
}

impl Retransmissions {
    pub fn new(first: TcpInfo) -> Self {
        Self {
            clean: first,
            answered: first.acknowledged,
            segments_received: first.segments_received,
            recovery: None,
        }
    }

    /// Takes a sample. One must come before each write.
    #[inline]
    pub fn judge(&mut self, info: &TcpInfo, written: Written, build: Option<TcpBuild>) -> Verdict {
        let answered_before = self.answered;
        if std::mem::replace(&mut self.segments_received, info.segments_received) != info.segments_received {
            self.answered = written.end;
        }
        if info.retransmissions == self.clean.retransmissions {
            self.clean = *info;
            return Verdict::Harmless;
        }
        let mut recovery = match self.recovery.take() {
            Some(recovery) => recovery,
            None => match self.begin(info, written, answered_before, build) {
                Some(recovery) => recovery,
                None => return Verdict::Joined,
            },
        };
        if info.acknowledged == recovery.hole && recovery.resent_at > 0 {
            // Repeats of the first segment say nothing of the others.
            recovery.resent_at = resent_at(info);
        }
        if info.acknowledged < written.end {
            self.recovery = Some(recovery);
            return Verdict::Open;
        }
        self.clean = *info;
        match recovery {
            Recovery { resent_at, .. } if info.retransmissions < resent_at => Verdict::Joined,
            Recovery { resent_at: 1.., overtaken: true, .. } => Verdict::Bypass,
            _ => Verdict::Harmless,
        }
    }

    /// The recovery that `info` is the first to show, unless nothing can show it to be harmless any more.
    fn begin(
        &self,
        info: &TcpInfo,
        written: Written,
        answered: u64,
        build: Option<TcpBuild>,
    ) -> Option<Recovery> {
        let clean = &self.clean;
        let hole_is_open = info.in_flight_again > 0
            && (info.acknowledged == clean.acknowledged
                || info.retransmissions - clean.retransmissions == info.in_flight_again);
        let hole = if hole_is_open { info.acknowledged } else { clean.acknowledged };
        // The card answers each segment that arrives behind a hole at once.
        let unanswered = info.timeouts > 0 && answered <= hole && self.answered == answered;
        let overtaken = clean.duplicate_acks > 0 || info.duplicate_acks > 0;
        if hole >= written.last_start || unanswered {
            Some(Recovery { hole, resent_at: 0, overtaken })
        } else if hole_is_open && build.is_none() {
            Some(Recovery { hole, resent_at: resent_at(info), overtaken })
        } else {
            None
        }
    }
}

fn resent_at(info: &TcpInfo) -> u32 {
    info.retransmissions + info.in_flight.saturating_sub(info.in_flight_again)
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    /// Ten messages of one segment of 1000 bytes.
    const TEN: Written = Written { end: 10_000, last_start: 9000 };

    /// Judges samples of: messages acknowledged, segments received, retransmissions, those in flight, timeouts.
    fn verdicts(written: Written, build: Option<TcpBuild>, samples: &[[u32; 5]]) -> Vec<Verdict> {
        let mut judge = Retransmissions::new(TcpInfo::default());
        let sample =
            |&[acknowledged, segments_received, retransmissions, in_flight_again, timeouts]: &[u32; 5]| {
                let info = TcpInfo {
                    acknowledged: 1000 * u64::from(acknowledged),
                    in_flight: 10 - acknowledged,
                    duplicate_acks: segments_received.saturating_sub(acknowledged),
                    segments_received,
                    retransmissions,
                    in_flight_again,
                    timeouts: timeouts as u8,
                    ..TcpInfo::default()
                };
                judge.judge(&info, written, build)
            };
        samples.iter().map(sample).collect()
    }

    #[test]
    fn an_acknowledgement_of_what_was_not_sent_again_shows_a_join() {
        let samples = [[2, 2, 0, 0, 0], [2, 9, 1, 1, 0], [10, 10, 1, 0, 0]];
        assert_eq!(verdicts(TEN, None, &samples), [Harmless, Open, Joined]);
        assert_eq!(verdicts(TEN, Some(TcpBuild::Dram), &samples[..2]), [Harmless, Joined]);
    }

    #[test]
    fn a_recovery_that_was_not_watched_counts_as_a_join() {
        assert_eq!(verdicts(TEN, None, &[[10, 20, 8, 0, 0]]), [Joined]);
        assert_eq!(verdicts(TEN, None, &[[6, 10, 2, 1, 0]]), [Joined]);
    }

    #[test]
    fn sending_everything_again_shows_a_bypass_build() {
        let samples = [[2, 9, 1, 1, 0], [2, 12, 4, 1, 3], [10, 20, 11, 0, 0]];
        assert_eq!(verdicts(TEN, None, &samples), [Open, Open, Bypass]);
    }

    #[test]
    fn repeats_of_the_first_segment_do_not_pass_for_the_others() {
        let samples = [[7, 9, 1, 1, 0], [7, 9, 4, 1, 3], [10, 10, 5, 0, 0]];
        assert_eq!(verdicts(TEN, None, &samples), [Open, Open, Joined]);
    }

    #[test]
    fn a_loss_within_the_last_message_is_harmless() {
        let samples = [[2, 2, 0, 0, 0], [10, 10, 1, 0, 0]];
        let one = Written { last_start: 1000, ..TEN };
        assert_eq!(verdicts(one, Some(TcpBuild::Dram), &samples), [Harmless, Harmless]);
    }

    #[test]
    fn a_timeout_with_no_answer_at_all_is_harmless() {
        let samples = [[0, 0, 0, 0, 0], [0, 0, 1, 1, 1], [10, 6, 1, 0, 0]];
        assert_eq!(verdicts(TEN, Some(TcpBuild::Dram), &samples), [Harmless, Open, Harmless]);
    }
}
