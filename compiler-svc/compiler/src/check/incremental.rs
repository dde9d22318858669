//! Proves that a rule can run on a subset of its source, and finds the key that partitions the source.

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{names::Name, time::Period, types::DataType};
use rulebound_plan::{
    documents::{Dataset, Incremental, Output},
    logical::{ExpressionKind, GroupKey},
};

use super::typed::{Action, Step};
use crate::{
    diagnostics::{Problem, bail_problem},
    parse::{Spanned, syntax},
};

const DEFAULT_LOOKBACK: Period = Period::from_seconds(600);

pub fn check_incremental(
    option: &syntax::Incremental,
    source: &Dataset,
    steps: &[Step],
    output: &Output,
) -> Result<(Incremental, GroupKey), Problem> {
    let strategy = output.strategy;
    if strategy.can_delete() {
        bail_problem!(
            "`{strategy}` deletes what a run does not produce, and an incremental run produces only what changed",
            "use `write: upsert`, or remove `incremental`"
        );
    }
    let incremental = match (option.changes, &option.cursor, &option.lookback) {
        (true, None, None) => Incremental::Changes,
        (false, Some(cursor), lookback) => check_cursor(source, cursor, lookback.as_ref())?,
        _ => bail_problem!(
            "`incremental` is `changes`, or has a `cursor`",
            "write `{{cursor: updated_at, lookback: 10m}}`"
        ),
    };
    Ok((incremental, find_group_key(steps, &output.dataset)?))
}

fn check_cursor(
    source: &Dataset,
    name: &Spanned<Name>,
    option: Option<&Spanned<String>>,
) -> Result<Incremental, Problem> {
    let Some(column) = source.columns.iter().find(|field| field.name == name.value) else {
        return Err(
            Problem::unknown_name("column", name, source.columns.iter().map(|field| &*field.name)).with_span(name.span)
        );
    };
    let lookback = match (column.ty, option) {
        (ty, None) if ty.has_date() => DEFAULT_LOOKBACK.as_microseconds(),
        (ty, Some(text)) if ty.has_date() => {
            text.parse::<Period>().map_err(|reason| Problem::from(reason).with_span(text.span))?.as_microseconds()
        }
        (ty, None) if ty.is_integer() => 0,
        (ty, Some(text)) if ty.is_integer() => match text.parse::<u32>() {
            Ok(count) => count.into(),
            Err(_) => {
                bail_problem!(text.span => "the lookback of an integer cursor is a whole number", "write `lookback: 1000`")
            }
        },
        (ty, _) => bail_problem!(
            name.span => "a cursor is a timestamp, date or integer in the source, and this is {ty}",
            "use another column, a view that converts it, or on PostgreSQL `incremental: changes`"
        ),
    };
    Ok(Incremental::Cursor { column: column.clone(), lookback: lookback.to_string() })
}

/// Rows that differ in a column never interact, if each grouping step has it in `by` and it reaches the target key.
fn find_group_key(steps: &[Step], target: &Dataset) -> Result<GroupKey, Problem> {
    let get_grouping_key = |step: &Step| match &step.action {
        Action::Deduplicate { by, .. } => Some(by.clone()),
        Action::Aggregate { by, .. } => Some(by.iter().map(|(name, value)| (name.clone(), value.ty)).collect()),
        Action::Filter(_) | Action::Assert(_) | Action::Assign(_) | Action::Lookup(_) => None,
    };
    let (early_steps, late_steps) =
        steps.split_at(steps.iter().take_while(|step| get_grouping_key(step).is_none()).count());

    let (mut assignments, mut lookup_dependent_columns) = (Vec::new(), BTreeSet::new());
    for step in early_steps {
        match &step.action {
            Action::Lookup(lookup) => lookup_dependent_columns.extend(lookup.take.iter().map(|(name, _)| name)),
            Action::Assign(step_assignments) => {
                for (name, value) in step_assignments {
                    if value.list_columns().iter().any(|input| lookup_dependent_columns.contains(input)) {
                        lookup_dependent_columns.insert(name);
                    } else {
                        lookup_dependent_columns.remove(name);
                        assignments.push((name.clone(), value.clone(), step.on_failure));
                    }
                }
            }
            Action::Filter(_) | Action::Assert(_) | Action::Deduplicate { .. } | Action::Aggregate { .. } => {}
        }
    }

    let key = target.columns.iter().filter(|field| target.key.contains(&field.name));
    let mut by = late_steps
        .first()
        .and_then(get_grouping_key)
        .unwrap_or_else(|| key.map(|field| (field.name.clone(), field.ty.without_length())).collect());
    by.retain(|(name, ty)| !lookup_dependent_columns.contains(name) && *ty != DataType::Double);
    // Maps each column that still has one of those values to the value's name at the first grouping step.
    let mut original_names: BTreeMap<Name, Name> = by.iter().map(|(name, _)| (name.clone(), name.clone())).collect();
    let mut retain_key_columns = |names: &[Name], original_names: &BTreeMap<Name, Name>| {
        by.retain(|(value, _)| names.iter().any(|name| original_names.get(name) == Some(value)));
    };
    for step in late_steps {
        let overwritten = match &step.action {
            Action::Assign(step_assignments) => step_assignments.as_slice(),
            Action::Lookup(lookup) => &lookup.take,
            Action::Aggregate { measures, .. } => measures,
            Action::Filter(_) | Action::Assert(_) | Action::Deduplicate { .. } => &[],
        };
        if let Some(grouping_key) = get_grouping_key(step) {
            retain_key_columns(&grouping_key.into_iter().map(|(name, _)| name).collect::<Vec<_>>(), &original_names);
        }
        for (name, value) in overwritten {
            let original_name = match &value.kind {
                ExpressionKind::Column(input) if matches!(step.action, Action::Assign(_)) => {
                    original_names.get(input).cloned()
                }
                ExpressionKind::Column(_)
                | ExpressionKind::Constant(_)
                | ExpressionKind::Parameter(_)
                | ExpressionKind::Call(..) => None,
            };
            original_names.remove(name);
            original_names.extend(original_name.map(|value| (name.clone(), value)));
        }
    }
    retain_key_columns(&target.key, &original_names);
    if by.is_empty() {
        let key = rulebound_core::names::format_names(&target.key);
        bail_problem!(
            "`incremental` requires a column of the target key ({key}) that is derived only from source columns",
            "derive it before any `deduplicate` or `aggregate`, and put it in the `by` of each; or split the rule"
        );
    }
    Ok(GroupKey { assignments, by })
}
