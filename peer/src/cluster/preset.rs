//! The settings that upstream's own programs end up with when run with their default flags.

use super::{Firmware, TransportKind};

/// One of upstream's host programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Preset {
    /// `test/host/xrt` on the emulator or an XRT card.
    Test,
    /// `test/host/xrt` on a Coyote card, where it calls `initialize()` by itself.
    TestCoyote,
    /// `test/host/Coyote` with `--protocol 0`.
    CoyoteEager,
    /// `test/host/Coyote` with `--protocol 1`.
    CoyoteRendezvous,
}

/// What a cluster has where neither its file nor the builder says otherwise.
pub(super) struct Defaults {
    pub firmware: Firmware,
    /// `None` where segments are as large as a receive buffer.
    pub max_segment_size: Option<usize>,
    pub start_port: u16,
    /// What each rank adds to the port of the rank before.
    pub port_step: usize,
}

impl Defaults {
    pub fn new(preset: Option<Preset>, ranks: usize, transport: TransportKind) -> Self {
        const M: usize = 1 << 20;
        let driver =
            Self { firmware: Firmware::default(), max_segment_size: None, start_port: 5500, port_step: 1 };
        let coyote_step = usize::from(!matches!(transport, TransportKind::Roce | TransportKind::Verbs));
        let coyote = |firmware, max_segment_size| Self {
            firmware,
            max_segment_size,
            start_port: 5005,
            port_step: coyote_step,
        };
        match preset {
            None => driver,
            // `initialize_accl` grows the buffers to the eager limit after the ranks have taken 1024
            // as their segment size, and makes the rendezvous limit the sum of all buffers.
            Some(Preset::Test) => {
                Self { firmware: sizes(16, 3072, 3072, 16 * 3072), max_segment_size: Some(1024), ..driver }
            }
            Some(Preset::TestCoyote) => Self { firmware: sizes(16, 1024, 3072, 32768), ..driver },
            Some(Preset::CoyoteEager) => coyote(sizes(ranks + 2, 4 * M, 4 * M, 8 * M), None),
            // The ranks keep `--rxbuf-size` as their segment size, though the buffers ignore it.
            Some(Preset::CoyoteRendezvous) => coyote(sizes(ranks, 64, 64, 4 * M), Some(4 * M)),
        }
    }
}

/// The last four arguments of upstream's `initialize()`.
fn sizes(
    rx_buffer_count: usize,
    rx_buffer_size: usize,
    max_eager_bytes: usize,
    max_rendezvous_bytes: usize,
) -> Firmware {
    Firmware { rx_buffer_count, rx_buffer_size, max_eager_bytes, max_rendezvous_bytes, ..Firmware::default() }
}
