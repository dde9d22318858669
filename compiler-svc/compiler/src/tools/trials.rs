//! Compiles a rule for a preview, or for its tests.

use rulebound_core::{
    Dialect, Result,
    names::{Label, Name},
    types::DataType,
};
use rulebound_plan::documents::{
    Access, Backend, Binding, BoundRelation, Collation, Column, DatasourceProfile, Effect, Id, RuleVersion, Snapshot,
    Storage, TableSchema, Test, Trial, get_fixture_relation,
};
use rulebound_sql::{
    Collate,
    program::{QUARANTINE_COLUMNS, QUARANTINE_KEY},
};

use super::PlanBundle;
use crate::{
    CheckedFlow,
    compile::{PlanOptions, assemble_plan},
    language::check_stored_version,
};

/// A trial is never incremental, and retains every failed row.
fn compile_trial(
    deployment: &Label,
    version: &RuleVersion,
    relations: Vec<(Binding, Snapshot)>,
    backend: Backend,
    tests: Vec<Test>,
) -> Result<Trial> {
    let mut rule = check_stored_version(version)?;
    rule.group_key = None;
    rule.contract.output.iter_mut().for_each(|output| output.incremental = None);
    let bound_relations = relations.iter().map(|(binding, snapshot)| {
        Ok((BoundRelation { binding: binding.clone(), snapshot: Id::hash_json(snapshot)? }, snapshot))
    });
    let options =
        PlanOptions { backend: Some(backend), retained_effects: &[Effect::Quarantine, Effect::Reject, Effect::Fail] };
    let plan = assemble_plan(deployment, version, &rule, &bound_relations.collect::<Result<Vec<_>>>()?, options)?;
    Ok(Trial {
        plan,
        contract: rule.contract,
        snapshots: relations.into_iter().map(|(_, snapshot)| snapshot).collect(),
        tests,
    })
}

pub fn compile_preview(PlanBundle { plan, version, snapshots, .. }: PlanBundle) -> Result<Trial> {
    let compile_for_backend = |backend| {
        let bindings = plan.relations.iter().map(|bound| bound.binding.clone());
        compile_trial(
            &plan.deployment,
            &version,
            bindings.zip(snapshots.iter().cloned()).collect(),
            backend,
            Vec::new(),
        )
    };
    match compile_for_backend(plan.backend) {
        // A plan of format 1 runs on `pushdown` even with a `hash` mask, which now compiles only for `arrow`.
        Err(_) if plan.is_format_1() => compile_for_backend(Backend::Arrow),
        result => result,
    }
}

/// Compiles one trial for each rule that has tests, for `arrow`, which has the whole language. `temporary_schema` is the schema of the fixture tables.
pub fn compile_tests(
    flow: &CheckedFlow,
    datasource: &DatasourceProfile,
    temporary_schema: &Name,
) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for version in &flow.versions {
        let rule_tests = flow.tests.iter().filter(|(rule, _)| *rule == version.rule);
        let tests: Vec<Test> = rule_tests.map(|(_, test)| test.clone()).collect();
        if !tests.is_empty() {
            let relations = bind_fixture_tables(version, datasource, temporary_schema);
            trials.push(compile_trial(&version.flow, version, relations, Backend::Arrow, tests)?);
        }
    }
    Ok(trials)
}

/// Binds each dataset of the rule, and its quarantine, to a temporary table.
fn bind_fixture_tables(
    RuleVersion { contract, .. }: &RuleVersion,
    datasource: &DatasourceProfile,
    temporary_schema: &Name,
) -> Vec<(Binding, Snapshot)> {
    let mut datasets = contract.list_inputs().chain(contract.output.iter().map(|output| &output.dataset));
    let relations = contract.list_required_bindings().into_iter().enumerate().map(|(index, (dataset, access))| {
        let (columns, key): (Vec<_>, Vec<_>) = match datasets.next() {
            Some(dataset) => (
                dataset.columns.iter().map(|field| (field.name.clone(), field.ty)).collect(),
                dataset.key.iter().filter(|_| access != Access::Read).cloned().collect(),
            ),
            None => (
                QUARANTINE_COLUMNS.iter().map(|(name, ty)| (Name::from_internal(name), *ty)).collect(),
                QUARANTINE_KEY.iter().map(Name::from_internal).collect(),
            ),
        };
        let relation = get_fixture_relation(temporary_schema, index);
        let binding = Binding {
            dataset: dataset.clone(),
            datasource: datasource.name.clone(),
            relation: relation.clone(),
            access,
            allow_cascade: false,
        };
        let schema = build_fixture_schema(datasource.dialect, columns, key);
        (binding, Snapshot { datasource: datasource.clone(), relation, schema })
    });
    relations.collect()
}

/// The schema of the temporary table that the runner creates for `columns`.
fn build_fixture_schema(dialect: Dialect, columns: Vec<(Name, DataType)>, key: Vec<Name>) -> TableSchema {
    let build_column = |(name, ty): (Name, DataType)| {
        let storage = Storage::from_type(dialect, ty);
        let collation = (dialect == Dialect::Mysql && matches!(storage, Storage::Text { .. })).then(|| Collation {
            name: Name::from_internal(Collate::Utf8Bin.as_str()),
            charset: Name::from_internal("utf8mb4"),
            exact: true,
        });
        let nullable = !key.contains(&name);
        Column {
            name,
            native: ty.to_string(),
            storage,
            nullable,
            collation,
            generated: false,
            is_always_identity: false,
            optional: nullable,
        }
    };
    let columns = columns.into_iter().map(build_column).collect();
    TableSchema { columns, keys: vec![key.into_iter().collect()], ..TableSchema::default() }
}
