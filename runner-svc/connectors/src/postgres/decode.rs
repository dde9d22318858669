//! Reads rows in PostgreSQL's binary format: with `COPY`, or as the result of a query that has parameters.

use std::fmt::Write;

use arrow::datatypes::i256;
use async_stream::try_stream;
use bytes::Buf;
use futures_util::{Stream, TryStreamExt};
use rulebound_core::Result;
use rulebound_kernels::{
    ScannedBatch,
    calendar::{MAX_DAY, MICROSECONDS_PER_DAY, MIN_DAY, to_civil_date},
    widen_float,
};
use rulebound_plan::documents::Storage;
use rulebound_sql::program::Scan;
use sqlx::{AssertSqlSafe, PgConnection, Row};

use super::binary_format::{COPY_HEADER, EPOCH_DAY, NUMERIC_BASE, NUMERIC_NEGATIVE};
use crate::{
    errors::translate_error,
    scan::{BatchBuilder, ColumnBuilder, build_decode_error},
};

pub fn scan_rows<'a>(
    connection: &'a mut PgConnection,
    scan: &'a Scan,
    sql: String,
    values: &'a [Option<String>],
) -> impl Stream<Item = Result<ScannedBatch>> + 'a {
    let to_error = |error| translate_error(&error, true);
    try_stream! {
        let mut batch = BatchBuilder::new(&scan.columns);
        if values.is_empty() {
            let command = format!("COPY ({sql}) TO STDOUT (FORMAT binary)");
            let mut messages = connection.copy_out_raw(&command).await.map_err(to_error)?;
            // Each message has one row or the trailer, and the first starts with the header.
            while let Some(message) = messages.try_next().await.map_err(to_error)? {
                let row = message.strip_prefix(COPY_HEADER).unwrap_or(&message);
                if decode_copy_row(row, &mut batch.columns).ok_or_else(build_decode_error)? && batch.end_row(row.len()) {
                    yield batch.finish_batch()?;
                }
            }
        } else {
            let query = sqlx::query(AssertSqlSafe(sql.as_str())).persistent(false);
            let mut rows = values.iter().fold(query, |query, value| query.bind(value.as_deref())).fetch(connection);
            while let Some(row) = rows.try_next().await.map_err(to_error)? {
                let mut byte_count = 0;
                for (index, column) in batch.columns.iter_mut().enumerate() {
                    let value = row.try_get_raw(index).map_err(to_error)?.as_bytes().ok();
                    byte_count += value.map_or(0, <[u8]>::len);
                    decode_value(value, column).ok_or_else(build_decode_error)?;
                }
                if batch.end_row(byte_count) {
                    yield batch.finish_batch()?;
                }
            }
        }
        if !batch.is_empty() {
            yield batch.finish_batch()?;
        }
    }
}

/// Returns false for the trailer, and none for a malformed message.
fn decode_copy_row(mut message: &[u8], columns: &mut [ColumnBuilder]) -> Option<bool> {
    let Ok(value_count) = usize::try_from(message.try_get_i16().ok()?) else { return Some(false) };
    for column in columns.iter_mut() {
        let value = match usize::try_from(message.try_get_i32().ok()?) {
            Ok(length) => Some(message.split_off(..length)?),
            Err(_) => None,
        };
        decode_value(value, column)?;
    }
    (value_count == columns.len() && message.is_empty()).then_some(true)
}

fn decode_value(value: Option<&[u8]>, column: &mut ColumnBuilder) -> Option<()> {
    let Some(bytes) = value else {
        column.append_null();
        return Some(());
    };
    match column.definition.storage {
        Storage::Text { .. } | Storage::Enum { .. } | Storage::Json { .. } | Storage::Binary { .. } => {
            column.append_bytes(bytes);
        }
        Storage::Boolean => column.append_boolean(*bytes.first()? != 0),
        Storage::Integer { .. } => column.append_integer(decode_integer(bytes)?),
        Storage::Decimal { .. } | Storage::UnboundedDecimal => decode_numeric(bytes, column)?,
        Storage::Float => match f32::from_be_bytes(bytes.try_into().ok()?) {
            value if value.is_finite() => column.append_float(widen_float(value)),
            value => column.append_float(value.into()),
        },
        Storage::Double => column.append_float(f64::from_be_bytes(bytes.try_into().ok()?)),
        Storage::Date => match decode_integer(bytes)? {
            stored if (MIN_DAY..=MAX_DAY).contains(&(stored + EPOCH_DAY)) => column.append_temporal(stored + EPOCH_DAY),
            stored if stored == i64::from(i32::MAX) => column.append_misfit("infinity".into()),
            stored if stored == i64::from(i32::MIN) => column.append_misfit("-infinity".into()),
            stored => column.append_misfit(format_date(stored + EPOCH_DAY, "")),
        },
        Storage::Time { .. } => match decode_integer(bytes)? {
            microseconds @ ..MICROSECONDS_PER_DAY => column.append_temporal(microseconds),
            microseconds => column.append_misfit(format_time(microseconds)),
        },
        Storage::Timestamp { .. } => decode_timestamp(decode_integer(bytes)?, "", column),
        Storage::Timestamptz { .. } => decode_timestamp(decode_integer(bytes)?, "+00", column),
        Storage::Uuid => {
            let uuid = uuid::Uuid::from_slice(bytes).ok()?.hyphenated();
            column.append_bytes(uuid.encode_lower(&mut uuid::Uuid::encode_buffer()).as_bytes());
        }
        Storage::Unsupported => return None,
    }
    Some(())
}

fn decode_integer(bytes: &[u8]) -> Option<i64> {
    Some(match bytes.len() {
        2 => i16::from_be_bytes(bytes.try_into().ok()?).into(),
        4 => i32::from_be_bytes(bytes.try_into().ok()?).into(),
        _ => i64::from_be_bytes(bytes.try_into().ok()?),
    })
}

fn decode_timestamp(stored: i64, zone: &str, column: &mut ColumnBuilder) {
    let day = stored.div_euclid(MICROSECONDS_PER_DAY) + EPOCH_DAY;
    match stored {
        _ if (MIN_DAY..=MAX_DAY).contains(&day) => column.append_temporal(stored + EPOCH_DAY * MICROSECONDS_PER_DAY),
        i64::MAX => column.append_misfit("infinity".into()),
        i64::MIN => column.append_misfit("-infinity".into()),
        _ => {
            let time = format_time(stored.rem_euclid(MICROSECONDS_PER_DAY));
            column.append_misfit(format_date(day, &format!(" {time}{zone}")));
        }
    }
}

fn format_date(day_number: i64, time: &str) -> String {
    let (year, month, day) = to_civil_date(day_number);
    let (year, era) = if year < 1 { (1 - year, " BC") } else { (year, "") };
    format!("{year:04}-{month:02}-{day:02}{time}{era}")
}

fn format_time(microseconds: i64) -> String {
    let (seconds, fraction) = (microseconds / 1_000_000, format!(".{:06}", microseconds % 1_000_000));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3_600, seconds / 60 % 60, seconds % 60)
}

/// The value is the sum of `digit * 10000^(weight - index)`.
fn decode_numeric(mut bytes: &[u8], column: &mut ColumnBuilder) -> Option<()> {
    bytes.try_get_u16().ok()?;
    let (weight, sign) = (i32::from(bytes.try_get_i16().ok()?), bytes.try_get_u16().ok()?);
    let (display_scale, digits) = (bytes.try_get_u16().ok()?, bytes.as_chunks::<2>().0);
    let sign_text = match sign {
        0 => "",
        NUMERIC_NEGATIVE => "-",
        _ => {
            let text = [(0xd000, "Infinity"), (0xf000, "-Infinity")].into_iter().find(|(code, _)| *code == sign);
            column.append_misfit(text.map_or("NaN", |(_, text)| text).into());
            return Some(());
        }
    };
    if digits.len() <= 4 && u32::from(display_scale) <= column.scale {
        let value = digits.iter().fold(0, |value, digit| value * NUMERIC_BASE + u64::from(u16::from_be_bytes(*digit)));
        let exponent = 4 * (weight + 1 - digits.len() as i32) + column.scale as i32;
        let factor = 10_u64.checked_pow(exponent.unsigned_abs());
        // Digits past the display scale are zeros, so the division is exact.
        let unscaled =
            factor.and_then(|factor| if exponent < 0 { Some(value / factor) } else { value.checked_mul(factor) });
        let signed = unscaled.map(|value| if sign == 0 { i128::from(value) } else { -i128::from(value) });
        if signed.is_some_and(|value| column.try_append_unscaled(i256::from_i128(value))) {
            return Some(());
        }
    }
    let get_digit = |power: i32| {
        usize::try_from(weight - power)
            .ok()
            .and_then(|index| digits.get(index))
            .map_or(0, |digit| u16::from_be_bytes(*digit))
    };
    let mut text = format!("{sign_text}{}", get_digit(weight.max(0)));
    (0..weight).rev().try_for_each(|power| write!(text, "{:04}", get_digit(power))).ok()?;
    if display_scale > 0 {
        let length = text.len() + 1 + usize::from(display_scale);
        text.push('.');
        (1..=display_scale.div_ceil(4))
            .try_for_each(|index| write!(text, "{:04}", get_digit(-i32::from(index))))
            .ok()?;
        text.truncate(length);
    }
    column.append_decimal_text(&text);
    Some(())
}
