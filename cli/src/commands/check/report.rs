//! What `accl check` prints.

use std::fmt::Display;
use std::io::{self, Write};

use accl_peer::cluster::{Cluster, Fault, TransportKind};
use accl_peer::{Call, Refusal};
use accl_protocol::faults::{self, Risk};
use accl_protocol::roster::Roster;
use accl_protocol::schedule::{Algorithm, Plan};
use accl_protocol::simulator::{Finding, Pool, Proof, Simulation, Traffic, Unfit};

/// Longer lists of ranks or links are summarised.
const LISTED: usize = 16;
/// A call of up to this many steps times ranks also runs on networks with delays and small links.
const QUICK: usize = 1 << 18;

/// All that is known of one call.
pub struct Report {
    call: Call,
    algorithm: Algorithm,
    refusal: Option<Box<Refusal>>,
    risks: Vec<Risk>,
    run: Result<Result<Proof, Finding>, Unfit>,
    pools: Vec<Pool>,
    /// Whether the network drops what an FPGA does not read.
    lossy: bool,
    /// Whether the firmware still has F12.
    pools_deadlock: bool,
}

/// One thing to know about a call.
struct Remark {
    /// Its name in a table.
    name: String,
    text: String,
    /// The exit status that it leads to.
    status: u8,
}

/// Prints the settings, then one report in full or several as a table. Returns the exit status.
pub fn print(
    out: &mut impl Write,
    cluster: &Cluster,
    reports: impl ExactSizeIterator<Item = Report>,
) -> io::Result<u8> {
    settings(out, cluster)?;
    let (sweep, mut remarks) = (reports.len() > 1, Vec::<Remark>::new());
    if sweep {
        row(out, [&"count", &"algorithm", &"messages", &"buffers", &"remarks"])?;
    }
    for report in reports {
        let found = report.remarks();
        if sweep { report.row(out, &found) } else { report.details(out) }?;
        for mut remark in found {
            if sweep {
                remark.text = format!("first at count {}, {}", report.call.count, remark.text);
            }
            if remarks.iter().all(|earlier| earlier.name != remark.name) {
                remarks.push(remark);
            }
        }
    }
    writeln!(out)?;
    for Remark { text, status, .. } in &remarks {
        writeln!(out, "{}: {text}", ["note", "fails", "refused"][usize::from(*status)])?;
    }
    let status = remarks.iter().map(|remark| remark.status).max().unwrap_or(0);
    if status == 0 {
        writeln!(out, "ok: no certain fault and no deadlock, and every output is made of the right inputs")?;
    }
    Ok(status)
}

impl Report {
    /// Examines `call`, which must be valid, as made by `rank`.
    pub fn new(cluster: &Cluster, roster: &Roster, rank: usize, call: Call, seed: Option<u64>) -> Self {
        let simulation = Simulation::new(roster, rank, call);
        let prove = |simulation: &Simulation<'_>| match seed {
            None if simulation.steps() * roster.size() <= QUICK => simulation.prove(0, [1, 2]),
            _ => simulation.run(seed.unwrap_or(0)),
        };
        Self {
            call,
            algorithm: Plan::new(roster, rank, call).algorithm,
            refusal: faults::check(roster, rank, &call).err(),
            risks: faults::risks(roster, rank, &call, cluster.transport.is_emulator()),
            run: simulation.as_ref().map(prove).map_err(|unfit| *unfit),
            pools: simulation.as_ref().map(Simulation::pools).unwrap_or_default(),
            lossy: cluster.transport == TransportKind::Udp,
            pools_deadlock: !cluster.firmware.fixed_faults.contains(&Fault::F12),
        }
    }

    fn remarks(&self) -> Vec<Remark> {
        let mut remarks = Vec::new();
        let mut add = |name: &dyn Display, text: &dyn Display, status| {
            remarks.push(Remark { name: name.to_string(), text: text.to_string(), status });
        };
        if let Some(refusal) = &self.refusal {
            add(&format_args!("refused {}", refusal.fault), refusal, 2);
        }
        match &self.run {
            Ok(Ok(_)) => {}
            Ok(Err(finding)) => add(&"failed", finding, 1),
            Err(unfit) => add(&"not simulated", unfit, 2),
        }
        if let Some(pool) = self.pools.iter().find(|pool| self.pools_deadlock && pool.deadlocks()) {
            let Pool { rank, buffers, longest_receive: needed, .. } = pool;
            let text =
                format!("deadlock: one receive of FPGA rank {rank} needs {needed} of its {buffers} buffers");
            add(&"deadlock", &text, 1);
        } else if let Some(Pool { rank, buffers, peak, .. }) = self.pools.iter().find(|pool| pool.overflows())
        {
            let effect = match self.lossy {
                true => "UDP loses what it then cannot read",
                false => "it then reads from no rank until the call frees one",
            };
            let text = format!(
                "overflow: {peak} messages can wait for FPGA rank {rank}, which has {buffers} buffers; {effect}"
            );
            add(&"overflow", &text, self.lossy.into());
        }
        for risk in &self.risks {
            add(&format_args!("risk {}", risk.fault), &format_args!("risk of {risk}"), 0);
        }
        remarks
    }

    fn traffic(&self) -> Option<&[Traffic]> {
        Some(&self.run.as_ref().ok()?.as_ref().ok()?.traffic)
    }

    fn row(&self, out: &mut impl Write, remarks: &[Remark]) -> io::Result<()> {
        let number = |number: Option<usize>| number.map_or("-".into(), |number| number.to_string());
        let messages = number(self.traffic().map(|links| links.iter().map(|link| link.messages).sum()));
        let buffers = number(self.pools.iter().map(|pool| pool.peak).max());
        let names: Vec<&str> = remarks.iter().map(|remark| &*remark.name).collect();
        let names = if names.is_empty() { "ok".into() } else { names.join(", ") };
        row(out, [&self.call.count, &self.algorithm.to_string(), &messages, &buffers, &names])
    }

    fn details(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "call: {}\nalgorithm: {}", self.call, self.algorithm)?;
        if let Some(links) = self.traffic() {
            let (messages, bytes) = links
                .iter()
                .fold((0, 0), |(messages, bytes), link| (messages + link.messages, bytes + link.bytes));
            writeln!(
                out,
                "messages: {messages}, with {bytes} bytes of payload; links used: {}",
                links.len()
            )?;
            let line = |Traffic { from, to, messages, bytes, .. }: &Traffic| {
                format!("rank {from} to rank {to}: {messages}, with {bytes} bytes")
            };
            list(out, links, |link| (link.bytes, link.messages), line)?;
        }
        if !self.pools.is_empty() {
            writeln!(out, "receive buffers in use, at worst:")?;
            let line = |Pool { rank, buffers, peak, .. }: &Pool| format!("rank {rank}: {peak} of {buffers}");
            list(out, &self.pools, |pool| (pool.peak, 0), line)?;
        }
        Ok(())
    }
}

/// The cluster file that is in effect, with its ranks in a few lines.
fn settings(out: &mut impl Write, cluster: &Cluster) -> io::Result<()> {
    writeln!(out, "settings:")?;
    let file = cluster.to_toml();
    for line in file.lines().take_while(|line| *line != "[[rank]]").filter(|line| line.contains('=')) {
        writeln!(out, "  {line}")?;
    }
    writeln!(out, "ranks: {}, on the {} schedules", cluster.ranks.len(), cluster.roster().family())?;
    let runs = cluster.ranks.chunk_by(|a, b| (a.kind, a.max_segment_size) == (b.kind, b.max_segment_size));
    let mut first = 0;
    for run in runs.take(LISTED) {
        let last = first + run.len() - 1;
        let ranks = if last == first { format!("rank {first}") } else { format!("ranks {first} to {last}") };
        writeln!(out, "  {ranks}: {}, max_segment_size = {}", run[0].kind, run[0].max_segment_size)?;
        first = last + 1;
    }
    if first < cluster.ranks.len() {
        writeln!(out, "  and {} more", cluster.ranks.len() - first)?;
    }
    writeln!(out)
}

/// Every item, or of many only those with the most and the least `load`.
fn list<T>(
    out: &mut impl Write,
    items: &[T],
    load: impl Fn(&&T) -> (usize, usize),
    line: impl Fn(&T) -> String,
) -> io::Result<()> {
    match items.iter().rev().max_by_key(&load).zip(items.iter().min_by_key(&load)) {
        Some((most, least)) if items.len() > LISTED => {
            writeln!(out, "  most:  {}\n  least: {}", line(most), line(least))
        }
        _ => items.iter().try_for_each(|item| writeln!(out, "  {}", line(item))),
    }
}

fn row(
    out: &mut impl Write,
    [count, algorithm, messages, buffers, remarks]: [&dyn Display; 5],
) -> io::Result<()> {
    writeln!(out, "{count:>10}  {algorithm:<23}  {messages:>9}  {buffers:>7}  {remarks}")
}
