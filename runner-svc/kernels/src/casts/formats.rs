//! Parses dates and times in strftime-style formats.

use rulebound_core::{Result, types::DataType};
use rulebound_plan::logical::{DateFormat, FormatField, FormatItem, MONTH_NAMES, build_invalid_plan_error};

use super::dates::{Cursor, Fields};

/// More than a format of 100 bytes can have. It bounds the recursion of [`match_items`].
const MAX_ITEMS: usize = 200;
/// A two-digit year from this one is in the 20th century.
const FIRST_SHORT_YEAR: u32 = 69;

pub struct FormatParser(Vec<Item>);

enum Item {
    Literal(Vec<u8>),
    Spaces {
        min_count: usize,
    },
    /// `min_digits` applies to a month, a day or an hour.
    Field {
        field: FormatField,
        min_digits: usize,
    },
}

#[derive(Default)]
struct Captures {
    fields: Fields,
    is_afternoon: bool,
}

impl FormatParser {
    pub fn new(DateFormat(format): &DateFormat) -> Result<Self> {
        let has_digits = |index: Option<usize>| match index.and_then(|index| format.get(index)) {
            Some(FormatItem::Field(field)) => field.is_numeric(),
            Some(FormatItem::Character(c)) => c.is_ascii_digit(),
            None => false,
        };
        let mut items = Vec::new();
        for (index, item) in format.iter().enumerate() {
            let required_spaces = usize::from(format.get(index + 1) != Some(&FormatItem::Field(FormatField::Meridiem)));
            match (*item, items.last_mut()) {
                (FormatItem::Character(' '), Some(Item::Spaces { min_count })) => *min_count += required_spaces,
                (FormatItem::Character(' '), _) => items.push(Item::Spaces { min_count: required_spaces }),
                (FormatItem::Character(c), Some(Item::Literal(bytes))) => bytes.extend(c.to_string().bytes()),
                (FormatItem::Character(c), _) => items.push(Item::Literal(c.to_string().into())),
                (FormatItem::Field(field), _) => {
                    // A leading zero may be left out only where that cannot move a digit to another field.
                    let touches_digits = has_digits(index.checked_sub(1)) || has_digits(Some(index + 1));
                    items.push(Item::Field { field, min_digits: 1 + usize::from(touches_digits) });
                }
            }
        }
        if items.len() > MAX_ITEMS {
            return Err(build_invalid_plan_error(format!("a date format has more than {MAX_ITEMS} items")));
        }
        Ok(Self(items))
    }

    #[inline]
    pub fn parse(&self, text: &[u8], ty: DataType) -> Option<i64> {
        let mut captures = Captures::default();
        match_items(&self.0, text, &mut captures)?;
        captures.fields.hour += 12 * u32::from(captures.is_afternoon);
        captures.fields.to_value(ty)
    }
}

/// Each field takes the longest text that lets the later items match.
fn match_items(mut items: &[Item], mut text: &[u8], captures: &mut Captures) -> Option<()> {
    while let Some((item, later_items)) = items.split_first() {
        match *item {
            Item::Literal(ref bytes) => {
                let (prefix, remainder) = text.split_at_checked(bytes.len())?;
                text = prefix.iter().eq(bytes).then_some(remainder)?;
            }
            Item::Spaces { min_count } => {
                let count = text.iter().take_while(|byte| **byte == b' ').count();
                text = text.get(count..).filter(|_| count >= min_count)?;
            }
            Item::Field { field, min_digits } => {
                let mut max_length = text.len();
                loop {
                    let mut cursor = Cursor(text.get(..max_length)?);
                    read_field(field, min_digits, &mut cursor, captures)?;
                    let length = max_length - cursor.0.len();
                    if match_items(later_items, text.get(length..)?, captures).is_some() {
                        return Some(());
                    }
                    max_length = length.checked_sub(1)?;
                }
            }
        }
        items = later_items;
    }
    text.is_empty().then_some(())
}

/// Reads the longest prefix that has the field's syntax.
#[inline]
fn read_field(field: FormatField, min_digits: usize, cursor: &mut Cursor, captures: &mut Captures) -> Option<()> {
    let fields = &mut captures.fields;
    match field {
        FormatField::Year => fields.year = cursor.read_digits(4, 4)?,
        FormatField::ShortYear => {
            let year = cursor.read_digits(2, 2)?;
            fields.year = year + if year >= FIRST_SHORT_YEAR { 1900 } else { 2000 };
        }
        FormatField::Month => fields.month = cursor.read_digits(min_digits, 2)?,
        FormatField::ShortMonthName => fields.month = read_month_name(cursor, 3)?,
        FormatField::MonthName => fields.month = read_month_name(cursor, usize::MAX)?,
        FormatField::Day => fields.day = cursor.read_digits(min_digits, 2)?,
        FormatField::Hour => fields.hour = cursor.read_digits(min_digits, 2)?,
        FormatField::Hour12 => {
            let max_digits = if matches!(cursor.0, [b'0', ..] | [b'1', b'0'..=b'2', ..]) { 2 } else { 1 };
            let hour = (min_digits <= max_digits).then(|| cursor.read_digits(min_digits, max_digits))??;
            fields.hour = (hour > 0).then_some(hour % 12)?;
        }
        FormatField::Meridiem => {
            captures.is_afternoon = matches!(cursor.0, [b'p' | b'P', ..]);
            cursor.require_byte(b"aApP")?;
            cursor.skip_byte(b".");
            cursor.require_byte(b"mM")?;
            cursor.skip_byte(b".");
        }
        FormatField::Minute => fields.minute = cursor.read_digits(2, 2)?,
        FormatField::Second => fields.second = cursor.read_digits(2, 2)?,
        FormatField::Fraction => fields.nanosecond = cursor.read_fraction()?,
        FormatField::OptionalFraction => {
            fields.nanosecond =
                cursor.read_optional(|cursor| cursor.require_byte(b".").and_then(|()| cursor.read_fraction()));
        }
        FormatField::Offset => fields.offset_minutes = cursor.read_offset()?,
    }
    Some(())
}

fn read_month_name(cursor: &mut Cursor, max_letters: usize) -> Option<u32> {
    MONTH_NAMES.iter().zip(1..).find_map(|(name, month)| {
        let name = name.get(..max_letters).unwrap_or(name).as_bytes();
        let (_, remainder) =
            cursor.0.split_at_checked(name.len()).filter(|(word, _)| word.eq_ignore_ascii_case(name))?;
        cursor.0 = remainder;
        Some(month)
    })
}
