//! Casts from text to dates and times. Other formats are first rewritten as ISO text.

use std::collections::BTreeSet;

use rulebound_core::types::DataType;
use rulebound_plan::logical::{DateFormat, FormatField, FormatItem, MONTH_NAMES, Replacement};
use rulebound_sql::Function::*;

use crate::{
    lower::graph::Term,
    regex::{escape_character, get_end_anchor},
};

const DATE: &str = "(?:[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)\
    |(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)";
const AFTER_HOUR: &str = ":[0-5][0-9](?::[0-5][0-9](?:[.][0-9]{1,6}0{0,3})?)?";
const HOUR: &str = "(?:[01][0-9]|2[0-3])";
const OFFSET: &str = "Z|[+-](?:0[0-9]|1[0-4])(?::?[0-5][0-9])?";

/// NULL unless the text is a valid value in one of the formats.
pub fn parse_temporal<'g>(text: Term<'g>, to: DataType, formats: &[DateFormat]) -> Term<'g> {
    let candidates = formats.iter().map(|format| null_unless_valid(rewrite_as_iso(text, format, to), to));
    let valid = candidates.rev().reduce(|later, first| first.coalesce(later.mark_cold()));
    parse_valid_iso(valid.unwrap_or_else(|| null_unless_valid(text, to)), to)
}

pub fn null_unless_valid(iso: Term, ty: DataType) -> Term {
    let has_year = iso.gt_eq("0001");
    iso.null_unless(match ty {
        DataType::Date => has_year.and(iso.matches_fully(DATE)),
        DataType::Time => iso.matches_fully(&format!("(?:[0-9]|{HOUR}){AFTER_HOUR}")),
        DataType::Timestamp => has_year.and(iso.matches_fully(&format!("{DATE}(?:[ T]{HOUR}{AFTER_HOUR})?"))),
        _ => {
            // On the first and last representable day, an offset could move the instant out of range.
            let is_utc = iso.matches(&format!("(?:Z|[+-]00(?::?00)?){}", get_end_anchor(iso.graph.dialect)));
            let is_in_calendar = iso.gt_eq("0001-01-02").and(iso.lt("9999-12-31")).or(is_utc.mark_cold());
            iso.graph.conjunction([
                has_year,
                iso.matches_fully(&format!("{DATE}[ T]{HOUR}{AFTER_HOUR} ?(?:{OFFSET})")),
                is_in_calendar,
            ])
        }
    })
}

pub fn parse_valid_iso(iso: Term, ty: DataType) -> Term {
    if ty == DataType::Timestamptz { iso.get_dialect().parse_timestamptz(iso) } else { iso.cast(ty) }
}

fn format_case_insensitive(word: &str) -> String {
    word.chars().map(|c| format!("[{c}{}]", c.to_ascii_uppercase())).collect()
}

/// The pattern has one capture group for each field.
fn build_format_pattern(format: &DateFormat) -> String {
    let has_digits = |index: Option<usize>| match index.and_then(|index| format.0.get(index)) {
        Some(FormatItem::Field(field)) => field.is_numeric(),
        Some(FormatItem::Character(c)) => c.is_ascii_digit(),
        None => false,
    };
    let format_item = |(index, item): (usize, &FormatItem)| {
        // A leading zero may be left out only where that cannot move a digit to another field.
        let zero_quantifier = if has_digits(index.checked_sub(1)) || has_digits(Some(index + 1)) { "" } else { "?" };
        let format_month_names = |letter_count: usize| {
            MONTH_NAMES.map(|month| format_case_insensitive(month.get(..letter_count).unwrap_or(month))).join("|")
        };
        match item {
            FormatItem::Character(' ')
                if format.0.get(index + 1) == Some(&FormatItem::Field(FormatField::Meridiem)) =>
            {
                " *".into()
            }
            FormatItem::Character(' ') => " +".into(),
            FormatItem::Character(c) => escape_character(*c),
            FormatItem::Field(FormatField::Year) => "([0-9]{4})".into(),
            FormatItem::Field(FormatField::ShortYear | FormatField::Minute | FormatField::Second) => {
                "([0-9]{2})".into()
            }
            FormatItem::Field(FormatField::Month | FormatField::Day | FormatField::Hour) => {
                format!("([0-9]{zero_quantifier}[0-9])")
            }
            FormatItem::Field(FormatField::Hour12) => format!("(1[0-2]|0{zero_quantifier}[1-9])"),
            FormatItem::Field(FormatField::ShortMonthName) => format!("({})", format_month_names(3)),
            FormatItem::Field(FormatField::MonthName) => format!("({})", format_month_names(9)),
            FormatItem::Field(FormatField::Meridiem) => "([aApP])[.]?[mM][.]?".into(),
            FormatItem::Field(FormatField::Fraction) => "([0-9]{1,9})".into(),
            FormatItem::Field(FormatField::OptionalFraction) => "(?:[.]([0-9]{1,9}))?".into(),
            FormatItem::Field(FormatField::Offset) => format!("({OFFSET})"),
        }
    };
    format.0.iter().enumerate().map(format_item).collect()
}

/// The separators, if the format is numeric fields with one character between each pair.
fn find_separators(format: &DateFormat) -> Option<BTreeSet<char>> {
    let mut separators = BTreeSet::new();
    for pair in format.0.chunks(2) {
        match pair {
            [FormatItem::Field(field)] if field.is_numeric() => return Some(separators),
            [FormatItem::Field(field), FormatItem::Character(c)] if field.is_numeric() && !c.is_ascii_digit() => {
                separators.insert(*c)
            }
            _ => return None,
        };
    }
    None
}

fn rewrite_as_iso<'g>(text: Term<'g>, format: &DateFormat, to: DataType) -> Term<'g> {
    let (graph, dialect, fields) = (text.graph, text.get_dialect(), format.list_fields().collect::<Vec<_>>());
    let full_pattern = format!("^{}{}", build_format_pattern(format), get_end_anchor(graph.dialect));
    let matching = text.null_unless(text.matches(&full_pattern));
    let captured_parts = dialect.replace_matches(matching, &full_pattern, &Replacement::join_groups(fields.len(), '|'));
    // Capturing groups costs several times as much as matching.
    let parts = find_separators(format).map_or(captured_parts, |separators| {
        let replaced =
            separators.iter().fold(matching, |text, c| text.call(Replace, (graph.text(&c.to_string()), "|")));
        let has_run_of_spaces = text.call(Position, ("  ",)).gt(0);
        if separators.contains(&' ') {
            has_run_of_spaces.if_else(captured_parts.mark_cold(), replaced)
        } else {
            replaced
        }
    });
    let get_field = |expected: FormatField| {
        let index = fields.iter().position(|field| *field == expected)?;
        Some(dialect.split_part(parts, graph.literal("|"), graph.number(index + 1)))
    };
    let pad_to_two_digits = |digits: Term<'g>| digits.call(Lpad, (2, "0"));
    let parse_month_name = |name: Term<'g>| {
        let abbreviations: String = MONTH_NAMES.iter().filter_map(|month| month.get(..3)).collect();
        let index = graph.literal(&abbreviations).call(Position, (name.call(Left, (3,)).call(Lower, ()),));
        graph.text("01 02 03 04 05 06 07 08 09 10 11 12").call(Substr, (index, 2))
    };
    let to_24_hour = |(hour, meridiem): (Term<'g>, Term<'g>)| {
        hour.cast(DataType::Integer)
            .call(Mod, (12,))
            .plus(meridiem.in_list(["p", "P"]).if_else(12, 0))
            .convert(DataType::Text)
    };
    let year = get_field(FormatField::Year)
        .or(get_field(FormatField::ShortYear).map(|year| graph.concat([year.gt_eq("69").if_else("19", "20"), year])));
    let month = get_field(FormatField::Month)
        .map(pad_to_two_digits)
        .or(get_field(FormatField::ShortMonthName).or(get_field(FormatField::MonthName)).map(parse_month_name));
    let hour = get_field(FormatField::Hour)
        .or(get_field(FormatField::Hour12).zip(get_field(FormatField::Meridiem)).map(to_24_hour))
        .map(pad_to_two_digits);
    let fraction = get_field(FormatField::Fraction)
        .or(get_field(FormatField::OptionalFraction))
        .map(|digits| digits.call(Rpad, (9, "0")));

    let default_to_zero = |field: Option<Term<'g>>| field.unwrap_or(graph.literal("00"));
    let date_parts = [("", year), ("-", month), ("-", get_field(FormatField::Day).map(pad_to_two_digits))];
    let time_parts = [
        (if to.has_date() { " " } else { "" }, Some(default_to_zero(hour))),
        (":", Some(default_to_zero(get_field(FormatField::Minute)))),
        (":", Some(default_to_zero(get_field(FormatField::Second)))),
        (".", fraction),
        ("", get_field(FormatField::Offset)),
    ];
    let iso_parts = date_parts.into_iter().chain(time_parts.into_iter().filter(|_| to.has_time()));
    let iso_parts = iso_parts.filter_map(|(prefix, iso_part)| Some((prefix, iso_part?)));
    graph.concat(iso_parts.flat_map(|(prefix, iso_part)| {
        (!prefix.is_empty()).then(|| graph.literal(prefix)).into_iter().chain([iso_part])
    }))
}
