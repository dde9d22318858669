//! Tests a plan against the live database. Every statement is planned and authorized, and no row is read or written.

use rulebound_connectors::{
    add_privilege_context,
    checkpoints::CheckpointStore,
    state::{RequestIdentity, StateSchema},
};
use rulebound_core::{Result, names::Relation};
use rulebound_plan::{InputIndex, documents::Id};
use rulebound_sql::program::ListedStatement;

use super::{Execution, schemas::verify_local_schemas, target::WriteTarget};
use crate::{
    backend::{self, InputSession},
    commit::foreign_keys,
    verify::VerifiedRule,
};

pub async fn run_preflight(mut execution: Execution<'_>) -> Result<()> {
    let plan = execution.plan;
    backend::check_evaluable(&execution)?;
    StateSchema(execution.datasource).verify_identity(execution.session, &plan.datasource).await?;
    execution.begin_transaction().await?;
    let target_schema = verify_local_schemas(&mut execution).await?;
    if let VerifiedRule::Write(rule) = plan.get_rule()? {
        let target = WriteTarget::new(rule, execution.arguments);
        foreign_keys::check_cascades(&mut execution, &target, target_schema.as_ref()).await?;
        if rule.output.strategy.can_delete() {
            foreign_keys::require_visible_foreign_keys(&mut execution, rule.target).await?;
        }
    }
    // Planning may already inline the functions that a view, default or constraint calls.
    let view_settings = execution.datasource.connector.get_view_read_settings();
    execution.session.run_optional_batch(view_settings.map(|[apply, _]| apply)).await?;
    let statements = plan.list_statements();
    for batch in statements.chunk_by(|left, right| left.input == right.input) {
        match batch.first().and_then(|listed| listed.input) {
            Some(input) => dry_run_in_input_session(&execution, input, batch).await?,
            None => {
                for listed in batch {
                    execution.execute_statement(&listed.statement.to_dry_run()).await?;
                }
            }
        }
    }
    match plan.get_target() {
        Some(target) => check_state_privileges(&mut execution, &target.relation).await,
        None => Ok(()),
    }
}

async fn dry_run_in_input_session(
    execution: &Execution<'_>,
    input: InputIndex,
    statements: &[ListedStatement],
) -> Result<()> {
    let mut input_session = InputSession::open(execution, input).await?;
    for ListedStatement { statement, .. } in statements {
        let (dry_run, values) = (statement.to_dry_run(), execution.arguments.bind_parameters(statement, None)?);
        let result = input_session.session.query(&dry_run.get_sql().text, &values).await;
        result.map_err(|error| execution.add_privilege_context(statement, error))?;
    }
    input_session.session.release().await;
    Ok(())
}

async fn check_state_privileges(execution: &mut Execution<'_>, target: &Relation) -> Result<()> {
    let datasource = execution.datasource;
    CheckpointStore::for_target(datasource, target).check_privileges(execution.session).await?;
    let request = RequestIdentity { key: Id([0; 32]), arguments_hash: Id([0; 32]) };
    let insert =
        StateSchema(datasource).build_ledger_insert(execution.arguments.run_id, &execution.plan.deployment, request);
    let privilege = format!("INSERT on the tables of `{}`", datasource.config.state_schema);
    execution
        .session
        .execute(&format!("EXPLAIN {insert}"), &[None])
        .await
        .map(drop)
        .map_err(add_privilege_context(privilege))
}
