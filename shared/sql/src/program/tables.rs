//! The temporary tables of a run.

use rulebound_core::Dialect;
use rulebound_plan::{StageIndex, documents::StageColumn};

use super::{Purpose, Statement};
use crate::{
    stage,
    syntax::{ColumnDefinition, LoadedTable, get_syntax},
};

/// The distinct partitions of the result, for `partition: {by}`.
pub(super) const PARTITIONS_TABLE: &str = "rb_partitions";
/// The keys of the target rows to delete.
pub(super) const REMOVED_TABLE: &str = "rb_removed";
/// The rows to insert or update. Without a key, the digests of the rows to delete and insert.
pub(super) const CHANGES_TABLE: &str = "rb_changes";

/// The fingerprints of the quarantined rows that a parameter filtered out of a stage.
pub(super) fn get_unevaluated_table(stage: StageIndex) -> String {
    format!("rb_unevaluated_{stage}")
}

/// Lists every temporary table that a plan with `stage_count` stages may create.
pub fn list_temporary_tables(stage_count: usize) -> Vec<String> {
    // `arrow` has one more, for the result.
    (0..=stage_count)
        .map(StageIndex::from_usize)
        .flat_map(|index| [stage::get_table_name(index), get_unevaluated_table(index)])
        .chain([PARTITIONS_TABLE, REMOVED_TABLE, CHANGES_TABLE].map(String::from))
        .collect()
}

/// Omits the columns whose type the database infers.
pub(super) fn list_column_definitions(dialect: Dialect, columns: &[StageColumn]) -> Vec<ColumnDefinition> {
    columns.iter().filter_map(|column| Some((dialect.quote_identifier(&column.name), column.ty?))).collect()
}

pub(super) fn build_create_empty_stage(dialect: Dialect, index: StageIndex, columns: &[StageColumn]) -> Statement {
    let (table, columns) = (stage::get_table_name(index), list_column_definitions(dialect, columns));
    let text = get_syntax(dialect).build_create_empty_table(&table, &columns, LoadedTable::Stage);
    Statement::from_text(Purpose::CreateStage(index), text)
}

/// Creates the temporary table that replaces an input in a flow's test.
pub fn build_create_fixture_table(dialect: Dialect, table: &str, columns: &[StageColumn]) -> String {
    get_syntax(dialect).build_create_empty_table(table, &list_column_definitions(dialect, columns), LoadedTable::Plain)
}
