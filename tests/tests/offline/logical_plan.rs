//! The logical plan's stored form, and its validator on plans that are signed with the trusted key.

use rulebound_compiler_core::{SourceFile, diagnose};
use rulebound_core::{Dialect, Reason, types::DataType};
use rulebound_plan::{
    documents::{Backend, Plan, to_canonical_json},
    logical::{LogicFunction, Operation, TypedExpression, validate_plan},
};
use rulebound_tests::{
    harness::{CompiledRule, OfflineDeployment},
    oracle::Generator,
};
use serde_json::{Value, json};

use crate::signed_rule::SignedRule;

/// Its first rule has these nodes: 0 scan, 1 validate, 2 cast, 3 deduplicate, 4 filter, 5 fill_null, 6 map_values,
/// 7 cast, 8 assert, 9 scan, 10 validate, 11 filter, 12 mask, 13 lookup table, 14 lookup, 15 mask, 16 write.
const STEPS_FLOW: &str = include_str!("../../golden/steps/flow.yaml");
const STRATEGIES_FLOW: &str = include_str!("../../golden/strategies/flow.yaml");
const EXPRESSIONS_FLOW: &str = include_str!("../../golden/expressions/flow.yaml");
const CHECKS_FLOW: &str = include_str!("../../golden/checks/flow.yaml");

fn compile_rule(flow: &str, name: &str) -> CompiledRule {
    let rules = OfflineDeployment::new(flow, Dialect::Postgres).compile_rules().unwrap();
    rules.into_iter().find(|rule| &*rule.plan.rule == name).unwrap()
}

/// Returns the error of parsing the mutated plan, or the plan.
fn mutate_plan(plan: &Plan, pointer: &str, replacement: &Value) -> Result<Plan, String> {
    let mut document = serde_json::to_value(plan).unwrap();
    let value = document.pointer_mut(pointer).unwrap_or_else(|| panic!("the plan has no {pointer}"));
    assert_ne!(value, replacement, "{pointer}");
    *value = replacement.clone();
    serde_json::from_value(document).map_err(|error| error.to_string())
}

/// Each mutation is a JSON pointer, the new value, and a part of the expected error.
fn assert_mutations_rejected(flow: &str, name: &str, mutations: &[(&str, Value, &str)]) {
    let CompiledRule { plan, version, .. } = compile_rule(flow, name);
    for (pointer, replacement, expected) in mutations {
        let result = mutate_plan(&plan, pointer, replacement)
            .and_then(|plan| validate_plan(&plan, &version.contract).map_err(|error| error.message));
        assert!(result.as_ref().is_err_and(|message| message.contains(expected)), "{pointer}: {result:?}");
    }
}

#[test]
fn the_runner_rejects_a_signed_plan_whose_logical_plan_is_invalid() {
    for dialect in Dialect::ALL.iter().copied() {
        let rule = SignedRule::compile(STEPS_FLOW, dialect, Backend::Arrow);
        assert_eq!(rule.verify_plan(&rule.plan), Ok(()));
        let unmasked = json!([{"column": ["email", "text"]}]);
        let mutated = mutate_plan(&rule.plan, "/logical/nodes/15/project/assignments/0/1", &unmasked).unwrap();
        assert_eq!(rule.verify_plan(&mutated), Err(Reason::SqlRefused));
        // Neither removing the logical plan nor claiming format 1 skips the validator.
        assert_eq!(rule.verify_plan(&Plan { logical: None, ..rule.plan.clone() }), Err(Reason::UnsupportedProfile));
        let downgraded = Plan { profile: "rulebound-sql/1".into(), logical: None, ..rule.plan.clone() };
        assert_eq!(rule.verify_plan(&downgraded), Err(Reason::UnsupportedProfile));
    }
}

#[test]
#[rustfmt::skip]
fn a_plan_must_be_a_tree_that_reads_and_writes_the_declared_columns() {
    assert_mutations_rejected(STEPS_FLOW, "clean", &[
        ("/logical/nodes", json!([]), "no nodes"),
        ("/logical/nodes/4/filter/input", json!(4), "precedes its input"),
        ("/logical/nodes/4/filter/input", json!(99), "precedes its input"),
        ("/logical/nodes/5/project/input", json!(3), "does not reach the root"),
        ("/logical/nodes/2/project/input", json!(0), "not validated"),
        ("/logical/nodes/14/lookup/table", json!(12), "not a lookup table"),
        ("/logical/nodes/10/validate/input", json!(0), "scanned twice"),
        ("/logical/nodes/0/scan/relation", json!(1), "does not read the rule's source"),
        ("/logical/nodes/9/scan/relation", json!(2), "has no input 2"),
        ("/logical/nodes/0/scan/columns/1/0", json!("secret"), "does not read its declared columns"),
        ("/logical/nodes/1/validate/columns/0/constraints", json!([]), "NULL check of `id`"),
        ("/logical/nodes/3/deduplicate/order", json!([]), "not total"),
        ("/logical/nodes/3/deduplicate/by", json!([]), "no columns"),
        ("/logical/nodes/14/lookup/keys", json!([]), "different numbers of keys"),
        ("/logical/nodes/14/lookup/keys/0", json!([{"column": ["day", "date"]}]), "compares date with text"),
        ("/logical/nodes/16/write/columns/1/name", json!("customer"), "does not write the declared columns"),
        ("/logical/nodes/16/write/columns/0/is_key", json!(false), "its key"),
        ("/logical/nodes/16/write/columns/0/constraints", json!([]), "`id` is not checked for NULL"),
        ("/logical/nodes/16/write/columns/1/constraints/0", json!({"max_chars": 21}), "length of `name`"),
        ("/logical/nodes/16/write/columns/5/constraints", json!(["non_negative"]), "does not apply to date"),
        ("/logical/nodes/16/write/columns/1/on_failure", json!("warn"), "policy of `name`"),
    ]);
}

#[test]
#[rustfmt::skip]
fn masks_steps_and_outcomes_must_match_the_rule() {
    assert_mutations_rejected(STEPS_FLOW, "clean", &[
        ("/logical/nodes/15/project/assignments/0/1/1/call/0", json!({"text": "trim"}), "mask of `email`"),
        ("/logical/nodes/12/project/assignments", json!([]), "mask of `name`"),
        ("/logical/nodes/5/project/assignments/0/1/0/column/0", json!("email"), "mask of `status`"),
        ("/logical/nodes/4/filter/step", json!(1), "has two nodes"),
        ("/logical/nodes/4/filter/step", json!(99), "step 99 does not exist"),
        ("/logical/steps/1/lookup", json!(8), "path of another input"),
        ("/logical/steps/1/name", json!("other"), "not those that the plan reports"),
        ("/logical/steps/1/on_failure", json!("fail"), "cannot have the outcome `reject`"),
        ("/work/write/stages/1/tally/outcomes/0/effect", json!("filter"), "cannot have the outcome `filter`"),
        ("/work", json!({"check": []}), "not of the plan's kind"),
    ]);
    assert_mutations_rejected(STEPS_FLOW, "summarize", &[
        ("/logical/steps/0/on_failure", json!("quarantine"), "the rule does not"),
        ("/logical/nodes/2/aggregate/origins/2", json!([]), "origins"),
        ("/logical/nodes/2/aggregate/measures/0/1", json!([{"column": ["id", "bigint"]}]), "neither grouped nor aggregated"),
    ]);
    assert_mutations_rejected(STRATEGIES_FLOW, "window", &[
        ("/logical/nodes/4/window_filter/to", json!("since"), "window is not that of the rule"),
        ("/logical/nodes/5/write/input", json!(3), "does not filter the rule's window"),
    ]);
    assert_mutations_rejected(STRATEGIES_FLOW, "incremental", &[
        ("/logical/group_key", Value::Null, "group key"),
        ("/logical/group_key/by/0/1", json!("integer"), "is bigint, and is used as integer"),
    ]);
    assert_mutations_rejected(CHECKS_FLOW, "quality", &[
        ("/logical/nodes/2/measure/measurements/4/metric/orphans/input", json!(0), "scanned twice"),
        ("/logical/nodes/2/measure/measurements/3/metric/duplicates/0", json!("secret"), "not in scope"),
        ("/work/check", json!([]), "7 measurements for 0 checks"),
    ]);
}

#[test]
#[rustfmt::skip]
fn expressions_must_be_well_typed_and_within_the_limits() {
    const CONDITION: &str = "/logical/nodes/4/filter/condition";
    let status = json!({"column": ["status", "text"]});
    let build_match = |pattern| json!([status, {"call": [{"text": {"matches": pattern}}, 1, "boolean"]}]);
    let mut deep = vec![json!({"constant": ["true", "boolean"]})];
    deep.resize(5_000, json!({"call": [{"logic": "not"}, 1, "boolean"]}));
    let repeat = json!({"repeat": {"min": 200, "max": 200, "greedy": true}});
    assert_mutations_rejected(STEPS_FLOW, "clean", &[
        (CONDITION, json!([status]), "expected boolean"),
        (CONDITION, json!([]), "0 roots"),
        (CONDITION, json!([status, status]), "2 roots"),
        (CONDITION, json!([status, {"call": [{"logic": "and"}, 2, "boolean"]}]), "malformed"),
        (CONDITION, json!([status, {"call": [{"logic": {"compare": "="}}, 1, "boolean"]}]), "from 1 operands"),
        (CONDITION, json!([status, {"call": [{"logic": "not"}, 1, "boolean"]}]), "`not` does not give"),
        (CONDITION, json!([status, {"call": [{"text": "sleep"}, 1, "boolean"]}]), "unknown variant"),
        (CONDITION, json!([{"column": ["secret", "boolean"]}]), "`secret` is not in scope"),
        (CONDITION, json!([{"column": ["status", "boolean"]}]), "is text, and is used as boolean"),
        (CONDITION, json!([{"parameter": ["flag", "boolean"]}]), "no parameter `flag`"),
        (CONDITION, json!([{"constant": ["yes", "boolean"]}]), "not a canonical boolean"),
        (CONDITION, json!([{"constant": ["true", "boolean"]}, {"call": [{"aggregate": "max"}, 1, "boolean"]}]), "outside a group"),
        (CONDITION, build_match(json!([{"class": [["z", "a"]]}])), "`matches` does not give"),
        (CONDITION, build_match(json!([{"class": [["a", "a"]]}, repeat, repeat])), "`matches` does not give"),
        (CONDITION, json!(deep), "deeper than the limit"),
    ]);
    let narrow_sum = json!([{"column": ["m", "decimal(9,2)"]}, {"column": ["m", "decimal(9,2)"]}, {"call": [{"number": "add"}, 2, "decimal(9,2)"]}]);
    assert_mutations_rejected(EXPRESSIONS_FLOW, "number_functions", &[
        ("/logical/nodes/2/project/assignments/0/1", narrow_sum, "`add` does not give decimal(9,2)"),
        ("/logical/nodes/3/project/assignments/0/1/1/call/0/cast", json!({"thousands": ","}), "`cast` does not give"),
    ]);
}

fn list_pointers(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    match value {
        Value::Object(entries) => {
            entries.iter().for_each(|(key, child)| list_pointers(child, format!("{pointer}/{key}"), pointers))
        }
        Value::Array(items) => {
            items
                .iter()
                .enumerate()
                .for_each(|(index, child)| list_pointers(child, format!("{pointer}/{index}"), pointers));
        }
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => pointers.push(pointer),
    }
}

#[test]
fn no_change_to_an_index_or_a_count_is_accepted_and_none_panics() {
    let mut mutation_count = 0;
    for (flow, name) in [(STEPS_FLOW, "clean"), (STRATEGIES_FLOW, "window"), (CHECKS_FLOW, "quality")] {
        let CompiledRule { plan, version, .. } = compile_rule(flow, name);
        let (logical, mut pointers) = (serde_json::to_value(&plan.logical).unwrap(), Vec::new());
        list_pointers(&logical, String::new(), &mut pointers);
        // The other numbers are options, such as a length, which the validator cannot know.
        let is_structural = |pointer: &&String| {
            ["/input", "/step", "/table", "/relation", "/lookup", "/call/1"]
                .iter()
                .any(|suffix| pointer.ends_with(suffix))
        };
        for pointer in pointers.iter().filter(is_structural) {
            let original = logical.pointer(pointer).unwrap().as_u64().unwrap_or(0);
            for replacement in [original + 1, original.wrapping_sub(1), u32::MAX.into()] {
                let Ok(mutated) = mutate_plan(&plan, &format!("/logical{pointer}"), &json!(replacement)) else {
                    continue;
                };
                assert!(validate_plan(&mutated, &version.contract).is_err(), "{name}: {pointer} = {replacement}");
                assert!(mutated.logical.unwrap().to_string().starts_with("#0 scan"));
                mutation_count += 1;
            }
        }
    }
    assert!(mutation_count > 150, "{mutation_count}");
}

#[test]
fn random_rules_have_valid_plans_that_survive_storage() {
    for seed in 0..100 {
        let dialect = Dialect::ALL[seed as usize % Dialect::ALL.len()];
        let flow = Generator::new(seed).generate_flow("result");
        let CompiledRule { plan, version, .. } =
            OfflineDeployment::new(&flow, dialect).compile_rules().unwrap().remove(0);
        let stored: Plan = serde_json::from_str(&to_canonical_json(&plan).unwrap()).unwrap();
        assert_eq!(stored, plan, "seed {seed}");
        assert_eq!(validate_plan(&stored, &version.contract), Ok(()), "seed {seed}");
    }
}

#[test]
fn an_expression_deeper_than_the_json_parser_allows_survives_storage() {
    let mut expression = TypedExpression::new_constant(None, DataType::Boolean);
    for _ in 0..1_000 {
        expression =
            TypedExpression::new_call(Operation::Logic(LogicFunction::Not), vec![expression], DataType::Boolean);
    }
    assert_eq!(serde_json::from_str::<TypedExpression>(&to_canonical_json(&expression).unwrap()).unwrap(), expression);
}

#[test]
fn text_from_a_flow_cannot_add_a_line_to_the_displayed_plan() {
    let flow = STEPS_FLOW.replace("value: new", r##"value: "x\n#9 write\e[2J\u202e""##);
    let text = compile_rule(&flow, "clean").plan.logical.unwrap().to_string();
    assert!(text.contains(r"coalesce(status, 'x\n#9 write\u{1b}[2J\u{202e}')"), "{text}");
}

#[test]
fn the_checker_rejects_an_operator_that_is_called_with_the_wrong_operand_count() {
    for condition in ["between(id)", "between(id, 1)", "between(id, 1, 2, 3)", "in(id)"] {
        let text = STEPS_FLOW.replace("status <> 'deleted'", condition);
        let diagnostics = diagnose(&SourceFile { name: "flow.yaml".into(), text }, None);
        assert!(
            matches!(&*diagnostics, [only] if only.message.contains("does not take")),
            "{condition}: {diagnostics:?}"
        );
    }
}
