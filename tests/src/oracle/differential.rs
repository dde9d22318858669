//! Runs a random rule on databases and in the oracle, and compares rows, counts, quarantine and failures.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU64,
    time::{Duration, Instant},
};

use regex::Regex;
use rulebound_api::proto::*;
use rulebound_client::CallResult;
use rulebound_core::{Dialect, Error, Reason, names::Name, types::DataType};
use rulebound_plan::documents::{Backend, Evidence};

use super::{
    expression::Row,
    generator::{COLUMNS, Generator, check_rule},
    interpreter::{Failure, RunReport, interpret_rule},
    value::Value,
};
use crate::harness::{PlanMutation, StoreAccess, TestEnvironment};

pub const DEFAULT_SOURCE_ROW_COUNT: usize = 40;
const LOOKUP_ROW_COUNT: usize = 15;
/// The number of consecutive seeds that share one set of input rows.
const SEEDS_PER_TABLE: u64 = 25;

/// The strings describe the rule and the difference.
#[derive(Debug, PartialEq)]
pub enum Comparison {
    SameResult,
    /// The engine failed with a failure that the oracle also found: the same step, causes and row counts.
    SameFailure,
    /// The run failed on MySQL's regex time limit, which the oracle does not model.
    RegexLimit,
    /// Both succeeded, with different rows, counts or quarantine.
    DifferentResult(String),
    /// Only one failed, or both did for different reasons.
    DifferentFailure(String),
}

/// The wall time of each activity, summed over seeds.
#[derive(Debug, Default)]
pub struct Timings(pub BTreeMap<&'static str, Duration>);

impl Timings {
    /// Adds the time since `start_time` to `activity`, and resets `start_time`.
    fn record_activity(&mut self, activity: &'static str, start_time: &mut Instant) {
        *self.0.entry(activity).or_default() += std::mem::replace(start_time, Instant::now()).elapsed();
    }
}

/// A random rule and the oracle's result, which every dialect and backend shares.
pub struct Case<'a> {
    seed: u64,
    flow: String,
    has_lookup: bool,
    tables: &'a InputTables,
    expected: Result<RunReport, Vec<Failure>>,
}

struct InputTables {
    seed: u64,
    text_rows: [(&'static str, Vec<Vec<Option<String>>>); 2],
    parsed_rows: HashMap<String, Vec<Row>>,
}

impl InputTables {
    fn generate(seed: u64, source_row_count: usize) -> Self {
        let mut generator = Generator::new(!seed);
        let text_rows = [("source", source_row_count), ("lookup_input", LOOKUP_ROW_COUNT)]
            .map(|(table, row_count)| (table, generator.generate_rows(row_count)));
        let parse_row = |row: &Vec<Option<String>>| {
            let cells = COLUMNS.iter().zip(row);
            cells
                .map(|((name, ty), text)| {
                    (Name::from_internal(name), Value::parse(text.as_deref(), ty.parse().unwrap()))
                })
                .collect()
        };
        let parsed_rows =
            text_rows.iter().map(|(table, rows)| (table.to_string(), rows.iter().map(parse_row).collect())).collect();
        Self { seed, text_rows, parsed_rows }
    }
}

pub struct CaseGenerator {
    source_row_count: usize,
    tables: Option<InputTables>,
    pub timings: Timings,
}

impl CaseGenerator {
    pub fn new(source_row_count: usize) -> Self {
        Self { source_row_count, tables: None, timings: Timings::default() }
    }

    pub fn generate_case(&mut self, seed: u64) -> Case<'_> {
        let (mut start_time, table_seed) = (Instant::now(), seed / SEEDS_PER_TABLE);
        self.tables.take_if(|tables| tables.seed != table_seed);
        let tables = self.tables.get_or_insert_with(|| InputTables::generate(table_seed, self.source_row_count));
        let mut flow: serde_json::Value = serde_json::from_str(&Generator::new(seed).generate_flow("result")).unwrap();
        // The oracle does not model the default limit, which applies past 100 rejected rows.
        flow["rules"]["rule"]["max_rejected"] = "100%".into();
        let flow = format!("{flow:#}");
        self.timings.record_activity("generate", &mut start_time);
        let parameters =
            [("limit", "2.5", DataType::Decimal { precision: 4, scale: 1 }), ("mark", "A", DataType::Text)];
        let parameters = parameters
            .map(|(name, text, ty)| (Name::from_internal(format!("parameter_{name}")), Value::parse(Some(text), ty)));
        let rule = check_rule(&flow).unwrap();
        let expected = interpret_rule(&rule, &tables.parsed_rows, &parameters.into());
        self.timings.record_activity("oracle", &mut start_time);
        Case { seed, flow, has_lookup: !rule.contract.lookups.is_empty(), tables, expected }
    }
}

/// What the backends of one case share.
struct ReleasedCase {
    release: ReleaseFlowResponse,
    /// Empty until the tables are created.
    snapshot_ids: Vec<String>,
}

struct EngineResult {
    report: RunReport,
    /// Every column that does not depend on the run, sorted. The oracle models only some of them.
    quarantine_rows: Vec<String>,
}

pub struct DifferentialTester<'a> {
    env: &'a mut TestEnvironment,
    /// Each case runs on each of these. By default, only the environment's.
    pub backends: Vec<Option<Backend>>,
    /// Only seeds that are a multiple of this have a preflight. For the others, the evidence is signed directly.
    pub preflight_interval: NonZeroU64,
    store_access: StoreAccess,
    loaded_table_seed: Option<u64>,
    /// By the backend that each run reported.
    pub run_counts: BTreeMap<String, u64>,
    pub timings: Timings,
}

impl<'a> DifferentialTester<'a> {
    pub async fn new(env: &'a mut TestEnvironment) -> Self {
        let get_native_type = |ty: &str| {
            ty.to_uppercase().replace("DOUBLE", "DOUBLE PRECISION")
                + if matches!(ty, "time" | "timestamp") { "(6)" } else { "" }
        };
        let columns = COLUMNS.map(|(name, declared)| format!("\"{name}\" {}", get_native_type(declared))).join(", ");
        env.execute_sql(&format!("CREATE TABLE raw.source ({columns}); CREATE TABLE raw.lookup_input ({columns})"))
            .await;
        let (backends, store_access) = (vec![env.backend], StoreAccess::new(env).await);
        Self {
            env,
            backends,
            preflight_interval: NonZeroU64::MIN,
            store_access,
            loaded_table_seed: None,
            run_counts: BTreeMap::new(),
            timings: Timings::default(),
        }
    }

    /// `mutation` is applied to the compiled plan, which is then signed with the trusted key.
    pub async fn compare_seed(&mut self, seed: u64, mutation: Option<PlanMutation>) -> Comparison {
        self.compare_case(&CaseGenerator::new(DEFAULT_SOURCE_ROW_COUNT).generate_case(seed), mutation).await
    }

    /// Compares each backend with the oracle, and its quarantine rows with those of the backend before it. Returns the
    /// first difference.
    pub async fn compare_case(&mut self, case: &Case<'_>, mutation: Option<PlanMutation>) -> Comparison {
        let mut start_time = Instant::now();
        if self.loaded_table_seed.replace(case.tables.seed) != Some(case.tables.seed) {
            for (table, rows) in &case.tables.text_rows {
                self.env.execute_sql(&format!("DELETE FROM raw.{table}")).await;
                self.env.insert_rows(&format!("raw.{table}"), rows).await;
            }
            self.timings.record_activity("load", &mut start_time);
        }
        let (mut comparisons, mut previous_rows) = (Vec::new(), None::<Vec<String>>);
        let request =
            ReleaseFlowRequest { flow: Some(SourceFile { name: "flow.yaml".into(), text: case.flow.clone() }) };
        let release = self.env.clients.compiler().unwrap().release_flow(request).await.into_message().unwrap();
        let mut released = ReleasedCase { release, snapshot_ids: Vec::new() };
        self.timings.record_activity("release", &mut start_time);
        for backend in self.backends.clone() {
            let actual = match self.publish_case(case, &mut released, backend).await {
                Ok(()) => self.execute_on_engine(&case.flow, mutation).await,
                Err(error) => Err(error),
            };
            let describe = |difference: String| {
                let (dialect, backend) = (self.env.dialect, backend.map_or("auto", Backend::as_str));
                format!("seed {} on {dialect}, {backend}\n{}\n{difference}", case.seed, format_rule(&case.flow))
            };
            comparisons.push(match (&case.expected, actual) {
                (Ok(expected), Ok(actual)) if *expected != actual.report => {
                    Comparison::DifferentResult(describe(format_difference(expected, &actual.report)))
                }
                (Ok(_), Ok(EngineResult { quarantine_rows, .. })) => match previous_rows
                    .replace(quarantine_rows.clone())
                {
                    Some(previous) if previous != quarantine_rows => Comparison::DifferentResult(describe(format!(
                        "quarantine of the previous backend: {:?}\nquarantine of this backend: {:?}",
                        subtract_rows(&previous, &quarantine_rows),
                        subtract_rows(&quarantine_rows, &previous)
                    ))),
                    _ => Comparison::SameResult,
                },
                (_, Err(error)) if error.reason == Reason::RegexLimit && backend != Some(Backend::Arrow) => {
                    Comparison::RegexLimit
                }
                (Err(failures), Err(error)) if is_expected_failure(&error, failures) => Comparison::SameFailure,
                (expected, actual) => Comparison::DifferentFailure(describe(format!(
                    "oracle: {:?}\nengine: {:?}",
                    expected.as_ref().err(),
                    actual.err()
                ))),
            });
        }
        start_time = Instant::now();
        self.env.execute_sql("DROP TABLE IF EXISTS clean.result").await;
        self.timings.record_activity("drop table", &mut start_time);
        let get_priority = |comparison: &Comparison| match comparison {
            Comparison::DifferentResult(_) | Comparison::DifferentFailure(_) => 0,
            Comparison::RegexLimit => 1,
            Comparison::SameResult | Comparison::SameFailure => 2,
        };
        comparisons.into_iter().min_by_key(get_priority).expect("`backends` is empty")
    }

    /// The calls of `apply` and `publish`, without those that another backend has made.
    async fn publish_case(
        &mut self,
        case: &Case<'_>,
        released: &mut ReleasedCase,
        backend: Option<Backend>,
    ) -> Result<(), Error> {
        let (mut compiler, mut runner, mut start_time) =
            (self.env.clients.compiler()?, self.env.clients.runner()?, Instant::now());
        let lookup =
            if case.has_lookup { "lookup_input: {datasource: shop, relation: raw.lookup_input}, " } else { "" };
        let text = self.env.expand_schemas(&format!(
            "{{deployment: d, flow: random, backend: {}, quarantine: clean.quarantine, datasets: {{{lookup}\
             source: {{datasource: shop, relation: raw.source}}, result: {{datasource: shop, relation: clean.result}}}}}}",
            backend.map_or("auto", Backend::as_str)
        ));
        let deployment = Some(SourceFile { name: "deployment.yaml".into(), text });
        let request = CreateDeploymentRequest { release_id: released.release.release_id.clone(), deployment };
        let deployment_id = compiler.create_deployment(request).await.into_message()?.deployment_id;
        self.timings.record_activity("deploy", &mut start_time);
        if released.snapshot_ids.is_empty() {
            runner.create_tables(CreateTablesRequest { deployment_id: deployment_id.clone() }).await.into_message()?;
            self.timings.record_activity("create table", &mut start_time);
            let request = CaptureSchemasRequest { deployment_id: deployment_id.clone() };
            released.snapshot_ids = runner.capture_schemas(request).await.into_message()?.snapshot_ids;
            self.timings.record_activity("capture", &mut start_time);
        }
        let request = CompilePlanRequest {
            deployment_id: deployment_id.clone(),
            rule_version_id: released.release.rule_versions[0].id.clone(),
            snapshot_ids: released.snapshot_ids.clone(),
        };
        let plan_hash = compiler.compile_plan(request).await.into_message()?.plan.unwrap().plan_hash;
        self.timings.record_activity("compile", &mut start_time);
        if case.seed % self.preflight_interval == 0 {
            runner.test_plan(TestPlanRequest { plan_hash: plan_hash.clone() }).await.into_message()?;
        } else {
            let evidence = Evidence {
                deployment: "d".parse().unwrap(),
                plan: plan_hash.parse()?,
                datasources: vec!["shop".parse().unwrap()],
                after_publication: 0,
                foreign_publication: None,
            };
            self.store_access.store.record_evidence(&evidence, &self.store_access.runner_key, "test").await?;
        }
        self.timings.record_activity("preflight", &mut start_time);
        compiler
            .publish(PublishRequest { deployment_id, plan_hashes: vec![plan_hash], after_number: 0 })
            .await
            .into_message()?;
        self.timings.record_activity("publish", &mut start_time);
        Ok(())
    }

    /// Leaves the target and the quarantine empty, for the next backend.
    async fn execute_on_engine(&mut self, flow: &str, mutation: Option<PlanMutation>) -> Result<EngineResult, Error> {
        if let Some(mutation) = mutation {
            let mut plan = self.store_access.load_published_plan().await;
            mutation(&mut plan);
            self.store_access.publish_plan(self.env, &plan).await.unwrap();
        }
        let mut start_time = Instant::now();
        let run = self.env.dispatch_and_wait(self.env.build_request()).await?;
        self.timings.record_activity("run", &mut start_time);
        *self.run_counts.entry(run.backend.clone()).or_default() += 1;
        run.get_error().map_or(Ok(()), Err)?;
        let (mut quarantine, mut quarantine_rows) = (Vec::new(), Vec::new());
        if flow.contains("quarantine") {
            let id =
                if self.env.dialect == Dialect::Postgres { "source_row ->> 'id'" } else { "source_row ->> '$.id'" };
            quarantine = self
                .env
                .execute_sql(&format!("SELECT step, cause, {id} FROM clean.quarantine WHERE still_failing"))
                .await;
            let columns = "fingerprint, occurrence, step, column_name, reason, cause, source_row, source_group";
            quarantine_rows = self
                .env
                .execute_sql(&format!("SELECT {columns} FROM clean.quarantine; DELETE FROM clean.quarantine"))
                .await;
        }
        let mut rows = self.env.execute_sql("SELECT * FROM clean.result; DELETE FROM clean.result").await;
        [&mut rows, &mut quarantine, &mut quarantine_rows].into_iter().for_each(|rows| rows.sort());
        self.timings.record_activity("read", &mut start_time);
        let report = RunReport { rows, counts: run.counts.unwrap(), steps: run.steps, quarantine };
        Ok(EngineResult { report, quarantine_rows })
    }
}

/// An engine stops at the first stage that fails, so it reports a subset of the oracle's failures.
fn is_expected_failure(error: &Error, expected: &[Failure]) -> bool {
    let reported = parse_failures(error);
    !reported.is_empty() && reported.iter().all(|failure| expected.contains(failure))
}

/// Empty if the oracle does not model `error`.
fn parse_failures(error: &Error) -> Vec<Failure> {
    if error.reason == Reason::DuplicateKey {
        let found = Regex::new("`(lookup_[^`]+)`").unwrap().captures(&error.message);
        return Vec::from_iter(found.map(|found| Failure::DuplicateKey { step: found[1].into() }));
    }
    let mut steps = BTreeMap::<String, BTreeMap<String, u64>>::new();
    if error.reason == Reason::RowsFailed {
        for found in Regex::new(r"(\d+) rows? failed step `([^`]+)` \((\w+)").unwrap().captures_iter(&error.message) {
            *steps.entry(found[2].into()).or_default().entry(found[3].into()).or_default() +=
                found[1].parse::<u64>().unwrap();
        }
    }
    steps.into_iter().map(|(step, row_count_by_cause)| Failure::RowsFailed { step, row_count_by_cause }).collect()
}

/// Formats the steps and the target dataset of a generated flow, one per line.
fn format_rule(flow: &str) -> String {
    let flow: serde_json::Value = serde_json::from_str(flow).unwrap();
    let steps = flow["rules"]["rule"]["steps"].as_array().unwrap();
    steps.iter().chain([&flow["datasets"]["result"]]).map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

/// Returns the first two rows of `left` that the sorted `right` lacks.
fn subtract_rows<'a>(left: &'a [String], right: &[String]) -> Vec<&'a String> {
    left.iter().filter(|row| right.binary_search(row).is_err()).take(2).collect()
}

fn format_difference(oracle: &RunReport, engine: &RunReport) -> String {
    let format_left_only = |left: &RunReport, right: &RunReport| {
        let step = left.steps.iter().find(|step| !right.steps.contains(step));
        format!(
            "{:?} {:?} {step:?} {:?}",
            subtract_rows(&left.rows, &right.rows),
            subtract_rows(&left.quarantine, &right.quarantine),
            (left.counts != right.counts).then_some(left.counts)
        )
    };
    format!("oracle: {}\nengine: {}", format_left_only(oracle, engine), format_left_only(engine, oracle))
}
