//! What a driver and an emulator say on the command socket, and the configuration memory (Z7 to Z9).
//!
//! Both directions are here, for a client and for a server.

use accl_protocol::call::Op;
use accl_protocol::element::DType;
use accl_protocol::settings::Tuning;
use serde::{Deserialize, Serialize};

/// One request (Z7). On the wire it is a JSON object whose `type` is a number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type")]
#[allow(missing_docs, reason = "Z7 describes each field")]
pub enum Request {
    /// Reads a configuration word.
    #[serde(rename = "0")]
    ReadWord { addr: u32 },
    /// Writes a configuration word.
    #[serde(rename = "1")]
    WriteWord { addr: u32, wdata: u32 },
    /// Reads memory.
    #[serde(rename = "2")]
    Read { addr: u64, len: usize, host: bool },
    /// Writes memory, which grows to hold it.
    #[serde(rename = "3")]
    Write { addr: u64, wdata: Vec<u8>, host: bool },
    /// Makes memory grow.
    #[serde(rename = "4")]
    Allocate { addr: u64, len: usize, host: bool },
    /// Starts a call.
    #[serde(rename = "5")]
    Start(Arguments),
    /// Asks whether the call has ended.
    #[serde(rename = "6")]
    Poll { ctrl_id: u32 },
}

impl Request {
    /// The request as it goes on the wire.
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        // Serde's tags are text.
        let mut object = serde_json::to_value(self)?;
        object["type"] = serde_json::from_str(object["type"].as_str().unwrap_or_default())?;
        serde_json::to_vec(&object)
    }

    /// Reads a request.
    pub fn decode(json: &[u8]) -> serde_json::Result<Self> {
        use serde::de::Error;
        // Serde would also take a list for the fields in order.
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(Error::custom("a request must be a JSON object"));
        }
        let Fields { r#type, addr, len, host, ctrl_id } = serde_json::from_slice(json)?;
        let host = matches!(host, Some(Flag::Bool(true) | Flag::Number(1..)));
        let (addr, len) =
            (|| addr.ok_or(Error::missing_field("addr")), || len.ok_or(Error::missing_field("len")));
        let word = || u32::try_from(addr()?).map_err(Error::custom);
        Ok(match r#type {
            0 => Self::ReadWord { addr: word()? },
            1 => Self::WriteWord { addr: word()?, wdata: serde_json::from_slice::<Written<_>>(json)?.wdata },
            2 => Self::Read { addr: addr()?, len: len()?, host },
            3 => {
                // The driver writes null for no bytes.
                let Written::<Option<_>> { wdata } = serde_json::from_slice(json)?;
                Self::Write { addr: addr()?, wdata: wdata.unwrap_or_default(), host }
            }
            4 => Self::Allocate { addr: addr()?, len: len()?, host },
            5 => Self::Start(serde_json::from_slice(json)?),
            6 => Self::Poll { ctrl_id: ctrl_id.unwrap_or(0) },
            other => return Err(Error::custom(format!("there is no request of type {other}"))),
        })
    }
}

/// A first look at a request. A tagged enum would hold all of it as values, at 32 bytes for each byte.
#[derive(Deserialize)]
struct Fields {
    r#type: u32,
    addr: Option<u64>,
    len: Option<usize>,
    host: Option<Flag>,
    ctrl_id: Option<u32>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Flag {
    Bool(bool),
    Number(u32),
}

#[derive(Deserialize)]
struct Written<T> {
    wdata: T,
}

/// The answer to a request (Z7).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// Zero for success. For a poll, 1 if the call has not ended.
    pub status: i32,
    /// What was read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rdata: Option<Data>,
}

/// What a read gives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Data {
    /// A configuration word.
    Word(u32),
    /// Memory as C `char`s, whose sign depends on the machine.
    Bytes(Vec<i16>),
}

/// The arguments of a call (Z9).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "Z9 describes each field")]
pub struct Arguments {
    #[serde(default)]
    pub ctrl_id: u32,
    pub scenario: u8,
    pub count: u32,
    pub comm: u32,
    pub root_src_dst: u32,
    pub function: u32,
    pub tag: u32,
    pub arithcfg: u32,
    pub compression_flags: u32,
    pub stream_flags: u32,
    pub addr_0: u64,
    pub addr_1: u64,
    pub addr_2: u64,
}

impl Arguments {
    /// In `compression_flags`: which of the three addresses hold the f16 side of a mixed call.
    pub const COMPRESSED: [u32; 3] = [1, 2, 4];
    /// In `compression_flags`: the wire carries f16.
    pub const WIRE_COMPRESSED: u32 = 8;
    /// In `stream_flags`: the input is the stream.
    pub const FROM_STREAM: u32 = 1;
    /// In `stream_flags`: the output is a stream.
    pub const TO_STREAM: u32 = 2;
    /// In `stream_flags`: which of the three addresses are in host memory.
    pub const IN_HOST_MEMORY: [u32; 3] = [0x100, 0x200, 0x400];

    /// A call that changes a setting (Z8).
    pub fn configure(setting: Setting, value: u32) -> Self {
        Self { function: setting as u32, count: value, ..Self::default() }
    }

    /// The `scenario` of `op`.
    pub fn scenario(op: Op) -> u8 {
        (if op == Op::StreamPut { Op::Send } else { op }) as u8
    }
}

/// The `function` of a call whose `scenario` is 0 (Z8).
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Setting {
    /// The soft reset.
    Reset,
    /// Starts the network.
    Enable,
    /// A timeout that nothing reads.
    Timeout,
    /// `max_eager_bytes`.
    MaxEager,
    /// `max_rendezvous_bytes`.
    MaxRendezvous,
}

/// Where things are in the configuration memory, which upstream calls exchange memory (Z8).
/// Addresses count bytes.
pub mod layout {
    use super::{DType, Tuning};

    /// The size of the whole.
    pub const BYTES: u32 = 0x2000;
    /// `rx_buffer_count`, which a driver writes after the table of buffers.
    pub const RX_BUFFER_COUNT: u32 = 0;
    /// `rx_buffer_size`.
    pub const RX_BUFFER_SIZE: u32 = 4;
    /// The words of [`tuning`]. Communicators must end before them.
    pub const TUNING: u32 = 0x1fc4;
    /// The addresses of the three spare buffers.
    pub const SPARE_BUFFERS: u32 = 0x1fd8;
    /// The last call's duration, in cycles of [`CYCLE_NANOSECONDS`].
    pub const CYCLES: u32 = 0x1ff0;
    /// The length of a cycle.
    pub const CYCLE_NANOSECONDS: u64 = 4;
    /// 1 once a driver has set the node up.
    pub const CONFIGURED: u32 = 0x1ff4;
    /// The last call's return code.
    pub const RETURN_CODE: u32 = 0x1ffc;

    /// The driver's arithmetic entries, each with its uncompressed and compressed type.
    pub const ARITHMETIC: [((DType, DType), [u32; 9]); 6] = [
        ((DType::F16, DType::F16), [2, 2, 0, 0, 0, 2, 0, 4, 9]),
        ((DType::F32, DType::F16), [4, 2, 0, 0, 1, 2, 1, 4, 9]),
        ((DType::F32, DType::F32), [4, 4, 0, 0, 0, 2, 0, 0, 5]),
        ((DType::F64, DType::F64), [8, 8, 0, 0, 0, 2, 0, 1, 6]),
        ((DType::I32, DType::I32), [4, 4, 0, 0, 0, 2, 0, 2, 7]),
        ((DType::I64, DType::I64), [8, 8, 0, 0, 0, 2, 0, 3, 8]),
    ];

    /// One rank's entry in a communicator.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[allow(missing_docs, reason = "Z8 describes each field")]
    pub struct RankEntry {
        pub ip: u32,
        pub port: u32,
        pub inbound: u32,
        pub outbound: u32,
        pub session: u32,
        pub max_segment_size: u32,
    }

    /// The entry of receive buffer `index`. The world communicator follows the last.
    pub fn rx_buffer(index: usize) -> usize {
        8 + 4 * rx_buffer_words(0).len() * index
    }

    /// The entry of a free receive buffer at `address`.
    pub fn rx_buffer_words(address: u64) -> [u32; 7] {
        let [low, high] = address_words(address);
        [0, low, high, 0, 0, 0, 0]
    }

    /// The two words of an address.
    pub fn address_words(address: u64) -> [u32; 2] {
        [address as u32, (address >> 32) as u32]
    }

    /// A communicator, as `rank` holds it.
    pub fn communicator(rank: usize, ranks: &[RankEntry]) -> Vec<u32> {
        let words = |entry: &RankEntry| {
            [entry.ip, entry.port, entry.inbound, entry.outbound, entry.session, entry.max_segment_size]
        };
        [ranks.len() as u32, rank as u32].into_iter().chain(ranks.iter().flat_map(words)).collect()
    }

    /// The local rank and the entries of the [`communicator`] that `words` starts with, if it is whole.
    pub fn read_communicator(words: &[u32]) -> Option<(usize, impl ExactSizeIterator<Item = RankEntry>)> {
        let (&[size, rank], rest) = words.split_first_chunk()?;
        let entry = |&[ip, port, inbound, outbound, session, max_segment_size]: &[u32; 6]| RankEntry {
            ip,
            port,
            inbound,
            outbound,
            session,
            max_segment_size,
        };
        Some((rank as usize, rest.as_chunks().0.get(..size as usize)?.iter().map(entry)))
    }

    /// The reverse of [`tuning`].
    pub fn read_tuning(words: [u32; 5]) -> Tuning {
        let [fanin, gather_bytes, bcast_ranks, reduce_ranks, reduce_bytes] = words.map(|word| word as usize);
        Tuning {
            gather_flat_tree_max_fanin: fanin,
            gather_flat_tree_max_bytes: gather_bytes,
            bcast_flat_tree_max_ranks: bcast_ranks,
            reduce_flat_tree_max_ranks: reduce_ranks,
            reduce_flat_tree_max_bytes: reduce_bytes,
        }
    }

    /// Whether communicators of these sizes, the world's included, fit beside the receive buffers.
    pub fn fits(rx_buffer_count: usize, communicators: impl IntoIterator<Item = usize>) -> bool {
        let words: usize = communicators.into_iter().map(|size| 2 + 6 * size).sum();
        rx_buffer(rx_buffer_count) + 4 * (words + 9 * ARITHMETIC.len()) <= TUNING as usize
    }

    /// The thresholds of the flat trees.
    pub fn tuning(tuning: &Tuning) -> [u32; 5] {
        [
            tuning.gather_flat_tree_max_fanin,
            tuning.gather_flat_tree_max_bytes,
            tuning.bcast_flat_tree_max_ranks,
            tuning.reduce_flat_tree_max_ranks,
            tuning.reduce_flat_tree_max_bytes,
        ]
        .map(|value| value as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Z7: the text is laid out as jsoncpp writes it.
    #[test]
    fn a_request_has_a_numeric_type_both_ways() {
        let request = Request::Write { addr: 4096, wdata: vec![0, 255], host: true };
        let theirs = b"{\n\t\"addr\" : 4096,\n\t\"host\" : true,\n\t\"type\" : 3,\n\t\"wdata\" : [0, 255]\n}";
        assert_eq!(Request::decode(theirs).unwrap(), request);
        let value = |json: &[u8]| serde_json::from_slice::<serde_json::Value>(json).unwrap();
        assert_eq!(value(&request.encode().unwrap()), value(theirs));
        assert!(Request::decode(b"{\"type\": 7}").is_err() && Request::decode(b"[]").is_err());
    }
}
