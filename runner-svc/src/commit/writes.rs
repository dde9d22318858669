//! The deletes, updates and inserts of a target, and the read-back that verifies their effect.

use futures_util::{StreamExt, TryStreamExt};
use rulebound_connectors::ForeignKeyDirection;
use rulebound_core::{Reason, Result, ensure};
use rulebound_sql::program::{ReadBack, Statement, WriteProgram};
use rulebound_store::Run;
use tokio::sync::watch;

use super::foreign_keys::WriteOrder;
use crate::{
    backend::{BulkChanges, ChangeSet},
    execute::{Execution, format_count, target::WriteTarget},
};

#[derive(Default)]
pub struct WriteCounts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

/// The statements of a [`WriteProgram`] that one [`ChangeSet`] needs.
struct Writes<'a> {
    deletes: Vec<&'a Statement>,
    update: Option<&'a Statement>,
    insert: Option<&'a Statement>,
    read_back: Vec<&'a Statement>,
    /// None unless the target was compared by key.
    changed_row_count: Option<u64>,
}

impl<'a> Writes<'a> {
    fn select(program: &'a WriteProgram, change_set: ChangeSet) -> Self {
        let read_back = match (&program.read_back, change_set) {
            (ReadBack::WholeResult(statements), _) => statements.iter().collect(),
            (ReadBack::InsertedRows { after_insert_all, .. }, ChangeSet::InsertAll { .. }) => vec![after_insert_all],
            (ReadBack::InsertedRows { after_insert, .. }, ChangeSet::Diff { .. }) => vec![after_insert],
        };
        match change_set {
            ChangeSet::InsertAll { row_count } => {
                let insert = Some(&program.insert_all).filter(|_| row_count > 0);
                Self { deletes: Vec::new(), update: None, insert, read_back, changed_row_count: None }
            }
            ChangeSet::Diff { changed_row_count, may_delete } => {
                let has_changes = changed_row_count.map_or(may_delete, |row_count| row_count > 0);
                Self {
                    deletes: program.delete.iter().chain(&program.delete_null_keys).filter(|_| may_delete).collect(),
                    update: program.update.as_ref().filter(|_| has_changes),
                    insert: Some(&program.insert).filter(|_| has_changes),
                    read_back,
                    changed_row_count,
                }
            }
        }
    }
}

pub async fn write_target(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    change_set: ChangeSet,
    result_row_count: u64,
    order: WriteOrder,
) -> Result<WriteCounts> {
    let (connector, mut writes) = (execution.datasource.connector, Writes::select(&target.program, change_set));
    if writes.deletes.is_empty() && writes.insert.is_none() {
        return Ok(WriteCounts::default());
    }
    if !connector.may_alter_rows(execution.session, target.relation, result_row_count).await? {
        writes.read_back.clear();
    }
    execution.session.begin_target_writes(target.writer.writes_instants()).await?;
    match order {
        WriteOrder::DeletesFirst => write_deletes_first(execution, target, &writes).await,
        WriteOrder::DeletesFirstOrInsertsFirst => write_in_either_order(execution, target, &writes).await,
    }
}

/// Nothing is read back, because no trigger or foreign key action can alter the rows.
pub async fn write_bulk_changes(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    change_set: ChangeSet,
    BulkChanges { new_rows, new_row_count, removal }: BulkChanges,
    progress: &watch::Sender<Run>,
) -> Result<WriteCounts> {
    let deletes = removal.iter().map(|removal| &removal.delete).collect();
    let writes = Writes { deletes, read_back: Vec::new(), ..Writes::select(&target.program, change_set) };
    execution.session.begin_target_writes(target.writer.writes_instants()).await?;
    let mut counts = execute_deletes_first(execution, &writes).await?;
    progress.send_modify(|run| run.rows_written = counts.inserted + counts.updated);
    if new_row_count > 0 {
        let new_rows =
            new_rows.inspect_ok(|batch| progress.send_modify(|run| run.rows_written += batch.num_rows() as u64));
        counts.inserted += execution.load_batches(&target.writer.build_bulk_insert(), new_rows.boxed()).await?;
    }
    verify_written_rows(execution, target, &writes).await.map(|()| counts)
}

async fn write_in_either_order(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    writes: &Writes<'_>,
) -> Result<WriteCounts> {
    execution.session.run_batch("SAVEPOINT before_writes").await?;
    let first_error = match write_deletes_first(execution, target, writes).await {
        Err(error) if matches!(error.reason, Reason::TargetConstraint | Reason::TargetAlteredRows) => error,
        result => return result,
    };
    execution.session.run_batch("ROLLBACK TO SAVEPOINT before_writes").await?;
    // The read-back may have returned the session to UTC.
    execution.session.begin_target_writes(target.writer.writes_instants()).await?;
    tracing::debug!(error = %first_error, "repeating the writes to a target that references itself");
    write_inserts_first(execution, target, writes).await.map_err(|error| {
        // With its checks disabled, MySQL reports a cascade as a violated constraint.
        let is_same_cause = (first_error.reason, error.reason) == (Reason::TargetAlteredRows, Reason::TargetConstraint);
        if is_same_cause { first_error } else { error }
    })
}

async fn write_deletes_first(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    writes: &Writes<'_>,
) -> Result<WriteCounts> {
    let counts = execute_deletes_first(execution, writes).await?;
    verify_written_rows(execution, target, writes).await.map(|()| counts)
}

/// This order frees the values of other unique indexes before they are reused.
async fn execute_deletes_first(execution: &mut Execution<'_>, writes: &Writes<'_>) -> Result<WriteCounts> {
    let deleted = execution.execute_statements(&writes.deletes).await?;
    let updated = execution.execute_optional(writes.update).await?;
    let inserted =
        execution.execute_optional(writes.insert.filter(|_| writes.changed_row_count != Some(updated))).await?;
    Ok(WriteCounts { inserted, updated, deleted })
}

/// In this order a valid result satisfies a self-reference after each statement.
async fn write_inserts_first(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    writes: &Writes<'_>,
) -> Result<WriteCounts> {
    let mut counts = WriteCounts::default();
    // Without a key, the delete would also match the inserted rows.
    let has_key = writes.changed_row_count.is_some();
    if !has_key {
        counts.deleted = delete_referenced_rows(execution, target, writes).await?;
    }
    counts.inserted =
        execute_with_deferred_checks(execution, target, ForeignKeyDirection::Outgoing, writes.insert.as_slice())
            .await?;
    counts.updated = execution.execute_optional(writes.update).await?;
    if has_key {
        counts.deleted = delete_referenced_rows(execution, target, writes).await?;
    }
    verify_written_rows(execution, target, writes).await?;
    Ok(counts)
}

async fn delete_referenced_rows(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    writes: &Writes<'_>,
) -> Result<u64> {
    // MySQL runs no cascade while its checks are disabled.
    if target.rule.target.allow_cascade {
        return execution.execute_statements(&writes.deletes).await;
    }
    execute_with_deferred_checks(execution, target, ForeignKeyDirection::Incoming, &writes.deletes).await
}

/// Has foreign keys checked after `statements`, if they violate one when it is checked for each row.
async fn execute_with_deferred_checks(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    direction: ForeignKeyDirection,
    statements: &[&Statement],
) -> Result<u64> {
    let connector = execution.datasource.connector;
    let Some([disable_checks, enable_checks]) = connector.get_unchecked_foreign_key_settings() else {
        return execution.execute_statements(statements).await;
    };
    execution.session.run_batch("SAVEPOINT before_checked_write").await?;
    match execution.execute_statements(statements).await {
        Err(error) if error.reason == Reason::TargetConstraint => {}
        result => return result,
    }
    execution.session.run_batch("ROLLBACK TO SAVEPOINT before_checked_write").await?;
    connector.require_no_triggers(execution.session, target.relation, direction).await?;
    execution.session.run_batch(disable_checks).await?;
    let result = execution.execute_statements(statements).await;
    execution.session.run_batch(enable_checks).await?;
    let row_count = result?;
    connector.verify_foreign_keys(execution.session, target.relation, direction).await.map(|()| row_count)
}

async fn verify_written_rows(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    writes: &Writes<'_>,
) -> Result<()> {
    execution.session.end_target_writes().await?;
    for statement in &writes.read_back {
        let row_count = execution.query_count(statement).await?;
        ensure!(
            row_count == 0,
            TargetAlteredRows,
            "a trigger or foreign key of `{}` changed or dropped {}; nothing was written",
            target.relation,
            format_count(row_count, "row")
        );
    }
    Ok(())
}
