//! Casts to numbers.

use rulebound_core::types::DataType;
use rulebound_plan::{documents::Cause, logical::CastOptions};
use rulebound_sql::Function::{Abs, OctetLength, Replace, Round, Trim};

use crate::{
    lower::{
        fallible::FallibleTerm,
        graph::Term,
        numbers::{cast_with_range_check, is_in_range},
    },
    regex::escape_character,
};

/// MySQL parses at most this many digits exactly.
const MAX_CHARS: i64 = 70;
const DIGITS: &str = "[+-]?(?:[0-9]+[.]?[0-9]*|[.][0-9]+)";
/// Together with [`MAX_CHARS`], it excludes overflow and underflow of a double.
const EXPONENT: &str = "(?:[eE][+-]?(?:[01]?[0-9]{1,2}|2[0-2][0-9]))?";

/// `from` is the integer digits and scale of the value, if they are bounded.
pub fn cast_exact_number(value: Term, from: Option<(u32, u32)>, to: DataType, round: bool) -> FallibleTerm {
    let (integer_digits, scale) = to.get_digits().unwrap_or_default();
    let loses_scale = from.is_none_or(|(_, decimal_places)| decimal_places > scale);
    let rounded = if loses_scale { value.call(Round, (i64::from(scale),)) } else { value };
    let safe_digits = integer_digits - u32::from(to.is_integer());
    let always_fits = from.is_some_and(|(digits, _)| digits + u32::from(loses_scale) <= safe_digits);
    let cast = if always_fits { rounded.cast(to).into() } else { cast_with_range_check(rounded, to) };
    cast.with_prior_failures((loses_scale && !round).then(|| (value.not_eq(rounded), Cause::DoesNotFit)))
}

/// A decimal that holds every value of `ty`, and the result of rounding one up.
fn widen_by_one_digit(ty: DataType) -> DataType {
    let (integer_digits, scale) = ty.get_digits().unwrap_or_default();
    DataType::decimal(integer_digits + 1, scale).unwrap_or(ty)
}

pub fn round_double(value: Term, to: DataType) -> FallibleTerm {
    let integer_digits = to.get_digits().unwrap_or_default().0;
    let is_near_range = value.call(Abs, ()).lt(value.graph.number(format!("1e{integer_digits}")));
    let rounded = value.get_dialect().round_double(value.null_unless(is_near_range), widen_by_one_digit(to));
    FallibleTerm::failing_on_null(cast_with_range_check(rounded, to).term, &[value], Cause::Overflow)
}

/// NULL unless the text is a number of type `to`.
pub fn parse_number<'g>(text: Term<'g>, to: DataType, options: &CastOptions) -> Term<'g> {
    let text = if options.thousands.or(options.decimal_mark).is_some() {
        remove_separators(text.call(Trim, ()), options)
    } else {
        text
    };
    let trimmed = text.call(Trim, ());
    let null_unless_matching = |pattern: &str| {
        trimmed.null_unless(trimmed.call(OctetLength, ()).lt_eq(MAX_CHARS).and(trimmed.matches_fully(pattern)))
    };
    let Some((integer_digits, scale)) = to.get_digits() else {
        return null_unless_matching(&format!("{DIGITS}{EXPONENT}")).cast(to).plus(0);
    };

    let decimal_places = if options.round { "[0-9]*".into() } else { format!("[0-9]{{0,{scale}}}0*") };
    let widened =
        null_unless_matching(&format!("[+-]?(?=[.]?[0-9])0*[0-9]{{0,{integer_digits}}}(?:[.]{decimal_places})?"))
            .cast(widen_by_one_digit(to));
    let slow_path = widened.null_unless(is_in_range(widened, to)).cast(to);
    match integer_digits - u32::from(to.is_integer()) {
        0 => slow_path,
        safe_digits => text
            .null_unless(text.get_dialect().is_plain_number(text, safe_digits, scale))
            .cast(to)
            .coalesce(slow_path.mark_cold()),
    }
}

/// Groups have three digits, or two before the last as in India.
fn remove_separators<'g>(text: Term<'g>, options: &CastOptions) -> Term<'g> {
    let (graph, decimal_mark) = (text.graph, options.decimal_mark.unwrap_or('.'));
    let grouped_pattern = options.thousands.map(escape_character).map_or(String::new(), |separator| {
        format!(
            "|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+|[1-9][0-9]?(?:{separator}[0-9]{{2}})+{separator}[0-9]{{3}}"
        )
    });
    let pattern =
        format!("[+-]?(?:[0-9]*{grouped_pattern})(?:{}[0-9]*)?(?:[eE][+-]?[0-9]+)?", escape_character(decimal_mark));
    let replace = |text: Term<'g>, (from, to): (char, &str)| text.call(Replace, (graph.text(&from.to_string()), to));
    let replacements = options
        .thousands
        .map(|separator| (separator, ""))
        .into_iter()
        .chain(options.decimal_mark.map(|decimal_mark| (decimal_mark, ".")));
    replacements.fold(text.null_unless(text.matches_fully(&pattern)), replace)
}
