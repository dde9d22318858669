//! Conversions between binary floating point and decimal digits.

use std::fmt::Write;

/// The powers of ten that a double holds exactly.
const EXACT_POWERS: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20,
    1e21, 1e22,
];
/// The shortest decimals of the smallest and the largest positive 4-byte float.
const SINGLE_PRECISION_RANGE: std::ops::RangeInclusive<f64> = 1e-45..=3.4028235e38;

/// The double that the shortest decimal of `value` denotes. NaN and the infinities are unchanged, and -0 becomes 0.
///
/// It tries the same candidates as the SQL that reads a 4-byte column, so the backends agree on ties.
pub fn widen_float(value: f32) -> f64 {
    if value == 0.0 || !value.is_finite() {
        return f64::from(value) + 0.0;
    }
    let magnitude = f64::from(value.abs());
    // The offset gives all subnormal floats one exponent, as they are evenly spaced.
    let leading_exponent = (magnitude + 1.1e-39).log10().floor() as i32;
    let build_candidate = |digit_count: i32, round: fn(f64) -> f64| {
        let exponent = leading_exponent - (digit_count - 1);
        let factor = usize::try_from(-exponent).ok().and_then(|index| EXACT_POWERS.get(index).copied());
        let digits = round(magnitude * factor.unwrap_or_else(|| 10_f64.powf((-exponent).into()))) as i64;
        scale_exactly(digits, exponent).or_else(|| format!("{digits}e{exponent}").parse().ok())
    };
    let round: fn(f64) -> f64 = f64::round_ties_even;
    // Above a power of two floats are twice as far apart as below it, so the farther decimal may be the only match.
    let mut candidates = [(6, round), (7, round), (8, round), (8, f64::ceil), (9, round)]
        .into_iter()
        .filter_map(|(digit_count, round)| build_candidate(digit_count, round));
    let shortest = candidates.find(|candidate| narrow_magnitude(*candidate) == value.abs());
    shortest.unwrap_or(magnitude).copysign(value.into())
}

fn narrow_magnitude(magnitude: f64) -> f32 {
    magnitude.min(f32::MAX.into()) as f32
}

/// Whether a 4-byte float column gives `value` back unchanged.
pub fn is_single_precision(value: f64) -> bool {
    let magnitude = value.abs();
    value == 0.0 || SINGLE_PRECISION_RANGE.contains(&magnitude) && widen_float(narrow_magnitude(magnitude)) == magnitude
}

/// The double nearest to `digits` times 10 to the power of `exponent`, if one floating-point operation gives it.
#[inline]
pub fn scale_exactly(digits: i64, exponent: i32) -> Option<f64> {
    let power = EXACT_POWERS.get(exponent.unsigned_abs() as usize)?;
    let is_exact = digits.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS;
    (is_exact || exponent == 0).then(|| if exponent < 0 { digits as f64 / power } else { digits as f64 * power })
}

/// Replaces `output` with the shortest decimal that converts back to `value`, with no exponent. Of two that are equally
/// near, it takes the one with an even last digit, as the databases do.
pub fn format_shortest_decimal(value: f64, output: &mut String) -> std::fmt::Result {
    output.clear();
    write!(output, "{value}")?;
    // Rust rounds such a tie up. It needs at least 16 digits, and a fraction.
    let may_be_tie = output.len() > 16 && output.ends_with(['1', '3', '5', '7', '9']);
    if may_be_tie && let Some(point) = output.find('.') {
        let (length, decimal_places) = (output.len(), output.len() - point - 1);
        write!(output, "{value:.decimal_places$}")?;
        if output.get(length..).is_some_and(|nearest| nearest.parse() == Ok(value)) {
            output.drain(..length);
        } else {
            output.truncate(length);
        }
    }
    Ok(())
}
