//! Record batches whose columns are identified by position.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array},
    buffer::BooleanBuffer,
    compute::{filter_record_batch, take_record_batch},
    datatypes::{Field, Schema},
};
use futures_util::stream::BoxStream;
use rulebound_core::Result;
use rulebound_kernels::ScannedBatch;

use crate::errors::{build_internal_error, translate_arrow_error};

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;
pub type ScanStream = BoxStream<'static, Result<ScannedBatch>>;

const MAX_BATCH_ROWS: usize = 8_192;
pub const BATCH_BYTES: usize = 1 << 20;

/// Batches with the same column types have equal schemas.
pub fn build_batch(columns: Vec<ArrayRef>, row_count: usize) -> Result<RecordBatch> {
    let fields =
        columns.iter().enumerate().map(|(index, array)| Field::new(index.to_string(), array.data_type().clone(), true));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let options = RecordBatchOptions::new().with_row_count(Some(row_count));
    RecordBatch::try_new_with_options(schema, columns, &options).map_err(translate_arrow_error)
}

pub fn get_column(batch: &RecordBatch, index: usize) -> Result<&ArrayRef> {
    batch.columns().get(index).ok_or_else(|| build_internal_error(format!("a batch has no column {index}")))
}

pub fn list_columns(batch: &RecordBatch, indexes: &[usize]) -> Result<Vec<ArrayRef>> {
    indexes.iter().map(|index| get_column(batch, *index).cloned()).collect()
}

pub fn append_columns(batch: &RecordBatch, added: impl IntoIterator<Item = ArrayRef>) -> Result<RecordBatch> {
    build_batch(batch.columns().iter().cloned().chain(added).collect(), batch.num_rows())
}

pub fn filter_batch(batch: &RecordBatch, mask: BooleanBuffer) -> Result<RecordBatch> {
    if mask.count_set_bits() == mask.len() {
        return Ok(batch.clone());
    }
    filter_record_batch(batch, &BooleanArray::new(mask, None)).map_err(translate_arrow_error)
}

pub fn to_boolean_array(mask: BooleanBuffer) -> ArrayRef {
    Arc::new(BooleanArray::new(mask, None))
}

/// The rows in which a condition is true, and not NULL.
pub fn find_true_rows(condition: &dyn Array) -> Result<BooleanBuffer> {
    let condition = condition.as_boolean_opt().ok_or_else(|| build_internal_error("a condition is not boolean"))?;
    Ok(condition.nulls().map_or_else(|| condition.values().clone(), |nulls| condition.values() & nulls.inner()))
}

pub fn find_valid_rows(values: &dyn Array) -> BooleanBuffer {
    values.nulls().map_or_else(|| BooleanBuffer::new_set(values.len()), |nulls| nulls.inner().clone())
}

/// How many rows make `batch_bytes`, if `row_count` rows have `byte_count`.
pub fn choose_batch_rows(batch_bytes: usize, row_count: usize, byte_count: usize) -> usize {
    (batch_bytes / (byte_count / row_count.max(1)).max(1)).clamp(1, MAX_BATCH_ROWS)
}

/// For a slice, which would be accounted at the size of the batch that it is part of.
pub fn copy_batch(batch: &RecordBatch) -> Result<RecordBatch> {
    let copy = take_record_batch(batch, &UInt32Array::from_iter_values(0..batch.num_rows() as u32));
    build_batch(copy.map_err(translate_arrow_error)?.columns().into(), batch.num_rows())
}
