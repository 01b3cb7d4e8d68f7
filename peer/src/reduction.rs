//! What a reducing call computes: a built-in function, or the caller's own.

use std::fmt;
use std::sync::Arc;

use accl_protocol::arithmetic::Operands;
use accl_protocol::element::{DType, Element, Function};
use bytemuck::pod_read_unaligned;

/// The function of a reducing call. A [`Function`] converts to one, and so does a reference to one.
///
/// The caller's own function must be associative, and every rank must supply the same. It may run
/// on any thread of the rank, and must make no call on a communicator. If it panics, the call fails.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// use accl_peer::Reduction;
///
/// let union = Reduction::commutative(|left: u64, right| left | right);
/// let mut present = [1u64 << world.rank()];
/// world.allreduce_in_place(&mut present, &union)?;
/// assert_eq!(present[0].count_ones() as usize, world.size());
/// # Ok::<(), accl_peer::Error>(())
/// ```
#[derive(Clone)]
pub struct Reduction {
    pub(crate) function: Function,
    pub(crate) custom: Option<Arc<Custom>>,
}

pub(crate) struct Custom {
    pub dtype: DType,
    pub apply: Box<Kernel>,
}

type Kernel = dyn Fn(&mut [u8], Operands<'_>) + Send + Sync;

impl Reduction {
    /// A function whose operands may be swapped, which leaves the library free to pick the order.
    pub fn commutative<T: Element>(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::elementwise(Function::Commutative, function)
    }

    /// A function that is applied in rank order: its left operand always comes from the lower ranks.
    pub fn ordered<T: Element>(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::elementwise(Function::Ordered, function)
    }

    fn elementwise<T: Element>(kind: Function, function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let apply = move |out: &mut [u8], operands: Operands<'_>| {
            let (left, right) = match operands {
                Operands::Both(left, right) => (Some(left), Some(right)),
                Operands::Left(left) => (Some(left), None),
                Operands::Right(right) => (None, Some(right)),
            };
            for (index, out) in out.chunks_exact_mut(size_of::<T>()).enumerate() {
                let side = |side: Option<&[u8]>| {
                    pod_read_unaligned(
                        side.map_or(&*out, |side| &side[index * size_of::<T>()..][..size_of::<T>()]),
                    )
                };
                out.copy_from_slice(bytemuck::bytes_of(&function(side(left), side(right))));
            }
        };
        Self { function: kind, custom: Some(Arc::new(Custom { dtype: T::DTYPE, apply: Box::new(apply) })) }
    }
}

impl From<Function> for Reduction {
    #[inline]
    fn from(function: Function) -> Self {
        Self { function, custom: None }
    }
}

impl From<&Reduction> for Reduction {
    fn from(reduction: &Reduction) -> Self {
        reduction.clone()
    }
}

impl fmt::Debug for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.function.fmt(f)
    }
}
