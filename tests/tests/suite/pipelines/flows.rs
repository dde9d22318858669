//! Flows of many rules, and loads between datasources.

use rulebound_api::proto::{DispatchRequest, GetGraphRequest, GraphRule};
use rulebound_core::{
    Dialect,
    Dialect::{Mysql, Postgres},
};
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use super::with_remote_source;
use crate::{
    assert_contains_all, build_copy_flow,
    exactly_once::{
        ROW_STATEMENTS, block_source_readers, create_slow_source, wait_for_no_statements, wait_for_statements,
        wait_for_write_statement,
    },
};

const DIALECT_PAIRS: [(Dialect, Dialect); 4] =
    [(Mysql, Postgres), (Postgres, Mysql), (Postgres, Postgres), (Mysql, Mysql)];

#[tokio::test]
async fn every_type_is_transferred_without_loss() {
    let declared = "id: integer, t: text, b: boolean, n: bigint, m: 'decimal(65,30)', f: double, d: date, c: time, s: timestamp, z: timestamptz, u: uuid, x: binary";
    for (from, to) in DIALECT_PAIRS {
        with_remote_source(from, to, async |source, target| {
            let bytes = source.choose_by_dialect("bytea", "blob");
            source.execute_sql(&format!("CREATE TABLE raw.src (id integer, t text, b boolean, n bigint, m decimal(65,30), f double precision, d date, c time(6), s TIMESTAMP(6), z TIMESTAMPTZ, u UUID, x {bytes})")).await;
            let (nines, bytes) = (format!("-{}.{}", "9".repeat(35), "9".repeat(30)), source.choose_by_dialect("'\\x00ff5c'", "x'00ff5c'"));
            let rest = format!("true|-9223372036854775808|{nines}|1.7976931348623157e308|0001-01-01|23:59:59.999999|9999-12-31 23:59:59.999999|2024-03-31 02:30:00|550e8400-e29b-41d4-a716-446655440000");
            let (text, quoted) = ("a\tb\r\n\\N \\. 😀 ? ", rest.replace('|', "', '").replacen("true'", "true", 1));
            source.execute_sql(&format!("INSERT INTO raw.src VALUES (1, '{text}', {quoted}', {bytes}); INSERT INTO raw.src (id, t, f) VALUES (2, '', 0.30000000000000004)")).await;
            target.publish_flow(&build_copy_flow(declared, "")).await;
            assert_eq!((target.run_flow().await, target.run_flow().await), ("in=2 out=2 inserted=2".into(), "in=2 out=2 unchanged=2".into()));
            let rows = target.execute_sql(&format!("SELECT t, b, n, m, f, d, c, s, z, u, {} FROM clean.dst ORDER BY id", target.choose_by_dialect("encode(x, 'hex')", "lower(hex(x))"))).await;
            assert_eq!(rows, [format!("{text}|{rest}|00ff5c"), "|NULL|NULL|NULL|3.0000000000000004e-1|NULL|NULL|NULL|NULL|NULL|NULL".into()]);
        })
        .await;
    }
}

#[tokio::test]
async fn doubles_are_transferred_bit_for_bit() {
    let mut random = fastrand::Rng::with_seed(1);
    let doubles = (0..3_000).map(|_| f64::from_bits(random.u64(..))).filter(|double| double.is_finite());
    let texts: Vec<_> =
        doubles.chain([-2.5273342275205574e-13, 10.0, 1e15]).map(|double| format!("{double:e}")).collect();
    let rows: Vec<_> = texts.iter().zip(0..).map(|(text, id)| vec![Some(id.to_string()), Some(text.clone())]).collect();
    for (from, to) in DIALECT_PAIRS {
        with_remote_source(from, to, async |source, target| {
            source.execute_sql("CREATE TABLE raw.src (id integer, v double precision)").await;
            source.insert_rows("raw.src", &rows).await;
            target.publish_flow(&build_copy_flow("id: integer, v: double", "")).await;
            target.run_flow().await;
            assert!(target.execute_sql("SELECT v FROM clean.dst ORDER BY id").await == texts);

            target
                .publish_flow(&build_copy_flow(
                    "id: integer, v: double",
                    "max_rejected: 100%, steps: [{assert: id < 0, on_failure: quarantine}]",
                ))
                .await;
            target.run_flow().await;
            let build_field_sql = |name| format!("source_row ->> '{}{name}'", target.choose_by_dialect("", "$."));
            let order = format!("CAST({} AS decimal)", build_field_sql("id"));
            let quarantined_values = target
                .execute_sql(&format!("SELECT {} FROM clean.quarantine ORDER BY {order}", build_field_sql("v")))
                .await;
            assert!(
                quarantined_values
                    .iter()
                    .map(|text| format!("{:e}", text.parse::<f64>().unwrap()))
                    .eq(texts.iter().cloned())
            );
        })
        .await;
    }
}

#[tokio::test]
async fn text_is_transferred_from_any_character_set_and_domain() {
    for (from, to) in [(Mysql, Postgres), (Postgres, Mysql)] {
        with_remote_source(from, to, async |source, target| {
            source.execute_sql(source.choose_by_dialect(
                "CREATE DOMAIN raw.word AS varchar(9); CREATE TABLE raw.src (id integer, a raw.word, b varchar(9), c char(9))",
                "CREATE TABLE raw.src (id integer, a varchar(9) CHARSET latin1, b text CHARSET utf16, c char(9))",
            ))
            .await;
            source.execute_sql("INSERT INTO raw.src VALUES (1, 'é€ ', '😀', 'x ')").await;
            target.publish_flow(&build_copy_flow("id: integer, a: text, b: text, c: text", "")).await;
            target.run_flow().await;
            assert_eq!(target.read_table("dst").await, ["1|é€ |😀|x"]);
        })
        .await;
    }
}

#[tokio::test]
async fn an_untransferable_value_is_a_misfit_or_is_refused() {
    with_remote_source(Mysql, Postgres, async |source, target| {
        source.execute_sql("CREATE TABLE raw.src (id integer, t text, d date, j json)").await;
        source.execute_sql("INSERT INTO raw.src VALUES (1, 'a', NULL, '{\"a\": [1.5]}'), (2, 'a' || char(0 USING utf8mb4), NULL, NULL), (3, 'c', '0000-00-00', NULL)").await;
        target.publish_flow(&build_copy_flow("id: integer, t: text, d: date, j: json", "on_misfit: quarantine")).await;
        assert_eq!((target.run_flow().await, target.read_table("dst").await), ("in=3 rejected=2 out=1 inserted=1 quarantined=2".into(), vec!["1|a|NULL|{\"a\": [1.5]}".into()]));
        assert_eq!(target.execute_sql("SELECT source_row ->> column_name FROM clean.quarantine ORDER BY column_name").await, ["0000-00-00", "a\u{fffd}"]);
    })
    .await;
    with_remote_source(Postgres, Mysql, async |source, target| {
        source.execute_sql("CREATE TABLE raw.src (id integer, j jsonb)").await;
        assert_contains_all(
            target.expect_publish_error(&build_copy_flow("id: integer, j: json", "")).await,
            &["BINDING_MISMATCH", "would round"],
        );
    })
    .await;
}

#[tokio::test]
async fn json_that_would_change_or_not_fit_is_a_misfit() {
    for (to, expected) in [(Mysql, "1 4 5 6 7"), (Postgres, "1 2 3 4 6 7")] {
        with_remote_source(Mysql, to, async |source, target| {
            source.execute_sql("CREATE TABLE raw.src (id integer, j json)").await;
            source.execute_sql(
                "INSERT INTO raw.src VALUES (1, json_array(19.90)), (2, json_array(12345678901234567890.123456789)),
                 (3, json_array(0.9999999999999999e0)), (4, json_array(curdate(), 19.90, 7.00)), (5, json_array(char(0 USING utf8mb4))),
                 (6, json_array(concat(char(92 USING utf8mb4), 'u0000'))), (7, NULL)",
            )
            .await;
            target.publish_flow(&build_copy_flow("id: integer, j: json", "on_misfit: quarantine")).await;
            target.run_flow().await;
            assert_eq!(target.execute_sql("SELECT id FROM clean.dst ORDER BY id").await.join(" "), expected);
        })
        .await;
    }
}

#[tokio::test]
async fn a_remote_source_is_attested_and_cancelled_like_a_local_one() {
    for (from, to) in [(Mysql, Postgres), (Postgres, Mysql)] {
        with_remote_source(from, to, async |source, target| {
            create_slow_source(source, 60).await;
            // A datasource that is also written is identified by its state schema.
            source.publish_flow(&build_copy_flow("id: integer", "")).await;
            target.publish_flow(&build_copy_flow("id: integer", "")).await;
            assert_contains_all(
                target.expect_request_failure(DispatchRequest { time_limit_ms: 700, ..target.build_request() }).await,
                &["TIME_LIMIT"],
            );
            wait_for_no_statements(source, "raw.src").await;
            source.execute_sql("UPDATE raw.delay SET seconds = 0").await;
            source.insert_rows("raw.base", &(2..30_000).map(|id| vec![Some(id.to_string())]).collect::<Vec<_>>()).await;
            assert_eq!(target.run_flow().await, "in=29999 out=29999 inserted=29999");

            source.execute_sql("CREATE OR REPLACE VIEW raw.src AS SELECT id FROM raw.base").await;
            assert_contains_all(target.expect_run_failure().await, &["SCHEMA_DRIFT"]);
            source.execute_sql("UPDATE state.identity SET uid = 'another'").await;
            assert_contains_all(target.expect_run_failure().await, &["WRONG_DATASOURCE", "`remote`"]);
        })
        .await;
    }
}

#[tokio::test]
async fn the_warehouse_example_stops_at_a_failed_check_and_resumes() {
    const FLOW: &str = include_str!("../../../../examples/warehouse/flow.yaml");
    with_remote_source(Mysql, Postgres, async |app, warehouse| {
        app.execute_sql("CREATE TABLE raw.app_customers (id int unsigned, email varchar(99), country char(2)); INSERT INTO raw.app_customers VALUES (1, 'A@x.org', 'de'), (2, NULL, NULL)").await;
        app.execute_sql("CREATE TABLE raw.app_orders (id bigint, customer_id bigint, total varchar(20), placed_at datetime)").await;
        app.execute_sql("INSERT INTO raw.app_orders VALUES (1, 1, '1,200.50', '2024-05-01 10:00'), (2, 1, '9.5', '2024-05-01 11:00'), (3, 2, '-1', '2024-05-02'), (4, 9, '1', '2024-05-02'), (5, 2, '1', 0)").await;
        warehouse.publish_flow(FLOW).await;
        let run_and_get_states = async |env: &TestEnvironment| {
            let runs = env.run_cli("run d --request-id night --json").await.parse_json()["runs"].as_array().unwrap().clone();
            (runs.iter().map(|run| run["state"].as_str().unwrap()).collect::<Vec<_>>().join(" "), runs[1]["id"].clone())
        };
        let (first, load) = run_and_get_states(warehouse).await;
        assert_eq!(first, "succeeded succeeded failed skipped skipped");
        warehouse.execute_sql("UPDATE clean.orders SET total = 1 WHERE id = 3").await;
        assert_eq!(run_and_get_states(warehouse).await, (["succeeded"; 5].join(" "), load));
        assert_eq!(warehouse.read_table("daily_revenue").await, ["2024-05-01|DE|2|1210.00", "2024-05-02|ZZ|1|1.00"]);
        assert_eq!(warehouse.execute_sql("SELECT cause FROM clean.quarantine ORDER BY cause").await, ["does_not_fit", "no_match"]);
    })
    .await;
}

const BRANCHING_FLOW: &str = "flow: f
datasets: {src: &shape {key: id, columns: {id: integer}}, a: *shape, b: *shape, c: *shape}
rules: {a: {from: src, into: a}, b: {from: src, into: b}, c: {from: a, into: c, steps: [{assert: id > 0}]}}";

async fn publish_and_get_graph(env: &TestEnvironment, flow: &str) -> Vec<GraphRule> {
    env.publish_flow(flow).await;
    let request = GetGraphRequest { deployment: "d".into(), ..Default::default() };
    env.clients.runner().unwrap().get_graph(request).await.unwrap().into_inner().rules
}

#[tokio::test]
async fn the_graph_has_new_plans_only_for_changed_rules_and_tables() {
    let list_recompiled_rules = |before: &[GraphRule], after: &[GraphRule]| -> Vec<String> {
        let pairs = before.iter().zip(after);
        pairs.filter(|(old, new)| old.plan_hash != new.plan_hash).map(|(_, new)| new.rule.clone()).collect()
    };
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id smallint)").await;
        let first = publish_and_get_graph(env, BRANCHING_FLOW).await;
        let edges: Vec<_> = (first.iter())
            .map(|rule| format!("{}: {:?} to {} after {:?}", rule.rule, rule.reads, rule.writes, rule.depends_on))
            .collect();
        assert_eq!(
            edges,
            [r#"a: ["src"] to a after []"#, r#"b: ["src"] to b after []"#, r#"c: ["a"] to c after ["a"]"#]
        );

        let relaxed = BRANCHING_FLOW.replace("id > 0", "id >= 0");
        let second = publish_and_get_graph(env, &relaxed).await;
        assert_eq!(list_recompiled_rules(&first, &second), ["c"]);

        env.execute_sql(
            env.choose_by_dialect("ALTER TABLE raw.src ALTER id TYPE integer", "ALTER TABLE raw.src MODIFY id integer"),
        )
        .await;
        assert_eq!(list_recompiled_rules(&second, &publish_and_get_graph(env, &relaxed).await), ["a", "b"]);
    })
    .await;
}

#[tokio::test]
async fn independent_rules_run_concurrently_up_to_max_runs() {
    for_each_dialect(async |env| {
        create_slow_source(env, 1).await;
        env.publish_flow(BRANCHING_FLOW).await;
        for (max_runs, should_overlap) in [(2, true), (1, false)] {
            env.extend_config(&format!("max_runs = {max_runs}")).await;
            let gate = block_source_readers(env).await;
            let (output, ()) = tokio::join!(env.run_cli("run d --json"), async {
                wait_for_statements(env, "raw.src", ROW_STATEMENTS, max_runs).await;
                drop(gate);
            });
            let get_timestamp = |rule: usize, event: &str| {
                output.parse_json()["runs"][rule][event].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
            };
            assert_eq!(output.code, 0, "{output:?}");
            assert_eq!(
                get_timestamp(1, "started_at") < get_timestamp(0, "ended_at")
                    && get_timestamp(0, "started_at") < get_timestamp(1, "ended_at"),
                should_overlap
            );
            assert!(get_timestamp(2, "started_at") > get_timestamp(0, "ended_at"));
        }
    })
    .await;
}

#[tokio::test]
async fn a_resumed_flow_run_refuses_an_upstream_result_of_a_replaced_plan() {
    with_environment(Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (0)").await;
        env.publish_flow(BRANCHING_FLOW).await;
        assert_contains_all(env.run_cli("run d --request-id night").await.expect_exit_code(1), &["ROWS_FAILED"]);
        let relaxed = BRANCHING_FLOW.replace("id > 0", "id >= 0");
        env.publish_flow(&relaxed.replace("into: a}", "into: a, write: replace}")).await;
        assert_contains_all(env.run_cli("run d --request-id night").await.stderr, &["PIN_MISMATCH"]);
        env.publish_flow(&relaxed).await;
        env.run_cli("run d --request-id night").await.expect_success();
    })
    .await;
}

#[tokio::test]
async fn a_resumed_flow_run_refuses_a_sibling_result_of_a_replaced_plan() {
    with_environment(Postgres, async |env| {
        let independent_flow = BRANCHING_FLOW.replace("from: a,", "from: src,");
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (0)").await;
        env.publish_flow(&independent_flow).await;
        assert_contains_all(env.run_cli("run d --request-id night").await.expect_exit_code(1), &["ROWS_FAILED"]);
        let changed = independent_flow.replace("id > 0", "id >= 0").replace("into: a}", "into: a, write: replace}");
        env.publish_flow(&changed).await;
        assert_contains_all(env.run_cli("run d --request-id night").await.stderr, &["PIN_MISMATCH", "`a`"]);
        assert!(env.read_table("c").await.is_empty());

        // If every rule has already run, the stored results are returned.
        let first = env.run_cli("run d --request-id day --json").await.parse_json();
        env.publish_flow(&independent_flow).await;
        assert_eq!(env.run_cli("run d --request-id day --json").await.parse_json(), first);
    })
    .await;
}

#[tokio::test]
async fn a_flow_run_continues_after_a_publication_only_if_its_plans_are_unchanged() {
    with_environment(Postgres, async |env| {
        create_slow_source(env, 0).await;
        env.publish_flow(BRANCHING_FLOW).await;
        for (flow, code) in [(BRANCHING_FLOW.to_owned(), 0), (BRANCHING_FLOW.replace("id > 0", "id >= 0"), 3)] {
            let gate = block_source_readers(env).await;
            let publish = async {
                wait_for_write_statement(env, "raw.src").await;
                env.publish_flow(&flow).await;
                drop(gate);
            };
            let (output, ()) = tokio::join!(env.run_cli("run d --jobs 1"), publish);
            assert_eq!(output.expect_exit_code(code).contains("PIN_MISMATCH"), code != 0);
        }
    })
    .await;
}
