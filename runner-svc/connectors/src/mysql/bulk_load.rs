//! Loads streamed rows with multi-row inserts that fit `max_allowed_packet`. Every value is text, and binary is hex.

use futures_util::{TryStreamExt, stream::BoxStream};
use rulebound_core::{Result, ensure, types::DataType};
use rulebound_plan::documents::StageColumn;
use sqlx::{AssertSqlSafe, MySqlConnection};

use crate::{Row, errors::translate_error};

const BATCH_BYTES: usize = 256 << 10;
const BATCH_VALUES: usize = 4_000;
const PACKET_HEADER_BYTES: usize = 16;

/// The size of a bound value in a packet, including its type and length.
pub fn get_bound_size(value: Option<&str>) -> usize {
    value.map_or(0, str::len) + 12
}

pub fn check_packet_size(subject: &str, bytes: usize, max_packet_bytes: usize) -> Result<()> {
    ensure!(
        bytes.saturating_add(PACKET_HEADER_BYTES) <= max_packet_bytes,
        DatabaseError,
        "{subject} of {bytes} bytes exceeds the MySQL server's `max_allowed_packet` of {max_packet_bytes} bytes; increase that setting"
    );
    Ok(())
}

/// A stage's first column is an auto-increment row number, for which NULL is inserted.
pub async fn insert_rows(
    connection: &mut MySqlConnection,
    table: &str,
    columns: &[StageColumn],
    mut rows: BoxStream<'_, Result<Row>>,
    max_packet_bytes: usize,
) -> Result<()> {
    let placeholders: String =
        columns.iter().map(|column| if column.ty == Some(DataType::Binary) { ", unhex(?)" } else { ", ?" }).collect();
    let tuple = format!("(NULL{placeholders})");
    // MySQL derives parameter types from the table when it prepares a statement, and keeps them after the table has
    // been created again. The statement cache is keyed by text, so the text must name the column types.
    let column_types: Vec<String> = columns.iter().flat_map(|column| column.ty).map(|ty| ty.to_string()).collect();
    let column_types = column_types.join(", ");
    // Most batches have this size, so their statement is prepared once.
    let full_batch_rows = (BATCH_VALUES / columns.len().max(1)).max(1);
    let mut flush = async |batch: Vec<Row>| {
        let sql = format!("INSERT /* {column_types} */ INTO {table} VALUES {}", vec![&*tuple; batch.len()].join(", "));
        let mut insert = sqlx::query(AssertSqlSafe(sql)).persistent(batch.len() == full_batch_rows);
        for row in &batch {
            insert = (0..columns.len()).fold(insert, |insert, index| insert.bind(row.get_optional_text(index)));
        }
        insert.execute(&mut *connection).await.map(drop).map_err(|error| translate_error(&error, true))
    };
    let max_batch_bytes = (BATCH_BYTES + BATCH_VALUES * get_bound_size(None)).min(max_packet_bytes / 2);
    let (mut batch, mut batch_bytes) = (Vec::with_capacity(full_batch_rows), 0);
    while let Some(row) = rows.try_next().await? {
        let row_bytes = row.get_concatenated_text().len() + columns.len() * get_bound_size(None);
        check_packet_size("a source row", row_bytes, max_packet_bytes)?;
        if batch.len() == full_batch_rows || !batch.is_empty() && batch_bytes + row_bytes > max_batch_bytes {
            flush(std::mem::replace(&mut batch, Vec::with_capacity(full_batch_rows))).await?;
            batch_bytes = 0;
        }
        batch_bytes += row_bytes;
        batch.push(row);
    }
    if batch.is_empty() { Ok(()) } else { flush(batch).await }
}
