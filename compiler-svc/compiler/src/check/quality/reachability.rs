//! Rejects a bound that no measurement can cross, since its check would always pass.

use bigdecimal::{BigDecimal, Zero};
use rulebound_plan::{
    documents::{Check, Threshold},
    logical::{ExpressionKind, Measurement, Metric, TypedExpression},
};

use super::value_range::{ValueRange, infer_range};
use crate::{
    check::typed::{LookupIndex, RuleBody},
    diagnostics::{Problem, Problems},
    parse::{Recovered, Spanned, syntax},
};

/// `freshness` ignores values more than a day ahead, and no date is more than 9,999 years old.
const AGE_SECONDS: [i64; 2] = [-86_400, 9_999 * 366 * 86_400];

/// Applies to new flows only: a stored rule version with such a bound must still compile.
pub fn reject_unreachable_bounds(
    declared: &[Spanned<Recovered<syntax::Check>>],
    work: &RuleBody,
    problems: &mut Problems,
) {
    // A check with another problem is missing from `checks`, which would misalign the two lists.
    let checks = match work {
        RuleBody::Check(checks) if checks.len() == declared.len() => checks,
        _ => return,
    };
    for ((check, measurement), declared) in checks.iter().zip(declared) {
        for problem in find_unreachable_bounds(check, measurement) {
            problems.add(problem.with_span(declared.span));
        }
    }
}

fn find_unreachable_bounds(check: &Check, measurement: &Measurement<LookupIndex>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (level, bounds) in [("warn", &check.warn), ("fail", &check.fail)] {
        for (direction, bound) in [("below", &bounds.below), ("above", &bounds.above)] {
            let Some(bound) = bound else { continue };
            let (ValueRange { min, max }, number, unit) = match bound {
                Threshold::Number(number) if matches!(measurement.metric, Metric::Freshness(_)) => {
                    (get_range(measurement), number, "s")
                }
                Threshold::Number(number) => (get_range(measurement), number, ""),
                Threshold::Percent(percent) => (get_share_range(measurement), percent, "%"),
            };
            let (is_unreachable, limit, extreme, opposite) = match direction {
                "below" => (*number <= min, &min, "least", "above"),
                _ => (*number >= max, &max, "most", "below"),
            };
            if !is_unreachable {
                continue;
            }
            let [number, limit] = [number, limit].map(|value| value.normalized().to_plain_string() + unit);
            let help = match bound {
                _ if min != max => format!("bounds are exclusive: set `{direction}` to a value {opposite} {limit}"),
                Threshold::Percent(_) if !min.is_zero() => {
                    "a share is of the source's own rows: write a row count such as `below: 1000`, or add `when`".into()
                }
                _ => "the result is the same for any rows: make the check's expressions depend on a column".into(),
            };
            let message = format!(
                "`{level}: {{{direction}: {number}}}` of `{}` can never be crossed: it measures at {extreme} {limit}",
                check.name
            );
            problems.push(Problem::new(message).with_help(help).with_highlight(level));
        }
    }
    problems
}

fn get_range(measurement: &Measurement<LookupIndex>) -> ValueRange {
    match &measurement.metric {
        Metric::Freshness(_) => ValueRange::new(AGE_SECONDS[0], AGE_SECONDS[1]),
        Metric::Value(expression) => infer_range(expression),
        _ if counts_no_rows(measurement) => ValueRange::new(0, 0),
        _ => ValueRange::new(0, i64::MAX),
    }
}

/// As a percentage of the source's rows.
fn get_share_range(measurement: &Measurement<LookupIndex>) -> ValueRange {
    let has_filter = measurement.when.as_ref().is_some_and(|condition| evaluate_constant(condition) != Some(true));
    let min = if matches!(measurement.metric, Metric::RowCount) && !has_filter { 100 } else { 0 };
    ValueRange::new(BigDecimal::from(min), if counts_no_rows(measurement) { 0 } else { 100 })
}

fn counts_no_rows(Measurement { when, metric }: &Measurement<LookupIndex>) -> bool {
    when.as_ref().is_some_and(|condition| evaluate_constant(condition) == Some(false))
        || matches!(metric, Metric::Violations(condition) if evaluate_constant(condition) == Some(true))
}

fn evaluate_constant(condition: &TypedExpression) -> Option<bool> {
    if let ExpressionKind::Constant(value) = &condition.kind { Some(value.as_deref() == Some("true")) } else { None }
}
