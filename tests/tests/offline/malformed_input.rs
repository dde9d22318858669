//! Parsers and the verifier never panic on corrupted input. `fuzz/` has the coverage-guided version.

use std::{collections::BTreeSet, sync::LazyLock};

use fastrand::Rng;
use regex::Regex;
use rulebound_compiler_core::SourceFile;
use rulebound_core::Reason;
use rulebound_plan::documents::{Backend, Plan, to_canonical_json};
use rulebound_tests::{
    harness::{CUSTOMERS_FLOW, build_copy_flow},
    oracle::Generator,
};

use crate::signed_rule::{SignedRule, list_engines};

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "(", ")", "[", "]", "{", "}", ",", ":", "'", "\"", "\\", "\n", "\r", " ", "\0", "é", "😀", "-", "*", "&a ", "*a", "<<: ", "? ", "|", "$", "%", "^", ".", "9",
    "99999999999999999999", "1e999", "null", "case ", "cast(", " as ", " in ", "{0}", "(?i)", "\\p{L}", "\u{feff}", "---\n",
];

fn corrupt_text(text: &str, random: &mut Rng) -> String {
    let mut chars: Vec<char> = text.chars().collect();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=chars.len());
        let range = start..chars.len().min(start + random.usize(..6));
        let fragment: Vec<char> = if random.bool() {
            FRAGMENTS[random.usize(..FRAGMENTS.len())].chars().collect()
        } else {
            chars[range.clone()].repeat(random.usize(..3))
        };
        chars.splice(range, fragment);
    }
    chars.into_iter().collect()
}

#[test]
fn corrupted_flows_expressions_and_patterns_are_parsed_or_rejected() {
    let (mut random, mut rejected_count) = (Rng::with_seed(1), 0);
    let build_flow_with_step =
        |step: serde_json::Value| build_copy_flow("id: integer, t: text", &format!("steps: [{step}]"));
    for round in 0..6_000 {
        let text = match round % 4 {
            0 if round % 100 == 0 => corrupt_text(&Generator::new(round).generate_flow("result"), &mut random),
            0 | 1 => corrupt_text(CUSTOMERS_FLOW, &mut random),
            2 => build_flow_with_step(
                serde_json::json!({"filter": corrupt_text("case when id in (1, -2) then cast(t as decimal(5,2)) * 1.5 end between 0 and length(t || 'a')", &mut random)}),
            ),
            _ => build_flow_with_step(
                serde_json::json!({"regex_replace": {"column": "t", "pattern": corrupt_text(r"^(\d{1,3}|[a-z]+)\s*(?:oz\.?)?$", &mut random), "with": corrupt_text("${1}x", &mut random)}}),
            ),
        };
        let file = SourceFile { name: "f".into(), text };
        let diagnostics = rulebound_compiler_core::diagnose(&file, None);
        assert_eq!(diagnostics.is_empty(), rulebound_compiler_core::check_flow(&file.text).is_ok(), "{}", file.text);
        rejected_count += usize::from(!diagnostics.is_empty());
    }
    assert!((3_000..6_000).contains(&rejected_count), "{rejected_count}");
}

/// Extracts relations, function calls and any token that could start a comment, variable or second statement.
fn extract_sensitive_tokens(sql: &str) -> BTreeSet<String> {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        let identifier = r#"(?:"[^"]*"|`[^`]*`)"#;
        let relation = format!(r"(?:FROM|JOIN) (?:{identifier}(?:\.{identifier})?|\w+)");
        // Literals and other quoted identifiers match without capturing, which skips their contents.
        Regex::new(&format!(r#"'(?:[^'\\]|\\\\)*'|{identifier}|({relation}|\b[a-z_]\w*\(|--|/\*|[#;@'"`])"#)).unwrap()
    });
    PATTERN.captures_iter(sql).filter_map(|captures| Some(captures.get(1)?.as_str().into())).collect()
}

/// Checks the verifier's guarantees on a plan that it accepted, independently of its parser.
fn assert_same_access(original: &Plan, accepted: &Plan) {
    assert_eq!(
        (&accepted.profile, &accepted.rule, accepted.rule_version, &accepted.relations),
        (&original.profile, &original.rule, original.rule_version, &original.relations)
    );
    assert_eq!((&accepted.datasource, accepted.queries.len()), (&original.datasource, original.queries.len()));
    for (original, accepted) in original.queries.iter().zip(&accepted.queries) {
        assert!(accepted.text.starts_with("SELECT "), "{}", accepted.text);
        assert_eq!(accepted.params.len(), original.params.len());
        let [allowed, actual] = [original, accepted].map(|query| extract_sensitive_tokens(&query.text));
        assert!(allowed.iter().any(|token| token.starts_with("FROM ")), "{allowed:?}");
        assert_eq!(actual.difference(&allowed).next(), None, "{}", accepted.text);
    }
}

#[test]
fn a_corrupted_plan_is_rejected_or_gains_no_access() {
    // A `hash` mask is a compile error under `pushdown`.
    let flow = CUSTOMERS_FLOW.replace("method: hash", "method: redact");
    for (dialect, backend) in list_engines() {
        let rule = SignedRule::compile(&flow, dialect, backend);
        assert_eq!(rule.verify_plan(&rule.plan), Ok(()));
        let (body, mut random) = (to_canonical_json(&rule.plan).unwrap(), Rng::with_seed(2));
        let mut parsed_plans: Vec<Plan> =
            (0..2_000).filter_map(|_| serde_json::from_str(&corrupt_text(&body, &mut random)).ok()).collect();
        // A scan is a small part of its plan, so few of those corruptions reach it.
        for _ in 0..if backend == Backend::Arrow { 400 } else { 0 } {
            let mut plan = rule.plan.clone();
            plan.queries[0].text = corrupt_text(&plan.queries[0].text, &mut random);
            parsed_plans.push(plan);
        }
        let (mut accepted_count, mut rejected_count) = (0, 0);
        for plan in parsed_plans.into_iter().filter(|plan| *plan != rule.plan) {
            match rule.verify_plan(&plan) {
                Ok(()) => {
                    assert_same_access(&rule.plan, &plan);
                    accepted_count += 1;
                }
                Err(reason) => {
                    assert!(reason.is_refusal() || reason == Reason::NotFound, "{reason:?}");
                    rejected_count += 1;
                }
            }
        }
        assert!(rejected_count > 300 && accepted_count > 0, "{rejected_count} rejected, {accepted_count} accepted");
    }
}
