//! The caller's own reduction functions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use accl_peer::{DType, Element, Function, Reduction, bf16, f16};

use crate::argument::{self, create, required};
use crate::error::{accl_error, free, invalid};

/// Sets one element, `result`, from two. It must be associative, may run on any thread, and must
/// neither call this library nor throw.
pub type accl_reducer = Option<
    unsafe extern "C" fn(
        left: *const c_void,
        right: *const c_void,
        result: *mut c_void,
        context: *mut c_void,
    ),
>;

/// A reduction of the caller's own, for `accl_call.reduction`.
pub struct accl_reduction {
    pub(crate) reduction: Reduction,
    pub(crate) function: Function,
}

/// Makes a reduction of elements of `dtype`. Unless it is `commutative`, `left` always comes from the
/// lower ranks. `context` is passed to `reducer`, and must outlive the calls that use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_reduction_create(
    dtype: c_int,
    commutative: bool,
    reducer: accl_reducer,
    context: *mut c_void,
    reduction: Option<&mut MaybeUninit<*mut accl_reduction>>,
) -> accl_error {
    create(reduction, || {
        let typed = match argument::dtype(dtype)? {
            DType::F16 => typed::<f16>,
            DType::Bf16 => typed::<bf16>,
            DType::F32 => typed::<f32>,
            DType::F64 => typed::<f64>,
            DType::I8 => typed::<i8>,
            DType::U8 => typed::<u8>,
            DType::I32 => typed::<i32>,
            DType::U32 => typed::<u32>,
            DType::I64 => typed::<i64>,
            DType::U64 => typed::<u64>,
            other => return Err(invalid(format_args!("{other} takes no reduction of the caller's own"))),
        };
        Ok(typed(Callback { reducer: required(reducer, "reducer")?, context }, commutative))
    })
}

/// Frees a reduction. Requests that use it carry on.
#[unsafe(no_mangle)]
pub extern "C" fn accl_reduction_free(reduction: Option<Box<accl_reduction>>) {
    free(reduction);
}

struct Callback {
    reducer: unsafe extern "C" fn(*const c_void, *const c_void, *mut c_void, *mut c_void),
    context: *mut c_void,
}

// SAFETY: the header says that the function may run on any thread.
unsafe impl Send for Callback {}
// SAFETY: as above.
unsafe impl Sync for Callback {}

impl Callback {
    fn apply<T: Element>(&self, left: T, right: T) -> T {
        let mut result = left;
        let [left, right] = [&raw const left, &raw const right];
        // SAFETY: each pointer is to one element of the type that the function was given for.
        unsafe { (self.reducer)(left.cast(), right.cast(), (&raw mut result).cast(), self.context) };
        result
    }
}

fn typed<T: Element>(callback: Callback, commutative: bool) -> accl_reduction {
    let apply = move |left: T, right: T| callback.apply(left, right);
    match commutative {
        true => accl_reduction { reduction: Reduction::commutative(apply), function: Function::Commutative },
        false => accl_reduction { reduction: Reduction::ordered(apply), function: Function::Ordered },
    }
}
