//! Has a backend measure the checks of a quality rule, and compares the values with their bounds.

use bigdecimal::BigDecimal;
use rulebound_core::{Result, ensure};
use rulebound_plan::documents::{Bounds, Check, Threshold};
use rulebound_sql::program::CheckProgram;
use rulebound_store::{CheckResult, Counts, Run, Verdict};
use tokio::sync::watch;

use super::{arrow, pushdown};
use crate::{execute::Execution, verify::CheckRule};

pub struct CheckValues {
    /// Of the source.
    pub row_count: u64,
    /// One for each check.
    pub values: Vec<Option<String>>,
}

/// Measures the checks, publishes their verdicts to `progress`, and fails if any has failed.
pub async fn run_checks(
    execution: &mut Execution<'_>,
    rule: CheckRule<'_>,
    progress: &watch::Sender<Run>,
) -> Result<()> {
    execution.session.run_optional_batch(execution.get_view_settings().map(|[apply, _]| apply)).await?;
    execution.session.redacts_errors = true;
    let CheckValues { row_count, values } = match rule.program {
        CheckProgram::Arrow(program) => arrow::measure_checks(execution, program, progress).await?,
        CheckProgram::Pushdown(query) => pushdown::measure_checks(execution, query).await?,
    };
    // Parsing keeps anything but a number out of the results.
    let values = values.into_iter().map(|value| value?.parse().ok());
    let results: Vec<CheckResult> =
        rule.checks.iter().zip(values).map(|(check, value)| evaluate_check(check, value, row_count)).collect();
    let describe = |result: &CheckResult| {
        format!("`{}` ({})", result.name, if result.value.is_empty() { "no value" } else { &result.value })
    };
    let failures: Vec<String> =
        results.iter().filter(|result| result.verdict == Verdict::Failed).map(describe).collect();
    let counts = Counts { rows_in: row_count, rows_out: row_count, rows_unchanged: row_count, ..Counts::default() };
    progress.send_modify(|run| (run.counts, run.checks) = (Some(counts), results));
    ensure!(failures.is_empty(), CheckFailed, "the data failed {}", failures.join(", "));
    Ok(())
}

/// A check without a value violates every bound that it has.
fn evaluate_check(check: &Check, value: Option<BigDecimal>, row_count: u64) -> CheckResult {
    let violates_bound = |bound: &Option<Threshold>, is_beyond: fn(&BigDecimal, &BigDecimal) -> bool| {
        let bound = bound.as_ref().map(|bound| bound.resolve_for_row_count(row_count));
        bound.is_some_and(|bound| value.as_ref().is_none_or(|value| is_beyond(value, &bound)))
    };
    let violates_bounds = |Bounds { below, above }: &Bounds| {
        violates_bound(below, BigDecimal::lt) || violates_bound(above, BigDecimal::gt)
    };
    let verdict = if violates_bounds(&check.fail) {
        Verdict::Failed
    } else if violates_bounds(&check.warn) {
        Verdict::Warned
    } else {
        Verdict::Passed
    };
    CheckResult {
        name: check.name.clone(),
        kind: check.kind.clone(),
        verdict,
        value: value.as_ref().map(BigDecimal::to_plain_string).unwrap_or_default(),
    }
}
