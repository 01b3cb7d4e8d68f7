//! Delimited text, as programs write it and as spreadsheets save it again.

use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord, Trim};
use serde::de::DeserializeOwned;

use crate::coyote;

/// The most lines looked at for a header.
const MAX_TITLE_LINES: usize = 50;

/// Which program wrote a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// `accl bench --csv`.
    Ours,
    /// Upstream's Coyote test, or `accl bench --coyote-log`.
    Coyote,
    /// Upstream's `bench`.
    Profile,
}

/// A table whose layout is known. Letter case, blank rows and lines that start with `#` do not count.
pub struct Table<'a> {
    pub layout: Layout,
    text: &'a str,
    separator: u8,
    columns: StringRecord,
    /// How many rows come before the header, or before the data if there is no header.
    titles: usize,
}

impl<'a> Table<'a> {
    /// Finds the separator and the columns.
    pub fn find(text: &'a str) -> Option<Self> {
        b",;\t".iter().find_map(|&separator| {
            let mut untitled = true;
            rows(text, separator).take(MAX_TITLE_LINES).enumerate().find_map(|(titles, row)| {
                let row = row.ok()?;
                let has = |name| row.iter().any(|field| field == name);
                let is_number = |at: usize| row.get(at).is_some_and(|field| field.parse::<u64>().is_ok());
                let (layout, columns) = match () {
                    () if has("op") && has("median_us") => (Layout::Ours, row),
                    () if has("collective") && has("execution_time") => (Layout::Coyote, row),
                    () if has("test") && has("param") && has("cycles") => (Layout::Profile, row),
                    () if untitled && is_number(1) && (has("host") || has("device")) => {
                        (Layout::Coyote, coyote::COLUMNS[..].into())
                    }
                    () => {
                        // A damaged line of a log must not pass for its title.
                        untitled &= !is_number(1);
                        return None;
                    }
                };
                Some(Self { layout, text, separator, columns, titles })
            })
        })
    }

    /// Gives `take` each row of data. An error starts with its line.
    pub fn each<T: DeserializeOwned>(
        &self,
        mut take: impl FnMut(T) -> Result<(), String>,
    ) -> Result<(), String> {
        for row in rows(self.text, self.separator).skip(self.titles) {
            let row = row.map_err(|error| error.to_string())?;
            // Files that were joined repeat the header.
            if row != self.columns {
                self.parse(&row).and_then(&mut take).map_err(|error| self.locate(&row, &error))?;
            }
        }
        Ok(())
    }

    fn parse<T: DeserializeOwned>(&self, row: &StringRecord) -> Result<T, String> {
        let columns = self.columns.len();
        if row.len() < columns || row.iter().skip(columns).any(|field| !field.is_empty()) {
            return Err(format!("expected {columns} fields, and found {}", row.len()));
        }
        row.deserialize(Some(&self.columns)).map_err(|error| match error.kind() {
            ErrorKind::Deserialize { err, .. } => match err.field().map(|at| at as usize) {
                Some(at) if is_grouped(&row[at]) => format!(
                    "{} is {:.80?}: write numbers without thousands separators, and with a decimal comma \
                     only between semicolons",
                    &self.columns[at], &row[at]
                ),
                Some(at) => format!("{} is {:.80?}: {}", &self.columns[at], &row[at], err.kind()),
                None => err.kind().to_string(),
            },
            _ => error.to_string(),
        })
    }

    /// The reader's own position lies before any empty lines that it skipped.
    fn locate(&self, row: &StringRecord, error: &str) -> String {
        let start = row.position().map_or(0, |position| position.byte() as usize);
        let (before, after) = self.text.split_at(self.text.floor_char_boundary(start));
        let skipped = after.lines().take_while(|line| line.is_empty()).count();
        format!("line {}: {error}", before.matches('\n').count() + skipped + 1)
    }
}

/// The rows that say something.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let reader: Reader<_> = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    let tidy = move |row: StringRecord| {
        let mut tidy: StringRecord = row.iter().map(|field| plain(field, separator)).collect();
        tidy.set_position(row.position().cloned());
        tidy
    };
    let is_silent = |row: &StringRecord| row.as_slice().is_empty() || row[0].starts_with('#');
    reader.into_records().filter(move |row| !row.as_ref().is_ok_and(is_silent)).map(move |row| row.map(tidy))
}

/// Whether `field` is groups of digits, as in `1,024`, which may mean a fraction or thousands.
fn is_grouped(field: &str) -> bool {
    let marks = [',', '.', '\'', ' ', '\u{a0}', '\u{202f}'];
    field.contains(marks) && field.split(marks).all(|group| group.parse::<u64>().is_ok())
}

/// `field` in lower case, with a number as programs write it.
///
/// Between semicolons, a comma is a decimal point. `4.0` and `1.2E+07` are whole numbers, but `4.000`
/// is left as it is, since it may mean four thousand.
fn plain(field: &str, separator: u8) -> String {
    let field = field.to_lowercase().replace(',', if separator == b';' { "." } else { "," });
    match field.parse::<f64>() {
        Ok(number) if field.contains('e') || field.ends_with(".0") => number.to_string(),
        _ => field,
    }
}
