//! Locks the schemas of a plan's relations, and checks them for drift.

use rulebound_connectors::{Datasource, Session, TransactionMode, add_privilege_context};
use rulebound_core::{Error, Reason, Result, names::Relation};
use rulebound_plan::documents::{Access, TableSchema};

use super::Execution;
use crate::verify::{VerifiedRelation, drift};

/// Verifies the relations that the run's own session uses, and returns the live schema of the target.
pub async fn verify_local_schemas(execution: &mut Execution<'_>) -> Result<Option<TableSchema>> {
    let (datasource, relations) = (execution.datasource, execution.plan.get_relations());
    // An imported input is verified in the session that reads it.
    let source = Some(&relations.source).filter(|_| execution.plan.get_contract().get_incremental().is_none());
    let mut inputs: Vec<&VerifiedRelation> = source.into_iter().chain(&relations.lookups).collect();
    inputs.retain(|input| input.binding.datasource == datasource.name);
    for input in inputs {
        verify_schema(datasource, execution.session, input).await?;
    }
    let Some(target) = &relations.target else { return Ok(None) };
    let target_schema = verify_schema(datasource, execution.session, target).await?;
    if let Some(quarantine) = &relations.quarantine {
        verify_schema(datasource, execution.session, quarantine).await?;
    }
    Ok(Some(target_schema))
}

/// Locks the schema first, so that no DDL can change it before the transaction ends. Returns the live schema.
pub async fn verify_schema(
    datasource: &Datasource,
    session: &mut Session,
    relation: &VerifiedRelation,
) -> Result<TableSchema> {
    let VerifiedRelation { binding, snapshot, dataset } = relation;
    let mode = match binding.access {
        Access::Read => TransactionMode::ReadOnly,
        Access::Write(_) | Access::Quarantine => TransactionMode::ReadWrite,
    };
    lock_schema(session, &binding.relation, mode, None).await?;
    let live = datasource.read_locked_schema(session, &binding.relation).await?;
    let live = live.ok_or_else(|| build_missing_relation_error(&binding.relation))?;
    drift::check_drift(binding.access, snapshot, dataset.as_ref(), &live).map(|()| live)
}

/// Locks a schema before any query takes the transaction's snapshot, and then sends `next_sql`.
///
/// PostgreSQL cannot lock a materialized view, a foreign table or a table with only column privileges by name. The query
/// that verifies the schema then takes the lock.
pub async fn lock_before_snapshot(session: &mut Session, relation: &Relation, next_sql: Option<&str>) -> Result<()> {
    session.run_batch("SAVEPOINT before_lock").await?;
    match lock_schema(session, relation, TransactionMode::Snapshot, next_sql).await {
        Err(error) if matches!(error.reason, Reason::DatabaseError | Reason::MissingPrivilege) => session
            .run_batch(&format!("ROLLBACK TO SAVEPOINT before_lock; {}", next_sql.unwrap_or_default()))
            .await
            .map(drop),
        result => result,
    }
}

/// Sends `next_sql` in the same round trip.
async fn lock_schema(
    session: &mut Session,
    relation: &Relation,
    mode: TransactionMode,
    next_sql: Option<&str>,
) -> Result<()> {
    let privilege = if mode == TransactionMode::ReadWrite { "SELECT, INSERT and UPDATE" } else { "SELECT" };
    let lock_sql = session.connector.build_schema_lock_sql(relation, mode);
    let statements: Vec<&str> = [&*lock_sql].into_iter().chain(next_sql).collect();
    session.run_batch(&statements.join("; ")).await.map(drop).map_err(|error| match error.reason {
        Reason::MissingRelation => build_missing_relation_error(relation),
        _ => add_privilege_context(format!("{privilege} on `{relation}`"))(error),
    })
}

fn build_missing_relation_error(relation: &Relation) -> Error {
    Reason::SchemaDrift.with_message(format!("`{relation}` no longer exists"))
}
