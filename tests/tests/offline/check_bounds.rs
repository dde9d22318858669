//! Bounds of quality checks that no data can cross.

use rulebound_compiler_core::{check_flow, language::check_stored_version};
use rulebound_tests::harness::{assert_contains_all, format_diagnostics};

fn build_check_flow(check: &str) -> String {
    let columns = "{k: smallint, price: 'decimal(4,2)', f: double, t: text, ok: boolean, at: timestamp}";
    format!("flow: f\ndatasets: {{src: {{columns: {columns}}}}}\nrules: {{r: {{from: src, checks: [{{{check}}}]}}}}")
}

#[test]
fn a_bound_that_cannot_be_crossed_is_refused_and_the_nearest_that_can_is_accepted() {
    for (check, unreachable, reachable) in [
        ("row_count: {}", "below: 50%", "below: 50"),
        ("row_count: {}", "below: 0", "below: 1"),
        ("row_count: {}, when: true", "below: 100%", "above: 0"),
        ("row_count: {}, when: ok", "below: 0%", "below: 50%"),
        ("row_count: {}, when: ok", "above: 100%", "above: 99.9%"),
        ("not_null: k", "above: 100%", "above: 0%"),
        ("assert: ok", "below: -1", "below: 1"),
        ("unique: k", "above: 100%", "above: 99%"),
        ("references: {dataset: src, match: {k: price}}", "below: 0", "above: 0"),
        ("freshness: at", "above: 4000000d", "below: 0s"),
        ("measure: count(*)", "below: 0", "below: 1"),
        ("measure: count(distinct t)", "below: -5", "above: 5"),
        ("measure: max(k)", "above: 32767", "above: 32766"),
        ("measure: min(price)", "below: -99.99", "below: -99.98"),
        ("measure: 'avg(price, 2)'", "above: 100", "above: 99"),
        ("measure: 'avg(cast(ok as integer), 2)'", "above: 1", "above: 0.99"),
        ("measure: 'divide(count_if(ok), count(*), 4)'", "above: 5", "above: 0.05"),
        ("measure: 'divide(count(*), count(t), 4)'", "below: 0", "above: 5"),
        ("measure: sum(length(t))", "below: 0", "above: 99999999999"),
        ("measure: sum(case when ok then -1 else 0 end)", "above: 0", "below: -1000"),
        ("measure: min(abs(f))", "below: 0", "below: 0.000001"),
        ("measure: max(month(at)) - 1", "above: 11", "above: 10"),
        ("measure: 'max(least(k, 7)) * -2'", "below: -14", "below: -13"),
        ("measure: max(k % 10)", "above: 10", "below: 0"),
    ] {
        for level in ["warn", "fail"] {
            let diagnose_bound =
                |bound| format_diagnostics(&build_check_flow(&format!("{check}, {level}: {{{bound}}}")));
            assert_contains_all(diagnose_bound(unreachable), &["can never be crossed", level]);
            assert_eq!(diagnose_bound(reachable), "", "{check}");
        }
    }
    for check in ["assert: true", "not_null: k, when: false", "measure: 1, fail: 5"] {
        assert_contains_all(
            format_diagnostics(&build_check_flow(check)),
            &["can never be crossed", "depend on a column"],
        );
    }
    assert_contains_all(
        format_diagnostics(&build_check_flow("row_count: {}, fail: {below: 50%}")),
        &["write a row count", "add `when`"],
    );
}

#[test]
fn a_stored_rule_version_with_such_a_bound_is_still_read() {
    let mut version = check_flow(&build_check_flow("row_count: {}, fail: {below: 12345}")).unwrap().versions.remove(0);
    version.definition = version.definition.replace("12345", "50%");
    assert_contains_all(&version.definition, &["50%"]);
    assert!(check_stored_version(&version).is_ok());
}
