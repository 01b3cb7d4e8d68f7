//! The frames in a pcap or pcapng file.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK};

use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};

use super::MAX_RECORD_BYTES;

/// The most interfaces in one section of a pcapng file.
const MAX_INTERFACES: usize = 4096;

/// What a file is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Pcap,
    PcapNg,
    Trace,
}

/// One record of a capture.
pub struct Frame<'a> {
    /// Since 1970.
    pub time: Option<Duration>,
    /// One of tcpdump's `LINKTYPE` numbers.
    pub link_type: u32,
    pub interface: u32,
    /// As much of the frame as was captured.
    pub bytes: &'a [u8],
    /// Its length on the wire.
    pub len: usize,
}

impl Format {
    /// The format of the file whose first four bytes are `start`.
    pub fn of(start: &[u8]) -> Result<Self, String> {
        match start {
            [] => Err("it is empty".into()),
            [0xa1, 0xb2, ..] | [_, _, 0xb2, 0xa1] => Ok(Self::Pcap),
            b"\n\r\r\n" => Ok(Self::PcapNg),
            [b'{' | b' ' | b'\t' | b'\r' | b'\n', ..] | [0xef, 0xbb, 0xbf, _] => Ok(Self::Trace),
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd] | b"\xfd7zX" => {
                Err("it is compressed; unpack it into a pipe, as in `zcat FILE | accl decode -`".into())
            }
            _ => Err("it is no pcap file, pcapng file or trace".into()),
        }
    }
}

/// Hands `take` each frame while it returns true. It returns the damage that ended the file, if any.
pub fn read(
    format: Format,
    input: impl Read,
    take: &mut dyn FnMut(&Frame<'_>) -> bool,
) -> Result<Option<String>, String> {
    if format == Format::Pcap {
        let reader = PcapReader::with_capacity(input, MAX_RECORD_BYTES).map_err(pcap_error)?;
        Ok(pcap(reader, take).err())
    } else {
        let reader = PcapNgReader::with_capacity(input, MAX_RECORD_BYTES).map_err(pcapng_error)?;
        Ok(pcapng(reader, take).err())
    }
}

fn pcap(mut reader: PcapReader<impl Read>, take: &mut dyn FnMut(&Frame<'_>) -> bool) -> Result<(), String> {
    let header = reader.header();
    let tick = if header.ts_resolution == PcapTsResolution::NanoSecond { 1 } else { 1000 };
    // The high bits say how long a frame's own checksum is.
    let link_type = u32::from(header.datalink) & 0xffff;
    // Raw records, since writers do not all keep to the snap length that they state.
    while let Some(record) = reader.next_raw_packet().transpose().map_err(pcap_error)? {
        let time = Duration::from_secs(record.ts_sec.into())
            + Duration::from_nanos(u64::from(record.ts_frac) * tick);
        let len = record.orig_len as usize;
        if !take(&Frame { time: Some(time), link_type, interface: 0, bytes: &record.data, len }) {
            break;
        }
    }
    Ok(())
}

fn pcapng(
    mut reader: PcapNgReader<impl Read>,
    take: &mut dyn FnMut(&Frame<'_>) -> bool,
) -> Result<(), String> {
    while let Some((block, state)) = reader.next_raw_block().transpose().map_err(pcapng_error)? {
        if state.interfaces().len() > MAX_INTERFACES {
            return Err(format!("it has over {MAX_INTERFACES} interfaces"));
        } else if ![ENHANCED_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK].contains(&block.type_) {
            continue;
        }
        let (time, interface, bytes, len) = match block.try_into_block(state).map_err(damaged)? {
            Block::EnhancedPacket(it) => (Some(it.timestamp), it.interface_id, it.data, it.original_len),
            Block::Packet(it) => (Some(it.timestamp), it.interface_id.into(), it.data, it.original_len),
            Block::SimplePacket(it) => (None, 0, it.data, it.original_len),
            _ => continue,
        };
        let description = state.interfaces().get(interface as usize).ok_or("a packet has no interface")?;
        let link_type = description.linktype.into();
        if !take(&Frame { time, link_type, interface, bytes: &bytes, len: len as usize }) {
            break;
        }
    }
    Ok(())
}

fn pcap_error(error: PcapReadError) -> String {
    if let PcapReadError::Io(error) = error { unread(&error) } else { damaged(error) }
}

fn pcapng_error(error: PcapNgReadError) -> String {
    if let PcapNgReadError::Io(error) = error { unread(&error) } else { damaged(error) }
}

fn unread(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => {
            format!("it is cut short, or has a record of over {} MiB", MAX_RECORD_BYTES >> 20)
        }
        _ => error.to_string(),
    }
}

fn damaged(error: impl std::error::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&error| error.source());
    causes.fold("it is damaged".into(), |text, cause| format!("{text}: {cause}"))
}
