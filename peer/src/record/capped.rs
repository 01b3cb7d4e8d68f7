//! Writing a file with no risk of SIGXFSZ.

use std::io::{self, Write};

use rustix::process::{Resource, getrlimit};

/// A new file that fails where it would pass the process's limit on file size.
pub(super) struct Capped<W> {
    file: W,
    written: u64,
    limit: u64,
}

impl<W> Capped<W> {
    pub fn new(file: W) -> Self {
        Self { file, written: 0, limit: getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX) }
    }
}

impl<W: Write> Write for Capped<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.written + bytes.len() as u64 > self.limit {
            let message =
                format!("it exceeds the file size limit of {} bytes; raise `ulimit -f`", self.limit);
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        let len = self.file.write(bytes)?;
        self.written += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
