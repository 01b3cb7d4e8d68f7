//! Learning with one system call which of many links have no input.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use accl_protocol::Node;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::FEW;
use super::standing::new_epoll;
use crate::process::Descriptor;

/// With this many sockets readable, all count as readable.
const EVENTS: usize = 256;

/// Which sockets were empty at the last [`survey`](Self::survey). With few links it knows of none, since
/// trying each then costs less than what a place in an epoll set adds to every packet.
#[derive(Default)]
pub(crate) struct Quiet {
    epoll: Option<Descriptor>,
    /// By node.
    quiet: Vec<bool>,
}

impl Quiet {
    /// For these sockets, each with its node.
    pub fn new<'a>(sockets: impl Iterator<Item = (Node, BorrowedFd<'a>)>) -> io::Result<Self> {
        let sockets = Vec::from_iter(sockets);
        if sockets.len() <= FEW {
            return Ok(Self::default());
        }
        let epoll = new_epoll()?;
        for &(node, socket) in &sockets {
            epoll::add(&epoll, socket, EventData::new_u64(node as u64), EventFlags::IN)?;
        }
        let nodes = sockets.iter().map(|(node, _)| node + 1).max().unwrap_or(0);
        Ok(Self { epoll: Some(epoll), quiet: vec![false; nodes] })
    }

    /// Asks the kernel.
    pub fn survey(&mut self) {
        let Some(epoll) = &self.epoll else { return };
        let mut space = [MaybeUninit::uninit(); EVENTS];
        let Ok((events, [_, ..])) = epoll::wait(epoll, &mut space, Some(&Timespec::default())) else {
            return self.quiet.fill(false);
        };
        self.quiet.fill(true);
        for event in events {
            self.quiet[event.data.u64() as usize] = false;
        }
    }

    /// Whether the socket of `node` was empty at the last survey.
    pub fn was(&self, node: Node) -> bool {
        self.quiet.get(node) == Some(&true)
    }

    /// The same, but true only once for each survey: a caller that asks again is waiting for that node.
    #[inline]
    pub fn take(&mut self, node: Node) -> bool {
        self.quiet.get_mut(node).is_some_and(std::mem::take)
    }
}
