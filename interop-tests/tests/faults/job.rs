//! The processes of one job, their hosts, and what their answers amount to.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, thread};

use accl_peer::cluster::{CredentialsFile, TransportKind};
use accl_testbed::{Host, Switch};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::rank;

/// The deadline of a wait that should end by itself, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The answer to an order that was carried out.
pub const DONE: &str = "done";

pub struct Job {
    /// By rank: its process, if that was started.
    ranks: Vec<Option<Process>>,
    pub transport: TransportKind,
    /// By rank: the number of its host. The last host has no rank.
    places: Vec<usize>,
    pub switch: Switch,
    pub folder: TempDir,
}

/// A process that runs [`rank::main`]. It is killed when this is dropped.
pub struct Process {
    child: Child,
    answers: Receiver<String>,
    log: PathBuf,
}

impl Job {
    /// Hosts for `size` ranks, and no process yet. Rank 2 of four has a host to itself.
    pub fn new(transport: TransportKind, size: usize) -> Self {
        let place = |rank: usize| match transport {
            TransportKind::Shm => 0,
            TransportKind::Auto if size <= 8 => rank.saturating_sub(1) % 4,
            _ => rank % 8,
        };
        let places: Vec<_> = (0..size).map(place).collect();
        let switch = Switch::new(places.iter().max().unwrap() + 2, 9000);
        let folder = tempfile::tempdir().unwrap();
        CredentialsFile::create(folder.path().join("credentials")).unwrap();
        Self { ranks: places.iter().map(|_| None).collect(), transport, places, switch, folder }
    }

    /// Ranks that have joined.
    pub fn joined(transport: TransportKind, size: usize) -> Self {
        let mut job = Self::new(transport, size);
        job.start(0..size, &job.cluster(PATIENCE));
        job.all_do("connect");
        job
    }

    pub fn place(&self, rank: usize) -> usize {
        self.places[rank]
    }

    pub fn host(&self, rank: usize) -> &Host {
        &self.switch.hosts[self.places[rank]]
    }

    /// A host on the same network that is not in the cluster.
    pub fn outside(&self) -> &Host {
        self.switch.hosts.last().unwrap()
    }

    pub fn address(&self, rank: usize) -> SocketAddr {
        let ip = if self.transport == TransportKind::Shm { Ipv4Addr::LOCALHOST } else { self.host(rank).ip };
        (ip, 5000 + rank as u16).into()
    }

    /// The text of the cluster file.
    pub fn cluster(&self, timeout: Duration) -> String {
        let entry = |rank| format!("[[rank]]\nkind = \"cpu\"\naddress = \"{}\"\n", self.address(rank));
        let entries: String = (0..self.ranks.len()).map(entry).collect();
        format!("transport = \"{}\"\ntimeout = \"{}ms\"\n{entries}", self.transport, timeout.as_millis())
    }

    /// Starts `ranks`, and waits until they listen.
    pub fn start(&mut self, ranks: impl IntoIterator<Item = usize>, cluster: &str) {
        for rank in ranks {
            self.ranks[rank] = Some(self.spawn(self.host(rank), rank, cluster));
        }
    }

    /// Starts a process on `host` that takes itself for `rank`, and waits until it listens.
    pub fn spawn(&self, host: &Host, rank: usize, cluster: &str) -> Process {
        let name = self.folder.path().join(format!("{}-{rank}", host.ip));
        let [file, log] = ["toml", "log"].map(|extension| name.with_added_extension(extension));
        fs::write(&file, cluster).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(rank::VARIABLE, "1").env("ACCL_CLUSTER", file).env("ACCL_RANK", rank.to_string());
        command
            .env("ACCL_RECORDS", self.folder.path())
            .env("ACCL_CREDENTIALS", self.folder.path().join("credentials"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
        let mut child = host.enter(|| command.spawn()).unwrap();
        let (lines, (sender, answers)) =
            (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let process = Process { child, answers, log };
        assert_eq!(process.answer(), DONE);
        process
    }

    pub fn rank(&self, rank: usize) -> &Process {
        self.ranks[rank].as_ref().expect("it was not started")
    }

    /// Gives `order` to each of `ranks`, and does not wait.
    pub fn order(&self, ranks: impl IntoIterator<Item = usize>, order: &str) {
        ranks.into_iter().for_each(|rank| self.rank(rank).order(order));
    }

    pub fn answers(&self, ranks: impl IntoIterator<Item = usize>) -> Vec<String> {
        ranks.into_iter().map(|rank| self.rank(rank).answer()).collect()
    }

    /// Has every rank carry out `order`, and returns their answers.
    pub fn all(&self, order: &str) -> Vec<String> {
        self.order(0..self.ranks.len(), order);
        self.answers(0..self.ranks.len())
    }

    #[track_caller]
    pub fn all_do(&self, order: &str) {
        right(&self.all(order));
    }
}

impl Process {
    pub fn order(&self, order: &str) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{order}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        // The long form of the soak is one order.
        let limit = if env::var_os("ACCL_SOAK_CALLS").is_some() { Duration::MAX } else { 2 * PATIENCE };
        let answer =
            self.answer_within(limit).unwrap_or_else(|| panic!("a rank gave no answer: {}", self.log()));
        if answer != DONE && env::var_os("ACCL_SHOW_ERRORS").is_some() {
            println!("{answer}");
        }
        answer
    }

    pub fn answer_within(&self, limit: Duration) -> Option<String> {
        self.answers.recv_timeout(limit).ok()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// One of its figures in `/proc/PID/status` that are in KiB, such as `VmHWM`.
    pub fn kibibytes(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The outcome in which every rank has checked its results, and found them right.
#[track_caller]
pub fn right(answers: &[String]) -> String {
    assert!(answers.iter().all(|answer| answer == DONE), "{answers:#?}");
    "right".into()
}

/// The kinds of error in `answers`. Each must hold one of `causes`.
#[track_caller]
pub fn errors(answers: &[String], causes: &[&str]) -> String {
    let named = |answer: &String| causes.iter().any(|cause| answer.contains(cause));
    assert!(answers.iter().all(named), "not all have one of {causes:?}: {answers:#?}");
    let kinds: BTreeSet<_> =
        answers.iter().map(|answer| format!("`{}`", answer.split(':').next().unwrap())).collect();
    Vec::from_iter(kinds).join(", ")
}
