//! `real` and `FLOAT` columns, as sources and as targets.

use rulebound_core::Dialect;
use rulebound_tests::harness::{TestEnvironment, for_each_dialect, with_environment};

use crate::{assert_contains_all, build_copy_flow, build_flow};

const COLUMNS: &str = "id: integer, v: double";

fn get_float_type(env: &TestEnvironment) -> &'static str {
    env.choose_by_dialect("real", "float")
}

/// Every power of two and of ten with its neighbors, known hard cases, and random bit patterns.
fn generate_floats() -> Vec<f32> {
    let powers_of_two = (1..255).map(|exponent| exponent << 23).chain((0..23).map(|bit| 1 << bit));
    let powers_of_ten = (-45..=38).map(|exponent| format!("1e{exponent}").parse::<f32>().unwrap().to_bits());
    let neighbors = powers_of_two.chain(powers_of_ten).flat_map(|bits| [bits - 1, bits, bits + 1]);
    let mut random = fastrand::Rng::with_seed(3);
    let random_bits = std::iter::repeat_with(|| random.u32(..)).take(5_000);
    let hard_cases = [19.99, -0.1, 1_234_567.9, 33_554_448.0, f32::MAX, f32::MIN];
    neighbors.chain(random_bits).map(f32::from_bits).chain(hard_cases).filter(|value| value.is_finite()).collect()
}

/// Rust's shortest decimal. Of two that are equally near, Rust prints the larger and the engines the even one.
fn compute_shortest_decimal(value: f32) -> f64 {
    let shortest = format!("{value:e}");
    let digit_count = shortest.split('e').next().unwrap().bytes().filter(u8::is_ascii_digit).count();
    let half_even = format!("{value:.0$e}", digit_count - 1);
    if half_even.parse() == Ok(value) { half_even } else { shortest }.parse().unwrap()
}

async fn load_floats(env: &mut TestEnvironment, values: &[f32]) {
    env.execute_sql(&format!("CREATE TABLE raw.src (id integer, v {})", get_float_type(env))).await;
    let rows = values
        .iter()
        .enumerate()
        .map(|(id, value)| vec![Some(id.to_string()), Some(format!("{:e}", f64::from(*value)))]);
    env.insert_rows("raw.src", &rows.collect::<Vec<_>>()).await;
}

async fn assert_target_values(env: &mut TestEnvironment, expected: impl ExactSizeIterator<Item = f64>) {
    let actual = env.execute_sql("SELECT CAST(v AS DOUBLE PRECISION) FROM clean.dst ORDER BY id").await;
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!(*actual, format!("{expected:e}"));
    }
}

#[tokio::test]
async fn a_float_is_read_as_its_shortest_decimal_locally_and_across_datasources() {
    let values = generate_floats();
    let assert_copies_values = async |env: &mut TestEnvironment, rule: &str| {
        env.publish_flow(&build_copy_flow(COLUMNS, rule)).await;
        env.execute_sql("DELETE FROM clean.dst").await;
        env.run_flow().await;
        assert_target_values(env, values.iter().copied().map(compute_shortest_decimal)).await;
    };
    for_each_dialect(async |source| {
        load_floats(source, &values).await;
        assert_copies_values(source, "").await;
        assert_copies_values(source, "incremental: {cursor: id}, on_misfit: quarantine").await;
        with_environment(source.choose_by_dialect(Dialect::Mysql, Dialect::Postgres), async |target| {
            target.use_remote_source(source).await;
            assert_copies_values(target, "").await;
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn every_float_is_copied_into_a_float_target_and_is_unchanged_on_a_rerun() {
    let values = generate_floats();
    for_each_dialect(async |env| {
        load_floats(env, &values).await;
        env.execute_sql(&format!("CREATE TABLE clean.dst (id integer PRIMARY KEY, v {})", get_float_type(env))).await;
        env.publish_flow(&build_copy_flow(COLUMNS, "")).await;
        env.run_flow().await;
        assert_target_values(env, values.iter().copied().map(f64::from)).await;
        for key in ["id", ""] {
            env.publish_flow(&build_flow(COLUMNS, key, COLUMNS, "write: replace")).await;
            assert_eq!(env.run_flow().await, format!("in={0} out={0} unchanged={0}", values.len()));
        }
    })
    .await;
}

#[tokio::test]
async fn a_double_that_a_float_target_would_change_is_a_misfit() {
    for (key, constraint) in [("id", ", PRIMARY KEY (id)"), ("v", ", PRIMARY KEY (v)"), ("", "")] {
        for_each_dialect(async |env| {
            env.execute_sql(&format!("CREATE TABLE clean.dst (id integer, v {}{constraint})", get_float_type(env))).await;
            env.execute_sql("CREATE TABLE raw.src (id integer, v double precision)").await;
            env.execute_sql("INSERT INTO raw.src VALUES (1, 19.99), (2, 0), (3, 19.989999771118164), (4, 16777217), (5, 1e39), (6, -1e-46), (7, 1e300)").await;
            env.publish_flow(&build_flow(COLUMNS, key, COLUMNS, "write: replace, on_misfit: quarantine")).await;
            assert_eq!(env.run_flow().await, "in=7 rejected=5 out=2 inserted=2 quarantined=5");
            assert_eq!(env.run_flow().await, "in=7 rejected=5 out=2 unchanged=2 quarantined=5");
            env.execute_sql("UPDATE raw.src SET v = 19.990002 WHERE id = 1").await;
            assert_contains_all(env.run_flow().await, &["unchanged=1"]);
            assert_target_values(env, [f64::from(19.990_002_f32), 0.0].into_iter()).await;
        })
        .await;
    }
}

#[tokio::test]
async fn profiles_previews_checks_and_the_quarantine_show_the_shortest_decimal() {
    for_each_dialect(async |env| {
        load_floats(env, &[1_234_567.9, 19.99]).await;
        assert_contains_all(
            env.run_cli(&env.expand_schemas("profile shop raw.src")).await.expect_success(),
            &["1234567.9 (1)", "19.99 (1)"],
        );
        env.execute_sql(&format!("CREATE TABLE clean.dst (id integer PRIMARY KEY, v {})", get_float_type(env))).await;
        env.execute_sql("INSERT INTO clean.dst VALUES (0, 1234567.5)").await;
        env.publish_flow(&build_copy_flow(COLUMNS, "steps: [{assert: v <> 19.99, on_failure: quarantine}]")).await;
        assert_contains_all(
            env.run_cli("preview d").await.expect_success(),
            &["[1234567.5 → 1234567.9]", "\"v\": 19.99"],
        );
        env.run_flow().await;
        let query = format!("SELECT source_row -> '{}' FROM clean.quarantine", env.choose_by_dialect("v", "$.v"));
        assert_eq!(env.execute_sql(&query).await, ["19.99"]);

        let checks = "[{measure: min(v), fail: {below: 19.99}}]";
        env.publish_flow(&format!(
            "flow: f\ndatasets: {{src: {{columns: {{v: double}}}}}}\nrules: {{r: {{from: src, checks: {checks}}}}}"
        ))
        .await;
        assert_eq!(env.run_request(env.build_request()).await.checks[0].value, "19.99");
    })
    .await;
}
