//! The conformance suite, with each card behind an agent.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use accl_card::{Build, CardHost, Network, SessionTable};
use accl_interop::agent::{self, Backer, Setup};
use accl_interop::conform::{self, Options, Target, Verdict};
use accl_interop::host::{self, CpuHost, Device, Host, HostError};
use accl_peer::cluster::{Cluster, RankKind};

use crate::firmware;
use crate::job::{Job, TIMEOUT};

pub fn two_ranks_pass(build: Build) {
    pass(build, "fc", 300);
}

pub fn three_ranks_pass(build: Build) {
    pass(build, "fcf", 500);
}

/// Runs every case that the seats can hold. The suite has a barrier after `initialize()`, so nothing settles.
fn pass(build: Build, seats: &str, least: usize) {
    let job = Job::new(build, seats, "settle = '0s'\nlinger = '0s'");
    let cards = job.ranks(RankKind::Fpga);
    let Job { network, cluster } = job;
    let network = Arc::new(network);
    let cases = Vec::from_iter(conform::cases().into_iter().filter(|case| case.ranks() <= seats.len()));
    let options = Options { deadline: TIMEOUT, start_timeout: TIMEOUT, jobs: 1, record: None };
    let finished = AtomicBool::new(false);
    let report = network.host.enter_unprivileged(|| {
        thread::scope(|scope| {
            let mut agents = BTreeMap::new();
            for rank in cards {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                agents.insert(rank, listener.local_addr().unwrap());
                let mut backer = CardRank { network: &network, cluster: &cluster, rank, host: None };
                let finished = &finished;
                scope.spawn(move || {
                    for socket in listener.incoming().take_while(|_| !finished.load(Ordering::Acquire)) {
                        agent::serve(&socket.unwrap(), &mut backer, TIMEOUT).unwrap();
                    }
                });
            }
            let target = Target::Cluster { cluster: Box::new(cluster.clone()), agents: agents.clone() };
            let report = conform::run(&target, &cases, &options, &|_| {});
            finished.store(true, Ordering::Release);
            agents.values().for_each(|agent| drop(TcpStream::connect(agent)));
            report
        })
    });
    let report = report.unwrap();
    let failures =
        Vec::from_iter(report.results.iter().filter(|result| matches!(result.verdict, Verdict::Fail(_))));
    assert!(failures.is_empty(), "{} cases failed, as {:#?}", failures.len(), failures[0]);
    assert!(report.tally.pass >= least, "{:?}", report.tally);
}

/// Starts a card afresh for each session of its agent.
struct CardRank<'a> {
    network: &'a Arc<Network>,
    cluster: &'a Cluster,
    rank: usize,
    host: Option<CardHost<'a>>,
}

impl Backer for CardRank<'_> {
    fn setup(&mut self, _: &Setup) -> host::Result<Device> {
        self.host = Some(CardHost::boot(self.network, self.rank, TIMEOUT));
        Ok(Device::Software)
    }

    fn connect(&mut self) -> host::Result<Box<dyn Host>> {
        let mut host = self.host.take().ok_or(HostError::failed("`setup` must come first"))?;
        host.connect(SessionTable::True).map_err(HostError::failed)?;
        host.initialize(self.cluster.firmware.rx_buffer_count, self.cluster.firmware.rx_buffer_size);
        let world = firmware::start(self.network, &host, self.cluster).map_err(HostError::failed)?;
        Ok(Box::new(CpuHost::new(world)))
    }
}
