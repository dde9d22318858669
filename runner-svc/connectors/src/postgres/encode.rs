//! Loads batches with `COPY`, in PostgreSQL's binary format.

use arrow::{array::RecordBatch, datatypes::i256};
use bytes::BufMut;
use futures_util::{TryStreamExt, stream::BoxStream};
use rulebound_core::Result;
use rulebound_kernels::calendar::MICROSECONDS_PER_DAY;
use rulebound_plan::documents::Storage;
use rulebound_sql::program::BulkLoad;
use sqlx::PgConnection;

use super::binary_format::{COPY_HEADER, EPOCH_DAY, NUMERIC_BASE, NUMERIC_NEGATIVE};
use crate::{
    errors::translate_error,
    load::{BatchColumn, Values, build_encode_error, list_batch_columns, narrow_float},
};

/// The server works on one message while the next is encoded.
const MESSAGE_BYTES: usize = 64 << 10;

/// Returns the number of rows that the server stored.
pub async fn copy_batches(
    connection: &mut PgConnection,
    load: &BulkLoad,
    mut batches: BoxStream<'_, Result<RecordBatch>>,
) -> Result<u64> {
    let to_error = |error| translate_error(&error, true);
    let mut copy = connection.copy_in_raw(&load.statement.get_sql().text).await.map_err(to_error)?;
    let mut message = COPY_HEADER.to_vec();
    while let Some(batch) = batches.try_next().await? {
        let columns = list_batch_columns(&batch, &load.columns)?;
        for row in 0..batch.num_rows() {
            message.put_u16(columns.len() as u16);
            for column in &columns {
                encode_value(column, row, &mut message).ok_or_else(|| build_encode_error(column.definition))?;
            }
            if message.len() >= MESSAGE_BYTES {
                copy.send(message.as_slice()).await.map_err(to_error)?;
                message.clear();
            }
        }
    }
    message.put_i16(-1);
    copy.send(message).await.map_err(to_error)?;
    copy.finish().await.map_err(to_error)
}

fn put_value(message: &mut Vec<u8>, bytes: &[u8]) -> Option<()> {
    message.put_i32(bytes.len().try_into().ok()?);
    message.extend_from_slice(bytes);
    Some(())
}

/// None if the value does not fit the column, which the plan's constraints exclude.
fn encode_value(column: &BatchColumn, row: usize, message: &mut Vec<u8>) -> Option<()> {
    if column.is_null(row) {
        message.put_i32(-1);
        return Some(());
    }
    let storage = &column.definition.storage;
    let encode_decimal =
        |unscaled, message: &mut Vec<u8>| encode_numeric(unscaled, column.definition.ty.get_digits()?.1, message);
    match (&column.values, storage) {
        (Values::Boolean(values), _) => put_value(message, &[values.value(row).into()]),
        (Values::Int64(values), Storage::Decimal { .. } | Storage::UnboundedDecimal) => {
            encode_decimal(values.value(row).into(), message)
        }
        (Values::Int64(values), _) => encode_integer(values.value(row), storage, message),
        (Values::Decimal128(values), _) => encode_decimal(i256::from_i128(values.value(row)), message),
        (Values::Decimal256(values), _) => encode_decimal(values.value(row), message),
        (Values::Float64(values), Storage::Float) => put_value(message, &narrow_float(values.value(row)).to_be_bytes()),
        (Values::Float64(values), _) => put_value(message, &values.value(row).to_be_bytes()),
        (Values::Text(values), Storage::Uuid) => {
            put_value(message, uuid::Uuid::try_parse(values.value(row)).ok()?.as_bytes())
        }
        (Values::Text(values), Storage::Json { verbatim: false }) => {
            let text = values.value(row);
            message.put_i32((text.len() + 1).try_into().ok()?);
            // The version of `jsonb`'s format.
            message.push(1);
            message.extend_from_slice(text.as_bytes());
            Some(())
        }
        (Values::Text(values), _) => put_value(message, values.value(row).as_bytes()),
        (Values::Binary(values), _) => put_value(message, values.value(row)),
    }
}

fn encode_integer(value: i64, storage: &Storage, message: &mut Vec<u8>) -> Option<()> {
    match storage {
        Storage::Integer { bytes: 2, .. } => put_value(message, &i16::try_from(value).ok()?.to_be_bytes()),
        Storage::Integer { bytes: 4, .. } => put_value(message, &i32::try_from(value).ok()?.to_be_bytes()),
        Storage::Integer { bytes: 8, .. } | Storage::Time { .. } => put_value(message, &value.to_be_bytes()),
        Storage::Date => put_value(message, &i32::try_from(value.checked_sub(EPOCH_DAY)?).ok()?.to_be_bytes()),
        Storage::Timestamp { .. } | Storage::Timestamptz { .. } => {
            put_value(message, &value.checked_sub(EPOCH_DAY * MICROSECONDS_PER_DAY)?.to_be_bytes())
        }
        _ => None,
    }
}

fn encode_numeric(unscaled: i256, scale: u32, message: &mut Vec<u8>) -> Option<()> {
    let fraction_digit_count = scale.div_ceil(4);
    let mut magnitude = unscaled.checked_abs()?.checked_mul(10_i64.pow(4 * fraction_digit_count - scale).into())?;
    // In base 10000, least significant first.
    let (mut digits, mut digit_count) = ([0_u16; 20], 0);
    let mut push_digit = |digit: u64| {
        *digits.get_mut(digit_count)? = digit as u16;
        digit_count += 1;
        Some(())
    };
    let base = i256::from(NUMERIC_BASE as i64);
    while magnitude > i256::from(i64::MAX) {
        push_digit(magnitude.checked_rem(base)?.as_i128() as u64)?;
        magnitude = magnitude.checked_div(base)?;
    }
    let mut remainder = magnitude.as_i128() as u64;
    while remainder > 0 {
        push_digit(remainder % NUMERIC_BASE)?;
        remainder /= NUMERIC_BASE;
    }
    message.put_i32(8 + 2 * digit_count as i32);
    message.put_u16(digit_count as u16);
    message.put_i16(digit_count as i16 - 1 - fraction_digit_count as i16);
    message.put_u16(if unscaled.is_negative() { NUMERIC_NEGATIVE } else { 0 });
    message.put_u16(scale as u16);
    digits.iter().take(digit_count).rev().for_each(|digit| message.put_u16(*digit));
    Some(())
}
