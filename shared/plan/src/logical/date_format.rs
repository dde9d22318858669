//! The parsed strftime-style format of a cast to a date or time.

use rulebound_core::keywords;
use serde::{Deserialize, Serialize};

pub const MONTH_NAMES: [&str; 12] = [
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DateFormat(pub Vec<FormatItem>);

/// Stored as one character, or as a field's specifier.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum FormatItem {
    Character(char),
    Field(FormatField),
}

keywords! {
    pub enum FormatField {
        Year = "%Y",
        ShortYear = "%y",
        Month = "%m",
        ShortMonthName = "%b",
        MonthName = "%B",
        Day = "%d",
        Hour = "%H",
        Hour12 = "%I",
        Meridiem = "%p",
        Minute = "%M",
        Second = "%S",
        Fraction = "%f",
        /// A point and a fraction, or nothing.
        OptionalFraction = "%.f",
        Offset = "%z",
    }
}

impl FormatField {
    /// The field of which this is an alternative notation, or else itself.
    pub fn get_base_field(self) -> Self {
        match self {
            Self::Year | Self::ShortYear => Self::Year,
            Self::Month | Self::ShortMonthName | Self::MonthName => Self::Month,
            Self::Hour | Self::Hour12 => Self::Hour,
            Self::Fraction | Self::OptionalFraction => Self::Fraction,
            Self::Day | Self::Meridiem | Self::Minute | Self::Second | Self::Offset => self,
        }
    }

    pub fn is_numeric(self) -> bool {
        !matches!(self, Self::ShortMonthName | Self::MonthName | Self::Meridiem | Self::OptionalFraction | Self::Offset)
    }
}

impl DateFormat {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut characters, mut items) = (text.chars(), Vec::new());
        while let Some(c) = characters.next() {
            if c != '%' {
                items.push(FormatItem::Character(c));
                continue;
            }
            let mut code: String = characters.next().into_iter().collect();
            if matches!(code.as_str(), "-" | "." | ":") {
                code.extend(characters.next());
            }
            match code.trim_start_matches('-') {
                "%" => items.push(FormatItem::Character('%')),
                "F" => items.extend(Self::parse("%Y-%m-%d")?.0),
                "T" => items.extend(Self::parse("%H:%M:%S")?.0),
                "e" => items.push(FormatItem::Field(FormatField::Day)),
                "P" => items.push(FormatItem::Field(FormatField::Meridiem)),
                ":z" => items.push(FormatItem::Field(FormatField::Offset)),
                specifier => {
                    let field = FormatField::from_keyword(&format!("%{specifier}"));
                    items.push(FormatItem::Field(field.ok_or_else(|| format!("a format has no `%{code}`"))?));
                }
            }
        }
        Ok(Self(items))
    }

    pub fn list_fields(&self) -> impl Iterator<Item = FormatField> {
        self.0.iter().filter_map(|item| match item {
            FormatItem::Field(field) => Some(*field),
            FormatItem::Character(_) => None,
        })
    }

    /// Counts `base_field` in any notation.
    pub fn count_field(&self, base_field: FormatField) -> usize {
        self.list_fields().filter(|field| field.get_base_field() == base_field).count()
    }
}
