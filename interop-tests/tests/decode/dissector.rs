//! The dissector for Wireshark, set against the decoder.

use std::path::Path;

use accl_protocol::call::Op;
use accl_protocol::header::Kind;
use accl_testbed::tool;
use serde_json::{Value, json};

const NUMBERS: [&str; 7] = ["count", "tag", "src", "seqn", "session", "stream", "address"];

/// Asserts that tshark finds the messages in `file` that the decoder gave as `events`.
///
/// It reads in two passes, and so comes back to each frame as Wireshark does.
pub fn agrees(file: &Path, events: &[Value]) {
    let script = concat!("lua_script:", env!("CARGO_MANIFEST_DIR"), "/wireshark/accl.lua");
    let mut tshark = tool("tshark");
    let output = tshark.args(["-2", "-n", "-X", script, "-T", "json", "--no-duplicate-keys", "-r"]).arg(file);
    let output = output.output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!text.contains("Lua Error"), "{:?}", text.lines().find(|line| line.contains("Lua Error")));

    let mut found = [Vec::new(), Vec::new()];
    for frame in serde_json::from_str::<Vec<Value>>(&text).unwrap() {
        let layers = &frame["_source"]["layers"];
        let items = layers["accl"].as_array().map_or(std::slice::from_ref(&layers["accl"]), Vec::as_slice);
        for item in items.iter().filter(|item| item["accl.type"].is_string()) {
            let source = layers["ip"]["ip.src"].as_str().or(layers["ipv6"]["ipv6.src"].as_str()).unwrap();
            let field = |name: &str| item[format!("accl.{name}")].as_str().map(number);
            let kind = Kind::from_repr(field("type").unwrap() as u8).unwrap().to_string();
            let op = field("call.op").map(|op| Op::from_repr(op as u8).unwrap());
            let call = [field("call.count"), field("call.serial")];
            found[usize::from(source.ends_with('2'))].push(json!([kind, NUMBERS.map(field), op, call]));
        }
    }
    for (rank, found) in found.into_iter().enumerate() {
        let essence = |event: &Value| {
            let call = &event["call"];
            json!([
                event["type"],
                NUMBERS.map(|name| &event[name]),
                call["op"],
                [&call["count"], &call["serial"]]
            ])
        };
        assert!(!found.is_empty(), "tshark found nothing from rank {rank}");
        assert_eq!(found, crate::sent_by(events, rank).map(essence).collect::<Vec<_>>());
    }
}

fn number(text: &str) -> u64 {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).unwrap()
}
