//! The columns of a batch to load, by their representation.

use arrow::{
    array::{
        Array, AsArray, BooleanArray, Decimal128Array, Decimal256Array, Float64Array, Int64Array, LargeBinaryArray,
        LargeStringArray, RecordBatch,
    },
    buffer::NullBuffer,
};
use rulebound_core::{Error, Reason, Result};
use rulebound_kernels::Representation;
use rulebound_sql::program::LoadedColumn;

pub enum Values<'a> {
    Boolean(&'a BooleanArray),
    Int64(&'a Int64Array),
    Decimal128(&'a Decimal128Array),
    Decimal256(&'a Decimal256Array),
    Float64(&'a Float64Array),
    Text(&'a LargeStringArray),
    Binary(&'a LargeBinaryArray),
}

pub struct BatchColumn<'a> {
    pub definition: &'a LoadedColumn,
    pub array: &'a dyn Array,
    pub values: Values<'a>,
    nulls: Option<&'a NullBuffer>,
}

impl BatchColumn<'_> {
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.is_some_and(|nulls| nulls.is_null(row))
    }
}

pub fn build_encode_error(column: &LoadedColumn) -> Error {
    Reason::Internal.with_message(format!("a value for `{}` cannot be encoded as {}", column.name, column.ty))
}

pub fn list_batch_columns<'a>(batch: &'a RecordBatch, columns: &'a [LoadedColumn]) -> Result<Vec<BatchColumn<'a>>> {
    let downcast_column = |index: usize, definition: &'a LoadedColumn| {
        let array = batch.columns().get(index).filter(|_| batch.num_columns() == columns.len())?;
        let values = match Representation::from_type(definition.ty) {
            Representation::Boolean => Values::Boolean(array.as_boolean_opt()?),
            Representation::Int64 => Values::Int64(array.as_primitive_opt()?),
            Representation::Decimal128 => Values::Decimal128(array.as_primitive_opt()?),
            Representation::Decimal256 => Values::Decimal256(array.as_primitive_opt()?),
            Representation::Float64 => Values::Float64(array.as_primitive_opt()?),
            Representation::Text => Values::Text(array.as_string_opt()?),
            Representation::Binary => Values::Binary(array.as_binary_opt()?),
        };
        Some(BatchColumn { definition, array, values, nulls: array.nulls() })
    };
    let columns = columns.iter().enumerate();
    columns.map(|(index, column)| downcast_column(index, column).ok_or_else(|| build_encode_error(column))).collect()
}

/// The shortest decimal of the largest 4-byte float is above it.
pub fn narrow_float(value: f64) -> f32 {
    (value as f32).clamp(f32::MIN, f32::MAX)
}
