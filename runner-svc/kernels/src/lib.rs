//! The values of the rule language as Arrow arrays, and the operations on them. No I/O.
//!
//! No kernel raises an error on a value. It gives a result or a failure [cause](rulebound_plan::documents::Cause).
//! The one exception is a text result that exceeds the size limit.

pub mod calendar;
mod canonical;
mod casts;
mod conditionals;
mod constraints;
mod expression;
mod failures;
mod floats;
mod format;
mod hashes;
mod integer;
mod logic;
mod numbers;
mod operands;
mod patterns;
mod representation;
mod rows;
mod scanned;
mod text;
mod time;
mod value_index;

pub use canonical::build_array;
pub use casts::is_uuid;
pub use constraints::ConstraintChecker;
pub use expression::{Arguments, Expression};
pub use failures::{Failures, FallibleArray};
pub use floats::widen_float;
pub use format::ValueFormatter;
pub use hashes::MaskingKey;
pub use representation::Representation;
pub use scanned::{ScannedArray, ScannedBatch};

/// The parsers of the casts from text, for one value with no surrounding spaces.
pub mod parsers {
    pub use crate::casts::{
        dates::parse_iso,
        formats::FormatParser,
        numbers::{parse_double, remove_separators},
        parse_boolean,
    };
}

#[cfg(test)]
mod tests;
