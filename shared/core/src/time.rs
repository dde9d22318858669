//! Timestamps in microseconds since the Unix epoch, and durations in the configuration's syntax.

use std::{fmt, str::FromStr, time::Duration};

use jiff::{Span, SpanRelativeTo, Timestamp};

/// Microseconds since the Unix epoch.
pub fn get_current_microseconds() -> i64 {
    Timestamp::now().as_microsecond()
}

pub fn format_rfc3339(microseconds: i64) -> String {
    Timestamp::from_microsecond(microseconds).map(|timestamp| timestamp.to_string()).unwrap_or_default()
}

/// A duration such as `500ms`, `10m` or `90d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    pub const fn from_seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn as_microseconds(self) -> i64 {
        i64::try_from(self.0.as_micros()).unwrap_or(i64::MAX)
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Span>()
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .and_then(Duration::try_from)
            .map(Self)
            .map_err(|_| format!("`{text}` is not a duration such as `30s`, `10m`, `2h` or `90d`"))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}ms", self.0.as_millis())
    }
}

crate::serde_as_text!(Period);

/// Formats a UTC timestamp without `T` or an offset, which both dialects accept.
pub fn format_utc(microseconds: i64) -> String {
    format_rfc3339(microseconds).replace('T', " ").replace('Z', "")
}

pub fn parse_utc(text: &str) -> Option<i64> {
    format!("{text}Z").parse().ok().map(Timestamp::as_microsecond)
}
