//! Describes a plan for `rulebound explain`.

use rulebound_core::{keywords, time::format_rfc3339};
use rulebound_plan::{
    Param,
    documents::{Access, Binding, BoundRelation, Lineage},
};
use rulebound_sql::program::ListedStatement;

use super::{PlanBundle, sql_layout::format_sql};

keywords! {
    /// How a target column is derived from its inputs.
    pub enum Derivation {
        Copied = "copied",
        Computed = "computed",
        Masked = "masked",
        PartlyMasked = "partly masked",
    }
}

/// One input that a plan was compiled against.
pub struct Attestation {
    pub subject: String,
    pub detail: String,
}

pub struct ColumnLineage {
    pub column: String,
    /// Each as `schema.table.column`.
    pub inputs: Vec<String>,
    pub derivation: Derivation,
}

pub struct ExplainedStatement {
    pub purpose: String,
    /// The condition under which the statement is executed.
    pub when: String,
    /// Differs from the executed text in whitespace only.
    pub sql: String,
    /// In placeholder order.
    pub parameters: Vec<String>,
}

pub fn list_attestations(PlanBundle { plan, signed_by, signed_at, .. }: &PlanBundle) -> Vec<Attestation> {
    let datasource = &plan.datasource;
    let capabilities: Vec<&str> = datasource.capabilities.iter().map(|capability| capability.as_str()).collect();
    let mut attestations = vec![
        ("signed".into(), format!("for {signed_by} at {}", format_rfc3339(*signed_at))),
        ("profile".into(), plan.profile.clone()),
        ("rule version".into(), plan.rule_version.to_string()),
        ("datasource".into(), format!("{} ({}, {})", datasource.name, datasource.dialect, datasource.uid)),
        ("relies on".into(), capabilities.join(", ")),
    ];
    attestations.extend(plan.relations.iter().map(|BoundRelation { binding, snapshot }| {
        (
            describe_binding(binding),
            format!("{} in {}, snapshot {}", binding.relation, binding.datasource, snapshot.abbreviate()),
        )
    }));
    attestations.into_iter().map(|(subject, detail)| Attestation { subject, detail }).collect()
}

/// The logical plan, after a line for each input that it scans. Empty for a plan of format 1.
pub fn describe_logical_plan(PlanBundle { plan, version, .. }: &PlanBundle) -> String {
    let Some(logical) = &plan.logical else { return String::new() };
    let inputs = version.contract.list_inputs().enumerate();
    inputs.map(|(index, dataset)| format!("input {index}: {}\n", dataset.name)).chain([logical.to_string()]).collect()
}

pub fn describe_binding(binding: &Binding) -> String {
    match binding.access {
        Access::Read => "reads".into(),
        Access::Write(strategy) if binding.allow_cascade => format!("writes ({strategy}, allow_cascade)"),
        Access::Write(strategy) => format!("writes ({strategy})"),
        Access::Quarantine => "quarantines in".into(),
    }
}

pub fn describe_lineage(PlanBundle { plan, version, .. }: &PlanBundle) -> Vec<ColumnLineage> {
    let columns = version.contract.output.iter().flat_map(|output| output.dataset.columns.iter().zip(&output.lineage));
    let lineages = columns.map(|(field, Lineage { inputs, is_copy, masked })| {
        let derivation = match masked.len() {
            0 if *is_copy => Derivation::Copied,
            0 => Derivation::Computed,
            masked_count if masked_count == inputs.len() => Derivation::Masked,
            _ => Derivation::PartlyMasked,
        };
        let inputs = inputs.iter().filter_map(|(dataset, column)| {
            let binding = &plan.relations.iter().find(|bound| bound.binding.dataset == *dataset)?.binding;
            Some(format!("{}.{column}", binding.relation))
        });
        ColumnLineage { column: field.name.to_string(), inputs: inputs.collect(), derivation }
    });
    lineages.collect()
}

pub fn explain_statement(ListedStatement { statement, precondition, .. }: &ListedStatement) -> ExplainedStatement {
    let sql = statement.get_sql();
    let describe_parameter = |param: &Param| match param {
        Param::Value(text) => format!("{text:?}"),
        Param::Named(name) => format!("the parameter {name}"),
        Param::RunId => "the run's id".into(),
        Param::Now => "the run's start".into(),
        Param::Since => "the last position, less the lookback".into(),
        Param::MaskInnerKey | Param::MaskOuterKey => "the masking key".into(),
    };
    ExplainedStatement {
        purpose: statement.describe_purpose(),
        when: precondition.to_string(),
        sql: format_sql(&sql.text),
        parameters: sql.params.iter().map(describe_parameter).collect(),
    }
}
