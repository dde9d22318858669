//! Documents and state in format 1 open and run under this build without another `apply`.

use rulebound_api::proto::{DispatchRequest, ListRunsRequest, Run};
use rulebound_core::{Dialect, names::Label};
use rulebound_plan::{
    documents::{Document, Id, Kind, Plan},
    signing::SignedDocument,
};
use rulebound_store::StoredDocument;
use rulebound_tests::harness::{Database, TestEnvironment, get_server_url};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection, sqlite::SqliteConnectOptions};

use crate::assert_contains_all;

fn read_fixture(path: &str) -> String {
    std::fs::read_to_string(format!("{}/fixtures/v1/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Restores a fixture's databases and store. The environment's `raw`, `clean` and `state` schemas are the fixture's.
async fn restore_fixture(store: &str, dialect: Dialect) -> (TestEnvironment, Database) {
    let prefix = format!("v1{store}");
    for engine in Dialect::ALL {
        let mut database = Database::connect(&get_server_url(*engine)).await;
        let cascade = if *engine == Dialect::Postgres { " CASCADE" } else { "" };
        for schema in ["raw", "clean", "state", "store"] {
            database.fetch_rows(&format!("DROP SCHEMA IF EXISTS {prefix}_{schema}{cascade}")).await;
        }
        let settings = if *engine == Dialect::Mysql { "SET sql_mode = DEFAULT;" } else { "" };
        database.fetch_rows(&format!("{settings}{}", read_fixture(&format!("{store}_store/{engine}.sql")))).await;
    }
    let remote_url = get_server_url(if dialect == Dialect::Mysql { Dialect::Postgres } else { Dialect::Mysql });
    let mut env = TestEnvironment::attach(dialect, &get_server_url(dialect), prefix.clone()).await;
    let store_setting = match store {
        "postgres" => format!("store.url = \"{}?options=-csearch_path%3D{prefix}_store\"", env.url),
        _ => {
            let options = SqliteConnectOptions::new().filename(env.resolve_path("v1.db")).create_if_missing(true);
            let dump = sqlx::raw_sql(AssertSqlSafe(read_fixture("sqlite_store/store.sql")));
            dump.execute(&mut SqliteConnection::connect_with(&options).await.unwrap()).await.unwrap();
            "store.path = \"v1.db\"".into()
        }
    };
    env.extend_config(&format!("[datasources.remote]\nurl = \"{remote_url}\"\nstate_schema = \"{{state}}\"")).await;
    let (trust, path) = (read_fixture(&format!("{store}_store/trust.toml")), env.resolve_path("rulebound.toml"));
    std::fs::write(&path, format!("{store_setting}\n{trust}{}", std::fs::read_to_string(&path).unwrap())).unwrap();
    env.clients = rulebound::host_services(&env.load_config()).await.unwrap().clients;
    (env, Database::connect(&remote_url).await)
}

fn build_request(rule: &str, request_id: &str) -> DispatchRequest {
    DispatchRequest {
        deployment: "shop".into(),
        rule: rule.into(),
        request_id: request_id.into(),
        ..Default::default()
    }
}

async fn list_quarantine(env: &mut TestEnvironment) -> Vec<String> {
    env.execute_sql("SELECT rule, occurrence, still_failing FROM clean.quarantine ORDER BY rule").await
}

async fn check_stored_runs(env: &TestEnvironment, store: &str) {
    let stored: Value = serde_json::from_str(&read_fixture(&format!("{store}_store/runs.json"))).unwrap();
    let stored = stored["runs"].as_array().unwrap();
    assert_eq!(stored.len(), 11);
    for expected in stored {
        let run = env.run_request(build_request(expected["rule"].as_str().unwrap(), "first")).await;
        assert_eq!(
            (&*run.id, &*run.plan_hash),
            (expected["id"].as_str().unwrap(), expected["plan_hash"].as_str().unwrap())
        );
        assert_eq!(serde_json::to_value(run.counts).unwrap(), expected["counts"]);
    }
    let request = ListRunsRequest { deployment: "shop".into(), ..Default::default() };
    assert_eq!(env.clients.runner().unwrap().list_runs(request).await.unwrap().into_inner().runs.len(), 11);

    let revoked = |request_id| DispatchRequest { deployment: "revoked".into(), ..build_request("copy", request_id) };
    assert_eq!(TestEnvironment::format_counts(&env.run_request(revoked("first")).await), "in=4 out=4 inserted=4");
    assert_contains_all(env.expect_request_failure(revoked("second")).await, &["NOT_PUBLISHED", "revoked"]);
}

async fn check_new_runs(env: &mut TestEnvironment, remote: &mut Database) {
    let changes = "UPDATE raw.orders SET amount = '9', updated_at = '2024-05-03 10:00:00' WHERE id = 4;
        INSERT INTO raw.orders VALUES (5, 'a', '2024-05-01', '1', '2024-05-03 11:00:00')";
    env.execute_sql(changes).await;
    remote.fetch_rows(&env.expand_schemas(changes)).await;
    let mut runs: Vec<Run> = Vec::new();
    for (rule, expected) in [
        ("upsert", "in=5 rejected=1 out=4 inserted=1 updated=1 unchanged=2 quarantined=1"),
        ("append", "in=5 out=5 inserted=1 unchanged=4"),
        ("replace", "in=5 out=5 inserted=2 unchanged=3 deleted=1"),
        ("window", "in=5 filtered=2 rejected=1 out=2 inserted=1 unchanged=1 quarantined=1"),
        ("aggregate", "in=5 merged=3 out=2 updated=1 unchanged=1"),
        ("mask", "in=2 out=2 unchanged=2"),
        ("mask_sibling", "in=2 rejected=1 out=1 unchanged=1 quarantined=1"),
        ("cursor", "in=2 out=2 inserted=1 updated=1"),
        ("changes", "in=5 out=5 inserted=1 updated=1 unchanged=3"),
        ("import", "in=5 out=5 inserted=1 updated=1 unchanged=3"),
        ("quality", "in=4 out=4 unchanged=4"),
    ] {
        runs.push(env.run_request(build_request(rule, "second")).await);
        assert_eq!(TestEnvironment::format_counts(runs.last().unwrap()), expected, "{rule}");
    }
    assert!(runs[7].incremental, "{}", runs[7].full_because);
    // Transaction ids do not survive a restore, which the checkpoint detects.
    assert_eq!(runs[8].full_because, "the source or a column of it was replaced");
    assert_eq!(env.read_table("upserted").await, ["1|10.50|Ana", "3|7.00|Ana", "4|9.00|Bo", "5|1.00|Ana"]);
    assert_eq!(env.read_table("appended").await, ["1|10.50", "2|ten", "3|7", "4|8", "5|1"]);
    for table in ["replaced", "by_changes", "imported"] {
        assert_eq!(env.read_table(table).await, ["1|10.50", "2|ten", "3|7", "4|9", "5|1"], "{table}");
    }
    assert_eq!(env.read_table("windowed").await, ["1|2024-05-01|10.50", "5|2024-05-01|1.00"]);
    assert_eq!(env.read_table("totals").await, ["2024-05-01|3", "2024-05-02|2"]);
    assert_eq!(env.read_table("by_cursor").await, ["1|10.50", "3|7.00", "4|9.00", "5|1.00"]);
    assert_eq!(env.read_table("masked").await.len(), 3);
}

/// No row is duplicated, none is resolved by a run for another window, and the masked column is removed.
async fn check_quarantine(env: &mut TestEnvironment) {
    let mut other_day = build_request("window", "");
    other_day.parameters = [("since".into(), "2024-05-02".into()), ("until".into(), "2024-05-03".into())].into();
    env.run_request(other_day).await;
    assert_eq!(list_quarantine(env).await, ["cursor|1|true", "mask_sibling|1|true", "upsert|1|true", "window|1|true"]);
    assert!(!env.read_table("quarantine").await.concat().contains("222-22"));

    env.execute_sql("UPDATE raw.orders SET amount = '10' WHERE id = 2").await;
    env.run_request(build_request("window", "")).await;
    assert_eq!(list_quarantine(env).await[3], "window|1|false");
}

/// A plan that is signed as this JSON, in whatever format that is.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct RawPlan {
    deployment: Label,
    #[serde(flatten)]
    other_fields: Value,
}

impl Document for RawPlan {
    const KIND: Kind = Kind::Plan;

    fn get_owner(&self) -> &Label {
        &self.deployment
    }

    fn list_datasources(&self) -> Vec<Label> {
        Vec::new()
    }
}

/// The stored statements of fixed shape are replaced by ones that would fail, and the plan is signed again.
async fn check_stored_statements_are_ignored(env: &TestEnvironment) {
    let (config, key) = (
        env.load_config(),
        rulebound_service::key_files::read_signing_key(&env.resolve_path(".rulebound/compiler.key")).unwrap(),
    );
    let (store, mut trust) = (config.open_store().await.unwrap(), config.trust);
    trust.compiler_keys.push(key.get_public_key());
    let plan_id: Id = env.run_request(build_request("upsert", "first")).await.plan_hash.parse().unwrap();
    let plan = store.load_document::<Plan>(plan_id, &trust).await.unwrap().document;
    let ids: Vec<Id> =
        plan.relations.iter().map(|relation| relation.snapshot).chain([plan.rule_version, plan_id]).collect();
    let documents = store.load_documents(ids.clone()).await.unwrap();

    let mut body: Value = serde_json::from_str(&documents.get(plan_id).unwrap().signed.body).unwrap();
    let statements = body["statements"].as_array_mut().unwrap().iter_mut();
    let fixed: Vec<_> = statements.filter(|statement| statement["role"].get("stage").is_none()).collect();
    assert!(fixed.len() > 8);
    fixed.into_iter().for_each(|statement| statement["sql"]["text"] = "DROP TABLE stored_statement".into());
    assert_eq!(serde_json::from_value::<Plan>(body.clone()).unwrap(), plan);

    let signed_plan = SignedDocument::sign(&serde_json::from_value::<RawPlan>(body).unwrap(), &key, "test").unwrap();
    assert!(signed_plan.body.contains("stored_statement"));
    let attested = ids.iter().map(|id| documents.get(*id).unwrap().clone());
    let documents = attested.chain([StoredDocument::from_export(Kind::Plan, signed_plan.clone())]).collect();
    let verified = rulebound_runner::verify_plan(&documents, &trust, signed_plan.id).unwrap();
    assert!(
        verified.list_statements().iter().all(|listed| !listed.statement.get_sql().text.contains("stored_statement"))
    );
}

/// Applying again gives plans of format 2, with the same rule versions and the same quarantine rows.
async fn check_applying_again(env: &mut TestEnvironment, store: &str) {
    std::fs::write(env.resolve_path("flow.yaml"), read_fixture("flow.yaml")).unwrap();
    std::fs::write(env.resolve_path("deployment.yaml"), read_fixture(&format!("{store}_store/deployment.yaml")))
        .unwrap();
    let list_versions = |status: Value| -> Vec<Value> {
        status["plans"].as_array().unwrap().iter().map(|plan| plan["rule_version_id"].clone()).collect()
    };
    let versions = list_versions(env.run_cli("status shop --json").await.parse_json());
    env.run_cli("apply flow.yaml deployment.yaml --publish").await.expect_success();
    assert_eq!(list_versions(env.run_cli("status shop --json").await.parse_json()), versions);
    env.run_cli("run shop --full").await.expect_success();
    assert_eq!(
        list_quarantine(env).await,
        ["cursor|1|false", "mask_sibling|1|true", "upsert|1|false", "window|1|false"]
    );
    env.run_cli("rollback shop").await.expect_success();
    env.run_cli("run shop").await.expect_success();
}

async fn check_fixture(store: &str, dialect: Dialect) {
    let (mut env, mut remote) = restore_fixture(store, dialect).await;
    for command in ["explain shop", "diff shop", "preview shop", "quarantine shop", "audit shop", "report shop --json"]
    {
        assert!(!env.run_cli(command).await.expect_success().contains("222-22"), "{command}");
    }
    check_stored_runs(&env, store).await;
    check_new_runs(&mut env, &mut remote).await;
    check_quarantine(&mut env).await;
    check_stored_statements_are_ignored(&env).await;
    check_applying_again(&mut env, store).await;
    env.drop_schemas().await;
}

#[tokio::test]
async fn a_sqlite_store_of_format_1_runs_on_mysql() {
    check_fixture("sqlite", Dialect::Mysql).await;
}

#[tokio::test]
async fn a_postgres_store_of_format_1_runs_on_postgres() {
    check_fixture("postgres", Dialect::Postgres).await;
}
