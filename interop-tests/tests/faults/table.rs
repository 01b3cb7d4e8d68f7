//! The table in `docs/faults.md`.

use std::{env, fs};

use accl_peer::cluster::TransportKind;
use parking_lot::Mutex;

use crate::{Fault, TRANSPORTS, faults};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/faults.md");
const TITLE: &str = "| Fault |";

/// Checks that the table has `outcome` for this trial, and a row for each fault and nothing else.
pub fn check(fault: &Fault, transport: TransportKind, outcome: &str) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let page = fs::read_to_string(PAGE).unwrap();
    let start = page.find(TITLE).expect("the page has no table");
    let old = page[start..].split("\n\n").next().unwrap();
    let stated = |fault: &Fault, column: usize| {
        let row = old.lines().find_map(|line| line.strip_prefix(&format!("| {} |", fault.words)));
        row.and_then(|row| row.split('|').nth(column)).unwrap_or_default().trim()
    };
    let row = |other: &Fault| {
        let cell =
            |(column, &kind)| match (other.words == fault.words && kind == transport, other.between_hosts) {
                (true, _) => outcome,
                (_, true) if kind == TransportKind::Shm => "n/a",
                _ => stated(other, column),
            };
        format!(
            "\n| {} | {} |",
            other.words,
            TRANSPORTS.iter().enumerate().map(cell).collect::<Vec<_>>().join(" | ")
        )
    };
    let titles = TRANSPORTS.map(|transport| format!(" `{transport}` |")).concat();
    let new = format!(
        "{TITLE}{titles}\n|{}{}",
        " --- |".repeat(1 + TRANSPORTS.len()),
        faults().map(row).collect::<String>()
    );
    if env::var_os("ACCL_WRITE_TABLE").is_some() {
        fs::write(PAGE, page.replace(old, &new)).unwrap();
    } else {
        old.lines()
            .chain([""])
            .zip(new.lines().chain([""]))
            .for_each(|(old, new)| assert_eq!(new, old, "in {PAGE}"));
    }
}
