//! Compares the keys of rows, in a byte encoding that has the order of an ascending sort.

use arrow::{
    array::{ArrayRef, RecordBatch},
    buffer::BooleanBuffer,
    row::{OwnedRow, RowConverter, Rows, SortField},
};
use futures_util::{StreamExt, TryStreamExt};
use rulebound_core::Result;

use crate::{
    batches::{BatchStream, append_columns, list_columns, to_boolean_array},
    errors::translate_arrow_error,
    resources::{RunContext, Spool},
};

/// Takes its column types from the first batch.
pub struct KeyEncoder {
    columns: Vec<usize>,
    converter: Option<RowConverter>,
}

impl KeyEncoder {
    pub fn new(columns: &[usize]) -> Self {
        Self { columns: columns.into(), converter: None }
    }

    pub fn encode_keys(&mut self, batch: &RecordBatch) -> Result<Rows> {
        let arrays = list_columns(batch, &self.columns)?;
        let build_field = |array: &ArrayRef| SortField::new(array.data_type().clone());
        let converter =
            self.converter.take().map_or_else(|| RowConverter::new(arrays.iter().map(build_field).collect()), Ok);
        self.converter
            .insert(converter.map_err(translate_arrow_error)?)
            .convert_columns(&arrays)
            .map_err(translate_arrow_error)
    }
}

/// Finds where the key changes in rows that are sorted by it.
pub struct KeyBoundaries {
    encoder: KeyEncoder,
    last_key: Option<OwnedRow>,
    is_last_key_repeated: bool,
    pub key_count: u64,
    /// The keys that have more than one row.
    pub repeated_key_count: u64,
}

impl KeyBoundaries {
    pub fn new(columns: &[usize]) -> Self {
        Self {
            encoder: KeyEncoder::new(columns),
            last_key: None,
            is_last_key_repeated: false,
            key_count: 0,
            repeated_key_count: 0,
        }
    }

    /// Returns the rows that are the first of their key.
    pub fn find_first_rows(&mut self, batch: &RecordBatch) -> Result<BooleanBuffer> {
        let (keys, last_key) = (self.encoder.encode_keys(batch)?, self.last_key.take());
        let mut previous_key = last_key.as_ref().map(OwnedRow::row);
        let is_first = BooleanBuffer::collect_bool(keys.num_rows(), |row| {
            let is_repeat = previous_key.replace(keys.row(row)) == Some(keys.row(row));
            self.key_count += u64::from(!is_repeat);
            self.repeated_key_count += u64::from(is_repeat && !self.is_last_key_repeated);
            self.is_last_key_repeated = is_repeat;
            !is_repeat
        });
        self.last_key = previous_key.map(|key| key.owned());
        Ok(is_first)
    }
}

/// Adds a column that is true in the first row of each key.
pub fn mark_first_rows(sorted: BatchStream, key_columns: &[usize]) -> BatchStream {
    let mut boundaries = KeyBoundaries::new(key_columns);
    let mut mark_batch =
        move |batch: RecordBatch| append_columns(&batch, [to_boolean_array(boundaries.find_first_rows(&batch)?)]);
    sorted.map(move |batch| batch.and_then(&mut mark_batch)).boxed()
}

/// Also returns the number of keys that have more than one row.
pub async fn spool_sorted_rows(
    context: &RunContext,
    mut sorted: BatchStream,
    key_columns: &[usize],
) -> Result<(Spool, u64)> {
    let (mut spool, mut boundaries) = (Spool::new(context), KeyBoundaries::new(key_columns));
    while let Some(batch) = sorted.try_next().await? {
        boundaries.find_first_rows(&batch)?;
        spool.append_batch(batch)?;
    }
    Ok((spool, boundaries.repeated_key_count))
}
