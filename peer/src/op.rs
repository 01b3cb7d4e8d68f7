//! Every call, as an [`Operation`] to compress, or to start without blocking.
//!
//! Each function here is also a blocking method of [`Communicator`]. Counts come from the buffers.
//! A *block* is one rank's share: a buffer with a block per rank is `size` times as long. A buffer
//! that a rank does not use may have any length, or be `()`.
//!
//! An in-place form sends the same messages and gives the same result as its two-buffer form.

use accl_protocol::Rank;
use accl_protocol::call::Op;
use accl_protocol::element::Function;

use crate::{Communicator, Input, Operation, Output, Result};

/// Defines each call once, as a function and as a blocking method.
macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        fn $name:ident<$($generic:ident: $bound:ident),*>($($buffer:ident: $buffer_type:ident),*; $($field:ident: $type:ty),*)
            = $op:ident($input:expr, $output:expr) -> ($input_type:ty, $output_type:ty) $(, $flag:ident)?;
    )*) => {
        $(
            $(#[$doc])*
            #[inline]
            pub fn $name<$($generic: $bound),*>(
                $($buffer: $buffer_type,)* $($field: $type),*
            ) -> Operation<$input_type, $output_type> {
                Operation::inferred(Op::$op, $input, $output, |_call| {
                    $(_call.$field = $field;)*
                    $(_call.$flag = true;)?
                })
            }
        )*

        /// The blocking calls. Each fails as [`run`](Self::run) does.
        impl Communicator {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<$($generic: $bound),*>(&self, $($buffer: $buffer_type,)* $($field: $type),*) -> Result<()> {
                self.run($name($($buffer,)* $($field),*))
            }
        )*}
    };
}

calls! {
    /// Sends `input` to `peer`, which may be this rank. It ends when the buffer is free again.
    fn send<I: Input>(input: I; peer: Rank, tag: u32) = Send(input, ()) -> (I, ());

    /// Fills `output` with the next message from `peer`, whose tag must be `tag` or
    /// [`TAG_ANY`](crate::TAG_ANY).
    fn recv<O: Output>(output: O; peer: Rank, tag: u32) = Recv((), output) -> ((), O);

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
    fn reduce<I: Input, O: Output>(input: I, output: O; root: Rank, function: Function)
        = Reduce(input, output) -> (I, O);

    /// Reduces every `buffer` into the root's. The others stay as they are.
    fn reduce_in_place<O: Output>(buffer: O; root: Rank, function: Function)
        = Reduce((), buffer) -> ((), O), in_place;

    /// Reduces every `input` into every `output`.
    fn allreduce<I: Input, O: Output>(input: I, output: O; function: Function) = Allreduce(input, output) -> (I, O);

    /// Replaces every `buffer` with the reduction of them all.
    fn allreduce_in_place<O: Output>(buffer: O; function: Function) = Allreduce((), buffer) -> ((), O), in_place;

    /// Reduces block `i` of every `input` into rank `i`'s `output`.
    fn reduce_scatter<I: Input, O: Output>(input: I, output: O; function: Function)
        = ReduceScatter(input, output) -> (I, O);

    /// Replaces block `i` of rank `i`'s `buffer` with the reduction of every block `i`. The other
    /// blocks stay as they are.
    fn reduce_scatter_in_place<O: Output>(buffer: O; function: Function)
        = ReduceScatter((), buffer) -> ((), O), in_place;

    /// Puts block `j` of rank `i`'s `input` in block `i` of rank `j`'s `output`.
    fn alltoall<I: Input, O: Output>(input: I, output: O;) = Alltoall(input, output) -> (I, O);

    /// Swaps block `j` of rank `i`'s `buffer` with block `i` of rank `j`'s.
    fn alltoall_in_place<O: Output>(buffer: O;) = Alltoall((), buffer) -> ((), O), in_place;

    /// Ends once every rank has entered it.
    fn barrier<>(;) = Barrier((), ()) -> ((), ());

    /// Copies on this rank.
    fn copy<I: Input, O: Output>(input: I, output: O;) = Copy(input, output) -> (I, O);

    /// Sets `output` to the reduction of `left` and `right`, on this rank.
    fn combine<L: Input, R: Input, O: Output>(left: L, right: R, output: O; function: Function)
        = Combine((left, right), output) -> ((L, R), O);

    /// Does nothing, which measures the cost of a call.
    fn nop<>(;) = Nop((), ()) -> ((), ());
}
