//! Loads streamed rows with `COPY`, in bounded batches. Every value is text, and binary is hex.

use futures_util::{TryStreamExt, stream::BoxStream};
use rulebound_core::{Result, types::DataType};
use rulebound_plan::documents::StageColumn;
use rulebound_sql::stage;
use sqlx::PgConnection;

use crate::{Row, errors::translate_error};

const BATCH_BYTES: usize = 256 << 10;

pub async fn copy_rows(
    connection: &mut PgConnection,
    table: &str,
    columns: &[StageColumn],
    mut rows: BoxStream<'_, Result<Row>>,
) -> Result<()> {
    let to_error = |error| translate_error(&error, true);
    let mut copy = connection.copy_in_raw(&format!("COPY {table} FROM STDIN")).await.map_err(to_error)?;
    let mut batch = Vec::with_capacity(BATCH_BYTES);
    let nul_list_index = columns.iter().position(|column| column.name == stage::get_had_nul_column());
    while let Some(row) = rows.try_next().await? {
        let (mut nul_column_list, is_plain) = (String::new(), !needs_escaping(row.get_concatenated_text()));
        for (index, column) in columns.iter().enumerate() {
            match row.get_optional_text(index) {
                _ if !nul_column_list.is_empty() && Some(index) == nul_list_index => {
                    batch.extend(nul_column_list.as_bytes())
                }
                None => batch.extend(b"\\N"),
                Some(text) if is_plain && column.ty != Some(DataType::Binary) => batch.extend(text.as_bytes()),
                // PostgreSQL rejects NUL. It is replaced only if the stage has a column that reports this to the plan.
                Some(text)
                    if text.contains('\0') && nul_list_index.is_some_and(|nul_list_index| index < nul_list_index) =>
                {
                    nul_column_list += &format!(",{},", column.name);
                    append_escaped(&mut batch, &text.replace('\0', "\u{fffd}"), column);
                }
                Some(text) => append_escaped(&mut batch, text, column),
            }
            batch.push(if index + 1 == columns.len() { b'\n' } else { b'\t' });
        }
        if batch.len() >= BATCH_BYTES {
            copy.send(batch.as_slice()).await.map_err(to_error)?;
            batch.clear();
        }
    }
    copy.send(batch).await.map_err(to_error)?;
    copy.finish().await.map(drop).map_err(to_error)
}

fn needs_escaping(text: &str) -> bool {
    text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'\\'))
}

/// Escapes for the text format of `COPY`.
fn append_escaped(batch: &mut Vec<u8>, text: &str, column: &StageColumn) {
    if column.ty == Some(DataType::Binary) {
        batch.extend(b"\\\\x");
    }
    for byte in text.bytes() {
        match byte {
            b'\\' => batch.extend(b"\\\\"),
            b'\n' => batch.extend(b"\\n"),
            b'\r' => batch.extend(b"\\r"),
            b'\t' => batch.extend(b"\\t"),
            _ => batch.push(byte),
        }
    }
}
