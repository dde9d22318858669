//! The first byte picks a reader: flow, expression, pattern, plan, logical plan, or a plan's SQL.
#![no_main]

use std::sync::LazyLock;

use rulebound_compiler_core::SourceFile;
use rulebound_core::Dialect;
use rulebound_plan::{
    Sql,
    documents::{DatasourceProfile, Id, PROFILE, Pipeline, Plan, PlanBody, RuleVersion},
    logical::{LogicalPlan, validate_plan},
};
use rulebound_sql as sql;
use serde_json::{Value, json};

fn check(text: String) {
    rulebound_compiler_core::diagnose(&SourceFile { name: String::new(), text }, None);
}

fn check_step(step: Value) {
    let dataset = json!({"key": "i", "columns": {"i": "integer", "t": "text", "m": "decimal(9,2)", "d": "date"}});
    let rule = json!({"from": "a", "into": "b", "steps": [step]});
    check(json!({"flow": "f", "datasets": {"a": dataset, "b": dataset}, "rules": {"r": rule}}).to_string());
}

/// `text` is a logical plan. It is validated as the plan of the first rule of the golden flow `steps`.
fn validate_logical_plan(text: &str) -> Option<()> {
    static VERSION: LazyLock<RuleVersion> = LazyLock::new(|| {
        rulebound_compiler_core::check_flow(include_str!("../../tests/golden/steps/flow.yaml"))
            .unwrap()
            .versions
            .remove(0)
    });
    let logical: LogicalPlan = serde_json::from_str(text).ok()?;
    assert_eq!(serde_json::from_str::<LogicalPlan>(&serde_json::to_string(&logical).unwrap()).unwrap(), logical);
    assert!(!logical.to_string().contains(|c: char| c.is_control() && c != '\n'));
    let name = VERSION.rule.clone();
    let plan = Plan {
        profile: PROFILE.into(),
        deployment: name.clone(),
        rule: name.clone(),
        rule_version: Id([0; 32]),
        datasource: DatasourceProfile { name, uid: String::new(), dialect: Dialect::Postgres, capabilities: [].into() },
        relations: Vec::new(),
        backend: rulebound_plan::documents::Backend::Arrow,
        body: PlanBody::Write(Pipeline { steps: logical.list_reported_steps(), stages: Vec::new() }),
        logical: Some(logical),
        queries: Vec::new(),
    };
    validate_plan(&plan, &VERSION.contract).ok()
}

libfuzzer_sys::fuzz_target!(|input: &str| {
    let Some((reader, text)) = input.split_at_checked(1) else { return };
    let as_sql = || Sql { text: text.into(), params: Vec::new() };
    match reader {
        "f" => check(text.into()),
        "e" => check_step(json!({"derive": {"x": text}})),
        "r" => check_step(json!({"regex_replace": {"column": "t", "pattern": text, "with": "$1"}})),
        "j" => drop(serde_json::from_str::<Plan>(text)),
        "l" => _ = validate_logical_plan(text),
        "p" => drop(sql::parse_query(&as_sql(), Dialect::Postgres)),
        "m" => drop(sql::parse_query(&as_sql(), Dialect::Mysql)),
        _ => {}
    }
});
