//! Element types and reduction functions.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, VariantArray, VariantNames};

pub use half::f16;

#[cfg(target_endian = "big")]
compile_error!("buffers go on the wire as they are, and the wire is little-endian");

/// An element type. The numbers are those of upstream's driver.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    FromRepr,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[repr(u8)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16 = 2,
    /// IEEE single precision.
    F32 = 3,
    /// IEEE double precision.
    F64 = 4,
    /// A signed 32-bit integer.
    I32 = 5,
    /// A signed 64-bit integer.
    I64 = 6,
}

impl DType {
    /// Bytes in one element.
    #[inline]
    pub const fn width(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

/// A reduction function (A1). The numbers are those of upstream's driver.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    FromRepr,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[repr(u8)]
#[non_exhaustive]
pub enum Function {
    /// `left + right`. Integers wrap.
    #[default]
    Sum = 0,
    /// `if left > right { left } else { right }`.
    Max = 1,
}

/// A Rust type that can cross the wire.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Its name on the wire.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })*
    };
}

elements!(f16 => F16, f32 => F32, f64 => F64, i32 => I32, i64 => I64);
