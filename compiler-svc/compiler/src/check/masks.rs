//! Rejects quality checks whose value would reveal a column that feeds a mask. Every viewer sees those values.

use rulebound_core::names::{Label, Name};
use rulebound_plan::{
    documents::{MaskAnalysis, RuleVersion},
    logical::{AggregateFunction, ExpressionKind, Metric, Operation, TypedExpression},
};

use super::typed::{CheckedRule, RuleBody};
use crate::diagnostics::{Problem, Problems, Span};

/// A column whose values, and not only their number, reach the value of a check.
pub struct MeasuredColumn {
    check: String,
    dataset: Label,
    column: Name,
    span: Span,
}

pub fn list_measured_columns(rule: &CheckedRule, span: Span) -> Vec<MeasuredColumn> {
    let RuleBody::Check(checks) = &rule.body else { return Vec::new() };
    let mut measured = Vec::new();
    for (check, measurement) in checks {
        let columns = match &measurement.metric {
            Metric::Freshness(value) | Metric::Value(value) => list_uncounted_columns(value),
            Metric::RowCount | Metric::Violations(_) | Metric::Duplicates(_) | Metric::Orphans { .. } => continue,
        };
        measured.extend(columns.into_iter().map(|column| MeasuredColumn {
            check: check.name.clone(),
            dataset: rule.contract.source.name.clone(),
            column: column.clone(),
            span,
        }));
    }
    measured
}

fn list_uncounted_columns(value: &TypedExpression) -> Vec<&Name> {
    match &value.kind {
        ExpressionKind::Column(name) => vec![name],
        ExpressionKind::Call(
            Operation::Aggregate(
                AggregateFunction::Count | AggregateFunction::CountDistinct | AggregateFunction::CountIf,
            ),
            _,
        )
        | ExpressionKind::Constant(_)
        | ExpressionKind::Parameter(_) => Vec::new(),
        ExpressionKind::Call(_, operands) => operands.iter().flat_map(list_uncounted_columns).collect(),
    }
}

pub fn check_measured_columns(measured: &[MeasuredColumn], versions: &[RuleVersion], problems: &mut Problems) {
    let analysis = MaskAnalysis::new(versions, |dataset| Some(dataset.clone()));
    let Some(analysis) = problems.record_result(analysis.map_err(|error| Problem::new(error.message))) else { return };
    for MeasuredColumn { check, dataset, column, span } in measured {
        if analysis.is_hidden(dataset, column) {
            let message =
                format!("the value of check `{check}` would reveal `{column}` of `{dataset}`, which feeds a mask");
            problems.add(
                Problem::new(message)
                    .with_help("use `assert` or `count_if`, which report only a row count")
                    .with_span(*span),
            );
        }
    }
}
