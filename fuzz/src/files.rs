//! Targets that read a file or a packet, and go on to use what they read.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

use accl_benches::compare::plot::{Picture, Quantity};
use accl_benches::compare::{Comparison, Stated};
use accl_benches::results::Platform;
use accl_interop::decode::{Options, decode};
use accl_interop::records::{self, Job};
use accl_interop::replay::replay;
use accl_interop::trace::{Backend, Trace};
use accl_peer::cluster::{Cluster, ClusterBuilder, TcpBuild, TransportKind};
use accl_transports::emulator::packet::{self, Unpacker};
use accl_transports::fuzzing::packets;
use tempfile::TempDir;

use crate::arrays::Array;

/// The emulator's packets on each back end (Z4, Z5), and the same as the frames of one message (Z3).
pub fn emulator_packets(input: &[u8]) {
    for backend in [Backend::Tcp, Backend::Udp, Backend::CytRdma] {
        let mut unpacker = Unpacker::new(backend);
        let _ = packets(input).try_for_each(|packet| unpacker.unpack(packet).map(drop));
    }
    if let Ok((_, bytes)) = packet::decode(&Vec::from_iter(packets(input).map(Vec::from))) {
        assert_eq!(packet::decode(&[b"0".into(), packet::encode_data(&bytes)]), Ok((0, bytes)));
    }
}

/// A trace, replayed and decoded.
pub fn trace(input: &[u8]) {
    if let Ok(trace) = Trace::read(input) {
        replay(&trace);
        capture(input);
    }
}

/// A cluster file or an address list. What is accepted must be written as a file that reads the same.
pub fn cluster(input: &[u8]) {
    accl_peer::fuzzing::OFFLINE.set(true);
    let text = String::from_utf8_lossy(input);
    let completed = ClusterBuilder::new().transport(TransportKind::Udp).own_rank(0).start_port(65_530);
    for cluster in
        [ClusterBuilder::new(), completed].into_iter().filter_map(|builder| builder.parse(&text).ok())
    {
        let written = cluster.to_toml();
        assert_eq!(
            Cluster::parse(&written).map(|again| again.to_toml()).map_err(|error| error.to_string()),
            Ok(written)
        );
    }
}

/// Our results, a Coyote log or upstream's CSV, compared with a copy of itself and drawn.
pub fn results(input: &[u8]) {
    let (_folder, files) = written(["first.csv", "second.csv"], input);
    let upstream = Stated { ranks: vec![4, 4], platforms: vec![Platform::Hardware; 2] };
    let read = |stated| Comparison::read(&files, stated);
    let unstated = Stated { ranks: Vec::new(), platforms: Vec::new() };
    let Ok(comparison) = read(&unstated).or_else(|_| read(&upstream)) else { return };
    comparison.write_csv(&mut io::sink()).expect("a sink takes anything");
    comparison.panels.iter().flat_map(|panel| panel.pairs()).for_each(|pair| drop(pair.verdict()));
    if let Ok(picture) = Picture::new(&comparison) {
        for quantity in [Quantity::Latency, Quantity::Bandwidth] {
            picture.write_svg(quantity, &mut io::sink()).expect("a sink takes anything");
        }
    }
}

/// The records of a job's ranks, one on each line, merged and drawn.
pub fn records(input: &[u8]) {
    let records = input.split(|&byte| byte == b'\n').filter_map(|line| records::parse(line).ok());
    if let Some(job) = Job::new(records) {
        assert!(job.findings().iter().all(|finding| !finding.to_string().is_empty()));
        job.first_failure();
        job.write_timeline(&mut io::sink()).expect("a sink takes anything");
    }
}

/// A NumPy file.
pub fn npy(input: &[u8]) {
    let (_folder, [file]) = written(["array.npy"], input);
    if let Ok(array) = Array::read(&file, None) {
        let elements = array.shape.iter().fold(1, |product: u64, &length| product.saturating_mul(length));
        assert_eq!(array.elements() as u64, elements);
    }
}

/// A capture, with and without a cluster file. Each event must be one line.
pub fn capture(input: &[u8]) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
        let list = ClusterBuilder::new().transport(TransportKind::Tcp).own_rank(0).start_port(5500);
        list.parse("192.0.2.1\n192.0.2.2").expect("an address list")
    });
    for cluster in [None, Some(&*CLUSTER)] {
        let _ = decode(
            input,
            Options { cluster, tcp_build: Some(TcpBuild::Dram), payload_bytes: 70 },
            &mut |event| {
                assert!(!event.to_string().contains(char::is_control));
                serde_json::to_writer(io::sink(), event).expect("an event is JSON");
                Ok(())
            },
        );
    }
}

fn written<const N: usize>(names: [&str; N], bytes: &[u8]) -> (TempDir, [PathBuf; N]) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let files = names.map(|name| folder.path().join(name));
    for file in &files {
        std::fs::File::create(file).and_then(|mut file| file.write_all(bytes)).expect("a temporary file");
    }
    (folder, files)
}
