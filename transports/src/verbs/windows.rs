//! Where an offered window is in the memory that a peer can write to (Q15).

use std::ops::Range;

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{LinkError, Window};

/// The made-up address of that memory. It ends below the addresses that calls make up.
pub(super) const BASE: u64 = 1 << 31;

/// The windows that are open to one peer, in order of place.
///
/// That of a failed call stays, since its write may yet come.
pub(super) struct Windows {
    size: usize,
    open: Vec<Placed>,
}

struct Placed {
    /// The address that the call made up.
    offered: u64,
    place: Range<usize>,
    writes: usize,
}

impl Windows {
    pub fn new(size: usize) -> Self {
        Self { size, open: Vec::new() }
    }

    /// The address for the window at `offered`, if there is room. Asking again gives the same.
    pub fn place(&mut self, offered: u64, Window { len, writes }: Window) -> Option<u64> {
        let index = self.open.iter().position(|window| window.offered == offered).or_else(|| {
            let starts =
                [0].into_iter().chain(self.open.iter().map(|open| open.place.end.next_multiple_of(WORD)));
            let ends = self.open.iter().map(|open| open.place.start).chain([self.size]);
            let (index, (start, _)) =
                starts.zip(ends).enumerate().find(|(_, (start, end))| start + len <= *end)?;
            self.open.insert(index, Placed { offered, place: start..start + len, writes });
            Some(index)
        })?;
        Some(BASE + self.open[index].place.start as u64)
    }

    /// If `done` ends a write to this memory: the address that the call knows, and the bytes written.
    pub fn written(&self, done: &Header) -> Result<Option<(u64, Range<usize>)>, LinkError> {
        let Some(start) = done.address.checked_sub(BASE).filter(|&start| start < self.size as u64) else {
            return Ok(None);
        };
        let bytes = start as usize..start as usize + done.count as usize;
        match self.open.iter().find(|open| open.place.contains(&bytes.start) && bytes.end <= open.place.end) {
            Some(open) => Ok(Some((open.offered + (bytes.start - open.place.start) as u64, bytes))),
            None => Err(LinkError::Malformed(format!(
                "it wrote {} bytes at {:#x}, outside the windows that are open to it",
                done.count, done.address
            ))),
        }
    }

    /// Notes that the write to the call's `address` has been read.
    pub fn release(&mut self, address: u64) {
        self.open.retain_mut(|open| {
            open.writes -=
                usize::from((open.offered..open.offered + open.place.len() as u64).contains(&address));
            open.writes > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_its_place_until_its_last_write() {
        let mut windows = Windows::new(1000);
        let mut place =
            |offered: u64, len, writes| Some(windows.place(offered << 32, Window { len, writes })? - BASE);
        assert_eq!([place(1, 300, 2), place(2, 500, 1), place(1, 300, 2)], [Some(0), Some(320), Some(0)]);
        assert_eq!([place(3, 169, 1), place(3, 168, 1)], [None, Some(832)]);

        let done = |address, count| Header { address, count, ..Header::default() };
        assert_eq!(windows.written(&done(BASE + 420, 400)), Ok(Some(((2 << 32) + 100, 420..820))));
        assert_eq!(windows.written(&done(2 << 32, 400)), Ok(None));
        assert!(
            windows.written(&done(BASE + 420, 401)).is_err()
                && windows.written(&done(BASE + 300, 1)).is_err()
        );

        let small = Window { len: 320, writes: 1 };
        windows.release((1 << 32) + 100);
        assert_eq!(windows.place(4 << 32, small), None);
        windows.release(1 << 32);
        assert_eq!(windows.place(4 << 32, small), Some(BASE));
    }
}
