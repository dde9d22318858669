//! Prometheus metrics of runs.

use std::{collections::HashSet, sync::Mutex, time::Duration};

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use rulebound_core::{Reason, time};
use rulebound_service::metrics::{DurationHistograms, Labels, PoolGauges, Registry, new_duration_histograms};
use rulebound_store::{CommitState, Run, RunState};

use crate::datasources::Datasources;

/// Bounds label cardinality. Further rules share the label `other`.
const MAX_LABELLED_RULES: usize = 500;

pub struct RunMetrics {
    labelled_rules: Mutex<HashSet<[String; 2]>>,
    runs: Family<Labels<3>, Counter>,
    rows: Family<Labels<3>, Counter>,
    last_success_timestamps: Family<Labels<2>, Gauge>,
    durations: DurationHistograms<1>,
    refusals: Family<Labels<1>, Counter>,
    pub lost_lineage_events: Counter,
}

impl RunMetrics {
    pub fn new() -> Self {
        Self {
            labelled_rules: Mutex::default(),
            runs: Family::default(),
            rows: Family::default(),
            last_success_timestamps: Family::default(),
            durations: new_duration_histograms(),
            refusals: Family::default(),
            lost_lineage_events: Counter::default(),
        }
    }

    pub fn record_refusal(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.name().into())]).inc();
    }

    fn get_rule_labels(&self, run: &Run) -> Labels<2> {
        let name = [run.deployment.clone(), run.rule.clone()];
        let has_own_label = self.labelled_rules.lock().is_ok_and(|mut labelled_rules| {
            labelled_rules.contains(&name)
                || labelled_rules.len() < MAX_LABELLED_RULES && labelled_rules.insert(name.clone())
        });
        let [deployment, rule] = if has_own_label { name } else { ["other".into(), "other".into()] };
        [("deployment", deployment), ("rule", rule)]
    }

    pub fn record_run_duration(&self, datasource: &str, duration: Duration) {
        self.durations.get_or_create(&[("datasource", datasource.into())]).observe(duration.as_secs_f64());
    }

    pub fn record_run_end(&self, run: &Run) {
        let [deployment, rule] = self.get_rule_labels(run);
        let build_labels = |label, value: &str| [deployment.clone(), rule.clone(), (label, value.into())];
        self.runs.get_or_create(&build_labels("reason", run.error.as_ref().map_or("OK", |error| &error.reason))).inc();
        if let Some(counts) = run.counts.filter(|_| run.commit == CommitState::Committed) {
            for (outcome, rows) in [
                ("filtered", counts.rows_filtered),
                ("rejected", counts.rows_rejected),
                ("deduplicated", counts.rows_deduplicated),
                ("merged", counts.rows_merged),
                ("inserted", counts.rows_inserted),
                ("updated", counts.rows_updated),
                ("unchanged", counts.rows_unchanged),
            ] {
                self.rows.get_or_create(&build_labels("outcome", outcome)).inc_by(rows);
            }
        }
        if run.state == RunState::Succeeded {
            self.last_success_timestamps
                .get_or_create(&[deployment, rule])
                .set(time::get_current_microseconds() / 1_000_000);
        }
    }

    pub fn register(&self, registry: &mut Registry, pools: &PoolGauges, datasources: &Datasources) {
        let free_run_slots = Family::<Labels<1>, Gauge>::default();
        for datasource in datasources.list_names().filter_map(|name| datasources.get(name).ok()) {
            pools.set(format!("datasource:{}", datasource.name), datasource.pool.count_connections());
            free_run_slots
                .get_or_create(&[("datasource", datasource.name.to_string())])
                .set(datasource.get_available_permits().try_into().unwrap_or(0));
        }
        registry.register("runs", "Ended runs by their reason for failing, or OK", self.runs.clone());
        registry.register("rows", "Source rows of committed runs, each under one outcome", self.rows.clone());
        registry.register(
            "last_success_timestamp_seconds",
            "When a rule last succeeded here",
            self.last_success_timestamps.clone(),
        );
        registry.register("run_seconds", "Time from a run's start to its end", self.durations.clone());
        registry.register("refusals", "Dispatches refused for trust, permission or drift", self.refusals.clone());
        registry.register("free_run_slots", "How many more runs a datasource would admit", free_run_slots);
        registry.register(
            "lineage_events_lost",
            "OpenLineage events that were not delivered",
            self.lost_lineage_events.clone(),
        );
    }
}
