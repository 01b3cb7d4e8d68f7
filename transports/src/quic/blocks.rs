//! Memory that is shared with quinn and used again, since the allocator would return it to the kernel.

use bytes::BytesMut;

/// Blocks of one size. Each is free once quinn has let go of all that was split off it.
pub(super) struct Blocks {
    pub size: usize,
    used: Vec<BytesMut>,
}

impl Blocks {
    pub fn new(size: usize) -> Self {
        Self { size, used: Vec::new() }
    }

    /// A whole block, which is a new one only if none is free.
    pub fn take(&mut self) -> BytesMut {
        match self.used.iter_mut().rposition(|block| block.try_reclaim(self.size)) {
            Some(free) => self.used.remove(free),
            None => BytesMut::with_capacity(self.size),
        }
    }

    /// Takes back the empty remainder of a block.
    pub fn put(&mut self, block: BytesMut) {
        self.used.push(block);
    }

    /// A copy of `bytes`, which has a block to itself if it fills half of one.
    pub fn copy(&mut self, bytes: &[u8]) -> BytesMut {
        if bytes.len() < self.size / 2 {
            return bytes.into();
        }
        let mut block = self.take();
        block.extend_from_slice(bytes);
        let copy = block.split();
        self.put(block);
        copy
    }

    /// Whether every block that was put back is free.
    pub fn are_free(&mut self) -> bool {
        self.used.iter_mut().all(|block| block.try_reclaim(self.size))
    }
}
