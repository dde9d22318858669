//! `profile` and `init`.

use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};
use serde_json::{Value, json};

use crate::{assert_contains_all, build_copy_flow};

async fn profile_relation(env: &TestEnvironment, arguments: &str) -> Value {
    env.run_cli(&env.expand_schemas(&format!("profile shop {arguments} --json"))).await.parse_json()
}

/// Runs `init`, `apply`, `publish` and `run` on `raw.{table}` without editing the files. Returns the output of `init`.
async fn run_unedited_draft(env: &TestEnvironment, table: &str) -> String {
    let output = env.run_cli(&env.expand_schemas(&format!("init shop raw.{table}"))).await.expect_success();
    for command in ["apply #.flow.yaml #.deployment.yaml --create-tables", "publish #", "run #"] {
        env.run_cli(&command.replace('#', table)).await.expect_success();
    }
    output
}

async fn assert_is_copy(env: &mut TestEnvironment, table: &str, columns: &str) {
    let mut expected = env.execute_sql(&format!("SELECT {columns} FROM raw.{table}")).await;
    expected.sort();
    assert!(!expected.is_empty());
    assert_eq!(env.read_table(table).await, expected);
}

#[tokio::test]
async fn unedited_drafts_copy_a_schema_and_its_later_changes() {
    let long_code = "k".repeat(400);
    let tables = [
        (
            "customers",
            "email varchar(80) NOT NULL UNIQUE, id integer PRIMARY KEY, zip varchar(10), phone text, born text, note text, version text, flag text",
            "('a@x.org', 1, '90210', '4155550123', '31/01/1990', ' padded ', '1.5', 'Y'), ('b@x.org', 2, '10001', '2125550100', '15/02/1985', 'N/A', 'NA', 'N')",
            "UPDATE raw.customers SET email = 'new@x.org' WHERE id = 1; DELETE FROM raw.customers WHERE id = 2;
             INSERT INTO raw.customers VALUES ('b@x.org', 3, '02134', '+14155550199', '01/02/2000', '', '1.10', 'F')"
                .to_owned(),
            "\n    key: [id]\n",
        ),
        (
            "regions",
            "abbreviation varchar(9) NOT NULL UNIQUE, country varchar(2), code varchar(500), PRIMARY KEY (country, code)",
            "('a', 'NA', '1'), ('b', 'NO', '2')",
            format!(
                "UPDATE raw.regions SET abbreviation = 'z' WHERE code = '1'; INSERT INTO raw.regions VALUES ('c', 'NA', '01'), ('d', 'NA', '1 '), ('e', '', '{long_code}')"
            ),
            "\n    key: [country, code]\n",
        ),
        (
            "events",
            "event_id integer, reference varchar(9) UNIQUE",
            "(1, 'a'), (2, 'b')",
            "INSERT INTO raw.events VALUES (1, NULL), (1, NULL), (NULL, 'c')".into(),
            "\n    # key: [reference]",
        ),
    ];
    for_each_dialect(async |env| {
        for (table, columns, rows, later_changes, expected_key) in &tables {
            let options = env.choose_by_dialect("", "COLLATE utf8mb4_0900_bin");
            env.execute_sql(&format!(
                "CREATE TABLE raw.{table} ({columns}) {options}; INSERT INTO raw.{table} VALUES {rows}"
            ))
            .await;
            run_unedited_draft(env, table).await;
            assert_contains_all(
                std::fs::read_to_string(env.resolve_path(&format!("{table}.flow.yaml"))).unwrap(),
                &[expected_key],
            );
            assert_is_copy(env, table, "*").await;
            env.execute_sql(later_changes).await;
            env.run_cli(&format!("run {table}")).await.expect_success();
            assert_is_copy(env, table, "*").await;
        }
    })
    .await;
}

#[tokio::test]
async fn init_names_each_column_that_it_leaves_out() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.shapes (id integer PRIMARY KEY, center point, \"size \"\"xl\"\"\" integer); INSERT INTO raw.shapes (id) VALUES (1)").await;
        let output = run_unedited_draft(env, "shapes").await;
        assert_contains_all(output, &["`center` is left out, because its type, point,", "`size \"xl\"` is left out, because its name"]);
        assert_is_copy(env, "shapes", "id").await;
        let output = env.run_cli(&env.expand_schemas("init shop raw.shapes --name other --json")).await.parse_json();
        assert_eq!(output["omitted_columns"][0], json!({"name": "center", "reason": "its type, point, is not supported"}));
    })
    .await;
}

#[tokio::test]
async fn a_tinyint_is_drafted_as_boolean_only_if_its_sample_is() {
    with_environment(rulebound_core::Dialect::Mysql, async |env| {
        env.execute_sql("CREATE TABLE raw.flags (id integer PRIMARY KEY, level tinyint(1), active tinyint(1))").await;
        env.execute_sql("INSERT INTO raw.flags VALUES (1, 2, 1), (2, -1, 0)").await;
        run_unedited_draft(env, "flags").await;
        assert_eq!(env.read_table("flags").await, ["1|2|true", "2|-1|false"]);
    })
    .await;
}

#[tokio::test]
async fn a_zerofill_column_keeps_its_leading_zeros() {
    with_environment(rulebound_core::Dialect::Mysql, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.towns (zip int(5) zerofill PRIMARY KEY); INSERT INTO raw.towns VALUES (90210)",
        )
        .await;
        run_unedited_draft(env, "towns").await;
        env.execute_sql("INSERT INTO raw.towns VALUES (2134)").await;
        env.run_cli("run towns").await.expect_success();
        assert_eq!(env.read_table("towns").await, ["02134", "90210"]);
        // Through nested queries and a stage of partial results.
        env.execute_sql("CREATE TABLE raw.src (id integer, zip int(5) zerofill); INSERT INTO raw.src VALUES (1, 2134)")
            .await;
        let steps = ["{deduplicate: {by: id}}"; 14].join(", ");
        env.publish_flow(&build_copy_flow(
            "id: integer, zip: text",
            &format!("on_misfit: quarantine, steps: [{steps}]"),
        ))
        .await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, ["1|02134"]);
    })
    .await;
}

#[tokio::test]
async fn an_unbounded_numeric_keeps_every_digit() {
    with_environment(rulebound_core::Dialect::Postgres, async |env| {
        env.execute_sql(
            "CREATE TABLE raw.rates (id numeric PRIMARY KEY, rate numeric); INSERT INTO raw.rates VALUES (1e40, 1.5)",
        )
        .await;
        run_unedited_draft(env, "rates").await;
        env.execute_sql("INSERT INTO raw.rates VALUES (2, 1 / 3.0), (3, 1e30)").await;
        env.run_cli("run rates").await.expect_success();
        assert_eq!(env.execute_sql("SELECT count(*) FROM raw.rates JOIN clean.rates USING (id, rate)").await, ["3"]);
    })
    .await;
}

#[tokio::test]
async fn a_mysql_key_is_drafted_within_the_index_size_limit() {
    with_environment(rulebound_core::Dialect::Mysql, async |env| {
        env.execute_sql("CREATE TABLE raw.paths (a varchar(900), b varchar(900), c enum('x'), n bigint, PRIMARY KEY (a, b, c, n)) CHARSET latin1").await;
        env.execute_sql("INSERT INTO raw.paths VALUES ('a', 'b', 'x', 1)").await;
        run_unedited_draft(env, "paths").await;
        assert_is_copy(env, "paths", "*").await;
    })
    .await;
}

#[tokio::test]
async fn a_draft_passes_check_and_does_not_guess_conversions() {
    const SOURCE_CSV: &str = "Order Id,zip,euros,dollars,either,day,unclear,paid,country,null
1,01234,\"1.234,50\",\"1,200.5\",\"1,234\",31/01/2024,01/02/2024,Yes,NA,a
2,90210,\"7,25\",N/A,\"5,678\",01/02/2024,03/04/2024,no, NO ,#b
3,,-3,12,12,9/3/2024,05/06/2024,Y,DE,c: d";
    for_each_dialect(async |env| {
        env.load_csv("raw.orders", SOURCE_CSV).await;
        let profile = profile_relation(env, "raw.orders").await;
        let find_column =
            |name: &str| profile["columns"].as_array().unwrap().iter().find(|column| column["name"] == name).unwrap();
        assert_eq!(profile["keys"][0]["columns"], json!(["Order Id"]));
        assert_eq!(find_column("dollars")["null_tokens"], json!([{"value": "N/A", "rows": 1}]));
        assert_eq!(
            (&find_column("zip")["nulls"], &find_column("zip")["shapes"][0]),
            (&json!(1), &json!({"value": "99999", "rows": 2}))
        );
        for (name, doubt) in [("zip", "leading zeros"), ("either", "thousands or decimals"), ("unclear", "fit both")] {
            assert_contains_all(find_column(name)["doubt"].as_str().unwrap(), &[doubt]);
        }

        let init = env.expand_schemas("init shop raw.orders");
        env.run_cli(&init).await.expect_success();
        env.run_cli("check orders.flow.yaml orders.deployment.yaml").await.expect_success();
        env.run_cli("apply orders.flow.yaml orders.deployment.yaml --create-tables --publish").await.expect_success();
        env.run_cli("run orders").await.expect_success();
        assert_is_copy(env, "orders", "*").await;

        let draft = std::fs::read_to_string(env.resolve_path("orders.flow.yaml")).unwrap();
        let cast_type = regex::Regex::new(": text +# after its cast:").unwrap();
        let enabled = cast_type.replace_all(&draft, ":").replace("# steps:", "steps:").replace("# - {cast", "- {cast");
        let enabled =
            enabled.replace("# - normalize_text: {column: country, trim", "- normalize_text: {column: country, trim");
        std::fs::write(env.resolve_path("orders.flow.yaml"), enabled).unwrap();
        env.execute_sql("DROP TABLE clean.orders").await;
        env.run_cli("apply orders.flow.yaml orders.deployment.yaml --create-tables --publish").await.expect_success();
        env.run_cli("run orders").await.expect_success();
        assert_eq!(
            env.read_table("orders").await,
            [
                "1|01234|1234.50|1200.5|1,234|2024-01-31|01/02/2024|true|NA|a",
                "2|90210|7.25|NULL|5,678|2024-02-01|03/04/2024|false|NO|#b",
                "3|NULL|-3.00|12.0|12|2024-03-09|05/06/2024|true|DE|c: d",
            ]
        );

        std::fs::remove_file(env.resolve_path("orders.flow.yaml")).unwrap();
        assert_contains_all(env.run_cli(&init).await.stderr, &["`orders.deployment.yaml` exists"]);
        assert!(!env.resolve_path("orders.flow.yaml").exists());
    })
    .await;
}

#[tokio::test]
async fn truncated_ids_and_two_digit_years_are_reported_as_ambiguous() {
    const SOURCE_CSV: &str = "account,code,day,mass
123456789012345002,001,24/01/01,1.2345678901234567
123456789012345003,002,24/05/17,2e-3
1.23457E+17,003E1,24/02/02,3";
    with_environment(rulebound_core::Dialect::Postgres, async |env| {
        env.load_csv("raw.src", SOURCE_CSV).await;
        let columns = &profile_relation(env, "raw.src").await["columns"];
        for (index, doubt) in ["lose digits", "leading zeros", "fit both"].into_iter().enumerate() {
            assert_contains_all(columns[index]["doubt"].as_str().unwrap(), &[doubt]);
        }
        assert_contains_all(columns[3].to_string(), &["\"to\":\"double\""]);
    })
    .await;
}

#[tokio::test]
async fn drafts_of_typed_empty_and_keyless_tables_run() {
    for_each_dialect(async |env| {
        let (unsupported_type, binary_type) = env.choose_by_dialect(("point", "bytea"), ("bit(3)", "blob"));
        env.execute_sql(&format!("CREATE TABLE raw.typed (a varchar(9), b integer, at TIMESTAMP(6), j json, x {binary_type}, o {unsupported_type}, PRIMARY KEY (a, b))")).await;
        env.execute_sql("INSERT INTO raw.typed (a, b, at, j, x) VALUES ('a', 1, '2024-05-01', '{}', 'x'); CREATE TABLE raw.empty (t text)").await;
        env.execute_sql("CREATE TABLE raw.twins (n integer); INSERT INTO raw.twins VALUES (1), (1), (1)").await;
        assert_eq!(profile_relation(env, "raw.typed").await["keys"], json!([{"columns": ["a", "b"], "enforced": true, "primary": true}]));
        let sampled = profile_relation(env, "raw.twins --rows 2").await;
        assert_eq!((&sampled["rows"], &sampled["is_whole"]), (&json!(2), &json!(false)));
        let services = env.start_services().await;
        for (name, rows) in [("typed", 1), ("empty", 0), ("twins", 3)] {
            for command in ["init shop raw.#", "apply #.flow.yaml #.deployment.yaml --create-tables --publish", "run #"] {
                env.run_remote_cli(&services, &env.expand_schemas(&command.replace('#', name))).await.expect_success();
            }
            assert_eq!(env.read_table(name).await.len(), rows);
        }
    })
    .await;
}

#[tokio::test]
async fn a_draft_preserves_a_binary_key_json_and_phone_numbers() {
    for_each_dialect(async |env| {
        let binary_type = env.choose_by_dialect("bytea", "varbinary(16)");
        env.execute_sql(&format!(
            "CREATE TABLE raw.people (id {binary_type} PRIMARY KEY, j json, phone text, step text)"
        ))
        .await;
        env.execute_sql(
            "INSERT INTO raw.people VALUES ('a', '{} ', '+14155550123', '+1'), ('b', '1', '+4930123456', '-1')",
        )
        .await;
        for command in [
            "init shop raw.people",
            "apply people.flow.yaml people.deployment.yaml --create-tables --publish",
            "run people",
        ] {
            env.run_cli(&env.expand_schemas(command)).await.expect_success();
        }
        let rows = env.execute_sql("SELECT phone, step FROM clean.people ORDER BY phone DESC").await;
        assert_eq!(rows, ["+4930123456|-1", "+14155550123|+1"]);
    })
    .await;
}

#[tokio::test]
async fn a_profile_respects_masks_and_readable_schemas() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, card text); INSERT INTO raw.src VALUES (1, 'secret')").await;
        assert_contains_all(profile_relation(env, "raw.src").await.to_string(), &["secret"]);
        env.publish_flow(&build_copy_flow(
            "id: integer, card: text",
            "steps: [{mask: {column: card, method: redact}}]",
        ))
        .await;
        let masked_profile = profile_relation(env, "raw.src").await;
        assert!(masked_profile["rows"] == 1 && !masked_profile.to_string().contains("secret"), "{masked_profile}");
        assert_eq!(profile_relation(env, "state.ledger").await["error"]["reason"], "SCHEMA_NOT_ALLOWED");
    })
    .await;
}

#[tokio::test]
async fn init_without_a_configuration_prints_an_example() {
    with_environment(rulebound_core::Dialect::Postgres, async |env| {
        std::fs::remove_file(env.resolve_path("rulebound.toml")).unwrap();
        std::fs::remove_dir_all(env.resolve_path(".rulebound")).unwrap();
        let output = env.run_cli("init shop raw.orders").await;
        assert_contains_all(output.stderr, &["rulebound.toml", "[datasources.shop]\nurl_env"]);
        assert_eq!((output.code, env.resolve_path(".rulebound").exists()), (2, false));
    })
    .await;
}
