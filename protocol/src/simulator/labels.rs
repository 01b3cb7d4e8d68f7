//! Labels in place of numbers: which element of whose inputs a value is made of, and in what order.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use super::flaw::{Flaw, LISTED};
use crate::Rank;
use crate::arithmetic::Operands;
use crate::call::{Call, Op};
use crate::element::Function;
use crate::layout::Layout;
use crate::schedule::Schedule;

/// Bytes in a label.
pub(super) const LABEL: usize = 8;

/// The tree of memory that nothing has written, which is zero like fresh scratch.
const BLANK: u32 = 0;
/// The tree of a reduction of blank memory, or of elements from different positions.
const JUMBLE: u32 = 1;
/// The tree of rank 0's input. The other ranks follow, then a combine's operand, then reductions.
const FIRST_LEAF: u32 = 2;

/// The reduction `tree` of the inputs' grains at `index`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Label {
    tree: u32,
    index: u32,
}

impl Label {
    const BLANK: Self = Self { tree: BLANK, index: 0 };

    fn input(rank: Rank, index: usize) -> Self {
        Self { tree: FIRST_LEAF + rank as u32, index: index as u32 }
    }

    fn read(bytes: [u8; LABEL]) -> Self {
        let [tree, index] = bytemuck::cast(bytes);
        Self { tree, index }
    }

    fn bytes(self) -> [u8; LABEL] {
        bytemuck::cast([self.tree, self.index])
    }
}

/// The labels of one run.
pub(super) struct Labels {
    size: usize,
    grain: usize,
    forest: Mutex<Forest>,
}

/// Every reduction so far. Equal trees have one number.
struct Forest {
    first_node: u32,
    nodes: Vec<[u32; 2]>,
    numbers: HashMap<[u32; 2], u32>,
}

impl Labels {
    pub fn new(size: usize, grain: usize) -> Self {
        let first_node = FIRST_LEAF + size as u32 + 1;
        Self {
            size,
            grain,
            forest: Mutex::new(Forest { first_node, nodes: Vec::new(), numbers: HashMap::new() }),
        }
    }

    /// The input, operand and output with which `rank` starts `call`.
    pub fn buffers(&self, rank: Rank, part: &impl Schedule) -> [Vec<u8>; 3] {
        let (call, (input, output)) = (part.call(), lengths(part, rank, self.size));
        let fill = |len: usize, label: &dyn Fn(usize) -> Label| {
            (0..len).map(|at| label(at).bytes()).collect::<Vec<_>>().into_flattened()
        };
        [
            fill(input, &|at| Label::input(rank, at)),
            fill(if call.op == Op::Combine { call.count } else { 0 }, &|at| Label::input(self.size, at)),
            fill(output, &|at| initial(call, rank, self.size, at)),
        ]
    }

    /// The reduction that stands in for the call's function.
    pub fn reduce(&self, out: &mut [u8], operands: Operands<'_>) {
        let mut forest = self.forest.lock().expect("no thread panicked in a reduction");
        let (left, right) = match operands {
            Operands::Both(left, right) => (Some(left), Some(right)),
            Operands::Left(left) => (Some(left), None),
            Operands::Right(right) => (None, Some(right)),
        };
        // Neighbours nearly always have the same trees.
        let mut last = ([BLANK; 2], JUMBLE);
        for (at, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            let side = |side: Option<&[u8]>| Label::read(side.map_or(*out, |side| side.as_chunks().0[at]));
            let (left, right) = (side(left), side(right));
            if last.0 != [left.tree, right.tree] {
                last = ([left.tree, right.tree], forest.join([left.tree, right.tree]));
            }
            *out = Label { tree: if left.index == right.index { last.1 } else { JUMBLE }, ..left }.bytes();
        }
    }

    pub fn verifier(self) -> Verifier {
        Verifier {
            size: self.size,
            grain: self.grain,
            forest: self.forest.into_inner().expect("no thread panicked in a reduction"),
            whole: HashMap::new(),
            first_output: Vec::new(),
            order: DefaultHasher::new(),
        }
    }
}

impl Forest {
    fn join(&mut self, sides: [u32; 2]) -> u32 {
        if sides[0].min(sides[1]) < FIRST_LEAF {
            return JUMBLE;
        }
        *self.numbers.entry(sides).or_insert_with(|| {
            self.nodes.push(sides);
            self.first_node + self.nodes.len() as u32 - 1
        })
    }

    /// The start of `tree` in prefix form: a rank for a leaf, and `None` for a reduction.
    ///
    /// It is cut off past twice the length of a right tree, since a wrong one can be vast.
    fn shape(&self, tree: u32) -> Vec<Option<Rank>> {
        let (mut shape, mut open) = (Vec::new(), vec![tree]);
        while let Some(tree) = open.pop().filter(|_| shape.len() < 4 * self.first_node as usize) {
            if let Some(node) = tree.checked_sub(self.first_node) {
                open.extend(self.nodes[node as usize].iter().rev());
            }
            shape.push((tree < self.first_node).then(|| (tree - FIRST_LEAF) as Rank));
        }
        shape
    }
}

/// Checks the outputs of one run.
pub(super) struct Verifier {
    size: usize,
    grain: usize,
    forest: Forest,
    /// The trees that are known to hold each contributor once, and a hash of each one's shape.
    whole: HashMap<u32, u64>,
    /// Rank 0's output, in an allreduce.
    first_output: Vec<u8>,
    order: DefaultHasher,
}

/// What one grain of an output must hold.
#[derive(Clone, Copy)]
enum Expected {
    Exactly(Label),
    /// The grain at this index of every contributor, each once.
    Reduced(usize),
}

impl Verifier {
    /// Checks the `output` with which `rank` ended `call`.
    pub fn check(&mut self, rank: Rank, call: &Call, output: &[u8]) -> Result<(), Flaw> {
        let size = self.size;
        self.compare(rank, call, output, |at| expected(call, rank, size, at))
    }

    /// The same for a varied call, given every rank's part in it.
    pub fn check_varied(&mut self, rank: Rank, parts: &[&impl Schedule], output: &[u8]) -> Result<(), Flaw> {
        let (call, size) = (parts[rank].call(), self.size);
        let mut wanted: Vec<_> =
            (0..output.len() / LABEL).map(|at| Expected::Exactly(initial(call, rank, size, at))).collect();
        let sources = match call.op.even() {
            Op::Scatter => call.root..call.root + 1,
            Op::Gather if rank != call.root => 0..0,
            Op::ReduceScatter => rank..rank + 1,
            _ => 0..size,
        };
        for from in sources {
            let ((source, _), (start, len)) =
                (span(parts[from], from, size, 0, rank), span(parts[rank], rank, size, 1, from));
            for (offset, wanted) in wanted[start..start + len].iter_mut().enumerate() {
                let at = source + offset;
                *wanted = if call.op.reduces() {
                    Expected::Reduced(at)
                } else {
                    Expected::Exactly(Label::input(from, at))
                };
            }
        }
        self.compare(rank, call, output, |at| wanted[at])
    }

    fn compare(
        &mut self,
        rank: Rank,
        call: &Call,
        output: &[u8],
        expected: impl Fn(usize) -> Expected,
    ) -> Result<(), Flaw> {
        let contributors: Vec<Rank> = match call.op {
            Op::Combine => vec![rank, self.size],
            Op::Scan => (0..=rank).collect(),
            Op::Exscan => (0..rank).collect(),
            _ => (0..self.size).collect(),
        };
        let ordered = call.function == Function::Ordered;
        if matches!(call.op, Op::Scan | Op::Exscan) {
            // What was whole for one rank is not for the next.
            self.whole.clear();
        }
        let mut last_tree = BLANK;
        for (at, label) in output.as_chunks().0.iter().map(|&bytes| Label::read(bytes)).enumerate() {
            let expected = match expected(at) {
                Expected::Exactly(expected) if expected == label => continue,
                Expected::Exactly(expected) => self.describe(expected),
                Expected::Reduced(index) => {
                    let placed = label.index as usize == index && label.tree >= FIRST_LEAF;
                    if placed && label.tree == last_tree {
                        continue;
                    } else if placed && self.is_whole(label.tree, &contributors, ordered) {
                        last_tree = label.tree;
                        (rank, at, self.whole[&last_tree]).hash(&mut self.order);
                        continue;
                    }
                    let order = if ordered { " and in rank order" } else { "" };
                    format!("element {} of every input, each once{order}", index * self.grain)
                }
            };
            return Err(Flaw::Wrong {
                rank,
                element: at * self.grain,
                found: self.describe(label),
                expected,
            });
        }
        if call.op == Op::Allreduce && rank == 0 {
            self.first_output = output.to_vec();
        } else if let Some(byte) =
            self.first_output.iter().zip(output).position(|(first, ours)| first != ours)
        {
            return Err(Flaw::Disagreement { rank, element: byte / LABEL * self.grain });
        }
        Ok(())
    }

    /// A hash of the shapes of all trees in the outputs, and of where each starts.
    pub fn order(&self) -> u64 {
        self.order.finish()
    }

    fn is_whole(&mut self, tree: u32, contributors: &[Rank], ordered: bool) -> bool {
        if !self.whole.contains_key(&tree) {
            let shape = self.forest.shape(tree);
            let mut leaves: Vec<Rank> = shape.iter().flatten().copied().collect();
            if !ordered {
                leaves.sort_unstable();
            }
            if leaves != contributors || shape.len() != 2 * leaves.len() - 1 {
                return false;
            }
            self.whole.insert(tree, BuildHasherDefault::<DefaultHasher>::new().hash_one(shape));
        }
        true
    }

    fn describe(&self, label: Label) -> String {
        let ranks: Vec<String> = match label.tree {
            BLANK => return "memory that nothing wrote".into(),
            JUMBLE => return "a reduction of unwritten memory, or of elements from different places".into(),
            tree => self.forest.shape(tree).iter().flatten().map(|rank| format!("rank {rank}")).collect(),
        };
        let more =
            if ranks.len() > LISTED { format!(" + {} more", ranks.len() - LISTED) } else { String::new() };
        let listed = ranks[..ranks.len().min(LISTED)].join(" + ");
        format!("element {} of {listed}{more}", label.index as usize * self.grain)
    }
}

/// Elements in the input and the output of `rank`.
pub(super) fn lengths(part: &impl Schedule, rank: Rank, size: usize) -> (usize, usize) {
    let (call, [input, output]) =
        (part.call(), part.layouts().each_ref().map(|layout| layout.as_ref().map(Layout::extent)));
    let even = call.lengths(rank, size);
    if call.in_place {
        (0, input.max(output).unwrap_or(even.1))
    } else {
        (input.unwrap_or(even.0), output.unwrap_or(even.1))
    }
}

/// The start and length of what `rank` has for `other` in its input, which is `side` 0, or from it
/// in its output. In place, a side of one block is the rank's own block of the other side.
fn span(part: &impl Schedule, rank: Rank, size: usize, side: usize, other: Rank) -> (usize, usize) {
    let (call, (reads, writes)) = (part.call(), part.call().blocks(rank, size.max(2)));
    let block = |side: usize, of| {
        part.layouts()[side].as_ref().map_or((of * call.count, call.count), |layout| layout.block(of))
    };
    match [reads > 1, writes > 1] {
        per_rank if per_rank[side] => block(side, other),
        per_rank if per_rank[1 - side] && call.in_place => block(1 - side, rank),
        _ => (0, call.count),
    }
}

/// What grain `at` of the output holds before the call.
fn initial(call: &Call, rank: Rank, size: usize, at: usize) -> Label {
    let (reads, writes) = call.blocks(rank, size);
    match within_part(call, rank, (reads, writes), at) {
        _ if call.in_place && call.op.is_varied() => Label::input(rank, at),
        Some(at) if call.in_place => Label::input(rank, at),
        _ => Label::BLANK,
    }
}

/// What grain `at` of the output must hold after the call.
fn expected(call: &Call, rank: Rank, size: usize, at: usize) -> Expected {
    let (reads, writes) = call.blocks(rank, size);
    let Some(at) = within_part(call, rank, (writes, reads), at) else {
        return Expected::Exactly(initial(call, rank, size, at));
    };
    let (block, offset, own) = (at / call.count, at % call.count, rank * call.count);
    Expected::Exactly(match call.op {
        Op::Combine | Op::Reduce | Op::Allreduce | Op::Scan | Op::Exscan => return Expected::Reduced(at),
        Op::ReduceScatter => return Expected::Reduced(own + at),
        Op::Recv => Label::input(call.peer, at),
        Op::Bcast => Label::input(call.root, at),
        Op::Scatter => Label::input(call.root, own + at),
        Op::Gather | Op::Allgather => Label::input(block, offset),
        Op::Alltoall => Label::input(block, own + offset),
        _ => Label::input(rank, at),
    })
}

/// Where grain `at` of the output buffer is in a part of `blocks` blocks, if it is in it. In place, a
/// part of one block is this rank's block of a longer `other` part.
fn within_part(call: &Call, rank: Rank, (blocks, other): (usize, usize), at: usize) -> Option<usize> {
    let start = if call.in_place && blocks == 1 && other > 1 { rank * call.count } else { 0 };
    at.checked_sub(start).filter(|&at| at < blocks * call.count)
}
