//! The Arrow type that holds the values of each type of the language.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType as ArrowType};
use rulebound_core::types::DataType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Representation {
    Boolean,
    /// An integer of any size, a date as days since 1970, a time as microseconds since midnight, or a timestamp as
    /// microseconds since 1970. A `timestamptz` is in UTC.
    Int64,
    /// The unscaled value of a decimal with up to 38 digits. The Arrow type has scale 0: the language's type has the
    /// real one.
    Decimal128,
    Decimal256,
    /// Always finite, and never -0.
    Float64,
    /// Text, JSON as its text, or a uuid in lowercase.
    Text,
    Binary,
}

impl Representation {
    pub fn from_type(ty: DataType) -> Self {
        match ty {
            DataType::Boolean => Self::Boolean,
            DataType::Smallint
            | DataType::Integer
            | DataType::Bigint
            | DataType::Date
            | DataType::Time
            | DataType::Timestamp
            | DataType::Timestamptz => Self::Int64,
            DataType::Decimal { precision, .. } if precision <= DECIMAL128_MAX_PRECISION.into() => Self::Decimal128,
            DataType::Decimal { .. } => Self::Decimal256,
            DataType::Double => Self::Float64,
            DataType::Text | DataType::Varchar(_) | DataType::Uuid | DataType::Json => Self::Text,
            DataType::Binary => Self::Binary,
        }
    }

    /// Offsets have 64 bits, so that no batch of long values can overflow them.
    pub fn get_arrow_type(self) -> ArrowType {
        match self {
            Self::Boolean => ArrowType::Boolean,
            Self::Int64 => ArrowType::Int64,
            Self::Decimal128 => ArrowType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
            Self::Decimal256 => ArrowType::Decimal256(DECIMAL256_MAX_PRECISION, 0),
            Self::Float64 => ArrowType::Float64,
            Self::Text => ArrowType::LargeUtf8,
            Self::Binary => ArrowType::LargeBinary,
        }
    }
}
