//! Follows masks across the rules of a flow, through column lineage.

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{
    Reason, Result,
    names::{Label, Name},
};
use serde_json::Value;

use super::{Contract, Lineage, RuleVersion};

/// The masks that a value has passed through, such as `hash` or `partial(1,4)`.
pub type MaskMethods = BTreeSet<String>;

/// `Table` identifies a dataset's storage, so that two datasets bound to one relation share their masks.
pub struct MaskAnalysis<Table> {
    /// Columns with plain values that feed a mask in some rule, or that are derived from such values.
    hidden: BTreeSet<(Table, Name)>,
    /// Target columns with masked values.
    methods: BTreeMap<(Table, Name), MaskMethods>,
}

impl<Table: Clone + Ord> MaskAnalysis<Table> {
    /// `versions` must be in dependency order.
    pub fn new(versions: &[RuleVersion], get_table: impl Fn(&Label) -> Option<Table>) -> Result<Self> {
        let locate = |(dataset, column): &(Label, Name)| Some((get_table(dataset)?, column.clone()));
        let list_plain_inputs =
            |lineage: &Lineage| -> Vec<_> { lineage.inputs.difference(&lineage.masked).filter_map(locate).collect() };
        let contracts = || versions.iter().map(|version| &version.contract);
        let mut hidden: BTreeSet<_> = contracts().flat_map(|contract| &contract.masked).filter_map(locate).collect();
        let mut methods: BTreeMap<_, MaskMethods> = BTreeMap::new();
        if hidden.is_empty() {
            return Ok(Self { hidden, methods });
        }
        // Upstream first: a column that is merely combined with a hidden one downstream feeds no mask.
        for (column, lineage) in contracts().rev().flat_map(list_target_columns) {
            if locate(&column).is_some_and(|column| hidden.contains(&column)) {
                hidden.extend(list_plain_inputs(lineage));
            }
        }
        for version in versions {
            let own_methods = read_mask_steps(version)?;
            for (column, lineage) in list_target_columns(&version.contract) {
                let Some(location) = locate(&column) else { continue };
                let inherited = lineage.inputs.iter().filter_map(locate).filter_map(|input| methods.get(&input));
                let mut applied: MaskMethods = inherited.flatten().cloned().collect();
                if lineage.inputs.iter().any(|input| version.contract.masked.contains(input)) {
                    // A column that no mask step names is derived from masked ones, so any of the steps may apply.
                    match own_methods.get(&*column.1) {
                        Some(direct) => applied.extend(direct.iter().cloned()),
                        None => applied.extend(own_methods.values().flatten().cloned()),
                    }
                }
                if list_plain_inputs(lineage).iter().any(|input| hidden.contains(input)) {
                    hidden.insert(location.clone());
                }
                methods.extend((!applied.is_empty()).then_some((location, applied)));
            }
        }
        Ok(Self { hidden, methods })
    }

    pub fn is_hidden(&self, table: &Table, column: &Name) -> bool {
        self.hidden.contains(&(table.clone(), column.clone()))
    }

    pub fn list_hidden_columns(&self) -> impl Iterator<Item = &(Table, Name)> {
        self.hidden.iter()
    }

    pub fn get_methods(&self, table: &Table, column: &Name) -> Option<&MaskMethods> {
        self.methods.get(&(table.clone(), column.clone()))
    }
}

fn list_target_columns(contract: &Contract) -> impl Iterator<Item = ((Label, Name), &Lineage)> {
    contract.output.iter().flat_map(|output| {
        let columns = output.dataset.columns.iter().map(|field| (output.dataset.name.clone(), field.name.clone()));
        columns.zip(&output.lineage)
    })
}

/// The methods of a rule's `mask` steps, by the column that each names.
fn read_mask_steps(version: &RuleVersion) -> Result<BTreeMap<String, MaskMethods>> {
    fn collect_methods(owner: &Value, methods: &mut BTreeMap<String, MaskMethods>) {
        for step in owner.get("steps").and_then(Value::as_array).into_iter().flatten() {
            step.get("lookup").into_iter().for_each(|lookup| collect_methods(lookup, methods));
            let Some(mask) = step.get("mask") else { continue };
            let get_count = |key| mask.get(key).and_then(Value::as_u64).unwrap_or(0);
            let method = match mask.get("method").and_then(Value::as_str).unwrap_or_default() {
                "partial" => format!("partial({},{})", get_count("keep_first"), get_count("keep_last")),
                method => method.to_owned(),
            };
            for column in mask.get("columns").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
            {
                methods.entry(column.to_owned()).or_default().insert(method.clone());
            }
        }
    }
    let mut methods = BTreeMap::new();
    if !version.contract.masked.is_empty() {
        let definition: Value = serde_json::from_str(&version.definition).map_err(|_| {
            Reason::UnsupportedProfile.with_message(format!("the definition of rule `{}` is not JSON", version.rule))
        })?;
        let rule = definition.get("rules").and_then(|rules| rules.get(&*version.rule));
        rule.into_iter().for_each(|rule| collect_methods(rule, &mut methods));
    }
    Ok(methods)
}
