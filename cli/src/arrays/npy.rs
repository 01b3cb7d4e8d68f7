//! NumPy's `.npy` format.

use std::io::{self, Write};

use accl_peer::DType;
use npyz::{Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};

use super::Array;

/// The first bytes of every file.
pub const MAGIC: &[u8] = b"\x93NUMPY";

/// Reads a whole file, of either byte order and either index order.
pub fn decode(mut bytes: Vec<u8>) -> Result<Array, String> {
    check_header_size(&bytes)?;
    let mut data = &bytes[..];
    let header = NpyHeader::from_reader(&mut data).map_err(|error| format!("it is no .npy file: {error}"))?;
    let (dtype, endianness) = element_type(&header.dtype())?;
    let (shape, found) = (header.shape().to_vec(), data.len());
    let needed = shape.iter().fold(dtype.width() as u64, |product, &length| product.saturating_mul(length));
    if found as u64 != needed {
        return Err(format!("it holds {found} bytes of data, but {dtype} of shape {shape:?} takes {needed}"));
    }
    bytes.drain(..bytes.len() - found);
    if endianness == Endianness::Big {
        bytes.chunks_exact_mut(dtype.width()).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        bytes = last_index_fastest(&bytes, dtype.width(), &header);
    }
    Ok(Array { dtype, shape, bytes })
}

/// Writes what goes before an array's bytes.
pub fn write_header(array: &Array, out: &mut impl Write) -> io::Result<()> {
    let name = name(array.dtype).map_err(io::Error::other)?;
    let dtype = npyz::DType::Plain(format!("<{name}").parse().map_err(io::Error::other)?);
    WriteOptions::new_header_only().dtype(dtype).shape(&array.shape).writer(out).write_header_only().map(drop)
}

/// NumPy's name for `dtype`, if it has one.
pub fn name(dtype: DType) -> Result<&'static str, String> {
    let known = NAMES.iter().find(|(known, _)| *known == dtype);
    known.map(|(_, name)| *name).ok_or_else(|| format!("a .npy file cannot hold {dtype}; use a raw file"))
}

/// NumPy's names for the element types, without the byte order.
const NAMES: [(DType, &str); 9] = [
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::I8, "i1"),
    (DType::U8, "u1"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
];

/// The header is a Python literal, and its parser is slow on nested ones. A plain array's has two brackets.
fn check_header_size(file: &[u8]) -> Result<(), String> {
    let (length, text) = match file.strip_prefix(MAGIC) {
        Some([1, _, a, b, text @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), text),
        Some([_, _, a, b, c, d, text @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), text),
        _ => return Err("it does not start as a .npy file does".into()),
    };
    let text = text.get(..length as usize).ok_or("it ends within its header")?;
    if length > 10_000 || text.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        return Err("its header is not that of a plain array of numbers".into());
    }
    Ok(())
}

fn element_type(descr: &npyz::DType) -> Result<(DType, Endianness), String> {
    if let npyz::DType::Plain(plain) = descr
        && let Some((dtype, _)) = NAMES.iter().find(|(_, name)| plain.to_string()[1..] == **name)
    {
        return Ok((*dtype, plain.endianness()));
    }
    Err(format!(
        "it holds {}, but the types are float16, float32, float64, and integers of 8, 32 and 64 bits",
        descr.descr()
    ))
}

/// Puts the elements in the order in which NumPy's `ravel` gives them.
fn last_index_fastest(bytes: &[u8], width: usize, header: &NpyHeader) -> Vec<u8> {
    let mut ordered = Vec::with_capacity(bytes.len());
    for position in 0..header.len() {
        let (mut rest, mut stored) = (position, 0);
        for (length, stride) in header.shape().iter().zip(header.strides()).rev() {
            stored += rest % length * stride;
            rest /= length;
        }
        ordered.extend_from_slice(&bytes[stored as usize * width..][..width]);
    }
    ordered
}
