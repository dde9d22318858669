//! The types of the rule language.

use std::{fmt, str::FromStr};

/// MySQL's limits, which the language keeps on both engines.
pub const MAX_PRECISION: u32 = 65;
pub const MAX_SCALE: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DataType {
    Boolean,
    Smallint,
    Integer,
    Bigint,
    Decimal { precision: u32, scale: u32 },
    Double,
    Text,
    Varchar(u32),
    Date,
    Time,
    Timestamp,
    Timestamptz,
    Uuid,
    Json,
    Binary,
}

const UNPARAMETERIZED_TYPES: [(&str, DataType); 13] = [
    ("boolean", DataType::Boolean),
    ("smallint", DataType::Smallint),
    ("integer", DataType::Integer),
    ("bigint", DataType::Bigint),
    ("double", DataType::Double),
    ("text", DataType::Text),
    ("date", DataType::Date),
    ("time", DataType::Time),
    ("timestamp", DataType::Timestamp),
    ("timestamptz", DataType::Timestamptz),
    ("uuid", DataType::Uuid),
    ("json", DataType::Json),
    ("binary", DataType::Binary),
];

impl DataType {
    /// One value of each variant.
    pub fn list_examples() -> impl Iterator<Item = Self> {
        UNPARAMETERIZED_TYPES
            .iter()
            .map(|(_, ty)| *ty)
            .chain([Self::Decimal { precision: 12, scale: 2 }, Self::Varchar(100)])
    }

    /// A decimal with `integer_digits` before the point and `scale` after it, if both dialects support it.
    pub fn decimal(integer_digits: u32, scale: u32) -> Option<Self> {
        let precision = integer_digits.checked_add(scale)?.max(1);
        (precision <= MAX_PRECISION && scale <= MAX_SCALE).then_some(Self::Decimal { precision, scale })
    }

    pub fn get_integer_range(self) -> Option<(i128, i128)> {
        match self {
            Self::Smallint => Some((i16::MIN.into(), i16::MAX.into())),
            Self::Integer => Some((i32::MIN.into(), i32::MAX.into())),
            Self::Bigint => Some((i64::MIN.into(), i64::MAX.into())),
            _ => None,
        }
    }

    /// The maximum digit counts before and after the decimal point, for an exact numeric type.
    pub fn get_digits(self) -> Option<(u32, u32)> {
        match self {
            Self::Smallint => Some((5, 0)),
            Self::Integer => Some((10, 0)),
            Self::Bigint => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
            _ => None,
        }
    }

    pub fn is_integer(self) -> bool {
        self.get_integer_range().is_some()
    }

    pub fn is_exact_number(self) -> bool {
        self.get_digits().is_some()
    }

    pub fn is_number(self) -> bool {
        self.is_exact_number() || self == Self::Double
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::Varchar(_))
    }

    pub fn has_date(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::Timestamptz)
    }

    pub fn has_time(self) -> bool {
        matches!(self, Self::Time | Self::Timestamp | Self::Timestamptz)
    }

    /// Whether values can be compared and sorted. Values of other types can only be copied.
    pub fn is_ordered(self) -> bool {
        !matches!(self, Self::Json | Self::Binary)
    }

    /// Maps `varchar(n)` to `text`: intermediate values have no length limit.
    pub fn without_length(self) -> Self {
        if self.is_text() { Self::Text } else { self }
    }
}

impl FromStr for DataType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (name, modifiers) = match lower.strip_suffix(')').and_then(|rest| rest.split_once('(')) {
            Some((name, modifiers)) => {
                (name.trim(), modifiers.split(',').map(|modifier| modifier.trim().parse().ok()).collect())
            }
            None => (lower.as_str(), Vec::<Option<u32>>::new()),
        };
        let name = match name {
            "int" => "integer",
            "bool" => "boolean",
            "numeric" => "decimal",
            "double precision" => "double",
            other => other,
        };
        let decimal = |precision: u32, scale| {
            precision
                .checked_sub(scale)
                .filter(|_| precision > 0)
                .and_then(|integer_digits| Self::decimal(integer_digits, scale))
        };
        let invalid_decimal_message =
            "a decimal is written `decimal(p,s)`, with p from 1 to 65 and s from 0 to 30, and no more than p";
        match (name, modifiers.as_slice()) {
            ("decimal", [Some(precision), Some(scale)]) => {
                decimal(*precision, *scale).ok_or(invalid_decimal_message.into())
            }
            ("decimal", [Some(precision)]) => decimal(*precision, 0).ok_or(invalid_decimal_message.into()),
            ("decimal", _) => Err(invalid_decimal_message.into()),
            ("varchar", [Some(length @ 1..=10_485_760)]) => Ok(Self::Varchar(*length)),
            ("varchar", _) => Err("a varchar needs a length, as in `varchar(100)`; `text` has none".into()),
            _ => UNPARAMETERIZED_TYPES
                .iter()
                .find(|(type_name, _)| *type_name == name && modifiers.is_empty())
                .map(|(_, ty)| *ty)
                .ok_or_else(|| {
                    let names =
                        UNPARAMETERIZED_TYPES.iter().map(|(name, _)| *name).chain(["decimal(p,s)", "varchar(n)"]);
                    match crate::names::find_closest_name(name, names.clone()) {
                        Some(suggestion) => format!("unknown type `{text}`; did you mean `{suggestion}`?"),
                        None => format!("unknown type `{text}`; use one of {}", crate::names::format_names(names)),
                    }
                }),
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            Self::Varchar(length) => write!(f, "varchar({length})"),
            unparameterized => f.write_str(
                UNPARAMETERIZED_TYPES.iter().find(|(_, ty)| ty == unparameterized).map_or("", |(name, _)| name),
            ),
        }
    }
}

crate::serde_as_text!(DataType);
