//! Naming a rank's communicators (X1), adding them and removing them.

use std::collections::HashMap;
use std::sync::Arc;

use accl_protocol::Rank;
use accl_protocol::context::{Lineage, Origin};
use accl_protocol::group::Group;
use accl_protocol::roster::Roster;

use super::order::Order;
use super::{Comm, Core, comm};

/// How a communicator is made. A parent is given by its index.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Constructor {
    World,
    /// With no message, so each rank counts the generation unless the program states it.
    Subset {
        parent: usize,
        generation: Option<u64>,
    },
    /// By a collective, in which the ranks agreed on the generation.
    Split {
        parent: usize,
        generation: u64,
    },
}

/// What a communicator counts of those that are made from it.
#[derive(Default)]
pub(super) struct Children {
    is_world: bool,
    subsets: HashMap<Lineage, u64>,
    splits: u64,
}

impl Core {
    /// Adds a communicator with one user, and returns its index.
    pub fn add(&mut self, roster: Arc<Roster>, rank: Rank, constructor: Constructor) -> usize {
        let mut children = Children::default();
        let (context, is_unique) = match constructor {
            Constructor::World => {
                let lineage = Lineage::new(Origin::World, &roster);
                children = Children { is_world: true, subsets: [(lineage, 1)].into(), splits: 0 };
                (lineage.context(0), true)
            }
            Constructor::Subset { parent, generation } => {
                let parent = comm(&mut self.comms, parent);
                (parent.name_subset(&roster, generation), parent.is_unique && generation.is_none())
            }
            Constructor::Split { parent, generation } => {
                let parent = comm(&mut self.comms, parent);
                let lineage = Lineage::new(Origin::Split(parent.group.context()), &roster);
                (lineage.context(generation), parent.is_unique)
            }
        };
        if !is_unique {
            self.endpoint.reuse(context);
        }
        let order = Order::new(&roster);
        let mut group = Group::with_context(roster, rank, context);
        if group.roster().has_fpga() {
            for other in self.comms.iter_mut().flatten() {
                group.overlap(&mut other.group);
            }
        }
        let index = self.vacant.pop().unwrap_or(self.comms.len());
        if index == self.comms.len() {
            self.comms.push(None);
        }
        self.comms[index] = Some(Comm {
            group,
            order,
            poison: None,
            refusal: None,
            users: 1,
            next_source: 0,
            collectives: 0,
            told: [None; 2],
            is_unique,
            children,
        });
        index
    }

    /// Counts a split of a communicator, and returns how many came before.
    pub fn count_split(&mut self, index: usize) -> u64 {
        let children = &mut comm(&mut self.comms, index).children;
        children.splits += 1;
        children.splits - 1
    }

    /// Drops one user of a communicator.
    #[inline]
    pub fn release(&mut self, index: usize) {
        let comm = comm(&mut self.comms, index);
        comm.users -= 1;
        if comm.users == 0 {
            self.remove(index);
        }
    }

    #[cold]
    fn remove(&mut self, index: usize) {
        let Some(comm) = self.comms[index].take() else { return };
        self.vacant.push(index);
        self.endpoint.free(&comm.group);
        self.notices.forget(&comm.group);
        self.recorder.note_dropped(comm.summary());
    }
}

impl Comm {
    /// Counts a subset with the members of `roster`, and returns its context.
    fn name_subset(&mut self, roster: &Roster, stated: Option<u64>) -> u64 {
        let origin =
            if self.children.is_world { Origin::World } else { Origin::Subset(self.group.context()) };
        let lineage = Lineage::new(origin, roster);
        let counted = self.children.subsets.entry(lineage).or_default();
        let generation = stated.unwrap_or(*counted);
        *counted += 1;
        lineage.context(generation)
    }
}
