//! Element types and reduction functions.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, VariantArray, VariantNames};

pub use half::{bf16, f16};

#[cfg(target_endian = "big")]
compile_error!("buffers go on the wire as they are, and the wire is little-endian");

/// An element type. The numbers up to 6 are those of upstream's driver.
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
    /// A signed byte.
    I8 = 1,
    /// An unsigned byte.
    U8 = 7,
    /// An unsigned 32-bit integer.
    U32 = 8,
    /// An unsigned 64-bit integer.
    U64 = 9,
    /// The top half of an f32.
    Bf16 = 10,
}

impl DType {
    /// The types that the firmware has.
    pub const FIRMWARE: &[Self] = &[Self::F16, Self::F32, Self::F64, Self::I32, Self::I64];

    /// Bytes in one element.
    #[inline]
    pub const fn width(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }
}

/// A reduction function (A1). The numbers of sum and max are those of upstream's driver.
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
    /// `if left < right { left } else { right }`.
    Min = 2,
    /// `left * right`. Integers wrap.
    Product = 3,
    /// The caller's own function, in any order.
    Commutative = 4,
    /// The caller's own function, with lower ranks always on the left.
    Ordered = 5,
}

impl Function {
    /// The functions that the firmware has.
    pub const FIRMWARE: &[Self] = &[Self::Sum, Self::Max];

    /// Whether the caller supplies the function.
    #[inline]
    pub fn is_custom(self) -> bool {
        matches!(self, Self::Commutative | Self::Ordered)
    }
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

elements!(f16 => F16, f32 => F32, f64 => F64, i32 => I32, i64 => I64, i8 => I8, u8 => U8, u32 => U32, u64 => U64, bf16 => Bf16);
