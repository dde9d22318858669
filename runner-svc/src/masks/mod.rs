//! Analyzes the masks of a whole deployment, and derives what each of its rules must hide.

mod cache;
mod keys;
mod preparation;
mod run;

use std::collections::{BTreeMap, BTreeSet};

pub use cache::MaskCache;
pub use keys::MaskKeys;
use rulebound_core::{
    Result,
    names::{Label, Name, Relation},
};
use rulebound_plan::documents::{
    Access, Binding, Contract, Dataset, Deployment, Incremental, MaskAnalysis, MaskMethods, Plan, PlanBody, RuleVersion,
};
use rulebound_sql::program::{QuarantineRedaction, Redaction};
pub use run::RunMasks;

/// Identifies a table for the mask analysis.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct TableKey {
    /// None unless the deployment writes the table, because several datasource names may denote one database.
    datasource: Option<Label>,
    /// In lower case, because MySQL's table names may ignore case.
    name: String,
}

fn normalize_name(relation: &Relation) -> String {
    relation.to_string().to_lowercase()
}

/// A rule, and the table that it writes.
pub struct TableWriter<'a> {
    pub rule: &'a Label,
    pub binding: &'a Binding,
    pub dataset: &'a Dataset,
}

/// The masks of one revision of a deployment.
pub struct DeploymentMasks {
    revision: Deployment,
    /// In dependency order.
    versions: Vec<RuleVersion>,
    analysis: MaskAnalysis<TableKey>,
    /// By dataset.
    tables: BTreeMap<Label, TableKey>,
    /// None if the revision has no mask.
    pub quarantine_redaction: Option<QuarantineRedaction>,
}

impl DeploymentMasks {
    fn new(revision: Deployment, versions: Vec<RuleVersion>) -> Result<Self> {
        let datasets = || revision.bindings.iter().filter(|binding| binding.access != Access::Quarantine);
        let targets = datasets().filter(|binding| binding.access != Access::Read);
        let targets: BTreeSet<_> =
            targets.map(|binding| (&binding.datasource, normalize_name(&binding.relation))).collect();
        let build_entry = |binding: &Binding| {
            let name = normalize_name(&binding.relation);
            let is_written = targets.contains(&(&binding.datasource, name.clone()));
            (binding.dataset.clone(), TableKey { datasource: is_written.then(|| binding.datasource.clone()), name })
        };
        let tables = datasets().map(build_entry).collect();
        Self::analyze_tables(revision, versions, tables)
    }

    fn analyze_tables(
        revision: Deployment,
        versions: Vec<RuleVersion>,
        tables: BTreeMap<Label, TableKey>,
    ) -> Result<Self> {
        let analysis = MaskAnalysis::new(&versions, |dataset| tables.get(dataset).cloned())?;
        let mut columns: BTreeSet<Name> = analysis.list_hidden_columns().map(|(_, column)| column.clone()).collect();
        let mut masks = Self { revision, versions, analysis, tables, quarantine_redaction: None };
        if !columns.is_empty() {
            let by_rule: BTreeMap<Label, Redaction> = (masks.versions.iter())
                .map(|version| (version.rule.clone(), masks.get_contract_redaction(&version.contract)))
                .collect();
            for dataset in
                masks.versions.iter().flat_map(|version| &version.contract.output).map(|output| &output.dataset)
            {
                let masked = dataset.columns.iter().filter(|field| masks.is_redacted(&dataset.name, &field.name));
                columns.extend(masked.map(|field| field.name.clone()));
            }
            let (deployment, other_rules) = (masks.revision.name.clone(), Redaction { columns, hides_group: true });
            masks.quarantine_redaction = Some(QuarantineRedaction { deployment, by_rule, other_rules });
        }
        Ok(masks)
    }

    /// Repeats the analysis with the sources among `aliases` as other names of the source `dataset`. Returns none if
    /// the deployment reads no such table.
    pub fn merge_source_aliases(&self, dataset: &Label, aliases: &[Relation]) -> Result<Option<Self>> {
        let Some(key) = self.tables.get(dataset).filter(|key| key.datasource.is_none()) else { return Ok(None) };
        let alias_names: BTreeSet<String> = aliases.iter().map(normalize_name).collect();
        let mut tables = self.tables.clone();
        for other in tables.values_mut().filter(|other| other.datasource.is_none() && alias_names.contains(&other.name))
        {
            other.clone_from(key);
        }
        (tables != self.tables)
            .then(|| Self::analyze_tables(self.revision.clone(), self.versions.clone(), tables))
            .transpose()
    }

    pub fn list_bindings(&self) -> &[Binding] {
        &self.revision.bindings
    }

    /// Returns none if no rule of the deployment writes the table of `dataset`.
    pub fn find_writer(&self, dataset: &Label) -> Option<TableWriter<'_>> {
        let key = self.tables.get(dataset).filter(|key| key.datasource.is_some())?;
        self.versions.iter().find_map(|version| {
            let dataset = &version.contract.output.as_ref()?.dataset;
            (self.tables.get(&dataset.name) == Some(key)).then_some(())?;
            let is_target =
                |binding: &&Binding| binding.dataset == dataset.name && matches!(binding.access, Access::Write(_));
            Some(TableWriter { rule: &version.rule, binding: self.revision.bindings.iter().find(is_target)?, dataset })
        })
    }

    /// Whether a column holds plain values that feed a mask.
    pub fn is_hidden(&self, dataset: &Label, column: &Name) -> bool {
        self.tables.get(dataset).is_some_and(|key| match key.datasource {
            Some(_) => self.analysis.is_hidden(key, column),
            // It may be a target, read under another datasource name.
            None => self.analysis.list_hidden_columns().any(|(other, name)| other.name == key.name && name == column),
        })
    }

    /// Whether the quarantine omits a column. That includes masked columns: a stored row may predate the mask.
    fn is_redacted(&self, dataset: &Label, column: &Name) -> bool {
        self.is_hidden(dataset, column)
            || self.tables.get(dataset).is_some_and(|key| self.analysis.get_methods(key, column).is_some())
    }

    /// Lists the hidden columns of all tables named `relation`, in any datasource.
    pub fn list_hidden_columns(&self, relation: &Relation) -> Vec<Name> {
        let name = normalize_name(relation);
        let columns = self.analysis.list_hidden_columns().filter(|(key, _)| key.name == name);
        columns.map(|(_, column)| column.clone()).collect()
    }

    /// The masks through which each masked column of a target has passed, in its own rule or upstream.
    pub fn list_methods<'a>(&'a self, target: &'a Dataset) -> Vec<(&'a Name, &'a MaskMethods)> {
        let get_methods =
            |column: &'a Name| Some((column, self.analysis.get_methods(self.tables.get(&target.name)?, column)?));
        target.columns.iter().filter_map(|field| get_methods(&field.name)).collect()
    }

    fn get_contract_redaction(&self, contract: &Contract) -> Redaction {
        let mut redaction = Redaction::default();
        for dataset in contract.list_inputs() {
            let hidden = dataset.columns.iter().filter(|field| self.is_redacted(&dataset.name, &field.name));
            redaction.columns.extend(hidden.map(|field| field.name.clone()));
        }
        let Some(output) = &contract.output else { return redaction };
        for (field, lineage) in output.dataset.columns.iter().zip(&output.lineage) {
            // After a grouping, a quarantined row has the names of derived columns.
            if lineage.inputs.iter().any(|(dataset, column)| self.is_redacted(dataset, column)) {
                redaction.columns.insert(field.name.clone());
            }
        }
        let hides_key = output.dataset.key.iter().any(|column| self.is_hidden(&output.dataset.name, column));
        redaction.hides_group = match &output.incremental {
            Some(Incremental::Cursor { column, .. }) => {
                hides_key || self.is_hidden(&contract.source.name, &column.name)
            }
            Some(Incremental::Changes) | None => hides_key,
        };
        redaction
    }

    pub fn get_redaction(&self, plan: &Plan, contract: &Contract) -> Redaction {
        let mut redaction = self.get_contract_redaction(contract);
        // Without the masking key, the database could only group by the plain values.
        let group_key = plan.logical.as_ref().and_then(|logical| logical.group_key.as_ref());
        redaction.hides_group |= group_key.is_some_and(|key| key.uses_masking_key());
        if let PlanBody::Write(pipeline) = &plan.body {
            let accountings = pipeline.stages.iter().filter_map(|stage| stage.accounting.as_ref());
            for (name, origins) in accountings.flat_map(|accounting| &accounting.group_origins) {
                if origins.iter().any(|(dataset, column)| self.is_redacted(dataset, column)) {
                    redaction.columns.insert(name.clone());
                }
            }
        }
        redaction
    }
}
