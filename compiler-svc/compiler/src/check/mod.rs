//! Checks syntax trees and produces typed rules. All problems are reported together.

mod assignments;
mod coerce;
mod deployment;
mod expression;
mod formats;
mod functions;
mod graph;
mod incremental;
mod lineage;
mod masks;
mod quality;
mod rule;
mod scope;
mod steps;
mod tests;
pub mod typed;

pub use coerce::describe_conversion;
pub use deployment::check_deployment;
pub use rule::{SOURCE_STEP, TARGET_STEP};
use rulebound_core::{
    Reason,
    limits::{MAX_COLUMNS, MAX_RULES},
    names::Label,
};
use rulebound_plan::documents::{Id, Release, ReleasedRule, RuleVersion, Test};

use crate::{
    diagnostics::{Diagnostic, Problem, Problems, SourceFile},
    parse::{self, OrderedMap, Recovered, Spanned, syntax},
};

/// The documents that a release of the flow stores, and its tests.
pub struct CheckedFlow {
    pub release: Release,
    /// In the order of the release.
    pub versions: Vec<RuleVersion>,
    /// Each with the name of its rule. They are not stored.
    pub tests: Vec<(Label, Test)>,
}

pub fn check_flow(text: &str) -> Result<CheckedFlow, Problems> {
    let mut problems = Problems::default();
    let checked = parse::parse_yaml(text, &mut problems).and_then(|flow| build_release(&flow, &mut problems));
    problems.into_result(checked)
}

/// Every problem in a flow or, if it has none, in a deployment of it.
pub fn diagnose(flow: &SourceFile, deployment: Option<&SourceFile>) -> Vec<Diagnostic> {
    match (check_flow(&flow.text), deployment) {
        (Err(problems), _) => problems.into_diagnostics(flow),
        (Ok(checked), Some(file)) => {
            let problems = check_deployment(&file.text, &checked.release, &checked.versions).err();
            problems.map_or(Vec::new(), |problems| problems.into_diagnostics(file))
        }
        (Ok(_), None) => Vec::new(),
    }
}

/// Checks a stored rule version again, and returns the rule that it defines.
pub fn check_stored_version(version: &RuleVersion) -> rulebound_core::Result<typed::CheckedRule> {
    let mut problems = Problems::default();
    let rule = parse::parse_json::<syntax::Flow>(&version.definition, &mut problems).and_then(|flow| {
        let (name, rule) = flow.rules.0.first()?;
        rule::check_rule(&flow, name, rule.0.as_ref()?, &mut problems)
    });
    problems.into_result(rule.filter(|rule| rule.contract == version.contract)).map_err(|_| {
        Reason::UnsupportedProfile.with_message(format!(
            "this release cannot compile the stored rule `{}`; apply the flow again",
            version.rule
        ))
    })
}

fn build_release(flow: &syntax::Flow, problems: &mut Problems) -> Option<CheckedFlow> {
    if !(1..=MAX_RULES).contains(&flow.rules.0.len()) {
        problems.add(Problem::new(format!("a flow has from 1 to {MAX_RULES} rules")).with_span(flow.rules.span));
        return None;
    }
    let is_valid = flow
        .datasets
        .0
        .iter()
        .map(|(name, dataset)| dataset.0.as_ref().is_none_or(|dataset| check_dataset(name, dataset, problems)));
    is_valid.collect::<Vec<_>>().into_iter().all(|is_valid| is_valid).then_some(())?;
    let mut measured_columns = Vec::new();
    let versions = flow.rules.0.iter().map(|(name, rule)| {
        let checked = rule::check_rule(flow, name, rule.0.as_ref()?, problems)?;
        quality::reject_unreachable_bounds(&rule.0.as_ref()?.checks, &checked.body, problems);
        measured_columns.extend(masks::list_measured_columns(&checked, name.span));
        let contract = checked.contract;
        let is_used =
            |dataset: &Label| contract.list_required_bindings().iter().any(|(required, _)| *required == dataset);
        let mut datasets: Vec<_> = flow.datasets.0.iter().filter(|(dataset, _)| is_used(dataset)).cloned().collect();
        datasets.sort_by(|left, right| left.0.value.cmp(&right.0.value));
        let rules = Spanned { value: OrderedMap(vec![(name.clone(), Recovered(rule.0.clone()))]), span: name.span };
        let definition = serde_json::to_string(&syntax::Flow {
            flow: flow.flow.clone(),
            datasets: OrderedMap(datasets),
            rules,
            tests: OrderedMap::default(),
        });
        let version =
            RuleVersion { flow: flow.flow.clone(), rule: name.value.clone(), definition: definition.ok()?, contract };
        Some(Spanned { value: version, span: name.span })
    });
    let versions: Vec<_> = versions.flatten().collect();
    let sorted = graph::sort_by_dependencies(versions, problems);
    let rules = sorted.iter().map(|(version, depends_on)| {
        Some(ReleasedRule {
            name: version.rule.clone(),
            version: Id::hash_json(version).ok()?,
            depends_on: depends_on.clone(),
        })
    });
    let release = Release { flow: flow.flow.clone(), rules: rules.collect::<Option<_>>()? };
    let versions: Vec<_> = sorted.into_iter().map(|(version, _)| version).collect();
    masks::check_measured_columns(&measured_columns, &versions, problems);
    Some(CheckedFlow { release, tests: tests::check_tests(flow, &versions, problems), versions })
}

/// Returns false if rules cannot be checked against the dataset.
fn check_dataset(name: &Spanned<Label>, dataset: &syntax::Dataset, problems: &mut Problems) -> bool {
    if !(1..=MAX_COLUMNS).contains(&dataset.columns.0.len()) {
        problems.add(Problem::new(format!("a dataset has from 1 to {MAX_COLUMNS} columns")).with_span(name.span));
        return false;
    }
    let scope = scope::ColumnScope::from_dataset(name, Some(dataset), &[]);
    for column in &dataset.key {
        problems.record_result(scope.resolve_ordered_column(column));
    }
    if !dataset.key.is_empty() {
        problems.record_result(steps::require_distinct_columns(&dataset.key));
    }
    true
}
