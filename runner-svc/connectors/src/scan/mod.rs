//! Decodes the rows of a query into batches of Arrow arrays.

mod column;

pub(crate) use column::ColumnBuilder;
use rulebound_core::{Error, Reason, Result};
use rulebound_kernels::ScannedBatch;
use rulebound_sql::program::ScannedColumn;

const MAX_BATCH_ROWS: usize = 8_192;
const MAX_BATCH_BYTES: usize = 1 << 20;

pub(crate) fn build_decode_error() -> Error {
    Reason::DatabaseError.with_message("the database returned a value that is not of its column's type")
}

pub(crate) struct BatchBuilder {
    pub columns: Vec<ColumnBuilder>,
    row_count: usize,
    byte_count: usize,
}

impl BatchBuilder {
    pub fn new(columns: &[ScannedColumn]) -> Self {
        Self { columns: columns.iter().map(ColumnBuilder::new).collect(), row_count: 0, byte_count: 0 }
    }

    /// Follows the values of a row that took `wire_bytes`. Returns whether the batch is full.
    pub fn end_row(&mut self, wire_bytes: usize) -> bool {
        self.row_count += 1;
        // NULL takes one bit on the wire, and 8 bytes in an array.
        self.byte_count += wire_bytes.max(8 * self.columns.len());
        self.row_count == MAX_BATCH_ROWS || self.byte_count >= MAX_BATCH_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.row_count == 0
    }

    pub fn finish_batch(&mut self) -> Result<ScannedBatch> {
        let row_count = std::mem::take(&mut self.row_count);
        self.byte_count = 0;
        let columns = self.columns.iter_mut().map(|column| column.finish_array(row_count)).collect::<Result<_>>()?;
        Ok(ScannedBatch { row_count, columns })
    }
}
