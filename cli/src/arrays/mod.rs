//! The buffers of `accl call` as files: raw little-endian elements, or `.npy` by extension.

mod npy;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use accl_peer::{DType, f16};

/// Elements in memory: little-endian, last index fastest.
pub struct Array {
    /// The element type.
    pub dtype: DType,
    /// The length of each dimension.
    pub shape: Vec<u64>,
    /// The elements.
    pub bytes: Vec<u8>,
}

impl Array {
    /// Reads a file. A raw file needs `dtype`, and a `.npy` file must agree with it.
    pub fn read(path: &Path, dtype: Option<DType>) -> Result<Self, String> {
        let bytes = read_bytes(path).map_err(|error| format!("cannot read it: {error}"))?;
        if is_npy(path) {
            let array = npy::decode(bytes)?;
            return match dtype {
                Some(dtype) if dtype != array.dtype => {
                    Err(format!("it holds {}, but the call is of {dtype}", array.dtype))
                }
                _ => Ok(array),
            };
        }
        if bytes.starts_with(npy::MAGIC) {
            return Err("it is a NumPy file, so its name must end in .npy".into());
        }
        let dtype = dtype.ok_or("a raw file does not say its element type: give --dtype")?;
        let (length, width) = (bytes.len(), dtype.width());
        if !length.is_multiple_of(width) {
            return Err(format!(
                "it holds {length} bytes, which is no multiple of the {width} of one {dtype}"
            ));
        }
        Ok(Self { dtype, shape: vec![(length / width) as u64], bytes })
    }

    /// A row of `elements` zeros.
    pub fn zeros(dtype: DType, elements: usize) -> Result<Self, String> {
        let (mut bytes, length) = (Vec::new(), elements.saturating_mul(dtype.width()));
        bytes.try_reserve_exact(length).map_err(|_| format!("{elements} {dtype} do not fit in memory"))?;
        bytes.resize(length, 0);
        Ok(Self { dtype, shape: vec![elements as u64], bytes })
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.bytes.len() / self.dtype.width()
    }

    /// Checks that the format which `path`'s extension names can hold the elements.
    pub fn fits(&self, path: &Path) -> Result<(), String> {
        if is_npy(path) { npy::name(self.dtype).map(drop) } else { Ok(()) }
    }

    /// Writes the elements in the format that `path`'s extension names.
    pub fn write(&self, path: &Path, mut out: &mut dyn Write) -> io::Result<()> {
        if is_npy(path) {
            npy::write_header(self, &mut out)?;
        }
        out.write_all(&self.bytes)
    }

    /// Writes one element per line, with the digits that it takes to read it back exactly.
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        macro_rules! lines {
            ($type:ty) => {
                self.bytes
                    .as_chunks()
                    .0
                    .iter()
                    .try_for_each(|&raw| writeln!(out, "{:?}", <$type>::from_le_bytes(raw)))
            };
        }
        match self.dtype {
            DType::F16 => lines!(f16),
            DType::F32 => lines!(f32),
            DType::F64 => lines!(f64),
            DType::I32 => lines!(i32),
            DType::I64 => lines!(i64),
            DType::I8 => lines!(i8),
            DType::U8 => lines!(u8),
            DType::U32 => lines!(u32),
            DType::U64 => lines!(u64),
            DType::Bf16 => lines!(accl_peer::bf16),
            other => Err(io::Error::other(format!("{other} has no text form"))),
        }?;
        out.flush()
    }
}

/// The most that is read from a pipe or a device, which may have no end.
const MAX_PIPED_BYTES: u64 = 1 << 30;

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.is_file() {
        file.read_to_end(&mut bytes)?;
    } else if file.take(MAX_PIPED_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_PIPED_BYTES {
        return Err(io::Error::other(format!(
            "a pipe or device may give at most {} GiB",
            MAX_PIPED_BYTES >> 30
        )));
    }
    Ok(bytes)
}

fn is_npy(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}
