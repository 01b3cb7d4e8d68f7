//! Exchange memory, where the driver leaves its configuration and reads the outcome of calls (Z8).

use std::time::Duration;

use accl_peer::cluster::Firmware;
use accl_peer::{DType, Sequence};
use accl_transports::emulator::command::layout::{self, RankEntry};

const WORDS: usize = layout::BYTES as usize / 4;

/// The words.
pub struct Exchange([u32; WORDS]);

/// A communicator as the driver wrote it.
pub struct Table {
    pub address: u32,
    pub rank: usize,
    pub entries: Vec<RankEntry>,
}

impl Default for Exchange {
    fn default() -> Self {
        Self([0; WORDS])
    }
}

impl Exchange {
    /// The word that holds the byte at `address`.
    pub fn word(&mut self, address: u32) -> Result<&mut u32, String> {
        let outside =
            || format!("{address:#x} is outside exchange memory, which ends at {:#x}", layout::BYTES);
        self.0.get_mut(index(address)).ok_or_else(outside)
    }

    /// The communicator at `address`, which must have `node` as its local rank.
    pub fn communicator(&self, address: u32, node: usize) -> Result<Table, String> {
        let (rank, entries) = layout::read_communicator(self.from(address))
            .filter(|(_, entries)| entries.len() > 0)
            .ok_or_else(|| format!("there is no communicator at {address:#x}"))?;
        let entries: Vec<_> = entries.collect();
        let problem = match entries.get(rank) {
            None => format!("has {} ranks, and this is to be its rank {rank}", entries.len()),
            Some(own) if own.session as usize != node => {
                format!("gives its local rank the session {}, but this is node {node}", own.session)
            }
            Some(_) => return Ok(Table { address, rank, entries }),
        };
        Err(format!("the communicator at {address:#x} {problem}"))
    }

    /// How many communicators with the members of `table` the driver wrote before it (X1).
    ///
    /// Every address is tried, since arithmetic entries of any number and length lie in between.
    pub fn generation(&self, table: &Table) -> u64 {
        let twin = |&address: &u32| {
            layout::read_communicator(self.from(address)).is_some_and(|(rank, entries)| {
                rank == table.rank && entries.map(|entry| entry.session as usize).eq(table.nodes())
            })
        };
        (0..table.address & !3).step_by(4).filter(twin).count() as u64
    }

    /// Stores a communicator's sequence numbers.
    pub fn set_sequences(&mut self, mut table: Table, sequences: &[Sequence]) {
        for (entry, sequence) in table.entries.iter_mut().zip(sequences) {
            (entry.inbound, entry.outbound) = (sequence.inbound, sequence.outbound);
        }
        let words = layout::communicator(table.rank, &table.entries);
        self.0[index(table.address)..][..words.len()].copy_from_slice(&words);
    }

    /// The uncompressed and the compressed type of the arithmetic entry at `address`.
    pub fn arithmetic(&self, address: u32) -> Result<(DType, DType), String> {
        let known = layout::ARITHMETIC.iter().find(|(_, words)| self.from(address).starts_with(words));
        known.map(|(types, _)| *types).ok_or_else(|| {
            format!(
                "the arithmetic entry at {address:#x} is none of the six that upstream's driver comes with"
            )
        })
    }

    /// `firmware` with the receive buffers and the thresholds that the driver wrote.
    pub fn firmware(&self, firmware: &Firmware) -> Firmware {
        Firmware {
            rx_buffer_count: self.0[index(layout::RX_BUFFER_COUNT)] as usize,
            rx_buffer_size: self.0[index(layout::RX_BUFFER_SIZE)] as usize,
            tuning: layout::read_tuning(std::array::from_fn(|at| self.0[index(layout::TUNING) + at])),
            ..firmware.clone()
        }
    }

    /// Marks the node as not set up, and says whether it was.
    pub fn reset(&mut self) -> bool {
        std::mem::take(&mut self.0[index(layout::CONFIGURED)]) != 0
    }

    /// Records a call that has succeeded (Z9). The counter wraps, as the firmware's does.
    pub fn record(&mut self, duration: Duration) {
        self.0[index(layout::RETURN_CODE)] = 0;
        self.0[index(layout::CYCLES)] = (duration.as_nanos() / u128::from(layout::CYCLE_NANOSECONDS)) as u32;
    }

    fn from(&self, address: u32) -> &[u32] {
        self.0.get(index(address)..).unwrap_or_default()
    }
}

impl Table {
    /// Each rank's place in the cluster, which is its session (Z3).
    pub fn nodes(&self) -> impl Iterator<Item = usize> {
        self.entries.iter().map(|entry| entry.session as usize)
    }

    /// The sequence numbers shared with each rank.
    pub fn sequences(&self) -> Vec<Sequence> {
        self.entries
            .iter()
            .map(|entry| Sequence { inbound: entry.inbound, outbound: entry.outbound })
            .collect()
    }

    /// Each rank's `max_segment_size`.
    pub fn segments(&self) -> Vec<usize> {
        self.entries.iter().map(|entry| entry.max_segment_size as usize).collect()
    }
}

fn index(address: u32) -> usize {
    address as usize / 4
}
