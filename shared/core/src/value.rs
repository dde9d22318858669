//! Parsing of user-supplied values: literals in a flow, and run parameters.

use bigdecimal::BigDecimal;
use jiff::civil::{Date, DateTime, Time};

use crate::types::DataType;

pub const TRUE_WORDS: [&str; 5] = ["true", "t", "yes", "y", "1"];
pub const FALSE_WORDS: [&str; 5] = ["false", "f", "no", "n", "0"];

/// Parses `text` as a value of `ty`, and returns the canonical text that both dialects parse identically. A value that
/// would need rounding, or that is ambiguous, is an error.
pub fn canonicalize(text: &str, ty: DataType) -> Result<String, String> {
    let value = match ty {
        DataType::Text => Some(text.to_owned()).filter(|text| !text.contains('\0')),
        DataType::Varchar(length) => {
            canonicalize(text, DataType::Text).ok().filter(|text| text.chars().count() <= length as usize)
        }
        DataType::Boolean => {
            let word = text.to_ascii_lowercase();
            let is_true = TRUE_WORDS.contains(&word.as_str());
            (is_true || FALSE_WORDS.contains(&word.as_str())).then(|| is_true.to_string())
        }
        DataType::Smallint | DataType::Integer | DataType::Bigint | DataType::Decimal { .. } => {
            parse_exact_number(text, ty)
        }
        DataType::Double => text
            .parse::<f64>()
            .ok()
            .filter(|value| value.is_normal() || *value == 0.0 && is_zero_literal(text))
            .map(|value| format!("{value:e}")),
        DataType::Date => parse_date(text).map(|date| date.to_string()),
        DataType::Time => parse_time(text).map(|time| time.to_string()),
        DataType::Timestamp => parse_timestamp(text).map(format_timestamp),
        DataType::Timestamptz => parse_instant(text).map(format_timestamp),
        DataType::Uuid => uuid::Uuid::try_parse(text).ok().filter(|_| text.len() == 36).map(|id| id.to_string()),
        DataType::Json | DataType::Binary => return Err(format!("a {ty} value cannot be written here")),
    };
    value.ok_or_else(|| {
        let example = match ty {
            DataType::Date => ", such as 2024-05-01",
            DataType::Time => ", such as 19:10:00",
            DataType::Timestamp => ", such as 2024-05-01 19:10:00, with no offset",
            DataType::Timestamptz => ", such as 2024-05-01T19:10:00Z, with `Z` or an offset",
            _ => "",
        };
        format!("{:?} is not a value of type {ty}{example}", text.chars().take(80).collect::<String>())
    })
}

/// Canonicalizes a value that a database returned as text. Text that has no canonical form is returned unchanged.
pub fn canonicalize_database_text(text: &str, ty: DataType) -> String {
    let result = match ty {
        DataType::Timestamptz => canonicalize(text.trim_end_matches("+00"), DataType::Timestamp),
        _ => canonicalize(text, ty.without_length()),
    };
    result.unwrap_or_else(|_| text.into())
}

/// Formats a canonical value for output.
pub fn format_for_display(canonical: String, ty: DataType) -> String {
    match ty {
        DataType::Double => canonical.parse::<f64>().map_or(canonical, |value| format!("{value:?}")),
        DataType::Timestamptz => canonical + "Z",
        _ => canonical,
    }
}

/// Distinguishes a literal zero from a value that underflows to zero.
fn is_zero_literal(number: &str) -> bool {
    !number.split(['e', 'E']).take(1).any(|digits| digits.contains(|c| matches!(c, '1'..='9')))
}

fn parse_exact_number(text: &str, ty: DataType) -> Option<String> {
    let (whole, scale) = ty.get_digits()?;
    if text.len() > 100
        || !text.strip_prefix(['+', '-']).unwrap_or(text).bytes().all(|b| b.is_ascii_digit() || b == b'.')
    {
        return None;
    }
    let value: BigDecimal = text.parse().ok()?;
    let scaled = value.with_scale(scale.into());
    let is_in_range = match ty.get_integer_range() {
        Some((min, max)) => value >= min && value <= max,
        None => value.abs() < BigDecimal::new(1.into(), -i64::from(whole)),
    };
    (is_in_range && scaled == value).then(|| scaled.to_plain_string())
}

fn parse_date(text: &str) -> Option<Date> {
    text.parse::<Date>().ok().filter(|date| date.year() > 0 && date.to_string() == text)
}

fn parse_time(text: &str) -> Option<Time> {
    let is_plain =
        text.contains(':') && !text.contains(":60") && text.bytes().all(|b| b.is_ascii_digit() || b":.".contains(&b));
    text.parse::<Time>().ok().filter(|time| is_plain && time.nanosecond() == 0)
}

fn parse_timestamp(text: &str) -> Option<DateTime> {
    match text.split_once([' ', 'T']) {
        Some((date, time)) => Some(parse_date(date)?.to_datetime(parse_time(time)?)),
        None => Some(parse_date(text)?.to_datetime(Time::midnight())),
    }
}

fn parse_instant(text: &str) -> Option<DateTime> {
    let (local, zone) = text.split_at_checked(text.rfind(['Z', '+', '-']).filter(|index| *index > 10)?)?;
    let offset = format!("2000-01-01T00:00:00{zone}").parse::<jiff::Timestamp>().ok().filter(|_| zone.len() <= 6)?;
    let shift = "2000-01-01T00:00:00Z".parse::<jiff::Timestamp>().ok()?.duration_until(offset);
    parse_timestamp(local)?.checked_add(shift).ok().filter(|utc| utc.year() > 0)
}

fn format_timestamp(timestamp: DateTime) -> String {
    format!("{} {}", timestamp.date(), timestamp.time())
}

#[cfg(test)]
mod tests {
    use super::canonicalize;

    #[test]
    fn canonicalizes_exactly_or_rejects() {
        for (ty, text, expected) in [
            ("decimal(4,2)", "1.1", Some("1.10")),
            ("decimal(4,2)", "1.005", None),
            ("decimal(4,2)", "100", None),
            ("integer", "007", Some("7")),
            ("integer", "1e3", None),
            ("integer", "2147483648", None),
            ("text", "007", Some("007")),
            ("boolean", "NO", Some("false")),
            ("date", "2023-02-30", None),
            ("date", "20230203", None),
            ("time", "23:59:60", None),
            ("timestamp", "2024-05-01T03:04:05+02:00", None),
            ("timestamptz", "2024-05-01T01:04:05+02:00", Some("2024-04-30 23:04:05")),
            ("timestamptz", "2024-05-01 03:04:05", None),
            ("double", "inf", None),
        ] {
            assert_eq!(canonicalize(text, ty.parse().unwrap()).ok().as_deref(), expected, "{text} as {ty}");
        }
    }
}
