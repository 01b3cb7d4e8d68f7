//! Two series set against each other: their ratios, and where the lead changes.

use std::collections::BTreeSet;

use super::series::{Point, Series, UNITS, size_text};
use crate::results::Platform;

/// A series against a baseline.
#[derive(Debug)]
pub struct Pair<'a> {
    /// The series of the first run.
    pub baseline: &'a Series,
    /// The series of a later run.
    pub other: &'a Series,
    /// One for each size that either measured, within the range that both cover.
    pub ratios: Vec<Ratio>,
}

/// Two times at one size, of which at least one was measured.
#[derive(Clone, Copy, Debug)]
pub struct Ratio {
    /// The baseline's.
    pub baseline: Point,
    /// The other's.
    pub other: Point,
}

impl Ratio {
    /// Bytes in a rank's largest buffer.
    pub fn bytes(&self) -> u64 {
        self.baseline.bytes
    }

    /// How many times as fast as the baseline the other is.
    pub fn speedup(&self) -> f64 {
        self.baseline.us / self.other.us
    }

    /// Whether the other is faster; `None` in a tie, which interpolation may blur by a few bits.
    fn other_leads(&self) -> Option<bool> {
        ((self.speedup() - 1.0).abs() > 1e-9).then(|| self.speedup() > 1.0)
    }
}

/// A change of lead between two sizes.
#[derive(Clone, Copy, Debug)]
pub struct Lead {
    /// The last size before the change.
    pub below: u64,
    /// The first size after it.
    pub above: u64,
    /// Where straight lines between those sizes cross on log axes.
    pub bytes: f64,
    /// Whether it is the other series that takes the lead.
    pub to_other: bool,
}

impl<'a> Pair<'a> {
    /// Sets `other` against `baseline`.
    pub fn new(baseline: &'a Series, other: &'a Series) -> Self {
        let sizes: BTreeSet<_> =
            baseline.points.iter().chain(&other.points).map(|point| point.bytes).collect();
        let ratio = |bytes| Some(Ratio { baseline: baseline.at(bytes)?, other: other.at(bytes)? });
        Self { baseline, other, ratios: sizes.into_iter().filter_map(ratio).collect() }
    }

    /// Every change of lead, by rising size. A tie alone is none.
    pub fn leads(&self) -> Vec<Lead> {
        let (mut leads, mut last) = (Vec::new(), None::<usize>);
        for (at, ratio) in self.ratios.iter().enumerate() {
            let Some(to_other) = ratio.other_leads() else { continue };
            if let Some(last) =
                last.replace(at).filter(|&last| self.ratios[last].other_leads() != Some(to_other))
            {
                let (from, to) = (self.ratios[last], self.ratios[last + 1]);
                let share = from.speedup().ln() / (from.speedup().ln() - to.speedup().ln());
                let bytes = from.bytes() as f64 * (to.bytes() as f64 / from.bytes() as f64).powf(share);
                leads.push(Lead { below: from.bytes(), above: ratio.bytes(), bytes, to_other });
            }
        }
        leads
    }

    /// Says who is faster where: an FPGA against a CPU, or else the other against the baseline.
    pub fn verdict(&self) -> String {
        let (Some(first), Some(last)) = (self.ratios.first(), self.ratios.last()) else {
            let range =
                |series: &Series| range(series.points[0].bytes, series.points[series.points.len() - 1].bytes);
            return format!(
                "No ratio: the baseline was measured {}, and the other {}.",
                range(self.baseline),
                range(self.other)
            );
        };
        let (subject, rival, subject_is_other) =
            match (self.baseline.source.platform, self.other.source.platform) {
                (Platform::Emulator, _) | (_, Platform::Emulator) => {
                    return "No verdict: emulator time says nothing about the speed of an FPGA.".into();
                }
                (Platform::Cpu, Platform::Hardware) => ("FPGA offload", "the CPU", true),
                (Platform::Hardware, Platform::Cpu) => ("FPGA offload", "the CPU", false),
                _ => ("The other", "the baseline", true),
            };
        let sizes = match (first.bytes(), last.bytes()) {
            (0, _) => String::new(),
            (only, last) if only == last => format!(" at {}, the only size compared", size_text(only)),
            (first, last) => format!(" at every size compared, {}", range(first, last)),
        };
        let tied = self.ratios.iter().any(|ratio| ratio.other_leads().is_none());
        let or_level = if tied { ", or level with it," } else { "" };
        let gains = |lead: &Lead| lead.to_other == subject_is_other;
        match (self.ratios.iter().find_map(Ratio::other_leads), &self.leads()[..]) {
            (None, _) => format!("{subject} is level with {rival}{sizes}."),
            (Some(other_leads), []) if other_leads == subject_is_other => {
                format!("{subject} is faster than {rival}{or_level}{sizes}.")
            }
            (_, []) => format!(
                "{subject} never overtakes {rival}: it is slower{}{sizes}.",
                if tied { " or level" } else { "" }
            ),
            (_, [lead]) if gains(lead) => format!("{subject} overtakes {rival} {}.", place(lead)),
            (_, [lead]) => {
                format!("{subject} is faster than {rival} at first, and falls behind {}.", place(lead))
            }
            (_, leads) => {
                let change = |lead| {
                    format!("\n  {} {}", if gains(lead) { "overtakes" } else { "falls behind" }, place(lead))
                };
                let changes: String = leads.iter().map(change).collect();
                format!(
                    "{subject} and {rival} cross {} times, so no one size divides them. {subject}{changes}",
                    leads.len()
                )
            }
        }
    }
}

fn range(first: u64, last: u64) -> String {
    if first == last {
        format!("at {}", size_text(first))
    } else {
        format!("from {} to {}", size_text(first), size_text(last))
    }
}

fn place(lead: &Lead) -> String {
    let power = (lead.bytes.log2() / 10.0).floor().min(3.0);
    let number = lead.bytes / 1024f64.powf(power);
    format!(
        "at about {number:.*} {} (interpolated between {} and {})",
        usize::from(number < 10.0),
        UNITS[power as usize],
        size_text(lead.below),
        size_text(lead.above)
    )
}

#[cfg(test)]
mod tests {
    use accl_peer::DType;

    use super::super::{Clock, Source, Work};
    use super::*;
    use crate::workload::Workload;

    /// Made-up times at 1 KiB, 4 KiB, 16 KiB and so on.
    fn series(platform: Platform, times: &[f64]) -> Series {
        let point = |(at, &us)| Point { bytes: 1024u64 << (2 * at), us, measured: true };
        Series {
            work: Work { op: Workload::Allreduce, ranks: 2, width: 4 },
            dtype: DType::F32,
            source: Source {
                name: String::new(),
                platform,
                clock: Clock::Wall,
                hosts: None,
                settings: String::new(),
            },
            points: times.iter().enumerate().map(point).collect(),
            caveats: Vec::new(),
        }
    }

    #[test]
    fn verdicts_name_every_way_that_the_lead_can_go_whichever_is_the_baseline() {
        let cpu = series(Platform::Cpu, &[4.0; 3]);
        for (times, expected) in [
            (
                &[8.0, 2.0, 1.0][..],
                "overtakes the CPU at about 2.0 KiB (interpolated between 1 KiB and 4 KiB).",
            ),
            (&[8.0, 4.0, 1.0], "overtakes the CPU at about 4.0 KiB (interpolated between 1 KiB and 16 KiB)."),
            (
                &[5.0, 5.0, 5.0, 1.0],
                "never overtakes the CPU: it is slower at every size compared, from 1 KiB to 16 KiB.",
            ),
            (&[5.0, 4.0, 5.0], "never overtakes the CPU: it is slower or level at every size"),
            (&[3.0, 3.0], "is faster than the CPU at every size compared, from 1 KiB to 4 KiB."),
            (&[3.0], "is faster than the CPU at 1 KiB, the only size compared."),
            (&[4.0, 4.0], "is level with the CPU"),
            (&[2.0, 2.0, 8.0], "is faster than the CPU at first, and falls behind at about 8.0 KiB"),
            (&[8.0, 2.0, 8.0], "and the CPU cross 2 times"),
        ] {
            let fpga = series(Platform::Hardware, times);
            let verdict = Pair::new(&cpu, &fpga).verdict();
            assert!(verdict.starts_with(&format!("FPGA offload {expected}")), "{verdict}");
            assert_eq!(Pair::new(&fpga, &cpu).verdict(), verdict);
        }
    }

    #[test]
    fn times_are_interpolated_on_log_axes_and_never_extrapolated() {
        let mut cpu = series(Platform::Cpu, &[1.0, 9.0]);
        assert!(cpu.at(2048).is_some_and(|point| (point.us - 3.0).abs() < 1e-9 && !point.measured));
        assert_eq!((cpu.at(1023), cpu.at(4097)), (None, None));
        cpu.points.remove(0);
        assert_eq!(
            Pair::new(&cpu, &series(Platform::Hardware, &[1.0])).verdict(),
            "No ratio: the baseline was measured at 4 KiB, and the other at 1 KiB."
        );
    }
}
