//! `explain`, `diff`, `status`, `report`, and JSON from every command.

use rulebound_core::Dialect;
use rulebound_plan::documents::{Backend, Id};
use rulebound_tests::harness::{CUSTOMERS_FLOW, StoreAccess, for_each_backend, for_each_dialect, with_environment};
use serde_json::json;

use crate::{assert_contains_all, build_copy_flow, build_flow};

#[tokio::test]
async fn explain_shows_the_sql_and_column_lineage() {
    for_each_backend(async |env| {
        env.publish_customers_example().await;
        let (output, plan) = (
            env.run_cli("explain d --json").await.parse_json(),
            StoreAccess::new(env).await.load_published_plan().await,
        );
        let normalize_whitespace = |sql: &str| sql.split_whitespace().collect::<Vec<_>>().join(" ");
        let statements = output["plans"][0]["statements"].as_array().unwrap();
        assert_eq!(
            statements.iter().map(|item| normalize_whitespace(item["sql"].as_str().unwrap())).collect::<Vec<_>>(),
            StoreAccess::new(env)
                .await
                .build_statements(&plan)
                .await
                .iter()
                .map(|item| normalize_whitespace(&item.statement.get_sql().text))
                .collect::<Vec<_>>()
        );
        let lineage = env.expand_schemas("is_big       computed  raw.raw_customers.amount");
        assert_contains_all(
            env.run_cli("explain d").await.expect_success(),
            &[
                &lineage,
                "\nlogical plan\ninput 0: raw_customers\n#0 scan input 0\n",
                "(status <> 'deleted')",
                if plan.backend == Backend::Arrow { "-- read input 0\nSELECT " } else { ": \"deleted\"" },
                &plan.rule_version.to_string(),
            ],
        );
    })
    .await;
}

#[tokio::test]
async fn a_column_is_explained_as_masked_only_if_all_its_inputs_are() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, email text, phone text)").await;
        let steps = "steps: [{mask: {column: email, method: redact}}, {derive: {phone: 'coalesce(phone, email)'}}]";
        env.publish_flow(&build_copy_flow("id: integer, email: text, phone: text", steps)).await;
        let output = env.run_cli("explain d --json").await.parse_json();
        let derivations: Vec<_> =
            output["plans"][0]["lineage"].as_array().unwrap().iter().map(|item| &item["how"]).collect();
        assert_eq!(derivations, ["copied", "masked", "partly masked"]);
    })
    .await;
}

#[tokio::test]
async fn commands_refuse_an_incomplete_apply() {
    const FLOW: &str = "flow: f
datasets: {src: &shape {key: id, columns: {id: integer}}, a: *shape, b: *shape}
rules: {a: {from: src, into: a}, b: {from: a, into: b}}";
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); CREATE TABLE clean.b (other integer)").await;
        assert_contains_all(env.expect_publish_error(FLOW).await, &["BINDING_MISMATCH"]);
        for command in ["preview d", "explain d", "diff d", "publish d"] {
            assert_contains_all(env.run_cli(command).await.stderr, &["did not finish"]);
        }
    })
    .await;
}

#[tokio::test]
async fn long_values_are_diffed_and_a_renamed_rule_leaves_no_failing_rows() {
    for_each_dialect(async |env| {
        let (long_text, columns) = ("x".repeat(60), "id: integer, t: text");
        env.execute_sql(&format!(
            "CREATE TABLE raw.src (id integer, t text); INSERT INTO raw.src VALUES (1, '{long_text}a'), (2, '12 ')"
        ))
        .await;
        let rule_options = "steps: [{assert: length(t) > 9, on_failure: quarantine}]";
        env.publish_flow(&build_copy_flow(columns, rule_options)).await;
        env.run_flow().await;
        assert_contains_all(env.run_cli("quarantine d").await.expect_success(), &["\"12 \""]);
        env.execute_sql(&format!("UPDATE raw.src SET t = '{long_text}b' WHERE id = 1")).await;
        assert_contains_all(env.run_cli("preview d").await.expect_success(), &["[…xxxxxxxxxxa → …xxxxxxxxxxb]"]);

        env.publish_flow(
            &build_copy_flow(columns, rule_options).replace("{r: {", "{renamed: {").replace("  r:", "  renamed:"),
        )
        .await;
        env.run_cli("run d").await.expect_success();
        let groups = env.run_cli("quarantine d --json").await.parse_json()["groups"].clone();
        assert_eq!((groups.as_array().unwrap().len(), &groups[0]["rule"]), (1, &"renamed".into()));
    })
    .await;
}

#[tokio::test]
async fn diff_shows_the_change_and_the_publish_command() {
    // Only `pushdown` has the constant as a parameter of its SQL.
    for (backend, changed_constant) in [(Backend::Pushdown, Some("+\"100.00\"")), (Backend::Arrow, None)] {
        with_environment(Dialect::Postgres, async |env| {
            env.backend = Some(backend);
            env.publish_customers_example().await;
            assert_eq!(env.run_cli("diff d --json").await.parse_json()["rules"][0]["change"], "unchanged");
            let quality_rule = "  gate: {from: customers, checks: [{row_count: {}}]}\ntests:";
            env.execute_sql("ALTER TABLE clean.customers ALTER name TYPE text").await;
            env.write_source_files(
                &CUSTOMERS_FLOW
                    .replace(">= 5000", ">= 100")
                    .replace("tests:", quality_rule)
                    .replace("    given:", "    rule: clean_customers\n    given:"),
            );
            env.run_cli("apply flow.yaml deployment.yaml").await.expect_success();
            let output = env.run_cli("diff d --sql").await.expect_success();
            let step = "clean_customers.steps: - {\"derive\":{\"is_big\":\"amount >= ";
            let changes = [&*format!("-{step}5000"), &format!("+{step}100"), "+  name text", "gate: added"];
            assert_contains_all(&output, changed_constant.as_slice());
            assert_contains_all(&output, &changes);
            assert_contains_all(&output, &["publish exactly"]);
            env.run_cli(output.rsplit_once("rulebound ").unwrap().1.trim()).await.expect_success();
            assert!(!env.run_cli("diff d").await.expect_success().contains("publish exactly"));
        })
        .await;
    }
}

#[tokio::test]
async fn row_values_are_escaped_in_the_report_and_the_terminal() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id text); INSERT INTO raw.src VALUES ('<script>\u{9b}2J\u{202e}'), ('1')",
        )
        .await;
        env.publish_flow(&build_flow(
            "id: text",
            "id",
            "id: integer",
            "steps: [{cast: {column: id, to: integer}, on_failure: quarantine}]",
        ))
        .await;
        env.run_flow().await;
        env.run_cli("report d --out report.html").await.expect_success();
        let page = std::fs::read_to_string(env.resolve_path("report.html")).unwrap();
        assert_contains_all(&page, &["&lt;script&gt;\u{fffd}2J", "src → dst"]);
        assert!(!page.contains("<script"));
        for command in ["quarantine d", "preview d", "profile shop raw.src"] {
            let (text, json) = (
                env.run_cli(&env.expand_schemas(command)).await.expect_success(),
                env.run_cli(&env.expand_schemas(&format!("{command} --json"))).await,
            );
            assert!(!(text + &json.stdout).contains(['\u{9b}', '\u{202e}']), "{command}");
            assert_contains_all(json.parse_json().to_string(), &["\u{9b}2J\u{202e}"]);
        }

        env.extend_config(&rulebound_tests::harness::TestEnvironment::build_caller_config(
            "viewer",
            "roles = [\"viewer\"]",
        ))
        .await;
        let services = env.start_services().await;
        env.run_remote_cli(&services, "report d --out report.html --token viewer").await.expect_success();
        let page = std::fs::read_to_string(env.resolve_path("report.html")).unwrap();
        assert!(page.contains("src → dst") && !page.contains("script"), "{page}");
    })
    .await;
}

#[tokio::test]
async fn every_command_prints_json_locally_and_remotely() {
    with_environment(Dialect::Postgres, async |env| {
        env.publish_customers_example().await;
        env.write_source_files(CUSTOMERS_FLOW);
        let services = env.start_services().await;
        let swapped = format!("runs d --runner {}", services.remote.compiler.as_ref().unwrap());
        assert_contains_all(env.run_remote_cli(&services, &swapped).await.stderr, &["the other service"]);
        let plan_hash = StoreAccess::new(env).await.load_publication().await.plans[0].plan.to_string();
        let run_id = env.run_request(env.build_request()).await.id;
        for (command, pointer, expected) in [
            ("check flow.yaml", "/diagnostics", json!([])),
            ("check deployment.yaml", "/diagnostics/0/line", json!(1)),
            ("runs d", "/runs/0/id", json!(run_id)),
            ("apply flow.yaml deployment.yaml", "/plans/0/plan_hash", json!(plan_hash)),
            ("publish d", "/publication/number", json!(2)),
            ("run d", "/runs/0/counts/rows_unchanged", json!(7)),
            ("status d", "/last_runs/0/state", json!("succeeded")),
            ("status other", "/error/reason", json!("NOT_FOUND")),
            ("quarantine d", "/groups/0/commonest/0/value", json!("N/A")),
            ("report d", "/graph/rules/0/writes", json!("customers")),
            ("diff d", "/rules/0/change", json!("unchanged")),
            ("explain d", "/plans/0/lineage/0/column", json!("customer_id")),
            ("prune d", "/runs", json!(0)),
            ("audit", "/events/0/detail", json!("number 2")),
        ] {
            let command = format!("{command} --json");
            for output in [env.run_cli(&command).await, env.run_remote_cli(&services, &command).await] {
                assert_eq!(output.parse_json().pointer(pointer), Some(&expected), "{command}: {output:?}");
            }
        }
        let token = env.run_cli("token someone --json").await.parse_json();
        assert_eq!(token["token_sha256"], Id::hash_bytes(token["token"].as_str().unwrap()).to_string());
    })
    .await;
}
