//! A run commits at most once, and the caller can always determine whether it did.

mod cancellation;
mod concurrency;
mod faults;
mod requests;

use rulebound_api::proto::{DispatchRequest, GetRunRequest, Run};
use rulebound_client::Clients;
use rulebound_tests::harness::{Database, TestEnvironment, wait_until};

/// Creates `raw.src`, a view of `raw.base`. A read waits for [`block_source_readers`], then sleeps for
/// `raw.delay.seconds`.
pub async fn create_slow_source(env: &mut TestEnvironment, seconds: u32) {
    let wait_condition = env.choose_by_dialect(
        "(SELECT concat(pg_advisory_xact_lock_shared(hashtext('raw.gate')), pg_sleep(seconds)) = '' FROM raw.delay)",
        "(SELECT get_lock('raw.gate', 60) + release_lock('raw.gate') + sleep(seconds) FROM raw.delay) < id + 9",
    );
    env.execute_sql(&format!("CREATE TABLE raw.delay (seconds integer); INSERT INTO raw.delay VALUES ({seconds})"))
        .await;
    env.execute_sql(&format!("CREATE TABLE raw.base (id integer); INSERT INTO raw.base VALUES (1); CREATE VIEW raw.src AS SELECT id FROM raw.base WHERE {wait_condition}")).await;
}

/// Blocks reads of the slow source until the returned connection is dropped.
pub async fn block_source_readers(env: &TestEnvironment) -> Database {
    let mut gate = env.open_connection().await;
    let lock_sql =
        env.choose_by_dialect("SELECT pg_advisory_lock(hashtext('raw.gate'))", "SELECT get_lock('raw.gate', 60)");
    gate.fetch_rows(&env.expand_schemas(lock_sql)).await;
    gate
}

/// Builds a query for other sessions whose current statement names `relation` and starts with one of `keywords`.
fn build_sessions_query(env: &TestEnvironment, relation: &str, keywords: &[&str]) -> String {
    let relation_name = env.expand_schemas(relation);
    let (other_sessions, statement_column) = env.choose_by_dialect(
        ("pg_stat_activity WHERE state = 'active' AND pid <> pg_backend_pid()", "query"),
        ("information_schema.processlist WHERE id <> connection_id()", "info"),
    );
    let prefix_conditions: Vec<_> =
        keywords.iter().map(|keyword| format!("{statement_column} LIKE '{keyword}%'")).collect();
    let unquoted = format!("replace(replace({statement_column}, '`', ''), '\"', '')");
    format!(
        "SELECT 1 FROM {other_sessions} AND {unquoted} LIKE '%{relation_name}%' AND ({})",
        prefix_conditions.join(" OR ")
    )
}

pub async fn wait_for_no_statements(env: &mut TestEnvironment, relation: &str) {
    let query = build_sessions_query(env, relation, &[""]);
    wait_until("the statement ends", async || env.database.fetch_rows(&query).await.is_empty()).await;
}

pub async fn wait_for_statements(env: &TestEnvironment, relation: &str, keywords: &[&str], min_count: usize) {
    let (mut connection, query) = (env.open_connection().await, build_sessions_query(env, relation, keywords));
    wait_until("the statement starts", async || connection.fetch_rows(&query).await.len() >= min_count).await;
}

/// LIKE patterns for the start of a statement that stages, inserts or scans rows. A scan names its first column `c0`.
pub const ROW_STATEMENTS: &[&str] = &["CREATE", "INSERT", "%SELECT%AS _c0_"];

/// Waits until a run reads the rows of, or inserts into, `relation`. Its schema checks are complete by then.
pub async fn wait_for_write_statement(env: &TestEnvironment, relation: &str) {
    wait_for_statements(env, relation, ROW_STATEMENTS, 1).await;
}

fn build_request_with_id(env: &TestEnvironment, request_id: &str) -> DispatchRequest {
    DispatchRequest { request_id: request_id.into(), ..env.build_request() }
}

pub async fn start_run(clients: &Clients, request: DispatchRequest) -> Run {
    clients
        .runner()
        .unwrap()
        .dispatch(DispatchRequest { detach: true, ..request })
        .await
        .unwrap()
        .into_inner()
        .run
        .unwrap()
}

pub async fn get_run(clients: &Clients, run: &Run) -> Run {
    clients.runner().unwrap().get_run(GetRunRequest { run_id: run.id.clone() }).await.unwrap().into_inner().run.unwrap()
}

pub async fn wait_for_run_end(clients: &Clients, run: &Run) -> Run {
    wait_until("the run ends", async || !get_run(clients, run).await.ended_at.is_empty()).await;
    get_run(clients, run).await
}

fn format_outcome(run: &Run) -> String {
    format!("{} {}", run.format_commit(), run.error.as_ref().map_or("", |error| &error.reason)).trim().into()
}
