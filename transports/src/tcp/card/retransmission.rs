//! Judging from `TCP_INFO` whether a retransmission can have joined messages (N8).
//!
//! A DRAM build keeps what arrives behind a hole, and announces it with the segment that fills the hole.
//! A bypass build drops it, and drops segments in every job whose host is late, so there all of it is
//! sent again and nothing is joined. Whatever is not shown to be harmless counts as harmful.

use accl_protocol::settings::TcpBuild;

use crate::sys::TcpInfo;

/// What the samples of one connection have shown.
pub(super) struct Retransmissions {
    /// The sample before.
    last: TcpInfo,
    /// The bytes that had been written when the card's last segment was seen. Later ones drew no answer.
    answered: u64,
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

#[derive(Clone, Copy)]
enum Recovery {
    /// No two messages lay behind the hole.
    Harmless,
    /// Segments arrived behind the hole, and each that has been acknowledged since was sent again first.
    /// So many of those that were in flight at the start are left.
    AllResent(u32),
}

impl Retransmissions {
    pub fn new(first: TcpInfo) -> Self {
        Self { last: first, answered: first.acknowledged, recovery: None }
    }

    /// Takes a sample. One must come before each write.
    #[inline]
    pub fn judge(&mut self, info: &TcpInfo, written: Written, build: Option<TcpBuild>) -> Verdict {
        let last = std::mem::replace(&mut self.last, *info);
        if info.segments_received != last.segments_received {
            self.answered = written.end;
        }
        let recovery = match self.recovery {
            None if info.retransmissions == last.retransmissions => return Verdict::Harmless,
            None => self.begin(&last, info, written, build),
            Some(Recovery::AllResent(left)) => left_to_resend(&last, info, left).map(Recovery::AllResent),
            recovery => recovery,
        };
        self.recovery = recovery.filter(|_| info.acknowledged < written.end);
        match recovery {
            None => Verdict::Joined,
            Some(Recovery::AllResent(0)) => Verdict::Bypass,
            Some(_) if self.recovery.is_some() => Verdict::Open,
            Some(_) => Verdict::Harmless,
        }
    }

    /// The recovery that `info` is the first to show, unless nothing can show it to be harmless any more.
    fn begin(
        &self,
        last: &TcpInfo,
        info: &TcpInfo,
        written: Written,
        build: Option<TcpBuild>,
    ) -> Option<Recovery> {
        let repeats = info.retransmissions.wrapping_sub(last.retransmissions);
        let is_open = info.in_flight_again > 0
            && (info.acknowledged == last.acknowledged || repeats == info.in_flight_again);
        let before = if is_open { info } else { last };
        let is_alone =
            before.acknowledged >= written.last_start || (is_open && info.in_flight == 1 && info.unsent == 0);
        // The card answers each segment that arrives behind a hole at once.
        let is_unanswered = info.timeouts > 0 && self.answered <= before.acknowledged;
        if is_alone || is_unanswered {
            return Some(Recovery::Harmless);
        }
        // After a timeout Linux repeats more than was lost, which would hide a few segments behind a long hole.
        let duplicate_acks = last.duplicate_acks.max(info.duplicate_acks);
        let hole_is_short = duplicate_acks + 1 >= before.in_flight;
        if build.is_some() || duplicate_acks == 0 {
            None
        } else if is_open {
            (info.timeouts == 0 || hole_is_short).then_some(Recovery::AllResent(info.in_flight))
        } else if hole_is_short && info.segments_sent.wrapping_sub(last.segments_sent) == repeats {
            // It began and went on between the samples, and nothing new was sent.
            left_to_resend(last, info, last.in_flight).map(Recovery::AllResent)
        } else {
            None
        }
    }
}

/// How many of the `left` segments are not yet acknowledged, unless one was without having been sent again.
fn left_to_resend(last: &TcpInfo, info: &TcpInfo, left: u32) -> Option<u32> {
    let total =
        |info: &TcpInfo| info.segments_sent.wrapping_sub(info.retransmissions).wrapping_sub(info.in_flight);
    let acknowledged = total(info).wrapping_sub(total(last)).min(left);
    let resent = last.in_flight_again + info.retransmissions.wrapping_sub(last.retransmissions);
    (acknowledged + info.in_flight_again <= resent).then_some(left - acknowledged)
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    /// Ten messages of one segment of 1000 bytes.
    const TEN: Written = Written { end: 10_000, last_start: 9000 };

    /// Judges samples of: messages acknowledged, duplicate acknowledgements, retransmissions, those in flight, timeouts.
    fn verdicts(written: Written, build: Option<TcpBuild>, samples: &[[u32; 5]]) -> Vec<Verdict> {
        let mut judge = Retransmissions::new(TcpInfo::default());
        let sample = |&[acknowledged, duplicate_acks, retransmissions, in_flight_again, timeouts]: &[u32;
                           5]| {
            let info = TcpInfo {
                acknowledged: 1000 * u64::from(acknowledged),
                in_flight: 10 - acknowledged,
                segments_sent: 10 + retransmissions,
                segments_received: acknowledged + duplicate_acks,
                duplicate_acks,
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
        let samples = [[2, 0, 0, 0, 0], [2, 7, 1, 1, 0], [10, 0, 1, 0, 0]];
        assert_eq!(verdicts(TEN, None, &samples), [Harmless, Open, Joined]);
        assert_eq!(verdicts(TEN, Some(TcpBuild::Dram), &samples[..2]), [Harmless, Joined]);
    }

    #[test]
    fn a_recovery_that_was_not_watched_counts_as_a_join() {
        assert_eq!(verdicts(TEN, None, &[[10, 0, 8, 0, 0]]), [Joined]);
        assert_eq!(verdicts(TEN, None, &[[6, 3, 2, 1, 0]]), [Joined]);
    }

    #[test]
    fn sending_everything_again_shows_a_bypass_build() {
        let samples = [[2, 7, 1, 1, 0], [2, 0, 4, 1, 3], [5, 0, 8, 2, 0], [10, 0, 11, 0, 0]];
        assert_eq!(verdicts(TEN, None, &samples), [Open, Open, Open, Bypass]);
    }

    #[test]
    fn a_short_recovery_between_two_samples_is_judged_by_its_count() {
        assert_eq!(verdicts(TEN, None, &[[7, 2, 0, 0, 0], [10, 0, 3, 0, 0]]), [Harmless, Bypass]);
        assert_eq!(verdicts(TEN, None, &[[7, 2, 0, 0, 0], [10, 0, 1, 0, 0]]), [Harmless, Joined]);
    }

    #[test]
    fn other_repeats_do_not_pass_for_those_of_the_segments_behind_the_hole() {
        assert_eq!(
            verdicts(TEN, None, &[[7, 2, 1, 1, 1], [7, 0, 4, 1, 3], [10, 0, 5, 0, 0]]),
            [Open, Open, Joined]
        );
        assert_eq!(verdicts(TEN, None, &[[7, 1, 0, 0, 0], [7, 0, 1, 1, 1]]), [Harmless, Joined]);
    }

    #[test]
    fn a_loss_within_the_last_message_is_harmless() {
        let samples = [[2, 0, 0, 0, 0], [10, 0, 1, 0, 0]];
        let one = Written { last_start: 1000, ..TEN };
        assert_eq!(verdicts(one, Some(TcpBuild::Dram), &samples), [Harmless, Harmless]);
    }

    #[test]
    fn a_timeout_with_no_answer_at_all_is_harmless() {
        let samples = [[0, 0, 0, 0, 0], [0, 0, 1, 1, 1], [10, 0, 1, 0, 0]];
        assert_eq!(verdicts(TEN, Some(TcpBuild::Dram), &samples), [Harmless, Open, Harmless]);
    }
}
