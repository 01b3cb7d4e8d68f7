//! `accl call`, alone and as several processes. NumPy wrote the files in `tests/data`.

use std::fs;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::path::Path;
use std::process::Output;

use accl_peer::cluster::{Cluster, RankKind, TransportKind};
use tempfile::TempDir;

use crate::{ACCL, accl, assert_ends, text};

/// A working folder that starts with the files of `tests/data`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data")).unwrap().flatten()
        {
            fs::copy(file.path(), folder.0.path().join(file.file_name())).unwrap();
        }
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.0.path().join(name)).ok()
    }

    fn file_count(&self) -> usize {
        fs::read_dir(self.0.path()).unwrap().count()
    }

    fn call(&self, arguments: &str) -> Output {
        accl(&format!("call {arguments}")).current_dir(&self.0).output().unwrap()
    }

    /// The call on every rank of `accl run` with `flags`.
    fn run(&self, flags: &str, arguments: &str) -> Output {
        let mut command = accl(&format!("run --timeout 60s {flags} --"));
        command.args([ACCL, "call"]).args(arguments.split(' ')).current_dir(&self.0).output().unwrap()
    }

    /// Writes `fpga.toml`, in which rank 0 is an FPGA that never answers, and returns that one's socket.
    fn silent_fpga(&self) -> UdpSocket {
        let mut cluster = Cluster::local(2, TransportKind::Udp).unwrap();
        cluster.ranks[0].kind = RankKind::Fpga;
        cluster.linger = Default::default();
        self.write("fpga.toml", cluster.to_toml());
        let socket = UdpSocket::bind(cluster.ranks[0].address).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    }
}

fn raw(elements: &[i32]) -> Vec<u8> {
    elements.iter().flat_map(|element| element.to_le_bytes()).collect()
}

fn collectives_over(transport: &str) {
    const NONE: &[i32] = &[];
    let all = [1, 2, 3, 40, 50, 60, -7, 8, 900];
    let cases: [(&str, [&[i32]; 3]); 9] = [
        ("bcast --root 1 --count 3", [&all[3..6]; 3]),
        ("scatter --root 2 --count 1", [&[-7], &[8], &[900]]),
        ("gather --root 1", [NONE, &all, NONE]),
        ("allgather", [&all; 3]),
        ("reduce --function max", [&[40, 50, 900], NONE, NONE]),
        ("allreduce", [&[34, 60, 963]; 3]),
        ("reduce_scatter", [&[34], &[60], &[963]]),
        ("alltoall", [&[1, 40, -7], &[2, 50, 8], &[3, 60, 900]]),
        ("barrier", [NONE; 3]),
    ];
    for (call, outputs) in cases {
        let folder = Folder::new();
        (0..3).for_each(|rank| folder.write(&format!("in{rank}"), raw(&all[3 * rank..][..3])));
        let arguments = format!("{call} --dtype i32 --input in{{rank}} --output out{{rank}}");
        assert_ends(&folder.run(&format!("-n 3 --transport {transport}"), &arguments), 0, "");
        for (rank, expected) in outputs.into_iter().enumerate() {
            let expected = (!expected.is_empty()).then(|| raw(expected));
            assert_eq!(folder.read(&format!("out{rank}")), expected, "{call}, rank {rank}");
        }
    }
}

#[test]
fn collectives_over_tcp() {
    collectives_over("tcp");
}

#[test]
fn collectives_over_udp() {
    collectives_over("udp");
}

#[test]
fn send_and_recv_meet_through_an_address_list() {
    let folder = Folder::new();
    let port = Cluster::local(2, TransportKind::EmulatorTcp).unwrap().ranks[0].address.port();
    folder.write("ips.json", r#"{"ips": ["127.0.0.1", "localhost"]}"#);
    let shared = format!(
        "--cluster ips.json --transport tcp --cpu-ranks 0,1 --start-port {port} --timeout 60s --tag 5"
    );
    let received = std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_ends(&folder.call(&format!("send {shared} --rank 0 --peer 1 --input f16.npy")), 0, "")
        });
        let mut recv = accl(&format!("call recv {shared} --rank-offset 1 --peer 0 --count 2 --dtype f16"));
        recv.env("SLURM_PROCID", "0").current_dir(&folder.0).output().unwrap()
    });
    assert_ends(&received, 0, "");
    assert_eq!(text(&received.stdout), "0.5\n-2.0\n");
}

#[test]
fn npy_files_keep_their_values_and_shape() {
    let folder = Folder::new();
    assert_ends(&folder.run("-n 1", "copy --input f32-big-endian-fortran.npy --output out.NPY"), 0, "");
    let (written, numpys) = (folder.read("out.NPY").unwrap(), folder.read("f32.npy").unwrap());
    assert_eq!(written[written.len() - 96..], numpys[numpys.len() - 96..]);
    let header = npyz::NpyHeader::from_reader(&written[..]).unwrap();
    assert_eq!((header.shape(), &*header.dtype().descr()), (&[2, 3, 4][..], "'<f4'"));

    let sum = folder.run("-n 1", "combine --input i64-scalar.npy --operand i64-scalar.npy");
    assert_eq!(text(&sum.stdout), "-14\n");
    assert_ends(&folder.run("-n 1", "nop --root 0"), 0, "nop has no use for --root");
}

#[test]
fn bad_calls_and_files_are_refused_with_nothing_sent_or_written() {
    let folder = Folder::new();
    let fpga = folder.silent_fpga();
    folder.write("three", raw(&[1, 2, 3]));
    folder.write("one", raw(&[1]));
    folder.write("text.npy", "1 2 3");
    folder.write("short.npy", &folder.read("f32.npy").unwrap()[..200]);
    let vast = "{'descr': '<f4', 'fortran_order': True, 'shape': (4294967296, 4294967296)}\n";
    folder.write("vast.npy", [b"\x93NUMPY\x01\x00", &[vast.len() as u8, 0][..], vast.as_bytes()].concat());
    folder.write("renamed", folder.read("f32.npy").unwrap());
    let files = folder.file_count();
    for (arguments, message) in [
        ("allgather --input three --dtype i32 --count 4", "holds 3 i32 (12 bytes), but the call needs 4 (16"),
        ("allgather --input three --dtype f64", "12 bytes, which is no multiple of the 8 of one f64"),
        ("allgather --input three", "give --dtype"),
        ("reduce_scatter --input three --dtype i32", "which 2 ranks cannot share equally"),
        ("allgather --input f32.npy --dtype i32", "it holds f32, but the call is of i32"),
        ("allgather --input bool.npy", "it holds '|b1'"),
        ("allgather --input short.npy", "72 bytes of data, but f32 of shape [2, 3, 4] takes 96"),
        ("allgather --input vast.npy", "it holds 0 bytes of data, but f32 of shape [4294967296, "),
        ("allgather --input text.npy", "does not start as a .npy file does"),
        ("allgather --input renamed --dtype f32", "must end in .npy"),
        ("allgather --input missing", "--input missing: cannot read it"),
        ("allgather", "rank 1: allgather: this rank needs --input"),
        ("allgather --input i64-scalar.npy --wire-dtype f16", "cannot be mixed"),
        ("combine --input f32.npy --operand f16.npy", "--operand f16.npy: it holds f16"),
        ("bcast", "needs --count and --dtype"),
        ("bcast --root 2", "there is no rank 2"),
        ("send --input f32.npy", "--peer"),
        ("allreduce --input one --dtype i32", "F1"),
        ("allredcue", "did you mean \"allreduce\"?"),
        ("nop --rank 0", "--rank=0 gives rank 0, which is an FPGA"),
    ] {
        assert_ends(
            &folder.call(&format!("{arguments} --cluster fpga.toml --timeout 1s --output out")),
            2,
            message,
        );
    }
    for path in ["no/such/out", ".", "new/", "three/out"] {
        let arguments = format!("allgather --cluster fpga.toml --timeout 1s --input f32.npy --output {path}");
        assert_ends(&folder.call(&arguments), 2, &format!("--output {path}: cannot write it"));
    }
    assert_eq!(fpga.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(folder.file_count(), files);
}

#[test]
fn a_failed_call_leaves_the_old_output() {
    let folder = Folder::new();
    let _fpga = folder.silent_fpga();
    folder.write("out", "earlier");
    let files = folder.file_count();
    let output =
        folder.call("recv --cluster fpga.toml --timeout 200ms --peer 0 --count 4 --dtype f32 --output out");
    assert_ends(&output, 1, "rank 0");
    assert_eq!((folder.read("out").unwrap(), folder.file_count()), (b"earlier".to_vec(), files));
}

#[test]
fn an_output_is_written_through_a_link_or_to_a_pipe() {
    let folder = Folder::new();
    folder.write("in", raw(&[5]));
    folder.write("target", "earlier");
    std::os::unix::fs::symlink("target", folder.0.path().join("link")).unwrap();
    assert_ends(&folder.run("-n 1", "copy --dtype i32 --input in --output link"), 0, "");
    assert_eq!(folder.read("target"), Some(raw(&[5])));
    assert_eq!(folder.run("-n 1", "copy --dtype i32 --input in --output /dev/stdout").stdout, raw(&[5]));
}

#[test]
fn a_rank_with_a_bad_file_ends_the_job() {
    let folder = Folder::new();
    folder.write("in0", raw(&[1]));
    let output = folder.run("-n 2", "allreduce --dtype i32 --input in{rank} --output out{rank}");
    assert_ends(&output, 1, "rank 1 failed first: it exited with status 2");
    assert_eq!(folder.read("out0"), None);
}

#[test]
fn scans_and_functions_of_cpu_ranks() {
    let folder = Folder::new();
    (0..3).for_each(|rank| folder.write(&format!("in{rank}"), [rank + 2, 200]));
    let call = "exscan --dtype u8 --function product --input in{rank} --output out{rank}";
    assert_ends(&folder.run("-n 3", call), 0, "");
    let outputs = ["out0", "out1", "out2"].map(|name| folder.read(name));
    assert_eq!(outputs, [None, Some(vec![2, 200]), Some(vec![6, 64])]);

    assert_ends(&folder.call("gatherv"), 2, "for blocks of one length, use gather");
    assert_ends(&folder.call("scat"), 2, "scan, exscan, nop");
    for function in ["commutative", "ordered"] {
        assert_ends(&folder.call(&format!("scan --function {function}")), 2, "are sum, max, min, product\n");
    }
}
