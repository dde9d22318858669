//! Collects the stored values of one column as its declared type. A value that the type lacks is a misfit.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, BooleanArray, Decimal128Array, Decimal256Array, Float64Array, Int64Array, LargeBinaryArray,
        LargeStringArray, NullBufferBuilder,
    },
    buffer::OffsetBuffer,
    datatypes::i256,
};
use rulebound_core::{Reason, Result, types::DataType};
use rulebound_kernels::{Representation, ScannedArray, is_uuid};
use rulebound_sql::program::ScannedColumn;

use super::build_decode_error;

/// Only the vector of its representation is used. A value of another kind leaves that one short, which is an error.
pub struct ColumnBuilder {
    pub definition: ScannedColumn,
    representation: Representation,
    /// Of an exact number: its scale, and the range of its unscaled values.
    pub scale: u32,
    range: [i256; 2],
    integer_range: Option<[i64; 2]>,
    nulls: NullBufferBuilder,
    booleans: Vec<bool>,
    integers: Vec<i64>,
    narrow_decimals: Vec<i128>,
    wide_decimals: Vec<i256>,
    floats: Vec<f64>,
    offsets: Vec<i64>,
    bytes: Vec<u8>,
    /// By row, in order.
    stored_texts: Vec<(usize, String)>,
}

/// Leaves an empty vector with room for as many items, since batches are alike.
fn take_items<T>(items: &mut Vec<T>) -> Vec<T> {
    let mut taken = std::mem::replace(items, Vec::with_capacity(items.len() + items.len() / 16));
    taken.shrink_to_fit();
    taken
}

impl ColumnBuilder {
    pub fn new(definition: &ScannedColumn) -> Self {
        let (integer_digits, scale) = definition.ty.get_digits().unwrap_or_default();
        let max_decimal = i256::from_i128(10).wrapping_pow(integer_digits + scale).wrapping_sub(i256::ONE);
        let integer_range = definition.ty.get_integer_range().map(<[i128; 2]>::from);
        Self {
            definition: definition.clone(),
            representation: Representation::from_type(definition.ty),
            scale,
            range: integer_range.map_or([max_decimal.wrapping_neg(), max_decimal], |range| range.map(i256::from_i128)),
            integer_range: integer_range.map(|range| range.map(|bound| bound as i64)),
            nulls: NullBufferBuilder::new(0),
            booleans: Vec::new(),
            integers: Vec::new(),
            narrow_decimals: Vec::new(),
            wide_decimals: Vec::new(),
            floats: Vec::new(),
            offsets: vec![0],
            bytes: Vec::new(),
            stored_texts: Vec::new(),
        }
    }

    pub fn append_null(&mut self) {
        self.nulls.append_null();
        match self.representation {
            Representation::Boolean => self.booleans.push(false),
            Representation::Int64 => self.integers.push(0),
            Representation::Decimal128 => self.narrow_decimals.push(0),
            Representation::Decimal256 => self.wide_decimals.push(i256::ZERO),
            Representation::Float64 => self.floats.push(0.0),
            Representation::Text | Representation::Binary => self.offsets.push(self.bytes.len() as i64),
        }
    }

    /// `stored_text` is the value as its database prints it.
    #[cold]
    pub fn append_misfit(&mut self, stored_text: String) {
        self.stored_texts.push((self.nulls.len(), stored_text));
        self.append_null();
    }

    pub fn append_boolean(&mut self, value: bool) {
        self.nulls.append_non_null();
        self.booleans.push(value);
    }

    /// `value` is a valid date, time or timestamp in its representation.
    pub fn append_temporal(&mut self, value: i64) {
        self.nulls.append_non_null();
        self.integers.push(value);
    }

    pub fn append_integer(&mut self, value: i64) {
        match self.integer_range {
            Some([min, max]) if (min..=max).contains(&value) => {
                self.nulls.append_non_null();
                self.integers.push(value);
            }
            None if self.representation == Representation::Boolean && matches!(value, 0 | 1) => {
                self.append_boolean(value == 1);
            }
            None if self.definition.ty.is_exact_number() => self.append_decimal_text(&value.to_string()),
            Some(_) | None => self.append_misfit(value.to_string()),
        }
    }

    /// `value` has [`Self::scale`]. Returns false, and appends nothing, if it is out of range.
    pub fn try_append_unscaled(&mut self, value: i256) -> bool {
        let [min, max] = self.range;
        if value < min || value > max {
            return false;
        }
        self.nulls.append_non_null();
        match self.representation {
            Representation::Int64 => self.integers.push(value.as_i128() as i64),
            Representation::Decimal128 => self.narrow_decimals.push(value.as_i128()),
            _ => self.wide_decimals.push(value),
        }
        true
    }

    /// `text` is digits with an optional sign and point, or else a misfit such as `NaN`.
    pub fn append_decimal_text(&mut self, text: &str) {
        let row = self.nulls.len();
        if !parse_unscaled(text, self.scale).is_some_and(|value| self.try_append_unscaled(value)) {
            self.append_misfit(text.into());
        } else if self.integer_range.is_some() && text.contains('.') {
            self.stored_texts.push((row, text.into()));
        }
    }

    pub fn append_float(&mut self, value: f64) {
        match value {
            f64::INFINITY => self.append_misfit("Infinity".into()),
            f64::NEG_INFINITY => self.append_misfit("-Infinity".into()),
            _ if value.is_nan() => self.append_misfit("NaN".into()),
            _ => {
                self.nulls.append_non_null();
                // Adding 0 turns -0 into 0.
                self.floats.push(value + 0.0);
            }
        }
    }

    pub fn append_bytes(&mut self, value: &[u8]) {
        if self.definition.rejects_nul && value.contains(&0) {
            return self.append_misfit(String::from_utf8_lossy(value).replace('\0', "\u{fffd}"));
        }
        if self.definition.ty != DataType::Uuid {
            self.bytes.extend_from_slice(value);
        } else if str::from_utf8(value).is_ok_and(is_uuid) {
            self.bytes.extend(value.iter().map(u8::to_ascii_lowercase));
        } else {
            return self.append_misfit(String::from_utf8_lossy(value).into());
        }
        self.nulls.append_non_null();
        self.offsets.push(self.bytes.len() as i64);
    }

    pub(super) fn finish_array(&mut self, row_count: usize) -> Result<ScannedArray> {
        let value_count = match self.representation {
            Representation::Boolean => self.booleans.len(),
            Representation::Int64 => self.integers.len(),
            Representation::Decimal128 => self.narrow_decimals.len(),
            Representation::Decimal256 => self.wide_decimals.len(),
            Representation::Float64 => self.floats.len(),
            Representation::Text | Representation::Binary => self.offsets.len() - 1,
        };
        if value_count != row_count || self.nulls.len() != row_count {
            return Err(build_decode_error());
        }
        let (nulls, ty) = (self.nulls.finish(), self.representation.get_arrow_type());
        let values: ArrayRef = match self.representation {
            Representation::Boolean => Arc::new(BooleanArray::new(take_items(&mut self.booleans).into(), nulls)),
            Representation::Int64 => Arc::new(Int64Array::new(take_items(&mut self.integers).into(), nulls)),
            Representation::Decimal128 => {
                Arc::new(Decimal128Array::new(take_items(&mut self.narrow_decimals).into(), nulls).with_data_type(ty))
            }
            Representation::Decimal256 => {
                Arc::new(Decimal256Array::new(take_items(&mut self.wide_decimals).into(), nulls).with_data_type(ty))
            }
            Representation::Float64 => Arc::new(Float64Array::new(take_items(&mut self.floats).into(), nulls)),
            Representation::Text | Representation::Binary => {
                let offsets = OffsetBuffer::new(take_items(&mut self.offsets).into());
                self.offsets.push(0);
                let bytes = LargeBinaryArray::try_new(offsets, take_items(&mut self.bytes).into(), nulls);
                let bytes = bytes.map_err(|_| build_decode_error())?;
                if self.representation == Representation::Binary {
                    Arc::new(bytes)
                } else {
                    let text = LargeStringArray::try_from_binary(bytes);
                    Arc::new(text.map_err(|_| {
                        Reason::DatabaseError.with_message("the database returned text that is not UTF-8")
                    })?)
                }
            }
        };
        let mut texts = std::mem::take(&mut self.stored_texts).into_iter().peekable();
        let stored_text = texts.peek().is_some().then(|| {
            let rows = (0..row_count).map(|row| texts.next_if(|(text_row, _)| *text_row == row).map(|(_, text)| text));
            Arc::new(rows.collect::<LargeStringArray>()) as ArrayRef
        });
        Ok(ScannedArray { values, stored_text })
    }
}

/// None unless `text` is a number that has no more than `scale` significant decimal places, and that fits 256 bits.
fn parse_unscaled(text: &str, scale: u32) -> Option<i256> {
    let magnitude = text.strip_prefix('-').unwrap_or(text);
    let (integer, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let (fraction, excess) = fraction.split_at_checked(fraction.len().min(scale as usize))?;
    let padding = std::iter::repeat_n(b'0', scale as usize - fraction.len());
    let mut digits = integer.bytes().chain(fraction.bytes()).chain(padding).map(|byte| char::from(byte).to_digit(10));
    let value = if integer.len() + scale as usize <= 18 {
        i256::from(digits.try_fold(0, |value, digit| Some(value * 10 + i64::from(digit?)))?)
    } else {
        let append_digit = |value: i256, digit: u32| value.checked_mul(10.into())?.checked_add(i64::from(digit).into());
        digits.try_fold(i256::ZERO, |value, digit| append_digit(value, digit?))?
    };
    excess.bytes().all(|digit| digit == b'0').then(|| if text.starts_with('-') { value.wrapping_neg() } else { value })
}
