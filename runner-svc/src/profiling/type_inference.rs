//! Infers the type of a text column. If two interpretations fit equally well, neither is proposed.

use std::collections::BTreeMap;

use rulebound_core::types::DataType;
use rulebound_kernels::{
    is_uuid,
    parsers::{FormatParser, parse_boolean, parse_double, parse_iso, remove_separators},
};
use rulebound_plan::logical::DateFormat;

/// The row count of each distinct value.
type ValueCounts<'a> = BTreeMap<&'a str, u64>;

const DATE_FORMATS: [&str; 17] = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%Y/%m/%d",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d.%m.%y",
    "%y/%m/%d",
    "%y.%m.%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
];
const TIME_FORMATS: [&str; 5] = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"];

/// The options of a proposed `cast` step.
#[derive(Clone, Default, PartialEq)]
pub struct LikelyCast {
    pub to: String,
    pub format: String,
    pub thousands: String,
    pub decimal_mark: String,
    /// The number of sampled rows that the cast would fail.
    pub misfits: u64,
}

/// An error explains why a plausible cast is not proposed.
pub fn infer_cast(values: &ValueCounts, is_whole: bool) -> Result<Option<LikelyCast>, String> {
    let max_misfits = values.values().sum::<u64>() / 10;
    if values.is_empty() {
        return Ok(None);
    }
    if let Some(number) = infer_number_cast(values, max_misfits, is_whole)? {
        return Ok(Some(number));
    }
    use DataType::{Boolean, Date, Double, Time, Timestamp, Timestamptz, Uuid};
    let unformatted_casts = [Boolean, Double, Uuid, Date, Time, Timestamp, Timestamptz].into_iter().filter_map(|ty| {
        let misfits = count_misfits(values, max_misfits, |text| match ty {
            Boolean => parse_boolean(text).is_some(),
            Double => parse_double(text).is_some(),
            Uuid => is_uuid(text),
            _ => parse_iso(text.as_bytes(), ty).is_some(),
        })?;
        Some(LikelyCast { to: ty.to_string(), misfits, ..LikelyCast::default() })
    });
    if let Some(best) = unformatted_casts.min_by_key(|cast| cast.misfits) {
        if best.to == Double.to_string() {
            check_doubles(values)?;
        }
        return Ok(Some(best));
    }
    let formats = DATE_FORMATS.iter().flat_map(|date_format| {
        TIME_FORMATS.map(|time_format| (format!("{date_format}{time_format}"), time_format.is_empty()))
    });
    let mut formatted_casts = Vec::new();
    for (format, is_date) in formats {
        let parser = FormatParser::new(&DateFormat::parse(&format)?).map_err(|error| error.message)?;
        let ty = if is_date { Date } else { Timestamp };
        if let Some(misfits) = count_misfits(values, max_misfits, |text| parser.parse(text.as_bytes(), ty).is_some()) {
            formatted_casts.push(LikelyCast { to: ty.to_string(), format, misfits, ..LikelyCast::default() });
        }
    }
    match keep_best_casts(formatted_casts).as_slice() {
        [first, second, ..] if first.format.contains("%m") => {
            Err(format!("its dates fit both {} and {}", first.format, second.format))
        }
        best => Ok(best.first().cloned()),
    }
}

/// Codes and long ids parse as doubles once a spreadsheet has rewritten some of them with an exponent.
fn check_doubles(values: &ValueCounts) -> Result<(), String> {
    let numbers = values.keys().filter_map(|text| split_digits(text.split(['e', 'E']).next()?, "", "."));
    let numbers: Vec<_> = numbers.collect();
    check_leading_zeros(&numbers)?;
    match numbers
        .iter()
        .any(|(integer_part, fraction)| fraction.is_empty() && integer_part.trim_end_matches('0').len() > 15)
    {
        true => Err("as doubles, its longer values would lose digits".into()),
        false => Ok(()),
    }
}

fn check_leading_zeros(numbers: &[(String, String)]) -> Result<(), String> {
    match numbers.iter().any(|(integer_part, _)| integer_part.len() > 1 && integer_part.starts_with('0')) {
        true => Err("as numbers, its values would lose their leading zeros".into()),
        false => Ok(()),
    }
}

/// Counts the rows that do not fit. Returns `None` if they exceed `max_misfits`.
fn count_misfits(values: &ValueCounts, max_misfits: u64, fits: impl Fn(&str) -> bool) -> Option<u64> {
    let failing = values.iter().filter(|(text, _)| !fits(text));
    failing.map(|(_, rows)| rows).try_fold(0, |total, rows| Some(total + rows).filter(|total| *total <= max_misfits))
}

fn keep_best_casts(mut casts: Vec<LikelyCast>) -> Vec<LikelyCast> {
    let min_misfits = casts.iter().map(|cast| cast.misfits).min();
    casts.retain(|cast| Some(cast.misfits) == min_misfits);
    casts
}

/// Returns the digits before and after the decimal mark, without thousands separators.
fn split_digits(text: &str, thousands: &str, decimal_mark: &str) -> Option<(String, String)> {
    let mut buffer = String::new();
    let plain = remove_separators(text, thousands.chars().next(), decimal_mark.chars().next()?, &mut buffer)?;
    let unsigned = plain.strip_prefix(['-', '+']).unwrap_or(plain);
    let (integer_part, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let is_digits = integer_part.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    (is_digits && integer_part.len() + fraction.len() > 0).then(|| (integer_part.into(), fraction.into()))
}

fn infer_number_cast(values: &ValueCounts, max_misfits: u64, is_whole: bool) -> Result<Option<LikelyCast>, String> {
    let separators = [("", "."), (",", "."), ("", ","), (".", ","), (" ", ","), (" ", ".")];
    let casts = separators.into_iter().filter_map(|(thousands, decimal_mark)| {
        let misfits = count_misfits(values, max_misfits, |text| split_digits(text, thousands, decimal_mark).is_some())?;
        Some(LikelyCast {
            thousands: thousands.into(),
            decimal_mark: decimal_mark.into(),
            misfits,
            ..LikelyCast::default()
        })
    });
    let casts = keep_best_casts(casts.collect());
    let parse = |cast: &LikelyCast| -> Vec<_> {
        values.keys().filter_map(|text| split_digits(text, &cast.thousands, &cast.decimal_mark)).collect()
    };
    let Some((cast, numbers)) = casts.first().map(|cast| (cast.clone(), parse(cast))) else { return Ok(None) };
    if casts.iter().any(|other| parse(other) != numbers) {
        return Err("its separator could mark either thousands or decimals".into());
    }
    check_leading_zeros(&numbers)?;
    let has_sign = |sign| values.keys().any(|text| text.starts_with(sign) && split_digits(text, "", ".").is_some());
    if has_sign('+') && !has_sign('-') {
        return Err("as numbers, its values would lose their plus signs".into());
    }
    let find_max_length = |length: fn(&(String, String)) -> usize| {
        numbers.iter().map(length).max().and_then(|length| length.try_into().ok())
    };
    let ty = match (
        find_max_length(|(integer_part, _)| integer_part.len()),
        find_max_length(|(_, fraction)| fraction.len()),
    ) {
        (Some(..=6), Some(0)) if is_whole => Some(DataType::Integer),
        (Some(..=18), Some(0)) => Some(DataType::Bigint),
        // Three extra digits allow for larger values than the sample has.
        (Some(integer_digits @ ..=30), Some(scale)) if scale > 0 => DataType::decimal(integer_digits + 3, scale),
        _ => None,
    };
    let to = ty.ok_or("it has too many digits to be a quantity")?.to_string();
    Ok(Some(LikelyCast { to, decimal_mark: cast.decimal_mark.replace('.', ""), ..cast }))
}
