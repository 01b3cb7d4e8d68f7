//! The number that names a communicator to CPU ranks (X1).

use crate::roster::Roster;

/// How far apart the contexts of consecutive generations are.
pub(crate) const STEP: u64 = 8;

// FNV-1a, which the wire fixes, so it must not follow a library's or Rust's version.
const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// Where a communicator comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It is the world, or a subset or duplicate of the world.
    World,
    /// It is a subset or duplicate of the communicator with this context.
    Subset(u64),
    /// It is a part of the communicator with this context.
    Split(u64),
}

/// The communicators that have one origin and one list of members, and differ only in generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lineage(u64);

impl Lineage {
    /// That of the members of `roster`.
    pub fn new(origin: Origin, roster: &Roster) -> Self {
        let origin = match origin {
            Origin::World => [None, Some(0)],
            Origin::Subset(parent) => [Some(parent), Some(1)],
            Origin::Split(parent) => [Some(parent), Some(2)],
        };
        let members = roster.seats().iter().map(|seat| seat.node as u64);
        let bytes = members.chain(origin.into_iter().flatten()).flat_map(u64::to_le_bytes);
        Self(bytes.fold(FNV_BASIS, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME)))
    }

    /// The context of one of them. It is never 0, and its two lowest bits are left for the channel.
    pub fn context(self, generation: u64) -> u64 {
        self.0.wrapping_add(generation).wrapping_mul(STEP) | 4
    }
}
