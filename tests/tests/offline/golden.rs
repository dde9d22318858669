//! Compares what each flow compiles to with the files in `tests/golden`. `UPDATE_EXPECT=1` rewrites those.

use std::fmt::Write;

use expect_test::expect_file;
use rulebound_core::{Dialect, names::Name};
use rulebound_plan::documents::{Backend, Storage};
use rulebound_tests::harness::{CompiledRule, OfflineDeployment};

const GOLDEN_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/golden");

fn assert_golden_files(name: &str, customize: impl Fn(&mut OfflineDeployment, Dialect)) {
    let flow = std::fs::read_to_string(format!("{GOLDEN_DIRECTORY}/{name}/flow.yaml")).unwrap();
    for dialect in Dialect::ALL.iter().copied() {
        let compile_flow = |flow: &str, backend| {
            let mut deployment = OfflineDeployment::new(flow, dialect).with_backend(backend);
            customize(&mut deployment, dialect);
            deployment.compile_rules().unwrap()
        };
        let arrow_rules = compile_flow(&flow, Backend::Arrow);
        // A `hash` mask is a compile error under `pushdown`.
        let pushdown_rules = compile_flow(&flow.replace("method: hash", "method: redact"), Backend::Pushdown);
        for (extension, rendered) in [
            ("txt", arrow_rules.iter().map(render_logical_plan).collect::<String>()),
            ("arrow.sql", arrow_rules.iter().map(render_queries).collect()),
            ("sql", pushdown_rules.iter().map(render_queries).collect()),
        ] {
            expect_file![format!("{GOLDEN_DIRECTORY}/{name}/{dialect}.{extension}")].assert_eq(&rendered);
        }
    }
}

/// As `explain` shows it, and as it is stored.
fn render_logical_plan(CompiledRule { plan, .. }: &CompiledRule) -> String {
    let logical = plan.logical.as_ref().unwrap();
    format!("rule {}\n{logical}{}\n\n", plan.rule, serde_json::to_string(logical).unwrap())
}

fn render_queries(CompiledRule { plan, .. }: &CompiledRule) -> String {
    let mut text = format!("-- rule {}\n-- {}\n", plan.rule, serde_json::to_string(&plan.body).unwrap());
    for query in &plan.queries {
        writeln!(text, "{};\n-- {:?}", query.text, query.params).unwrap();
    }
    text
}

#[test]
fn steps_compile_to_the_golden_files() {
    assert_golden_files("steps", |_, _| {});
}

#[test]
fn expressions_compile_to_the_golden_files() {
    assert_golden_files("expressions", |_, _| {});
}

#[test]
fn strategies_compile_to_the_golden_files() {
    assert_golden_files("strategies", |_, _| {});
}

#[test]
fn checks_compile_to_the_golden_files() {
    assert_golden_files("checks", |_, _| {});
}

#[test]
fn transfers_compile_to_the_golden_files() {
    assert_golden_files("transfers", |deployment, dialect| {
        let remote_dialect = if dialect == Dialect::Postgres { Dialect::Mysql } else { Dialect::Postgres };
        deployment.move_to_remote_datasource("remote_orders", remote_dialect);
    });
}

#[test]
fn column_constraints_compile_to_the_golden_files() {
    assert_golden_files("constraints", |deployment, dialect| {
        let mut columns = vec![
            ("code", "char(3)", Storage::Text { max_chars: Some(3), max_bytes: None, padded: true }),
            ("size", "enum", Storage::Enum { labels: vec!["S".into(), "M".into()], named: None }),
            ("ratio", "float", Storage::Float),
            ("seen", "timestamp(3)", Storage::Timestamptz { digits: 3 }),
        ];
        columns.extend(match dialect {
            Dialect::Postgres => vec![("price", "numeric", Storage::UnboundedDecimal)],
            Dialect::Mysql => vec![
                ("price", "decimal unsigned", Storage::Decimal { precision: 9, scale: 2, unsigned: true }),
                ("quantity", "int unsigned", Storage::Integer { bytes: 4, unsigned: true }),
                ("note", "tinytext", Storage::Text { max_chars: None, max_bytes: Some(255), padded: false }),
                ("digest", "binary(16)", Storage::Binary { max_bytes: Some(16), padded: true }),
                ("flag", "tinyint(1)", Storage::Boolean),
            ],
        });
        for dataset in ["raw_items", "items"] {
            let schema = deployment.get_schema_mut(dataset);
            for (name, native, storage) in &columns {
                let column = schema.columns.iter_mut().find(|column| &*column.name == *name).unwrap();
                (column.native, column.storage) = (native.to_string(), storage.clone());
            }
            if dialect == Dialect::Postgres {
                schema.btree_indexes.insert(["code", "quantity", "note"].map(Name::from_internal).into());
            }
        }
    });
}
