//! Times by size, in the one meaning that every format is brought to.

use std::fmt;

use accl_peer::DType;

use crate::results::Platform;
use crate::workload::Workload;

/// One call's times over a range of sizes, under one set of settings.
#[derive(Clone, Debug)]
pub struct Series {
    /// What was done.
    pub work: Work,
    /// The element type.
    pub dtype: DType,
    /// Who did it.
    pub source: Source,
    /// At least one point, by rising size.
    pub points: Vec<Point>,
    /// What weakens these figures.
    pub caveats: Vec<String>,
}

impl Series {
    /// The time at `bytes`: measured, or on the straight line between its neighbours on log axes.
    /// There is none beyond the measured sizes.
    pub fn at(&self, bytes: u64) -> Option<Point> {
        let index = self.points.partition_point(|point| point.bytes < bytes);
        let above = *self.points.get(index)?;
        if above.bytes == bytes {
            return Some(above);
        }
        let below = self.points[index.checked_sub(1)?];
        let growth = |to: u64| ((to - below.bytes) as f64 / below.bytes as f64).ln_1p();
        let us = below.us * (above.us / below.us).powf(growth(bytes) / growth(above.bytes));
        Some(Point { bytes, us, measured: false })
    }
}

/// The time of one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// Bytes in a rank's largest buffer.
    pub bytes: u64,
    /// Microseconds, above zero.
    pub us: f64,
    /// False if the time is interpolated.
    pub measured: bool,
}

/// What two series must share to be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Work {
    /// The call.
    pub op: Workload,
    /// The ranks that take part: two in a send, however many look on.
    pub ranks: usize,
    /// Bytes in an element, or zero in a barrier.
    pub width: usize,
}

impl Work {
    /// The first twelve of `works` on one line, and how many more there are.
    pub fn list(mut works: impl Iterator<Item = Self>) -> String {
        let first = works.by_ref().take(12).map(|work| work.to_string()).collect::<Vec<_>>().join("; ");
        match works.count() {
            0 => first,
            more => format!("{first}; and {more} more"),
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} rank{}", self.op, self.ranks, if self.ranks == 1 { "" } else { "s" })?;
        if self.width > 0 { write!(f, ", {}-byte elements", self.width) } else { Ok(()) }
    }
}

/// Where a series came from. Its text is one line that a spreadsheet does not take for a formula.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The file, or a pattern for the files of several ranks.
    pub name: String,
    /// What ran the ranks.
    pub platform: Platform,
    /// What timed them.
    pub clock: Clock,
    /// How many hosts held the ranks, if the file says.
    pub hosts: Option<usize>,
    /// The settings that tell this series from the others of its run.
    pub settings: String,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let platform = match (self.platform, self.clock) {
            (Platform::Cpu, _) => "CPU",
            (Platform::Hardware, Clock::Engine) => "FPGA",
            (Platform::Hardware, Clock::Wall) => "cluster with FPGAs",
            (Platform::Emulator, _) => "emulator",
        };
        write!(f, "{} ({platform}, {} time; {}", self.name, self.clock, self.settings)?;
        match self.hosts {
            None => write!(f, ")"),
            Some(1) => write!(f, ", 1 host)"),
            Some(hosts) => write!(f, ", {hosts} hosts)"),
        }
    }
}

/// What timed a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Clock {
    /// The host's clock, read before and after the call.
    Wall,
    /// The collective engine's cycle counter, which upstream's `get_duration` reads.
    Engine,
}

/// A size in the largest unit that leaves it whole, such as `64 KiB` or `1020 B`.
pub fn size_text(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(3) };
    format!("{} {}", bytes >> (10 * power), UNITS[power as usize])
}

/// The units of size, by power of 1024.
pub(super) const UNITS: [&str; 4] = ["B", "KiB", "MiB", "GiB"];

/// `text` with escapes for the characters that XML cannot hold or that a terminal would obey.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}
