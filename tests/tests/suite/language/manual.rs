//! Runs the examples of docs/rules.md. Each is a flow followed by its input and expected output tables.

use rulebound_tests::harness::for_each_dialect;

const MANUAL: &str = include_str!("../../../../docs/rules.md");

/// Yields the name and text of each code block that is fenced as `csv NAME`.
fn parse_csv_blocks(section: &str) -> impl Iterator<Item = (&str, &str)> {
    section.split("```csv ").skip(1).map(|block| block.split_once("```").unwrap().0.split_once('\n').unwrap())
}

#[tokio::test]
async fn the_example_flows_match_the_manual() {
    let examples: Vec<_> = MANUAL
        .split("```yaml\n")
        .skip(1)
        .map(|section| section.split_once("```").unwrap())
        .filter(|(flow, _)| flow.starts_with("flow:"))
        .collect();
    assert!(examples.len() >= 4);
    for (flow, section) in examples {
        let is_written = |name: &str| flow.contains(&format!("into: {name}\n")) || name == "checks";
        for_each_dialect(async |env| {
            for (name, text) in parse_csv_blocks(section).filter(|(name, _)| !is_written(name)) {
                env.load_csv(&format!("raw.{name}"), text).await;
            }
            env.publish_flow(flow).await;
            let checks = env.run_request(env.build_request()).await.checks;
            let (name, text) = parse_csv_blocks(section).find(|(name, _)| is_written(name)).unwrap();
            let format_record = |record: csv::StringRecord| {
                record.iter().map(|field| if field.is_empty() { "NULL" } else { field }).collect::<Vec<_>>().join("|")
            };
            let expected: Vec<String> = csv::Reader::from_reader(text.as_bytes())
                .records()
                .map(|record| format_record(record.unwrap()))
                .collect();
            let actual = match name {
                "checks" => {
                    checks.iter().map(|check| format!("{}|{}|{}", check.name, check.verdict, check.value)).collect()
                }
                _ => env.read_table(name).await,
            };
            assert_eq!(actual, expected);
        })
        .await;
    }
}

#[tokio::test]
async fn the_example_expressions_match_the_manual() {
    let example_pattern = regex::Regex::new(r"\| `([^`]+)` gives `([^`]*)` \|").unwrap();
    let (expressions, expected): (Vec<_>, Vec<_>) = example_pattern
        .captures_iter(MANUAL)
        .map(|captures| (captures[1].replace("\\|", "|"), captures[2].to_owned()))
        .unzip();
    assert!(expressions.len() >= 20);
    let derived_columns: serde_json::Map<_, _> = expressions
        .iter()
        .zip(0..)
        .map(|(expression, n)| (format!("c{n}"), format!("cast(({expression}) as text)").into()))
        .collect();
    let columns: Vec<String> = derived_columns.keys().map(|name| format!("{name}: text")).collect();
    for_each_dialect(async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1)").await;
        env.publish_flow(&crate::build_flow(
            "id: integer",
            "",
            &columns.join(", "),
            &format!("write: replace, steps: [{{derive: {}}}]", serde_json::Value::from(derived_columns.clone())),
        ))
        .await;
        env.run_flow().await;
        assert_eq!(env.read_table("dst").await, [expected.join("|")]);
    })
    .await;
}
