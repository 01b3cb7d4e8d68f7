//! The committed captures as frames that a test can change, and what `accl decode` makes of them.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use accl_interop::messages;
use accl_interop::trace::Trace;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapWriter};
use pcap_file::pcapng::{Block, PcapNgReader};
use serde_json::{Value, json};

use crate::{accl, text};

pub const CAPTURES: [&str; 6] =
    ["fpga-tcp.pcap", "fpga-udp.pcapng", "fpga-roce.pcap", "cpu-tcp.pcap", "cpu-udp.pcap", "cpu-roce.pcapng"];

/// Where an Ethernet frame's IPv4 header and UDP payload start.
pub const IP: usize = 14;
pub const UDP_PAYLOAD: usize = IP + 28;

#[derive(Clone)]
pub struct Capture {
    pub header: PcapHeader,
    pub frames: Vec<Vec<u8>>,
    /// When each was captured. Without these, frames are a microsecond apart.
    pub times: Vec<Duration>,
}

pub struct Decoded {
    pub events: Vec<Value>,
    pub output: Output,
}

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../interop-tests").join(name)
}

/// What `rank` sent in the recording whose call a capture repeats: each message's type, count and payload.
pub fn recorded(capture: &str, rank: usize) -> Vec<Value> {
    let name = match capture.split(['-', '.']).nth(1).unwrap() {
        "roce" => "traces/cyt_rdma-allreduce-n2-f32-c2300-rndzv.json".into(),
        transport => format!("traces/{transport}-allreduce-n2-f32-c2300-buf8k.json"),
    };
    let messages = messages::recorded(&Trace::load(&path(&name)).unwrap(), rank, 1 - rank).unwrap();
    messages
        .iter()
        .map(|it| json!([it.header.kind.to_string(), it.header.count, hex::encode(&it.payload)]))
        .collect()
}

pub fn essence(event: &Value) -> Value {
    json!([event["type"], event["count"], event["data"].as_str().unwrap_or("")])
}

impl Capture {
    pub fn load(name: &str) -> Self {
        if name.ends_with("pcapng") {
            let file = File::open(path("captures").join(name)).unwrap();
            let blocks = PcapNgReader::new(file).unwrap().into_iter().map(Result::unwrap);
            let data =
                |block| if let Block::EnhancedPacket(it) = block { Some(it.data.to_vec()) } else { None };
            let frames = blocks.filter_map(data).collect();
            return Self { header: PcapHeader::default(), frames, times: Vec::new() };
        }
        Self { times: Vec::new(), ..Self::load_timed(name) }
    }

    /// A pcap file, with its times.
    pub fn load_timed(name: &str) -> Self {
        let reader = PcapReader::new(File::open(path("captures").join(name)).unwrap()).unwrap();
        let header = reader.header();
        let packets = reader.into_iter().map(Result::unwrap);
        let (frames, times) = packets.map(|it| (it.data().to_vec(), it.timestamp())).unzip();
        Self { header, frames, times }
    }

    /// Removes frames and their times.
    pub fn remove(&mut self, frames: Range<usize>) {
        self.frames.drain(frames.clone());
        self.times.drain(frames);
    }

    /// The indices of the frames from rank 0 that are longer than any without a message.
    pub fn data_frames(&self) -> Vec<usize> {
        let from_rank_0 =
            |frame: &[u8]| frame.windows(8).take(40).any(|ips| ips == [192, 0, 2, 1, 192, 0, 2, 2]);
        (0..self.frames.len())
            .filter(|&at| self.frames[at].len() > 105 && from_rank_0(&self.frames[at]))
            .collect()
    }

    /// The file, with at most `snap` bytes of each frame.
    pub fn file(&self, snap: usize) -> Vec<u8> {
        let mut writer = PcapWriter::with_header(Vec::new(), self.header).unwrap();
        for (at, frame) in (0..).zip(&self.frames) {
            let time = self.times.get(at as usize).copied().unwrap_or(Duration::from_micros(at));
            let seen = &frame[..frame.len().min(snap)];
            writer.write_packet(&PcapPacket::new(time, frame.len() as u32, seen).unwrap()).unwrap();
        }
        writer.into_inner()
    }

    pub fn decode(&self, flags: &str) -> Decoded {
        Decoded::bytes(&self.file(usize::MAX), flags)
    }
}

impl Decoded {
    pub fn file(path: &Path, flags: &str) -> Self {
        let output = accl(&format!("decode --json --bytes 65536 {flags}")).arg(path).output().unwrap();
        Self { events: text(&output.stdout).lines().map(|line| line.parse().unwrap()).collect(), output }
    }

    pub fn bytes(bytes: &[u8], flags: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Self::file(file.path(), flags)
    }

    /// The messages of calls from `rank`, whose IP address ends in its number plus one.
    pub fn sent(&self, rank: usize) -> Vec<Value> {
        let ends = [format!(".{}:", rank + 1), format!(":{}]", rank + 1)];
        let from_rank = |event: &&Value| ends.iter().any(|end| event["from"].as_str().unwrap().contains(end));
        let messages = self
            .events
            .iter()
            .filter(|event| event["count"].is_u64() && event["text"].is_null() && event["type"] != "hello");
        messages.filter(from_rank).map(essence).collect()
    }

    /// Each fault, as `RULE: text`.
    pub fn faults(&self) -> Vec<String> {
        let fault = |event: &Value| Some(format!("{}: {}", event["rule"].as_str()?, event["text"].as_str()?));
        self.events.iter().filter_map(fault).collect()
    }

    pub fn says(&self, words: &str) -> bool {
        text(&self.output.stdout).contains(words) || text(&self.output.stderr).contains(words)
    }

    /// Asserts that it shows the recording's messages, and no fault.
    #[track_caller]
    pub fn assert_is(&self, capture: &str) {
        assert_eq!((self.faults(), self.output.status.code()), (vec![], Some(0)), "{capture}");
        (0..2).for_each(|rank| assert!(self.sent(rank) == recorded(capture, rank), "{capture}, rank {rank}"));
    }
}
