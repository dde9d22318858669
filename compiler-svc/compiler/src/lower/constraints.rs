//! Lowers constraints to the conditions under which a value violates them.

use rulebound_core::{Result, types::DataType};
use rulebound_plan::{
    documents::{Cause, Column},
    logical::{Constraint, IndexColumn, build_invalid_plan_error, get_storage_range},
};
use rulebound_sql::{Function::*, floats::FloatFormat};

use super::{
    casts,
    expression::{Columns, get_column},
    graph::Term,
};

/// Matches JSON text in which no `\u` escape is a NUL or an unpaired surrogate.
const VALID_JSON_ESCAPES: &str = r"(?:[^\\]|\\[^u]|\\u(?!0000|[dD][89a-fA-F])|\\u[dD][89abAB]..\\u[dD][c-fC-F])*";

/// `row` has the columns that an index constraint reads.
pub fn lower_constraints<'a, 'g>(
    constraints: impl IntoIterator<Item = &'a Constraint>,
    value: Term<'g>,
    column: &Column,
    row: &Columns<'g>,
) -> Result<Vec<(Term<'g>, Cause)>> {
    let mut failures = Vec::new();
    for constraint in constraints {
        let conditions = lower_constraint(constraint, value, column, row)?;
        failures.extend(conditions.into_iter().map(|condition| (condition, constraint.get_cause())));
    }
    Ok(failures)
}

fn lower_constraint<'g>(
    constraint: &Constraint,
    value: Term<'g>,
    column: &Column,
    row: &Columns<'g>,
) -> Result<Vec<Term<'g>>> {
    let (graph, byte_count) = (value.graph, || value.call(OctetLength, ()));
    let condition = match *constraint {
        Constraint::NotNull => value.is_null(),
        // Bytes are faster to count than characters.
        Constraint::MaxChars(limit) => {
            byte_count().gt(i64::from(limit)).and(value.char_length().gt(i64::from(limit)).mark_cold())
        }
        Constraint::MaxBytes(limit) => byte_count().gt(i64::from(limit)),
        Constraint::MinBytes(limit) => byte_count().lt(i64::from(limit)),
        Constraint::NoTrailingSpace => value.call(Right, (1,)).eq(" "),
        Constraint::OneOf(ref labels) => {
            let lists = labels.chunks(1_000).map(|chunk| value.in_list(chunk.iter().map(|label| graph.text(label))));
            graph.disjunction(lists).logical_not().and(value.is_not_null())
        }
        Constraint::IntegerRange { bytes, unsigned } => {
            let (min, max) = get_storage_range(bytes, unsigned);
            value.between(graph.number(min), graph.number(max)).logical_not()
        }
        Constraint::NonNegative => value.lt(0),
        Constraint::SinglePrecision => {
            let format = FloatFormat::from_column(column, graph.dialect)
                .ok_or_else(|| build_invalid_plan_error(format!("`{}` is not a float column", column.name)))?;
            return Ok(casts::floats::list_single_precision_violations(value, format).into());
        }
        Constraint::MaxFractionDigits(digit_count) => {
            let resolution = (digit_count..6).fold(1, |microseconds, _| microseconds * 10);
            graph.lowering.extract_microseconds(value).call(Mod, (resolution,)).gt(0)
        }
        Constraint::UnixTimeRange => {
            let build_bound = |text| graph.typed_constant(Some(text), DataType::Timestamp);
            value.between(build_bound("1970-01-01 00:00:01"), build_bound("2038-01-19 03:14:07.999999")).logical_not()
        }
        Constraint::ValidJsonEscapes => {
            let has_no_escape = value.call(Position, (graph.text(r"\u"),)).eq(0);
            has_no_escape.or(value.matches_fully(VALID_JSON_ESCAPES).mark_cold()).logical_not()
        }
        Constraint::MaxIndexBytes { ref columns, limit } => {
            let mut total_bytes: Option<Term> = None;
            for column in columns {
                let bytes = count_index_bytes(column, row)?;
                total_bytes = Some(total_bytes.map_or(bytes, |total| total.plus(bytes)));
            }
            total_bytes.ok_or_else(|| build_invalid_plan_error("an index has no columns"))?.gt(i64::from(limit))
        }
    };
    Ok(vec![condition])
}

fn count_index_bytes<'g>(IndexColumn { name, padded_chars }: &IndexColumn, row: &Columns<'g>) -> Result<Term<'g>> {
    let value = get_column(row, name)?.term;
    let bytes = value.call(OctetLength, ()).cast(DataType::Bigint);
    Ok(padded_chars.map_or(bytes, |length| bytes.minus(value.char_length()).plus(i64::from(length))).coalesce(0))
}
