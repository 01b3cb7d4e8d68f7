//! Faults, with each rank a process and each host a network namespace.
//!
//! Every trial says what came of its fault, and that must be its cell in the table of
//! `docs/faults.md`. With `ACCL_WRITE_TABLE=1` the trials write the table instead.

mod absence;
mod disagreement;
mod endurance;
mod job;
mod random_calls;
mod rank;
mod strangers;
mod table;

use std::process::ExitCode;
use std::sync::RwLock;

use accl_peer::cluster::TransportKind::{self, Auto, Quic, Roce, Shm, Tcp, Udp};

const TRANSPORTS: [TransportKind; 6] = [Shm, Auto, Tcp, Udp, Roce, Quic];

/// Most trials only wait, so more run at once than there are cores.
const THREADS: usize = 6;

/// One row of the table.
struct Fault {
    words: &'static str,
    trial: fn(TransportKind) -> String,
    /// Whether it needs a network, and so does not apply to shared memory.
    between_hosts: bool,
    /// Whether it would slow other trials down until their deadlines pass.
    heavy: bool,
}

impl Fault {
    const fn new(words: &'static str, trial: fn(TransportKind) -> String) -> Self {
        Self { words, trial, between_hosts: false, heavy: false }
    }

    const fn between_hosts(self) -> Self {
        Self { between_hosts: true, ..self }
    }

    const fn heavy(self) -> Self {
        Self { heavy: true, ..self }
    }
}

fn faults() -> impl Iterator<Item = &'static Fault> {
    [absence::FAULTS, strangers::FAULTS, disagreement::FAULTS, endurance::FAULTS].into_iter().flatten()
}

fn main() -> ExitCode {
    static MACHINE: RwLock<()> = RwLock::new(());
    if std::env::var_os(rank::VARIABLE).is_some() {
        return rank::main();
    }
    let cells = faults().flat_map(|fault| TRANSPORTS.map(|transport| (fault, transport)));
    let trials = cells.filter(|(fault, transport)| !fault.between_hosts || *transport != Shm).map(
        |(fault, transport)| {
            let name = fault.words.to_lowercase().replace([',', '`'], "").replace(' ', "_");
            let trial = move || {
                let _turn = (fault.heavy.then(|| MACHINE.write()), (!fault.heavy).then(|| MACHINE.read()));
                table::check(fault, transport, &(fault.trial)(transport));
            };
            (format!("{name}::{transport}"), trial)
        },
    );
    accl_testbed::run_unless(accl_testbed::obstacle(&["nft"]), Some(THREADS), trials)
}
