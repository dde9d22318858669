//! Backends evaluate a rule, and write neither its target nor its quarantine. [`crate::commit`] applies their result.
//!
//! They leave rows in temporary tables of the run's session, under the names and layouts of [`rulebound_sql::program`].
//! Only [`BulkChanges`] stay in the runner.

mod arrow;
pub mod checks;
pub mod counters;
mod incremental;
mod input_session;
mod pushdown;
pub mod staged_diff;

use std::collections::BTreeSet;

use counters::RowCounters;
pub use input_session::InputSession;
use rulebound_arrow::BatchStream;
use rulebound_connectors::checkpoints::Checkpoint;
use rulebound_core::Result;
use rulebound_plan::{StageIndex, documents::Effect};
use rulebound_sql::program::{CheckProgram, EvaluationProgram, Statement};
use rulebound_store::Run;
use tokio::sync::watch;

use crate::{
    commit::foreign_keys::WriteOrder,
    execute::{Execution, target::WriteTarget},
    verify::VerifiedRule,
};

/// Evaluates a rule for a run, and compares its result with the target.
pub async fn evaluate_rule<'a>(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'a>,
    (read_mode, write_order): (ReadMode, WriteOrder),
    progress: &watch::Sender<Run>,
) -> Result<Evaluation<'a>> {
    execution.session.redacts_errors = true;
    match &target.rule.program.evaluation {
        EvaluationProgram::Arrow(program) => {
            arrow::evaluate_rule(execution, (target, program), (read_mode, write_order), progress).await
        }
        EvaluationProgram::Pushdown(program) => {
            pushdown::evaluate_rule(execution, (target, program), read_mode, progress).await
        }
    }
}

/// Evaluates a trial, and leaves its whole result and all its failed rows in the stages. On an error, `counters` has the
/// stages that were filled before it.
pub async fn fill_stages(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    failed_row_policy: FailedRowPolicy,
    counters: &mut RowCounters<'_>,
    progress: &watch::Sender<Run>,
) -> Result<()> {
    execution.session.redacts_errors = true;
    match &target.rule.program.evaluation {
        EvaluationProgram::Arrow(program) => {
            arrow::fill_stages(execution, (target, program), failed_row_policy, counters, progress).await
        }
        EvaluationProgram::Pushdown(program) => {
            let options = (ReadMode::Default, failed_row_policy);
            pushdown::fill_stages(execution, (target, program), options, counters, progress).await.map(drop)
        }
    }
}

/// Checks that the runner can evaluate its part of the plan, such as a mask that needs a secret.
pub fn check_evaluable(execution: &Execution<'_>) -> Result<()> {
    match execution.plan.get_rule()? {
        VerifiedRule::Write(rule) => match &rule.program.evaluation {
            EvaluationProgram::Arrow(program) => {
                arrow::build_rule_plan(execution, (rule, program), Vec::new()).map(drop)
            }
            EvaluationProgram::Pushdown(_) => Ok(()),
        },
        VerifiedRule::Check(rule) => match rule.program {
            CheckProgram::Arrow(_) => arrow::build_measure_plan(execution).map(drop),
            CheckProgram::Pushdown(_) => Ok(()),
        },
    }
}

/// What to do after a stage in which a row has failed a step with `on_failure: fail`.
#[derive(Clone, Copy, PartialEq)]
pub enum FailedRowPolicy {
    Abort,
    Continue,
}

/// The result of evaluating a rule that writes.
pub struct Evaluation<'a> {
    pub change_set: ChangeSet,
    /// None if the result stage has the whole result.
    pub bulk_changes: Option<BulkChanges>,
    pub counters: RowCounters<'a>,
    pub failed_rows: FailedRows,
    /// None unless the rule is incremental and may store a checkpoint.
    pub checkpoint: Option<PendingCheckpoint>,
}

/// How the rows of the result stage differ from the target.
#[derive(Clone, Copy)]
pub enum ChangeSet {
    /// The target is empty.
    InsertAll { row_count: u64 },
    /// The tables of `find_changes` and `find_removed` hold the difference.
    Diff {
        /// The rows to insert or update. It is unknown for a target without a key.
        changed_row_count: Option<u64>,
        may_delete: bool,
    },
}

impl ChangeSet {
    /// The number of rows that the insert and the update must affect together.
    pub fn get_expected_write_count(self) -> Option<u64> {
        match self {
            Self::InsertAll { row_count } => Some(row_count),
            Self::Diff { changed_row_count, .. } => changed_row_count,
        }
    }
}

/// The changes that the runner has found itself, in a target that has no trigger. The result stage then has only a sample
/// of the result, and the rows that may need an update.
pub struct BulkChanges {
    /// In key order. They go straight into the target.
    pub new_rows: BatchStream,
    pub new_row_count: u64,
    /// None if there are no rows to delete.
    pub removal: Option<ListedRemoval>,
}

/// The rows to delete, which are listed in a temporary table.
pub struct ListedRemoval {
    pub delete: Statement,
    pub row_count: u64,
    /// The target rows that the strategy may delete.
    pub scope_row_count: u64,
    /// For each partition that loses rows on balance, that loss and its stored rows.
    pub shrinking_partitions: Vec<(u64, u64)>,
}

/// Locates the failed rows, which are in the stages with their outcome and `source_row`.
pub struct FailedRows {
    /// The stages that have a row to quarantine.
    pub quarantine_stages: BTreeSet<StageIndex>,
    /// Whether they were read with their group numbers.
    pub has_groups: bool,
}

impl FailedRows {
    fn from_counters(counters: &RowCounters, checkpoint: Option<&PendingCheckpoint>) -> Self {
        let quarantined =
            counters.list_failures().into_iter().filter(|failure| failure.outcome.effect == Effect::Quarantine);
        Self { quarantine_stages: quarantined.map(|failure| failure.stage).collect(), has_groups: checkpoint.is_some() }
    }
}

/// The checkpoint to save once the target is written.
pub struct PendingCheckpoint {
    /// Its sentinels and `rejected_row_bound` do not include this run yet.
    pub checkpoint: Checkpoint,
    /// The groups that were read or found empty, in order. None if the run read the whole source.
    pub changed_groups: Option<Vec<i64>>,
}

/// How much of its source an incremental rule reads.
#[derive(Clone, Copy)]
pub enum ReadMode {
    /// Only the changed groups, if the checkpoint is valid.
    Default,
    /// Everything, for the reason that the run reports as `full_because`.
    Full(&'static str),
}
