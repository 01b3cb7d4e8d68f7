//! Python's buffers as the operands of calls, and the library's as Python's.
//!
//! # What is trusted
//!
//! Python cannot lend a buffer exclusively. The program must not use what a running call writes, nor write what
//! it reads, from a thread or from a process that shares the memory. If it does, it gets wrong elements: no
//! byte of a buffer is ever used as a length or an address.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;

use accl_peer::{DType, Input, Output, Source, Target};
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyTuple};

use crate::error::{invalid, named};

/// An argument that a call reads or writes.
#[derive(Default)]
pub enum Operand {
    /// `None`.
    #[default]
    Absent,
    /// Any buffer, or an `Untyped`.
    Memory(Memory),
    /// A `Streamed`.
    Stream { id: u8, count: usize, dtype: DType },
}

/// Contiguous elements, which their owner can neither free nor move while this exists.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    dtype: DType,
    writable: bool,
    /// Whether [`Operand::check_output`] has passed it. Until then it gives no bytes to write.
    is_output: Cell<bool>,
    _hold: Hold,
}

// SAFETY: the memory belongs to no thread, and each kind of `Hold` may be dropped on any.
unsafe impl Send for Memory {}

impl Operand {
    /// Reads an argument. If it is `kept` beyond the call, dropping it will not need the interpreter.
    #[inline]
    pub fn new(object: Option<&Bound<'_, PyAny>>, kept: bool) -> PyResult<Self> {
        let Some(object) = object else { return Ok(Self::Absent) };
        let Ok(tuple) = object.cast::<PyTuple>() else {
            return Memory::new(object, None, kept).map(Self::Memory);
        };
        if let Ok((dtype, buffer)) = tuple.extract::<(String, Bound<'_, PyAny>)>() {
            return Memory::new(&buffer, Some(named("element type", &dtype)?), kept).map(Self::Memory);
        }
        let wrong = |_| {
            PyTypeError::new_err("a buffer, Untyped(dtype, buffer) or Streamed(id, count, dtype) is required")
        };
        let (id, count, dtype): (u8, usize, String) = tuple.extract().map_err(wrong)?;
        Ok(Self::Stream { id, count, dtype: named("element type", &dtype)? })
    }

    /// How many elements it has.
    pub fn count(&self) -> usize {
        match self {
            Self::Absent => 0,
            Self::Memory(memory) => memory.len >> memory.dtype.width().trailing_zeros(),
            Self::Stream { count, .. } => *count,
        }
    }

    /// Whether it is memory that must not be written.
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Memory(Memory { writable: false, .. }))
    }

    /// Whether both are the same elements.
    pub fn is(&self, other: &Self) -> bool {
        let (Self::Memory(one), Self::Memory(other)) = (self, other) else { return false };
        (one.start, one.len, one.dtype) == (other.start, other.len, other.dtype)
    }

    /// Checks that a call can write this while it reads `inputs`, and so makes it an [`Output`].
    pub fn check_output(&self, inputs: &[&Self]) -> PyResult<()> {
        let Self::Memory(output) = self else { return Ok(()) };
        let ends = |memory: &Memory| (memory.start.addr().get(), memory.start.addr().get() + memory.len);
        let overlaps = |input: &&Self| {
            let Self::Memory(input) = input else { return false };
            let (input, output) = (ends(input), ends(output));
            input.0.max(output.0) < input.1.min(output.1)
        };
        if !output.writable {
            Err(invalid("the buffer that this call writes is read-only"))
        } else if inputs.iter().any(overlaps) {
            Err(invalid("the output overlaps an input; pass separate buffers, or make the call in place"))
        } else {
            output.is_output.set(true);
            Ok(())
        }
    }
}

impl Input for Operand {
    #[inline]
    fn dtype(&self) -> Option<DType> {
        match self {
            Self::Absent => None,
            Self::Memory(Memory { dtype, .. }) | Self::Stream { dtype, .. } => Some(*dtype),
        }
    }

    #[inline]
    fn source(&self) -> Source<'_> {
        match *self {
            Self::Absent => Source::Bytes(&[]),
            Self::Memory(Memory { start, len, .. }) => {
                // SAFETY: the hold keeps these bytes in place. The program must not write to the
                // buffers of a call that is running, as with any extension that releases the lock.
                Source::Bytes(unsafe { std::slice::from_raw_parts(start.as_ptr(), len) })
            }
            Self::Stream { id, count, .. } => Source::Stream { id, count },
        }
    }
}

impl Output for Operand {
    #[inline]
    fn dtype(&self) -> Option<DType> {
        Input::dtype(self)
    }

    #[inline]
    fn target(&mut self) -> Target<'_> {
        match *self {
            Self::Memory(Memory { start, len, ref is_output, .. }) if is_output.get() => {
                // SAFETY: as for `source`; `check_output` has found that the bytes are writable,
                // and that no input of the call shares them.
                Target::Bytes(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), len) })
            }
            Self::Stream { id, count, .. } => Target::Stream { id, count },
            _ => Target::Bytes(&mut []),
        }
    }
}

/// Memory that the ranks on this host read in place.
#[pyclass(frozen, module = "accl_peer")]
pub struct SharedBuffer {
    start: usize,
    len: usize,
    /// Never borrowed again, since Python may be writing to it.
    _bytes: accl_peer::SharedBuffer<u8>,
}

impl From<accl_peer::SharedBuffer<u8>> for SharedBuffer {
    fn from(mut bytes: accl_peer::SharedBuffer<u8>) -> Self {
        Self { len: bytes.len(), start: bytes.as_mut_ptr().expose_provenance(), _bytes: bytes }
    }
}

#[pymethods]
impl SharedBuffer {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let start = std::ptr::with_exposed_provenance_mut(this.get().start);
        let len = this.get().len as isize;
        // SAFETY: Python passes a valid `view`, which takes a reference to the owner of the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

enum Hold {
    Export(#[expect(dead_code, reason = "it is only dropped")] Export),
    /// Slower to make, but the progress thread can drop it without waiting for the interpreter.
    View(#[expect(dead_code, reason = "it is only dropped")] Py<PyMemoryView>),
}

impl Memory {
    #[inline]
    fn new(object: &Bound<'_, PyAny>, dtype: Option<DType>, kept: bool) -> PyResult<Self> {
        let view = kept.then(|| PyMemoryView::from(object)).transpose()?;
        let export = Export::new(view.as_deref().unwrap_or(object))?;
        let raw = &*export.0;
        // SAFETY: `raw` has been filled in, and its format is null or a C string that lives as long.
        let (contiguous, format) = unsafe {
            let format = if raw.format.is_null() { c"B" } else { CStr::from_ptr(raw.format) };
            (ffi::PyBuffer_IsContiguous(raw, b'C' as c_char) != 0, format.to_bytes())
        };
        if !contiguous {
            return Err(invalid("the buffer is not contiguous in C order; pass a copy that is"));
        }
        // Objects and big-endian numbers are not just bytes, whatever type is claimed for them.
        let claimed = dtype.filter(|_| !format.iter().any(|code| b"O>!".contains(code)));
        let Some(len) = usize::try_from(raw.len).ok().filter(|&len| len == 0 || !raw.buf.is_null()) else {
            return Err(invalid("the object gave a buffer with no address, or a negative length"));
        };
        Ok(Self {
            start: NonNull::new(raw.buf.cast()).unwrap_or(NonNull::dangling()),
            len,
            dtype: claimed.map_or_else(|| element_type(format, raw.itemsize), Ok)?,
            writable: raw.readonly == 0,
            is_output: Cell::new(false),
            _hold: view.map_or(Hold::Export(export), |view| Hold::View(view.unbind())),
        })
    }
}

/// An object's buffer. It is boxed because it may point into itself. `PyUntypedBuffer` would turn
/// down scalars and `ctypes` arrays, which have no shape or no strides.
struct Export(Box<ffi::Py_buffer>);

impl Export {
    #[inline]
    fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: both pointers are valid, and `object` shows that the interpreter is attached.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *raw, ffi::PyBUF_FULL_RO) } {
            0 => Ok(Self(raw)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it was filled in by `PyObject_GetBuffer`, and is released once, while attached.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// The type of elements of `width` bytes that have this `format`, in the `struct` module's notation.
#[inline]
fn element_type(format: &[u8], width: isize) -> PyResult<DType> {
    let code = match format {
        [code] | [b'@' | b'=' | b'<', code] => *code,
        [b'>' | b'!', _] => return Err(invalid("the buffer is big-endian; pass a little-endian copy")),
        _ => 0,
    };
    Ok(match (code, width) {
        (b'e', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'd', 8) => DType::F64,
        (b'b', 1) => DType::I8,
        (b'B' | b'c', 1) => DType::U8,
        (b'i' | b'l', 4) => DType::I32,
        (b'I' | b'L', 4) => DType::U32,
        (b'l' | b'q' | b'n', 8) => DType::I64,
        (b'L' | b'Q' | b'N', 8) => DType::U64,
        _ => {
            let format = format.escape_ascii();
            return Err(invalid(format!(
                "elements of format \"{format}\" are not supported; to move plain data, pass Untyped(\"u8\", buffer)"
            )));
        }
    })
}
