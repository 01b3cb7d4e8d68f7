//! From a capture or a trace to messages, and to the rules that they break. See `docs/decode.md`.
//!
//! A *flow* is one direction of a link. The module of each transport puts a flow's packets in order,
//! and `flow` cuts their bytes into messages. `card` looks for the faults of a stock card. Nothing is kept
//! that grows with the input.

mod capture;
mod card;
mod event;
mod flow;
mod guess;
mod packet;
mod recording;
mod reorder;
mod report;
mod roce;
mod rules;
mod table;
mod tcp;
mod udp;

use std::io::{self, Read};

use accl_peer::cluster::{Cluster, TcpBuild};

use self::capture::{Format, Frame};
pub use self::event::{End, Event, Link, Message, Summary, Transport, What};
use self::packet::{Content, Protocol};
use self::report::Report;

/// The longest record in a capture.
pub const MAX_RECORD_BYTES: usize = 1 << 20;
/// The most flows that are followed at once on each transport. Past it, the idle half is forgotten.
pub const MAX_FLOWS: usize = 1 << 16;
/// The most bytes that wait, in all flows together, for a packet that is missing.
pub const MAX_HELD_BYTES: usize = 64 << 20;
/// The largest [`Options::payload_bytes`].
pub const MAX_PAYLOAD_BYTES: usize = 64 << 10;

/// The dissector for Wireshark, in Lua.
pub const DISSECTOR: &str = include_str!("../../wireshark/accl.lua");

/// How to decode.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// Names the ranks in a capture, and says which are FPGAs.
    pub cluster: Option<&'a Cluster>,
    /// The cards' build, in place of the cluster file's.
    pub tcp_build: Option<TcpBuild>,
    /// How many bytes of each payload to keep.
    pub payload_bytes: usize,
}

/// Why decoding stopped.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// The input is no capture and no trace.
    #[error("{0}")]
    Input(String),
    /// An event could not be delivered.
    #[error(transparent)]
    Output(io::Error),
}

/// Reads a pcap file, a pcapng file or a trace, and hands `sink` each event as it is found.
///
/// Damage after the start of a capture is no error: it ends the events, and shows in [`Summary::damage`].
pub fn decode(
    mut input: impl Read,
    options: Options<'_>,
    sink: &mut dyn FnMut(&Event<'_>) -> io::Result<()>,
) -> Result<Summary, DecodeError> {
    let mut start = Vec::new();
    (&mut input).take(4).read_to_end(&mut start).map_err(|error| DecodeError::Input(error.to_string()))?;
    let (input, mut report) = (start.chain(input), Report::new(options, sink));
    match Format::of(&start).map_err(DecodeError::Input)? {
        Format::Trace => recording::decode(input, &mut report).map_err(DecodeError::Input)?,
        format => {
            let mut flows = Flows::default();
            let read = capture::read(format, input, &mut |frame| {
                flows.take(frame, &mut report);
                !report.has_failed()
            });
            report.summary.damage = read.map_err(DecodeError::Input)?;
            flows.finish(&mut report);
        }
    }
    report.finish().map_err(DecodeError::Output)
}

#[derive(Default)]
struct Flows {
    tcp: tcp::Connections,
    udp: udp::Links,
    roce: roce::Connections,
}

impl Flows {
    fn take(&mut self, frame: &Frame<'_>, report: &mut Report<'_>) {
        report.advance(frame.time);
        report.summary.snapped += u64::from(frame.bytes.len() < frame.len);
        match Content::parse(frame) {
            Ok(Some(Content::Packet(packet))) => match packet.protocol {
                Protocol::Tcp(ref header) => self.tcp.take(&packet, header, report),
                Protocol::Udp if roce::carries(&packet) => self.roce.take(&packet, report),
                Protocol::Udp => self.udp.take(&packet, report),
            },
            Ok(Some(Content::Bounce(packet))) => udp::bounce(&packet, report),
            Ok(Some(Content::ArpRequest { sender, target })) => report.cards.ask(sender, target, report.now),
            Ok(None) => {}
            Err(link_type) => report.summary.unknown_link_type = Some(link_type),
        }
        report.emit_findings();
    }

    fn finish(self, report: &mut Report<'_>) {
        self.tcp.finish(report);
        self.udp.finish(report);
        self.roce.finish(report);
        report.cards.finish();
        report.emit_findings();
    }
}
