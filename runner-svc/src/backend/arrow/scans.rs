//! Feeds the batches of a scan to a task on the evaluation threads.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_arrow::{RunContext, ScanStream, Task};
use rulebound_connectors::Session;
use rulebound_core::{Reason, Result};
use rulebound_kernels::ScannedBatch;
use rulebound_plan::InputIndex;
use rulebound_sql::program::{ArrowProgram, InputProgram, Scan};
use rulebound_store::Run;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tracing::Instrument;

use crate::{
    backend::InputSession,
    execute::{Execution, begin_input_read, create_statement_span},
    verify::VerifiedPlan,
};

const QUEUED_BATCHES: usize = 4;
/// Well within the idle timeouts of servers, poolers and firewalls.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// A task that consumes batches.
pub struct BatchSink<T> {
    sender: mpsc::Sender<ScannedBatch>,
    task: Task<T>,
}

impl<T: Send + 'static> BatchSink<T> {
    pub fn start<Work>(context: &RunContext, consume: impl FnOnce(ScanStream) -> Work) -> Result<Self>
    where
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::channel(QUEUED_BATCHES);
        let batches = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).boxed();
        Ok(Self { sender, task: context.spawn_task(consume(batches))? })
    }

    /// `prepare_batch` sees each batch first.
    pub async fn append_scan(
        &mut self,
        session: &mut Session,
        (scan, values): (&Scan, &[Option<String>]),
        mut prepare_batch: impl FnMut(&mut ScannedBatch) -> Result<()>,
    ) -> Result<()> {
        let read = async {
            let mut batches = session.scan(scan, values);
            while let Some(mut batch) = batches.try_next().await? {
                prepare_batch(&mut batch)?;
                if self.sender.send(batch).await.is_err() {
                    (&mut self.task).await?;
                    return Err(Reason::Internal.with_message("an evaluation ended before its input"));
                }
            }
            Ok(())
        };
        read.instrument(create_statement_span(&scan.statement)).await?;
        if scan.may_warn { session.connector.check_warnings(session).await } else { Ok(()) }
    }

    /// Like [`Self::append_scan`], in a session that has the default settings.
    pub async fn append_scan_with_settings(
        &mut self,
        session: &mut Session,
        scan: (&Scan, &[Option<String>]),
        prepare_batch: impl FnMut(&mut ScannedBatch) -> Result<()>,
    ) -> Result<()> {
        let settings = session.connector.get_scan_settings();
        session.run_optional_batch(settings.as_ref().map(|[apply, _]| apply)).await?;
        self.append_scan(session, scan, prepare_batch).await?;
        session.run_optional_batch(settings.map(|[_, restore]| restore)).await
    }

    /// Appends all rows of an input. `inspect_batch` sees each batch first.
    pub async fn append_input(
        &mut self,
        execution: &mut Execution<'_>,
        input: &InputProgram,
        progress: &watch::Sender<Run>,
        mut inspect_batch: impl FnMut(&mut ScannedBatch),
    ) -> Result<()> {
        let (statement, connector) = (&input.scan.statement, execution.datasource.connector);
        let values = execution.arguments.bind_parameters(statement, None)?;
        let prepare_batch = |batch: &mut ScannedBatch| {
            report_rows_read(progress, batch);
            inspect_batch(batch);
            Ok(())
        };
        let result = if input.has_own_session {
            let idle_settings = connector.get_idle_wait_settings();
            execution.session.run_optional_batch(idle_settings.as_ref().map(|[apply, _]| apply)).await?;
            let mut input_session = InputSession::open(execution, input.index).await?;
            report_estimate(&mut input_session.session, execution.plan, input.index, progress).await?;
            let result =
                self.append_scan_with_settings(&mut input_session.session, (&input.scan, &values), prepare_batch).await;
            if result.is_ok() {
                input_session.session.release().await;
                execution.session.run_optional_batch(idle_settings.map(|[_, restore]| restore)).await?;
            }
            result
        } else {
            report_estimate(execution.session, execution.plan, input.index, progress).await?;
            begin_input_read(execution.session, execution.plan, input.index).await?;
            match self.append_scan_with_settings(execution.session, (&input.scan, &values), prepare_batch).await {
                Ok(()) => execution.session.end_view_read().await,
                Err(error) => Err(error),
            }
        };
        result.map_err(|error| execution.add_privilege_context(statement, error))
    }

    pub fn end_input(self) -> Task<T> {
        self.task
    }
}

pub fn report_rows_read(progress: &watch::Sender<Run>, batch: &ScannedBatch) {
    progress.send_modify(|run| run.rows_read += batch.row_count as u64);
}

/// Publishes the database's estimate of an input's rows. A view has none: planning it could run its subqueries.
pub async fn report_estimate(
    session: &mut Session,
    plan: &VerifiedPlan,
    index: InputIndex,
    progress: &watch::Sender<Run>,
) -> Result<()> {
    let input = plan.get_relations().get_input(index);
    let Some(input) = input.filter(|input| input.snapshot.schema.view.is_none()) else { return Ok(()) };
    let row_count = session.connector.estimate_row_count(session, &input.binding.relation).await?;
    progress.send_modify(|run| run.rows_estimated = run.rows_read.saturating_add(row_count));
    Ok(())
}

pub fn find_input(program: &ArrowProgram, index: InputIndex) -> Result<&InputProgram> {
    program
        .inputs
        .get(index.as_usize())
        .ok_or_else(|| Reason::SqlRefused.with_message(format!("the plan does not scan input {index}")))
}

/// Keeps the run's session from being closed as idle.
pub async fn wait_for_task<T>(session: &mut Session, mut task: Task<T>) -> Result<T> {
    loop {
        match timeout(KEEPALIVE_INTERVAL, &mut task).await {
            Ok(result) => return result,
            Err(_) => session.run_batch("SELECT 1").await?,
        };
    }
}
