//! Finds the parts of a logical plan that cannot, or should not, be lowered to SQL.

use rulebound_core::{Reason, Result};
use rulebound_plan::{
    documents::Check,
    logical::{ExpressionKind, LogicalPlan, Measurement, Metric, Node, Operation, TextFunction, TypedExpression},
};

use crate::regex::check_portability;

const KEYED_HASH_MESSAGE: &str =
    "`method: hash` would send the masking key to the database: use `method: redact` or `method: partial`";

/// False for an unportable pattern or a keyed hash.
pub fn is_portable(expression: &TypedExpression) -> bool {
    check_expression(expression).is_ok()
}

/// Whether it has a pattern or `collapse_spaces`, either of which can reach MySQL's limit on the work of a match.
pub fn uses_pattern(plan: &LogicalPlan) -> bool {
    use TextFunction::{CollapseSpaces, Extract, Matches, ReplaceMatches};
    let is_pattern =
        |function: &TextFunction| matches!(function, Matches(_) | Extract(..) | ReplaceMatches(..) | CollapseSpaces);
    plan.nodes.iter().flat_map(list_expressions).any(|expression| calls_text_function(expression, is_pattern))
}

fn check_expression(expression: &TypedExpression) -> Result<(), String> {
    if expression.uses_masking_key() {
        return Err(KEYED_HASH_MESSAGE.into());
    }
    check_portability(expression)
}

fn calls_text_function(expression: &TypedExpression, is_expected: fn(&TextFunction) -> bool) -> bool {
    let ExpressionKind::Call(operation, operands) = &expression.kind else { return false };
    matches!(operation, Operation::Text(function) if is_expected(function))
        || operands.iter().any(|operand| calls_text_function(operand, is_expected))
}

/// Rejects an unportable pattern, and a `hash` mask. `checks` is empty unless the plan is of a quality rule.
pub fn check_pushdown_support(plan: &LogicalPlan, checks: &[Check]) -> Result<()> {
    let check_all = |expressions: Vec<&TypedExpression>, kind: &str, name: &str| {
        expressions.into_iter().try_for_each(check_expression).map_err(|message| {
            Reason::InvalidFile.with_message(format!(
                "{kind} `{name}` cannot run with `backend: pushdown`: {message}; or set `backend: arrow`"
            ))
        })
    };
    for node in &plan.nodes {
        if let Node::Measure { measurements, .. } = node {
            for (index, measurement) in measurements.iter().enumerate() {
                let name = checks.get(index).map_or_else(|| (index + 1).to_string(), |check| check.name.clone());
                check_all(list_measured_expressions(measurement), "check", &name)?;
            }
        } else if let Some(step) = node.get_step() {
            check_all(list_expressions(node), "step", &plan.get_step(step)?.name)?;
        }
    }
    Ok(())
}

fn list_expressions(node: &Node) -> Vec<&TypedExpression> {
    match node {
        Node::Measure { measurements, .. } => measurements.iter().flat_map(list_measured_expressions).collect(),
        _ => node.list_step_expressions(),
    }
}

fn list_measured_expressions<Reference>(measurement: &Measurement<Reference>) -> Vec<&TypedExpression> {
    let measured = match &measurement.metric {
        Metric::RowCount | Metric::Duplicates(_) => Vec::new(),
        Metric::Violations(value) | Metric::Freshness(value) | Metric::Value(value) => vec![value],
        Metric::Orphans { key_pairs, .. } => key_pairs.iter().flat_map(|(left, right)| [left, right]).collect(),
    };
    measurement.when.iter().chain(measured).collect()
}
