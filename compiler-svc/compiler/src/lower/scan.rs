//! Lowers the scans of an `arrow` plan: for each input, a query that reads its declared columns.
//!
//! The runner validates the values itself, except where only the database can.

use rulebound_core::{Dialect, Result, types::DataType};
use rulebound_plan::{
    InputIndex, Sql,
    documents::{Column, Contract, Storage},
    logical::{ExpressionKind, LogicalPlan, Node, TypedExpression, build_invalid_plan_error},
};
use rulebound_sql::{Source, floats::FloatFormat, stage};

use super::{
    dialect::LOSSLESS_CHARSETS,
    graph::ExpressionGraph,
    is_portable, layers, source,
    transfer::{lower_incremental_columns, read_for_transfer},
};
use crate::bind::{BoundRule, BoundTable};

/// Returns one query for each input.
pub fn lower_scans(plan: &LogicalPlan, contract: &Contract, bound: &BoundRule) -> Result<Vec<Sql>> {
    let inputs = (0..).map(InputIndex).zip(bound.tables.list_inputs());
    inputs.map(|(index, table)| lower_scan(plan, contract, (index, table), bound.datasource.dialect)).collect()
}

fn lower_scan(
    plan: &LogicalPlan,
    contract: &Contract,
    (input, table): (InputIndex, &BoundTable),
    target_dialect: Dialect,
) -> Result<Sql> {
    let (graph, mut outputs) = (&ExpressionGraph::new(&table.datasource), Vec::new());
    // Only a rule that writes sends JSON back to a database.
    let target_dialect = contract.output.as_ref().map(|_| target_dialect);
    for (index, (field, column)) in table.columns.iter().enumerate() {
        let (name, stored) = (stage::get_value_column(index), graph.input(&column.name));
        match get_read_method(graph.dialect, column, field.ty) {
            ReadMethod::AsStored => outputs.push((stored, name)),
            ReadMethod::AsText => outputs.push((stored.cast(DataType::Text), name)),
            ReadMethod::Validated => {
                let value = read_for_transfer(graph, column, field.ty, target_dialect);
                let is_json = field.ty == DataType::Json;
                outputs.push((if is_json { value.term.convert(DataType::Text) } else { value.term }, name));
                outputs.extend(value.build_failure_condition().map(|failed| {
                    let stored_text = source::format_stored_value(graph, column).mark_cold();
                    (stored_text.null_unless(failed), stage::get_misfit_column(index))
                }));
            }
        }
    }
    // If the database cannot compute the groups, every run reads the whole source.
    // A view is read in the server's time zone, on which PostgreSQL's functions of an instant depend.
    let depends_on_time_zone = |value| table.is_view && graph.dialect == Dialect::Postgres && has_instant(value);
    let group_key = plan
        .group_key
        .as_ref()
        .filter(|key| key.assignments.iter().all(|(_, value, _)| is_portable(value) && !depends_on_time_zone(value)));
    if let Some((group_key, target_dialect)) = group_key.filter(|_| input == InputIndex::SOURCE).zip(target_dialect) {
        let Some(Node::Validate { step, columns, .. }) = plan.trace_path(plan.get_root_index()?)?.1.first().copied()
        else {
            return Err(build_invalid_plan_error("the rows of the source are not validated"));
        };
        let validation = (columns.as_slice(), plan.get_step(*step)?.on_failure);
        let added = lower_incremental_columns(graph, (table, target_dialect), validation, group_key, contract)?;
        outputs.extend(added.map(|(term, name, _)| (term, name)));
    }
    let layers = layers::build_flat_layers(graph, &outputs)?;
    Ok(layers::nest_layers(layers, Source::Relation(table.relation.clone())).to_sql(graph.dialect))
}

fn has_instant(expression: &TypedExpression) -> bool {
    expression.ty == DataType::Timestamptz
        || matches!(&expression.kind, ExpressionKind::Call(_, operands) if operands.iter().any(has_instant))
}

enum ReadMethod {
    AsStored,
    AsText,
    /// The query converts the value, and has a second column for one that is invalid.
    Validated,
}

fn get_read_method(dialect: Dialect, column: &Column, ty: DataType) -> ReadMethod {
    match dialect {
        Dialect::Postgres if matches!(column.storage, Storage::Text { padded: true, .. } | Storage::Json { .. }) => {
            ReadMethod::AsText
        }
        Dialect::Postgres => ReadMethod::AsStored,
        Dialect::Mysql if ty.has_date() || ty.has_time() => ReadMethod::AsText,
        Dialect::Mysql => {
            let charset = column.collation.as_ref().map(|collation| &*collation.charset);
            let needs_database = ty == DataType::Json
                || ty.is_text() && column.is_zerofill()
                || charset.is_some_and(|charset| !LOSSLESS_CHARSETS.contains(&charset))
                || FloatFormat::from_column(column, dialect).is_some_and(|format| format.has_scale);
            if needs_database { ReadMethod::Validated } else { ReadMethod::AsStored }
        }
    }
}
