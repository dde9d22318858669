//! PostgreSQL.

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::{
    Param,
    documents::{Column, Storage},
    logical::{Case, CharacterRanges, Direction, Pattern, Replacement, TimeUnit},
    unicode,
};
use rulebound_sql::{Collate, Function::*, Infix, Op, Order, SqlType, mysql_row::RowColumn};

use super::DialectLowering;
use crate::{
    lower::graph::{ExpressionGraph, Term},
    regex,
};

/// Where `pg_c_utf8` has no case mapping that is newer than Unicode 9.
const STABLE_CASE_RANGES: &[(char, char)] = &[
    ('\u{1}', '\u{17f}'),
    ('\u{370}', '\u{4ff}'),
    ('\u{1e00}', '\u{1eff}'),
    ('\u{2000}', '\u{206f}'),
    ('\u{3000}', '\u{9fff}'),
];

pub struct Postgres {
    pub has_builtin_case_mapping: bool,
}

fn with_collation(text: Term, collation: Collate) -> Term {
    text.unary(Op::Collate(collation))
}

fn hash_to_hex(bytes: Term) -> Term {
    with_collation(bytes.call(Sha256, ()).call(Hex, ("hex",)), Collate::C)
}

impl DialectLowering for Postgres {
    fn get_layer_cost(&self) -> usize {
        6
    }

    fn has_regex_time_limit(&self) -> bool {
        false
    }

    fn convert<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g> {
        match ty {
            DataType::Text | DataType::Varchar(_) | DataType::Uuid | DataType::Json => {
                with_collation(value.cast(DataType::Text), Collate::C)
            }
            _ => value.cast(ty),
        }
    }

    fn build_constant<'g>(&self, graph: &'g ExpressionGraph, canonical: &str, ty: DataType) -> Term<'g> {
        graph.param(Param::Value(canonical.into())).convert(ty)
    }

    fn read_column<'g>(&self, stored: Term<'g>, column: &Column, ty: DataType) -> (Term<'g>, Option<Term<'g>>) {
        let valid = match (&column.storage, ty) {
            (Storage::Decimal { .. } | Storage::UnboundedDecimal, _) => Some(stored.not_eq("NaN")),
            (_, DataType::Double) => Some(stored.gt("-Infinity").and(stored.lt("Infinity"))),
            (_, DataType::Time) => Some(stored.lt("24:00:00")),
            _ if ty.has_date() => Some(stored.gt_eq("0001-01-01").and(stored.lt("10000-01-01"))),
            _ => None,
        };
        (stored, valid)
    }

    fn convert_stored_value<'g>(&self, stored: Term<'g>, ty: DataType) -> Term<'g> {
        stored.convert(ty)
    }

    fn convert_for_stage<'g>(&self, values: Vec<(Term<'g>, RowColumn)>) -> Vec<(Term<'g>, DataType)> {
        let convert = |(value, column): (Term<'g>, RowColumn)| match column.ty.without_length() {
            // The default collation gives way to the target column's, so a join can use the target's index.
            ty @ (DataType::Text | DataType::Json) => (with_collation(value, Collate::Default), ty),
            ty @ DataType::Uuid => (value.cast(ty), ty),
            ty => (value, ty),
        };
        values.into_iter().map(convert).collect()
    }

    fn get_grouping_type(&self, ty: DataType) -> DataType {
        ty
    }

    fn build_sort_keys<'g>(&self, value: Term<'g>, direction: Direction) -> Vec<(Term<'g>, Order)> {
        vec![(value, Order { descending: direction.descending, nulls_first: Some(direction.nulls_first) })]
    }

    fn concat<'g>(&self, graph: &'g ExpressionGraph, parts: Vec<Term<'g>>) -> Term<'g> {
        graph.chain_infix(Infix::Concat, parts)
    }

    fn trim<'g>(&self, text: Term<'g>) -> Term<'g> {
        // Trimming bytes is fast, and shows whether there could be anything to trim.
        let spaces = unicode::list_white_space();
        let hex: String =
            std::collections::BTreeSet::from_iter(spaces.bytes()).iter().map(|byte| format!("{byte:02x}")).collect();
        let remainder = text.call(Bytes, ()).call(Trim, (text.graph.literal(&hex).call(Unhex, ("hex",)),));
        remainder
            .call(OctetLength, ())
            .eq(text.call(OctetLength, ()))
            .if_else(text, text.call(Trim, (&*spaces,)).mark_cold())
    }

    fn change_case<'g>(&self, text: Term<'g>, case: Case) -> Term<'g> {
        let function = if case == Case::Lower { Lower } else { Upper };
        let ascii = text.call(function, ());
        let translate_up_to = |last: char| {
            let pairs = unicode::get_case_pairs(case).iter().filter(|(from, _)| ('\u{80}'..=last).contains(from));
            let (from, to): (String, String) = pairs.copied().unzip();
            ascii.call(Translate, (&*from, &*to))
        };
        let (common_ranges, fast_result) = if self.has_builtin_case_mapping {
            (
                STABLE_CASE_RANGES.to_vec(),
                with_collation(with_collation(text, Collate::CUtf8).call(function, ()), Collate::C),
            )
        } else {
            (vec![('\u{1}', '\u{17f}')], translate_up_to('\u{17f}'))
        };
        let has_uncommon_character = text.matches(&regex::format_class(&regex::negate_class(&common_ranges)));
        let non_ascii_result = has_uncommon_character.if_else(translate_up_to(char::MAX), fast_result);
        text.call(OctetLength, ()).eq(text.char_length()).if_else(ascii, non_ascii_result.mark_cold())
    }

    fn split_part<'g>(&self, text: Term<'g>, separator: Term<'g>, index: Term<'g>) -> Term<'g> {
        text.call(SplitPart, (separator, index))
    }

    fn matches<'g>(&self, text: Term<'g>, pattern: &str) -> Term<'g> {
        text.infix(Infix::Matches, pattern)
    }

    fn replace_matches<'g>(&self, text: Term<'g>, pattern: &str, replacement: &Replacement) -> Term<'g> {
        text.call(
            RegexpReplace,
            (pattern, text.graph.text(&regex::format_replacement(replacement, Dialect::Postgres)), "g"),
        )
    }

    fn delete_characters<'g>(&self, text: Term<'g>, class: &CharacterRanges) -> Term<'g> {
        let list_members = |ranges: &CharacterRanges| {
            String::from_iter(ranges.iter().flat_map(|(start, end)| *start..=*end).filter(|c| *c != '\0').take(128))
        };
        let remove = |text: Term<'g>, c: char| text.call(Replace, (text.graph.text(&c.to_string()), ""));
        let delete_by_regex =
            |text| self.replace_matches(text, &(regex::format_class(class) + "+"), &Replacement::default());
        match (list_members(class), list_members(&regex::negate_class(class))) {
            (deleted, _) if deleted.chars().count() <= 8 => deleted.chars().fold(text, remove),
            // The deleted characters are nearly always common separators, and `replace` is much faster than a regex.
            (_, retained) if retained.is_ascii() && retained.len() < 128 && !retained.contains('\\') => {
                let without_separators = " -()".chars().filter(|c| !retained.contains(*c)).fold(text, remove);
                let remainder =
                    without_separators.call(Bytes, ()).call(Trim, (text.graph.text(&retained).cast(DataType::Binary),));
                remainder.eq("").if_else(without_separators, delete_by_regex(without_separators).mark_cold())
            }
            _ => delete_by_regex(text),
        }
    }

    fn extract_group<'g>(&self, text: Term<'g>, pattern: &Pattern, group: u32) -> Term<'g> {
        text.call(
            RegexpSubstr,
            (&*regex::format_pattern(pattern, Dialect::Postgres, &[group]), 1, 1, "", i64::from(group > 0)),
        )
    }

    fn hash_sha256<'g>(&self, text: Term<'g>) -> Term<'g> {
        hash_to_hex(text.call(Bytes, ()))
    }

    fn hash_group<'g>(&self, text: Term<'g>) -> Term<'g> {
        with_collation(text, Collate::C).call(QuickHash, (0,))
    }

    fn hash_key<'g>(
        &self,
        graph: &'g ExpressionGraph,
        texts: Vec<Term<'g>>,
        cursor: Option<(Term<'g>, DataType)>,
    ) -> Term<'g> {
        // As a seed, the cursor need not be formatted as text.
        let to_number = |(value, ty): (Term<'g>, DataType)| match ty.is_integer() {
            true => value,
            false => graph.literal("epoch").call(DatePart, (value,)).times(1_000_000),
        };
        let seed = cursor.map_or(graph.number(1), |cursor| to_number(cursor).cast(DataType::Bigint).coalesce(-1));
        let hashes =
            texts.into_iter().map(|text| with_collation(text, Collate::C).call(QuickHash, (seed,)).coalesce(seed));
        let chained =
            hashes.reduce(|previous_hash, seed| previous_hash.convert(DataType::Text).call(QuickHash, (seed,)));
        chained.unwrap_or(graph.number(1).cast(DataType::Bigint))
    }

    fn encode_hex<'g>(&self, bytes: Term<'g>) -> Term<'g> {
        bytes.call(Hex, ("hex",))
    }

    fn build_json_object<'g>(&self, graph: &'g ExpressionGraph, entries: Vec<[Term<'g>; 2]>) -> Term<'g> {
        // A function takes 100 arguments at most.
        let object = |entries: &[[Term<'g>; 2]]| graph.apply(Op::Call(JsonObject), entries.concat());
        if entries.is_empty() { object(&[]) } else { graph.concat(entries.chunks(50).map(object)) }
    }

    fn to_json_number<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.convert(DataType::Text).cast(DataType::Json)
    }

    fn to_json_boolean<'g>(&self, value: Term<'g>) -> Term<'g> {
        value
    }

    fn is_plain_number<'g>(&self, text: Term<'g>, integer_digits: u32, scale: u32) -> Term<'g> {
        let (remainder, length) = (text.call(Bytes, ()).call(Trim, ("0123456789",)), text.call(OctetLength, ()));
        let digits = length.between(1, i64::from(integer_digits)).and(remainder.eq(""));
        if scale == 0 {
            return digits;
        }
        let point = text.call(Position, (".",));
        // Most values have exactly `scale` decimal places.
        let has_full_scale = point
            .eq(length.minus(i64::from(scale)))
            .and(length.between(i64::from(scale) + 2, i64::from(integer_digits + scale) + 1));
        let has_valid_scale = has_full_scale.or(point
            .between(2, i64::from(integer_digits) + 1)
            .and(length.minus(point).lt_eq(i64::from(scale)))
            .mark_cold());
        remainder.eq(".").if_else(has_valid_scale, digits.mark_cold())
    }

    fn divide_floor<'g>(&self, dividend: Term<'g>, divisor: Term<'g>) -> Term<'g> {
        dividend.call(Div, (divisor,))
    }

    fn round_double<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g> {
        // A direct cast keeps 15 digits.
        let printed = value.cast(DataType::Text).unary(Op::Cast(SqlType::Numeric));
        // From 2^53 a shorter decimal can lie halfway to the next double. PostgreSQL does not print that one.
        let digits = printed.call(Abs, ()).cast(DataType::Text).char_length();
        let round_to_digits = |number: Term<'g>, retained: i64| number.call(Round, (digits.negated().plus(retained),));
        let nearer_zero = printed.minus(printed.gt(0).if_else(1, -1));
        let candidates = [round_to_digits(printed, 15), round_to_digits(printed, 16), round_to_digits(nearer_zero, 16)];
        let shortest = value
            .graph
            .case(candidates.map(|candidate| (candidate.cast(DataType::Double).eq(value), candidate)), Some(printed));
        value.call(Abs, ()).lt(1 << 53).if_else(printed, shortest.mark_cold()).cast(ty)
    }

    fn format_double<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.convert(DataType::Text)
    }

    fn parse_timestamptz<'g>(&self, text: Term<'g>) -> Term<'g> {
        text.cast(DataType::Timestamptz)
    }

    fn format_temporal<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g> {
        if ty == DataType::Timestamptz { value.cast(DataType::Timestamp) } else { value }.convert(DataType::Text)
    }

    fn extract_date_part<'g>(&self, value: Term<'g>, unit: TimeUnit) -> Term<'g> {
        value.graph.literal(unit.as_str()).call(DatePart, (value,)).cast(DataType::Integer)
    }

    fn extract_microseconds<'g>(&self, value: Term<'g>) -> Term<'g> {
        value.graph.literal("microseconds").call(DatePart, (value,)).cast(DataType::Integer)
    }

    fn truncate_date<'g>(&self, value: Term<'g>, unit: TimeUnit, ty: DataType) -> Term<'g> {
        value.graph.literal(unit.as_str()).call(DateTrunc, (value.cast(DataType::Timestamp),)).cast(ty)
    }

    fn add_days<'g>(&self, value: Term<'g>, days: Term<'g>, ty: DataType) -> Term<'g> {
        let days = days.cast(DataType::Integer);
        value.plus(if ty == DataType::Date { days } else { value.graph.number(0).call(MakeInterval, (0, 0, days)) })
    }

    fn count_days_between<'g>(&self, from: Term<'g>, to: Term<'g>) -> Term<'g> {
        to.cast(DataType::Date).minus(from.cast(DataType::Date))
    }

    fn to_epoch_seconds<'g>(&self, value: Term<'g>) -> Term<'g> {
        let integer_digits = value.graph.literal("second").call(DateTrunc, (value.cast(DataType::Timestamp),));
        value.graph.literal("epoch").call(DatePart, (integer_digits,)).cast(DataType::Bigint)
    }
}
