//! The sockets of a service, and the store behind a connection pooler.

use std::{collections::BTreeSet, net::TcpListener, os::unix::fs::MetadataExt};

use rulebound_core::Dialect;
use rulebound_tests::harness::{
    Output, Process, TestEnvironment, find_tool, for_each_dialect, get_server_url, wait_until, with_environment,
};

use crate::{assert_contains_all, build_copy_flow};

fn get_port(url: &str) -> u16 {
    url.rsplit_once(':').unwrap().1.split('/').next().unwrap().parse().unwrap()
}

/// For each of the process's sockets to `port`, whether its keepalive timer is due within 30 seconds.
fn get_keepalive_states(process: &Process, port: u16) -> Vec<bool> {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap();
    let targets: BTreeSet<_> = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect();
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().skip(1).map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[2].ends_with(&format!(":{port:04X}")))
        .filter(|row| targets.contains(std::path::Path::new(&format!("socket:[{}]", row[9]))))
        // Timer 02 is keepalive, followed by its remaining time in hundredths of a second.
        .map(|row| row[5].strip_prefix("02:").is_some_and(|ticks| u64::from_str_radix(ticks, 16).unwrap() <= 3_000))
        .collect()
}

#[tokio::test]
async fn datasource_and_store_sockets_have_keepalive() {
    let store_url = get_server_url(Dialect::Postgres);
    let store_env = TestEnvironment::new(Dialect::Postgres, &store_url).await;
    let store_section =
        store_env.expand_schemas(&format!("[store]\nurl = \"{store_url}?options=-csearch_path%3D{{raw}}\""));
    for_each_dialect(async |env| {
        env.extend_config(&store_section).await;
        let services = env.start_services().await;
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        env.run_remote_cli(&services, &env.expand_schemas("profile shop raw.src")).await.expect_success();
        for (process, url) in [(&services.compiler, &store_url), (&services.runner, &env.url)] {
            // A socket with unacknowledged data shows its retransmission timer instead.
            wait_until("every socket has a keepalive timer", async || {
                let states = get_keepalive_states(process, get_port(url));
                !states.is_empty() && !states.contains(&false)
            })
            .await;
        }
    })
    .await;
    store_env.drop_schemas().await;
}

/// Serves the environment's `raw` schema as the database `store`, and rotates server connections after each transaction.
async fn start_pgbouncer(env: &TestEnvironment) -> (Process, u16) {
    let password = env.url.split([':', '@']).nth(2).unwrap();
    let (server_port, port) =
        (get_port(&env.url), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
    let user = if std::fs::metadata(env.resolve_path("")).unwrap().uid() == 0 { "user = nobody" } else { "" };
    let settings = env.expand_schemas(&format!(
        "[databases]\nstore = host=127.0.0.1 port={server_port} dbname=postgres user=postgres password={password} \
         connect_query='SET search_path = {{raw}}; SET default_transaction_isolation = serializable'\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
         pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n{user}\n"
    ));
    std::fs::write(env.resolve_path("pgbouncer.ini"), settings).unwrap();
    let mut command = std::process::Command::new(find_tool("pgbouncer").await);
    command.arg(env.resolve_path("pgbouncer.ini"));
    let pooler = env.spawn_process(command);
    wait_until("PgBouncer listens", async || pooler.read_log().contains("process up")).await;
    (pooler, port)
}

#[tokio::test]
#[ignore = "needs PgBouncer installed"]
async fn the_store_works_behind_pgbouncer_in_transaction_mode() {
    with_environment(Dialect::Postgres, async |env| {
        let (_pooler, port) = start_pgbouncer(env).await;
        let store_url = format!("postgres://postgres@127.0.0.1:{port}/store?application_name={}", env.prefix);
        let migrations = (0..6).map(|_| {
            let mut command = env.build_cli_command("runs");
            command.env("RULEBOUND__STORE__URL", &store_url);
            Output::capture(command)
        });
        for output in futures_util::future::join_all(migrations).await {
            output.expect_success();
        }
        assert_eq!(env.execute_sql("SELECT version FROM raw._sqlx_migrations").await, ["1"]);

        env.extend_config(&format!("[store]\nurl = \"{store_url}\"")).await;
        let services = env.start_services().await;
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        env.publish_flow(&build_copy_flow("id: integer", "")).await;
        for _ in 0..5 {
            let (.., audit) = tokio::join!(env.run_flow(), env.run_flow(), env.run_flow(), env.run_remote_cli(&services, "audit"));
            assert_contains_all(audit.expect_success(), &["plan_published"]);
        }
        assert_eq!(env.execute_sql("SELECT count(*) FROM raw.runs WHERE settled = 1").await, ["15"]);
        env.run_remote_cli(&services, "revoke d").await.expect_success();
        assert_contains_all(env.expect_run_failure().await, &["NOT_PUBLISHED"]);

        let leaked_locks = format!(
            "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND application_name = '{}'",
            env.prefix
        );
        assert_eq!(env.execute_sql(&leaked_locks).await, ["0"]);
    })
    .await;
}
