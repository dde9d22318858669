//! Reads a table through another session. Its values are sent as text into an import stage, which the rule then reads.

use rulebound_core::{Dialect, Result, names::Name, types::DataType};
use rulebound_plan::{
    documents::{Cause, Column, Contract, Incremental, StageColumn, Storage},
    logical::{Constraint, GroupKey, OnFailure, Replacement, ValidatedColumn},
};
use rulebound_sql::{Function::Position, Select, Source, mysql_row::MAX_COMPACT_VARCHAR_LENGTH, stage};

use super::{
    casts::{cast_boolean_to_integer, cast_to_text},
    constraints::lower_constraints,
    expression::{Columns, get_column, lower_expression},
    fallible::FallibleTerm,
    graph::{ExpressionGraph, Term},
    layers, source,
};
use crate::bind::BoundTable;

pub struct Transfer<'g> {
    /// In the dialect of the table's datasource.
    pub query: Select,
    pub columns: Vec<StageColumn>,
    /// For each of the table's columns, its value in the import stage and its form in `source_row`.
    pub values: Vec<(FallibleTerm<'g>, Term<'g>)>,
}

type ExportedColumn<'g> = (Term<'g>, Name, DataType);

/// A value that cannot be read, or that the local engine cannot store, is sent as stored in a second column, and fails
/// with `does_not_fit`. With `group_key`, each row also has its group number and its key hash.
pub fn lower_transfer<'g>(
    local: &'g ExpressionGraph,
    table: &BoundTable,
    validation: (&[ValidatedColumn], OnFailure),
    group_key: Option<&GroupKey>,
    contract: &Contract,
) -> Result<Transfer<'g>> {
    let remote = ExpressionGraph::new(&table.datasource);
    let (mut exported, mut values) = (Vec::new(), Vec::new());
    // The runner detects NUL characters while it copies, which is much faster than SQL.
    let loses_nul = remote.dialect.can_store_nul() && !local.dialect.can_store_nul();
    for (index, (field, column)) in table.columns.iter().enumerate() {
        let (ty, value) =
            (field.ty.without_length(), read_for_transfer(&remote, column, field.ty, Some(local.dialect)));
        let (value_column, misfit_column) = (stage::get_value_column(index), stage::get_misfit_column(index));
        let (received, misfit) = (local.input(&value_column), local.input(&misfit_column));
        // The connection converts plain text to its own encoding, and a collation is not sent.
        let is_plain_text =
            ty.is_text() && matches!(column.storage, Storage::Text { padded: false, .. }) && value.failures.is_empty();
        let text = if is_plain_text { remote.input(&column.name) } else { to_wire_text(value.term, ty) };
        exported.push((text, value_column.clone(), get_import_type(ty, column, local.dialect)));
        let (mut imported, mut source_row_value) =
            (FallibleTerm::from(received), source::to_source_row_value(received, ty));
        if let Some(failed) = value.build_failure_condition() {
            let stored = source::format_stored_value(&remote, column).mark_cold();
            // A `tinyint(1)` has at most 4 characters.
            let is_compact = ty == DataType::Boolean && local.dialect == Dialect::Mysql;
            let misfit_type = if is_compact { DataType::Varchar(4) } else { DataType::Text };
            exported.push((stored.null_unless(failed), misfit_column, misfit_type));
            imported = imported.with_failure(misfit.is_not_null(), Cause::DoesNotFit);
            source_row_value = to_source_row_value_or_misfit(received, misfit, ty);
        }
        if ty.is_text() && loses_nul {
            let offset = local.input(&stage::get_had_nul_column()).call(Position, (&*format!(",{value_column},"),));
            imported = imported.with_failure(offset.gt(0), Cause::DoesNotFit);
        }
        values.push((imported, source_row_value));
    }
    exported.extend(loses_nul.then(|| (remote.null(DataType::Text), stage::get_had_nul_column(), DataType::Text)));
    if let Some(group_key) = group_key {
        exported.extend(lower_incremental_columns(&remote, (table, local.dialect), validation, group_key, contract)?);
    }
    let (outputs, columns): (Vec<_>, _) =
        exported.into_iter().map(|(term, name, ty)| ((term, name.clone()), StageColumn { name, ty: Some(ty) })).unzip();
    let query =
        layers::nest_layers(layers::build_flat_layers(&remote, &outputs)?, Source::Relation(table.relation.clone()));
    Ok(Transfer { query, columns, values })
}

fn get_import_type(ty: DataType, column: &Column, dialect: Dialect) -> DataType {
    match (dialect, &column.storage) {
        // Many short columns fit an InnoDB row only as `VARCHAR`.
        (Dialect::Mysql, Storage::Text { max_chars: Some(length @ 1..=MAX_COMPACT_VARCHAR_LENGTH), .. })
            if ty.is_text() =>
        {
            DataType::Varchar(*length)
        }
        (Dialect::Mysql | Dialect::Postgres, _) => ty,
    }
}

/// Reads a column whose values will be stored through text in a database of `target_dialect`, if any.
pub fn read_for_transfer<'g>(
    graph: &'g ExpressionGraph,
    column: &Column,
    declared: DataType,
    target_dialect: Option<Dialect>,
) -> FallibleTerm<'g> {
    let mut value = source::read_column(graph, column, declared);
    if declared == DataType::Json && target_dialect == Some(Dialect::Mysql) {
        value.failures.push((is_changed_by_json_round_trip(value.term), Cause::DoesNotFit));
    }
    value
}

/// The group number and the key hash.
pub fn lower_incremental_columns<'g>(
    graph: &'g ExpressionGraph,
    (table, target_dialect): (&BoundTable, Dialect),
    (validated_columns, on_misfit): (&[ValidatedColumn], OnFailure),
    group_key: &GroupKey,
    contract: &Contract,
) -> Result<[ExportedColumn<'g>; 2]> {
    let (loses_nul, mut columns) = (graph.dialect.can_store_nul() && !target_dialect.can_store_nul(), Columns::new());
    for ((field, column), validated) in table.columns.iter().zip(validated_columns) {
        // The group key sees the value that validation will leave. A NULL stays NULL under every policy.
        let constraints = validated.constraints.iter().filter(|constraint| **constraint != Constraint::NotNull);
        let mut value = read_for_transfer(graph, column, field.ty, Some(target_dialect));
        value.failures.extend(lower_constraints(constraints, value.term, column, &Columns::new())?);
        value.failures.extend((field.ty.is_text() && loses_nul).then(|| (has_nul(value.term), Cause::DoesNotFit)));
        columns.insert(field.name.clone(), discard_failures(&value, on_misfit));
    }
    let columns = &columns;
    let key = lower_group_key(graph, group_key, columns.clone())?;
    let group_number = build_group_number(graph, &key);
    let source_columns = group_key.list_source_columns();
    // Source values are faster to hash, but the hash is stored, and would reveal a masked value.
    let is_masked = |name: &&Name| contract.masked.contains(&(table.dataset.clone(), (*name).clone()));
    let hashed_values = if source_columns.iter().any(is_masked) {
        key
    } else {
        let fields = table.columns.iter().map(|(field, _)| field).filter(|field| source_columns.contains(&field.name));
        fields
            .map(|field| Ok((get_column(columns, &field.name)?.term, field.ty.without_length())))
            .collect::<Result<_>>()?
    };
    let texts = hashed_values.into_iter().map(|(value, ty)| to_wire_text(value, ty)).collect();
    // With the cursor in the hash, the checksum shows an update that committed later than the lookback.
    let cursor = match contract.get_incremental() {
        Some(Incremental::Cursor { column, .. }) => Some((get_column(columns, &column.name)?.term, column.ty)),
        Some(Incremental::Changes) | None => None,
    };
    Ok([
        (group_number, stage::get_source_group_column(), DataType::Bigint),
        (graph.lowering.hash_key(graph, texts, cursor), stage::get_key_hash_column(), DataType::Bigint),
    ])
}

/// Like [`source::to_source_row_value`], with `misfit` in place of a value that was not imported.
fn to_source_row_value_or_misfit<'g>(received: Term<'g>, misfit: Term<'g>, ty: DataType) -> Term<'g> {
    if ty == DataType::Boolean {
        return misfit.coalesce(cast_to_text(received, ty)).cast(DataType::Json);
    }
    if !ty.is_integer() && ty != DataType::Double {
        return misfit.coalesce(cast_to_text(received, ty));
    }
    // A stored number has no character that JSON escapes.
    let quote = received.graph.text("\"");
    let quoted_misfit = received.graph.concat([quote, misfit, quote]).cast(DataType::Json);
    quoted_misfit.coalesce(received.get_dialect().to_json_number(received))
}

/// MySQL parses each number in JSON text as a double, and not always as the nearest one.
fn is_changed_by_json_round_trip(json: Term) -> Term {
    let reparsed = json.convert(DataType::Text).cast(DataType::Json);
    let [text, reparsed_text] = [json, reparsed].map(|json| json.convert(DataType::Text));
    let trim_zeros =
        |text| json.get_dialect().replace_matches(text, "([.][0-9]*?)0+(?![0-9])", &Replacement::join_groups(1, ' '));
    // Comparing text alone would distinguish 19.90 from 19.9, and comparing JSON alone a date from its text.
    text.not_eq(reparsed_text)
        .and(reparsed.not_eq(json).and(trim_zeros(text).not_eq(trim_zeros(reparsed_text))).mark_cold())
}

fn has_nul(text: Term) -> Term {
    text.cast(DataType::Binary).call(Position, (text.graph.text("\0").cast(DataType::Binary),)).gt(0)
}

/// The value in a row that continues. The group of a row that fails only has to be deterministic.
fn discard_failures<'g>(value: &FallibleTerm<'g>, policy: OnFailure) -> FallibleTerm<'g> {
    FallibleTerm::from(match policy {
        OnFailure::Warn => value.null_on_failure(),
        OnFailure::Fail | OnFailure::Reject | OnFailure::Quarantine => value.term,
    })
}

fn lower_group_key<'g>(
    graph: &'g ExpressionGraph,
    group_key: &GroupKey,
    mut columns: Columns<'g>,
) -> Result<Vec<(Term<'g>, DataType)>> {
    for (name, expression, policy) in &group_key.assignments {
        columns.insert(name.clone(), discard_failures(&lower_expression(graph, expression, &columns)?, *policy));
    }
    group_key.by.iter().map(|(name, ty)| Ok((get_column(&columns, name)?.term, *ty))).collect()
}

/// Groups whose numbers collide are recomputed together, which costs time and changes no result.
fn build_group_number<'g>(graph: &'g ExpressionGraph, key: &[(Term<'g>, DataType)]) -> Term<'g> {
    match key {
        [(value, ty)] if ty.is_integer() => value.coalesce(0).cast(DataType::Bigint),
        _ => {
            let parts = key.iter().flat_map(|(value, ty)| [cast_to_text(*value, *ty).coalesce(""), graph.literal("|")]);
            graph.lowering.hash_group(graph.concat(parts))
        }
    }
}

/// Text that either engine parses as the same value.
fn to_wire_text(value: Term, ty: DataType) -> Term {
    match ty {
        DataType::Boolean => cast_boolean_to_integer(value).convert(DataType::Text),
        DataType::Timestamptz => value.cast(DataType::Timestamp).convert(DataType::Text),
        DataType::Date | DataType::Time | DataType::Timestamp => value.convert(DataType::Text),
        _ => cast_to_text(value, ty),
    }
}
