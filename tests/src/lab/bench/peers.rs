//! The reference job as a DuckDB script, a dbt model and a SQLMesh model, with their telemetry off.

use std::process::Command;

use super::workload::{Job, build_duckdb_query, build_plain_query};
use crate::harness::{Output, TestEnvironment};

fn write_project_file(env: &TestEnvironment, name: &str, text: String) {
    let path = env.resolve_path(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, env.expand_schemas(&text)).unwrap();
}

fn build_peer_command(peer: &str, program: &str) -> Command {
    let directory =
        std::env::var("RULEBOUND_PEERS").expect("RULEBOUND_PEERS is not set: run this through scripts/bench");
    let mut command = Command::new(format!("{directory}/{peer}/bin/{program}"));
    command.envs([
        ("DO_NOT_TRACK", "1"),
        ("DBT_SEND_ANONYMOUS_USAGE_STATS", "false"),
        ("SQLMESH__DISABLE_ANONYMIZED_ANALYTICS", "true"),
        ("COLUMNS", "250"),
    ]);
    command
}

/// Returns the seconds that the script reports, which exclude starting Python and importing DuckDB.
pub async fn run_duckdb(env: &TestEnvironment, job: Job, table: &str) -> Option<f64> {
    let mut command = build_peer_command("duckdb", "python");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers/duckdb_job.py")).env("DATABASE_URL", &env.url);
    command.args([&env.expand_schemas(table), job.get_key_columns(), &build_duckdb_query(env, job)]);
    Some(Output::capture(command).await.expect_success().trim().parse().unwrap())
}

/// Returns the model's duration as the peer reports it, in seconds: the first group of `duration_pattern`.
async fn run_peer(
    env: &TestEnvironment,
    peer: &str,
    directory: &str,
    arguments: &str,
    duration_pattern: &str,
) -> Option<f64> {
    let mut command = build_peer_command(peer, peer);
    command.args(arguments.split(' ')).current_dir(env.resolve_path(directory));
    let output = Output::capture(command).await.expect_success();
    regex::Regex::new(duration_pattern).unwrap().captures(&output).and_then(|captures| captures[1].parse().ok())
}

fn format_connection(env: &TestEnvironment) -> String {
    let parts: Vec<&str> = env.url.split([':', '@', '/']).collect();
    format!(
        "type: {}, user: {}, password: '{}', host: {}, port: {}",
        env.dialect, parts[3], parts[4], parts[5], parts[6]
    )
}

/// The model is named after its strategy, and its filter if it has one.
pub async fn run_dbt(env: &TestEnvironment, job: Job, model: &str) -> Option<f64> {
    write_project_file(
        env,
        "dbt/dbt_project.yml",
        "name: bench\nprofile: bench\nflags: {send_anonymous_usage_stats: false}".into(),
    );
    write_project_file(
        env,
        "dbt/profiles.yml",
        format!(
            "bench: {{target: only, outputs: {{only: {{{}, dbname: postgres, schema: {{clean}}}}}}}}",
            format_connection(env)
        ),
    );
    let strategy = if model.contains("merge") { "merge" } else { "delete+insert" };
    let key: Vec<_> = job.get_key_columns().split(", ").collect();
    let config = format!(
        "materialized='incremental', unique_key={key:?}, incremental_strategy='{strategy}', indexes=[{{'columns': {key:?}, 'unique': True}}]"
    );
    let filter = "{% if is_incremental() %} AND updated_at > (SELECT max(updated_at) FROM {{ this }}) {% endif %}";
    let query = build_plain_query(env, job, if model.ends_with("cursor") { filter } else { "" });
    write_project_file(env, &format!("dbt/models/{model}.sql"), format!("{{{{ config({config}) }}}}\n{query}"));
    run_peer(env, "dbt", "dbt", &format!("run --no-use-colors --select {model}"), r"OK created.* in ([0-9.]+)s").await
}

pub async fn reset_sqlmesh(env: &mut TestEnvironment, model: &str) {
    env.execute_sql(&format!("DROP VIEW IF EXISTS clean.{model}")).await;
    for schema in [format!("{model}_state"), format!("{model}_tables")] {
        env.execute_sql(&format!("DROP SCHEMA IF EXISTS {schema}{}", env.choose_by_dialect(" CASCADE", ""))).await;
    }
}

/// On MySQL the model's table has no key, so a rerun may scan it once per row. Creating the index is not timed.
pub async fn index_sqlmesh(env: &mut TestEnvironment, job: Job, model: &str) {
    let tables = format!("SELECT table_name FROM information_schema.tables WHERE table_schema = '{model}_tables'");
    for table in env.execute_sql(&tables).await.into_iter().map(|table| format!("{model}_tables.{table}")) {
        env.execute_sql(&format!("CREATE INDEX by_key ON {table} ({}); ANALYZE TABLE {table}", job.get_key_columns()))
            .await;
    }
}

/// A first load is planned as of a day after the source's last row, so that the rerun has an interval to process.
pub async fn run_sqlmesh(env: &TestEnvironment, job: Job, model: &str, first_as_of: Option<&str>) -> Option<f64> {
    // On MySQL, its DELETE for a composite key needs a default database.
    let (dialect, database) =
        (env.dialect, env.choose_by_dialect(", database: postgres", ", database: mysql, charset: utf8mb4"));
    let config = format!(
        "gateways: {{only: {{state_schema: {model}_state, connection: {{{}{database}}}}}}}
model_defaults: {{dialect: {dialect}, start: 2023-11-01}}
physical_schema_mapping: {{'.*': {model}_tables}}
disable_anonymized_analytics: true",
        format_connection(env),
    );
    write_project_file(env, &format!("{model}/config.yaml"), config);
    let key =
        if job == Job::CompositeKey { format!("({})", job.get_key_columns()) } else { job.get_key_columns().into() };
    let header = format!("MODEL (name clean.{model}, kind INCREMENTAL_BY_UNIQUE_KEY (unique_key {key}));");
    let filter = if model.ends_with("cursor") { "AND updated_at BETWEEN @start_ts AND @end_ts" } else { "" };
    write_project_file(
        env,
        &format!("{model}/models/customers.sql"),
        format!("{header}\n{}", build_plain_query(env, job, filter)),
    );
    let arguments =
        first_as_of.map_or("run".into(), |day| format!("plan --auto-apply --no-prompts --execution-time {day}"));
    run_peer(env, "sqlmesh", model, &arguments, r"(?s)\[1/1\].*?([0-9]+\.[0-9]+)s").await
}
