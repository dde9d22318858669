//! Reads rows in MySQL's binary protocol. Dates and times come as text: the driver decodes their binary form slowly, and a
//! zero date as NULL.

use async_stream::try_stream;
use bytes::Buf;
use futures_util::{Stream, TryStreamExt};
use rulebound_core::{Result, types::DataType};
use rulebound_kernels::{ScannedBatch, parsers::parse_iso, widen_float};
use rulebound_plan::documents::Storage;
use rulebound_sql::program::Scan;
use sqlx::{AssertSqlSafe, Column, Decode, MySql, MySqlConnection, Row, TypeInfo, mysql::MySqlRow};

use crate::{
    errors::translate_error,
    scan::{BatchBuilder, ColumnBuilder, build_decode_error},
};

/// The catalog's type for an expression in a view can differ from the one in which its values are sent.
#[derive(Clone, Copy)]
enum WireType {
    Signed,
    Unsigned,
    Decimal,
    Float,
    Bytes,
}

impl WireType {
    fn from_name(name: &str) -> Self {
        match name {
            "BOOLEAN" | "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" => Self::Signed,
            _ if name.ends_with("INT UNSIGNED") || name == "YEAR" => Self::Unsigned,
            "DECIMAL" => Self::Decimal,
            "FLOAT" | "DOUBLE" => Self::Float,
            _ => Self::Bytes,
        }
    }
}

pub fn scan_rows<'a>(
    connection: &'a mut MySqlConnection,
    scan: &'a Scan,
    sql: String,
    values: &'a [Option<String>],
) -> impl Stream<Item = Result<ScannedBatch>> + 'a {
    try_stream! {
        let query = sqlx::query(AssertSqlSafe(sql)).persistent(false);
        let mut rows = values.iter().fold(query, |query, value| query.bind(value.as_deref())).fetch(connection);
        let (mut batch, mut wire_types) = (BatchBuilder::new(&scan.columns), Vec::new());
        while let Some(row) = rows.try_next().await.map_err(|error| translate_error(&error, true))? {
            if wire_types.is_empty() {
                wire_types.extend(row.columns().iter().map(|column| WireType::from_name(column.type_info().name())));
            }
            let byte_count = decode_row(&row, &wire_types, &mut batch.columns).ok_or_else(build_decode_error)?;
            if batch.end_row(byte_count) {
                yield batch.finish_batch()?;
            }
        }
        if !batch.is_empty() {
            yield batch.finish_batch()?;
        }
    }
}

/// Returns the size of the row's values.
fn decode_row(row: &MySqlRow, wire_types: &[WireType], columns: &mut [ColumnBuilder]) -> Option<usize> {
    let mut values = wire_types.iter().enumerate().map(|(index, wire_type)| {
        row.try_get_raw(index).ok().map(|value| (<&[u8] as Decode<MySql>>::decode(value).ok(), *wire_type))
    });
    let mut byte_count = 0;
    for column in columns {
        let (value, wire_type) = values.next()??;
        let misfit = if column.definition.has_misfit_column { values.next()??.0 } else { None };
        byte_count += misfit.or(value).map_or(0, <[u8]>::len);
        match (misfit, value) {
            (Some(text), _) => column.append_misfit(String::from_utf8_lossy(text).replace('\0', "\u{fffd}")),
            (None, Some(bytes)) => decode_value(bytes, wire_type, column)?,
            (None, None) => column.append_null(),
        }
    }
    Some(byte_count)
}

fn decode_value(mut bytes: &[u8], wire_type: WireType, column: &mut ColumnBuilder) -> Option<()> {
    let (length, ty) = (bytes.len(), column.definition.ty);
    match wire_type {
        WireType::Bytes if ty.has_date() || ty.has_time() => {
            // A scan is in UTC, and sends no offset.
            match parse_iso(bytes, if ty == DataType::Timestamptz { DataType::Timestamp } else { ty }) {
                Some(value) => column.append_temporal(value),
                None => column.append_misfit(String::from_utf8_lossy(bytes).into()),
            }
        }
        WireType::Bytes => column.append_bytes(bytes),
        // The driver names an unsigned `tinyint(1)` as it does a signed one.
        WireType::Signed
            if length > 1 || !matches!(column.definition.storage, Storage::Integer { unsigned: true, .. }) =>
        {
            column.append_integer(bytes.try_get_int_le(length).ok()?);
        }
        WireType::Signed | WireType::Unsigned => {
            let value = bytes.try_get_uint_le(length).ok()?;
            match i64::try_from(value) {
                Ok(value) => column.append_integer(value),
                Err(_) => column.append_decimal_text(&value.to_string()),
            }
        }
        WireType::Decimal => column.append_decimal_text(str::from_utf8(bytes).ok()?),
        WireType::Float if length == 4 => column.append_float(widen_float(bytes.try_get_f32_le().ok()?)),
        WireType::Float => column.append_float(bytes.try_get_f64_le().ok()?),
    }
    Some(())
}
