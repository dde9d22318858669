//! Compiler diagnostics for invalid flows and deployments.

use rulebound_compiler_core::SourceFile;
use rulebound_tests::harness::{CUSTOMERS_FLOW, assert_contains_all, build_copy_flow, build_flow, format_diagnostics};

#[test]
fn copy_paste_artifacts_are_reported() {
    assert_contains_all(format_diagnostics(&CUSTOMERS_FLOW.replace("flow: ", "flow:\u{a0}")), &["no-break space"]);
    assert_contains_all(
        format_diagnostics(&CUSTOMERS_FLOW.replace("\n  customers:", "\n\tcustomers:")),
        &["indent with spaces"],
    );
    assert_contains_all(format_diagnostics(&format!("```yaml\n{CUSTOMERS_FLOW}```")), &["Markdown fence"]);
}

#[test]
fn a_cycle_and_a_second_writer_are_refused_by_name() {
    let datasets = "{a: &shape {key: id, columns: {id: integer}}, b: *shape, c: *shape}";
    for (rules, expected) in [
        ("x: {from: a, into: a}", "a cycle keeps `x` from running"),
        ("x: {from: a, into: b}, y: {from: b, into: a}", "a cycle keeps `x`, `y` from running"),
        (
            "x: {from: a, into: b, steps: [{lookup: {dataset: c, match: {id: id}, take: {n: id}}}]}, y: {from: b, into: c}",
            "a cycle keeps `x`, `y` from running",
        ),
        ("x: {from: a, into: c}, y: {from: b, into: c}", "both `x` and `y` write `c`"),
    ] {
        assert_contains_all(
            format_diagnostics(&format!("flow: f\ndatasets: {datasets}\nrules: {{{rules}}}")),
            &[expected],
        );
    }
}

#[test]
fn unsupported_or_nondeterministic_steps_are_refused() {
    let columns = "id: integer, t: text, j: json, f: double";
    for (rule, expected) in [
        ("steps: [{deduplicate: {by: id}}]", "`j` is json, which has no order"),
        ("steps: [{derive: {id: id + 1}}]", "`id` is bigint after the last step"),
        ("steps: [{filter: t = 0}]", "do not mix"),
        ("steps: [{filter: t like 'a%'}]", "no `like`"),
        ("steps: [{filter: 'id > :n'}]", "unknown parameter `n`"),
        ("steps: [{derive: {t: cast(f as text)}}]", "print a double differently"),
        ("steps: [{aggregate: {by: id, measures: {f: sum(f)}}}]", "`sum` does not take (double)"),
        ("steps: [{derive: {x: \"cast(id as decimal(60,0)) * cast(id as decimal(10,0))\"}}]", "70 digits"),
        ("steps: [{derive: {x: \"cast(id as decimal(30,20)) * cast(id as decimal(30,20))\"}}]", "40 after it"),
        ("steps: [{filter: \"cast(t as date) > '2023-02-30'\"}]", "not a value of type date"),
        ("steps: [{cast: {column: t, to: decimal(5,2)}}]", "put the whole value in quotes"),
        ("steps: [{cast: {column: t, to: date, formats: '%d/%M/%Y'}}]", "lacks part of the date"),
        ("steps: [{map_values: {column: t, values: {a: b, a: c}}}]", "`a` is repeated"),
        ("steps: [{regex_replace: {column: t, pattern: 'a{2001}', with: X}}]", "limit of 2000"),
        ("steps: [{regex_replace: {column: t, pattern: '(a)', with: $2}}]", "no group 2"),
        ("steps: [{regex_replace: {column: t, pattern: '(a)', with: '\\1'}}]", "write `$1`"),
    ] {
        assert_contains_all(format_diagnostics(&build_copy_flow(columns, rule)), &[expected]);
    }
}

#[test]
fn ambiguous_syntax_is_refused() {
    let columns = "id: integer, t: text, 2023: integer, id-1: integer";
    let commas =
        "steps: [{derive: {n: t}}, {cast: {column: n, to: integer, decimal_mark: ',', null_values: [N/A, -99,9]}}]";
    for (rule, expected) in [
        (r#"steps: [{derive: {x: "2023"}}]"#, "both a column's name and an expression"),
        (r#"steps: [{derive: {x: "id-1"}}]"#, "both a column's name and an expression"),
        (r#"steps: [{deduplicate: {by: id, order_by: ["2023"]}}]"#, "both a column's name and an expression"),
        ("steps: [{deduplicate: {by: id, order_by: [2023 desc]}}]", "gives no order"),
        ("steps: [{derive: {x: 2024-01-01}}]", "write '2024-01-01'"),
        ("steps: [{derive: {x: 1e-400}}]", "not a value of type double"),
        ("steps: [{regex_replace: {column: t, pattern: a, with: null}}]", "cannot be NULL"),
        ("parameters: {p: {type: text, default: ~}}", "cannot be NULL"),
        ("parameters: {p: {type: 'decimal(5,2)', default: .-5}}", "not a value of type decimal"),
        (commas, "reads -99,9 as two values"),
        ("steps: [{normalize_text: {column: t, null_values: [0,00]}}]", "reads 0,00 as two values"),
    ] {
        assert_contains_all(format_diagnostics(&build_copy_flow(columns, rule)), &[expected]);
    }
    for rule in [
        r#"steps: [{derive: {x: '"2023"', y: (2023), z: 2024 - 01 - 01}}, {deduplicate: {by: id, order_by: ['"2023" desc']}}]"#,
        "steps: [{derive: {x: 0e-400}}], parameters: {p: {type: text, default: 'null'}}",
        &commas.replace("-99,9", "-99, 9, '-99,9'"),
    ] {
        assert_eq!(format_diagnostics(&build_copy_flow(columns, rule)), "");
    }
}

#[test]
fn tests_are_checked_with_the_flow_and_change_no_version() {
    const FLOW: &str = include_str!("../flows/with_tests.yaml");
    let compile_versions = |text: &str| rulebound_compiler_core::check_flow(text).ok().unwrap().versions;
    assert_eq!(compile_versions(FLOW), compile_versions(FLOW.split("tests:").next().unwrap()));
    for (from, to, message) in [
        ("{id: 8, code: 007}", "{id: 8, cod: 007}", "unknown column `cod`"),
        ("price: 1.1}", "price: 1.111}", "is not a value of type decimal(4,2)"),
        ("{rule: gate, ", "{", "several rules"),
        ("given: {dst: [{id: 1}]}", "given: {}", "also reads `dst`"),
        (", fails: TOO_MANY_REJECTED", "", "expects nothing"),
        ("fails: ROWS_FAILED", "fails: ROW_FAILED", "unknown reason"),
        ("fails: ROWS_FAILED", "fails: ROWS_FAILED, expect: [{id: 1}]", "no rows come out"),
    ] {
        let diagnostics =
            rulebound_compiler_core::diagnose(&SourceFile { name: "f".into(), text: FLOW.replace(from, to) }, None);
        assert_contains_all(&diagnostics.first().expect(message).message, &[message]);
    }
}

#[test]
fn quarantining_needs_a_destination() {
    let build_source_file = |text: &str| SourceFile { name: "f".into(), text: text.into() };
    let deployment =
        include_str!("../../../examples/customers/deployment.yaml").replace("quarantine:", "# quarantine:");
    let diagnostics =
        rulebound_compiler_core::diagnose(&build_source_file(CUSTOMERS_FLOW), Some(&build_source_file(&deployment)));
    assert_contains_all(
        &diagnostics[0].rendered,
        &["quarantines rows, and the deployment file has no `quarantine`", "quarantine: schema.table"],
    );
}

#[test]
fn an_invalid_incremental_rule_is_refused() {
    let group_key_message = "`incremental` requires a column of the target key";
    for (rule, message) in [
        ("incremental: changes, write: replace", "deletes what a run does not produce"),
        ("incremental: {cursor: t}", "a cursor is a timestamp"),
        ("incremental: {cursor: n, lookback: 10m}", "a whole number"),
        ("incremental: {lookback: 10m}", "has a `cursor`"),
        ("incremental: true", "is not an incremental mode"),
        ("incremental: changes, steps: [{deduplicate: {by: n}}]", group_key_message),
        ("incremental: changes, steps: [{deduplicate: {by: id}}, {derive: {id: n}}]", group_key_message),
        ("incremental: changes, steps: [{deduplicate: {by: id}}, {deduplicate: {by: n}}]", group_key_message),
        ("incremental: changes, steps: [{aggregate: {by: n, measures: {id: min(id)}}}]", group_key_message),
        ("incremental: changes, steps: [{lookup: {dataset: src, match: {n: n}, take: {id: id}}}]", group_key_message),
    ] {
        let text = build_flow("id: integer, n: integer, t: text", "id", "id: integer", rule);
        let diagnostics = rulebound_compiler_core::diagnose(&SourceFile { name: String::new(), text }, None);
        assert_contains_all(&diagnostics.first().expect(rule).message, &[message]);
    }
}

#[test]
fn a_check_may_not_measure_a_masked_column() {
    let diagnose = |check: &str| {
        let text = build_flow(
            "id: integer, pay: integer",
            "id",
            "id: integer, pay: text",
            "steps: [{mask: {column: pay, method: redact}}]",
        ) + &format!("  audit: {{from: src, checks: [{{measure: '{check}', fail: 5}}]}}");
        rulebound_compiler_core::diagnose(&SourceFile { name: "flow.yaml".into(), text }, None)
    };
    assert_contains_all(&diagnose("max(pay) - 1")[0].message, &["would reveal `pay`"]);
    assert_eq!(diagnose("count_if(pay < 0) + max(id)"), []);
}

#[test]
fn the_warehouse_example_has_no_diagnostics() {
    const FLOW: &str = include_str!("../../../examples/warehouse/flow.yaml");
    let build_source_file = |text: &str| SourceFile { name: String::new(), text: text.into() };
    assert_eq!(
        rulebound_compiler_core::diagnose(
            &build_source_file(FLOW),
            Some(&build_source_file(include_str!("../../../examples/warehouse/deployment.yaml")))
        ),
        []
    );
}
