use rulebound_api::proto::*;
use rulebound_core::Dialect;
use rulebound_tests::harness::{
    CUSTOMERS_CSV, CUSTOMERS_FLOW, StoreAccess, TestEnvironment, for_each_dialect, with_environment,
};

use crate::{assert_contains_all, build_copy_flow};

const EXPECTED_CUSTOMERS: [&str; 7] = [
    "10|Li Wei|li@example.com|5550108|CN|19.00|false|2026-01-14 18:00:00",
    "11|Noa Levi|noa@example.com|5550109|IL|250.25|false|2026-01-15 19:00:00",
    "1|Élodie Martin|elodie@example.com|4155550199|US|135.00|false|2026-02-01 08:15:00",
    "2|Jörg Müller|joerg@example.com|493055501234|DE|7200.00|true|2026-01-06 10:30:00",
    "3|Ana Souza|ana@example.com|5550101|ZZ|0.99|false|2026-01-07 11:00:00",
    "7|Zoë Clark|zoe@example.com|NULL|US|5000.00|true|2026-01-11 15:00:00",
    "9|Ольга Иванова|olga@example.com|5550107|KZ|88.80|false|2026-01-13 17:00:00",
];

#[tokio::test]
async fn the_customers_example_has_the_same_result_with_remote_and_hosted_services() {
    for uses_services in [true, false] {
        for_each_dialect(async |env| {
            env.load_csv("raw.raw_customers", CUSTOMERS_CSV).await;
            env.write_source_files(CUSTOMERS_FLOW);
            let services = if uses_services { Some(env.start_services().await) } else { None };
            let run_command = async |env: &TestEnvironment, arguments| match &services {
                Some(services) => env.run_remote_cli(services, arguments).await,
                None => env.run_cli(arguments).await,
            };
            run_command(env, "apply flow.yaml deployment.yaml --create-tables").await.expect_success();
            assert_contains_all(run_command(env, "run d").await.expect_exit_code(3), &["NOT_PUBLISHED"]);
            run_command(env, "publish d").await.expect_success();
            for (inserted, unchanged) in [(7, 0), (0, 7)] {
                let run = &run_command(env, "run d --json").await.parse_json()["runs"][0];
                let counts = serde_json::json!({
                    "rows_in": 12, "rows_filtered": 1, "rows_rejected": 3, "rows_deduplicated": 1, "rows_merged": 0, "rows_out": 7,
                    "rows_inserted": inserted, "rows_updated": 0, "rows_unchanged": unchanged, "rows_quarantined": 1, "rows_warned": 0, "rows_deleted": 0,
                });
                assert_eq!((&run["state"], &run["commit"], &run["counts"]), (&"succeeded".into(), &"committed".into(), &counts), "{run}");
                assert_eq!((&run["steps"][7]["name"], &run["steps"][7]["rows_failed"]), (&"bad_amount".into(), &1.into()));
                assert_eq!(env.read_table("customers").await, EXPECTED_CUSTOMERS);
            }
            run_command(env, "revoke d").await.expect_success();
            assert_contains_all(run_command(env, "run d").await.stderr, &["NOT_PUBLISHED"]);
        })
        .await;
    }
}

#[tokio::test]
async fn only_new_and_changed_rows_are_written() {
    for_each_dialect(async |env| {
        env.publish_customers_example().await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.raw_customers SET name = 'ANA SOUZA' WHERE customer_id = '3'; DELETE FROM clean.customers WHERE customer_id = 7").await;
        let row_version_query = "SELECT xmin FROM clean.customers WHERE customer_id = 2";
        let before = if env.dialect == Dialect::Postgres { env.execute_sql(row_version_query).await } else { Vec::new() };
        assert_contains_all(env.run_flow().await, &["out=7 inserted=1 updated=1 unchanged=5"]);
        assert_eq!(env.execute_sql("SELECT name FROM clean.customers WHERE customer_id = 3").await, ["ANA SOUZA"]);
        if env.dialect == Dialect::Postgres {
            assert_eq!(env.execute_sql(row_version_query).await, before);
        }
    })
    .await;
}

#[tokio::test]
async fn a_plan_edited_in_the_store_is_refused_and_nothing_is_written() {
    for_each_dialect(async |env| {
        env.publish_customers_example().await;
        let edit = "UPDATE documents SET body = replace(body, '\"deleted\"', '\"active\"') WHERE kind = 'plan'";
        StoreAccess::new(env).await.execute_sql(edit, &[]).await;
        let output = env.run_cli("run d --json").await;
        assert_eq!(
            (output.code, &output.parse_json()["runs"][0]["error"]["reason"]),
            (3, &"UNTRUSTED_DOCUMENT".into())
        );
        assert_eq!(env.read_table("customers").await, [""; 0]);
    })
    .await;
}

#[tokio::test]
async fn counts_match_the_target_while_the_source_is_written() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.base (id integer); CREATE VIEW raw.src AS SELECT id FROM raw.base").await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        let (mut writer, table) = (env.open_connection().await, env.expand_schemas("raw.base"));
        let writer_task = tokio::spawn(async move {
            for id in 0..400 {
                writer.fetch_rows(&format!("INSERT INTO {table} VALUES ({id})")).await;
            }
        });
        let mut is_last = false;
        while !is_last {
            is_last = writer_task.is_finished();
            let rows_in = env.run_request(env.build_request()).await.counts.unwrap().rows_in;
            assert_eq!(env.read_table("dst").await.len() as u64, rows_in);
        }
        assert_eq!(env.read_table("dst").await.len(), 400);
    })
    .await;
}

#[tokio::test]
async fn yaml_formatting_does_not_change_the_plan() {
    for_each_dialect(async |env| {
        env.publish_customers_example().await;
        let first = StoreAccess::new(env).await.load_publication().await;
        env.publish_flow(
            &format!("\u{feff}# a comment\n{CUSTOMERS_FLOW}")
                .replace('\n', "\r\n")
                .replace("{column: phone,", "{ column: 'phone',"),
        )
        .await;
        assert_eq!(StoreAccess::new(env).await.load_publication().await.plans[0].plan, first.plans[0].plan);
    })
    .await;
}

#[tokio::test]
async fn a_blocking_dispatch_returns_the_error_of_its_run() {
    use tonic_types::StatusExt;
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (NULL)").await;
        let _services = env.start_services().await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        let mut runner = env.clients.runner().unwrap();
        let status = runner.dispatch(env.build_request()).await.unwrap_err();
        let info = status.get_details_error_info().unwrap();
        assert_eq!(
            (status.code(), &*info.reason, &*info.metadata["commit"]),
            (tonic::Code::FailedPrecondition, "ROWS_FAILED", "not_committed")
        );
        let run = runner
            .get_run(GetRunRequest { run_id: info.metadata["run_id"].clone() })
            .await
            .unwrap()
            .into_inner()
            .run
            .unwrap();
        assert_eq!((run.state(), &*run.caller, run.counts.unwrap().rows_rejected), (RunState::Failed, "admin", 1));
        assert_eq!(runner.list_runs(ListRunsRequest::default()).await.unwrap().into_inner().runs, [run]);
    })
    .await;
}

#[tokio::test]
async fn health_is_unauthenticated_and_reflection_requires_a_token() {
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    with_environment(Dialect::Postgres, async |env| {
        let services = env.start_services().await;
        for (address, name) in
            [(&services.remote.compiler, "rulebound.v1.Compiler"), (&services.remote.runner, "rulebound.v1.Runner")]
        {
            let channel = tonic::transport::Endpoint::new(address.clone().unwrap()).unwrap().connect().await.unwrap();
            let check = tonic_health::pb::HealthCheckRequest { service: name.into() };
            let health = tonic_health::pb::health_client::HealthClient::new(channel.clone())
                .check(check)
                .await
                .unwrap()
                .into_inner();
            assert_eq!(health.status(), tonic_health::pb::health_check_response::ServingStatus::Serving);

            let list = ServerReflectionRequest {
                host: String::new(),
                message_request: Some(MessageRequest::ListServices(String::new())),
            };
            let build_request = || tonic::Request::new(futures_util::stream::iter([list.clone()]));
            let mut reflection = ServerReflectionClient::new(channel);
            assert_eq!(
                reflection.server_reflection_info(build_request()).await.unwrap_err().code(),
                tonic::Code::Unauthenticated
            );
            let mut authenticated_request = build_request();
            authenticated_request.metadata_mut().insert("authorization", "Bearer admin".parse().unwrap());
            assert_contains_all(
                format!(
                    "{:?}",
                    reflection
                        .server_reflection_info(authenticated_request)
                        .await
                        .unwrap()
                        .into_inner()
                        .message()
                        .await
                ),
                &[name],
            );
        }
    })
    .await;
}
