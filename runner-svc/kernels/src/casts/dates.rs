//! Parses ISO dates and times, and the fields that custom formats share with them.

use rulebound_core::types::DataType;

use crate::{
    calendar::{MAX_DAY, MICROSECONDS_PER_MINUTE, MIN_DAY, to_day_number, to_time_of_day},
    time::join_temporal,
};

const MAX_FRACTION_DIGITS: usize = 9;
const MAX_OFFSET_HOURS: u32 = 14;

/// The fields of a text, before they are validated.
#[derive(Default)]
pub struct Fields {
    pub year: u32,
    pub month: u32,
    pub day: u32,
    pub hour: u32,
    pub minute: u32,
    pub second: u32,
    pub nanosecond: u32,
    pub offset_minutes: i64,
}

impl Fields {
    /// None unless they are a value of type `ty`.
    #[inline]
    pub fn to_value(&self, ty: DataType) -> Option<i64> {
        let day_number = if ty.has_date() { to_day_number(self.year.into(), self.month, self.day)? } else { 0 };
        let time_of_day = to_time_of_day(self.hour, self.minute, self.second)? + i64::from(self.nanosecond / 1_000);
        // On the first and last representable day, an offset could move the instant out of range.
        let is_in_calendar = self.offset_minutes == 0 || MIN_DAY < day_number && day_number < MAX_DAY;
        (is_in_calendar && self.nanosecond.is_multiple_of(1_000))
            .then(|| join_temporal(day_number, time_of_day, ty) - self.offset_minutes * MICROSECONDS_PER_MINUTE)
    }
}

/// The unread bytes of a text. A method that returns None may have consumed some.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl Cursor<'_> {
    /// Consumes the next byte if it is one of `expected`.
    #[inline]
    pub fn skip_byte(&mut self, expected: &[u8]) -> bool {
        let next = self.0.split_first().filter(|(byte, _)| expected.iter().any(|candidate| candidate == *byte));
        next.map(|(_, remainder)| self.0 = remainder).is_some()
    }

    #[inline]
    pub fn require_byte(&mut self, expected: &[u8]) -> Option<()> {
        self.skip_byte(expected).then_some(())
    }

    /// Reads as many digits as there are, from `min_count` to `max_count`, which is at most 9.
    #[inline]
    pub fn read_digits(&mut self, min_count: usize, max_count: usize) -> Option<u32> {
        let mut value = 0;
        for count in 0..max_count {
            let [byte @ b'0'..=b'9', remainder @ ..] = self.0 else { return (count >= min_count).then_some(value) };
            (value, self.0) = (value * 10 + u32::from(byte - b'0'), remainder);
        }
        Some(value)
    }

    /// Reads the digits after a point, as nanoseconds.
    pub fn read_fraction(&mut self) -> Option<u32> {
        let length = self.0.len();
        let digits = self.read_digits(1, MAX_FRACTION_DIGITS)?;
        Some((length - self.0.len()..MAX_FRACTION_DIGITS).fold(digits, |value, _| value * 10))
    }

    /// Reads `Z`, `+hh`, `+hhmm` or `+hh:mm`, as minutes.
    pub fn read_offset(&mut self) -> Option<i64> {
        if self.skip_byte(b"Z") {
            return Some(0);
        }
        let sign = if self.skip_byte(b"-") { -1 } else { self.require_byte(b"+").map(|()| 1)? };
        let hours = self.read_digits(2, 2).filter(|hours| *hours <= MAX_OFFSET_HOURS)?;
        let minutes = self.read_optional(|cursor| {
            cursor.skip_byte(b":");
            cursor.read_digits(2, 2).filter(|minutes| *minutes < 60)
        });
        Some(sign * i64::from(hours * 60 + minutes))
    }

    /// Gives 0, and consumes nothing, if `read` fails.
    #[inline]
    pub fn read_optional(&mut self, read: impl FnOnce(&mut Self) -> Option<u32>) -> u32 {
        let mut lookahead = *self;
        read(&mut lookahead).inspect(|_| *self = lookahead).unwrap_or(0)
    }
}

/// Only a time without a date may have an hour of one digit. A timestamp may lack its time.
#[inline]
pub fn parse_iso(text: &[u8], ty: DataType) -> Option<i64> {
    let (mut cursor, mut fields) = (Cursor(text), Fields::default());
    if ty.has_date() {
        fields.year = cursor.read_digits(4, 4)?;
        cursor.require_byte(b"-")?;
        fields.month = cursor.read_digits(2, 2)?;
        cursor.require_byte(b"-")?;
        fields.day = cursor.read_digits(2, 2)?;
    }
    if ty.has_time() && !(ty == DataType::Timestamp && cursor.0.is_empty()) {
        if ty.has_date() {
            cursor.require_byte(b" T")?;
        }
        fields.hour = cursor.read_digits(if ty.has_date() { 2 } else { 1 }, 2)?;
        cursor.require_byte(b":")?;
        fields.minute = cursor.read_digits(2, 2)?;
        if cursor.skip_byte(b":") {
            fields.second = cursor.read_digits(2, 2)?;
            if cursor.skip_byte(b".") {
                fields.nanosecond = cursor.read_fraction()?;
            }
        }
    }
    if ty == DataType::Timestamptz {
        cursor.skip_byte(b" ");
        fields.offset_minutes = cursor.read_offset()?;
    }
    cursor.0.is_empty().then(|| fields.to_value(ty))?
}
