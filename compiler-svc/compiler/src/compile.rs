//! Compiles a plan from verified documents. The same inputs give the same bytes.

use rulebound_core::{
    Reason, Result, ensure,
    limits::{MAX_PLAN_BYTES, MAX_STATEMENT_PARAMETERS},
    names::Label,
};
use rulebound_plan::{
    documents::{
        Backend, BoundRelation, Check, Deployment, Effect, Id, PROFILE, Plan, PlanBody, RuleVersion, Snapshot,
        to_canonical_json,
    },
    logical::validate_plan,
};

use crate::{
    bind::bind_rule,
    check::{
        check_stored_version,
        typed::{CheckedRule, RuleBody},
    },
    lower::{check_pushdown_support, lower_measurements, lower_pipeline, lower_scans},
    planner::{build_accounting, build_logical_plan, choose_backend},
};

pub fn compile(deployment: &Deployment, version: &RuleVersion, snapshots: &[(Id, &Snapshot)]) -> Result<Plan> {
    let (version_id, name) = (Id::hash_json(version)?, &version.rule);
    let is_deployed = deployment.rules.iter().any(|rule| rule.name == *name && rule.version == version_id);
    ensure!(is_deployed, InvalidRequest, "`{}` does not deploy this version of rule `{name}`", deployment.name);
    let mut relations = Vec::new();
    for binding in deployment.resolve_bindings(&version.contract)? {
        let relation = &binding.relation;
        let mut candidates = snapshots
            .iter()
            .filter(|(_, snapshot)| snapshot.datasource.name == binding.datasource && snapshot.relation == *relation);
        let (id, snapshot) = candidates
            .next()
            .ok_or_else(|| Reason::InvalidRequest.with_message(format!("no snapshot of `{relation}` was given")))?;
        ensure!(candidates.all(|(other, _)| other == id), InvalidRequest, "two snapshots of `{relation}` were given");
        relations.push((BoundRelation { binding: binding.clone(), snapshot: *id }, *snapshot));
    }
    let options = PlanOptions { backend: deployment.backend, retained_effects: &[Effect::Quarantine] };
    assemble_plan(&deployment.name, version, &check_stored_version(version)?, &relations, options)
}

pub struct PlanOptions<'a> {
    /// None for `auto`.
    pub backend: Option<Backend>,
    /// The stages of `pushdown` retain the source row of each row whose outcome has one of these effects.
    pub retained_effects: &'a [Effect],
}

pub fn assemble_plan(
    deployment: &Label,
    version: &RuleVersion,
    rule: &CheckedRule,
    relations: &[(BoundRelation, &Snapshot)],
    PlanOptions { backend, retained_effects }: PlanOptions,
) -> Result<Plan> {
    let name = &version.rule;
    let bindings: Vec<_> = relations.iter().map(|(relation, snapshot)| (&relation.binding, *snapshot)).collect();
    let bound = bind_rule(&rule.contract, &bindings)
        .map_err(|error| error.reason.with_message(format!("rule `{name}` does not fit its tables:\n{error}")))?;
    let logical = build_logical_plan(rule, &bound)?;
    let backend = backend.unwrap_or_else(|| choose_backend(&logical, &bound));
    let checks: Option<Vec<Check>> = match &rule.body {
        RuleBody::Write(_) => None,
        RuleBody::Check(checks) => Some(checks.iter().map(|(check, _)| check.clone()).collect()),
    };
    if backend == Backend::Pushdown {
        check_pushdown_support(&logical, checks.as_deref().unwrap_or_default())
            .map_err(|error| error.reason.with_message(format!("rule `{name}`: {error}")))?;
    }
    let (body, queries) = match (backend, checks) {
        (Backend::Arrow, checks) => (
            checks.map_or_else(
                || build_accounting(&logical).map(PlanBody::Write),
                |checks| Ok(PlanBody::Check(checks)),
            )?,
            lower_scans(&logical, &rule.contract, &bound)?,
        ),
        (Backend::Pushdown, Some(checks)) => (PlanBody::Check(checks), vec![lower_measurements(&logical, &bound)?]),
        (Backend::Pushdown, None) => {
            let (pipeline, queries) = lower_pipeline(&logical, &rule.contract, &bound, retained_effects)?;
            (PlanBody::Write(pipeline), queries)
        }
    };
    ensure!(
        queries.iter().all(|query| query.params.len() <= MAX_STATEMENT_PARAMETERS),
        InvalidFile,
        "rule `{name}` needs more than {MAX_STATEMENT_PARAMETERS} values in one statement: put long mappings in a `lookup`"
    );
    let plan = Plan {
        profile: PROFILE.into(),
        deployment: deployment.clone(),
        rule: name.clone(),
        rule_version: Id::hash_json(version)?,
        datasource: bound.datasource,
        relations: relations.iter().map(|(relation, _)| relation.clone()).collect(),
        backend,
        logical: Some(logical),
        body,
        queries,
    };
    ensure!(
        to_canonical_json(&plan)?.len() <= MAX_PLAN_BYTES,
        InvalidFile,
        "the plan of rule `{name}` is past the limit of {MAX_PLAN_BYTES} bytes: split the rule"
    );
    validate_plan(&plan, &rule.contract)?;
    Ok(plan)
}
