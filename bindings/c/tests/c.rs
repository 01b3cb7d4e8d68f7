//! Checks the generated header, and builds and runs the C programs.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{DType, Function, Op};
use strum::VariantArray;
use tempfile::{TempDir, tempdir};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn header_is_current() {
    let mut config = cbindgen::Config::from_file(source("cbindgen.toml")).unwrap();
    let functions = Function::VARIANTS.iter().filter(|function| !function.is_custom());
    let enumerations = [
        enumeration("accl_op", "ACCL_OP", Op::VARIANTS.iter().map(|&op| (op, op as u8))),
        enumeration("accl_dtype", "ACCL", DType::VARIANTS.iter().map(|&dtype| (dtype, dtype as u8))),
        enumeration("accl_function", "ACCL", functions.map(|&function| (function, function as u8))),
    ];
    let version = concat!("\n#define ACCL_PEER_VERSION \"", env!("CARGO_PKG_VERSION"), "\"");
    config.after_includes = Some(format!("{version}\n{}", enumerations.join("\n")));
    let mut generated = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src(source("src/lib.rs"));
    builder.generate().unwrap().write(&mut generated);
    let path = source("include/accl_peer_abi.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read(path).unwrap() == generated, "run `UPDATE_HEADER=1 cargo test -p accl-peer-c header`");
}

#[test]
fn a_c_rank_and_a_rust_rank_share_a_communicator() {
    let folder = tempdir().unwrap();
    let program = compile("examples/allreduce.c", &folder);
    let (cluster, file) = cluster(2, TransportKind::Auto, &folder);
    std::thread::scope(|scope| {
        let printed =
            scope.spawn(|| run(Command::new(program).env("ACCL_CLUSTER", file).env("ACCL_RANK", "1")));
        let (world, mut values) = (accl_peer::join(&cluster, 0).unwrap(), [40.0f32; 1024]);
        world.allreduce_in_place(&mut values, Function::Sum).unwrap();
        world.close().unwrap();
        assert_eq!(values, [41.0; 1024]);
        assert_eq!(printed.join().unwrap(), "rank 1 of 2: the sum of all rank numbers is 41\n");
    });
}

#[test]
fn every_call_works_from_c() {
    let folder = tempdir().unwrap();
    assert_eq!(run(&mut Command::new(compile("tests/calls.c", &folder))), "passed\n");
}

#[test]
fn a_call_uses_only_its_own_blocks() {
    let folder = tempdir().unwrap();
    assert_eq!(run(&mut Command::new(compile("tests/memory.c", &folder))), "passed\n");
}

fn enumeration(name: &str, prefix: &str, values: impl Iterator<Item = (impl Display, u8)>) -> String {
    let lines: Vec<_> = values
        .map(|(name, value)| format!("    {prefix}_{} = {value},\n", name.to_string().to_uppercase()))
        .collect();
    format!("\ntypedef enum {{\n{}}} {name};", lines.concat())
}

fn source(path: &str) -> PathBuf {
    Path::new(PACKAGE).join(path)
}

/// Where cargo has put the libraries: beside this test.
fn libraries() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().into()
}

fn cluster(ranks: usize, transport: TransportKind, folder: &TempDir) -> (Cluster, PathBuf) {
    let (cluster, file) = (Cluster::local(ranks, transport).unwrap(), folder.path().join("cluster.toml"));
    fs::write(&file, cluster.to_toml()).unwrap();
    (cluster, file)
}

/// Builds a program against the shared library.
fn compile(path: &str, folder: &TempDir) -> PathBuf {
    let program = folder.path().join("program");
    run(Command::new("cc")
        .args(["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"])
        .args([Path::new("-I"), &source("include"), &source(path), Path::new("-o"), &program])
        .args(["-L", "-Wl,-rpath,"].map(|flag| format!("{flag}{}", libraries().display())))
        .arg("-laccl_peer_c"));
    program
}

/// Runs a command that must succeed, and returns what it printed.
fn run(command: &mut Command) -> String {
    // Cargo's search path may hold an older copy of the library.
    let output = command.env_remove("LD_LIBRARY_PATH").output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}
