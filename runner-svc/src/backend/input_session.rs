//! The separate session in which an input is read, from one snapshot.

use rulebound_connectors::{
    Row, Session, TransactionMode,
    state::{StateSchema, build_read_lock_key},
};
use rulebound_core::{Reason, Result, bail};
use rulebound_plan::{InputIndex, documents::Incremental};
use rulebound_sql::program::Statement;
use tokio::sync::OwnedSemaphorePermit;
use tracing::Instrument;

use crate::execute::{
    Execution,
    arguments::RunArguments,
    begin_input_read, create_statement_span,
    schemas::{lock_before_snapshot, verify_schema},
};

/// A session that holds the schema lock of an input, and in which its schema has been verified.
pub struct InputSession {
    pub session: Session,
    _permit: Option<OwnedSemaphorePermit>,
}

impl InputSession {
    pub async fn open(execution: &Execution<'_>, index: InputIndex) -> Result<Self> {
        let input = execution.plan.get_relations().get_input(index);
        let input = input.ok_or_else(|| Reason::SqlRefused.with_message(format!("the plan has no input {index}")))?;
        let (relation, datasource) = (&input.binding.relation, execution.datasources.get(&input.binding.datasource)?);
        let permit = (datasource.name != execution.datasource.name).then(|| datasource.acquire_permit()).transpose()?;
        let incremental = execution.plan.get_contract().get_incremental().filter(|_| index == InputIndex::SOURCE);
        let mode = if incremental.is_some() { TransactionMode::Snapshot } else { TransactionMode::ReadOnly };
        let mut session = datasource.begin(mode).await?;
        // Another runner finds and terminates the session by this lock, so no other lock may be held without it.
        let lock_key = build_read_lock_key(execution.arguments.run_id, &datasource.name);
        if incremental.is_some() {
            let lock_sql = datasource.connector.build_advisory_lock_sql(lock_key, &datasource.config);
            lock_before_snapshot(&mut session, relation, Some(&lock_sql)).await?;
        } else {
            session.acquire_advisory_locks(&[lock_key], &datasource.config).await?;
        }
        StateSchema(&datasource).verify_identity(&mut session, &input.snapshot.datasource).await?;
        let live = verify_schema(&datasource, &mut session, input).await?;
        if let (Some(Incremental::Changes), Some(reason)) = (incremental, &live.unwritable_reason) {
            bail!(SchemaDrift, "`incremental: changes` can no longer follow `{relation}`: {reason}");
        }
        let view_settings = datasource.connector.get_view_read_settings().filter(|_| live.view.is_some());
        session.run_optional_batch(view_settings.map(|[apply, _]| apply)).await?;
        begin_input_read(&mut session, execution.plan, index).await?;
        session.redacts_errors = execution.session.redacts_errors;
        Ok(Self { session, _permit: permit })
    }
}

pub async fn query_one_row(source: &mut Session, statement: &Statement, arguments: &RunArguments) -> Result<Row> {
    let values = arguments.bind_parameters(statement, None)?;
    let mut rows =
        source.query(&statement.get_sql().text, &values).instrument(create_statement_span(statement)).await?;
    rows.pop().ok_or_else(|| {
        Reason::DatabaseError.with_message(format!("the statement to {} returned no row", statement.describe_purpose()))
    })
}
