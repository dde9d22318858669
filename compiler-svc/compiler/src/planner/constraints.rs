//! Derives a column's constraints from its declared type and its storage. Those that cannot be violated are omitted.

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::{
    documents::{Column, Field, Storage},
    logical::{Constraint, get_storage_range},
};
use rulebound_sql::floats::FloatFormat;

fn get_declared_chars(ty: DataType) -> Option<u32> {
    if let DataType::Varchar(length) = ty { Some(length) } else { None }
}

fn get_stored_chars(storage: &Storage) -> Option<u32> {
    if let Storage::Text { max_chars, .. } = storage { *max_chars } else { None }
}

pub fn list_source_constraints(field: &Field, column: &Column) -> Vec<Constraint> {
    let can_exceed = |length: &u32| get_stored_chars(&column.storage).is_none_or(|stored| stored > *length);
    let max_chars = get_declared_chars(field.ty).filter(can_exceed).map(Constraint::MaxChars);
    max_chars.into_iter().chain(field.not_null.then_some(Constraint::NotNull)).collect()
}

/// What a value of type `declared` must satisfy for `column` to store it with nothing truncated, padded or rounded.
pub fn list_storage_constraints(declared: DataType, column: &Column, dialect: Dialect) -> Vec<Constraint> {
    let max_chars = get_declared_chars(declared).into_iter().chain(get_stored_chars(&column.storage)).min();
    let mut constraints = Vec::from_iter(max_chars.filter(|_| declared.is_text()).map(Constraint::MaxChars));
    match (&column.storage, dialect) {
        (Storage::Timestamptz { .. }, Dialect::Mysql) => constraints.push(Constraint::UnixTimeRange),
        (Storage::Json { verbatim: false }, Dialect::Postgres) => constraints.push(Constraint::ValidJsonEscapes),
        (_, Dialect::Mysql | Dialect::Postgres) => {}
    }
    match column.storage {
        Storage::Text { max_bytes, padded, .. } => {
            constraints.extend(max_bytes.filter(|_| declared.is_text()).map(Constraint::MaxBytes));
            constraints.extend((padded && declared.is_text()).then_some(Constraint::NoTrailingSpace));
        }
        Storage::Binary { max_bytes, padded } => {
            constraints.extend(max_bytes.map(Constraint::MaxBytes));
            constraints.extend(max_bytes.filter(|_| padded).map(Constraint::MinBytes));
        }
        Storage::Enum { ref labels, .. } => constraints.push(Constraint::OneOf(labels.clone())),
        Storage::Integer { bytes, unsigned } => {
            let (min, max) = get_storage_range(bytes, unsigned);
            let is_narrower = declared.get_integer_range().is_none_or(|(low, high)| low < min || high > max);
            constraints.extend(is_narrower.then_some(Constraint::IntegerRange { bytes, unsigned }));
        }
        // MySQL's `tinyint(1)`.
        Storage::Boolean => {
            constraints.extend(declared.is_integer().then_some(Constraint::IntegerRange { bytes: 1, unsigned: false }));
        }
        Storage::Decimal { unsigned, .. } => constraints.extend(unsigned.then_some(Constraint::NonNegative)),
        Storage::Float => {
            if let Some(format) = FloatFormat::from_column(column, dialect) {
                constraints.extend(format.is_unsigned.then_some(Constraint::NonNegative));
                constraints.extend(format.is_single_precision.then_some(Constraint::SinglePrecision));
            }
        }
        Storage::Time { digits } | Storage::Timestamp { digits } | Storage::Timestamptz { digits } => {
            constraints.extend((digits < 6).then_some(Constraint::MaxFractionDigits(digits)));
        }
        Storage::UnboundedDecimal
        | Storage::Double
        | Storage::Date
        | Storage::Uuid
        | Storage::Json { .. }
        | Storage::Unsupported => {}
    }
    constraints
}
