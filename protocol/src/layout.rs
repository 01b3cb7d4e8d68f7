//! Where each rank's block is in a buffer whose blocks differ in length.

use std::sync::Arc;

use crate::Rank;

/// The length and the start of each rank's block, in elements.
///
/// It converts from a list of lengths. Clones are cheap, so a program that repeats a call can build it once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout(Arc<Blocks>);

#[derive(Debug, PartialEq, Eq)]
struct Blocks {
    /// Start and length.
    spans: Vec<(usize, usize)>,
    extent: usize,
    longest: usize,
    overlap: bool,
}

/// The layouts of a call's input and output. A side that has none is one block, or equal blocks.
pub type Layouts = [Option<Layout>; 2];

/// What is wrong with a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutProblem {
    /// It has this many blocks, and the communicator that many ranks.
    #[error("has {0} blocks, for {1} ranks")]
    Ranks(usize, usize),
    /// It reaches this far, in a buffer of that many elements.
    #[error("needs {0} elements, but the buffer holds {1}")]
    Extent(usize, usize),
    /// It is for a buffer that is written, and its blocks overlap.
    #[error("has blocks that overlap")]
    Overlap,
    /// It gives this rank's own block this many elements, and the other layout gives it that many.
    #[error("gives this rank {0} elements, but that of the input gives it {1}")]
    Own(usize, usize),
}

impl Layout {
    /// Blocks of these lengths, one after another.
    pub fn packed(counts: &[usize]) -> Self {
        let next = |end: &mut usize, &count: &usize| {
            Some((std::mem::replace(end, end.saturating_add(count)), count))
        };
        Self::placed(counts.iter().scan(0, next))
    }

    /// Blocks at any places: the start and the length of each. What lies between them is left alone.
    pub fn placed(blocks: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let spans: Vec<_> =
            blocks.into_iter().map(|(start, len)| (if len == 0 { 0 } else { start }, len)).collect();
        let end = |&(start, len): &(usize, usize)| start.saturating_add(len);
        let mut sorted: Vec<_> = spans.iter().filter(|(_, len)| *len > 0).collect();
        sorted.sort_unstable();
        Self(Arc::new(Blocks {
            extent: spans.iter().map(end).max().unwrap_or(0),
            longest: spans.iter().map(|(_, len)| *len).max().unwrap_or(0),
            overlap: sorted.windows(2).any(|pair| end(pair[0]) > pair[1].0),
            spans,
        }))
    }

    /// How many blocks there are.
    pub fn ranks(&self) -> usize {
        self.0.spans.len()
    }

    /// The start and the length of the block of `rank`.
    #[inline]
    pub fn block(&self, rank: Rank) -> (usize, usize) {
        self.0.spans[rank]
    }

    /// The least length of a buffer that holds every block.
    pub fn extent(&self) -> usize {
        self.0.extent
    }

    /// Whether two blocks share an element, as only those of an input may.
    pub fn overlaps(&self) -> bool {
        self.0.overlap
    }

    #[inline]
    pub(crate) fn longest(&self) -> usize {
        self.0.longest
    }
}

impl<C: AsRef<[usize]> + ?Sized> From<&C> for Layout {
    fn from(counts: &C) -> Self {
        Self::packed(counts.as_ref())
    }
}

impl From<&Layout> for Layout {
    fn from(layout: &Layout) -> Self {
        layout.clone()
    }
}
