//! Fills the stages of a plan, and counts their outcomes.

use rulebound_connectors::Row;
use rulebound_core::Result;
use rulebound_plan::{StageIndex, documents::Id};
use rulebound_sql::program::{PushdownProgram, QueryProgram, StageFill, Statement};
use rulebound_store::Run;
use tokio::sync::watch;

use super::import::{SourceStage, import_input};
use crate::{
    backend::{
        FailedRowPolicy, PendingCheckpoint, ReadMode,
        counters::{OutcomeCount, RowCounters},
        incremental::{self, GROUPS_FEED_A_MASK},
    },
    execute::{Execution, target::WriteTarget},
};

/// On an error, `counters` has the stages that were filled before it. Returns the checkpoint of an incremental rule.
pub async fn fill_stages(
    execution: &mut Execution<'_>,
    (target, program): (&WriteTarget<'_>, &PushdownProgram),
    (read_mode, failed_row_policy): (ReadMode, FailedRowPolicy),
    counters: &mut RowCounters<'_>,
    progress: &watch::Sender<Run>,
) -> Result<Option<PendingCheckpoint>> {
    execution.session.redacts_errors = true;
    let has_lookups = !execution.plan.get_relations().lookups.is_empty();
    let settings = [
        execution.datasource.connector.get_lookup_join_settings().filter(|_| has_lookups),
        execution.get_view_settings(),
    ];
    for setting in settings {
        execution.session.run_optional_batch(setting.map(|[apply, _]| apply)).await?;
    }

    let (mut lookup_hashes, mut source_read) = (Vec::new(), None);
    for stage in program.list_stages_in_execution_order() {
        match &stage.fill {
            StageFill::Import(import) => {
                execution.execute_statement(&import.create_table).await?;
                import_input(execution, import).await?;
            }
            StageFill::Incremental(program) => {
                execution.execute_statement(&program.import.create_table).await?;
                if execution.arguments.masks.redaction.hides_group {
                    import_input(execution, &program.import).await?;
                    progress.send_modify(|run| run.full_because = GROUPS_FEED_A_MASK.into());
                    continue;
                }
                let (options, mut sink) = ((read_mode, Id::hash_json(&lookup_hashes)?), SourceStage(program));
                source_read = Some(
                    incremental::read_source(execution, target, (&program.program, &mut sink), options, progress)
                        .await?,
                );
            }
            StageFill::Query(query) => {
                run_stage_query(execution, (stage.index, query), failed_row_policy, counters, progress).await?;
                if let Some(hash_lookup) = &query.hash_lookup {
                    lookup_hashes.extend(execution.query_rows(hash_lookup).await?.iter().flat_map(Row::iter_values));
                }
            }
        }
    }
    counters.check_count_identity()?;
    // Only the limits on failed rows depend on the window.
    if !counters.list_failures().is_empty() {
        for (stage, statement) in &program.count_outside_window {
            counters.exclude_rows_outside_window(*stage, &query_outcome_counts(execution, statement).await?)?;
        }
    }

    for setting in settings {
        execution.session.run_optional_batch(setting.map(|[_, restore]| restore)).await?;
    }
    if let Some(row_count) = source_read.as_ref().and_then(|read| read.source_row_count) {
        counters.set_source_row_count(row_count)?;
    }
    Ok(source_read.map(|read| read.pending))
}

async fn run_stage_query(
    execution: &mut Execution<'_>,
    (stage, program): (StageIndex, &QueryProgram),
    failed_row_policy: FailedRowPolicy,
    counters: &mut RowCounters<'_>,
    progress: &watch::Sender<Run>,
) -> Result<()> {
    execution.execute_statement(&program.create_table).await?;
    if let Some(count_outcomes) = &program.count_outcomes {
        counters.add_stage(stage, &query_outcome_counts(execution, count_outcomes).await?)?;
        counters.publish_counts(failed_row_policy, progress)?;
    }
    match &program.count_duplicates {
        Some(count_duplicates) => counters.check_duplicate_keys(stage, execution.query_count(count_duplicates).await?),
        None => Ok(()),
    }
}

async fn query_outcome_counts(execution: &mut Execution<'_>, statement: &Statement) -> Result<Vec<OutcomeCount>> {
    let parse_row = |row: &Row| {
        let warning_counts =
            (2..row.iter_values().count()).map(|index| row.parse_count(index)).collect::<Result<_>>()?;
        Ok(OutcomeCount { code: row.parse_count(0)?, row_count: row.parse_count(1)?, warning_counts })
    };
    execution.query_rows(statement).await?.iter().map(parse_row).collect()
}
