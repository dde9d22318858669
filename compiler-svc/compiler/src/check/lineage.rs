//! Column lineage: the dataset columns from which each target column is derived.

use std::collections::BTreeMap;

use rulebound_core::names::Name;
use rulebound_plan::{
    documents::{Dataset, Lineage},
    logical::{ExpressionKind, TypedExpression},
};

use super::typed::{Action, Step};

type Columns = BTreeMap<Name, Lineage>;

/// The columns after the last step.
pub fn trace_lineage(source: &Dataset, lookups: &[Dataset], steps: &[Step]) -> Columns {
    let build_lineage = |name: &Name| Lineage {
        inputs: [(source.name.clone(), name.clone())].into(),
        is_copy: true,
        masked: [].into(),
    };
    let mut columns: Columns =
        source.columns.iter().map(|field| (field.name.clone(), build_lineage(&field.name))).collect();
    for step in steps {
        match &step.action {
            Action::Assign(assignments) => {
                for (name, value) in assignments {
                    let lineage = get_expression_lineage(value, &columns);
                    let masked = if step.kind == "mask" { &lineage.inputs } else { &lineage.masked }.clone();
                    columns.insert(name.clone(), Lineage { masked, ..lineage });
                }
            }
            Action::Lookup(lookup) => {
                let lookup_columns = lookups
                    .get(lookup.input)
                    .map(|dataset| trace_lineage(dataset, lookups, &lookup.steps))
                    .unwrap_or_default();
                columns.extend(
                    lookup
                        .take
                        .iter()
                        .map(|(name, value)| (name.clone(), get_expression_lineage(value, &lookup_columns))),
                );
            }
            Action::Aggregate { by, measures, .. } => {
                columns = by
                    .iter()
                    .chain(measures)
                    .map(|(name, value)| (name.clone(), get_expression_lineage(value, &columns)))
                    .collect();
            }
            Action::Filter(_) | Action::Assert(_) | Action::Deduplicate { .. } => {}
        }
    }
    columns
}

fn get_expression_lineage(value: &TypedExpression, columns: &Columns) -> Lineage {
    let inputs: Vec<&Lineage> = value.list_columns().into_iter().filter_map(|name| columns.get(name)).collect();
    let is_unmasked =
        |input: &_| inputs.iter().any(|column| column.inputs.contains(input) && !column.masked.contains(input));
    Lineage {
        inputs: inputs.iter().flat_map(|column| column.inputs.clone()).collect(),
        is_copy: matches!(value.kind, ExpressionKind::Column(_)) && inputs.iter().all(|column| column.is_copy),
        masked: inputs.iter().flat_map(|column| column.masked.clone()).filter(|input| !is_unmasked(input)).collect(),
    }
}
