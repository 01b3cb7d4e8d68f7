//! Sizes, rates, durations and names as people write them, in cluster files and on command lines.
//!
//! Each error is a sentence for the user that quotes the text.

use std::str::FromStr;
use std::time::Duration;

use strum::VariantNames;

/// Reads a number of bytes, such as `1024`, `64K` or `4 MiB`. K, M and G are powers of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    scaled(text, 1024, &["", "b", "ib"])
        .and_then(|bytes| usize::try_from(bytes).ok())
        .ok_or_else(|| format!("{} is not a size such as 1024, 64K or 4M", quoted(text)))
}

/// Reads bits a second, such as `10Gb/s` or `500M`. K, M and G are powers of 1000.
pub fn rate(text: &str) -> Result<u64, String> {
    if text.contains('B') {
        return Err(format!("{} could mean bytes: give bits a second, such as 10Gb/s", quoted(text)));
    }
    scaled(text, 1000, &["", "b/s", "bit/s", "bps"])
        .ok_or_else(|| format!("{} is not a rate such as 500Mb/s or 10Gb/s", quoted(text)))
}

/// Reads a time with its unit, such as `500ms`, `30s` or `10m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    // In lower case, because `10M` would be ten months.
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| format!("{} is not a time with a unit, such as 500ms, 30s or 10m", quoted(text)))
}

/// Reads the name of a variant. The error suggests the nearest and lists them all.
pub fn choice<T: FromStr + VariantNames>(text: &str) -> Result<T, String> {
    choice_if(text, |_| true)
}

/// As [`choice`], among the variants that are `offered`.
pub fn choice_if<T: FromStr + VariantNames>(text: &str, offered: impl Fn(&T) -> bool) -> Result<T, String> {
    let read = |name: &str| name.trim().parse().ok().filter(&offered);
    let known = || Vec::from_iter(T::VARIANTS.iter().copied().filter(|name| read(name).is_some()));
    read(text).ok_or_else(|| unknown("value", text, &known()))
}

/// Says that `word` is none of `known`.
pub(super) fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    let typed = shortened(word).to_lowercase();
    let nearest = known
        .iter()
        .map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let hint = nearest.map_or(".".to_owned(), |(_, name)| format!("; did you mean {name:?}?"));
    format!("unknown {what} {}{hint} The choices are {}", quoted(word), known.join(", "))
}

/// A user's text, fit for one line of an error.
pub(super) fn quoted(text: &str) -> String {
    let short = shortened(text);
    format!("{short:?}{}", if short.len() < text.len() { "..." } else { "" })
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

/// Reads a number, then perhaps K, M or G, then one of `units`. The result must be whole.
fn scaled(text: &str, base: u128, units: &[&str]) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let suffix = suffix.trim_start();
    let (power, _) = (0..)
        .zip(["", "k", "m", "g"])
        .find(|(_, prefix)| suffix.strip_prefix(prefix).is_some_and(|unit| units.contains(&unit)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if power == 0 && !fraction.is_empty() {
        return None;
    }
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = u128::from(digits) * base.pow(power);
    product.is_multiple_of(divisor).then_some(product / divisor)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_and_whole() {
        for (text, bytes) in [("100", 100), ("64k", 65536), (" 4 MiB ", 4 << 20), ("1.5KB", 1536), ("8B", 8)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "K", "-1", "1,024", "1.000", "0.3K", "4T", "1.2.3K", "99999999999999G"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_are_decimal_bits() {
        assert_eq!(rate("2.5Gb/s"), Ok(2_500_000_000));
        assert_eq!(rate("500 mbps"), Ok(500_000_000));
        assert!(rate("10GB/s").unwrap_err().contains("bytes"));
    }

    #[test]
    fn durations_need_a_unit_and_m_is_minutes() {
        assert_eq!(duration("10M"), Ok(Duration::from_secs(600)));
        assert_eq!(duration("0.5s"), Ok(Duration::from_millis(500)));
        assert!(duration("10").is_err());
    }
}
