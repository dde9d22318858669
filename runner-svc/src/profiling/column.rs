//! Statistics of one column's sampled values.

use std::collections::BTreeMap;

use rulebound_core::{
    types::{DataType, MAX_PRECISION, MAX_SCALE},
    value::{canonicalize_database_text, format_for_display},
};
use rulebound_plan::documents::{Column, Storage};

use super::{
    sample::MAX_VALUE_CHARS,
    type_inference::{LikelyCast, infer_cast},
};

/// Text that commonly represents NULL. Compared without case.
const NULL_TOKENS: [&str; 13] = ["", "-", "--", "?", ".", "n/a", "#n/a", "na", "nan", "nil", "none", "null", "\\n"];

/// The fields are those of the API's message, which documents them.
#[derive(Default, PartialEq)]
pub struct ColumnProfile {
    pub name: String,
    pub stored_type: String,
    /// The type to declare. Empty if the column's type is unsupported.
    pub r#type: String,
    pub masked: bool,
    pub nulls: u64,
    pub distinct: u64,
    pub padded: u64,
    pub null_tokens: Vec<ValueCount>,
    pub commonest: Vec<ValueCount>,
    pub shapes: Vec<ValueCount>,
    pub cast: Option<LikelyCast>,
    /// Why no cast is proposed although one is plausible, or why `type` is empty.
    pub doubt: String,
    pub max_chars: u32,
}

/// A value as text, and the number of rows that have it.
#[derive(PartialEq)]
pub struct ValueCount {
    pub value: String,
    pub rows: u64,
}

pub fn profile_column<'a>(
    column: &Column,
    values: impl Iterator<Item = Option<&'a str>>,
    is_whole: bool,
    masked: bool,
) -> ColumnProfile {
    let (name, stored_type) = (column.name.to_string(), column.native.clone());
    let mut profile = ColumnProfile { name, stored_type, masked, ..ColumnProfile::default() };
    let Some(natural_type) = column.storage.get_natural_type() else {
        return ColumnProfile { doubt: format!("its type, {}, is not supported", column.native), ..profile };
    };
    if let Storage::Text { max_chars, .. } = column.storage {
        profile.max_chars = max_chars.unwrap_or(0);
    }
    let mut value_counts: BTreeMap<&str, u64> = BTreeMap::new();
    for value in values {
        match value {
            Some(text) => {
                profile.padded +=
                    u64::from(natural_type.is_text() && text.trim() != text && text.chars().count() < MAX_VALUE_CHARS);
                *value_counts.entry(text.trim()).or_default() += 1;
            }
            None => profile.nulls += 1,
        }
    }
    let ty = choose_declared_type(column, &value_counts).unwrap_or(natural_type);
    (profile.r#type, profile.distinct) = (ty.to_string(), value_counts.len() as u64);
    if ty.is_text() {
        let is_null_token = |text: &str| NULL_TOKENS.iter().any(|token| token.eq_ignore_ascii_case(text));
        profile.null_tokens = find_most_frequent(
            value_counts.extract_if(.., |text, _| is_null_token(text)).map(|(text, rows)| (text.into(), rows)),
            20,
        );
        profile.shapes = find_most_frequent(value_counts.iter().map(|(text, rows)| (build_shape(text), *rows)), 5);
        match infer_cast(&value_counts, is_whole) {
            Ok(cast) => profile.cast = cast,
            Err(doubt) => profile.doubt = doubt,
        }
    }
    if !masked {
        // An unbounded decimal is shown without padding to the declared scale.
        let display_type = if column.storage == Storage::UnboundedDecimal { DataType::Text } else { ty };
        let format_value = |text| format_for_display(canonicalize_database_text(text, display_type), display_type);
        profile.commonest = find_most_frequent(value_counts.iter().map(|(text, rows)| (format_value(text), *rows)), 5);
    }
    profile
}

/// The type to declare, if the column can contain values that its natural type cannot.
fn choose_declared_type(column: &Column, value_counts: &BTreeMap<&str, u64>) -> Option<DataType> {
    match column.storage {
        _ if column.is_zerofill() => Some(DataType::Text),
        // MySQL's `tinyint(1)` holds any byte.
        Storage::Boolean => {
            value_counts.keys().any(|text| !matches!(*text, "0" | "1" | "false" | "true")).then_some(DataType::Smallint)
        }
        // The widest decimal, with fewer fractional digits only if the sample needs more integer digits.
        Storage::UnboundedDecimal => {
            let digit_counts = value_counts
                .keys()
                .map(|text| text.trim_start_matches('-').bytes().take_while(u8::is_ascii_digit).count());
            let digit_counts =
                digit_counts.filter_map(|count| u32::try_from(count).ok()).filter(|count| *count <= MAX_PRECISION);
            let integer_digits = digit_counts.fold(MAX_PRECISION - MAX_SCALE, u32::max);
            DataType::decimal(integer_digits, MAX_PRECISION - integer_digits)
        }
        Storage::Integer { .. }
        | Storage::Decimal { .. }
        | Storage::Float
        | Storage::Double
        | Storage::Text { .. }
        | Storage::Enum { .. }
        | Storage::Date
        | Storage::Time { .. }
        | Storage::Timestamp { .. }
        | Storage::Timestamptz { .. }
        | Storage::Uuid
        | Storage::Json { .. }
        | Storage::Binary { .. }
        | Storage::Unsupported => None,
    }
}

fn find_most_frequent(values: impl Iterator<Item = (String, u64)>, max_count: usize) -> Vec<ValueCount> {
    let mut totals: BTreeMap<String, u64> = BTreeMap::new();
    values.for_each(|(value, rows)| *totals.entry(value).or_default() += rows);
    let mut totals: Vec<_> = totals.into_iter().map(|(value, rows)| ValueCount { value, rows }).collect();
    totals.sort_by_key(|value| std::cmp::Reverse(value.rows));
    totals.truncate(max_count);
    totals
}

/// Maps each digit to `9`, a run of capitals to `A`, and a run of other letters to `a`.
fn build_shape(text: &str) -> String {
    let classify_character = |character: char| match character {
        _ if character.is_numeric() => '9',
        _ if character.is_uppercase() => 'A',
        _ if character.is_alphabetic() => 'a',
        _ => character,
    };
    let mut classes: Vec<char> = text.chars().map(classify_character).collect();
    classes.dedup_by(|next, last| next == last && last.is_alphabetic());
    classes.into_iter().take(40).collect()
}
