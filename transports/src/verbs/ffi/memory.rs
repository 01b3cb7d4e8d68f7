//! Registered memory, with a type for each thing that the device may do to it.
//!
//! No slice is made of bytes that the device may write meanwhile.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rdma_mummy_sys::*;

use super::{Device, Owned, Queues, Received, check};
use crate::shm::{Arena, ArenaBytes};

/// Memory that the device knows.
pub struct Region {
    region: Owned<ibv_mr>,
    _device: Arc<Device>,
}

/// Bytes of a [`Region`], as a request to send names them.
pub struct Piece(pub(super) ibv_sge);

/// Memory that the device only reads.
pub struct SendBuffers(Memory);

/// The buffers of one receive queue, which the device fills in turn. Each is the device's from when
/// it is posted until its completion.
pub struct ReceiveBuffers {
    memory: Memory,
    /// The bytes in each.
    size: usize,
    count: usize,
    /// The id of its requests, and the number of its queue pair.
    id: u64,
    queue_pair: u32,
    /// The oldest of those that have been filled and not posted again, and how many they are.
    oldest: usize,
    filled: usize,
}

/// Memory that a peer can write to at any time, and that is therefore only copied from.
pub struct RemoteMemory(Memory);

/// A region with bytes of its own.
struct Memory {
    /// First, so that the device lets go of the bytes before they are freed.
    region: Region,
    start: NonNull<[u8]>,
    _bytes: ArenaBytes,
}

// SAFETY: the pointer is to `_bytes`, which belong to no thread.
unsafe impl Send for Memory {}

impl Region {
    /// Lets the device read `bytes`. It holds on to their pages, so it can do no harm if they are freed.
    pub fn readable(device: &Arc<Device>, bytes: &[u8]) -> io::Result<Self> {
        // SAFETY: it allows no writing.
        unsafe { Self::new(device, NonNull::from_ref(bytes), None, ibv_access_flags(0)) }
    }

    /// The key under which requests name it.
    pub fn lkey(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).lkey }
    }

    /// Registers `bytes` under a made-up `address`, or under their own.
    ///
    /// # Safety
    ///
    /// If `access` allows writing, the bytes outlive the region, and no slice of them lives while the device can write.
    unsafe fn new(
        device: &Arc<Device>,
        bytes: NonNull<[u8]>,
        address: Option<u64>,
        access: ibv_access_flags,
    ) -> io::Result<Self> {
        let address = address.unwrap_or(bytes.addr().get() as u64);
        // SAFETY: the kernel checks the range, and the rest is the caller's promise.
        let region = unsafe {
            let start = bytes.as_ptr().cast();
            Owned::new(
                ibv_reg_mr_iova(device.domain.get(), start, bytes.len(), address, access.0 as i32),
                ibv_dereg_mr,
            )
        }?;
        Ok(Self { region, _device: device.clone() })
    }
}

impl Piece {
    /// The device checks that `bytes` are in the region of `lkey`.
    pub fn new(bytes: &[u8], lkey: u32) -> Self {
        Self(entry(NonNull::from_ref(bytes), lkey))
    }
}

impl SendBuffers {
    pub fn new(device: &Arc<Device>, arena: &Arc<Arena>, len: usize) -> io::Result<Self> {
        Memory::new(device, arena, len, None, ibv_access_flags(0)).map(Self)
    }

    pub fn len(&self) -> usize {
        self.0.start.len()
    }

    /// Bytes to fill. If a request still names them, it sends what it finds there.
    #[inline]
    pub fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the device cannot write to them, and `&mut self` shows that there is no other slice.
        unsafe { self.0.part(range).as_mut() }
    }

    /// Bytes for a request, which the device reads until its completion.
    #[inline]
    pub fn piece(&self, range: Range<usize>) -> Piece {
        Piece(entry(self.0.part(range), self.0.region.lkey()))
    }
}

impl ReceiveBuffers {
    /// Posts `count` buffers of `size` bytes. It panics if `queues` has had buffers before.
    pub fn new(
        queues: &mut Queues,
        arena: &Arc<Arena>,
        id: u64,
        count: usize,
        size: usize,
    ) -> io::Result<Self> {
        assert!(
            !std::mem::replace(&mut queues.has_buffers, true),
            "completions would be of either's buffers"
        );
        let memory =
            Memory::new(&queues.device, arena, count * size, None, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)?;
        let mut buffers =
            Self { memory, size, count, id, queue_pair: queues.number(), oldest: 0, filled: count };
        while buffers.filled > 0 {
            buffers.post_oldest(queues)?;
        }
        Ok(buffers)
    }

    /// Takes back the buffer that the device has filled, and returns where its bytes are.
    #[inline]
    pub fn complete(&mut self, received: Received) -> Range<usize> {
        assert!(
            received.queue_pair == self.queue_pair && self.filled < self.count && received.len <= self.size
        );
        let start = (self.oldest + self.filled) % self.count * self.size;
        self.filled += 1;
        start..start + received.len
    }

    /// Bytes of one buffer. It panics if that is the device's.
    #[inline]
    pub fn get(&self, range: Range<usize>) -> &[u8] {
        let index = range.start / self.size;
        let age = if index >= self.oldest { index - self.oldest } else { index + self.count - self.oldest };
        assert!(age < self.filled && range.end <= (index + 1) * self.size, "the device may be writing there");
        // SAFETY: a queue's receives complete in order, so this one has, and posting it again takes `&mut self`.
        unsafe { self.memory.part(range).as_ref() }
    }

    /// Gives the oldest filled buffer back to the device.
    #[inline]
    pub fn post_oldest(&mut self, queues: &Queues) -> io::Result<()> {
        assert!(self.filled > 0 && queues.number() == self.queue_pair);
        let start = self.oldest * self.size;
        let mut piece = entry(self.memory.part(start..start + self.size), self.memory.region.lkey());
        let mut request = ibv_recv_wr { wr_id: self.id, next: null_mut(), sg_list: &mut piece, num_sge: 1 };
        // SAFETY: the call copies the request, and `get` refuses the buffer until its completion.
        check(unsafe { ibv_post_recv(queues.pair.get(), &mut request, &mut null_mut()) })?;
        self.oldest = (self.oldest + 1) % self.count;
        self.filled -= 1;
        Ok(())
    }
}

impl RemoteMemory {
    /// `len` bytes that peers write to under the made-up `address`.
    pub fn new(device: &Arc<Device>, arena: &Arc<Arena>, len: usize, address: u64) -> io::Result<Self> {
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        Memory::new(device, arena, len, Some(address), access).map(Self)
    }

    pub fn len(&self) -> usize {
        self.0.start.len()
    }

    /// The key under which peers write to it.
    pub fn rkey(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.0.region.region.get()).rkey }
    }

    /// Fills `into` from `start` on. A peer that writes there meanwhile garbles only its own data.
    #[inline]
    pub fn copy(&self, start: usize, into: &mut [u8]) {
        let from = self.0.part(start..start + into.len());
        // SAFETY: it is in bounds, nothing lends these bytes out, and any value of a byte is valid.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(from.as_ptr().cast(), into.len()) };
    }
}

impl Memory {
    fn new(
        device: &Arc<Device>,
        arena: &Arc<Arena>,
        len: usize,
        address: Option<u64>,
        access: ibv_access_flags,
    ) -> io::Result<Self> {
        let mut bytes = arena.allocate(len)?;
        let start = NonNull::from_mut(&mut *bytes);
        // SAFETY: the bytes are dropped after the region, and are reached only through `part`.
        let region = unsafe { Region::new(device, start, address, access) }?;
        Ok(Self { region, start, _bytes: bytes })
    }

    #[inline]
    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.start.len());
        // SAFETY: it is in bounds.
        NonNull::slice_from_raw_parts(unsafe { self.start.cast::<u8>().add(range.start) }, range.len())
    }
}

#[inline]
fn entry(bytes: NonNull<[u8]>, lkey: u32) -> ibv_sge {
    let length = bytes.len().try_into().expect("a request holds at most 1 GiB");
    ibv_sge { addr: bytes.addr().get() as u64, length, lkey }
}
