//! Functions on text, and masks. Indices and lengths count code points.

use memchr::memmem::Finder;
use rulebound_core::Result;
use rulebound_plan::{
    documents::Cause,
    logical::{Case, TextFunction},
    unicode,
};

use crate::{
    Arguments, FallibleArray, hashes,
    operands::{Kernel, Operands, TextReader, box_kernel},
    patterns,
    rows::{MissingText, check_text_size},
};

pub fn compile_text_function(function: &TextFunction, arguments: &Arguments) -> Result<Kernel> {
    Ok(match function {
        TextFunction::Concat => box_kernel(concatenate_text),
        TextFunction::ChangeCase(case) => compile_case_change(*case),
        TextFunction::Trim => compile_trim(),
        TextFunction::CollapseSpaces => patterns::compile_collapse_spaces()?,
        TextFunction::Length => box_kernel(|operands| {
            let text = operands.get_text(0)?;
            Ok(operands.get_rows().compute_values(|row| Ok(text.get_value(row).chars().count() as i64)))
        }),
        TextFunction::Substring => box_kernel(extract_substring),
        TextFunction::SplitPart => box_kernel(extract_split_part),
        TextFunction::Replace => box_kernel(replace_text),
        TextFunction::StartsWith => build_test_kernel(|text, prefix| text.starts_with(prefix)),
        TextFunction::EndsWith => build_test_kernel(|text, suffix| text.ends_with(suffix)),
        TextFunction::Matches(pattern) => patterns::compile_matches(pattern)?,
        TextFunction::Extract(pattern, group) => patterns::compile_extract(pattern, *group)?,
        TextFunction::ReplaceMatches(pattern, replacement) => patterns::compile_replace(pattern, replacement)?,
        TextFunction::KeyHash => box_kernel(hashes::hash_key),
        TextFunction::Redact => box_kernel(|operands| map_text(operands, |_, output| append_text("***", output))),
        &TextFunction::PartialMask { first, last } => box_kernel(move |operands| {
            map_text(operands, |text, output| append_partial_mask(text, first as usize, last as usize, output))
        }),
        TextFunction::KeyedHash => hashes::compile_keyed_hash(arguments)?,
    })
}

#[inline]
pub fn append_text(text: &str, output: &mut Vec<u8>) -> Result<(), MissingText> {
    output.extend_from_slice(text.as_bytes());
    Ok(())
}

/// Applies `append` to each value of the first operand.
pub fn map_text(
    operands: &Operands,
    mut append: impl FnMut(&str, &mut Vec<u8>) -> Result<(), MissingText>,
) -> Result<FallibleArray> {
    let text = operands.get_text(0)?;
    operands.get_rows().compute_text(text.get_bytes().len(), |row, output| append(text.get_value(row), output))
}

/// The only operand, unless `may_change` is true of one of its values.
pub fn find_unchanged(operands: &Operands, mut may_change: impl FnMut(&str) -> bool) -> Result<Option<FallibleArray>> {
    let (array, text) = (operands.get_array(0)?, operands.get_text(0)?);
    let is_unchanged = !(0..operands.row_count).filter_map(|row| text.get_nullable(row)).any(&mut may_change);
    Ok(is_unchanged.then(|| array.clone().into()))
}

fn build_test_kernel(predicate: impl Fn(&str, &str) -> bool + Send + Sync + 'static) -> Kernel {
    box_kernel(move |operands| {
        let (left, right) = (operands.get_text(0)?, operands.get_text(1)?);
        Ok(operands.get_rows().compute_booleans(|row| Ok(predicate(left.get_value(row), right.get_value(row)))))
    })
}

fn concatenate_text(operands: &Operands) -> Result<FallibleArray> {
    let parts = operands.arrays.iter().map(|array| TextReader::new(array)).collect::<Result<Vec<_>>>()?;
    let capacity = parts.iter().map(|part| part.get_bytes().len()).max().unwrap_or_default();
    operands.get_rows().compute_text(capacity, |row, output| {
        let start = output.len();
        parts.iter().map(|part| part.get_value(row)).try_for_each(|text| {
            check_text_size(output, start, text.len())?;
            append_text(text, output)
        })
    })
}

fn compile_trim() -> Kernel {
    let spaces = patterns::CharacterClass::new(unicode::get_white_space_ranges());
    box_kernel(move |operands| {
        let is_space = |c| spaces.contains(c);
        find_unchanged(operands, |text| text.starts_with(is_space) || text.ends_with(is_space))?
            .map_or_else(|| map_text(operands, |text, output| append_text(text.trim_matches(is_space), output)), Ok)
    })
}

fn compile_case_change(case: Case) -> Kernel {
    let changed_letters = match case {
        Case::Lower => b'A'..=b'Z',
        Case::Upper => b'a'..=b'z',
    };
    box_kernel(move |operands| {
        let bytes = operands.get_text(0)?.get_bytes();
        if bytes.is_ascii() && !bytes.iter().any(|byte| changed_letters.contains(byte)) {
            return Ok(operands.get_array(0)?.clone().into());
        }
        let pairs = if bytes.is_ascii() { &[] } else { unicode::get_case_pairs(case) };
        map_text(operands, |text, output| {
            if text.is_ascii() {
                output.extend(text.bytes().map(|byte| change_ascii_case(byte, case)));
            } else {
                text.chars().for_each(|c| append_changed_case(c, case, pairs, output));
            }
            Ok(())
        })
    })
}

#[inline]
fn change_ascii_case(byte: u8, case: Case) -> u8 {
    match case {
        Case::Lower => byte.to_ascii_lowercase(),
        Case::Upper => byte.to_ascii_uppercase(),
    }
}

/// `pairs` is sorted.
#[inline]
fn append_changed_case(c: char, case: Case, pairs: &[(char, char)], output: &mut Vec<u8>) {
    if c.is_ascii() {
        output.push(change_ascii_case(c as u8, case));
    } else {
        let pair = pairs.binary_search_by_key(&c, |(from, _)| *from).ok().and_then(|index| pairs.get(index));
        output.extend_from_slice(pair.map_or(c, |(_, to)| *to).encode_utf8(&mut [0; 4]).as_bytes());
    }
}

/// The first `char_count` characters, or all if there are fewer, and the remainder.
#[inline]
fn split_chars(text: &str, char_count: usize) -> (&str, &str) {
    let byte_count = match text.as_bytes().get(..char_count) {
        None => text.len(),
        Some(prefix) if prefix.is_ascii() => char_count,
        Some(_) => text.char_indices().nth(char_count).map_or(text.len(), |(index, _)| index),
    };
    text.split_at(byte_count)
}

/// The distance of an index or a length from its minimum.
#[inline]
fn check_minimum(value: i64, min: i64) -> Result<usize, Cause> {
    if value < min { Err(Cause::InvalidArgument) } else { Ok(usize::try_from(value - min).unwrap_or(usize::MAX)) }
}

fn extract_substring(operands: &Operands) -> Result<FallibleArray> {
    let (text, start) = (operands.get_text(0)?, operands.get_values::<i64>(1)?);
    let length = (operands.arrays.len() > 2).then(|| operands.get_values::<i64>(2)).transpose()?;
    operands.get_rows().compute_text(text.get_bytes().len(), |row, output| {
        let (_, suffix) = split_chars(text.get_value(row), check_minimum(start.get_value(row), 1)?);
        let length = length.map_or(Ok(usize::MAX), |length| check_minimum(length.get_value(row), 0))?;
        append_text(split_chars(suffix, length).0, output)
    })
}

/// Searches for the values of an operand. A scalar is preprocessed once.
struct Needles<'a> {
    text: TextReader<'a>,
    finder: Finder<'a>,
}

impl<'a> Needles<'a> {
    fn new(text: TextReader<'a>) -> Self {
        Self { text, finder: Finder::new(text.get_value(0)) }
    }

    #[inline]
    fn get_finder(&mut self, row: usize) -> &Finder<'a> {
        if !self.text.is_scalar() && self.finder.needle() != self.text.get_value(row).as_bytes() {
            self.finder = Finder::new(self.text.get_value(row));
        }
        &self.finder
    }
}

/// The text before and after the first occurrence of a needle.
#[inline]
fn split_at_needle<'a>(text: &'a [u8], finder: &Finder) -> Option<(&'a [u8], &'a [u8])> {
    let (before, remainder) = text.split_at_checked(finder.find(text)?)?;
    Some((before, remainder.get(finder.needle().len()..)?))
}

fn extract_split_part(operands: &Operands) -> Result<FallibleArray> {
    let (text, index) = (operands.get_text(0)?, operands.get_values::<i64>(2)?);
    let mut separators = Needles::new(operands.get_text(1)?);
    operands.get_rows().compute_text(text.get_bytes().len(), |row, output| {
        let (skipped_count, finder) = (check_minimum(index.get_value(row), 1)?, separators.get_finder(row));
        if finder.needle().is_empty() {
            return Err(Cause::InvalidArgument.into());
        }
        let skip_part = |remainder, _| Some(split_at_needle(remainder, finder)?.1);
        if let Some(remainder) = (0..skipped_count).try_fold(text.get_value(row).as_bytes(), skip_part) {
            output.extend_from_slice(split_at_needle(remainder, finder).map_or(remainder, |(part, _)| part));
        }
        Ok(())
    })
}

/// Empty text occurs nowhere.
fn replace_text(operands: &Operands) -> Result<FallibleArray> {
    let (text, replacements, rows) = (operands.get_text(0)?, operands.get_text(2)?, operands.get_rows());
    let mut needles = Needles::new(operands.get_text(1)?);
    let has_scalar_arguments = operands.arrays.iter().skip(1).all(|array| array.len() == 1 && array.is_valid(0));
    if has_scalar_arguments && needles.finder.find(text.get_bytes()).is_none() {
        return Ok(operands.get_array(0)?.clone().into());
    }
    rows.compute_text(text.get_bytes().len(), |row, output| {
        let (mut remainder, finder) = (text.get_value(row).as_bytes(), needles.get_finder(row));
        let (start, replacement) = (output.len(), replacements.get_value(row).as_bytes());
        if !finder.needle().is_empty() {
            let growth = replacement.len().saturating_sub(finder.needle().len());
            let check_size = |match_count: usize| {
                check_text_size(output, start, match_count.saturating_mul(growth).saturating_add(remainder.len()))
            };
            // The matches are counted only if an upper bound exceeds the limit.
            check_size(remainder.len()).or_else(|_| check_size(finder.find_iter(remainder).count()))?;
            while let Some((before, after)) = split_at_needle(remainder, finder) {
                output.extend_from_slice(before);
                output.extend_from_slice(replacement);
                remainder = after;
            }
        }
        output.extend_from_slice(remainder);
        Ok(())
    })
}

/// A value with at most `first + last` characters is masked entirely.
fn append_partial_mask(text: &str, first: usize, last: usize, output: &mut Vec<u8>) -> Result<(), MissingText> {
    let char_count = text.chars().count();
    let (prefix_count, masked_count) = match char_count.saturating_sub(first.saturating_add(last)) {
        0 => (0, char_count),
        masked_count => (first, masked_count),
    };
    let (prefix, remainder) = split_chars(text, prefix_count);
    output.extend_from_slice(prefix.as_bytes());
    output.resize(output.len() + masked_count, b'*');
    append_text(split_chars(remainder, masked_count).1, output)
}
