//! The proleptic Gregorian calendar. A day number counts days since 1970-01-01, and the year before 1 is 0.

pub const MICROSECONDS_PER_SECOND: i64 = 1_000_000;
pub const MICROSECONDS_PER_MINUTE: i64 = 60 * MICROSECONDS_PER_SECOND;
pub const MICROSECONDS_PER_HOUR: i64 = 60 * MICROSECONDS_PER_MINUTE;
pub const MICROSECONDS_PER_DAY: i64 = 24 * MICROSECONDS_PER_HOUR;
/// 0001-01-01.
pub const MIN_DAY: i64 = -719_162;
/// 9999-12-31.
pub const MAX_DAY: i64 = 2_932_896;

/// The calendar repeats after an era of 400 years.
const DAYS_PER_ERA: i64 = 146_097;
/// The days from 0000-03-01 to 1970-01-01. In a year that starts in March, the leap day is last.
const EPOCH_OFFSET: i64 = 719_468;

/// None unless it is a real date in the years 1 to 9999.
#[inline]
pub fn to_day_number(year: i64, month: u32, day: u32) -> Option<i64> {
    let year = u32::try_from(year).ok().filter(|year| (1..=9999).contains(year))?;
    let is_leap_year = || year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
    let month_length = match month {
        2 => 28 + u32::from(is_leap_year()),
        4 | 6 | 9 | 11 => 30,
        1 | 3 | 5 | 7 | 8 | 10 | 12 => 31,
        _ => return None,
    };
    if !(1..=month_length).contains(&day) {
        return None;
    }
    let (year, months_since_march) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let day_of_year = (153 * months_since_march + 2) / 5 + day - 1;
    Some(i64::from(year * 365 + year / 4 - year / 100 + year / 400 + day_of_year) - EPOCH_OFFSET)
}

/// The year, month and day, also outside the years 1 to 9999.
#[inline]
pub fn to_civil_date(day_number: i64) -> (i64, u32, u32) {
    let days = day_number.saturating_add(EPOCH_OFFSET);
    let (era, day_of_era) = (days.div_euclid(DAYS_PER_ERA), days.rem_euclid(DAYS_PER_ERA) as u32);
    let year_of_era = (day_of_era - day_of_era / 1_460 + day_of_era / 36_524 - day_of_era / 146_096) / 365;
    let day_of_year = day_of_era - (365 * year_of_era + year_of_era / 4 - year_of_era / 100);
    let months_since_march = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * months_since_march + 2) / 5 + 1;
    let month = if months_since_march < 10 { months_since_march + 3 } else { months_since_march - 9 };
    (era * 400 + i64::from(year_of_era + u32::from(month <= 2)), month, day)
}

/// Microseconds since midnight. None unless it is a time from 00:00:00 to 23:59:59.
#[inline]
pub fn to_time_of_day(hour: u32, minute: u32, second: u32) -> Option<i64> {
    (hour < 24 && minute < 60 && second < 60)
        .then(|| i64::from(hour * 3_600 + minute * 60 + second) * MICROSECONDS_PER_SECOND)
}
