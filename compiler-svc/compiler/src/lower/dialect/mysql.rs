//! MySQL. The runner sets the connection's collation to `utf8mb4_0900_bin`, which constants inherit.

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::{
    Param,
    documents::{Column, Storage},
    logical::{Case, CharacterRanges, Direction, Pattern, Replacement, TimeUnit},
    unicode,
};
use rulebound_sql::{
    Collate,
    Function::*,
    Infix, Op, Order,
    mysql_row::{RowColumn, fit_row},
};

use super::DialectLowering;
use crate::{
    lower::graph::{ExpressionGraph, Term},
    regex,
};

/// For a stage's row number, outcome, source row and group, and a warning flag for each step.
const STAGE_METADATA_BYTES: u64 = 100 + rulebound_core::limits::MAX_STEPS as u64 * 9 / 8;
pub const LOSSLESS_CHARSETS: [&str; 4] = ["utf8mb4", "utf8mb3", "utf8", "latin1"];

pub struct Mysql;

impl DialectLowering for Mysql {
    fn get_layer_cost(&self) -> usize {
        60
    }

    fn has_regex_time_limit(&self) -> bool {
        true
    }

    fn convert<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g> {
        value.cast(ty)
    }

    fn build_constant<'g>(&self, graph: &'g ExpressionGraph, canonical: &str, ty: DataType) -> Term<'g> {
        // A bare parameter is 16,383 characters wide, and would widen every column that it reaches.
        let text = graph.param(Param::Value(canonical.into())).call(Left, (graph.number(canonical.chars().count()),));
        if ty.is_text() || ty == DataType::Uuid { text } else { text.cast(ty) }
    }

    fn read_column<'g>(&self, stored: Term<'g>, column: &Column, ty: DataType) -> (Term<'g>, Option<Term<'g>>) {
        let is_exact = column.collation.as_ref().is_some_and(|collation| &*collation.name == Collate::Utf8Bin.as_str());
        match (&column.storage, ty) {
            (Storage::Text { padded: false, .. }, _) if is_exact => (stored, None),
            (Storage::Text { .. } | Storage::Enum { .. }, _) => {
                let text = stored.unary(Op::ConvertToUtf8).unary(Op::Collate(Collate::Utf8Bin));
                let charset = column.collation.as_ref().map_or("utf8mb4", |collation| &collation.charset);
                // A character with no Unicode mapping would become a replacement character, or make the text NULL.
                let normalized =
                    if charset == "tis620" { text.call(Replace, (text.graph.text("\u{fffd}"), "?")) } else { text };
                let count_known_characters = |text: Term<'g>| text.call(Replace, ("?", "")).char_length();
                let is_representable = stored
                    .is_null()
                    .or(count_known_characters(normalized).eq(count_known_characters(stored)).is_true());
                (text, (!LOSSLESS_CHARSETS.contains(&charset)).then_some(is_representable))
            }
            (_, DataType::Text) if column.is_zerofill() => (stored.cast(ty), None),
            (_, DataType::Boolean) => (stored, Some(stored.between(0, 1))),
            (_, DataType::Time) => (
                stored,
                Some(stored.between(
                    self.build_constant(stored.graph, "00:00:00", ty),
                    self.build_constant(stored.graph, "23:59:59.999999", ty),
                )),
            ),
            // It is stored as a number of seconds, so the zero date is its only impossible one.
            (Storage::Timestamptz { .. }, _) => (stored, Some(stored.call(Year, ()).gt(0))),
            _ if ty.has_date() => {
                // Any function but these warns of a zero or impossible date.
                let [year, month, day] = [Year, Month, Day].map(|part| stored.call(part, ()));
                let is_leap =
                    year.call(Mod, (4,)).eq(0).and(year.call(Mod, (100,)).gt(0).or(year.call(Mod, (400,)).eq(0)));
                let last_day = stored
                    .graph
                    .case([(month.eq(2), is_leap.if_else(29, 28))], Some(month.in_list([4, 6, 9, 11]).if_else(30, 31)));
                let is_valid = stored.graph.conjunction([
                    year.times(month).times(day).gt(0),
                    day.lt_eq(28).or(day.lt_eq(last_day).mark_cold()),
                ]);
                (stored, Some(is_valid))
            }
            _ => (stored, None),
        }
    }

    fn convert_stored_value<'g>(&self, stored: Term<'g>, ty: DataType) -> Term<'g> {
        match ty {
            DataType::Boolean => stored.not_eq(0),
            // An unsigned operand would make the result unsigned.
            _ if ty.is_number() => stored.cast(ty),
            _ => stored,
        }
    }

    fn convert_for_stage<'g>(&self, values: Vec<(Term<'g>, RowColumn)>) -> Vec<(Term<'g>, DataType)> {
        let (terms, mut columns): (Vec<_>, Vec<_>) = values.into_iter().unzip();
        // A row that cannot fit is reported by the server, when `apply` tries the statement.
        fit_row(&mut columns, STAGE_METADATA_BYTES);
        let convert = |(value, column): (Term<'g>, RowColumn)| match column.ty {
            // Only rejected rows are truncated: the others passed the length check.
            DataType::Varchar(length) => (value.call(Left, (i64::from(length),)), column.ty),
            ty => (value, ty),
        };
        terms.into_iter().zip(columns).map(convert).collect()
    }

    /// MySQL 9.6 makes a group of each NULL time.
    fn get_grouping_type(&self, ty: DataType) -> DataType {
        if ty == DataType::Time { DataType::Text } else { ty }
    }

    fn build_sort_keys<'g>(
        &self,
        value: Term<'g>,
        Direction { descending, nulls_first }: Direction,
    ) -> Vec<(Term<'g>, Order)> {
        let order = Order { descending, nulls_first: None };
        let nulls = (value.is_null(), Order { descending: nulls_first, nulls_first: None });
        // NULL is MySQL's lowest value.
        if descending == nulls_first { vec![nulls, (value, order)] } else { vec![(value, order)] }
    }

    fn concat<'g>(&self, graph: &'g ExpressionGraph, parts: Vec<Term<'g>>) -> Term<'g> {
        graph.apply(Op::Call(Concat), parts)
    }

    fn trim<'g>(&self, text: Term<'g>) -> Term<'g> {
        // The first and last byte show whether there could be more to trim.
        let (trimmed, spaces) = (text.call(Trim, ()), unicode::list_white_space());
        let is_none_of = |byte: Term<'g>, end: fn(&[u8]) -> Option<&u8>| {
            let bytes = spaces.chars().filter_map(|space| end(space.to_string().as_bytes()).copied());
            byte.in_list(std::collections::BTreeSet::from_iter(bytes.map(i64::from))).logical_not()
        };
        let has_clean_start = is_none_of(trimmed.call(Ascii, ()), <[u8]>::first);
        let has_clean_end = is_none_of(trimmed.cast(DataType::Binary).call(Right, (1,)).call(Ascii, ()), <[u8]>::last);
        // Only an anchored pattern takes the same time however long the text is.
        let leading = format!("^{}+", regex::format_class(&unicode::get_white_space_ranges()));
        let strip_and_reverse = |text| self.replace_matches(text, &leading, &Replacement::default()).call(Reverse, ());
        let regex_result = strip_and_reverse(strip_and_reverse(trimmed));
        has_clean_start.and(has_clean_end).if_else(trimmed, regex_result.mark_cold())
    }

    fn change_case<'g>(&self, text: Term<'g>, case: Case) -> Term<'g> {
        // MySQL truncates the text where a letter's encoding grows, so those letters are replaced first.
        let expanding_pairs = unicode::get_case_pairs(case).iter().filter(|(from, to)| to.len_utf8() > from.len_utf8());
        let prepared =
            expanding_pairs.fold(text, |text, (from, to)| text.call(Replace, (&*from.to_string(), &*to.to_string())));
        let is_ascii = text.call(OctetLength, ()).eq(text.char_length());
        is_ascii.if_else(text, prepared.mark_cold()).call(if case == Case::Lower { Lower } else { Upper }, ())
    }

    fn split_part<'g>(&self, text: Term<'g>, separator: Term<'g>, index: Term<'g>) -> Term<'g> {
        let take_parts = |parts| text.call(SubstringIndex, (separator, parts));
        let start =
            take_parts(index.minus(1)).char_length().plus(index.gt(1).if_else(separator.char_length(), 0)).plus(1);
        take_parts(index).call(Substr, (start,))
    }

    /// A bound pattern would be recompiled for each row. A printed pattern has only letters, digits and escapes.
    fn matches<'g>(&self, text: Term<'g>, pattern: &str) -> Term<'g> {
        text.call(RegexpLike, (pattern,))
    }

    fn replace_matches<'g>(&self, text: Term<'g>, pattern: &str, replacement: &Replacement) -> Term<'g> {
        text.call(RegexpReplace, (pattern, text.graph.text(&regex::format_replacement(replacement, Dialect::Mysql))))
    }

    fn delete_characters<'g>(&self, text: Term<'g>, class: &CharacterRanges) -> Term<'g> {
        self.replace_matches(text, &(regex::format_class(class) + "+"), &Replacement::default())
    }

    fn extract_group<'g>(&self, text: Term<'g>, pattern: &Pattern, group: u32) -> Term<'g> {
        let inner_pattern = regex::format_pattern(pattern, Dialect::Mysql, &[group]);
        let (wildcard, opening) = (regex::get_wildcard(Dialect::Mysql), if group == 0 { "(" } else { "(?:" });
        let full_pattern = format!("^{wildcard}*?{opening}{inner_pattern})(?s:.*)\\z");
        self.replace_matches(text, &full_pattern, &Replacement::join_groups(1, ' '))
            .null_unless(text.matches(&inner_pattern))
    }

    fn hash_sha256<'g>(&self, text: Term<'g>) -> Term<'g> {
        text.call(Sha256, (256,))
    }

    fn hash_group<'g>(&self, text: Term<'g>) -> Term<'g> {
        text.call(QuickHash, ()).cast(DataType::Bigint)
    }

    /// One CRC is short and linear, and a digest takes four times as long as these two.
    fn hash_key<'g>(
        &self,
        graph: &'g ExpressionGraph,
        texts: Vec<Term<'g>>,
        cursor: Option<(Term<'g>, DataType)>,
    ) -> Term<'g> {
        let delimiter = graph.literal("|");
        let parts = texts
            .into_iter()
            .map(|text| graph.concat([text.call(OctetLength, ()), delimiter, text]).coalesce(delimiter));
        let text = graph.concat(
            parts.chain([delimiter]).chain(cursor.map(|(value, _)| value.cast(DataType::Text).coalesce(delimiter))),
        );
        let product = text.call(QuickHash, ()).times(text.call(Reverse, ()).call(QuickHash, ()));
        // A row whose hash was 0 would show in no sum.
        product.call(Mod, (i64::MAX,)).plus(1).cast(DataType::Bigint)
    }

    fn encode_hex<'g>(&self, bytes: Term<'g>) -> Term<'g> {
        bytes.call(Hex, ()).call(Lower, ())
    }

    fn build_json_object<'g>(&self, graph: &'g ExpressionGraph, entries: Vec<[Term<'g>; 2]>) -> Term<'g> {
        graph.apply(Op::Call(JsonObject), entries.concat())
    }

    /// Not by way of text, which MySQL may read as a neighbouring double.
    fn to_json_number<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.cast(DataType::Json)
    }

    fn to_json_boolean<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.if_else("true", "false").null_unless(value.is_not_null()).cast(DataType::Json)
    }

    fn is_plain_number<'g>(&self, text: Term<'g>, full_pattern: u32, scale: u32) -> Term<'g> {
        let fraction = if scale == 0 { String::new() } else { format!("(?:[.][0-9]{{1,{scale}}})?") };
        text.matches_fully(&format!("-?[0-9]{{1,{full_pattern}}}{fraction}"))
    }

    fn divide_floor<'g>(&self, dividend: Term<'g>, divisor: Term<'g>) -> Term<'g> {
        dividend.minus(dividend.call(Mod, (divisor,))).infix(Infix::Divide, divisor).call(Round, (0,))
    }

    fn round_double<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g> {
        // A tiny value has more digits than MySQL converts.
        value.call(Abs, ()).lt(value.graph.number("1e-40")).if_else(0, value).cast(ty)
    }

    /// A plain cast rounds to 22 characters. JSON keeps every digit, and adds `.0` to a whole number.
    fn format_double<'g>(&self, value: Term<'g>) -> Term<'g> {
        let terminated =
            value.graph.concat([value.cast(DataType::Json).cast(DataType::Text), value.graph.literal(" ")]);
        terminated.call(Replace, (".0 ", "")).call(Trim, ())
    }

    fn parse_timestamptz<'g>(&self, text: Term<'g>) -> Term<'g> {
        let local = self.replace_matches(text, " ?(?:Z|[+-][0-9]{2}(?::?[0-9]{2})?)\\z", &Replacement::default());
        let zone = text.call(Substr, (local.char_length().plus(1),)).call(Trim, ()).call(Replace, (":", ""));
        let zone = zone.call(Replace, ("Z", "+00")).call(Rpad, (5, "0"));
        let parse_two_digits = |start: i64| zone.call(Substr, (start, 2)).cast(DataType::Integer);
        let seconds = parse_two_digits(2)
            .times(60)
            .plus(parse_two_digits(4))
            .times(zone.call(Left, (1,)).eq("-").if_else(60, -60));
        local.cast(DataType::Timestamp).call(AddTime, (seconds.call(SecondsToTime, ()),))
    }

    fn format_temporal<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g> {
        let text = value.cast(ty).cast(DataType::Text);
        if ty == DataType::Date { text } else { self.replace_matches(text, "[.]?0+\\z", &Replacement::default()) }
    }

    fn extract_date_part<'g>(&self, value: Term<'g>, unit: TimeUnit) -> Term<'g> {
        let function = match unit {
            TimeUnit::Year => Year,
            TimeUnit::Quarter | TimeUnit::Month => Month,
            TimeUnit::Week | TimeUnit::Day => Day,
            TimeUnit::Hour => Hour,
            TimeUnit::Minute => Minute,
        };
        // `year` is unsigned.
        value.call(function, ()).cast(DataType::Integer)
    }

    fn extract_microseconds<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.call(Microsecond, ())
    }

    fn truncate_date<'g>(&self, value: Term<'g>, unit: TimeUnit, ty: DataType) -> Term<'g> {
        let format_date = |format| value.call(DateFormat, (format,));
        let truncated = match unit {
            TimeUnit::Year => format_date("%Y-01-01"),
            TimeUnit::Quarter => {
                let month = self.extract_date_part(value, TimeUnit::Month);
                let first_month = month.minus(month.minus(1).call(Mod, (3,))).cast(DataType::Text).call(Lpad, (2, "0"));
                value.graph.concat([format_date("%Y-"), first_month, value.graph.literal("-01")])
            }
            TimeUnit::Month => format_date("%Y-%m-01"),
            TimeUnit::Week => value.cast(DataType::Date).call(AddDate, (value.call(Weekday, ()).negated(),)),
            TimeUnit::Day => value.cast(DataType::Date),
            TimeUnit::Hour => format_date("%Y-%m-%d %H:00:00"),
            TimeUnit::Minute => format_date("%Y-%m-%d %H:%i:00"),
        };
        truncated.cast(ty)
    }

    fn add_days<'g>(&self, value: Term<'g>, days: Term<'g>, ty: DataType) -> Term<'g> {
        value.cast(ty).call(AddDate, (days,))
    }

    fn count_days_between<'g>(&self, from: Term<'g>, to: Term<'g>) -> Term<'g> {
        to.call(DateDiff, (from,))
    }

    fn to_epoch_seconds<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.call(ToSeconds, ())
    }
}
