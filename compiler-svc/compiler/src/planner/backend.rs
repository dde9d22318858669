//! The choice that `backend: auto` makes. It depends on the rule and its tables' schemas, and never on their rows.

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::{
    documents::Backend,
    logical::{LogicalPlan, Measurement, Metric, Node},
};

use crate::{
    bind::{BoundRule, BoundTable},
    lower::{check_pushdown_support, uses_pattern},
};

pub fn choose_backend(plan: &LogicalPlan, bound: &BoundRule) -> Backend {
    let dialect = bound.datasource.dialect;
    // Pushdown evaluates a view in UTC, and a pattern within MySQL's limits.
    let needs_arrow = check_pushdown_support(plan, &[]).is_err()
        || bound.tables.list_inputs().any(|input| input.is_view)
        || dialect == Dialect::Mysql && uses_pattern(plan);
    let is_local =
        plan.group_key.is_none() && bound.tables.list_inputs().all(|input| input.datasource == bound.datasource);
    // MySQL does not parse all JSON text back to the document that it printed.
    let has_json = |input: &BoundTable| input.columns.iter().any(|(field, _)| field.ty == DataType::Json);
    let copies_mysql_json = dialect == Dialect::Mysql && bound.tables.list_inputs().any(has_json);
    if !needs_arrow && is_local && (copies_mysql_json || dialect == Dialect::Postgres && is_faster_in_postgres(plan)) {
        Backend::Pushdown
    } else {
        Backend::Arrow
    }
}

/// Sending the rows to the runner costs more than reducing them in one scan. `scripts/bench shapes` measures it.
fn is_faster_in_postgres(plan: &LogicalPlan) -> bool {
    let needs_one_scan = |measurement: &Measurement<_>| match measurement.metric {
        Metric::Duplicates(_) | Metric::Orphans { .. } => false,
        Metric::RowCount | Metric::Violations(_) | Metric::Freshness(_) | Metric::Value(_) => true,
    };
    matches!(plan.nodes.last(), Some(Node::Measure { measurements, .. }) if measurements.iter().all(needs_one_scan))
}
