//! The layout of a rank's file: its alarm, a ring to each rank of the host, its pool, and its arena.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::param::page_size;

use super::file::File;
use super::memory::{Atomics, Exclusive};
use super::pool::{Geometry, Pool};
use super::{Arena, limits, ring};

/// How many runs may be on their way to one peer.
pub const SLOTS: usize = 64;

/// The pool takes at most this part of a limited address space.
const POOL_PARTS: usize = 16;

pub type Ring = ring::Ring<AtomicU64, SLOTS>;
pub type Alarm = ring::Alarm<AtomicU64>;

/// All that this rank sends from.
pub struct Segment {
    pub file: Arc<File>,
    pub alarm: Atomics<Alarm>,
    /// By seat.
    pub rings: Atomics<Ring>,
    pub pool: Pool,
    pub arena: Arc<Arena>,
}

impl Segment {
    /// The memory of a rank on a host with `seats` ranks.
    pub fn create(seats: usize) -> io::Result<Self> {
        let pool_start = ring_offset(seats).next_multiple_of(page_size());
        // The other half is left for buffers.
        let room = limits::file_size().saturating_sub(pool_start) / 2;
        let geometry = Geometry::within(seats, room.min(limits::address_space() / POOL_PARTS));
        let pool_end = pool_start + geometry.bytes();

        let file = Arc::new(File::create()?);
        file.grow(pool_end)?;
        file.commit(0..pool_start)?;
        // SAFETY: the file is new, and these are four parts of it that do not overlap.
        let (alarm, rings, blocks, arena) = unsafe {
            (
                Atomics::map(&file, 0, 1)?,
                Atomics::map(&file, ring_offset(0), seats)?,
                Exclusive::map(&file, pool_start..pool_end)?,
                Arena::after(file.clone(), pool_end.next_multiple_of(page_size())),
            )
        };
        let pool = Pool::new(geometry, file.clone(), pool_start, blocks.hide_from_children()?)?;
        Ok(Self { file, alarm, rings, pool, arena })
    }
}

/// A neighbour's alarm, and its ring to the rank in `seat`.
pub fn map_neighbour(file: &File, seat: usize) -> io::Result<(Atomics<Alarm>, Atomics<Ring>)> {
    // SAFETY: the neighbour has counted the same seats, so its pool starts after these.
    unsafe { Ok((Atomics::map(file, 0, 1)?, Atomics::map(file, ring_offset(seat), 1)?)) }
}

const fn ring_offset(seat: usize) -> usize {
    size_of::<Alarm>() + seat * size_of::<Ring>()
}
