//! After a fault and a retry, the target, quarantine and counts equal those of one successful run.

use rulebound_api::proto::Run;
use rulebound_core::Dialect;
use rulebound_tests::harness::{
    CommitFault, FaultProxy, Process, Server, StoreAccess, TestEnvironment, for_each_dialect, wait_until,
    with_environment,
};

use super::{
    block_source_readers, build_request_with_id, create_slow_source, format_outcome, get_run, start_run,
    wait_for_run_end, wait_for_write_statement,
};
use crate::{assert_contains_all, build_copy_flow};

/// The next run deletes 9, inserts 1, keeps 2 and quarantines -1, which is already in the quarantine.
async fn prepare_pending_changes(env: &mut TestEnvironment) {
    create_slow_source(env, 0).await;
    env.execute_sql("UPDATE raw.base SET id = -1; INSERT INTO raw.base VALUES (2), (9)").await;
    env.publish_flow(&build_copy_flow(
        "id: integer",
        "write: replace, steps: [{assert: id > 0, on_failure: quarantine}]",
    ))
    .await;
    env.run_flow().await;
    env.execute_sql("UPDATE raw.base SET id = 1 WHERE id = 9").await;
}

async fn assert_unchanged(env: &mut TestEnvironment) {
    assert_eq!(env.read_table("dst").await, ["2", "9"]);
    assert_eq!(env.execute_sql("SELECT count(*) FROM clean.quarantine WHERE run_id = first_run_id").await, ["1"]);
}

async fn retry_and_assert_committed(env: &mut TestEnvironment) -> Run {
    env.execute_sql("UPDATE raw.delay SET seconds = 0").await;
    let run = env
        .clients
        .runner()
        .unwrap()
        .dispatch(build_request_with_id(env, "once"))
        .await
        .unwrap()
        .into_inner()
        .run
        .unwrap();
    assert_eq!(
        TestEnvironment::format_counts(&run),
        "in=3 rejected=1 out=2 inserted=1 unchanged=1 quarantined=1 deleted=1"
    );
    assert_eq!(env.read_table("dst").await, ["1", "2"]);
    assert_eq!(env.execute_sql("SELECT run_id FROM clean.quarantine").await, [&*run.id]);
    assert_eq!(env.execute_sql("SELECT count(report) FROM state.ledger").await, ["2"]);
    run
}

#[tokio::test]
async fn an_interrupted_commit_is_resolved_from_the_ledger() {
    for fault in [CommitFault::BeforeCommit, CommitFault::AfterCommit, CommitFault::BeforeReply] {
        for_each_dialect(async |env| {
            prepare_pending_changes(env).await;
            let proxy = FaultProxy::start(&env.url).await;
            env.configure_datasource(&proxy.url, "").await;
            let _services = env.start_services().await;
            proxy.inject_disconnect(fault);
            let run = env.dispatch_and_wait(build_request_with_id(env, "once")).await.unwrap();
            assert!(proxy.has_injected_fault());
            // A COMMIT in flight races with the termination of its session. Both outcomes are valid.
            let has_committed = fault == CommitFault::BeforeReply
                || fault == CommitFault::AfterCommit && env.read_table("dst").await == ["1", "2"];
            assert_eq!(
                format_outcome(&run),
                if has_committed { "committed" } else { "not_committed DATASOURCE_UNAVAILABLE" },
                "{fault:?}"
            );
            assert_eq!(retry_and_assert_committed(env).await.id == run.id, has_committed);
        })
        .await;
    }
}

#[tokio::test]
async fn a_commit_is_unknown_only_while_the_datasource_is_unreachable() {
    for (fault, resolved) in
        [(CommitFault::BeforeCommit, "not_committed RUNNER_LOST"), (CommitFault::BeforeReply, "committed")]
    {
        for_each_dialect(async |env| {
            prepare_pending_changes(env).await;
            let proxy = FaultProxy::start(&env.url).await;
            env.configure_datasource(&proxy.url, "").await;
            proxy.inject_outage(fault);
            let output = env.run_cli("run d --request-id once --json").await;
            let run = Run { id: output.parse_json()["runs"][0]["id"].as_str().unwrap().into(), ..Run::default() };
            assert_eq!((output.code, &output.parse_json()["runs"][0]["commit"]), (4, &"unknown".into()));
            assert_contains_all(
                env.expect_request_failure(build_request_with_id(env, "once")).await,
                &["COMMIT_UNKNOWN"],
            );
            proxy.recover();
            assert_eq!(format_outcome(&get_run(&env.clients, &run).await), resolved);
            retry_and_assert_committed(env).await;
        })
        .await;
    }
}

async fn kill_runner_in_each_phase(dialect: Dialect) {
    for phase in ["locking", "reading", "quarantining", "writing", "committing", "committed"] {
        with_environment(dialect, async |env| {
            prepare_pending_changes(env).await;
            let (proxy, mut blocker) = (FaultProxy::start(&env.url).await, env.open_connection().await);
            env.configure_datasource(&proxy.url, "").await;
            let (runner, clients) = env.start_runner().await;
            env.extend_config("").await;
            let blocking_sql = match phase {
                "locking" => env.choose_by_dialect("BEGIN; LOCK TABLE clean.dst", "LOCK TABLES clean.dst WRITE"),
                "reading" => "UPDATE raw.delay SET seconds = 60",
                "quarantining" => "BEGIN; SELECT 1 FROM clean.quarantine FOR UPDATE",
                // The insert of 1 waits, after the delete of 9.
                "writing" => "BEGIN; INSERT INTO clean.dst VALUES (1)",
                _ => "SELECT 1",
            };
            blocker.fetch_rows(&env.expand_schemas(blocking_sql)).await;
            proxy.inject_hang(if phase == "committed" { CommitFault::BeforeReply } else { CommitFault::BeforeCommit });
            let run = start_run(&clients, build_request_with_id(env, "once")).await;
            wait_until(phase, async || {
                if phase.starts_with("commit") {
                    proxy.has_injected_fault()
                } else {
                    get_run(&clients, &run).await.phase == phase
                }
            })
            .await;
            if phase == "writing" {
                wait_for_write_statement(env, "INTO clean.dst").await;
                assert_unchanged(env).await;
            }
            drop(runner);
            let resolved = wait_for_run_end(&env.clients, &run).await;
            drop(blocker);
            if phase == "committed" {
                assert_eq!(retry_and_assert_committed(env).await, resolved);
            } else {
                assert_eq!(format_outcome(&resolved), "not_committed RUNNER_LOST", "{phase}");
                assert_unchanged(env).await;
                retry_and_assert_committed(env).await;
            }
        })
        .await;
    }
}

#[tokio::test]
async fn another_replica_resolves_the_run_of_a_killed_runner_on_postgres() {
    kill_runner_in_each_phase(Dialect::Postgres).await;
}

#[tokio::test]
async fn another_replica_resolves_the_run_of_a_killed_runner_on_mysql() {
    kill_runner_in_each_phase(Dialect::Mysql).await;
}

/// Sends SIGSTOP while holding the store's write lock. Stopped during a heartbeat, the runner would hold that lock.
async fn suspend_runner(env: &TestEnvironment, runner: &Process) {
    let mut store = StoreAccess::new(env).await;
    store.execute_sql("BEGIN IMMEDIATE", &[]).await;
    runner.send_signal("STOP");
    store.execute_sql("ROLLBACK", &[]).await;
}

#[tokio::test]
async fn a_suspended_runner_cannot_commit_after_its_heartbeat_timeout() {
    for_each_dialect(async |env| {
        prepare_pending_changes(env).await;
        let gate = block_source_readers(env).await;
        let (runner, clients) = env.start_runner().await;
        let run = start_run(&clients, build_request_with_id(env, "once")).await;
        wait_for_write_statement(env, "raw.src").await;
        suspend_runner(env, &runner).await;
        drop(gate);
        let second = retry_and_assert_committed(env).await;
        runner.send_signal("CONT");
        assert_eq!(wait_for_run_end(&clients, &run).await.format_commit(), "not_committed");
        assert_eq!(retry_and_assert_committed(env).await, second);
    })
    .await;
}

#[tokio::test]
async fn the_source_locks_of_a_suspended_runner_are_released() {
    with_environment(Dialect::Postgres, async |env| {
        create_slow_source(env, 60).await;
        env.publish_flow(&crate::build_copy_flow("id: integer", "incremental: {cursor: id}")).await;
        let (runner, clients) = env.start_runner().await;
        let run = start_run(&clients, build_request_with_id(env, "once")).await;
        let locks_query = env.expand_schemas("SELECT 1 FROM pg_locks WHERE relation = CAST('raw.delay' AS regclass)");
        wait_until("the source is locked", async || !env.database.fetch_rows(&locks_query).await.is_empty()).await;
        suspend_runner(env, &runner).await;
        assert_eq!(format_outcome(&wait_for_run_end(&env.clients, &run).await), "not_committed RUNNER_LOST");
        wait_until("the source lock is released", async || env.database.fetch_rows(&locks_query).await.is_empty())
            .await;
    })
    .await;
}

#[tokio::test]
async fn a_datasource_restart_rolls_the_run_back() {
    for dialect in Dialect::ALL {
        let mut server = Server::new(dialect.as_str()).await;
        let mut env = TestEnvironment::new(*dialect, &server.url).await;
        let _services = env.start_services().await;
        prepare_pending_changes(&mut env).await;
        env.execute_sql("UPDATE raw.delay SET seconds = 60").await;
        let run = start_run(&env.clients, build_request_with_id(&env, "once")).await;
        wait_for_write_statement(&env, "raw.src").await;
        server.crash();
        assert_eq!(format_outcome(&wait_for_run_end(&env.clients, &run).await), "not_committed DATASOURCE_UNAVAILABLE");
        server.start().await;
        env.database = env.open_connection().await;
        assert_unchanged(&mut env).await;
        retry_and_assert_committed(&mut env).await;
    }
}

#[tokio::test]
async fn a_result_is_recovered_after_a_store_outage() {
    for dialect in Dialect::ALL {
        let mut store = Server::new("postgres").await;
        with_environment(*dialect, async |env| {
            env.extend_config(&format!("[store]\nurl = \"{}\"", store.url)).await;
            let services = env.start_services().await;
            prepare_pending_changes(env).await;
            let gate = block_source_readers(env).await;
            let run = start_run(&env.clients, build_request_with_id(env, "once")).await;
            wait_for_write_statement(env, "raw.src").await;
            store.crash();
            drop(gate);
            wait_until("the runner logs the store failure", async || {
                services.runner.read_log().contains("could not be stored")
            })
            .await;
            assert_contains_all(
                env.expect_request_failure(build_request_with_id(env, "once")).await,
                &["STORE_UNAVAILABLE"],
            );
            store.start().await;
            assert_eq!(retry_and_assert_committed(env).await.id, run.id);
        })
        .await;
    }
}

#[tokio::test]
async fn a_short_soak_test_loses_and_duplicates_no_run() {
    for_each_dialect(async |env| {
        let report = rulebound_tests::lab::soak::run_soak_test(env, 120, 7).await;
        assert!(report.kill_count >= 2 && report.committed_count >= 40, "{report:?}");
    })
    .await;
}
