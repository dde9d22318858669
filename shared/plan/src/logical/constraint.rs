//! Conditions that a value must satisfy to be read from a column, or stored in one unchanged.

use rulebound_core::{names::Name, types::DataType};
use serde::{Deserialize, Serialize};

use crate::documents::Cause;

/// NULL violates only [`Self::NotNull`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Constraint {
    #[serde(rename = "not_null")]
    NotNull,
    #[serde(rename = "max_chars")]
    MaxChars(u32),
    #[serde(rename = "max_bytes")]
    MaxBytes(u32),
    /// A fixed-length binary column would pad a shorter value.
    #[serde(rename = "min_bytes")]
    MinBytes(u32),
    /// A fixed-length text column would drop it.
    #[serde(rename = "no_trailing_space")]
    NoTrailingSpace,
    #[serde(rename = "one_of")]
    OneOf(Vec<String>),
    /// Within the range of an integer of this size.
    #[serde(rename = "integer_range")]
    IntegerRange { bytes: u8, unsigned: bool },
    #[serde(rename = "non_negative")]
    NonNegative,
    /// A double that a 4-byte float stores, and gives back as the same shortest decimal.
    #[serde(rename = "single_precision")]
    SinglePrecision,
    /// The number of decimal places of its seconds.
    #[serde(rename = "max_fraction_digits")]
    MaxFractionDigits(u8),
    /// From 1970-01-01 00:00:01 to 2038-01-19 03:14:07.999999, the range of MySQL's `TIMESTAMP`.
    #[serde(rename = "unix_time_range")]
    UnixTimeRange,
    /// JSON with no escaped NUL and no unpaired surrogate, which PostgreSQL's `jsonb` rejects.
    #[serde(rename = "valid_json_escapes")]
    ValidJsonEscapes,
    /// The total size of this column and earlier ones, which share an index entry. NULL has size 0.
    #[serde(rename = "max_index_bytes")]
    MaxIndexBytes { columns: Vec<IndexColumn>, limit: i32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IndexColumn {
    pub name: Name,
    /// The length to which spaces pad the stored value.
    pub padded_chars: Option<u32>,
}

impl Constraint {
    pub fn get_cause(&self) -> Cause {
        match self {
            Self::NotNull => Cause::NullValue,
            Self::MaxChars(_) | Self::MaxBytes(_) | Self::MaxIndexBytes { .. } => Cause::TooLong,
            Self::MinBytes(_)
            | Self::NoTrailingSpace
            | Self::OneOf(_)
            | Self::IntegerRange { .. }
            | Self::NonNegative
            | Self::SinglePrecision
            | Self::MaxFractionDigits(_)
            | Self::UnixTimeRange
            | Self::ValidJsonEscapes => Cause::DoesNotFit,
        }
    }

    /// Whether it is well formed for a value of type `ty`.
    pub fn applies_to(&self, ty: DataType) -> bool {
        match self {
            Self::NotNull => true,
            Self::MaxChars(_) | Self::NoTrailingSpace | Self::OneOf(_) => ty.is_text(),
            Self::MaxBytes(_) => ty.is_text() || ty == DataType::Binary,
            Self::MinBytes(_) => ty == DataType::Binary,
            Self::IntegerRange { bytes, .. } => ty.is_exact_number() && (1..=8).contains(bytes),
            Self::NonNegative => ty.is_number(),
            Self::SinglePrecision => ty == DataType::Double,
            Self::MaxFractionDigits(digit_count) => ty.has_time() && *digit_count < 6,
            Self::UnixTimeRange => ty.has_date() && ty.has_time(),
            Self::ValidJsonEscapes => ty == DataType::Json,
            Self::MaxIndexBytes { columns, .. } => !columns.is_empty() && (ty.is_text() || ty == DataType::Binary),
        }
    }
}

/// The minimum and maximum of an integer of `bytes` bytes, from 1 to 8.
pub fn get_storage_range(bytes: u8, unsigned: bool) -> (i128, i128) {
    let value_count = 1_i128 << (8 * u32::from(bytes.clamp(1, 8)));
    if unsigned { (0, value_count - 1) } else { (-value_count / 2, value_count / 2 - 1) }
}
