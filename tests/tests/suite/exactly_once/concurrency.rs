use rulebound_api::proto::*;
use rulebound_core::Dialect;
use rulebound_tests::harness::{FaultProxy, TestEnvironment, for_each_dialect, wait_until, with_environment};
use tonic_types::StatusExt;

use super::{
    build_request_with_id, create_slow_source, format_outcome, start_run, wait_for_run_end, wait_for_statements,
    wait_for_write_statement,
};
use crate::{assert_contains_all, build_copy_flow, build_flow};

#[tokio::test]
async fn two_runners_and_two_deployments_never_write_one_target_at_once() {
    for_each_dialect(async |env| {
        create_slow_source(env, 1).await;
        env.execute_sql("INSERT INTO raw.base VALUES (2), (3)").await;
        // Without the lock, both runs would find the target empty, and the second insert would fail.
        let upsert = build_flow("id: integer", "id", "id: integer", "write: upsert");
        env.publish_flow(&upsert).await;
        let (flow, mut other) = env.build_source_files(&upsert);
        other.text = other.text.replace("deployment: d", "deployment: other");
        let applied = env.clients.apply_flow(flow, other, false).await.unwrap();
        env.clients.compiler().unwrap().publish(applied.to_publish_request()).await.unwrap();
        let replicas = [env.start_runner().await, env.start_runner().await];

        for (requests, expected_execution_count) in [
            ([env.build_request(), DispatchRequest { deployment: "other".into(), ..env.build_request() }], 2),
            ([build_request_with_id(env, "same"), build_request_with_id(env, "same")], 1),
        ] {
            env.execute_sql("DELETE FROM clean.dst; DELETE FROM state.ledger").await;
            let dispatch = async |((_, clients), request): (&(_, rulebound_client::Clients), _)| {
                clients.runner().unwrap().dispatch(request).await.unwrap().into_inner().run.unwrap()
            };
            let runs = futures_util::future::join_all(replicas.iter().zip(requests).map(dispatch)).await;
            assert_eq!((env.read_table("dst").await.len(), runs[0] == runs[1]), (3, expected_execution_count == 1));
            assert_eq!(
                env.execute_sql("SELECT count(*) FROM state.ledger").await,
                [expected_execution_count.to_string()]
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_partition_replace_is_atomic_and_blocks_no_reader_or_source_writer() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, day integer); INSERT INTO raw.src VALUES (1, 1), (2, 1), (3, 1)",
        )
        .await;
        env.publish_flow(&build_copy_flow(
            "id: integer, day: integer",
            "write: partition_replace, partition: {by: day}",
        ))
        .await;
        env.run_flow().await;
        env.execute_sql("UPDATE raw.src SET id = id + 10").await;
        let mut blocker = env.open_connection().await;
        blocker.fetch_rows(&env.expand_schemas("BEGIN; INSERT INTO clean.dst VALUES (12, 9)")).await;
        let run = start_run(&env.clients, env.build_request()).await;
        wait_for_write_statement(env, "INTO clean.dst").await;
        assert_eq!(env.read_table("dst").await, ["1|1", "2|1", "3|1"]);
        env.execute_sql("UPDATE raw.src SET day = 1; INSERT INTO raw.src VALUES (99, 2)").await;
        blocker.fetch_rows("ROLLBACK").await;
        wait_until("the window is replaced", async || {
            let rows = env.read_table("dst").await;
            assert_eq!(rows.len(), 3);
            rows[0] == "11|1"
        })
        .await;
        assert_eq!(
            TestEnvironment::format_counts(&wait_for_run_end(&env.clients, &run).await),
            "in=3 out=3 inserted=3 deleted=3"
        );
    })
    .await;
}

#[tokio::test]
async fn a_lock_wait_times_out_and_dependent_objects_are_preserved() {
    const FLOW: &str = "flow: f
datasets: {src: &shape {key: id, columns: {id: integer, v: integer}}, a: *shape, b: *shape}
rules: {a: {from: src, into: a, write: replace}, b: {from: src, into: b, write: replace}}";
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer, v integer); INSERT INTO raw.src VALUES (1, 1)").await;
        env.publish_flow(FLOW).await;
        env.execute_sql("CREATE VIEW clean.joined AS SELECT a.v FROM clean.a AS a JOIN clean.b AS b USING (id); CREATE INDEX by_v ON clean.a (v)").await;
        let [a, b] = ["a", "b"].map(|rule| DispatchRequest { rule: rule.into(), ..env.build_request() });
        tokio::join!(env.run_request(a.clone()), env.run_request(b));
        assert_eq!(env.read_table("joined").await, ["1"]);

        env.extend_config("lock_timeout = \"1s\"").await;
        let mut blocker = env.open_connection().await;
        blocker.fetch_rows(&env.expand_schemas("UPDATE raw.src SET v = 2; COMMIT; BEGIN; SELECT 1 FROM clean.a FOR UPDATE")).await;
        let run = env.dispatch_and_wait(a.clone()).await.unwrap();
        assert_eq!((format_outcome(&run), run.error.unwrap().retryable), ("not_committed LOCK_TIMEOUT".into(), true));
        blocker.fetch_rows("ROLLBACK").await;
        env.run_request(a).await;
        assert_eq!(env.read_table("joined").await, ["2"]);
        env.execute_sql(env.choose_by_dialect("DROP INDEX clean.by_v", "DROP INDEX by_v ON clean.a")).await;
    })
    .await;
}

#[tokio::test]
async fn a_deadlock_is_retryable_and_writes_nothing() {
    for_each_dialect(async |env| {
        env.execute_sql(
            "CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (2); CREATE TABLE raw.filler (id integer)",
        )
        .await;
        env.publish_flow(&build_copy_flow("id: integer", "write: replace")).await;
        env.execute_sql("INSERT INTO clean.dst VALUES (9)").await;
        // Makes the run the deadlock victim. PostgreSQL aborts the first session to check; MySQL the smaller
        // transaction.
        let mut other = env.open_connection().await;
        let priority_sql = env.choose_by_dialect(
            "SET deadlock_timeout = '60s'".into(),
            format!("INSERT INTO raw.filler VALUES {}(0)", "(0), ".repeat(500)),
        );
        other.fetch_rows(&env.expand_schemas(&format!("BEGIN; {priority_sql}; INSERT INTO clean.dst VALUES (2)"))).await;
        // PostgreSQL checks for a deadlock once per wait, so the run is blocked at its first row until the cycle can
        // form.
        let mut gate = env.open_connection().await;
        gate.fetch_rows(&env.expand_schemas("BEGIN; INSERT INTO clean.dst VALUES (1)")).await;
        let run = start_run(&env.clients, env.build_request()).await;
        wait_for_write_statement(env, "INTO clean.dst").await;
        let delete = env.expand_schemas("DELETE FROM clean.dst WHERE id = 9; ROLLBACK");
        tokio::join!(other.fetch_rows(&delete), async {
            wait_for_statements(env, "clean.dst", &["DELETE"], 1).await;
            drop(gate);
        });
        assert_eq!(format_outcome(&wait_for_run_end(&env.clients, &run).await), "not_committed CONFLICT");
        assert_eq!(env.run_flow().await, "in=2 out=2 inserted=2 deleted=1");
    })
    .await;
}

#[tokio::test]
async fn overload_is_refused_immediately_with_a_retry_delay() {
    for_each_dialect(async |env| {
        create_slow_source(env, 60).await;
        env.extend_config("max_runs = 1").await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        let (run, mut runner) = (start_run(&env.clients, env.build_request()).await, env.clients.runner().unwrap());
        let status = runner.dispatch(env.build_request()).await.unwrap_err();
        assert_eq!((status.code(), status.get_details_retry_info().is_some()), (tonic::Code::ResourceExhausted, true));
        runner.cancel_run(CancelRunRequest { run_id: run.id }).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn an_unreachable_datasource_does_not_block_another() {
    with_environment(Dialect::Postgres, async |env| {
        let proxy = FaultProxy::start(&env.url).await;
        env.extend_config(&format!(
            "[datasources.remote]\nurl = \"{}\"\nwritable = [\"{{clean}}\"]\nstate_schema = \"{{state}}\"",
            proxy.url
        ))
        .await;
        env.publish_customers_example().await;
        let (flow, mut remote_deployment) = env.build_source_files(rulebound_tests::harness::CUSTOMERS_FLOW);
        remote_deployment.text =
            remote_deployment.text.replace("deployment: d", "deployment: remote").replace("shop", "remote");
        let applied = env.clients.apply_flow(flow, remote_deployment, false).await.unwrap();
        env.clients.compiler().unwrap().publish(applied.to_publish_request()).await.unwrap();
        proxy.drop_all_traffic();
        let stalled = futures_util::future::join_all((0..30).map(|_| {
            env.expect_request_failure(DispatchRequest { deployment: "remote".into(), ..env.build_request() })
        }));
        let mut stalled = std::pin::pin!(stalled);
        tokio::select! {
            _ = &mut stalled => panic!("the run on `shop` was blocked by the unreachable datasource"),
            counts = env.run_flow() => assert_contains_all(counts, &["inserted=7"]),
        }
        assert!(
            stalled
                .await
                .iter()
                .all(|failure| failure.starts_with("DATASOURCE_UNAVAILABLE") || failure.starts_with("OVERLOADED"))
        );
    })
    .await;
}

#[tokio::test]
async fn a_connection_is_reset_after_a_failure() {
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (1)").await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        let (_replica, replica_clients) = env.start_runner().await;
        for _ in 0..3 {
            assert_contains_all(env.expect_run_failure().await, &["DUPLICATE_KEY"]);
        }
        env.execute_sql("DELETE FROM raw.src").await;
        replica_clients
            .runner()
            .unwrap()
            .dispatch(DispatchRequest { time_limit_ms: 10_000, ..env.build_request() })
            .await
            .unwrap();
        env.run_flow().await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PgBouncer installed"]
async fn runs_commit_and_time_out_behind_pgbouncer_in_transaction_mode() {
    with_environment(Dialect::Postgres, async |env| {
        let parts: Vec<&str> = env.url.split([':', '@', '/']).collect();
        let (password, server_port, port) = (parts[4].to_owned(), parts[6], std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        let user = if std::os::unix::fs::MetadataExt::uid(&std::fs::metadata(env.resolve_path("")).unwrap()) == 0 { "user = nobody" } else { "" };
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={server_port} user=postgres password={password}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n{user}\n"
        );
        std::fs::write(env.resolve_path("pgbouncer.ini"), settings).unwrap();
        let mut command = std::process::Command::new(rulebound_tests::harness::find_tool("pgbouncer").await);
        command.arg(env.resolve_path("pgbouncer.ini"));
        let pooler = env.spawn_process(command);
        wait_until("PgBouncer listens", async || pooler.read_log().contains("process up")).await;

        create_slow_source(env, 0).await;
        env.configure_datasource(&format!("postgres://postgres@127.0.0.1:{port}/postgres"), "").await;
        env.publish_flow(&build_copy_flow("id: integer", "steps: [{assert: id > 0, on_failure: quarantine}]")).await;
        for _ in 0..4 {
            tokio::join!(env.run_flow(), env.run_flow());
        }
        env.execute_sql("UPDATE raw.delay SET seconds = 60").await;
        assert_contains_all(env.expect_request_failure(DispatchRequest { time_limit_ms: 500, ..env.build_request() }).await, &["TIME_LIMIT"]);
        env.execute_sql("UPDATE raw.delay SET seconds = 0").await;
        assert_eq!(env.run_flow().await, "in=1 out=1 unchanged=1");
    })
    .await;
}
