//! Converts the steps that replace a column's value, such as `cast` and `mask`, to expressions.

use std::collections::HashSet;

use rulebound_core::{limits::MAX_MAPPINGS, types::DataType, value::canonicalize};
use rulebound_plan::logical::{
    CastOptions, LogicFunction, MAX_FORMATS, MAX_UNMASKED_CHARS, MapDefault, Operation, TextFunction, TypedExpression,
};

use super::{coerce, coerce::cast_to_text, formats::parse_date_format};
use crate::{
    diagnostics::{Problem, bail_problem},
    parse::{
        Literal, Spanned,
        syntax::{Cast, FillNull, MapValues, Mask, MaskMethod, NormalizeText, RegexReplace},
    },
    regex::{parse_pattern, parse_replacement, require_groups},
};

fn build_text_call(operation: TextFunction, value: TypedExpression) -> Result<TypedExpression, Problem> {
    let ty = value.ty;
    if !ty.is_text() {
        let conversion = coerce::suggest_conversion(&value, DataType::Text);
        let help = match ty.is_ordered() {
            true => {
                format!("if an earlier step casts it from text, move this step before that one; otherwise {conversion}")
            }
            false => conversion,
        };
        return Err(Problem::new(format!("this step works on text, and the column is {ty}")).with_help(help));
    }
    Ok(TypedExpression::new_call(Operation::Text(operation), vec![value], DataType::Text))
}

fn parse_literal(literal: &Spanned<Literal>, ty: DataType) -> Result<Option<String>, Problem> {
    literal
        .0
        .as_ref()
        .map(|text| canonicalize(text, ty))
        .transpose()
        .map_err(|reason| Problem::from(reason).with_span(literal.span))
}

fn parse_text_list(values: &[String]) -> Result<Vec<String>, Problem> {
    if values.len() > MAX_MAPPINGS {
        bail_problem!("the list is past the limit of {MAX_MAPPINGS} values", "use a `lookup`");
    }
    Ok(values.iter().map(|value| canonicalize(value, DataType::Text)).collect::<Result<_, _>>()?)
}

/// If numbers may contain a comma, `[-99,9]` could be one value or two.
fn check_null_values(values: &[Spanned<String>], may_contain_commas: bool) -> Result<Vec<String>, Problem> {
    let is_digit = |c: char| c.is_ascii_digit();
    for (previous, next) in values.iter().zip(values.iter().skip(1)).filter(|_| may_contain_commas) {
        let is_joined = previous.span.start + previous.len() + 1 == next.span.start;
        if is_joined
            && previous.ends_with(is_digit)
            && next.starts_with(is_digit)
            && next.span.start + next.len() == next.span.end
        {
            let (first, second) = (&previous.value, &next.value);
            bail_problem!(previous.span => "YAML reads {first},{second} as two values", "put it in quotes if it is one, or else a space after the comma");
        }
    }
    Ok(values.iter().map(|word| word.value.clone()).collect())
}

pub fn check_cast(step: &Cast, value: TypedExpression) -> Result<TypedExpression, Problem> {
    let (from, to) = (value.ty, step.to);
    let has_boolean_words = !step.true_values.is_empty() || !step.false_values.is_empty();
    for (option, is_set, is_applicable) in [
        ("null_values", !step.null_values.is_empty(), from.is_text()),
        ("formats", !step.formats.is_empty(), from.is_text() && (to.has_date() || to.has_time())),
        ("round", step.round, to.is_exact_number()),
        ("thousands", step.thousands.is_some(), from.is_text() && to.is_number()),
        ("decimal_mark", step.decimal_mark.is_some(), from.is_text() && to.is_number()),
        ("true_values", has_boolean_words, from.is_text() && to == DataType::Boolean),
    ] {
        if is_set && !is_applicable {
            bail_problem!("`{option}` has no meaning in a cast from {from} to {to}", "remove it");
        }
    }
    let parse_separator = |option: &Option<Spanned<String>>| {
        let Some(option_value) = option else { return Ok(None) };
        let separator =
            option_value.parse::<char>().ok().filter(|c| !c.is_alphanumeric() && !c.is_control() && !"+-".contains(*c));
        separator.map(Some).ok_or_else(|| {
            Problem::new("a separator is one punctuation character or space")
                .with_help("write `\",\"`")
                .with_span(option_value.span)
        })
    };
    let (thousands, decimal_mark) = (parse_separator(&step.thousands)?, parse_separator(&step.decimal_mark)?);
    if thousands == Some(decimal_mark.unwrap_or('.')) {
        bail_problem!(
            "`thousands` and `decimal_mark` are the same character",
            "for 1.234,50 write `thousands: \".\"` and `decimal_mark: \",\"`"
        );
    }
    if has_boolean_words && (step.true_values.is_empty() || step.false_values.is_empty()) {
        bail_problem!("`true_values` and `false_values` need each other", "together they replace the default words");
    }
    let parse_trimmed_list = |values: &[String]| {
        let trim = |word: String| if to.is_text() { word } else { word.trim_matches(' ').into() };
        parse_text_list(values).map(|words| words.into_iter().map(trim).collect::<Vec<_>>())
    };
    let (true_values, false_values) = (parse_trimmed_list(&step.true_values)?, parse_trimmed_list(&step.false_values)?);
    if let Some(ambiguous_word) = true_values.iter().find(|word| false_values.contains(word)) {
        bail_problem!("`{ambiguous_word}` is among both `true_values` and `false_values`", "remove it from one");
    }
    if step.formats.len() > MAX_FORMATS {
        bail_problem!("the cast is past the limit of {MAX_FORMATS} formats", "normalize the text in an earlier step");
    }
    let formats = step
        .formats
        .iter()
        .map(|format| parse_date_format(format, to).map_err(|problem| problem.with_span(format.span)));
    let options = CastOptions {
        null_values: parse_trimmed_list(&check_null_values(
            &step.null_values,
            [thousands, decimal_mark].contains(&Some(',')),
        )?)?,
        formats: formats.collect::<Result<_, _>>()?,
        round: step.round,
        thousands,
        decimal_mark,
        boolean_words: has_boolean_words.then_some([true_values, false_values]),
        max_chars: None,
    };
    coerce::build_cast(value, to, options)
}

pub fn check_normalize_text(step: &NormalizeText, value: TypedExpression) -> Result<TypedExpression, Problem> {
    let operations =
        [step.collapse_spaces.then_some(TextFunction::CollapseSpaces), step.trim.then_some(TextFunction::Trim)];
    let value =
        operations.into_iter().flatten().try_fold(value, |value, operation| build_text_call(operation, value))?;
    // Applied before and after the change of case, so that either spelling matches.
    let apply_null_values =
        |value: TypedExpression| match parse_text_list(&check_null_values(&step.null_values, true)?)? {
            null_values if null_values.is_empty() => Ok(value),
            _ if !value.ty.is_text() => build_text_call(TextFunction::Trim, value),
            null_values => {
                coerce::build_cast(value, DataType::Text, CastOptions { null_values, ..CastOptions::default() })
            }
        };
    match step.case {
        Some(case) => apply_null_values(build_text_call(TextFunction::ChangeCase(case), apply_null_values(value)?)?),
        None if step.trim || step.collapse_spaces || !step.null_values.is_empty() => apply_null_values(value),
        None => bail_problem!("this step does nothing", "give `trim`, `collapse_spaces`, `case` or `null_values`"),
    }
}

pub fn check_regex_replace(
    step: &RegexReplace,
) -> Result<impl Fn(TypedExpression) -> Result<TypedExpression, Problem>, Problem> {
    let replacement =
        parse_replacement(step.with.require_non_null()?).map_err(|problem| problem.with_span(step.with.span))?;
    let pattern = parse_pattern(&step.pattern)
        .and_then(|pattern| require_groups(&pattern, &replacement.list_groups()).map(|()| pattern));
    let pattern = pattern.map_err(|problem| problem.with_span(step.pattern.span))?;
    Ok(move |value| build_text_call(TextFunction::ReplaceMatches(pattern.clone(), replacement.clone()), value))
}

pub fn check_fill_null(step: &FillNull, value: TypedExpression) -> Result<TypedExpression, Problem> {
    let ty = value.ty;
    let Some(fill_value) = parse_literal(&step.value, ty)? else {
        bail_problem!(step.value.span => "filling NULL with NULL does nothing", "put `null` in quotes if it is text")
    };
    Ok(TypedExpression::new_call(
        Operation::Logic(LogicFunction::Coalesce),
        vec![value, TypedExpression::new_constant(Some(fill_value), ty)],
        ty,
    ))
}

pub fn check_map_values(step: &MapValues, value: TypedExpression) -> Result<TypedExpression, Problem> {
    let ty = value.ty;
    if !(1..=MAX_MAPPINGS).contains(&step.values.0.len()) {
        bail_problem!("a mapping has from 1 to {MAX_MAPPINGS} values", "use a `lookup` for more");
    }
    let mut seen_keys = HashSet::new();
    let entries = step.values.0.iter().map(|(from, to)| {
        let Some(key) = parse_literal(from, ty)? else {
            bail_problem!(from.span => "NULL is never mapped", "use `fill_null`, or put `null` in quotes if it is text")
        };
        if !seen_keys.insert(key.clone()) {
            bail_problem!(from.span => "as {ty}, `{key}` is mapped twice", "remove one");
        }
        Ok((key, parse_literal(to, ty)?))
    });
    let entries = entries.collect::<Result<_, _>>()?;
    let default = step
        .default
        .as_ref()
        .map(|default| parse_literal(default, ty))
        .transpose()?
        .map_or(MapDefault::Unchanged, MapDefault::Constant);
    Ok(TypedExpression::new_call(Operation::Logic(LogicFunction::Map { entries, default }), vec![value], ty))
}

pub fn check_mask(step: &Mask, value: TypedExpression) -> Result<TypedExpression, Problem> {
    let operation = match (step.method, step.keep_first.or(step.keep_last)) {
        (MaskMethod::Partial, Some(_)) => {
            let limit_count = |count: Option<u32>| count.unwrap_or(0).min(MAX_UNMASKED_CHARS);
            TextFunction::PartialMask { first: limit_count(step.keep_first), last: limit_count(step.keep_last) }
        }
        (MaskMethod::Redact, None) => TextFunction::Redact,
        (MaskMethod::Hash, None) => TextFunction::KeyedHash,
        _ => bail_problem!(
            "`method: partial` goes with `keep_first` or `keep_last`",
            "give both the method and one of those, or neither"
        ),
    };
    build_text_call(operation, cast_to_text(value)?)
}
