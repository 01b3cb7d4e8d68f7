//! The receiving end of a neighbour's ring, and the parts of its memory that are mapped for that.
//!
//! A window grows to cover what has been sent, so a steady flow maps nothing. Where the address space is
//! limited it grows only so far, and then slides.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use accl_protocol::header::Header;
use accl_protocol::links::LinkError;
use zerocopy::IntoBytes;

use super::file::File;
use super::limits;
use super::memory::{Atomics, Window};
use super::segment::{Ring, SLOTS};
use super::slot::{self, INLINE, Run};

/// A window starts and ends at a multiple of this, or at the end of the file.
const GRANULE: usize = 64 * 1024;

/// Of a limited address space, one kind of window for all neighbours spans this part. Rounding may double it.
const WINDOW_PARTS: usize = 32;

/// The windows, by what they show.
const POOL: usize = 0;
const ARENA: usize = 1;

pub struct Inbound {
    ring: Atomics<Ring>,
    /// Slots that this rank is finished with.
    finished: u64,
    /// Payload bytes to come of the current message.
    left: usize,
    /// The run in the slot being read, and how much of it has been used.
    run: Option<(Run, usize)>,
    windows: [Option<Window>; 2],
    file: File,
    /// How many neighbours this rank has.
    neighbours: usize,
}

impl Inbound {
    pub fn new(ring: Atomics<Ring>, file: File, neighbours: usize) -> Self {
        Self { ring, finished: 0, left: 0, run: None, windows: [None, None], file, neighbours }
    }

    /// Whether a slot is waiting.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.ring.peek(self.finished).is_some()
    }

    /// Takes the next header. If no payload follows, its slot is released.
    #[inline(always)]
    pub fn header(&mut self) -> Result<Option<Header>, LinkError> {
        let Some(word) = self.ring.peek(self.finished) else { return Ok(None) };
        let (header, run) = (slot::header(&word)?, slot::run(word));
        self.left = header.payload_len();
        if self.left == 0 {
            self.release();
        } else {
            self.begin(run)?;
        }
        Ok(Some(header))
    }

    /// The next bytes of the payload, or `None` if the ring is empty in the middle of one.
    #[inline(always)]
    pub fn payload(&mut self) -> Result<Option<&[u8]>, LinkError> {
        if self.run.is_none() && self.left > 0 {
            let Some(run) = self.ring.peek(self.finished).map(slot::run) else { return Ok(None) };
            self.begin(run)?;
        }
        let (kind, offset, len) = match self.run {
            None => return Ok(Some(&[])),
            Some((Run::Inline(ref words), used)) => {
                return Ok(Some(&words.as_bytes()[used..used + self.left]));
            }
            Some((Run::Pooled { offset, len }, used)) => (POOL, offset + used, len - used),
            Some((Run::Lent { offset, len }, used)) => (ARENA, offset + used, len - used),
        };
        if !self.windows[kind].as_ref().is_some_and(|window| window.range().contains(&offset)) {
            let file = (&self.file, self.neighbours);
            slide(&mut self.windows, kind, file, offset..offset + len)?;
        }
        // SAFETY: the slot being read has handed these bytes over, and releasing it takes `&mut self`.
        Ok(self.windows[kind].as_ref().map(|window| unsafe { window.handed_over(offset, len) }))
    }

    /// Uses up `len` bytes, and says whether that has released their slot.
    #[inline(always)]
    pub fn consume(&mut self, len: usize) -> Result<bool, LinkError> {
        if matches!(self.run, Some((Run::Lent { .. }, _))) && self.ring.is_recalled(self.finished) {
            return Err(LinkError::Lost(
                "one of its calls failed while this rank could still read its buffer".into(),
            ));
        }
        let Some((run, used)) = &mut self.run else { return Ok(false) };
        self.left -= len;
        *used += len;
        let over =
            self.left == 0 || matches!(run, Run::Pooled { len, .. } | Run::Lent { len, .. } if len == used);
        if over {
            self.release();
        }
        Ok(over)
    }

    /// Tells the sender which slots came while this rank could have read them.
    pub fn close(&self) {
        let mut arrived = self.finished;
        while arrived < self.finished + SLOTS as u64 && self.ring.peek(arrived).is_some() {
            arrived += 1;
        }
        self.ring.close(arrived);
    }

    /// Starts to read `run`, if it lies within the message.
    #[inline(always)]
    fn begin(&mut self, run: Run) -> Result<(), LinkError> {
        let fits = match run {
            Run::Inline(_) => self.left <= INLINE,
            Run::Pooled { offset, len } | Run::Lent { offset, len } => {
                (1..=self.left).contains(&len) && offset.checked_add(len).is_some()
            }
        };
        if !fits {
            return Err(misfit());
        }
        self.run = Some((run, 0));
        Ok(())
    }

    #[inline(always)]
    fn release(&mut self) {
        self.run = None;
        self.finished += 1;
        self.ring.release(self.finished);
    }
}

/// Maps one of `windows` anew, so that it shows at least the start of `needed`.
#[cold]
fn slide(
    windows: &mut [Option<Window>; 2],
    kind: usize,
    (file, neighbours): (&File, usize),
    needed: Range<usize>,
) -> Result<(), LinkError> {
    let local = |error: io::Error| LinkError::Limit(error.to_string());
    let file_len = file.len().map_err(local)?;
    if needed.end > file_len {
        return Err(misfit());
    }
    let old = windows[kind].take().map(|window| window.range());
    let allowance = limits::address_space() / WINDOW_PARTS / neighbours;
    // On an AMD EPYC, a sender takes twice as long to refill a block that was read through a read-only page.
    let map = |range| Window::map(file, range, kind == POOL);
    let window = map(span(old, needed.clone(), allowance, file_len)).or_else(|_| {
        // The program has used up its address space. The other window's is enough to go on with.
        *windows = [None, None];
        map(span(None, needed, 1, file_len))
    });
    windows[kind] = Some(window.map_err(local)?);
    Ok(())
}

/// The range for a window that was `old`: that and `needed` if they fit `allowance`, or else the start of `needed`.
fn span(old: Option<Range<usize>>, needed: Range<usize>, allowance: usize, file_len: usize) -> Range<usize> {
    let old = old.unwrap_or(needed.clone());
    let mut range = old.start.min(needed.start)..old.end.max(needed.end);
    if range.len() > allowance {
        range = needed.start..needed.end.min(needed.start + allowance.max(1));
    }
    // Steps that grow with the window keep their number small.
    let step = (range.len().next_power_of_two() / 4).max(GRANULE);
    range.start / step * step..range.end.next_multiple_of(step).min(file_len)
}

fn misfit() -> LinkError {
    LinkError::Malformed("a payload does not fit its memory and its message".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_shows_what_is_needed_and_keeps_to_its_allowance() {
        let mut random = fastrand::Rng::with_seed(1);
        for allowance in [0, 1, GRANULE, 1 << 20, 100 << 20] {
            let (file_len, mut window) = (random.usize(1 << 29..1 << 30), None);
            for _ in 0..1000 {
                let start = random.usize(..file_len);
                let needed = start..file_len.min(start + (1 << random.u32(..28)));
                let range = span(window, needed, allowance, file_len);
                assert!(range.contains(&start) && range.end <= file_len);
                assert!(range.len() <= 2 * allowance.max(GRANULE));
                window = Some(range);
            }
        }
    }

    #[test]
    fn a_growing_flow_is_seldom_mapped_anew() {
        let (mut window, mut times) = (0..1, 0);
        for start in (0..1 << 30).step_by(GRANULE) {
            if !window.contains(&start) {
                window = span(Some(window), start..start + GRANULE, usize::MAX, usize::MAX);
                times += 1;
            }
        }
        assert!(times < 32 && window == (0..1 << 30), "{times} times, to {window:?}");
    }
}
