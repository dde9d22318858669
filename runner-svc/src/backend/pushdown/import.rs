//! Streams an input into a stage through a separate session, from one snapshot of the input.

use async_trait::async_trait;
use rulebound_connectors::{
    Session,
    checkpoints::{CheckpointStore, Checksum, GroupChecksum, PageDirectory},
};
use rulebound_core::Result;
use rulebound_sql::{
    program::{ImportProgram, IncrementalImport, Statement},
    stage,
};
use tracing::Instrument;

use crate::{
    backend::{InputSession, incremental::SourceSink},
    execute::{Execution, create_statement_span},
};

/// Opens a session for the input, and loads all its rows into the empty stage.
pub async fn import_input(execution: &mut Execution<'_>, program: &ImportProgram) -> Result<()> {
    // The run's session is idle while the other waits for a lock.
    let idle_settings = execution.datasource.connector.get_idle_wait_settings();
    execution.session.run_optional_batch(idle_settings.as_ref().map(|[apply, _]| apply)).await?;
    let mut input_session = InputSession::open(execution, program.input).await?;
    load_all_rows(execution, &mut input_session.session, program).await?;
    input_session.session.release().await;
    execution.session.run_optional_batch(idle_settings.map(|[_, restore]| restore)).await
}

/// The stage must be empty.
async fn load_all_rows(execution: &mut Execution<'_>, source: &mut Session, program: &ImportProgram) -> Result<()> {
    let (datasource, stage_table) = (execution.datasource, stage::get_table_name(program.stage));
    let table = datasource.connector.prepare_bulk_load(execution.session, stage_table, &datasource.config).await?;
    load_rows(execution, source, (program, &table), &program.export, None).await
}

/// Appends the rows of `export` to `table`, which is the stage of `program` or its bulk load table.
async fn load_rows(
    execution: &mut Execution<'_>,
    source: &mut Session,
    (program, table): (&ImportProgram, &str),
    export: &Statement,
    since: Option<&str>,
) -> Result<()> {
    let values = execution.arguments.bind_parameters(export, since)?;
    let load = execution.session.bulk_load(table, &program.columns, source.stream(&export.get_sql().text, &values));
    load.instrument(create_statement_span(export))
        .await
        .map_err(|error| execution.add_privilege_context(export, error))?;
    source.connector.check_warnings(source).await
}

/// The first stage of an incremental rule.
pub struct SourceStage<'a>(pub &'a IncrementalImport);

#[async_trait]
impl SourceSink for SourceStage<'_> {
    async fn append_rows(
        &mut self,
        execution: &mut Execution<'_>,
        source: &mut Session,
        export: &Statement,
        since: &str,
    ) -> Result<()> {
        let import = &self.0.import;
        load_rows(execution, source, (import, &stage::get_table_name(import.stage)), export, Some(since)).await
    }

    async fn load_all_rows(&mut self, execution: &mut Execution<'_>, source: &mut Session) -> Result<()> {
        load_all_rows(execution, source, &self.0.import).await
    }

    async fn discard_rows(&mut self, execution: &mut Execution<'_>) -> Result<()> {
        execution
            .session
            .run_batch(&format!("DELETE FROM {}", stage::get_table_name(self.0.import.stage)))
            .await
            .map(drop)
    }

    async fn list_groups(
        &mut self,
        session: &mut Session,
        store: &CheckpointStore<'_>,
        limit: usize,
    ) -> Result<Vec<GroupChecksum>> {
        store.read_groups(session, &format!("{} LIMIT {limit}", store.build_staged_groups_query())).await
    }

    async fn save_all_groups(
        &mut self,
        session: &mut Session,
        store: &CheckpointStore<'_>,
    ) -> Result<(Checksum, PageDirectory)> {
        store.save_staged_groups(session).await?;
        Ok((store.read_staged_checksum(session).await?, PageDirectory::default()))
    }

    async fn find_highest_cursor(&mut self, execution: &mut Execution<'_>) -> Result<Option<String>> {
        let Some(statement) = &self.0.find_highest_cursor else { return Ok(None) };
        Ok(execution.query_rows(statement).await?.pop().and_then(|row| row.iter_values().next()?))
    }
}
