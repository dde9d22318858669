//! The merge join: matches sorted probe rows with the rows of a table that is sorted by the same key.

use std::cmp::Ordering;

use arrow::{
    array::{BooleanBufferBuilder, RecordBatch},
    buffer::BooleanBuffer,
    row::Rows,
};
use futures_util::{StreamExt, TryStreamExt};
use rulebound_core::Result;

use super::keys::KeyEncoder;
use crate::batches::BatchStream;

struct TableBatch {
    batch: RecordBatch,
    keys: Rows,
    next_row: usize,
    is_matched: BooleanBufferBuilder,
}

/// The matches in one batch of the table.
pub struct Matches {
    pub table_batch: RecordBatch,
    /// A probe row and its row in `table_batch`, in order.
    pub pairs: Vec<(usize, usize)>,
    /// Once the cursor has left `table_batch`, its rows that matched no probe row.
    pub unmatched_rows: Option<BooleanBuffer>,
}

pub struct MergeCursor {
    batches: BatchStream,
    encoder: KeyEncoder,
    current: Option<TableBatch>,
}

impl MergeCursor {
    pub fn new(sorted_table: BatchStream, key_columns: &[usize]) -> Self {
        Self { batches: sorted_table.fuse().boxed(), encoder: KeyEncoder::new(key_columns), current: None }
    }

    async fn take_batch(&mut self) -> Result<Option<TableBatch>> {
        if let Some(current) = self.current.take() {
            return Ok(Some(current));
        }
        let Some(batch) = self.batches.try_next().await? else { return Ok(None) };
        let mut is_matched = BooleanBufferBuilder::new(batch.num_rows());
        is_matched.append_n(batch.num_rows(), false);
        Ok(Some(TableBatch { keys: self.encoder.encode_keys(&batch)?, batch, next_row: 0, is_matched }))
    }

    /// Advances `probe_row` through `probe_keys`. Returns none at the end of either input.
    pub async fn find_matches(&mut self, probe_keys: &Rows, probe_row: &mut usize) -> Result<Option<Matches>> {
        if *probe_row == probe_keys.num_rows() {
            return Ok(None);
        }
        let Some(mut table) = self.take_batch().await? else { return Ok(None) };
        let mut pairs = Vec::with_capacity(probe_keys.num_rows() - *probe_row);
        while *probe_row < probe_keys.num_rows() && table.next_row < table.keys.num_rows() {
            match probe_keys.row(*probe_row).data().cmp(table.keys.row(table.next_row).data()) {
                Ordering::Less => *probe_row += 1,
                Ordering::Greater => table.next_row += 1,
                Ordering::Equal => {
                    pairs.push((*probe_row, table.next_row));
                    table.is_matched.set_bit(table.next_row, true);
                    *probe_row += 1;
                }
            }
        }
        let mut matches = Matches { table_batch: table.batch.clone(), pairs, unmatched_rows: None };
        if table.next_row == table.keys.num_rows() {
            matches.unmatched_rows = Some(!&table.is_matched.finish());
        } else {
            self.current = Some(table);
        }
        Ok(Some(matches))
    }

    /// After the last probe row, returns each remaining batch of the table with its unmatched rows.
    pub async fn take_unmatched_rows(&mut self) -> Result<Option<(RecordBatch, BooleanBuffer)>> {
        Ok(self.take_batch().await?.map(|mut table| (table.batch, !&table.is_matched.finish())))
    }
}
