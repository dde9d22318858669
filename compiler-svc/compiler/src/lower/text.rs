//! Functions on text, and masks.

use rulebound_core::types::DataType;
use rulebound_plan::{
    documents::Cause,
    logical::{
        ExpressionKind, MAX_TEXT_INDEX, Operation, Pattern, Replacement, ReplacementPart, TextFunction, TypedExpression,
    },
    unicode,
};
use rulebound_sql::Function;

use super::{fallible::FallibleTerm, graph::Term};
use crate::regex;

/// None if the operand count is wrong, and for a keyed hash, whose key must not reach a database.
pub fn lower_text_function<'g>(
    function: &TextFunction,
    terms: &[Term<'g>],
    operands: &[TypedExpression],
) -> Option<FallibleTerm<'g>> {
    use TextFunction::*;
    let text = *terms.first()?;
    let (graph, dialect) = (text.graph, text.get_dialect());
    let lower_index = |index: usize, min: i64| Some(lower_text_index(*terms.get(index)?, operands.get(index)?, min));
    // If any operand is NULL the result is NULL, even if another is invalid.
    let propagate_null = |value: FallibleTerm<'g>| {
        let failures = value.list_failures_if(|| graph.conjunction(terms.iter().map(|term| term.is_not_null())));
        Some(FallibleTerm { failures, ..value })
    };
    let term = match (function, terms) {
        (Concat, _) => graph.concat(terms.iter().copied()),
        (ChangeCase(case), [_]) => dialect.change_case(text, *case),
        (Trim, [_]) => dialect.trim(text),
        (CollapseSpaces, [_]) => dialect.replace_matches(
            text,
            &(regex::format_class(&unicode::get_white_space_ranges()) + "+"),
            &Replacement(vec![ReplacementPart::Character(' ')]),
        ),
        (Length, [_]) => text.char_length(),
        (Substring, [_, _]) => {
            return propagate_null(lower_index(1, 1)?.and_then(|start| text.call(Function::Substr, (start,)).into()));
        }
        (Substring, [_, _, _]) => {
            let length = lower_index(2, 0)?;
            let build_call = |start| length.and_then(|length| text.call(Function::Substr, (start, length)).into());
            return propagate_null(lower_index(1, 1)?.and_then(build_call));
        }
        (SplitPart, [_, separator, _]) => {
            let part = lower_index(2, 1)?.and_then(|index| dialect.split_part(text, *separator, index).into());
            return propagate_null(match &operands.get(1)?.kind {
                ExpressionKind::Constant(Some(constant)) if !constant.is_empty() => part,
                _ => part.with_failure(separator.eq(""), Cause::InvalidArgument),
            });
        }
        (Replace, [_, from, to]) => text.call(Function::Replace, (*from, *to)),
        (StartsWith, [_, prefix]) => text.call(Function::Left, (prefix.char_length(),)).eq(*prefix),
        (EndsWith, [_, suffix]) => text.call(Function::Right, (suffix.char_length(),)).eq(*suffix),
        (Matches(pattern), [_]) => text.matches(&regex::format_pattern(pattern, graph.dialect, &[])),
        (Extract(pattern, group), [_]) => lower_regex_extract(text, pattern, *group),
        (ReplaceMatches(pattern, replacement), [_]) => match pattern.as_repeated_class() {
            Some(class) if replacement.0.is_empty() => dialect.delete_characters(text, class),
            _ => {
                let pattern = regex::format_pattern(pattern, graph.dialect, &replacement.list_groups());
                dialect.replace_matches(text, &pattern, replacement)
            }
        },
        (KeyHash, _) => {
            let encode_part = |part: &Term<'g>| {
                graph.concat([part.char_length().convert(DataType::Text), graph.literal(":"), *part]).coalesce("-")
            };
            dialect.hash_sha256(graph.concat(terms.iter().map(encode_part)))
        }
        (Redact, [_]) => graph.text("***").null_unless(text.is_not_null()),
        (PartialMask { first, last }, [_]) => lower_partial_mask(text, i64::from(*first), i64::from(*last)),
        (
            ChangeCase(_)
            | Trim
            | CollapseSpaces
            | Length
            | Substring
            | SplitPart
            | Replace
            | StartsWith
            | EndsWith
            | Matches(_)
            | Extract(..)
            | ReplaceMatches(..)
            | Redact
            | PartialMask { .. }
            | KeyedHash,
            _,
        ) => return None,
    };
    Some(term.into())
}

/// Whether a backtracking engine's work on one value can grow with the value's length. Replacing always can.
pub fn may_backtrack(expression: &TypedExpression) -> bool {
    let ExpressionKind::Call(operation, operands) = &expression.kind else { return false };
    match operation {
        Operation::Text(
            TextFunction::Extract(..) | TextFunction::ReplaceMatches(..) | TextFunction::CollapseSpaces,
        ) => true,
        Operation::Cast(options) if options.thousands.is_some() => true,
        Operation::Text(TextFunction::Matches(pattern)) if !regex::is_one_pass(pattern) => true,
        _ => operands.iter().any(may_backtrack),
    }
}

/// An index or a length. Below `min` it fails, because the engines interpret such values differently.
fn lower_text_index<'g>(term: Term<'g>, operand: &TypedExpression, min: i64) -> FallibleTerm<'g> {
    if operand.is_valid_text_index(min) {
        return term.cast(DataType::Integer).into();
    }
    let graph = term.graph;
    let clamped = graph.case([(term.gt(MAX_TEXT_INDEX), graph.number(MAX_TEXT_INDEX)), (term.gt_eq(min), term)], None);
    FallibleTerm::from(clamped.cast(DataType::Integer)).with_failure(term.lt(min), Cause::InvalidArgument)
}

/// Only one engine distinguishes an empty group from an unmatched one, so the pattern decides which it is.
fn lower_regex_extract<'g>(text: Term<'g>, pattern: &Pattern, group: u32) -> Term<'g> {
    let (graph, extracted) = (text.graph, text.get_dialect().extract_group(text, pattern, group));
    if pattern.find_group(group).is_some_and(Pattern::can_be_empty) {
        extracted.coalesce(graph.text("").null_unless(text.matches(&regex::format_pattern(
            pattern,
            graph.dialect,
            &[],
        ))))
    } else {
        extracted.null_unless(extracted.not_eq(""))
    }
}

/// A value with at most `first + last` characters is masked entirely.
fn lower_partial_mask(text: Term, first: i64, last: i64) -> Term {
    let (graph, masked_count) = (text.graph, text.char_length().minus(first + last));
    let repeat_asterisk = |count| graph.text("*").call(Function::Repeat, (count,));
    let parts =
        [text.call(Function::Left, (first,)), repeat_asterisk(masked_count), text.call(Function::Right, (last,))];
    let masked = graph.concat(parts);
    masked_count.gt(0).if_else(masked, repeat_asterisk(text.char_length()))
}
