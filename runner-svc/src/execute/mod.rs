//! Executes a verified plan in one session: as a run, a preview, a flow test or a preflight.
//!
//! A run is evaluated by a [`crate::backend`] and written by [`crate::commit`].

pub mod arguments;
mod flow_tests;
mod preflight;
mod preview;
mod run;
pub mod schemas;
pub mod sentinels;
pub mod target;

use arguments::RunArguments;
use arrow::array::RecordBatch;
pub use flow_tests::run_test;
use futures_util::stream::BoxStream;
pub use preflight::run_preflight;
pub use preview::run_preview;
use rulebound_arrow::{BatchStream, RunContext};
use rulebound_connectors::{Datasource, Row, Session, TransactionMode, add_privilege_context};
use rulebound_core::{Error, Result, ensure, names::format_names};
use rulebound_plan::{
    InputIndex,
    documents::{Backend, PlanBody},
};
use rulebound_sql::program::{BulkLoad, Privilege, Statement, TemporaryTable, UtcView, list_temporary_tables};
use rulebound_store::{Run, RunPhase};
pub use run::execute_plan;
use tokio::sync::watch;
use tracing::Instrument;

use crate::{
    datasources::Datasources,
    runner::Runner,
    verify::{VerifiedPlan, VerifiedRelation},
};

/// A plan with its arguments, and the session in which it runs.
pub struct Execution<'a> {
    pub datasources: &'a Datasources,
    /// The datasource of `session`, and of the plan's target.
    pub datasource: &'a Datasource,
    pub session: &'a mut Session,
    pub plan: &'a VerifiedPlan,
    pub arguments: &'a RunArguments,
    /// The threads and memory for what the runner evaluates itself.
    pub context: RunContext,
}

pub fn set_run_phase(progress: &watch::Sender<Run>, phase: RunPhase) {
    progress.send_if_modified(|run| std::mem::replace(&mut run.phase, phase) != phase);
}

/// The span omits the text, which may be long, and the parameters, which may be secret.
pub fn create_statement_span(statement: &Statement) -> tracing::Span {
    tracing::info_span!("statement", otel.name = statement.get_span_name(), otel.kind = "client")
}

/// Switches `session` to the server's time zone if input `index` is a view. Pushdown stays in UTC, because the rule's
/// own expressions are in the statement that reads the view.
pub async fn begin_input_read(session: &mut Session, plan: &VerifiedPlan, index: InputIndex) -> Result<()> {
    let input = plan.get_relations().get_input(index).zip(plan.get_contract().list_inputs().nth(index.as_usize()));
    match input.filter(|(input, _)| plan.backend == Backend::Arrow && input.snapshot.schema.view.is_some()) {
        Some((input, dataset)) => session.begin_view_read(UtcView::build(&input.snapshot, dataset)).await,
        None => Ok(()),
    }
}

/// Formats a count with its noun, as in `1 row` or `2 rows`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl<'a> Execution<'a> {
    pub fn new(
        runner: &'a Runner,
        datasource: &'a Datasource,
        session: &'a mut Session,
        plan: &'a VerifiedPlan,
        arguments: &'a RunArguments,
    ) -> Self {
        Self {
            datasources: &runner.datasources,
            datasource,
            session,
            plan,
            arguments,
            context: runner.engine.start_run(),
        }
    }

    async fn begin_transaction(&mut self) -> Result<()> {
        match &self.plan.body {
            PlanBody::Write(pipeline) => {
                self.begin_with_temporary_tables(list_temporary_tables(pipeline.stages.len())).await
            }
            // `arrow` reads each input with its own statement, and they must share a snapshot.
            PlanBody::Check(_)
                if self.plan.backend == Backend::Arrow && !self.plan.get_relations().lookups.is_empty() =>
            {
                self.session.begin(&self.datasource.config, TransactionMode::Snapshot).await?;
                for input in self.plan.get_relations().list_inputs().collect::<Vec<_>>() {
                    schemas::lock_before_snapshot(self.session, &input.binding.relation, None).await?;
                }
                Ok(())
            }
            PlanBody::Check(_) => self.session.begin(&self.datasource.config, TransactionMode::ReadOnly).await,
        }
    }

    /// Starts a transaction that may create `tables`, which are dropped when the session is released.
    async fn begin_with_temporary_tables(&mut self, tables: Vec<String>) -> Result<()> {
        let Datasource { connector, config, .. } = self.datasource;
        let begin = self.session.build_begin_sql(config, TransactionMode::ReadWrite).await?;
        let statements: Vec<String> =
            connector.build_use_temporary_schema_sql(config).into_iter().chain([begin]).collect();
        self.session.run_batch(&statements.join("; ")).await?;
        self.session.temporary_tables = tables;
        Ok(())
    }

    /// Every statement of the session passes through here, so a trial cannot write.
    fn bind_parameters(&self, statement: &Statement) -> Result<Vec<Option<String>>> {
        ensure!(
            !(self.plan.is_trial() && statement.is_persistent_write()),
            SqlRefused,
            "a preview or a test must not write"
        );
        self.arguments.bind_parameters(statement, None)
    }

    pub async fn query_rows(&mut self, statement: &Statement) -> Result<Vec<Row>> {
        let values = self.bind_parameters(statement)?;
        let rows =
            self.session.query(&statement.get_sql().text, &values).instrument(create_statement_span(statement)).await;
        rows.map_err(|error| self.add_privilege_context(statement, error))
    }

    pub async fn query_count(&mut self, statement: &Statement) -> Result<u64> {
        self.query_rows(statement).await?.iter().map(|row| row.parse_count(0)).sum()
    }

    /// Returns the number of affected rows.
    pub async fn execute_statement(&mut self, statement: &Statement) -> Result<u64> {
        let values = self.bind_parameters(statement)?;
        let row_count =
            self.session.execute(&statement.get_sql().text, &values).instrument(create_statement_span(statement)).await;
        row_count.map_err(|error| self.add_privilege_context(statement, error))
    }

    /// Returns the number of stored rows.
    pub async fn load_batches(&mut self, load: &BulkLoad, batches: BoxStream<'_, Result<RecordBatch>>) -> Result<u64> {
        self.bind_parameters(&load.statement)?;
        let row_count =
            self.session.load_batches(load, batches).instrument(create_statement_span(&load.statement)).await;
        row_count.map_err(|error| self.add_privilege_context(&load.statement, error))
    }

    pub async fn fill_temporary_table(&mut self, table: &TemporaryTable, batches: BatchStream) -> Result<()> {
        self.execute_statement(&table.create_table).await?;
        self.load_batches(&table.load, batches).await.map(drop)
    }

    /// Returns the total number of affected rows.
    pub async fn execute_statements(&mut self, statements: &[&Statement]) -> Result<u64> {
        let mut row_count = 0;
        for statement in statements {
            row_count += self.execute_statement(statement).await?;
        }
        Ok(row_count)
    }

    /// Returns 0 if `statement` is none.
    pub async fn execute_optional(&mut self, statement: Option<&Statement>) -> Result<u64> {
        self.execute_statements(statement.as_slice()).await
    }

    /// The SQL to run before and after reading the plan's inputs, if one in this datasource is a view.
    pub fn get_view_settings(&self) -> Option<[&'static str; 2]> {
        let is_local_view = |input: &VerifiedRelation| {
            input.binding.datasource == self.datasource.name && input.snapshot.schema.view.is_some()
        };
        self.datasource
            .connector
            .get_view_read_settings()
            .filter(|_| self.plan.get_relations().list_inputs().any(is_local_view))
    }

    /// Names the privilege that `statement` needs, if `error` is about a missing one.
    pub fn add_privilege_context(&self, statement: &Statement, error: Error) -> Error {
        let relations = self.plan.get_relations();
        let (inputs, target) = (relations.list_inputs().collect(), relations.target.iter().collect());
        let (privilege, tables): (&str, Vec<&VerifiedRelation>) = match statement.get_privilege() {
            Privilege::SelectInputs => ("SELECT", inputs),
            Privilege::CreateStages => ("the right to create temporary tables, and SELECT", inputs),
            Privilege::SelectQuarantine | Privilege::WriteQuarantine => {
                ("SELECT, INSERT and UPDATE", relations.quarantine.iter().collect())
            }
            Privilege::SelectTarget => ("SELECT", target),
            Privilege::DeleteTarget => ("DELETE", target),
            Privilege::UpdateTarget => ("UPDATE", target),
            Privilege::InsertTarget => ("INSERT", target),
        };
        add_privilege_context(format!(
            "{privilege} on {}",
            format_names(tables.iter().map(|table| &table.binding.relation))
        ))(error)
    }
}
