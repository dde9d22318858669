//! The statistics of a sampled relation that a draft is generated from.

use rulebound_core::{Dialect, types::DataType};

pub struct RelationProfile {
    pub datasource: String,
    pub dialect: Option<Dialect>,
    pub writable_schemas: Vec<String>,
    pub schema: String,
    pub table: String,
    pub row_count: u64,
    /// Whether the sample is the whole relation.
    pub is_complete: bool,
    pub columns: Vec<ColumnProfile>,
    /// The most likely key first.
    pub keys: Vec<CandidateKey>,
}

pub struct ColumnProfile {
    pub name: String,
    /// `None` if the language has no type for the column.
    pub ty: Option<DataType>,
    /// The declared length of a text column.
    pub max_chars: Option<u32>,
    /// The number of values with leading or trailing whitespace.
    pub padded_count: u64,
    /// Values that probably mean NULL.
    pub null_tokens: Vec<String>,
    pub cast: Option<SuggestedCast>,
    /// Why `ty` or `cast` is `None`. Empty if that needs no explanation.
    pub remark: String,
}

/// The options of a `cast` step. An empty option is not set.
pub struct SuggestedCast {
    pub to: DataType,
    pub format: String,
    pub thousands: String,
    pub decimal_mark: String,
    /// The number of sampled rows that the cast would fail.
    pub failure_count: u64,
}

/// Columns that are unique and non-null in the sample.
pub struct CandidateKey {
    pub columns: Vec<String>,
    /// Whether a unique index and NOT NULL constraints guarantee it.
    pub is_enforced: bool,
    pub is_primary: bool,
}
