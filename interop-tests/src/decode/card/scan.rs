//! The ARP scans that show a VNx card's set-up. Its host scans the /24 twice, and then calls `initialize()`.

use std::net::Ipv4Addr;
use std::time::Duration;

use crate::decode::report::Moment;

/// So many requests for rising addresses are a scan. The second passes over the hosts that it knows.
const REQUESTS: u32 = 32;

/// Without MPI, a host sleeps for 3 s between its scans (`netutils:183-187`).
const PAUSE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Scan {
    target: Option<Ipv4Addr>,
    rising: u32,
    scans: u64,
    /// The last request of a scan.
    last: Moment,
}

impl Scan {
    pub fn has_scanned(&self) -> bool {
        self.scans > 0
    }

    /// Takes a request. If it is part of a scan, this says whether all since the last run was of one set-up.
    pub fn ask(&mut self, target: Ipv4Addr, now: Moment) -> Option<bool> {
        let rises =
            self.target.is_some_and(|last| last < target && last.octets()[..3] == target.octets()[..3]);
        self.rising = if rises { self.rising + 1 } else { 1 };
        self.target = Some(target);
        if self.rising < REQUESTS {
            return None;
        }
        let is_second = self.scans % 2 == 1 && now.since(self.last) < PAUSE;
        let is_same_set_up = self.rising > REQUESTS || self.scans == 0 || is_second;
        self.scans += u64::from(self.rising == REQUESTS);
        self.last = now;
        Some(is_same_set_up)
    }
}
