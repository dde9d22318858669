//! What a run sends to the database, and what it keeps in the runner.

use rulebound_core::Dialect;
use rulebound_plan::documents::Backend;
use rulebound_tests::harness::{FaultProxy, MASKING_SECRET, for_each_dialect, with_environment};

use super::create_numbers;
use crate::build_copy_flow;

#[tokio::test]
async fn the_masking_key_is_never_sent_to_the_database() {
    for_each_dialect(async |env| {
        create_numbers(env, 1_500).await;
        env.execute_sql("CREATE TABLE raw.src AS SELECT n AS id, concat('v', n) AS v FROM raw.numbers").await;
        let proxy = FaultProxy::start(&env.url).await;
        proxy.start_recording();
        env.configure_datasource(&proxy.url, "").await;
        let steps = "steps: [{assert: id > 5, on_failure: quarantine}, {mask: {column: v, method: hash}}]";
        for rule in [steps.into(), format!("incremental: {{cursor: id}}, {steps}")] {
            env.publish_flow(&build_copy_flow("id: integer, v: text", &rule)).await;
            env.run_flow().await;
        }
        let requests = proxy.stop_recording();
        let was_sent = |bytes: &[u8]| requests.windows(bytes.len()).any(|window| window.eq_ignore_ascii_case(bytes));
        assert!(was_sent(env.execute_sql("SELECT v FROM clean.dst WHERE id = 1400").await[0].as_bytes()));
        // The key itself, and its inner and outer HMAC pads.
        for pad in [0, 0x36, 0x5c] {
            let key: Vec<u8> = MASKING_SECRET.bytes().map(|byte| byte ^ pad).collect();
            let hex_key: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
            assert!(!was_sent(&key) && !was_sent(hex_key.as_bytes()), "pad {pad:#x}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_large_target_is_scanned_only_for_a_large_result() {
    for_each_dialect(async |env| {
        create_numbers(env, 20_000).await;
        env.execute_sql("CREATE TABLE raw.src AS SELECT n AS id, n AS v FROM raw.numbers").await;
        let proxy = FaultProxy::start(&env.url).await;
        env.configure_datasource(&proxy.url, "").await;
        env.publish_flow(&build_copy_flow("id: integer, v: integer", "")).await;
        env.run_flow().await;
        env.execute_sql(env.choose_by_dialect("ANALYZE clean.dst", "ANALYZE TABLE clean.dst")).await;
        let target_scan = regex::bytes::Regex::new(r"dst. AS t LIMIT \d{4}").unwrap();
        for (row_count, expects_scan) in [(20_000, true), (1_200, false)] {
            env.execute_sql(&format!(
                "DELETE FROM raw.src WHERE id > {row_count}; UPDATE raw.src SET v = v + 1 WHERE id = 1100"
            ))
            .await;
            proxy.start_recording();
            assert_eq!(
                env.run_flow().await,
                format!("in={row_count} out={row_count} updated=1 unchanged={}", row_count - 1)
            );
            assert_eq!(target_scan.is_match(&proxy.stop_recording()), expects_scan, "{row_count} rows");
        }
    })
    .await;
}

#[tokio::test]
async fn a_pattern_that_exceeds_the_mysql_regex_limit_is_evaluated_in_the_runner() {
    with_environment(Dialect::Mysql, async |env| {
        env.backend = Some(Backend::Arrow);
        env.execute_sql(
            "CREATE TABLE raw.src (id integer, v text); INSERT INTO raw.src VALUES (1, 'a@'), (2, repeat('a', 5000))",
        )
        .await;
        env.publish_flow(&build_copy_flow("id: integer, v: text", "steps: [{filter: \"matches(v, '[a-z]+@')\"}]"))
            .await;
        assert_eq!(env.run_flow().await, "in=2 filtered=1 out=1 inserted=1");
    })
    .await;
}
