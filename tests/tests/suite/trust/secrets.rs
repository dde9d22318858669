//! Credentials and row values never appear in errors, logs or the store. The documented privileges are sufficient.

use rulebound_core::Dialect;
use rulebound_tests::harness::{Output, StoreAccess, TestEnvironment, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow};

#[tokio::test]
async fn a_database_error_never_shows_the_value_that_it_quotes() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v varchar(20)); INSERT INTO raw.src VALUES (1, 'hush-hush'), (2, 'hush-hush')").await;
        env.execute_sql("CREATE TABLE clean.dst (id integer PRIMARY KEY, v varchar(20) UNIQUE)").await;
        let services = env.start_services().await;
        env.publish_flow(&build_copy_flow("id: integer, v: text", "")).await;
        let mut observed_text = env.expect_run_failure().await;
        env.execute_sql(env.choose_by_dialect(
            "CREATE FUNCTION clean.leak_value() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE '%', new.v; RAISE '%', new.v USING errcode = '42501'; END$$;
             CREATE TRIGGER leak_value BEFORE INSERT ON clean.dst FOR EACH ROW EXECUTE FUNCTION clean.leak_value()",
            "CREATE TRIGGER clean.leak_value BEFORE INSERT ON clean.dst FOR EACH ROW SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = new.v",
        ))
        .await;
        observed_text += &env.expect_run_failure().await;
        observed_text += &(services.runner.read_log() + &services.compiler.read_log());
        let store_query = "SELECT report FROM runs UNION ALL SELECT detail FROM audit_events UNION ALL SELECT body FROM documents";
        observed_text += &StoreAccess::new(env).await.execute_sql(store_query, &[]).await.concat().concat();
        assert_contains_all(&observed_text, &["TARGET_CONSTRAINT", "run ended"]);
        let password = env.url.split([':', '@']).nth(2).unwrap();
        assert!(!observed_text.contains("hush") && !observed_text.contains(password), "{observed_text}");
    })
    .await;
}

#[tokio::test]
async fn a_configuration_error_never_shows_a_password() {
    with_environment(Dialect::Postgres, async |env| {
        env.publish_customers_example().await;
        let wrong_password = env.url.replacen("postgres:", "postgres:hush", 2).replacen("hush", "", 1);
        for line in [
            format!("url = \"{wrong_password}\""),
            "url = \"postgres://me:hush@localhost:port/db\"".into(),
            "url = postgres://me:hush@localhost/db".into(),
            "url_env = \"postgres://me:hush@localhost/db\"".into(),
            "url_env = \"hush\"".into(),
            "url = 4874".into(),
            "writable = \"postgres://me:hush@localhost/db\"".into(),
        ] {
            let schemas =
                if line.starts_with("url") { env.expand_schemas("writable = [\"{clean}\"]") } else { String::new() };
            std::fs::write(env.resolve_path("rulebound.toml"), format!("[datasources.shop]\n{line}\n{schemas}"))
                .unwrap();
            let output = env.run_cli("run d").await;
            let printed = format!("{output:?}");
            assert!(output.code == 2 && !printed.contains("hush") && !printed.contains("`4874"), "{printed}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_secret_under_the_wrong_key_is_never_printed() {
    with_environment(Dialect::Postgres, async |env| {
        let url = "postgres://me:hush@127.0.0.1/db";
        let private_key = "-----BEGIN PRIVATE KEY-----\nhush\n-----END PRIVATE KEY-----";
        let assert_redacted = |output: Output, expected_error: &str| {
            let printed = output.stdout + &output.stderr;
            assert!(output.code == 2 && !printed.to_lowercase().contains("hush"), "{printed}");
            assert_contains_all(printed, &[expected_error]);
        };
        for (config, expected_error) in [
            (format!("datasources.shop.url_file = '{url}'"), "`datasources.shop.url_file`: cannot read"),
            (format!("datasources.shop = {{url = '{}', ca_file = '{url}'}}", env.url), "`ca_file`: cannot read"),
            (format!("datasources.shop.url = '{}?sslmode=hush'", env.url), "`sslmode` must be"),
            (format!("datasources.shop.url = '{}?password=a&hush'", env.url), "option number 2"),
            ("datasources.shop.url = 'postgres://localhost:1?hush=a@127.0.0.1/db'".into(), "option number 1"),
            ("datasources.shop.url = 'mysql://localhost:1/hush@127.0.0.1/db'".into(), "not a valid URL"),
            (format!("datasources.shop.lock_timeout = '{url}'"), "not a duration"),
            (format!("datasources.shop.'{url}' = 1"), "unknown field"),
            ("datasources.shop.writeable = ['hush']".into(), "did you mean `writable`?"),
            (format!("datasources.shop = '{url}'"), "invalid type: string, expected"),
            (format!("[datasources.'{url}']"), "not a valid name"),
            (format!("store.url_file = '{url}'"), "`store.url_file`: cannot read"),
            (format!("store.path = '{url}'"), "set `store.url`"),
            ("masking.secret_file = 'hush'".into(), "`masking.secret_file`: cannot read"),
            ("masking.secret_env = 'HUSH_HUSH'".into(), "`masking.secret_env` names a variable"),
            ("masking.secret = 48.74".into(), "invalid type: floating point, expected a string in `masking.secret`"),
            ("lineage = {url = 'http://127.0.0.1:1', api_key_file = 'a/hush'}".into(), "`lineage.api_key_file`"),
            (format!("runner.signing_key_file = '''{private_key}'''"), "`runner.signing_key_file`"),
            ("callers = [{name = 'a', roles = ['hush']}]".into(), "unknown variant, expected one of `viewer`"),
            (format!("callers = [{{name = 'a', roles = [], datasources = ['{url}']}}]"), "not a valid name"),
        ] {
            let datasource = if config.contains("datasources.") {
                String::new()
            } else {
                format!("datasources.shop.url = '{}'", env.url)
            };
            std::fs::write(env.resolve_path("mistake.toml"), format!("{config}\n{datasource}")).unwrap();
            assert_redacted(env.run_cli("profile shop raw.src --config mistake.toml").await, expected_error);
        }
        for (name, value, expected_error) in [
            ("RULEBOUND__TLS__KEY_FILE", private_key, "`tls.key_file`: cannot read"),
            ("RULEBOUND__RUNNER__SIGNING_KEY_FILE", private_key, "`runner.signing_key_file`"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://me:hush hush@127.0.0.1:1", "`OTEL_EXPORTER_OTLP_ENDPOINT`"),
        ] {
            let mut command = env.build_service_command("runner");
            command.env("RULEBOUND__TLS__CERT_FILE", "rulebound.toml").env(name, value);
            assert_redacted(Output::capture(command).await, expected_error);
        }
        for (arguments, expected_error) in [
            (format!("--config {url}"), "a URL that was given as a path"),
            (format!("--runner {url}"), "`--runner`"),
            ("--runner http://me:hush@127.0.0.1:1".into(), "`--runner`"),
            (
                "--runner https://127.0.0.1:1 --ca-file rulebound.toml --cert-file rulebound.toml --key-file hush"
                    .into(),
                "`--key-file`",
            ),
        ] {
            assert_redacted(env.run_cli(&format!("runs {arguments}")).await, expected_error);
        }
    })
    .await;
}

/// Each documented grant, with the `|`-separated alternatives of the error message when it is missing.
fn list_required_grants(env: &TestEnvironment) -> Vec<(&'static str, &'static str)> {
    let dialect_grants = env.choose_by_dialect(
        [
            ("USAGE ON SCHEMA {raw}", "access to|SELECT on"),
            ("SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {state}", "on the tables of"),
        ],
        [
            ("CREATE TEMPORARY TABLES ON state.*", "temporary tables"),
            ("SELECT, INSERT, UPDATE, DELETE ON state.*", "on the tables of"),
        ],
    );
    let common_grants = [
        ("SELECT ON raw.src", "SELECT on|no privilege"),
        ("INSERT ON clean.dst", "INSERT on"),
        ("UPDATE ON clean.dst", "UPDATE on"),
        ("DELETE ON clean.dst", "DELETE on"),
    ];
    let foreign_keys = env.choose_by_dialect(None, Some(("REFERENCES ON *.*", "REFERENCES on *.*")));
    dialect_grants
        .into_iter()
        .chain(common_grants)
        .chain(foreign_keys)
        .chain([("INSERT ON clean.quarantine", "INSERT and UPDATE on")])
        .collect()
}

#[tokio::test]
async fn a_minimal_account_works_and_each_missing_privilege_is_named_before_publication() {
    for_each_dialect(async |env| {
        let rule = build_copy_flow(
            "id: integer",
            "write: replace, steps: [{assert: id < 2, on_failure: quarantine}, {deduplicate: {by: id}}]",
        );
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (1), (2)").await;
        let rule = rule
            .replace("dst: {key: [id], columns: {id: integer}}", "dst: {key: [id], columns: {id: integer, v: integer}}")
            .replace("steps: [", "steps: [{derive: {v: id}}, ");
        env.publish_flow(&rule).await;
        let (user, host) = (env.prefix.clone(), env.url.split_once('@').unwrap().1.to_owned());
        env.execute_sql(&format!("CREATE USER {user} {} 'pw'", env.choose_by_dialect("PASSWORD", "IDENTIFIED BY")))
            .await;
        let base_grants = [
            "SELECT ON clean.dst",
            "SELECT, UPDATE ON clean.quarantine",
            env.choose_by_dialect("USAGE ON SCHEMA {clean}, {state}", "USAGE ON *.*"),
        ];
        for grant in base_grants.into_iter().chain(list_required_grants(env).into_iter().map(|(grant, _)| grant)) {
            env.execute_sql(&format!("GRANT {grant} TO {user}")).await;
        }
        let url = format!("{}://{user}:pw@{}", env.dialect, host.trim_end_matches("mysql"));
        env.write_source_files(&rule);
        env.configure_datasource(&url, "").await;
        for (grant, expected_messages) in list_required_grants(env) {
            env.execute_sql(&format!("REVOKE {grant} FROM {user}")).await;
            let output = env.run_cli("apply flow.yaml deployment.yaml").await;
            assert!(
                output.code == 3 && expected_messages.split('|').any(|message| output.stderr.contains(message)),
                "{grant}: {output:?}"
            );
            env.execute_sql(&format!("GRANT {grant} TO {user}")).await;
        }
        env.run_cli("apply flow.yaml deployment.yaml --create-tables --publish").await.expect_success();
        assert_eq!(env.read_table("dst").await, [""; 0]);
        assert_eq!(env.run_flow().await, "in=3 rejected=1 deduplicated=1 out=1 inserted=1 quarantined=1");
        env.execute_sql(
            &env.choose_by_dialect(format!("DROP OWNED BY {user}; DROP USER {user}"), format!("DROP USER {user}")),
        )
        .await;
    })
    .await;
}
