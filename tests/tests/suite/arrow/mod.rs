//! The `arrow` backend at sizes that fill several batches. Results over 1,000 rows take its bulk paths.

mod concurrent_writes;
mod edge_cases;
mod incremental;
mod spilling;
mod strategies;
mod switching;
mod traffic;
mod types;

use rulebound_plan::documents::Backend;
use rulebound_tests::harness::TestEnvironment;

/// Creates `raw.numbers`, whose column `n` has 1 to `row_count` in shuffled order.
async fn create_numbers(env: &mut TestEnvironment, row_count: u32) {
    env.backend = Some(Backend::Arrow);
    env.execute_sql("CREATE TABLE raw.numbers (n integer)").await;
    // 7,919 is prime, so this is a permutation.
    env.insert_generated_rows("raw.numbers", 1..=row_count, |n| (n * 7_919 % row_count + 1).to_string()).await;
}

async fn fetch_sorted_rows(env: &mut TestEnvironment, query: &str) -> Vec<String> {
    let mut rows = env.execute_sql(query).await;
    rows.sort();
    rows
}

/// Reports only the first difference.
#[track_caller]
fn assert_same_rows(actual: &[String], expected: &[String], context: &str) {
    let truncate = |row: &String| row.chars().take(600).collect::<String>();
    let difference = actual.iter().zip(expected).find(|(actual, expected)| actual != expected);
    assert_eq!(difference.map(|(actual, expected)| (truncate(actual), truncate(expected))), None, "{context}");
    assert_eq!(actual.len(), expected.len(), "{context}");
}

/// Asserts that `clean.dst` has exactly the rows of `query`.
async fn assert_target_equals(env: &mut TestEnvironment, query: &str) {
    assert_same_rows(&env.read_table("dst").await, &fetch_sorted_rows(env, query).await, query);
}
