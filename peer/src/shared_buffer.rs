//! Buffers from the library.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use accl_protocol::element::Element;
use accl_transports::shm::{Arena, ArenaBytes};

use crate::Result;

/// A slice that the ranks on this host read in place, so that a call sends it without a copy.
///
/// [`Communicator::shared_buffer`](crate::Communicator::shared_buffer) makes one. It is used like
/// any other slice, whole or in part, and ranks may mix the two kinds in one call. Other ranks never
/// write to it, and read it only during this rank's calls, so a send from it ends only when the
/// receiver has taken the data.
///
/// A forked child may read, write and drop one that it inherits, with no effect on its parent's. Until it
/// writes to a page, it may see what the parent writes there later, since this is shared memory. A
/// program that forks to take a snapshot must copy the buffer first.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// use accl_peer::Function;
///
/// let mut ones = world.shared_buffer::<f32>(1024)?;
/// ones.fill(1.0);
/// let mut sums = vec![0.0f32; 512];
/// world.allreduce(&ones[..512], &mut sums, Function::Sum)?;
/// assert_eq!(sums[0], world.size() as f32);
/// # Ok::<(), accl_peer::Error>(())
/// ```
pub struct SharedBuffer<T> {
    bytes: ArenaBytes,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    pub(crate) fn new(arena: &Arc<Arena>, len: usize) -> Result<Self> {
        Ok(Self { bytes: arena.allocate(len.saturating_mul(size_of::<T>()))?, element: PhantomData })
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes)
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes)
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
