//! Casts.

pub mod dates;
pub mod formats;
pub mod numbers;

use arrow::buffer::NullBuffer;
use rulebound_core::{
    Result,
    types::DataType,
    value::{FALSE_WORDS, TRUE_WORDS},
};
use rulebound_plan::{
    documents::Cause,
    logical::{CastOptions, build_invalid_plan_error, can_cast},
};

use self::formats::FormatParser;
use crate::{
    FallibleArray, Representation, ValueFormatter,
    failures::FailureBuilder,
    integer::{Integer, call_with_type},
    logic::apply_nulls,
    operands::{Kernel, Native, Operands, TextReader, box_kernel, downcast_booleans},
    rows::Rows,
    text::append_text,
    time::{build_time_kernel, join_temporal, split_temporal},
    value_index::ValueIndex,
};

pub fn compile_cast(from: DataType, to: DataType, options: &CastOptions) -> Result<Kernel> {
    let (from, to) = (from.without_length(), to.without_length());
    Ok(match (from, to) {
        (_, DataType::Text) => compile_cast_to_text(from, options),
        _ if !can_cast(from, to) => return Err(build_invalid_plan_error(format!("{from} cannot be cast to {to}"))),
        (DataType::Text, _) => compile_parse(to, options)?,
        (DataType::Boolean, _) => box_kernel(|operands| {
            let values = downcast_booleans(operands.get_array(0)?)?;
            Ok(operands.get_rows().compute_values(|row| Ok(i64::from(values.value(row)))))
        }),
        (_, DataType::Boolean) => box_kernel(|operands| {
            let values = operands.get_values::<i64>(0)?;
            Ok(operands.get_rows().compute_booleans(|row| match values.get_value(row) {
                value @ (0 | 1) => Ok(value == 1),
                _ => Err(Cause::InvalidValue),
            }))
        }),
        _ if to.is_number() => numbers::compile_number_cast(from, to, options.round)?,
        _ if from.has_date() && from.has_time() && to.has_date() && to.has_time() => {
            box_kernel(|operands| Ok(operands.get_array(0)?.clone().into()))
        }
        _ => build_time_kernel(move |[value]| {
            let (day_number, time_of_day) = split_temporal(value, from);
            Some(join_temporal(day_number, time_of_day, to))
        }),
    })
}

/// The values that a cast reads as NULL.
struct NullValues(Option<ValueIndex>);

impl NullValues {
    fn new(options: &CastOptions) -> Self {
        Self((!options.null_values.is_empty()).then(|| ValueIndex::from_words(&options.null_values)))
    }

    fn apply<'a>(&self, rows: Rows, get_text: impl Fn(usize) -> &'a str) -> Rows {
        let Some(words) = &self.0 else { return rows };
        let is_valid = rows.test_rows(|row| words.find_key(get_text(row).as_bytes()).is_none());
        Rows { count: rows.count, nulls: Some(NullBuffer::new(is_valid)) }
    }
}

fn compile_cast_to_text(from: DataType, options: &CastOptions) -> Kernel {
    let (null_values, max_chars) = (NullValues::new(options), options.max_chars);
    box_kernel(move |operands| {
        let (input, rows) = (operands.get_array(0)?, operands.get_rows());
        let values = if Representation::from_type(from) != Representation::Text {
            let (formatter, mut buffer) = (ValueFormatter::new(input, from)?, String::new());
            let append_row = |row, output: &mut Vec<u8>| {
                buffer.clear();
                formatter.append_value(row, &mut buffer);
                append_text(&buffer, output)
            };
            rows.compute_text(rows.count * 8, append_row)?.values
        } else {
            let text = operands.get_text(0)?;
            let nulls = null_values.apply(rows, |row| text.get_value(row)).nulls;
            apply_nulls(input.clone(), nulls.filter(|nulls| nulls.null_count() > input.null_count()).as_ref())?
        };
        let mut failures = FailureBuilder::new(values.len());
        if let Some(limit) = max_chars {
            let text = TextReader::new(&values)?;
            let is_too_long = Rows::from_array(&values).test_rows(|row| exceeds_chars(text.get_value(row), limit));
            is_too_long.set_indices().for_each(|row| failures.add_failure(row, Cause::TooLong));
        }
        Ok(FallibleArray { values, failures: failures.finish() })
    })
}

#[inline]
pub fn exceeds_chars(text: &str, limit: u32) -> bool {
    text.len() > limit as usize && text.chars().count() > limit as usize
}

/// The operand of a cast from text. Its values have no surrounding spaces, and its `null_values` are NULL.
struct TrimmedText<'a> {
    text: TextReader<'a>,
    rows: Rows,
}

impl<'a> TrimmedText<'a> {
    #[inline]
    fn get_value(&self, row: usize) -> &'a str {
        trim_spaces(self.text.get_value(row))
    }
}

#[inline]
fn trim_spaces(text: &str) -> &str {
    match text.as_bytes() {
        [b' ', ..] | [.., b' '] => text.trim_matches(' '),
        _ => text,
    }
}

fn build_parse_kernel(
    options: &CastOptions,
    parse: impl Fn(&TrimmedText) -> Result<FallibleArray> + Send + Sync + 'static,
) -> Kernel {
    let null_values = NullValues::new(options);
    box_kernel(move |operands: &Operands| {
        let text = operands.get_text(0)?;
        parse(&TrimmedText {
            text,
            rows: null_values.apply(operands.get_rows(), |row| trim_spaces(text.get_value(row))),
        })
    })
}

fn compile_parse(to: DataType, options: &CastOptions) -> Result<Kernel> {
    const INVALID: Cause = Cause::InvalidValue;
    Ok(match (to, &options.boolean_words) {
        (DataType::Boolean, None) => build_parse_kernel(options, |input| {
            Ok(input.rows.compute_booleans(|row| parse_boolean(input.get_value(row)).ok_or(INVALID)))
        }),
        (DataType::Boolean, Some(words @ [true_words, _])) => {
            let (words, true_count) = (ValueIndex::from_words(&words.concat()), true_words.len());
            build_parse_kernel(options, move |input| {
                let find_word = |row| words.find_key(input.get_value(row).as_bytes()).ok_or(INVALID);
                Ok(input.rows.compute_booleans(|row| Ok(find_word(row)? < true_count)))
            })
        }
        (DataType::Uuid, _) => build_parse_kernel(options, |input| {
            input.rows.compute_text(input.text.get_bytes().len(), |row, output| {
                let text = Some(input.get_value(row)).filter(|text| is_uuid(text)).ok_or(INVALID)?;
                output.extend(text.bytes().map(|byte| byte.to_ascii_lowercase()));
                Ok(())
            })
        }),
        (DataType::Double, _) => build_number_parse_kernel(options, numbers::parse_double),
        _ if to.is_exact_number() => call_with_type!(to, compile_exact_parse(to, options))?,
        _ if options.formats.is_empty() => build_parse_kernel(options, move |input| {
            Ok(input.rows.compute_values(|row| dates::parse_iso(input.get_value(row).as_bytes(), to).ok_or(INVALID)))
        }),
        _ => {
            let formats = options.formats.iter().map(FormatParser::new).collect::<Result<Vec<_>>>()?;
            build_parse_kernel(options, move |input| {
                Ok(input.rows.compute_values(|row| {
                    let text = input.get_value(row).as_bytes();
                    formats.iter().find_map(|format| format.parse(text, to)).ok_or(INVALID)
                }))
            })
        }
    })
}

fn compile_exact_parse<T: Integer>(to: DataType, options: &CastOptions) -> Result<Kernel> {
    let parser = numbers::ExactParser::<T>::new(to, options.round)?;
    Ok(build_number_parse_kernel(options, move |text| {
        (text.len() <= numbers::MAX_CHARS).then(|| parser.parse(text.as_bytes()))?
    }))
}

fn build_number_parse_kernel<T: Native>(
    options: &CastOptions,
    parse: impl Fn(&str) -> Option<T> + Send + Sync + 'static,
) -> Kernel {
    let (thousands, decimal_mark) = (options.thousands, options.decimal_mark);
    build_parse_kernel(options, move |input| {
        let mut buffer = String::new();
        Ok(input.rows.compute_values(|row| {
            let mut text = input.get_value(row);
            if thousands.or(decimal_mark).is_some() {
                text = numbers::remove_separators(text, thousands, decimal_mark.unwrap_or('.'), &mut buffer)
                    .ok_or(Cause::InvalidValue)?;
            }
            parse(text).ok_or(Cause::InvalidValue)
        }))
    })
}

pub fn parse_boolean(text: &str) -> Option<bool> {
    let contains_text = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if contains_text(TRUE_WORDS) { Some(true) } else { contains_text(FALSE_WORDS).then_some(false) }
}

/// Whether `text` is a uuid in its 36-character form, in either case.
pub fn is_uuid(text: &str) -> bool {
    let is_valid = |(index, byte): (usize, u8)| match index {
        8 | 13 | 18 | 23 => byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    };
    text.len() == 36 && text.bytes().enumerate().all(is_valid)
}
