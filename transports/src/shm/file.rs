//! The file behind a rank's shared memory. It has no name, so only a process that is handed its
//! descriptor can open it, and it is gone when the last of them ends.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::io::{Errno, retry_on_intr};

use super::limits;
use crate::process::Descriptor;

/// A signal undoes the `fallocate` that it interrupts, so each takes only this much.
const STEP: usize = 1 << 20;

/// A file in memory that cannot shrink. Touching a page that had been cut off would raise SIGBUS.
#[derive(Debug)]
pub struct File(Descriptor);

impl File {
    /// An empty file.
    pub fn create() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::open(|| Ok(rustix::fs::memfd_create("accl-peer memory", flags)?))?;
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// The file that another rank has sent.
    pub fn received(file: Descriptor) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("shared memory is not sealed"));
        }
        Ok(Self(file))
    }

    pub fn len(&self) -> io::Result<usize> {
        Ok(rustix::fs::fstat(self)?.st_size as usize)
    }

    /// Makes it at least `len` bytes long, which takes no memory. It grows in steps that double, so that
    /// its readers seldom map it anew.
    pub fn grow(&self, len: usize) -> io::Result<()> {
        if len <= self.len()? {
            return Ok(());
        }
        // The kernel would raise SIGXFSZ.
        let limit = limits::file_size();
        if len > limit {
            return Err(limits::file_too_large(len));
        }
        Ok(rustix::fs::ftruncate(self, len.next_power_of_two().min(limit) as u64)?)
    }

    /// Takes the memory for `range` now. That makes a shortage an error, and not a signal at first touch.
    pub fn commit(&self, range: Range<usize>) -> io::Result<()> {
        for start in range.clone().step_by(STEP) {
            let len = STEP.min(range.end - start) as u64;
            match retry_on_intr(|| rustix::fs::fallocate(self, FallocateFlags::KEEP_SIZE, start as u64, len))
            {
                Err(Errno::NOMEM | Errno::NOSPC) => {
                    let message = format!("this host has no memory for {} more shared bytes", range.len());
                    return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Gives back the memory of `range`, which becomes zeros in every process.
    pub fn discard(&self, range: Range<usize>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(retry_on_intr(|| rustix::fs::fallocate(self, flags, range.start as u64, range.len() as u64))?)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
