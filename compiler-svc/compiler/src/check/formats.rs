//! The strftime-style formats of a cast to a date or time.

use rulebound_core::types::DataType;
use rulebound_plan::logical::{DateFormat, FormatField};

use crate::diagnostics::{Problem, bail_problem};

pub fn parse_date_format(text: &str, to: DataType) -> Result<DateFormat, Problem> {
    if text.len() > 100 || text.contains('\0') {
        bail_problem!("a format is up to 100 bytes of text");
    }
    let format = DateFormat::parse(text.trim_matches(' ')).map_err(|message| {
        Problem::new(message).with_help("use %Y %y %m %b %B %d %H %I %p %M %S %f %.f %z %F %T or %%")
    })?;
    let fields: Vec<FormatField> = format.list_fields().collect();
    let count_field = |field| format.count_field(field);
    if fields.iter().any(|field| count_field(field.get_base_field()) > 1) {
        bail_problem!("the format `{text}` gives one field twice", "`%m` is the month and `%M` the minute");
    }
    let date_field_count =
        count_field(FormatField::Year) + count_field(FormatField::Month) + count_field(FormatField::Day);
    let time_field_counts =
        [FormatField::Hour, FormatField::Minute, FormatField::Second, FormatField::Fraction].map(count_field);
    if to.has_date() && date_field_count < 3 {
        bail_problem!("the format `{text}` lacks part of the date", "give the year, month and day, as in `%d/%m/%Y`");
    }
    if !time_field_counts.is_sorted_by(|larger, smaller| larger >= smaller)
        || to == DataType::Time && count_field(FormatField::Hour) == 0
    {
        bail_problem!(
            "the format `{text}` lacks part of the time",
            "`%H` is the hour, `%M` the minute and `%S` the second"
        );
    }
    if !to.has_date() && date_field_count > 0 || !to.has_time() && count_field(FormatField::Hour) > 0 {
        let wider_type =
            if fields.contains(&FormatField::Offset) { DataType::Timestamptz } else { DataType::Timestamp };
        if date_field_count < 3 {
            bail_problem!(
                "the format `{text}` holds more than a {to} can",
                "extract the time with `regex_extract` first"
            );
        }
        bail_problem!("the format `{text}` holds more than a {to} can", "cast to {wider_type} first, and then to {to}");
    }
    if fields.contains(&FormatField::Hour12) != fields.contains(&FormatField::Meridiem) {
        bail_problem!("in the format `{text}`, `%I` and `%p` need each other", "`%H` is the hour of a 24-hour clock");
    }
    if fields.contains(&FormatField::Offset) != (to == DataType::Timestamptz) {
        let help = match to {
            DataType::Timestamptz => "for times in UTC, cast to timestamp and then to timestamptz".into(),
            DataType::Time => "remove the offset with `regex_replace` first, and `%z` from the format".into(),
            _ => format!("cast to timestamptz first, and then to {to}, which gives UTC"),
        };
        bail_problem!("a format has `%z` exactly when it makes a timestamptz", "{help}");
    }
    Ok(format)
}
