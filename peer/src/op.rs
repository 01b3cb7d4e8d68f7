//! Every call, as an [`Operation`] to compress, or to start without blocking.
//!
//! Each function here is also a blocking method of [`Communicator`]. Counts come from the buffers.
//! A *block* is one rank's share: a buffer with a block per rank is `size` times as long. A buffer
//! that a rank does not use may have any length, or be `()`.
//!
//! An in-place form sends the same messages and gives the same result as its two-buffer form.

use accl_protocol::Rank;
use accl_protocol::call::Op;

use crate::{Borrowed, Communicator, Input, Layout, Operation, Output, Reduction, Result};

/// Defines each call once, as a function and, unless it is `special`, as a blocking method.
macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        $kind:ident $name:ident<$($generic:ident: $bound:ident),*>($($buffer:ident: $buffer_type:ident),*; $($field:ident: $type:ty),*)
            = $op:ident($input:expr, $output:expr) -> ($input_type:ty, $output_type:ty) $(, $flag:ident)?;
    )*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name<$($generic: $bound),*>($($buffer: $buffer_type,)* $($field: $type),*) -> Operation<$input_type, $output_type> {
            Operation::inferred(Op::$op, $input, $output)$(.$field($field))*$(.$flag(true))?
        }

        calls! { @$kind
            $(#[$doc])*
            #[inline]
            pub fn $name<$($generic),*>(&self, $($buffer: $buffer_type,)* $($field: $type),*) -> Result<()>
            where
                $($generic: $bound,)*
                $output_type: Borrowed,
            {
                self.run($name($($buffer,)* $($field),*))
            }
        }
    )*};
    (@fn $($method:tt)*) => { impl Communicator { $($method)* } };
    (@special $($method:tt)*) => {};
}

calls! {
    /// Sends `input` to `peer`, which may be this rank. It ends when the buffer is free again.
    fn send<I: Input>(input: I; peer: Rank, tag: u32) = Send(input, ()) -> (I, ());

    /// Fills `output` with the next message from `peer` that has `tag`, and whose length is the same.
    ///
    /// Between CPU ranks, `peer` may be [`ANY_SOURCE`](crate::ANY_SOURCE), [`TAG_ANY`](crate::TAG_ANY)
    /// on either side matches any tag, and messages with other tags are left for other receives.
    /// From an FPGA, the next message must have `tag` or `TAG_ANY`.
    special recv<O: Output>(output: O; peer: Rank, tag: u32) = Recv((), output) -> ((), O);

    /// As [`recv`], but the message may be shorter than `output`, whose rest is left alone.
    special recv_up_to<O: Output>(output: O; peer: Rank, tag: u32) = Recv((), output) -> ((), O), up_to;

    /// Sends `input` to a stream of `peer`, which makes no call for it.
    fn stream_put<I: Input>(input: I; peer: Rank, stream_id: u8) = StreamPut(input, ()) -> (I, ());

    /// Gives every rank the root's `buffer`.
    fn bcast<O: Output>(buffer: O; root: Rank) = Bcast((), buffer) -> ((), O), in_place;

    /// Gives rank `i` block `i` of the root's `input`.
    fn scatter<I: Input, O: Output>(input: I, output: O; root: Rank) = Scatter(input, output) -> (I, O);

    /// Scatters the root's `buffer`, which stays as it is. On other ranks `buffer` is one block.
    fn scatter_in_place<O: Output>(buffer: O; root: Rank) = Scatter((), buffer) -> ((), O), in_place;

    /// Puts rank `i`'s `input` in block `i` of the root's `output`.
    fn gather<I: Input, O: Output>(input: I, output: O; root: Rank) = Gather(input, output) -> (I, O);

    /// Gathers into the root's `buffer`, which holds the root's own block already. On other ranks
    /// `buffer` is one block, and stays as it is.
    fn gather_in_place<O: Output>(buffer: O; root: Rank) = Gather((), buffer) -> ((), O), in_place;

    /// Puts rank `i`'s `input` in block `i` of every `output`.
    fn allgather<I: Input, O: Output>(input: I, output: O;) = Allgather(input, output) -> (I, O);

    /// Gathers into every `buffer`, which holds this rank's own block already.
    fn allgather_in_place<O: Output>(buffer: O;) = Allgather((), buffer) -> ((), O), in_place;

    /// Reduces every `input` into the root's `output`.
    fn reduce<I: Input, O: Output>(input: I, output: O; root: Rank, function: impl Into<Reduction>)
        = Reduce(input, output) -> (I, O);

    /// Reduces every `buffer` into the root's. The others stay as they are.
    fn reduce_in_place<O: Output>(buffer: O; root: Rank, function: impl Into<Reduction>)
        = Reduce((), buffer) -> ((), O), in_place;

    /// Reduces every `input` into every `output`.
    fn allreduce<I: Input, O: Output>(input: I, output: O; function: impl Into<Reduction>) = Allreduce(input, output) -> (I, O);

    /// Replaces every `buffer` with the reduction of them all.
    fn allreduce_in_place<O: Output>(buffer: O; function: impl Into<Reduction>) = Allreduce((), buffer) -> ((), O), in_place;

    /// Reduces block `i` of every `input` into rank `i`'s `output`.
    fn reduce_scatter<I: Input, O: Output>(input: I, output: O; function: impl Into<Reduction>)
        = ReduceScatter(input, output) -> (I, O);

    /// Replaces block `i` of rank `i`'s `buffer` with the reduction of every block `i`. The other
    /// blocks stay as they are.
    fn reduce_scatter_in_place<O: Output>(buffer: O; function: impl Into<Reduction>)
        = ReduceScatter((), buffer) -> ((), O), in_place;

    /// Puts block `j` of rank `i`'s `input` in block `i` of rank `j`'s `output`.
    fn alltoall<I: Input, O: Output>(input: I, output: O;) = Alltoall(input, output) -> (I, O);

    /// Swaps block `j` of rank `i`'s `buffer` with block `i` of rank `j`'s.
    fn alltoall_in_place<O: Output>(buffer: O;) = Alltoall((), buffer) -> ((), O), in_place;

    /// Reduces the `input`s of ranks 0 to `i` into rank `i`'s `output`.
    fn scan<I: Input, O: Output>(input: I, output: O; function: impl Into<Reduction>) = Scan(input, output) -> (I, O);

    /// Replaces rank `i`'s `buffer` with the reduction of those of ranks 0 to `i`.
    fn scan_in_place<O: Output>(buffer: O; function: impl Into<Reduction>) = Scan((), buffer) -> ((), O), in_place;

    /// Reduces the `input`s of the ranks before `i` into rank `i`'s `output`. Rank 0's is left alone.
    fn exscan<I: Input, O: Output>(input: I, output: O; function: impl Into<Reduction>)
        = Exscan(input, output) -> (I, O);

    /// Replaces rank `i`'s `buffer` with the reduction of those before it. Rank 0's is left alone.
    fn exscan_in_place<O: Output>(buffer: O; function: impl Into<Reduction>) = Exscan((), buffer) -> ((), O), in_place;

    /// A [`scatter`] of blocks that differ in length. Only the root's layout is used.
    fn scatterv<I: Input, O: Output>(input: I, output: O; input_blocks: impl Into<Layout>, root: Rank)
        = Scatterv(input, output) -> (I, O);

    /// A [`scatter_in_place`] of blocks that differ in length. Only the root's layout is used.
    fn scatterv_in_place<O: Output>(buffer: O; blocks: impl Into<Layout>, root: Rank)
        = Scatterv((), buffer) -> ((), O), in_place;

    /// A [`gather`] of blocks that differ in length. Only the root's layout is used.
    fn gatherv<I: Input, O: Output>(input: I, output: O; output_blocks: impl Into<Layout>, root: Rank)
        = Gatherv(input, output) -> (I, O);

    /// A [`gather_in_place`] of blocks that differ in length. Only the root's layout is used.
    fn gatherv_in_place<O: Output>(buffer: O; blocks: impl Into<Layout>, root: Rank)
        = Gatherv((), buffer) -> ((), O), in_place;

    /// An [`allgather`] of blocks that differ in length.
    fn allgatherv<I: Input, O: Output>(input: I, output: O; output_blocks: impl Into<Layout>)
        = Allgatherv(input, output) -> (I, O);

    /// An [`allgather_in_place`] of blocks that differ in length.
    fn allgatherv_in_place<O: Output>(buffer: O; blocks: impl Into<Layout>)
        = Allgatherv((), buffer) -> ((), O), in_place;

    /// A [`reduce_scatter`] of blocks that differ in length.
    fn reduce_scatterv<I: Input, O: Output>(
        input: I, output: O; input_blocks: impl Into<Layout>, function: impl Into<Reduction>
    ) = ReduceScatterv(input, output) -> (I, O);

    /// A [`reduce_scatter_in_place`] of blocks that differ in length.
    fn reduce_scatterv_in_place<O: Output>(buffer: O; blocks: impl Into<Layout>, function: impl Into<Reduction>)
        = ReduceScatterv((), buffer) -> ((), O), in_place;

    /// An [`alltoall`] with a length for each pair of ranks.
    fn alltoallv<I: Input, O: Output>(
        input: I, output: O; input_blocks: impl Into<Layout>, output_blocks: impl Into<Layout>
    ) = Alltoallv(input, output) -> (I, O);

    /// An [`alltoall_in_place`] with a length for each pair of ranks, which is the same both ways.
    fn alltoallv_in_place<O: Output>(buffer: O; blocks: impl Into<Layout>) = Alltoallv((), buffer) -> ((), O), in_place;

    /// Ends once every rank has entered it.
    fn barrier<>(;) = Barrier((), ()) -> ((), ());

    /// Copies on this rank.
    fn copy<I: Input, O: Output>(input: I, output: O;) = Copy(input, output) -> (I, O);

    /// Sets `output` to the reduction of `left` and `right`, on this rank.
    fn combine<L: Input, R: Input, O: Output>(left: L, right: R, output: O; function: impl Into<Reduction>)
        = Combine((left, right), output) -> ((L, R), O);

    /// Does nothing, which measures the cost of a call.
    fn nop<>(;) = Nop((), ()) -> ((), ());
}
