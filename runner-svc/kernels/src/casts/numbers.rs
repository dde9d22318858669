//! Casts to numbers.

use arrow::datatypes::i256;
use rulebound_core::{Result, types::DataType};
use rulebound_plan::documents::Cause;

use crate::{
    FallibleArray, ValueFormatter,
    floats::{format_shortest_decimal, scale_exactly},
    integer::{
        Bounds, Integer, call_with_digits, call_with_type, compute_power_of_ten, convert_integers, divide_rounded,
        require_digits,
    },
    operands::{Kernel, ValueReader, box_kernel},
};

/// The limit on the text of a number, without its separators.
pub const MAX_CHARS: usize = 70;
/// Together with [`MAX_CHARS`], it excludes overflow and underflow of a double.
const MAX_EXPONENT: u32 = 229;

pub fn compile_number_cast(from: DataType, to: DataType, round: bool) -> Result<Kernel> {
    match (from, to) {
        (DataType::Double, DataType::Double) => Ok(box_kernel(|operands| Ok(operands.get_array(0)?.clone().into()))),
        (DataType::Double, _) => call_with_type!(to, compile_double_rounding(to)),
        (_, DataType::Double) => call_with_type!(from, compile_cast_to_double(from)),
        _ => {
            let ((from_digits, from_scale), (to_digits, to_scale)) = (require_digits(from)?, require_digits(to)?);
            if from_scale == to_scale && from_digits + u32::from(to.is_integer()) <= to_digits {
                return Ok(box_kernel(move |operands| {
                    Ok(call_with_type!(to, convert_integers(operands.get_array(0)?))?.into())
                }));
            }
            call_with_digits!(from_digits + from_scale.max(to_scale), compile_rescale(from_scale, to, round))
        }
    }
}

fn compile_rescale<T: Integer>(from_scale: u32, to: DataType, round: bool) -> Result<Kernel> {
    let (to_scale, bounds) = (require_digits(to)?.1, Bounds::<T>::from_type(to)?);
    let factor = compute_power_of_ten::<T>(from_scale.abs_diff(to_scale))?;
    let rescale = move |value: T| {
        if to_scale >= from_scale {
            return value.mul_checked(factor).map_err(|_| Cause::Overflow);
        }
        let rounded = divide_rounded(value, factor);
        if round || rounded.mul_wrapping(factor) == value { Ok(rounded) } else { Err(Cause::DoesNotFit) }
    };
    Ok(box_kernel(move |operands| {
        let input = convert_integers::<T>(operands.get_array(0)?)?;
        let input = ValueReader::<T>::new(&input)?;
        let FallibleArray { values, failures } = operands.get_rows().compute_values(|row| {
            Some(rescale(input.get_value(row))?).filter(|value| bounds.contains(*value)).ok_or(Cause::Overflow)
        });
        Ok(FallibleArray { values: call_with_type!(to, convert_integers(&values))?, failures })
    }))
}

/// Rounds the shortest decimal that converts back to the double.
fn compile_double_rounding<T: Integer>(to: DataType) -> Result<Kernel> {
    let parser = ExactParser::<T>::new(to, true)?;
    Ok(box_kernel(move |operands| {
        let (values, mut buffer) = (operands.get_values::<f64>(0)?, String::new());
        Ok(operands.get_rows().compute_values(|row| {
            let formatted = format_shortest_decimal(values.get_value(row), &mut buffer);
            formatted.ok().and_then(|()| parser.parse(buffer.as_bytes())).ok_or(Cause::Overflow)
        }))
    }))
}

fn compile_cast_to_double<T: Integer>(from: DataType) -> Result<Kernel> {
    let exponent = -require_digits(from)?.1.cast_signed();
    Ok(box_kernel(move |operands| {
        let (values, formatter) = (operands.get_values::<T>(0)?, ValueFormatter::new(operands.get_array(0)?, from)?);
        let mut buffer = String::new();
        Ok(operands.get_rows().compute_values(|row| {
            let exact = values.get_value(row).convert().and_then(|digits| scale_exactly(digits, exponent));
            let parse_text = || {
                buffer.clear();
                formatter.append_value(row, &mut buffer);
                buffer.parse().ok()
            };
            exact.or_else(parse_text).ok_or(Cause::Overflow)
        }))
    }))
}

/// Parses digits with an optional sign and point, as the unscaled value of an exact number type.
pub struct ExactParser<T> {
    integer_digits: usize,
    scale: usize,
    round: bool,
    bounds: Bounds<T>,
}

impl<T: Integer> ExactParser<T> {
    pub fn new(ty: DataType, round: bool) -> Result<Self> {
        let (integer_digits, scale) = require_digits(ty)?;
        Ok(Self {
            integer_digits: integer_digits as usize,
            scale: scale as usize,
            round,
            bounds: Bounds::from_type(ty)?,
        })
    }

    #[inline]
    pub fn parse(&self, text: &[u8]) -> Option<T> {
        let (is_negative, unsigned) = match text {
            [sign @ (b'-' | b'+'), unsigned @ ..] => (*sign == b'-', unsigned),
            _ => (false, text),
        };
        let value = match unsigned.len() + self.scale <= <i64 as Integer>::DIGITS as usize {
            true => T::from(self.parse_unsigned::<i64>(unsigned, is_negative)?),
            false => self.parse_long(unsigned, is_negative)?,
        };
        self.bounds.contains(value).then_some(value)
    }

    fn parse_long(&self, unsigned: &[u8], is_negative: bool) -> Option<T> {
        let significant = unsigned.iter().skip_while(|byte| **byte == b'0');
        let integer_digits = significant.take_while(|byte| **byte != b'.').count();
        if integer_digits > self.integer_digits {
            None
        } else if integer_digits + self.scale <= <i128 as Integer>::DIGITS as usize {
            self.parse_unsigned::<i128>(unsigned, is_negative)?.convert()
        } else {
            self.parse_unsigned::<i256>(unsigned, is_negative)?.convert()
        }
    }

    /// `W` must hold the digits before the point, and `scale` more.
    #[inline]
    fn parse_unsigned<W: Integer>(&self, unsigned: &[u8], is_negative: bool) -> Option<W> {
        let append_digit = |value: W, digit: u8| value.mul_wrapping(W::from(10)).add_wrapping(W::from(digit.into()));
        let (mut value, mut bytes) = (W::ZERO, unsigned.iter());
        for byte in bytes.by_ref() {
            match byte.wrapping_sub(b'0') {
                digit @ ..=9 => value = append_digit(value, digit),
                _ if *byte == b'.' => break,
                _ => return None,
            }
        }
        for _ in 0..self.scale {
            let digit = bytes.next().map_or(0, |byte| byte.wrapping_sub(b'0'));
            value = append_digit(value, (digit <= 9).then_some(digit)?);
        }
        let is_allowed = |byte: &u8| if self.round { byte.is_ascii_digit() } else { *byte == b'0' };
        let excess = bytes.as_slice();
        if matches!(unsigned, [] | [b'.']) || !excess.iter().all(is_allowed) {
            return None;
        }
        let magnitude = if matches!(excess, [b'5'..=b'9', ..]) { value.add_wrapping(W::ONE) } else { value };
        Some(if is_negative { magnitude.neg_wrapping() } else { magnitude })
    }
}

pub fn parse_double(text: &str) -> Option<f64> {
    let mantissa_length = text.bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'+' | b'-')).count();
    if mantissa_length < text.len() {
        let exponent = text.get(mantissa_length..)?.strip_prefix(['e', 'E'])?;
        let digits = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
        digits.parse().ok().filter(|exponent: &u32| digits.len() <= 3 && *exponent <= MAX_EXPONENT)?;
    }
    // Adding 0 turns -0 into 0.
    Some(text.parse::<f64>().ok().filter(|_| text.len() <= MAX_CHARS)? + 0.0)
}

/// Rewrites a number in `buffer`, with no `thousands` separator and with a point. None if a separator is misplaced.
pub fn remove_separators<'a>(
    text: &str,
    thousands: Option<char>,
    decimal_mark: char,
    buffer: &'a mut String,
) -> Option<&'a str> {
    let (sign, unsigned) = text.split_at_checked(usize::from(text.starts_with(['+', '-'])))?;
    let mut remainder = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || Some(c) == thousands);
    let integer_part = unsigned.get(..unsigned.len() - remainder.len())?;
    buffer.clear();
    buffer.push_str(sign);
    buffer.extend(integer_part.chars().filter(char::is_ascii_digit));
    let has_separator = buffer.len() < sign.len() + integer_part.len();
    if has_separator && !is_grouped(integer_part, thousands?) {
        return None;
    }
    if let Some(fraction) = remainder.strip_prefix(decimal_mark) {
        buffer.push('.');
        remainder = fraction;
    } else if remainder.starts_with('.') {
        return None;
    }
    buffer.push_str(remainder);
    Some(buffer)
}

/// Groups have three digits, or two before the last as in India.
fn is_grouped(integer_part: &str, thousands: char) -> bool {
    let mut lengths = integer_part.split(thousands).map(str::len);
    let (Some(first), Some(3)) = (lengths.next(), lengths.next_back()) else { return false };
    let has_groups_of = |length: usize| (1..=length).contains(&first) && lengths.clone().all(|inner| inner == length);
    !integer_part.starts_with('0') && (has_groups_of(3) || has_groups_of(2))
}
