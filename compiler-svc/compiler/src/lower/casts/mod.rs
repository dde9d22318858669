//! Casts. The engine's own `CAST` only receives values that are known to be valid.

pub mod dates;
pub mod floats;
mod numbers;

use rulebound_core::{
    types::DataType,
    value::{FALSE_WORDS, TRUE_WORDS},
};
use rulebound_plan::{documents::Cause, logical::CastOptions};
use rulebound_sql::Function::{Lower, Trim};

pub use self::numbers::cast_exact_number;
use super::{fallible::FallibleTerm, graph::Term};

const UUID: &str = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";

pub fn lower_cast<'g>(value: Term<'g>, from: DataType, to: DataType, options: &CastOptions) -> FallibleTerm<'g> {
    let graph = value.graph;
    let apply_null_values = |text: Term<'g>| match options.null_values.as_slice() {
        [] => value,
        words => value.null_unless(text.in_list(words.iter().map(|word| graph.text(word))).logical_not()),
    };
    match (from, to) {
        (_, DataType::Text) => {
            let text = if from.is_text() { apply_null_values(value) } else { cast_to_text(value, from) };
            match options.max_chars {
                Some(limit) => {
                    FallibleTerm::from(text).with_failure(text.char_length().gt(i64::from(limit)), Cause::TooLong)
                }
                None => text.into(),
            }
        }
        (DataType::Text, _) => {
            let text = apply_null_values(value.call(Trim, ()));
            FallibleTerm::failing_on_null(parse_text(text, to, options), &[text], Cause::InvalidValue)
        }
        (DataType::Boolean, _) => cast_boolean_to_integer(value).cast(to).into(),
        (_, DataType::Boolean) => {
            FallibleTerm::from(value.not_eq(0)).with_failure(value.between(0, 1).logical_not(), Cause::InvalidValue)
        }
        (DataType::Double, _) => numbers::round_double(value, to),
        _ if to.is_exact_number() => numbers::cast_exact_number(value, from.get_digits(), to, options.round),
        _ => value.cast(to).into(),
    }
}

/// The runner binds run parameters in canonical form.
pub fn cast_parameter(parameter: Term, ty: DataType) -> Term {
    match ty {
        DataType::Boolean => parameter.convert(DataType::Text).eq("true"),
        // MySQL would first try `19:10:05` as a date.
        DataType::Time => parameter.convert(DataType::Text).convert(ty),
        _ => parameter.convert(ty),
    }
}

pub fn cast_boolean_to_integer(boolean: Term) -> Term {
    let graph = boolean.graph;
    graph.case([(boolean, graph.number(1)), (boolean.logical_not(), graph.number(0))], None)
}

pub fn cast_to_text(value: Term, ty: DataType) -> Term {
    let graph = value.graph;
    match ty {
        DataType::Boolean => {
            graph.case([(value, graph.text("true")), (value.logical_not(), graph.text("false"))], None)
        }
        DataType::Timestamptz => graph.concat([graph.lowering.format_temporal(value, ty), graph.literal("Z")]),
        DataType::Date | DataType::Time | DataType::Timestamp => graph.lowering.format_temporal(value, ty),
        // MySQL would omit the 0 before the point.
        DataType::Decimal { precision, scale } => {
            value.cast(DataType::Decimal { precision: precision.max(scale + 1), scale }).convert(DataType::Text)
        }
        DataType::Binary => graph.lowering.encode_hex(value),
        DataType::Text | DataType::Varchar(_) | DataType::Uuid => value,
        DataType::Double => graph.lowering.format_double(value),
        DataType::Smallint | DataType::Integer | DataType::Bigint | DataType::Json => value.convert(DataType::Text),
    }
}

pub fn is_uuid(text: Term) -> Term {
    text.matches_fully(UUID)
}

/// NULL unless the text is a value of type `to`. Surrounding spaces are ignored.
fn parse_text<'g>(text: Term<'g>, to: DataType, options: &CastOptions) -> Term<'g> {
    let (graph, trimmed) = (text.graph, text.call(Trim, ()));
    match to {
        DataType::Boolean => {
            let [is_true_word, is_false_word] = match &options.boolean_words {
                Some(words) => words.each_ref().map(|words| trimmed.in_list(words.iter().map(|word| graph.text(word)))),
                None => [TRUE_WORDS, FALSE_WORDS].map(|words| {
                    trimmed.in_list(words.into_iter().flat_map(list_case_variants).map(|word| graph.literal(&word)))
                }),
            };
            graph.case([(is_true_word, graph.boolean(true)), (is_false_word, graph.boolean(false))], None)
        }
        DataType::Uuid => trimmed.null_unless(is_uuid(trimmed)).call(Lower, ()),
        _ if to.is_number() => numbers::parse_number(text, to, options),
        _ => dates::parse_temporal(trimmed, to, &options.formats),
    }
}

/// Enumerated, because MySQL's `lower` can truncate other text to one of these words.
fn list_case_variants(word: &str) -> std::collections::BTreeSet<String> {
    word.chars().fold([String::new()].into(), |prefixes, c| {
        prefixes
            .iter()
            .flat_map(|prefix| [format!("{prefix}{c}"), format!("{prefix}{}", c.to_ascii_uppercase())])
            .collect()
    })
}
