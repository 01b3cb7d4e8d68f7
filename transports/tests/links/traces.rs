//! The packets in recordings of upstream's emulator.

use std::fs;

use accl_protocol::header::{Header, WORD};
use serde_json::Value;

use crate::rig::Message;

/// What one rank sent another in one recording.
pub struct Flow {
    pub name: String,
    pub packets: Vec<Vec<u8>>,
}

impl Flow {
    /// Every flow that was recorded on `backend`.
    pub fn all(backend: &str) -> Vec<Self> {
        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../interop-tests/traces")).unwrap();
        let mut paths: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.file_name().unwrap().to_str().unwrap().starts_with(&format!("{backend}-")));
        paths.sort();
        let mut flows = Vec::new();
        for path in paths {
            let trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
            for rank in trace["ranks"].as_array().unwrap() {
                for dest in 0..trace["node_count"].as_u64().unwrap() {
                    let packets =
                        rank["packets"].as_array().unwrap().iter().filter(|packet| packet["dest"] == dest);
                    let packets = packets.map(|packet| hex::decode(packet["hex"].as_str().unwrap()).unwrap());
                    let name = format!("{}, rank {} to node {dest}", trace["name"], rank["rank"]);
                    flows.push(Self { name, packets: packets.collect() });
                }
            }
        }
        flows.retain(|flow| !flow.packets.is_empty());
        assert!(flows.len() > 100, "the recordings are missing");
        flows
    }

    /// The messages, each of which starts a packet. Padding is left out.
    pub fn messages(&self) -> Vec<Message> {
        let mut messages: Vec<Message> = Vec::new();
        for packet in &self.packets {
            match messages.last_mut() {
                Some((header, payload)) if payload.len() < header.payload_len() => payload.extend(packet),
                _ => messages
                    .push((Header::decode(packet.first_chunk().unwrap()).unwrap(), packet[WORD..].to_vec())),
            }
            let (header, payload) = messages.last_mut().unwrap();
            payload.truncate(header.payload_len());
        }
        messages
    }
}
