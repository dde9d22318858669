//! Patterns that pass `check`, and that only `backend: arrow` can evaluate.

use rulebound_core::{Dialect, Reason};
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{OfflineDeployment, assert_contains_all, build_copy_flow, format_diagnostics};

fn compile_for_pushdown(flow: &str) -> String {
    assert_eq!(format_diagnostics(flow), "");
    let mut offline = OfflineDeployment::new(flow, Dialect::Postgres);
    offline.deployment.backend = Some(Backend::Pushdown);
    let error = offline.compile_rules().err().unwrap_or_else(|| panic!("it compiled: {flow}"));
    assert_eq!(error.reason, Reason::InvalidFile);
    error.message
}

#[test]
fn pushdown_refuses_an_unportable_pattern_with_its_rewrite() {
    for (pattern, expected) in [
        ("a|ab", "`ounces|ounce`"),
        ("a*?[0-9]+", "lazy"),
        ("a?(ab)?", "empty match"),
        ("x*", "empty match"),
        ("\\bx", "(^|\\W)"),
        ("(?m)^x", "line boundaries"),
        ("a{1,256}", "255"),
        ("(?:a*)*?c", "can be empty"),
    ] {
        let rule = format!("steps: [{{regex_replace: {{column: t, pattern: '{pattern}', with: X}}, name: clean_t}}]");
        let message = compile_for_pushdown(&build_copy_flow("id: integer, t: text", &rule));
        assert_contains_all(message, &["step `clean_t`", expected, "`backend: arrow`"]);
    }
}

#[test]
fn pushdown_names_the_check_with_a_nested_unportable_pattern() {
    let flow = r#"
flow: f
datasets: {src: {columns: {t: text}}}
rules:
  r:
    from: src
    checks:
      - not_null: t
      - {row_count: {}, name: pairs, when: "length(regex_extract(t, '(ab)+', 1)) > 0"}
"#;
    assert_contains_all(compile_for_pushdown(flow), &["check `pairs`", "`((?:ab)+)`", "`backend: arrow`"]);
}
