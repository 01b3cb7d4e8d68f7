//! The TOML cluster file, read and written.

use std::fmt;
use std::str::FromStr;

use humantime::format_duration;
use strum::VariantNames;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::address::Resolver;
use super::builder::Entry;
use super::values::{self, choice, duration, rate, size};
use super::{Cluster, ClusterBuilder, ClusterError, Rdma, credentials, validate};

/// Reads the settings and the ranks of a file.
pub(super) fn read(text: &str) -> Result<(ClusterBuilder, Vec<Entry>), ClusterError> {
    let lines = Lines(text.match_indices('\n').map(|(at, _)| at).collect());
    let document = DeTable::parse(text).map_err(|error| {
        let line = error.span().map(|span| lines.number(span.start));
        let source = line.and_then(|line| text.lines().nth(line - 1)).unwrap_or_default();
        ClusterError::new(format!("{} in {}", error.message(), values::quoted(source.trim()))).at_line(line)
    })?;
    let (mut settings, mut entries) = (ClusterBuilder::new(), Vec::new());
    for item in lines.items(document.get_ref()) {
        match item.key {
            "transport" => settings.transport = Some(item.read(choice)?),
            "credentials" => settings.credentials = Some(item.read(credentials::path)?),
            "timeout" => settings.timeout = Some(item.read(duration)?),
            "linger" => settings.linger = Some(item.read(duration)?),
            "settle" => settings.settle = Some(item.read(duration)?),
            "schedule" => settings.schedule = Some(item.read(choice)?),
            "pacing_rate" => settings.pacing_rate = Some(item.read(rate)?),
            "ordered_network" => settings.ordered_network = Some(item.read(switch)?),
            "firmware" => read_firmware(&item, &mut settings)?,
            "rdma" => read_rdma(&item, &mut settings)?,
            "rank" => entries = read_ranks(&item)?,
            _ => return Err(item.unknown(&TOP)),
        }
    }
    Ok((settings, entries))
}

/// A cluster, displayed as its file.
pub(super) struct Written<'a>(pub &'a Cluster);

impl fmt::Display for Written<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cluster {
            transport,
            credentials,
            timeout,
            linger,
            settle,
            schedule,
            pacing_rate,
            ordered_network,
            firmware,
            rdma,
            ranks,
        } = self.0;
        writeln!(f, "transport = \"{transport}\"")?;
        if let Some(file) = credentials {
            writeln!(f, "credentials = {}", toml::Value::from(&*file.path().to_string_lossy()))?;
        }
        writeln!(f, "timeout = \"{}\"", format_duration(*timeout))?;
        writeln!(f, "linger = \"{}\"", format_duration(*linger))?;
        writeln!(f, "settle = \"{}\"", format_duration(*settle))?;
        writeln!(f, "schedule = \"{schedule}\"")?;
        writeln!(f, "pacing_rate = \"{pacing_rate}b/s\"")?;
        if *ordered_network {
            writeln!(f, "ordered_network = true")?;
        }
        writeln!(f, "\n[firmware]")?;
        writeln!(f, "rx_buffer_count = {}", firmware.rx_buffer_count)?;
        writeln!(f, "rx_buffer_size = {}", firmware.rx_buffer_size)?;
        writeln!(f, "max_eager_bytes = {}", firmware.max_eager_bytes)?;
        writeln!(f, "max_rendezvous_bytes = {}", firmware.max_rendezvous_bytes)?;
        writeln!(f, "host_buffers = {}", firmware.host_buffers)?;
        writeln!(f, "f16_rounding = \"{}\"", firmware.f16_rounding)?;
        let faults: Vec<_> = firmware.fixed_faults.iter().map(|fault| format!("\"{fault}\"")).collect();
        writeln!(f, "fixed_faults = [{}]", faults.join(", "))?;
        if let Some(build) = firmware.tcp_build {
            writeln!(f, "tcp_build = \"{build}\"")?;
        }
        let tuning = &firmware.tuning;
        writeln!(f, "gather_flat_tree_max_fanin = {}", tuning.gather_flat_tree_max_fanin)?;
        writeln!(f, "gather_flat_tree_max_bytes = {}", tuning.gather_flat_tree_max_bytes)?;
        writeln!(f, "bcast_flat_tree_max_ranks = {}", tuning.bcast_flat_tree_max_ranks)?;
        writeln!(f, "reduce_flat_tree_max_ranks = {}", tuning.reduce_flat_tree_max_ranks)?;
        writeln!(f, "reduce_flat_tree_max_bytes = {}", tuning.reduce_flat_tree_max_bytes)?;
        if *rdma != Rdma::default() {
            writeln!(f, "\n[rdma]")?;
            writeln!(f, "dialect = \"{}\"", rdma.dialect)?;
            let device = rdma.device.as_deref().map(toml::Value::from);
            device.iter().try_for_each(|device| writeln!(f, "device = {device}"))?;
            rdma.port.iter().try_for_each(|port| writeln!(f, "port = {port}"))?;
            rdma.gid_index.iter().try_for_each(|index| writeln!(f, "gid_index = {index}"))?;
            rdma.partition_key.iter().try_for_each(|key| writeln!(f, "partition_key = {key:#06x}"))?;
            writeln!(f, "service_level = {}", rdma.service_level)?;
            writeln!(f, "traffic_class = {}", rdma.traffic_class)?;
            writeln!(f, "window_size = {}", rdma.window_size)?;
        }
        for entry in ranks {
            writeln!(f, "\n[[rank]]")?;
            writeln!(f, "kind = \"{}\"", entry.kind)?;
            writeln!(f, "address = \"{}\"", entry.address)?;
            writeln!(f, "max_segment_size = {}", entry.max_segment_size)?;
        }
        Ok(())
    }
}

/// The keys of one kind of table, and where a user puts them.
struct Section {
    place: &'static str,
    keys: &'static [&'static str],
}

const TOP: Section = Section {
    place: "at the top, before any [table]",
    keys: &[
        "transport",
        "credentials",
        "timeout",
        "linger",
        "settle",
        "schedule",
        "pacing_rate",
        "ordered_network",
        "firmware",
        "rdma",
        "rank",
    ],
};

const FIRMWARE: Section = Section {
    place: "under [firmware]",
    keys: &[
        "preset",
        "rx_buffer_count",
        "rx_buffer_size",
        "max_eager_bytes",
        "max_rendezvous_bytes",
        "host_buffers",
        "f16_rounding",
        "fixed_faults",
        "tcp_build",
        "gather_flat_tree_max_fanin",
        "gather_flat_tree_max_bytes",
        "bcast_flat_tree_max_ranks",
        "reduce_flat_tree_max_ranks",
        "reduce_flat_tree_max_bytes",
    ],
};

const RDMA: Section = Section {
    place: "under [rdma]",
    keys: &[
        "dialect",
        "device",
        "port",
        "gid_index",
        "partition_key",
        "service_level",
        "traffic_class",
        "window_size",
    ],
};

const RANK: Section = Section { place: "under a [[rank]]", keys: &["kind", "address", "max_segment_size"] };

fn read_firmware(table: &Item, settings: &mut ClusterBuilder) -> Result<(), ClusterError> {
    for item in table.items("a [firmware] table")? {
        match item.key {
            "preset" => settings.preset = Some(item.read(choice)?),
            "rx_buffer_count" => settings.rx_buffer_count = Some(item.read(count)?),
            "rx_buffer_size" => settings.rx_buffer_size = Some(item.read(size)?),
            "max_eager_bytes" => settings.max_eager_bytes = Some(item.read(size)?),
            "max_rendezvous_bytes" => settings.max_rendezvous_bytes = Some(item.read(size)?),
            "host_buffers" => settings.host_buffers = Some(item.read(switch)?),
            "f16_rounding" => settings.f16_rounding = Some(item.read(choice)?),
            "fixed_faults" => settings.fixed_faults = Some(item.choices("a list such as [\"F2\"]")?),
            "tcp_build" => settings.tcp_build = Some(item.read(choice)?),
            "gather_flat_tree_max_fanin" => settings.gather_flat_tree_max_fanin = Some(item.read(count)?),
            "gather_flat_tree_max_bytes" => settings.gather_flat_tree_max_bytes = Some(item.read(size)?),
            "bcast_flat_tree_max_ranks" => settings.bcast_flat_tree_max_ranks = Some(item.read(count)?),
            "reduce_flat_tree_max_ranks" => settings.reduce_flat_tree_max_ranks = Some(item.read(count)?),
            "reduce_flat_tree_max_bytes" => settings.reduce_flat_tree_max_bytes = Some(item.read(size)?),
            _ => return Err(item.unknown(&FIRMWARE)),
        }
    }
    Ok(())
}

fn read_rdma(table: &Item, settings: &mut ClusterBuilder) -> Result<(), ClusterError> {
    let small = |text: &str| u8::try_from(count(text)?).map_err(|_| format!("{} is above 255", text.trim()));
    for item in table.items("an [rdma] table")? {
        match item.key {
            "dialect" => settings.dialect = Some(item.read(choice)?),
            "device" => settings.device = Some(item.read(|text| Ok(text.trim().to_owned()))?),
            "port" => settings.device_port = Some(item.read(small)?),
            "gid_index" => settings.gid_index = Some(item.read(small)?),
            "partition_key" => settings.partition_key = Some(item.read(partition_key)?),
            "service_level" => settings.service_level = Some(item.read(small)?),
            "traffic_class" => settings.traffic_class = Some(item.read(small)?),
            "window_size" => settings.window_size = Some(item.read(size)?),
            _ => return Err(item.unknown(&RDMA)),
        }
    }
    Ok(())
}

const RANK_TABLES: &str = "one [[rank]] table per rank, in double brackets";

fn read_ranks(array: &Item) -> Result<Vec<Entry>, ClusterError> {
    let tables = array.elements(RANK_TABLES)?;
    validate::rank_count(tables.len())?;
    let mut resolver = Resolver::default();
    let entry = |(rank, table)| read_rank(table, &mut resolver).map_err(|error| error.of_rank(rank));
    tables.iter().enumerate().map(entry).collect()
}

fn read_rank(table: &Item, resolver: &mut Resolver) -> Result<Entry, ClusterError> {
    let (mut kind, mut address, mut max_segment_size) = (None, None, None);
    for item in table.items(RANK_TABLES)? {
        match item.key {
            "kind" => kind = Some(item.read(choice)?),
            "address" => address = Some(item.read(|text| resolver.address(text))?),
            "max_segment_size" => max_segment_size = Some(item.read(size)?),
            _ => return Err(item.unknown(&RANK)),
        }
    }
    let missing = |what| ClusterError::new(format!("the entry needs {what}")).at_line(table.line);
    Ok(Entry {
        kind: Some(kind.ok_or_else(|| missing(r#"kind = "fpga" or kind = "cpu""#))?),
        address: address.ok_or_else(|| missing("an address"))?,
        max_segment_size,
        line: Some(table.line),
    })
}

fn count(text: &str) -> Result<usize, String> {
    text.trim().parse().map_err(|_| format!("{} is not a count", values::quoted(text)))
}

/// Tools show these in hexadecimal, which TOML takes as a number, and this also within quotes.
fn partition_key(text: &str) -> Result<u16, String> {
    let key = text.trim().strip_prefix("0x").map_or(text.trim().parse(), |hex| u16::from_str_radix(hex, 16));
    key.map_err(|_| format!("{} is not a key of 16 bits, such as 0x8001", values::quoted(text)))
}

fn switch(text: &str) -> Result<bool, String> {
    text.trim()
        .to_lowercase()
        .parse()
        .map_err(|_| format!("{} is neither true nor false", values::quoted(text)))
}

/// Where each line of the text ends.
struct Lines(Vec<usize>);

impl Lines {
    fn number(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }

    fn item<'a>(&'a self, key: &'a str, value: &'a Spanned<DeValue<'a>>) -> Item<'a> {
        Item { key, value: value.get_ref(), line: self.number(value.span().start), lines: self }
    }

    /// A table's items in the order written, so that the first mistake is the one reported.
    fn items<'a>(&'a self, table: &'a DeTable<'a>) -> Vec<Item<'a>> {
        let mut items: Vec<_> = table.iter().map(|(key, value)| self.item(key.get_ref(), value)).collect();
        items.sort_by_key(|item| item.line);
        items
    }
}

/// A key with its value.
struct Item<'a> {
    key: &'a str,
    value: &'a DeValue<'a>,
    line: usize,
    lines: &'a Lines,
}

impl<'a> Item<'a> {
    /// Parses a single value, with or without quotes around it.
    fn read<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, ClusterError> {
        let parsed = match self.value {
            DeValue::String(text) => parse(text),
            DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
                Ok(number) => parse(&number.to_string()),
                Err(error) => Err(error.to_string()),
            },
            DeValue::Float(number) => parse(number.as_str()),
            DeValue::Boolean(truth) => parse(&truth.to_string()),
            _ => return Err(self.expected("a single value")),
        };
        parsed.map_err(|reason| self.error(format!("{}: {reason}", self.key)))
    }

    fn choices<T: FromStr + VariantNames>(&self, shape: &str) -> Result<Vec<T>, ClusterError> {
        self.elements(shape)?.iter().map(|item| item.read(choice)).collect()
    }

    fn items(&self, shape: &str) -> Result<Vec<Item<'a>>, ClusterError> {
        Ok(self.lines.items(self.value.as_table().ok_or_else(|| self.expected(shape))?))
    }

    fn elements(&self, shape: &str) -> Result<Vec<Item<'a>>, ClusterError> {
        let array = self.value.as_array().ok_or_else(|| self.expected(shape))?;
        Ok(array.iter().map(|value| self.lines.item(self.key, value)).collect())
    }

    fn unknown(&self, section: &Section) -> ClusterError {
        self.error(match [TOP, FIRMWARE, RDMA, RANK].iter().find(|other| other.keys.contains(&self.key)) {
            Some(home) => format!("{} belongs {}", self.key, home.place),
            None => values::unknown("key", self.key, section.keys),
        })
    }

    fn expected(&self, shape: &str) -> ClusterError {
        self.error(format!("{}: expected {shape}, found this {}", self.key, self.value.type_str()))
    }

    fn error(&self, reason: String) -> ClusterError {
        ClusterError::new(reason).at_line(self.line)
    }
}
