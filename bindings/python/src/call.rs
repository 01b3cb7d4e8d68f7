//! From Python's arguments to an operation.

use accl_peer::{Call, DType, Element, Function, Input, Layout, Op, Reduction, Types, bf16, f16};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::buffer::Operand;
use crate::error::{invalid, named};
use crate::wait::reducing;

/// An optional argument of any type.
pub type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// The input of a call, and the second operand of a combine.
pub type Inputs = (Operand, Operand);

/// Gives `call` the count and types of its buffers, as `rank` of `size` makes it.
///
/// A collective with no output is in place, and its one buffer becomes the output.
#[inline]
pub fn fit(
    call: &mut Call,
    inputs: &mut Inputs,
    output: &mut Operand,
    (rank, size): (usize, usize),
) -> PyResult<()> {
    let (input, operand) = inputs;
    let (reads, writes) = call.blocks(rank, size);
    if matches!(call.op, Op::Allreduce | Op::Reduce | Op::Alltoall | Op::Scan | Op::Exscan)
        && input.is(output)
    {
        *output = Operand::Absent;
    }
    if matches!(output, Operand::Absent) && call.op.is_collective() {
        call.in_place = writes > 0 || !input.is_read_only();
        if call.in_place {
            std::mem::swap(input, output);
        }
    }
    output.check_output(&[input, operand])?;
    if reads + writes > 0 && input.dtype().or(output.dtype()).is_none() {
        return Err(invalid(format!("{} needs a buffer, not None", call.op)));
    }
    let (elements, blocks) = match call.in_place {
        true => (output.count(), reads.max(writes)),
        false if reads > 0 => (input.count(), reads),
        false => (output.count(), writes),
    };
    call.count = if blocks > 1 { elements / blocks } else { elements };
    let first = input.dtype().or(output.dtype()).unwrap_or(DType::F32);
    call.types = Types::between(first, output.dtype().unwrap_or(first));
    call.types.operand = operand.dtype().unwrap_or(first);
    call.types.wire = Types::between(call.types.wire, call.types.operand).wire;
    Ok(())
}

/// A function by name, or a callable that combines two elements of type `dtype`.
#[inline]
pub fn reduction(function: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Reduction> {
    if let Ok(name) = function.cast::<PyString>() {
        return Ok(built_in(name.to_str()?)?.into());
    } else if !function.is_callable() {
        return Err(invalid(format!("the function must be a name or a callable, not {function:?}")));
    }
    let function = function.clone().unbind();
    Ok(match dtype {
        DType::F16 => callback(function, f16::to_f64, f16::from_f64),
        DType::Bf16 => callback(function, bf16::to_f64, bf16::from_f64),
        DType::F32 => callback(function, f32::from, f32::from),
        DType::F64 => callback(function, f64::from, f64::from),
        DType::I8 => callback(function, i8::from, i8::from),
        DType::U8 => callback(function, u8::from, u8::from),
        DType::I32 => callback(function, i32::from, i32::from),
        DType::U32 => callback(function, u32::from, u32::from),
        DType::I64 => callback(function, i64::from, i64::from),
        DType::U64 => callback(function, u64::from, u64::from),
        other => return Err(invalid(format!("a callable cannot reduce {other}"))),
    })
}

/// The library's function that is called `name`.
#[inline]
pub fn built_in(name: &str) -> PyResult<Function> {
    let function = name.parse().ok().filter(|function: &Function| !function.is_custom());
    function.ok_or_else(|| invalid(format!("there is no function {name:?}; use sum, max, min or product")))
}

/// A length for each rank, or a start and a length.
pub fn layout(blocks: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let packed = blocks.extract::<Vec<usize>>().map(|counts| Layout::packed(&counts));
    let layout = packed.or_else(|_| blocks.extract::<Vec<(usize, usize)>>().map(Layout::placed));
    layout.map_err(|_| invalid("blocks must be a list of counts or of (start, count) pairs, none negative"))
}

/// The root or peer of a call.
#[inline]
pub fn rank(rank: Argument) -> PyResult<usize> {
    rank.map_or(Ok(0), |rank| rank.extract().map_err(|_| invalid(format!("there is no rank {rank:?}"))))
}

/// A call with no buffers, for `check`.
pub fn described(
    op: &str,
    count: usize,
    dtype: &str,
    rank: usize,
    function: &str,
    compressed: bool,
) -> PyResult<Call> {
    let mut call = Call::new(named("call", op)?, count, named("element type", dtype)?);
    (call.root, call.peer, call.function) = (rank, rank, built_in(function)?);
    if compressed {
        call.types.wire = DType::F16;
    }
    Ok(call)
}

/// Calls `function` for each pair of elements. An exception is printed, and fails the call.
fn callback<T, P>(function: Py<PyAny>, to_python: fn(T) -> P, from_python: fn(P) -> T) -> Reduction
where
    T: Element,
    P: for<'py> IntoPyObject<'py> + for<'py> FromPyObjectOwned<'py> + 'static,
{
    Reduction::ordered(move |left, right| {
        let result = reducing(|| {
            Python::try_attach(|py| {
                let function = function.bind(py);
                let result = function.call1((to_python(left), to_python(right)));
                let element = result.and_then(|result| result.extract::<P>().map_err(Into::into));
                element.map_err(|error| error.write_unraisable(py, Some(function))).ok()
            })
        });
        from_python(result.flatten().unwrap_or_else(|| std::panic::resume_unwind(Box::new(()))))
    })
}
