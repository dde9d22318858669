//! Shows what a run would do. It fills temporary tables, and its transaction is never committed.

use rulebound_connectors::{Row, state::StateSchema};
use rulebound_core::{
    Reason, Result,
    value::{canonicalize_database_text, format_for_display},
};
use rulebound_plan::documents::{Dataset, TableSchema};
use rulebound_sql::program::{ChangeKind, build_select_failed_rows};
use rulebound_store::{CommitState, Counts, Run, RunState};
use tokio::sync::watch;

use super::{Execution, schemas::verify_local_schemas, target::WriteTarget};
use crate::{
    backend::{
        self, FailedRowPolicy,
        checks::run_checks,
        counters::{FailureCount, RowCounters},
        staged_diff::find_removed_rows,
    },
    commit::{self, foreign_keys, masks::MaskChange, thresholds::check_rejected_rows},
    masks::RunMasks,
    trial_results::{CellChange, Preview, Rejection, RowChange},
    verify::{VerifiedRule, WriteRule},
};

/// `sample_count` limits the rows shown for each failure and each kind of change.
pub async fn run_preview(mut execution: Execution<'_>, sample_count: u32) -> Result<Preview> {
    let plan = execution.plan;
    StateSchema(execution.datasource).verify_identity(execution.session, &plan.datasource).await?;
    execution.begin_transaction().await?;
    let target_schema = verify_local_schemas(&mut execution).await?;
    let (progress, mut preview) = (watch::Sender::new(Run::default()), Preview::default());
    let result = match plan.get_rule()? {
        VerifiedRule::Write(rule) => {
            preview_write(&mut execution, rule, target_schema.as_ref(), sample_count, &progress, &mut preview).await
        }
        VerifiedRule::Check(rule) => run_checks(&mut execution, rule, &progress).await,
    };
    let mut run =
        Run { deployment: plan.deployment.to_string(), rule: plan.rule.to_string(), ..progress.borrow().clone() };
    match result {
        Ok(()) => run.end(RunState::Succeeded, CommitState::NotCommitted),
        Err(error) if error.reason.is_data_failure() => {
            // The write counts show what the run would do once the failure is corrected.
            let counts = run.counts;
            run.fail(&error);
            run.counts = counts;
        }
        Err(error) => return Err(error),
    }
    Ok(Preview { run, ..preview })
}

async fn preview_write(
    execution: &mut Execution<'_>,
    rule: WriteRule<'_>,
    target_schema: Option<&TableSchema>,
    sample_count: u32,
    progress: &watch::Sender<Run>,
    preview: &mut Preview,
) -> Result<()> {
    let (target, mut counters) = (WriteTarget::new(rule, execution.arguments), RowCounters::new(rule.pipeline));
    let result = backend::fill_stages(execution, &target, FailedRowPolicy::Continue, &mut counters, progress).await;
    if result.as_ref().err().is_none_or(|error| error.reason.is_data_failure()) {
        preview.rejections = sample_rejections(execution, &counters, sample_count).await?;
        // A run would report its failed rows before a duplicate key.
        if result.is_err() {
            counters.check_failed_rows()?;
        }
    }
    result?;
    foreign_keys::check_cascades(execution, &target, target_schema).await?;
    let mask_change = MaskChange::detect(execution, &target).await?;
    let may_delete = find_removed_rows(execution, &target).await?;
    if may_delete.is_none() {
        // The samples read its temporary table even if the target is empty.
        execution.execute_optional(target.program.find_removed.as_ref()).await?;
    }
    let counts =
        sample_changes(execution, (&target, &mask_change), &counters, sample_count, &mut preview.changes).await?;
    progress.send_modify(|run| run.counts = Some(counts));
    counters.check_failed_rows()?;
    check_rejected_rows(&counters, rule.output)?;
    match may_delete {
        Some(may_delete) => {
            commit::check_target_limits(execution, &target, &counters, &mask_change, (may_delete, None)).await
        }
        None => Ok(()),
    }
}

async fn sample_rejections(
    execution: &mut Execution<'_>,
    counters: &RowCounters<'_>,
    sample_count: u32,
) -> Result<Vec<Rejection>> {
    let (dialect, redaction) = (execution.plan.datasource.dialect, &execution.arguments.masks.redaction);
    let mut rejections = Vec::new();
    for FailureCount { stage, code, outcome, row_count } in counters.list_failures() {
        let rows =
            execution.query_rows(&build_select_failed_rows(dialect, (stage, code), redaction, sample_count)).await?;
        rejections.push(Rejection {
            step: counters.get_step_name(outcome.step).into(),
            column: outcome.column.as_ref().map(ToString::to_string).unwrap_or_default(),
            cause: outcome.cause.to_string(),
            effect: outcome.effect.to_string(),
            rows: row_count,
            samples: rows.iter().map(|row| row.get_text(0).into()).collect(),
        });
    }
    Ok(rejections)
}

/// Returns the counts that the run would have.
async fn sample_changes(
    execution: &mut Execution<'_>,
    (target, mask_change): (&WriteTarget<'_>, &MaskChange),
    counters: &RowCounters<'_>,
    sample_count: u32,
    changes: &mut Vec<RowChange>,
) -> Result<Counts> {
    let (dataset, masks) = (&target.rule.output.dataset, &execution.arguments.masks);
    let mut counts = Counts { rows_quarantined: counters.count_quarantined_rows(), ..counters.get_totals() };
    for sample in target.writer.build_change_samples(sample_count) {
        let row_count = execution.query_count(&sample.count_rows).await?;
        match sample.kind {
            ChangeKind::Insert => counts.rows_inserted = row_count,
            ChangeKind::Update => counts.rows_updated = row_count,
            ChangeKind::Delete => counts.rows_deleted = row_count,
        }
        if row_count > 0 {
            let rows = execution.query_rows(&sample.select_rows).await?;
            changes.extend(rows.iter().map(|row| build_row_change(sample.kind, row, dataset, masks, mask_change)));
        }
    }
    // A preview takes no write lock, and each count has its own snapshot.
    counts.rows_unchanged =
        counts.rows_out.checked_sub(counts.rows_inserted + counts.rows_updated).ok_or_else(|| {
            Reason::Conflict
                .with_message(format!("another client changed rows of `{}` during the preview", target.relation))
        })?;
    Ok(counts)
}

fn build_row_change(
    kind: ChangeKind,
    row: &Row,
    dataset: &Dataset,
    masks: &RunMasks,
    mask_change: &MaskChange,
) -> RowChange {
    let cells = dataset.columns.iter().zip((0..).step_by(3)).map(|(field, offset)| {
        let [before, after] = [offset, offset + 1].map(|index| {
            row.get_optional_text(index)
                .map(|text| format_for_display(canonicalize_database_text(text, field.ty), field.ty))
        });
        let changed = row.get_optional_text(offset + 2).is_some();
        let is_hidden = masks.hidden_target_columns.contains(&field.name);
        // The target may still hold a value from before the mask.
        let is_masked = masks.record.contains_key(&field.name) || mask_change.columns.contains(&field.name);
        let hides_before = is_hidden || is_masked && before != after;
        let [before, after] = [(before, hides_before), (after, is_hidden)]
            .map(|(value, hides)| value.map(|value| if hides { "(masked)".into() } else { value }));
        CellChange { column: field.name.to_string(), before, after, changed }
    });
    RowChange { kind: kind.to_string(), cells: cells.collect() }
}
