//! Checks a deployment file against the rules that it binds.

use rulebound_core::names::{Label, Relation};
use rulebound_plan::documents::{Access, Backend, Binding, Deployment, Id, Release, RuleVersion};

use crate::{
    diagnostics::{Problem, Problems, bail_problem},
    parse::{self, Spanned, syntax},
};

pub fn check_deployment(text: &str, release: &Release, versions: &[RuleVersion]) -> Result<Deployment, Problems> {
    let mut problems = Problems::default();
    let checked = parse::parse_yaml(text, &mut problems)
        .and_then(|file| build_deployment(&file, release, versions, &mut problems));
    problems.into_result(checked)
}

fn build_deployment(
    file: &syntax::Deployment,
    release: &Release,
    versions: &[RuleVersion],
    problems: &mut Problems,
) -> Option<Deployment> {
    if file.flow.value != release.flow {
        let message = format!("this deploys the flow `{}`, and the flow given is `{}`", file.flow.value, release.flow);
        problems
            .add(Problem::new(message).with_help("correct the name, or give the other file").with_span(file.flow.span));
    }
    let mut bindings: Vec<Binding> = Vec::new();
    for version in versions {
        let mut datasource = None;
        for (dataset, access) in version.contract.list_required_bindings() {
            let binding = resolve_binding(file, dataset, access).and_then(|binding| {
                let (rule, source_datasource, binding_datasource) = (&version.rule, datasource.get_or_insert(binding.datasource.clone()), &binding.datasource);
                if source_datasource != binding_datasource && version.contract.output.is_none() {
                    bail_problem!(binding.span => "rule `{rule}` uses both `{source_datasource}` and `{binding_datasource}`", "checks only read, so they work within one datasource: load the data first");
                }
                check_binding_conflict(&binding, &bindings).map(|()| binding.value)
            });
            let new_binding = problems.record_result(binding).filter(|binding| !bindings.contains(binding));
            bindings.extend(new_binding);
        }
    }
    let used_datasets: Vec<&str> = versions
        .iter()
        .flat_map(|version| version.contract.list_required_bindings())
        .map(|(dataset, _)| &**dataset)
        .collect();
    for (name, _) in file.datasets.0.iter().filter(|(name, _)| !used_datasets.contains(&&*name.value)) {
        let problem = Problem::unknown_name(
            "dataset",
            name,
            used_datasets.iter().copied().collect::<std::collections::BTreeSet<_>>(),
        );
        problems.add(
            Problem { message: format!("no rule uses a dataset `{}`", name.value), ..problem }.with_span(name.span),
        );
    }
    Some(Deployment {
        name: file.deployment.clone(),
        release: Id::hash_json(release).ok()?,
        rules: release.rules.clone(),
        bindings,
        backend: match file.backend {
            None | Some(syntax::BackendChoice::Auto) => None,
            Some(syntax::BackendChoice::Arrow) => Some(Backend::Arrow),
            Some(syntax::BackendChoice::Pushdown) => Some(Backend::Pushdown),
        },
    })
}

fn resolve_binding(file: &syntax::Deployment, dataset: &Label, access: Access) -> Result<Spanned<Binding>, Problem> {
    let Some(location) = file.datasets.get(dataset) else {
        bail_problem!(file.datasets.span => "dataset `{dataset}` has no entry under `datasets` in the deployment file", "add `{dataset}: {{datasource: ..., relation: schema.table}}`")
    };
    let location = location.0.as_ref().ok_or_else(Problem::already_reported)?;
    let relation_text = match (access, &file.quarantine) {
        (Access::Quarantine, Some(quarantine)) => quarantine,
        (Access::Quarantine, None) => {
            bail_problem!(file.flow.span => "the rule that writes `{dataset}` quarantines rows, and the deployment file has no `quarantine`", "add `quarantine: schema.table`")
        }
        (Access::Read | Access::Write(_), _) => &location.relation,
    };
    let relation: Relation =
        relation_text.parse().map_err(|reason| Problem::new(reason).with_span(relation_text.span))?;
    let allow_cascade = location.allow_cascade && matches!(access, Access::Write(_));
    let datasource = location.datasource.value.clone();
    let binding = Binding { dataset: dataset.clone(), datasource, relation, access, allow_cascade };
    Ok(Spanned { value: binding, span: relation_text.span })
}

/// Two names for one written relation would hide the order between rules.
fn check_binding_conflict(binding: &Spanned<Binding>, others: &[Binding]) -> Result<(), Problem> {
    let is_conflicting = |other: &&Binding| {
        let can_share = match (binding.access, other.access) {
            (Access::Read, Access::Read) | (Access::Quarantine, Access::Quarantine) => true,
            (Access::Quarantine, _) | (_, Access::Quarantine) => false,
            _ => binding.dataset == other.dataset,
        };
        !can_share && (&other.datasource, &other.relation) == (&binding.datasource, &binding.relation)
    };
    match others.iter().find(is_conflicting) {
        Some(Binding { relation, .. }) => {
            bail_problem!(binding.span => "`{relation}` is written, and is bound twice", "give each a relation of its own")
        }
        None => Ok(()),
    }
}
