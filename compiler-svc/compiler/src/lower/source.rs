//! Reads a stored column as its declared type. A column can store invalid values, such as NaN or a zero date.

use rulebound_core::types::DataType;
use rulebound_plan::{
    documents::{Cause, Column, Storage},
    logical::get_storage_range,
};
use rulebound_sql::{Function::Lower, floats::FloatFormat};

use super::{
    casts,
    expression::Columns,
    fallible::FallibleTerm,
    graph::{ExpressionGraph, Term},
};
use crate::bind::BoundTable;

pub fn read_column<'g>(graph: &'g ExpressionGraph, column: &Column, declared: DataType) -> FallibleTerm<'g> {
    let ty = declared.without_length();
    let (stored, is_valid) = graph.lowering.read_column(graph.input(&column.name), column, ty);
    let is_valid = match column.storage {
        Storage::Text { .. } if ty == DataType::Uuid => Some(casts::is_uuid(stored)),
        _ => is_valid,
    };
    let valid_value = is_valid.map_or(stored, |is_valid| stored.null_unless(is_valid));
    let value = match column.storage {
        Storage::UnboundedDecimal => casts::cast_exact_number(valid_value, None, ty, false),
        Storage::Integer { bytes, unsigned }
            if ty.get_integer_range().is_some_and(|(_, max)| max < get_storage_range(bytes, unsigned).1) =>
        {
            super::numbers::cast_with_range_check(valid_value, ty)
        }
        Storage::Text { .. } if ty == DataType::Uuid => valid_value.call(Lower, ()).into(),
        _ if ty == DataType::Double => {
            let format = FloatFormat::from_column(column, graph.dialect);
            format.map_or(valid_value.cast(ty), |format| casts::floats::read_float(valid_value, format)).plus(0).into()
        }
        _ => graph.lowering.convert_stored_value(valid_value, ty).into(),
    };
    let failures = value.failures.into_iter().map(|(failed, _)| (failed, Cause::DoesNotFit));
    FallibleTerm::from(value.term).with_prior_failures(
        is_valid.map(|is_valid| (is_valid.logical_not(), Cause::DoesNotFit)).into_iter().chain(failures),
    )
}

pub fn read_columns<'g>(graph: &'g ExpressionGraph, table: &BoundTable) -> Columns<'g> {
    table.columns.iter().map(|(field, column)| (field.name.clone(), read_column(graph, column, field.ty))).collect()
}

/// A value as it appears in `source_row`. Decimals are strings, so that no JSON parser rounds them.
pub fn to_source_row_value(value: Term, ty: DataType) -> Term {
    match ty {
        DataType::Boolean => value.get_dialect().to_json_boolean(value),
        DataType::Smallint | DataType::Integer | DataType::Bigint | DataType::Double => value,
        _ => casts::cast_to_text(value, ty),
    }
}

/// Like [`to_source_row_value`], but an invalid value appears as it is stored.
pub fn to_source_row_value_or_stored<'g>(value: &FallibleTerm<'g>, column: &Column, ty: DataType) -> Term<'g> {
    let stored = value.term.graph.input(&column.name);
    match value.build_failure_condition() {
        Some(_) if column.storage == Storage::Float => value.term.coalesce(stored),
        Some(failed) if ty == DataType::Boolean => failed
            .if_else(format_stored_value(value.term.graph, column), casts::cast_to_text(value.term, ty))
            .cast(DataType::Json),
        Some(_) if ty.is_integer() || ty == DataType::Double => stored,
        Some(failed) => {
            failed.if_else(format_stored_value(value.term.graph, column), to_source_row_value(value.term, ty))
        }
        None => to_source_row_value(value.term, ty),
    }
}

/// For an invalid value, which is never NULL.
pub fn format_stored_value<'g>(graph: &'g ExpressionGraph, column: &Column) -> Term<'g> {
    graph.input(&column.name).convert(DataType::Text).coalesce(graph.text("?"))
}
