//! The library's buffers, which stay registered for as long as they live.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use super::choice::shortage;
use super::ffi::{Device, Region};
use crate::shm::Registrar;

/// A shorter payload is copied, which costs less than waiting for the device to have read it.
const MIN_BYTES: usize = 16 << 10;

pub(super) struct Shared {
    device: Arc<Device>,
    /// By its start: each buffer's length and registration.
    regions: Mutex<BTreeMap<usize, (usize, Region)>>,
}

impl Shared {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, regions: Mutex::default() }
    }

    /// The key for sending `bytes` from where they are, if that is possible and pays.
    #[inline]
    pub fn lkey(&self, bytes: &[u8]) -> Option<u32> {
        let (regions, at) = ((bytes.len() >= MIN_BYTES).then(|| self.regions())?, bytes.as_ptr().addr());
        let (start, (len, region)) = regions.range(..=at).next_back()?;
        (at + bytes.len() <= start + len).then(|| region.lkey())
    }

    fn regions(&self) -> MutexGuard<'_, BTreeMap<usize, (usize, Region)>> {
        self.regions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Registrar for Shared {
    fn register(&self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() >= MIN_BYTES {
            let region = Region::readable(&self.device, bytes)
                .map_err(|error| shortage(&format!("a buffer of {} bytes", bytes.len()), error))?;
            self.regions().insert(bytes.as_ptr().addr(), (bytes.len(), region));
        }
        Ok(())
    }

    fn deregister(&self, bytes: &[u8]) {
        self.regions().remove(&bytes.as_ptr().addr());
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shared").field("gid", &self.device.gid).finish_non_exhaustive()
    }
}
