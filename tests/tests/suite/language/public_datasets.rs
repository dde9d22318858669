//! Three public datasets, whose files are not part of the project.

use rulebound_tests::harness::for_each_dialect;

#[tokio::test]
#[ignore = "needs RULEBOUND_JOBS, a directory with the data of examples/beers, penguins and jaffle_orders"]
async fn public_datasets_give_the_expected_rows_counts_and_reasons() {
    let data_directory = std::path::PathBuf::from(std::env::var("RULEBOUND_JOBS").expect("RULEBOUND_JOBS is not set"));
    for (example, sources, expected_counts) in [
        ("beers", &["dirty"][..], "in=2410 rejected=64 out=2346 inserted=2346 quarantined=64"),
        ("penguins", &["penguins_raw"], "in=344 out=344 inserted=344 warned=2"),
        ("jaffle_orders", &["raw_payments", "raw_orders", "raw_customers"], "in=113 merged=14 out=99 inserted=99"),
    ] {
        let read_csv =
            |name: &str| std::fs::read_to_string(data_directory.join(example).join(format!("{name}.csv"))).unwrap();
        let read_expected_rows = |name: &str| {
            let format_record = |record: csv::StringRecord| {
                record.iter().map(|field| if field.is_empty() { "NULL" } else { field }).collect::<Vec<_>>().join("|")
            };
            let mut rows: Vec<String> = csv::Reader::from_reader(read_csv(name).as_bytes())
                .records()
                .map(|record| format_record(record.unwrap()))
                .collect();
            rows.sort();
            rows
        };
        for_each_dialect(async |env| {
            for source in sources {
                env.load_csv(&format!("raw.{source}"), &read_csv(source)).await;
            }
            env.publish_flow(
                &std::fs::read_to_string(format!("{}/../examples/{example}/flow.yaml", env!("CARGO_MANIFEST_DIR")))
                    .unwrap(),
            )
            .await;
            assert_eq!(env.run_flow().await, expected_counts);
            assert_eq!(env.read_table(example).await, read_expected_rows("expected"));
            let mut quarantined = Vec::new();
            if expected_counts.contains("quarantined") {
                quarantined = env
                    .execute_sql(&format!(
                        "SELECT source_row ->> '{}', reason FROM clean.quarantine",
                        env.choose_by_dialect("index", "$.index")
                    ))
                    .await;
            }
            quarantined.sort();
            assert_eq!(quarantined, read_expected_rows("expected_quarantine"));
        })
        .await;
    }
}
