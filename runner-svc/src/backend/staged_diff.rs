//! Has the database compare the rows of the result stage with the target, and collect the difference in temporary tables.

use rulebound_core::Result;

use super::ChangeSet;
use crate::execute::{Execution, target::WriteTarget};

/// Up to this many rows, the join method does not matter.
const MIN_ROWS_FOR_ORDERED_JOIN: u64 = 10_000;

/// What the database's planner does not know of the result stage.
#[derive(Clone, Copy)]
pub struct StagedRows {
    pub row_count: u64,
    /// Whether most of them are about to be written.
    pub are_changes: bool,
    /// By code point.
    pub is_in_key_order: bool,
}

/// The stage must have the whole result.
pub async fn compute_change_set(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    staged_rows: StagedRows,
) -> Result<ChangeSet> {
    Ok(match find_removed_rows(execution, target).await? {
        None => ChangeSet::InsertAll { row_count: staged_rows.row_count },
        Some(may_delete) => {
            ChangeSet::Diff { changed_row_count: find_changed_rows(execution, target, staged_rows).await?, may_delete }
        }
    })
}

/// Returns the number of staged rows to insert or update. None for a target without a key.
pub async fn find_changed_rows(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    staged_rows: StagedRows,
) -> Result<Option<u64>> {
    let Some(find_changes) = &target.program.find_changes else { return Ok(None) };
    let (connector, dataset) = (execution.datasource.connector, &target.rule.output.dataset);
    // Text would be sorted again, under the target's collation.
    let has_text_key = dataset.columns.iter().any(|field| field.ty.is_text() && dataset.key.contains(&field.name));
    let join_settings = match staged_rows {
        StagedRows { are_changes: true, .. } => connector.get_change_join_settings(),
        StagedRows { row_count, is_in_key_order, .. } => connector
            .get_ordered_join_settings()
            .filter(|_| row_count > MIN_ROWS_FOR_ORDERED_JOIN && is_in_key_order && !has_text_key),
    };
    execution.session.run_optional_batch(join_settings.map(|[apply, _]| apply)).await?;
    let row_count = execution.execute_statement(find_changes).await?;
    execution.session.run_optional_batch(join_settings.map(|[_, restore]| restore)).await?;
    Ok(Some(row_count))
}

/// Returns none if the target is empty, and otherwise whether it may have rows to delete.
pub async fn find_removed_rows(execution: &mut Execution<'_>, target: &WriteTarget<'_>) -> Result<Option<bool>> {
    let program = &target.program;
    let is_target_empty = execution.query_count(&program.probe_target).await? == 0;
    execution.execute_optional(program.find_partitions.as_ref()).await?;
    if is_target_empty {
        return Ok(None);
    }
    let removed_count = execution.execute_optional(program.find_removed.as_ref()).await?;
    Ok(Some(removed_count > 0 || !program.delete_null_keys.is_empty()))
}
