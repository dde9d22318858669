//! Casts, implemented from docs/rules.md.

use bigdecimal::{BigDecimal, RoundingMode};
use jiff::{
    SignedDuration,
    civil::{DateTime, Time},
};
use rulebound_core::types::DataType;
use rulebound_plan::{
    documents::Cause,
    logical::{CastOptions, DateFormat, FormatField, FormatItem},
};

use super::{
    expression::compile_regex,
    value::{Value, ValueResult, check_range, round_to_scale},
};

pub fn cast_value(value: Value, from: DataType, to: DataType, options: &CastOptions) -> ValueResult {
    match value {
        Value::Null => Ok(value),
        _ if to.is_text() => {
            let text = value.format(from) + if from == DataType::Timestamptz { "Z" } else { "" };
            match options.max_chars {
                _ if options.null_values.contains(&text) => Ok(Value::Null),
                Some(limit) if text.chars().count() > limit as usize => Err(Cause::TooLong),
                _ => Ok(Value::Text(text)),
            }
        }
        Value::Text(text) if options.null_values.iter().any(|word| word == text.trim_matches(' ')) => Ok(Value::Null),
        Value::Text(text) => parse_text(text.trim_matches(' '), to, options).ok_or(Cause::InvalidValue),
        Value::Boolean(value) => Ok(Value::from_integer(value)),
        Value::Exact(_) if to == DataType::Boolean => {
            matches!(value.as_i64(), 0 | 1).then(|| Value::Boolean(value.as_i64() == 1)).ok_or(Cause::InvalidValue)
        }
        Value::Exact(number) if to == DataType::Double => Ok(Value::parse(Some(&number.to_plain_string()), to)),
        Value::Exact(number) if !options.round && round_to_scale(&number, to) != number => Err(Cause::DoesNotFit),
        Value::Exact(number) => check_range(round_to_scale(&number, to), to),
        Value::Double(number) => check_range(round_to_scale(&find_shortest_decimal(number), to), to),
        Value::Instant(datetime) if to == DataType::Date => Ok(Value::Instant(datetime.start_of_day())),
        Value::Instant(datetime) if to == DataType::Time => Ok(Value::from_time(datetime.time())),
        Value::Instant(_) => Ok(value),
    }
}

/// Of two that are equally near, the engines print the even one, and Rust the larger.
fn find_shortest_decimal(number: f64) -> BigDecimal {
    let printed: BigDecimal = format!("{number:e}").parse().unwrap();
    let exact = BigDecimal::try_from(number).unwrap();
    let nearest = exact.with_scale_round(printed.fractional_digit_count(), RoundingMode::HalfEven);
    if nearest.to_string().parse() == Ok(number) { nearest } else { printed }
}

fn parse_text(text: &str, to: DataType, options: &CastOptions) -> Option<Value> {
    match (to, &options.boolean_words) {
        (DataType::Boolean, Some([true_words, false_words])) => [(true_words, true), (false_words, false)]
            .into_iter()
            .find(|(words, _)| words.iter().any(|word| word == text))
            .map(|(_, value)| Value::Boolean(value)),
        (DataType::Boolean, None) => match &*text.to_ascii_lowercase() {
            "true" | "t" | "yes" | "y" | "1" => Some(Value::Boolean(true)),
            "false" | "f" | "no" | "n" | "0" => Some(Value::Boolean(false)),
            _ => None,
        },
        (DataType::Uuid, _) => compile_regex("^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$")
            .is_match(text)
            .then(|| Value::Text(text.to_lowercase())),
        _ if to.is_number() => parse_number(text, to, options),
        _ if options.formats.is_empty() => parse_iso_datetime(text, to),
        _ => options.formats.iter().find_map(|format| parse_formatted_datetime(text, format, to)),
    }
}

fn parse_number(text: &str, to: DataType, options: &CastOptions) -> Option<Value> {
    let (text, exponent) = text.split_once(['e', 'E']).map_or((text, None), |(text, exponent)| (text, Some(exponent)));
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (integer_digits, fraction) = unsigned.split_once(options.decimal_mark.unwrap_or('.')).unwrap_or((unsigned, ""));
    let groups: Vec<&str> = integer_digits.split(|c| Some(c) == options.thousands).collect();
    if let [first, middle @ .., last] = groups.as_slice() {
        let is_grouped =
            |size: usize| (1..=size).contains(&first.len()) && middle.iter().all(|group| group.len() == size);
        (last.len() == 3 && !first.starts_with('0') && (is_grouped(3) || is_grouped(2))).then_some(())?;
    }
    let (integer_digits, sign) = (groups.concat(), if text.starts_with('-') { "-" } else { "" });
    let length = text.chars().count() + 1 - groups.len() + exponent.map_or(0, |exponent| exponent.len() + 1);
    (length <= 70 && compile_regex("^[0-9]+$").is_match(&format!("{integer_digits}{fraction}"))).then_some(())?;
    let plain = format!("{sign}0{integer_digits}.{fraction}0");
    if to == DataType::Double {
        let exponent = exponent.unwrap_or("0");
        (compile_regex("^[+-]?[0-9]{1,3}$").is_match(exponent) && exponent.parse::<i32>().ok()?.abs() < 230)
            .then_some(())?;
        return Some(Value::parse(Some(&format!("{plain}e{exponent}")), to));
    }
    let number: BigDecimal = plain.parse().ok().filter(|_| exponent.is_none())?;
    check_range(round_to_scale(&number, to), to).ok().filter(|value| options.round || *value.as_decimal() == number)
}

/// `parts` is year, month, day, hour, minute, second and nanosecond.
fn build_datetime(parts: [i32; 7], offset: Option<&str>, to: DataType) -> Option<Value> {
    let [year, month, day, hour, minute, second, nanosecond] = parts;
    let to_i8 = |number: i32| i8::try_from(number).ok();
    let time = Time::new(to_i8(hour)?, to_i8(minute)?, to_i8(second)?, nanosecond)
        .ok()
        .filter(|_| nanosecond % 1_000 == 0 && year > 0)?;
    let local = DateTime::from_parts(jiff::civil::Date::new(year as i16, to_i8(month)?, to_i8(day)?).ok()?, time);
    let Some(offset) = offset.filter(|offset| *offset != "Z") else {
        return Some(if to == DataType::Time { Value::from_time(time) } else { Value::Instant(local) });
    };
    let digits: i64 = format!("{:0<5}", offset.replace(':', "")).parse().ok()?;
    let is_edge = [(1, 1, 1), (9999, 12, 31)].contains(&(year, month, day));
    (digits.abs() < 1_500 && digits.abs() % 100 < 60 && !(is_edge && digits != 0)).then_some(())?;
    Some(Value::Instant(local - SignedDuration::from_mins(digits / 100 * 60 + digits % 100)))
}

fn parse_nanoseconds(fraction: &str) -> i32 {
    format!("{fraction:0<9}").parse().unwrap()
}

const OFFSET: &str = "Z|[+-][0-9]{2}(?::?[0-9]{2})?";

fn parse_iso_datetime(text: &str, to: DataType) -> Option<Value> {
    let (date, time_suffix) = ("([0-9]{4})-([0-9]{2})-([0-9]{2})", ":([0-9]{2})(?::([0-9]{2})(?:[.]([0-9]{1,9}))?)?");
    let pattern = match to {
        DataType::Date => format!("^{date}$"),
        DataType::Time => format!("^()()()([0-9]{{1,2}}){time_suffix}$"),
        DataType::Timestamp => format!("^{date}(?:[ T]([0-9]{{2}}){time_suffix})?$"),
        _ => format!("^{date}[ T]([0-9]{{2}}){time_suffix} ?({OFFSET})$"),
    };
    let captures = compile_regex(&pattern).captures(text)?;
    let get_group = |number| captures.get(number).map(|group| group.as_str());
    let mut parts = [1, 2, 3, 4, 5, 6, 7]
        .map(|number| get_group(number).and_then(|digits| digits.parse().ok()).unwrap_or(i32::from(number < 4)));
    parts[6] = parse_nanoseconds(get_group(7).unwrap_or(""));
    build_datetime(parts, get_group(8), to)
}

fn parse_formatted_datetime(text: &str, DateFormat(items): &DateFormat, to: DataType) -> Option<Value> {
    const MONTHS: [&str; 12] = [
        "january",
        "february",
        "march",
        "april",
        "may",
        "june",
        "july",
        "august",
        "september",
        "october",
        "november",
        "december",
    ];
    let is_digits = |item: Option<&FormatItem>| {
        matches!(item, Some(FormatItem::Field(field)) if field.is_numeric())
            || matches!(item, Some(FormatItem::Character('0'..='9')))
    };
    let (mut rest, mut parts, mut offset, mut is_pm) = (text, [1, 1, 1, 0, 0, 0, 0], None, None);
    for (index, item) in items.iter().enumerate() {
        let mut consume = |pattern: &str| {
            let (consumed, after) = rest.split_at(compile_regex(&format!("^(?:{pattern})")).find(rest)?.end());
            rest = after;
            Some(consumed)
        };
        let has_adjacent_digits = is_digits(items.get(index + 1)) || is_digits(items.get(index.wrapping_sub(1)));
        let short_number_pattern = if has_adjacent_digits { "[0-9]{2}" } else { "[0-9]{1,2}" };
        let mut consume_number = |pattern: &str| consume(pattern)?.parse::<i32>().ok();
        match item {
            FormatItem::Character(' ') => {
                consume(if items.get(index + 1) == Some(&FormatItem::Field(FormatField::Meridiem)) {
                    " *"
                } else {
                    " +"
                })
                .map(drop)?
            }
            FormatItem::Character(c) => consume(&regex::escape(&c.to_string())).map(drop)?,
            FormatItem::Field(FormatField::Year) => parts[0] = consume_number("[0-9]{4}")?,
            FormatItem::Field(FormatField::ShortYear) => parts[0] = (consume_number("[0-9]{2}")? + 31) % 100 + 1969,
            FormatItem::Field(FormatField::Month) => parts[1] = consume_number(short_number_pattern)?,
            FormatItem::Field(FormatField::Day) => parts[2] = consume_number(short_number_pattern)?,
            FormatItem::Field(FormatField::Hour) => parts[3] = consume_number(short_number_pattern)?,
            FormatItem::Field(FormatField::Hour12) => {
                parts[3] = consume_number(short_number_pattern).filter(|hour| (1..=12).contains(hour))? % 12
            }
            FormatItem::Field(FormatField::Minute) => parts[4] = consume_number("[0-9]{2}")?,
            FormatItem::Field(FormatField::Second) => parts[5] = consume_number("[0-9]{2}")?,
            FormatItem::Field(FormatField::Fraction) => parts[6] = parse_nanoseconds(consume("[0-9]{1,9}")?),
            FormatItem::Field(FormatField::OptionalFraction) => {
                parts[6] = parse_nanoseconds(consume("(?:[.][0-9]{1,9})?")?.trim_start_matches('.'))
            }
            FormatItem::Field(FormatField::Meridiem) => {
                is_pm = Some(consume("[aApP][.]?[mM][.]?")?.starts_with(['p', 'P']))
            }
            FormatItem::Field(FormatField::Offset) => offset = Some(consume(OFFSET)?),
            FormatItem::Field(field) => {
                let name =
                    consume(if *field == FormatField::MonthName { "[a-zA-Z]+" } else { "[a-zA-Z]{3}" })?.to_lowercase();
                parts[1] = 1 + MONTHS.iter().position(|month| {
                    *month == name || *field == FormatField::ShortMonthName && month.starts_with(&name)
                })? as i32;
            }
        }
    }
    parts[3] += 12 * i32::from(is_pm == Some(true));
    build_datetime(parts, offset, to).filter(|_| rest.is_empty())
}
