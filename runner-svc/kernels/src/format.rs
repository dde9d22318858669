//! Formats values as the cast to text does.

use std::fmt::Write;

use arrow::{
    array::{Array, AsArray, BooleanArray, LargeBinaryArray},
    buffer::NullBuffer,
    datatypes::i256,
};
use rulebound_core::{Result, types::DataType};

use crate::{
    Representation,
    calendar::{MICROSECONDS_PER_SECOND, to_civil_date},
    operands::{TextReader, ValueReader, build_type_error, downcast_booleans},
    time::split_temporal,
};

pub struct ValueFormatter<'a> {
    values: Values<'a>,
    nulls: Option<&'a NullBuffer>,
}

/// A `usize` is a scale.
enum Values<'a> {
    Boolean(&'a BooleanArray),
    Integer(ValueReader<'a, i64>),
    Temporal(ValueReader<'a, i64>, DataType),
    Decimal128(ValueReader<'a, i128>, usize),
    Decimal256(ValueReader<'a, i256>, usize),
    Double(ValueReader<'a, f64>),
    Text(TextReader<'a>),
    Binary(&'a LargeBinaryArray),
}

impl<'a> ValueFormatter<'a> {
    pub fn new(array: &'a dyn Array, ty: DataType) -> Result<Self> {
        let scale = ty.get_digits().map_or(0, |(_, scale)| scale as usize);
        let values = match Representation::from_type(ty) {
            Representation::Boolean => Values::Boolean(downcast_booleans(array)?),
            Representation::Int64 if ty.is_integer() => Values::Integer(ValueReader::new(array)?),
            Representation::Int64 => Values::Temporal(ValueReader::new(array)?, ty),
            Representation::Decimal128 => Values::Decimal128(ValueReader::new(array)?, scale),
            Representation::Decimal256 => Values::Decimal256(ValueReader::new(array)?, scale),
            Representation::Float64 => Values::Double(ValueReader::new(array)?),
            Representation::Text => Values::Text(TextReader::new(array)?),
            Representation::Binary => {
                Values::Binary(array.as_binary_opt().ok_or_else(|| build_type_error(array, Representation::Binary))?)
            }
        };
        Ok(Self { values, nulls: array.nulls() })
    }

    /// Returns false, and appends nothing, for NULL. A `timestamptz` ends in `Z`, a binary value is hexadecimal, and a
    /// double has an exponent. `row` must be less than the array's length.
    pub fn append_value(&self, row: usize, output: &mut String) -> bool {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return false;
        }
        match self.values {
            Values::Boolean(array) => output.push_str(if array.value(row) { "true" } else { "false" }),
            Values::Integer(values) => output.push_str(itoa::Buffer::new().format(values.get_value(row))),
            Values::Temporal(values, ty) => append_temporal(values.get_value(row), ty, output),
            Values::Decimal128(values, scale) => append_decimal(values.get_value(row), scale, output),
            Values::Decimal256(values, scale) => match values.get_value(row).to_i128() {
                Some(unscaled) => append_decimal(unscaled, scale, output),
                None => append_scaled_digits(&values.get_value(row).to_string(), scale, output),
            },
            // Writing to a `String` cannot fail.
            Values::Double(values) => _ = write!(output, "{:e}", values.get_value(row)),
            Values::Text(text) => output.push_str(text.get_value(row)),
            Values::Binary(array) => {
                output.extend(array.value(row).iter().copied().flat_map(encode_hex).map(char::from))
            }
        }
        true
    }
}

#[inline]
pub fn encode_hex(byte: u8) -> [u8; 2] {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    [byte >> 4, byte & 15].map(|nibble| DIGITS.get(usize::from(nibble)).copied().unwrap_or_default())
}

fn append_decimal(unscaled: i128, scale: usize, output: &mut String) {
    let mut buffer = itoa::Buffer::new();
    let digits = match i64::try_from(unscaled) {
        Ok(narrow) => buffer.format(narrow),
        Err(_) => buffer.format(unscaled),
    };
    append_scaled_digits(digits, scale, output);
}

/// Inserts the point into an integer's text.
fn append_scaled_digits(unscaled: &str, scale: usize, output: &mut String) {
    let digits = unscaled.strip_prefix('-').inspect(|_| output.push('-')).unwrap_or(unscaled);
    let (integer_part, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    output.push_str(if integer_part.is_empty() { "0" } else { integer_part });
    if scale > 0 {
        output.push('.');
        output.extend(std::iter::repeat_n('0', scale - fraction.len()));
        output.push_str(fraction);
    }
}

/// `value` is below 100.
#[inline]
fn append_two_digits(value: u32, output: &mut String) {
    // The mask shows the optimizer that each character is ASCII.
    output.extend([value / 10, value % 10].map(|digit| char::from(b'0' | (digit as u8 & 15))));
}

fn append_temporal(value: i64, ty: DataType, output: &mut String) {
    let (day_number, time_of_day) = split_temporal(value, ty);
    if ty.has_date() {
        let (year, month, day) = to_civil_date(day_number);
        match u32::try_from(year) {
            Ok(year @ ..=9999) => [year / 100, year % 100].into_iter().for_each(|part| append_two_digits(part, output)),
            _ => output.push_str(itoa::Buffer::new().format(year)),
        }
        for part in [month, day] {
            output.push('-');
            append_two_digits(part, output);
        }
    }
    if ty.has_time() {
        if ty.has_date() {
            output.push(' ');
        }
        append_time(time_of_day, output);
    }
    if ty == DataType::Timestamptz {
        output.push('Z');
    }
}

/// The fraction has no trailing zeros.
fn append_time(time_of_day: i64, output: &mut String) {
    let (seconds, fraction) =
        ((time_of_day / MICROSECONDS_PER_SECOND) as u32, (time_of_day % MICROSECONDS_PER_SECOND) as u32);
    append_two_digits(seconds / 3_600, output);
    for part in [seconds / 60 % 60, seconds % 60] {
        output.push(':');
        append_two_digits(part, output);
    }
    if fraction > 0 {
        output.push('.');
        for part in [fraction / 10_000, fraction / 100 % 100, fraction % 100] {
            append_two_digits(part, output);
        }
        output.truncate(output.trim_end_matches('0').len());
    }
}
