//! Free loopback ports for ranks that have yet to start.
//!
//! A port that is free now may be taken by the time a rank binds it. Staying below the ephemeral
//! range keeps the kernel from taking it. Other jobs are kept off by claims: each block of ports
//! has a name in the abstract socket namespace, which one process holds and which dies with it.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::io;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use accl_transports::process::{Descriptor, Mutex, Origin};

use super::ClusterError;

/// Reserves `runs` runs of `length` consecutive ports, and returns the first port of each.
pub(super) fn reserve(runs: usize, length: usize) -> Result<Vec<u16>, ClusterError> {
    static CLAIMS: Mutex<Option<Claims>> = Mutex::new(None);
    let mut slot = CLAIMS.lock();
    // A forked child makes claims of its own.
    std::mem::forget(slot.take_if(|claims| claims.origin.is_inherited()));
    let claims =
        slot.get_or_insert_with(|| Claims { next: None, held: VecDeque::new(), origin: Origin::here() });
    claims.reserve(runs, length).map_err(|error| {
        ClusterError::new(format!("cannot find {} free loopback ports: {error}", runs * length))
    })
}

const BLOCK: u16 = 32;
/// How many blocks of earlier reservations a process holds on to. Each costs a file descriptor.
const KEPT_BLOCKS: usize = 128;
/// Above most services and upstream's default ports, and below Linux's default ephemeral range.
const PORTS: Range<u16> = 10240..32768;

struct Claims {
    /// Where the last search stopped.
    next: Option<u16>,
    /// Block numbers with their claims, oldest first.
    held: VecDeque<(u16, Descriptor<UnixDatagram>)>,
    origin: Origin,
}

impl Claims {
    fn reserve(&mut self, runs: usize, length: usize) -> io::Result<Vec<u16>> {
        self.held.drain(..self.held.len().saturating_sub(KEPT_BLOCKS));
        let earlier = self.held.len();
        let (range, busy) = (below_ephemeral_ports(), ports_in_use());
        // Jobs start at different blocks, so that one does not meet the closing sockets of the last.
        let scattered = range.start + (std::process::id() as usize * usize::from(BLOCK) % range.len()) as u16;
        let first = self.next.filter(|port| range.contains(port)).unwrap_or(scattered);
        let (mut starts, mut run, mut owned) = (Vec::new(), 0..0, false);
        for port in (first..range.end).chain(range.start..first) {
            if port == first || port.is_multiple_of(BLOCK) {
                let resumed = port == first && self.held.back().is_some_and(|held| held.0 == port / BLOCK);
                owned = resumed || self.claim(port / BLOCK)?;
            }
            if !owned || busy.contains(&port) {
                continue;
            }
            run = if run.end == port { run.start..port + 1 } else { port..port + 1 };
            if run.len() == length {
                starts.push(std::mem::take(&mut run).start);
            }
            if starts.len() == runs {
                self.next = Some(port + 1);
                return Ok(starts);
            }
        }
        self.held.truncate(earlier);
        Err(io::Error::other(format!("too few are free from {} to {}", range.start, range.end - 1)))
    }

    /// Claims a block, unless it is claimed already.
    fn claim(&mut self, block: u16) -> io::Result<bool> {
        let name = SocketAddr::from_abstract_name(format!("accl-peer/ports/{}", block * BLOCK))?;
        match Descriptor::open(|| UnixDatagram::bind_addr(&name)) {
            Ok(socket) => self.held.push_back((block, socket)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

/// The part of [`PORTS`] that the kernel never hands out, or all of it if that leaves too few.
fn below_ephemeral_ports() -> Range<u16> {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    match setting.split_whitespace().next().and_then(|low| low.parse::<u16>().ok()) {
        Some(low) if low >= PORTS.start + 1024 => PORTS.start..low.min(PORTS.end),
        _ => PORTS,
    }
}

/// Asks the kernel's tables, because a trial socket would live on in a child that another thread
/// is starting, and keep the port from its rank.
fn ports_in_use() -> HashSet<u16> {
    let local_port =
        |row: &str| u16::from_str_radix(row.split_whitespace().nth(1)?.split_once(':')?.1, 16).ok();
    let mut ports = HashSet::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        // A kernel without IPv6 lacks two of the tables.
        let rows = fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
        ports.extend(rows.lines().filter_map(local_port));
    }
    ports
}
