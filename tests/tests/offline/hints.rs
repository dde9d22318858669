//! A hint, if followed, gives a flow that compiles.

use regex::Regex;
use rulebound_core::types::DataType;
use rulebound_tests::harness::{build_flow, format_diagnostics};

fn build_hint_flow(source_type: DataType, target_type: DataType, steps: &str) -> String {
    let [source, target] = [source_type, target_type].map(|ty| format!("v: '{ty}'"));
    build_flow(&source, "", &target, &format!("write: replace, steps: [{steps}]"))
}

/// The `cast` steps that a diagnostic proposes, each followed by a comma.
fn extract_cast_steps(diagnostic: &str) -> String {
    Regex::new("`(cast: [^`]+)`").unwrap().captures_iter(diagnostic).map(|step| format!("{{{}}}, ", &step[1])).collect()
}

fn list_types() -> impl Iterator<Item = DataType> {
    DataType::list_examples().chain([DataType::Decimal { precision: 65, scale: 30 }])
}

#[test]
fn proposed_casts_compile_for_every_pair_of_types() {
    for (from, to) in list_types().flat_map(|from| list_types().map(move |to| (from, to))) {
        for steps in [String::new(), format!("{{cast: {{column: v, to: '{to}'}}}}")] {
            let diagnostic = format_diagnostics(&build_hint_flow(from, to, &steps));
            let proposed = extract_cast_steps(&diagnostic);
            if from.is_ordered() && to.is_ordered() && !diagnostic.is_empty() {
                assert_eq!(format_diagnostics(&build_hint_flow(from, to, &proposed)), "", "{diagnostic}");
            } else {
                assert_eq!(proposed, "", "{diagnostic}");
            }
        }
    }
}

#[test]
fn proposed_conversions_of_an_operand_compile() {
    let inline_cast = Regex::new(r"`cast\(x as ([^`]+)\)`").unwrap();
    for ty in list_types() {
        for expression in ["lower(v)", "round(v, 1)", "v || 'a'", "year(v)", "not v", "abs(v)", "substring('a', v)"] {
            let build_with = |steps: &str, expression: &str| {
                let rule = format!("write: replace, steps: [{steps}{{derive: {{n: \"{expression}\"}}}}]");
                build_flow(&format!("id: integer, v: '{ty}'"), "", "id: integer", &rule)
            };
            let diagnostic = format_diagnostics(&build_with("", expression));
            if !ty.is_ordered() {
                assert!(diagnostic.contains("read a view") && !diagnostic.contains("`cast"), "{diagnostic}");
                continue;
            }
            let operand =
                inline_cast.captures(&diagnostic).map_or("v".into(), |cast| format!("cast(v as {})", &cast[1]));
            let fixed = build_with(&extract_cast_steps(&diagnostic), &expression.replace('v', &operand));
            assert_eq!(format_diagnostics(&fixed), "", "{diagnostic}");
        }
    }
}

#[test]
fn hints_do_not_propose_what_is_refused() {
    let columns = "id: integer, t: text, j: json, f: double";
    for (rule, expected, unexpected) in [
        (
            "into: dst, steps: [{aggregate: {by: id, measures: {m: median(f)}}}]",
            "unknown function or operator `median`",
            "inside an aggregate",
        ),
        ("checks: [{measure: stddev(id), fail: 1}]", "unknown function or operator `stddev`", "inside an aggregate"),
        ("checks: [{measure: id, fail: 1}]", "inside an aggregate", "`by`"),
        ("into: dst, steps: [{aggregate: {by: id, measures: {m: j}}}]", "inside `count`", "`max`"),
        ("checks: [{assert: count(*) > 0}]", "a `measure` check", "cast"),
        ("checks: [{references: {dataset: src, match: {id: t}}}]", "read a view", "earlier step"),
        ("into: dst, steps: [{filter: j = t}]", "read a view", "cast"),
        ("into: dst, steps: [{filter: f = t}]", "cast(x as double)", "one of them"),
        ("into: dst, steps: [{normalize_text: {column: j, trim: true}}]", "read a view", "cast"),
        ("into: dst, steps: [{normalize_text: {column: id, trim: true}}]", "cast: {column: id, to: text}", "view"),
        (
            "into: dst, steps: [{cast: {column: t, to: timestamp, formats: '%F %T%z'}}]",
            "cast to timestamptz first",
            "times in UTC",
        ),
        (
            "into: dst, steps: [{cast: {column: t, to: date, formats: '%F %T%z'}}]",
            "cast to timestamptz first",
            "timestamp first",
        ),
    ] {
        let diagnostic =
            format_diagnostics(&build_flow(columns, "id", "id: integer", rule).replacen("into: dst, ", "", 1));
        assert!(diagnostic.contains(expected) && !diagnostic.contains(unexpected), "{rule}: {diagnostic}");
    }
}
