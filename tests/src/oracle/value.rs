//! The oracle's scalar values.

use std::cmp::Ordering;

use bigdecimal::{BigDecimal, ToPrimitive};
use jiff::civil::{Date, DateTime, Time};
use rulebound_core::types::DataType;
use rulebound_plan::documents::Cause;

/// The values of a column have one variant, or are NULL. Text is ordered by code point.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Value {
    Boolean(bool),
    Exact(BigDecimal),
    Double(f64),
    Text(String),
    /// A date is stored as its midnight, and a time as that time on 2000-01-01.
    Instant(DateTime),
    Null,
}

pub type ValueResult = Result<Value, Cause>;

impl Value {
    /// Parses the canonical text of a value of type `ty`.
    pub fn parse(text: Option<&str>, ty: DataType) -> Self {
        let Some(text) = text else { return Self::Null };
        match ty {
            DataType::Boolean => Self::Boolean(text == "true" || text == "1"),
            DataType::Double => Self::Double(text.parse::<f64>().unwrap() + 0.0),
            DataType::Time => Self::from_time(text.parse().unwrap()),
            _ if ty.has_date() => Self::Instant(text.parse().unwrap()),
            _ if ty.is_exact_number() => Self::Exact(text.parse().unwrap()),
            _ => Self::Text(text.into()),
        }
    }

    pub fn from_time(time: Time) -> Self {
        Self::Instant(Date::constant(2000, 1, 1).to_datetime(time))
    }

    pub fn from_integer(number: impl TryInto<i64>) -> Self {
        Self::Exact(number.try_into().ok().unwrap().into())
    }

    /// Formats the value like [`crate::harness::Database`] formats a stored one.
    pub fn format(&self, ty: DataType) -> String {
        match self {
            Self::Null => "NULL".into(),
            Self::Boolean(value) => value.to_string(),
            Self::Exact(number) => number.with_scale(ty.get_digits().unwrap().1.into()).to_plain_string(),
            Self::Double(number) => format!("{number:e}"),
            Self::Text(text) => text.clone(),
            Self::Instant(datetime) if ty == DataType::Date => datetime.date().to_string(),
            Self::Instant(datetime) if ty == DataType::Time => datetime.time().to_string(),
            Self::Instant(datetime) => format!("{} {}", datetime.date(), datetime.time()),
        }
    }

    pub fn is_null(&self) -> bool {
        *self == Self::Null
    }

    pub fn is_true(&self) -> bool {
        *self == Self::Boolean(true)
    }

    /// NULL sorts last.
    pub fn compare(&self, other: &Self) -> Ordering {
        self.partial_cmp(other).unwrap()
    }

    pub fn as_text(&self) -> &str {
        if let Self::Text(text) = self { text } else { panic!("{self:?} is not text") }
    }

    pub fn as_decimal(&self) -> &BigDecimal {
        if let Self::Exact(number) = self { number } else { panic!("{self:?} is not exact") }
    }

    pub fn as_i64(&self) -> i64 {
        self.as_decimal().to_i64().unwrap()
    }

    pub fn as_datetime(&self) -> DateTime {
        if let Self::Instant(datetime) = self { *datetime } else { panic!("{self:?} is not a date or time") }
    }
}

pub fn check_range(number: BigDecimal, ty: DataType) -> ValueResult {
    let fits = match ty.get_integer_range() {
        Some((min, max)) => number >= min && number <= max,
        None => number.abs() < BigDecimal::new(1.into(), -i64::from(ty.get_digits().unwrap().0)),
    };
    if fits { Ok(Value::Exact(number)) } else { Err(Cause::Overflow) }
}

pub fn round_to_scale(number: &BigDecimal, ty: DataType) -> BigDecimal {
    number.with_scale_round(ty.get_digits().unwrap().1.into(), bigdecimal::RoundingMode::HalfUp)
}
