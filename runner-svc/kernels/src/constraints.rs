//! Finds the values that violate a column's constraints.

use arrow::{
    array::{Array, ArrayRef},
    buffer::BooleanBuffer,
    datatypes::i256,
};
use rulebound_core::{Result, ensure, names::Name, types::DataType};
use rulebound_plan::{
    documents::Cause,
    logical::{Constraint, IndexColumn, build_invalid_plan_error, get_storage_range},
};

use crate::{
    Failures,
    calendar::MICROSECONDS_PER_SECOND,
    casts::exceeds_chars,
    failures::FailureBuilder,
    floats::is_single_precision,
    integer::{Bounds, Integer, call_with_type, compute_power_of_ten, require_digits},
    operands::{Native, TextReader, ValueReader},
    rows::Rows,
    value_index::{KeyReader, ValueIndex},
};

/// From 1970-01-01 00:00:01 to 2038-01-19 03:14:07.999999.
const UNIX_TIME_RANGE: std::ops::Range<i64> = MICROSECONDS_PER_SECOND..(1 << 31) * MICROSECONDS_PER_SECOND;

type ColumnSource<'a> = &'a dyn Fn(&Name) -> Result<ArrayRef>;
/// Gives the rows that violate one constraint.
type ViolationTest = Box<dyn Fn(&ArrayRef, ColumnSource) -> Result<BooleanBuffer> + Send + Sync>;

pub struct ConstraintChecker {
    tests: Vec<(ViolationTest, Cause)>,
}

impl ConstraintChecker {
    pub fn new(constraints: &[Constraint], ty: DataType) -> Result<Self> {
        let tests =
            constraints.iter().map(|constraint| Ok((compile_constraint(constraint, ty)?, constraint.get_cause())));
        Ok(Self { tests: tests.collect::<Result<_>>()? })
    }

    /// The cause of the first constraint that each row violates. `get_column` gives the columns of an index.
    pub fn check(&self, values: &ArrayRef, get_column: &dyn Fn(&Name) -> Result<ArrayRef>) -> Result<Failures> {
        let mut failures = FailureBuilder::new(values.len());
        for (find_violations, cause) in &self.tests {
            find_violations(values, get_column)?.set_indices().for_each(|row| failures.add_failure(row, *cause));
        }
        Ok(failures.finish())
    }
}

fn compile_constraint(constraint: &Constraint, ty: DataType) -> Result<ViolationTest> {
    if !constraint.applies_to(ty) {
        return Err(build_invalid_plan_error(format!("a constraint of a column does not apply to its type, {ty}")));
    }
    Ok(match *constraint {
        Constraint::NotNull => Box::new(|values, _| {
            Ok(values.nulls().map_or_else(|| BooleanBuffer::new_unset(values.len()), |nulls| !nulls.inner()))
        }),
        Constraint::MaxChars(limit) => build_text_test(move |text| exceeds_chars(text, limit)),
        Constraint::MaxBytes(limit) => build_bytes_test(move |bytes| bytes.len() > limit as usize),
        Constraint::MinBytes(limit) => build_bytes_test(move |bytes| bytes.len() < limit as usize),
        Constraint::NoTrailingSpace => build_text_test(|text| text.ends_with(' ')),
        Constraint::OneOf(ref labels) => {
            let labels = ValueIndex::from_words(labels);
            build_bytes_test(move |bytes| labels.find_key(bytes).is_none())
        }
        Constraint::IntegerRange { bytes, unsigned } => {
            let ((min, max), factor) =
                (get_storage_range(bytes, unsigned), compute_power_of_ten(require_digits(ty)?.1)?);
            let [min, max] = [min, max].map(|bound| i256::from_i128(bound).wrapping_mul(factor));
            call_with_type!(ty, build_range_test(min, max))
        }
        Constraint::NonNegative if ty == DataType::Double => build_value_test(|value: f64| value < 0.0),
        Constraint::NonNegative => call_with_type!(ty, build_range_test(i256::ZERO, i256::MAX)),
        Constraint::SinglePrecision => build_value_test(|value| !is_single_precision(value)),
        Constraint::MaxFractionDigits(digit_count) => {
            let resolution = (digit_count..6).fold(1, |microseconds, _| microseconds * 10);
            build_value_test(move |value: i64| value % resolution != 0)
        }
        Constraint::UnixTimeRange => build_value_test(|value| !UNIX_TIME_RANGE.contains(&value)),
        Constraint::ValidJsonEscapes => build_bytes_test(|json| !has_valid_escapes(json)),
        Constraint::MaxIndexBytes { ref columns, limit } => {
            let columns = columns.clone();
            Box::new(move |values, get_column| {
                let sizes = sum_index_bytes(&columns, values.len(), get_column)?;
                Ok(sizes.into_iter().map(|size| size as i64 > limit.into()).collect())
            })
        }
    })
}

fn build_text_test(is_violation: impl Fn(&str) -> bool + Send + Sync + 'static) -> ViolationTest {
    Box::new(move |values, _| {
        let text = TextReader::new(values)?;
        Ok(Rows::from_array(values).test_rows(|row| is_violation(text.get_value(row))))
    })
}

/// For text or binary values.
fn build_bytes_test(is_violation: impl Fn(&[u8]) -> bool + Send + Sync + 'static) -> ViolationTest {
    Box::new(move |values, _| {
        let bytes = KeyReader::new(values)?;
        Ok(Rows::from_array(values).test_rows(|row| is_violation(bytes.get_key(row))))
    })
}

fn build_value_test<T: Native>(is_violation: impl Fn(T) -> bool + Send + Sync + 'static) -> ViolationTest {
    Box::new(move |values, _| {
        let reader = ValueReader::<T>::new(values)?;
        Ok(Rows::from_array(values).test_rows(|row| is_violation(reader.get_value(row))))
    })
}

fn build_range_test<T: Integer>(min: i256, max: i256) -> ViolationTest {
    let bounds = Bounds::<T>::new(min, max);
    build_value_test(move |value| !bounds.contains(value))
}

/// Whether no `\u` escape is a NUL or an unpaired surrogate.
fn has_valid_escapes(mut json: &[u8]) -> bool {
    fn read_code_unit(escape: &[u8]) -> Option<(u16, &[u8])> {
        let (digits, remainder) = escape.strip_prefix(b"\\u")?.split_at_checked(4)?;
        Some((u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, remainder))
    }
    while let Some(escape) = memchr::memchr(b'\\', json).and_then(|index| json.get(index..)) {
        json = match read_code_unit(escape) {
            Some((0 | 0xdc00..=0xdfff, _)) => return false,
            Some((0xd800..=0xdbff, remainder)) => match read_code_unit(remainder) {
                Some((0xdc00..=0xdfff, remainder)) => remainder,
                _ => return false,
            },
            _ => escape.get(2..).unwrap_or_default(),
        };
    }
    true
}

fn sum_index_bytes(columns: &[IndexColumn], row_count: usize, get_column: ColumnSource) -> Result<Vec<usize>> {
    let mut sizes = vec![0; row_count];
    for IndexColumn { name, padded_chars } in columns {
        let column = get_column(name)?;
        ensure!(column.len() == row_count, Internal, "column `{name}` has {} rows; expected {row_count}", column.len());
        let (bytes, rows) = (KeyReader::new(&column)?, Rows::from_array(&column));
        let padded =
            padded_chars.map(|length| TextReader::new(&column).map(|text| (text, length as usize))).transpose()?;
        for (row, size) in sizes.iter_mut().enumerate().filter(|(row, _)| rows.is_valid(*row)) {
            let byte_count = bytes.get_key(row).len();
            *size +=
                padded.map_or(byte_count, |(text, length)| byte_count - text.get_value(row).chars().count() + length);
        }
    }
    Ok(sizes)
}
