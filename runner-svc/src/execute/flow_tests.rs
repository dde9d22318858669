//! Runs one test of a flow: loads its rows into temporary tables, fills the stages from those, and compares the result.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fmt::Display,
};

use futures_util::{StreamExt, stream};
use rulebound_connectors::{Datasource, Row};
use rulebound_core::{
    Reason, Result, ensure,
    types::DataType,
    value::{canonicalize_database_text, format_for_display},
};
use rulebound_plan::documents::{Cause, Dataset, Field, PlanBody, StageColumn, Test, Values, get_fixture_relation};
use rulebound_sql::program::{ChangeKind, build_create_fixture_table, list_temporary_tables};
use rulebound_store::{Run, Verdict};
use tokio::sync::watch;

use super::{Execution, target::WriteTarget};
use crate::{
    backend::{self, FailedRowPolicy, checks::run_checks, counters::RowCounters},
    commit::thresholds::check_rejected_rows,
    trial_results::{CellChange, RowChange, TestResult},
    verify::{CheckRule, VerifiedRule, WriteRule},
};

pub async fn run_test(mut execution: Execution<'_>, test: &Test) -> Result<TestResult> {
    load_test_fixtures(&mut execution, test).await?;
    let mut result =
        TestResult { name: test.name.clone(), rule: execution.plan.rule.to_string(), ..TestResult::default() };
    let outcome = match execution.plan.get_rule()? {
        VerifiedRule::Write(rule) => test_write_rule(&mut execution, rule, test, &mut result).await,
        VerifiedRule::Check(rule) => test_check_rule(&mut execution, rule, test, &mut result).await,
    };
    result.problems.extend(match (outcome, &test.fails) {
        (Err(error), _) if !error.reason.is_data_failure() => return Err(error),
        (Err(error), expected) if expected.as_deref() != Some(error.reason.name()) => {
            Some(format!("the run fails with {}: {error}", error.reason.name()))
        }
        (Ok(()), Some(expected)) => Some(format!("the run does not fail with {expected}")),
        (Ok(()), None) | (Err(_), _) => None,
    });
    Ok(TestResult { passed: result.problems.is_empty() && result.changes.is_empty(), ..result })
}

async fn test_write_rule(
    execution: &mut Execution<'_>,
    rule: WriteRule<'_>,
    test: &Test,
    result: &mut TestResult,
) -> Result<()> {
    let (target, mut counters) = (WriteTarget::new(rule, execution.arguments), RowCounters::new(rule.pipeline));
    let progress = watch::Sender::new(Run::default());
    let outcome = backend::fill_stages(execution, &target, FailedRowPolicy::Abort, &mut counters, &progress).await;
    if let (Ok(()), Some(expected)) = (&outcome, &test.rows) {
        let actual = read_result_rows(execution, &target).await?;
        result.changes = diff_rows(&rule.output.dataset, &test.compared, expected, &actual);
    }
    if let Some(expected) = &test.reasons {
        result.problems.extend(diff_reasons(expected, rule, &counters)?);
    }
    outcome?;
    // A few rows that are meant to fail exceed any share, so the limit applies only in a test that expects it to.
    if test.fails.as_deref() == Some(Reason::TooManyRejected.name()) {
        check_rejected_rows(&counters, rule.output)
    } else {
        Ok(())
    }
}

async fn test_check_rule(
    execution: &mut Execution<'_>,
    rule: CheckRule<'_>,
    test: &Test,
    result: &mut TestResult,
) -> Result<()> {
    let progress = watch::Sender::new(Run::default());
    let outcome = run_checks(execution, rule, &progress).await;
    let verdicts =
        progress.borrow().checks.iter().map(|check| (check.name.clone(), check.verdict.to_string())).collect();
    result.problems.extend(describe_differences("check", &test.verdicts, &verdicts, &Verdict::Passed.to_string()));
    let unknown_names = test.verdicts.keys().filter(|name| !verdicts.contains_key(*name));
    result.problems.extend(unknown_names.map(|name| format!("the rule has no check `{name}`")));
    outcome.or_else(|error| if error.reason.is_data_failure() && test.fails.is_none() { Ok(()) } else { Err(error) })
}

/// Creates every relation that the plan reads, so that it cannot read a real one.
async fn load_test_fixtures(execution: &mut Execution<'_>, test: &Test) -> Result<()> {
    let (plan, Datasource { name, connector, config, .. }) = (execution.plan, execution.datasource);
    let stage_tables = match &plan.body {
        PlanBody::Write(pipeline) => list_temporary_tables(pipeline.stages.len()),
        PlanBody::Check(_) => Vec::new(),
    };
    execution.begin_with_temporary_tables(stage_tables).await.map_err(|error| match error.reason {
        Reason::MissingRelation => error.reason.with_message(format!(
            "tests need the database `{}` for their temporary tables: create it, or apply with `--create-tables`",
            config.state_schema
        )),
        _ => error,
    })?;
    let inputs: Vec<_> = plan.get_contract().list_inputs().zip(plan.get_relations().list_inputs()).collect();
    for (index, (dataset, input)) in inputs.into_iter().enumerate() {
        let fixture = get_fixture_relation(&connector.get_temporary_schema(config), index);
        let is_fixture = input.binding.relation == fixture && input.binding.datasource == *name;
        ensure!(is_fixture, SqlRefused, "a test would read `{}`", input.binding.relation);
        let build_column =
            |field: &Field| StageColumn { name: field.name.clone(), ty: Some(field.ty.without_length()) };
        let columns: Vec<StageColumn> = dataset.columns.iter().map(build_column).collect();
        execution.session.temporary_tables.push(fixture.name.to_string());
        execution
            .session
            .run_batch(&build_create_fixture_table(connector.get_dialect(), &fixture.name, &columns))
            .await?;
        let rows: Vec<_> =
            test.given.get(index).into_iter().flatten().map(|values| Ok(build_row(dataset, values))).collect();
        execution.session.bulk_load(&fixture.name, &columns, stream::iter(rows).boxed()).await?;
    }
    Ok(())
}

fn build_row(dataset: &Dataset, values: &Values) -> Row {
    let texts = dataset.columns.iter().zip(values).map(|(field, value)| {
        Ok::<_, Infallible>(match (field.ty, value.as_deref()) {
            (DataType::Boolean, Some(text)) => Some(if text == "true" { "1" } else { "0" }),
            (_, text) => text,
        })
    });
    let Ok(row) = Row::from_values(texts);
    row
}

async fn read_result_rows(execution: &mut Execution<'_>, target: &WriteTarget<'_>) -> Result<Vec<Values>> {
    let parse_row = |row: &Row| {
        let values = target.rule.output.dataset.columns.iter().zip(row.iter_values());
        values.map(|(field, text)| text.map(|text| canonicalize_database_text(&text, field.ty))).collect()
    };
    Ok(execution.query_rows(&target.writer.build_select_result()).await?.iter().map(parse_row).collect())
}

/// The warnings of a step count only if `expected` names the step.
fn diff_reasons(expected: &BTreeMap<String, u32>, rule: WriteRule, counters: &RowCounters) -> Result<Vec<String>> {
    let failures =
        counters.list_failures().into_iter().map(|failure| (failure.outcome.reason.clone(), failure.row_count));
    let warnings = counters.list_step_counts()?.into_iter().map(|step| (step.name, step.rows_warned));
    let mut actual: BTreeMap<String, u64> = BTreeMap::new();
    for (reason, row_count) in failures.chain(warnings.filter(|(step, _)| expected.contains_key(step))) {
        *actual.entry(reason).or_default() += row_count;
    }
    let is_known = |name: &str| {
        Cause::ALL.iter().any(|cause| cause.as_str() == name)
            || rule.pipeline.steps.iter().any(|step| step.name == name)
    };
    let unknown_names = expected.keys().filter(|name| !is_known(name) && !actual.contains_key(*name));
    let problems = unknown_names.map(|name| format!("`{name}` is neither a step's name nor a cause"));
    let expected = expected.iter().map(|(reason, row_count)| (reason.clone(), u64::from(*row_count))).collect();
    Ok(problems.chain(describe_differences("reason", &expected, &actual, &0)).collect())
}

/// A name that one map lacks has `default` there.
fn describe_differences<T: PartialEq + Display>(
    noun: &str,
    expected: &BTreeMap<String, T>,
    actual: &BTreeMap<String, T>,
    default: &T,
) -> Vec<String> {
    let describe = |name: &String| {
        let [expected, actual] = [expected, actual].map(|values| values.get(name).unwrap_or(default));
        (expected != actual).then(|| format!("{noun} `{name}`: expected {expected}, got {actual}"))
    };
    BTreeSet::from_iter(expected.keys().chain(actual.keys())).into_iter().filter_map(describe).collect()
}

/// Compares multisets of rows. A missing and an unexpected row with equal keys are reported as one update.
fn diff_rows(target: &Dataset, compared_columns: &[usize], expected: &[Values], actual: &[Values]) -> Vec<RowChange> {
    let project = |row: &Values, columns: &[usize]| -> Values {
        columns.iter().map(|index| row.get(*index).cloned().flatten()).collect()
    };
    let key_columns = target.key.iter().filter_map(|name| target.find_column_index(name));
    let key_columns: Vec<usize> = key_columns.filter(|index| compared_columns.contains(index)).collect();
    let mut net_copies: BTreeMap<(Values, Values), (i64, &Values)> = BTreeMap::new();
    for (row, copies) in expected.iter().map(|row| (row, -1)).chain(actual.iter().map(|row| (row, 1))) {
        net_copies.entry((project(row, &key_columns), project(row, compared_columns))).or_insert((0, row)).0 += copies;
    }
    let mut rows_by_key: BTreeMap<Values, (Vec<&Values>, Vec<&Values>)> = BTreeMap::new();
    for ((key, _), (copies, row)) in net_copies {
        let (missing, unexpected) = rows_by_key.entry(key).or_default();
        missing.extend((copies..0).map(|_| row));
        unexpected.extend((0..copies).map(|_| row));
    }
    let mut changes = Vec::new();
    for (missing, unexpected) in rows_by_key.into_values() {
        for pair in (0..missing.len().max(unexpected.len())).map(|index| [missing.get(index), unexpected.get(index)]) {
            let kind = match pair {
                [Some(_), Some(_)] => ChangeKind::Update,
                [Some(_), None] => ChangeKind::Delete,
                [None, _] => ChangeKind::Insert,
            };
            let cells = compared_columns.iter().filter_map(|index| {
                let field = target.columns.get(*index)?;
                let [before, after] = pair.map(|row| Some(format_for_display(row?.get(*index)?.clone()?, field.ty)));
                let changed = kind == ChangeKind::Update && before != after;
                Some(CellChange { column: field.name.to_string(), before, after, changed })
            });
            changes.push(RowChange { kind: kind.to_string(), cells: cells.collect() });
        }
    }
    changes
}
