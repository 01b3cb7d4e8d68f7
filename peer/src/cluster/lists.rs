//! Upstream's own files, which hold addresses in rank order and nothing else.

use super::address::Resolver;
use super::builder::Entry;
use super::values::quoted;
use super::{ClusterError, validate};

/// Reads `{"ips": [...]}`. Like upstream's `get_ips`, it passes over other keys.
pub(super) fn json(text: &str) -> Result<Vec<Entry>, ClusterError> {
    #[derive(serde::Deserialize)]
    struct Config {
        ips: Vec<String>,
    }
    let config: Config = serde_json::from_str(text).map_err(|error| {
        ClusterError::new(format!(r#"{error}; expected {{"ips": ["192.0.2.10", "192.0.2.11"]}}"#))
    })?;
    entries(config.ips.iter().map(|address| (None, address.as_str())).collect())
}

/// Reads one address per line, as upstream's Coyote program does.
pub(super) fn plain(text: &str) -> Result<Vec<Entry>, ClusterError> {
    entries(content_lines(text).map(|(number, line)| (Some(number), line)).collect())
}

/// Names an Open MPI host file, whose `node slots=4` would otherwise be taken for broken TOML.
pub(super) fn refuse_host_file(text: &str) -> Result<(), ClusterError> {
    let has_slots =
        |line: &str| line.split_whitespace().nth(1).is_some_and(|word| word.starts_with("slots="));
    match content_lines(text).find(|(_, line)| has_slots(line)) {
        Some((line, _)) => Err(ClusterError::new(
            "this is an MPI host file: give each rank's own address on a line of its own, or write a TOML \
             cluster file",
        )
        .at_line(Some(line))),
        None => Ok(()),
    }
}

/// The lines that hold more than blanks and a `#` comment, with their numbers.
pub(super) fn content_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let content = text.lines().map(|line| line.split_once('#').map_or(line, |(before, _)| before).trim());
    (1..).zip(content).filter(|(_, line)| !line.is_empty())
}

fn entries(addresses: Vec<(Option<usize>, &str)>) -> Result<Vec<Entry>, ClusterError> {
    validate::rank_count(addresses.len())?;
    let mut resolver = Resolver::default();
    let entry = |(rank, (line, text))| {
        let fault = |reason| ClusterError::new(reason).at_line(line).of_rank(rank);
        let address = resolver.address(text).map_err(fault)?;
        // In an MPI host file, which looks just like this, the number would be a count of processes.
        if address.port.is_some() {
            let advice = "an address list holds no ports: give a start port, or write a TOML cluster file";
            return Err(fault(format!("{}: {advice}", quoted(text))));
        }
        Ok(Entry { kind: None, address, max_segment_size: None, line })
    };
    addresses.into_iter().enumerate().map(entry).collect()
}
