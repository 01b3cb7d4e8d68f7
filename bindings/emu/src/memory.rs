//! Device and host memory (Z7). Only the pages that have been written exist.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

/// The addresses of each memory. Upstream's driver never uses one twice.
const SPACE: u64 = 64 << 30;
/// The driver gives a buffer's size in 32 bits.
const MAX_BUFFER: usize = u32::MAX as usize;
const PAGE: usize = 4096;

/// A run of bytes in one of the two memories.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub host: bool,
    pub addr: u64,
    pub len: usize,
}

/// Both memories.
#[derive(Default)]
pub struct Memory {
    /// By `host` and page number.
    pages: HashMap<(bool, u64), Box<[u8; PAGE]>>,
    /// By `host`: where the allocated part ends.
    ends: [u64; 2],
}

impl Memory {
    /// Makes the memory reach to the end of `span`.
    pub fn allocate(&mut self, span: Span) -> Result<(), String> {
        let end = &mut self.ends[usize::from(span.host)];
        *end = span.end()?.max(*end);
        Ok(())
    }

    /// Checks that `span` has been allocated.
    pub fn check(&self, span: Span) -> Result<(), String> {
        let end = self.ends[usize::from(span.host)];
        if span.end()? > end && span.len > 0 {
            return Err(format!("{span} pass the end of what was allocated, {end:#x}"));
        }
        Ok(())
    }

    /// The bytes of a span that has passed [`check`](Self::check).
    pub fn read(&self, span: Span) -> Vec<u8> {
        let mut bytes = vec![0; span.len];
        for (page, within, part) in span.pages() {
            if let Some(page) = self.pages.get(&(span.host, page)) {
                bytes[part].copy_from_slice(&page[within]);
            }
        }
        bytes
    }

    /// Fills a span that has been allocated with `bytes`, which are as long.
    pub fn write(&mut self, span: Span, bytes: &[u8]) {
        for (page, within, part) in span.pages() {
            let (key, part) = ((span.host, page), &bytes[part]);
            // The driver clears its receive and spare buffers, which nothing here uses.
            if self.pages.contains_key(&key) || part.iter().any(|&byte| byte != 0) {
                self.pages.entry(key).or_insert_with(|| Box::new([0; PAGE]))[within].copy_from_slice(part);
            }
        }
    }
}

impl Span {
    fn end(self) -> Result<u64, String> {
        match self.addr.checked_add(self.len as u64) {
            _ if self.len > MAX_BUFFER => Err(format!("{self} are more than a buffer holds, {MAX_BUFFER}")),
            Some(end) if end <= SPACE => Ok(end),
            _ => Err(format!("{self} pass the last address, {:#x}", SPACE - 1)),
        }
    }

    /// Each page's number, the part of it that the span covers, and which part of the span that is.
    fn pages(self) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let addr = self.addr + done as u64;
            let offset = (addr % PAGE as u64) as usize;
            let len = (PAGE - offset).min(self.len - done);
            done += len;
            (len > 0).then(|| (addr / PAGE as u64, offset..offset + len, done - len..done))
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = if self.host { "host" } else { "device" };
        write!(f, "{} bytes at {:#x} of {memory} memory", self.len, self.addr)
    }
}
