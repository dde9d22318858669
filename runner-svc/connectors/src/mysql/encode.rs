//! Loads batches with prepared multi-row inserts that fit `max_allowed_packet`.

use std::ops::Range;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use futures_util::{Stream, TryStreamExt, stream::BoxStream};
use rulebound_core::Result;
use rulebound_kernels::ValueFormatter;
use rulebound_sql::program::BulkLoad;
use sqlx::{Arguments, AssertSqlSafe, MySqlConnection, mysql::MySqlArguments};

use super::bulk_load::{check_packet_size, get_bound_size};
use crate::{
    errors::translate_error,
    load::{BatchColumn, Values, build_encode_error, list_batch_columns, narrow_float},
};

const STATEMENT_VALUES: usize = 8_000;
const STATEMENT_BYTES: usize = 1 << 20;
/// The longest text of a decimal.
const MAX_FIXED_VALUE_BYTES: usize = 68;

/// The values of one statement.
#[derive(Default)]
struct BoundRows {
    arguments: MySqlArguments,
    row_count: usize,
    byte_count: usize,
}

/// Returns the number of rows that the server stored.
pub async fn insert_batches(
    connection: &mut MySqlConnection,
    load: &BulkLoad,
    batches: BoxStream<'_, Result<RecordBatch>>,
    max_packet_bytes: usize,
) -> Result<u64> {
    // Most statements have this many rows, so theirs is prepared once.
    let full_row_count = (STATEMENT_VALUES / load.columns.len().max(1)).max(1);
    let tuple = format!("({})", vec!["?"; load.columns.len()].join(","));
    // A prepared statement keeps its parameter types after its table has been created again, so its text names them.
    let types: Vec<String> = load.columns.iter().map(|column| column.ty.to_string()).collect();
    let prefix = format!("/* {} */ {}", types.join(","), load.statement.get_sql().text);
    let mut statements = std::pin::pin!(bind_rows(load, batches, full_row_count, max_packet_bytes));
    let (mut next_rows, mut stored_count) = (statements.try_next().await?, 0);
    while let Some(BoundRows { arguments, row_count, .. }) = next_rows {
        let sql = format!("{prefix} {}", vec![&*tuple; row_count].join(","));
        let insert = sqlx::query_with(AssertSqlSafe(sql), arguments).persistent(row_count == full_row_count);
        // The next statement is bound while the server executes this one.
        let (result, following) = tokio::join!(biased; insert.execute(&mut *connection), statements.try_next());
        stored_count += result.map_err(|error| translate_error(&error, true))?.rows_affected();
        next_rows = following?;
    }
    Ok(stored_count)
}

fn bind_rows<'a>(
    load: &'a BulkLoad,
    mut batches: BoxStream<'a, Result<RecordBatch>>,
    full_row_count: usize,
    max_packet_bytes: usize,
) -> impl Stream<Item = Result<BoundRows>> + 'a {
    try_stream! {
        let (max_bytes, mut bound) = (STATEMENT_BYTES.min(max_packet_bytes / 2), BoundRows::default());
        while let Some(batch) = batches.try_next().await? {
            let mut rows = 0..batch.num_rows();
            while !rows.is_empty() {
                bound.append_rows((&batch, load), &mut rows, (full_row_count, max_bytes))?;
                if !rows.is_empty() {
                    check_packet_size("a row", bound.byte_count, max_packet_bytes)?;
                    yield std::mem::take(&mut bound);
                }
            }
        }
        if bound.row_count > 0 {
            check_packet_size("a row", bound.byte_count, max_packet_bytes)?;
            yield bound;
        }
    }
}

impl BoundRows {
    /// Takes rows from the start of `rows` until the statement is full. An empty one takes at least one.
    fn append_rows(
        &mut self,
        (batch, load): (&RecordBatch, &BulkLoad),
        rows: &mut Range<usize>,
        (max_rows, max_bytes): (usize, usize),
    ) -> Result<()> {
        let columns = list_batch_columns(batch, &load.columns)?;
        let formatters = columns.iter().map(|column| ValueFormatter::new(column.array, column.definition.ty));
        let (formatters, mut text) = (formatters.collect::<Result<Vec<_>>>()?, String::new());
        while rows.start < rows.end && self.row_count < max_rows {
            let row_bytes: usize = columns.iter().map(|column| get_value_size(column, rows.start)).sum();
            if self.row_count > 0 && self.byte_count + row_bytes > max_bytes {
                break;
            }
            for (column, formatter) in columns.iter().zip(&formatters) {
                bind_value((column, formatter), rows.start, &mut text, &mut self.arguments)
                    .map_err(|_| build_encode_error(column.definition))?;
            }
            (rows.start, self.row_count, self.byte_count) =
                (rows.start + 1, self.row_count + 1, self.byte_count + row_bytes);
        }
        Ok(())
    }
}

fn get_value_size(column: &BatchColumn, row: usize) -> usize {
    let value_bytes = match column.values {
        Values::Text(values) => values.value(row).len(),
        Values::Binary(values) => values.value(row).len(),
        Values::Boolean(_) | Values::Int64(_) | Values::Decimal128(_) | Values::Decimal256(_) | Values::Float64(_) => {
            MAX_FIXED_VALUE_BYTES
        }
    };
    get_bound_size(None) + value_bytes
}

fn bind_value(
    (column, formatter): (&BatchColumn, &ValueFormatter),
    row: usize,
    text: &mut String,
    arguments: &mut MySqlArguments,
) -> Result<(), sqlx::error::BoxDynError> {
    let (valid_row, definition) = (Some(row).filter(|row| !column.is_null(*row)), column.definition);
    match column.values {
        Values::Boolean(values) => arguments.add(valid_row.map(|row| i64::from(values.value(row)))),
        Values::Int64(values) if definition.ty.is_integer() => arguments.add(valid_row.map(|row| values.value(row))),
        Values::Float64(values) if definition.is_single_precision => {
            arguments.add(valid_row.map(|row| f64::from(narrow_float(values.value(row)))))
        }
        Values::Float64(values) => arguments.add(valid_row.map(|row| values.value(row))),
        Values::Text(values) => arguments.add(valid_row.map(|row| values.value(row))),
        Values::Binary(values) => arguments.add(valid_row.map(|row| values.value(row))),
        Values::Int64(_) | Values::Decimal128(_) | Values::Decimal256(_) => {
            text.clear();
            arguments.add(formatter.append_value(row, text).then(|| text.trim_end_matches('Z')))
        }
    }
}
