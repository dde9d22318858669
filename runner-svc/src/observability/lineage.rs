//! OpenLineage events, sent in order from a bounded queue.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use rulebound_core::{Reason, Result, ensure, host::is_loopback_host};
use rulebound_plan::documents::{Access, Binding, Dataset, Lineage, Output};
use rulebound_service::config::Config;
use rulebound_store::{CommitState, Run, RunState, Verdict};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;

use crate::{datasources::Datasources, verify::VerifiedPlan};

const PRODUCER: &str = concat!("urn:rulebound:", env!("CARGO_PKG_VERSION"));
const QUEUE_CAPACITY: usize = 1_000;
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// For sending the whole queue at shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LineageEmitter {
    namespace: String,
    queue: mpsc::Sender<QueueItem>,
    lost_events: Counter,
}

enum QueueItem {
    Event(String),
    /// Acknowledged once delivery of every earlier event has been attempted.
    Flush(tokio::sync::oneshot::Sender<()>),
}

impl LineageEmitter {
    pub fn from_config(config: &Config, lost_events: Counter) -> Result<Option<Self>> {
        let section = &config.lineage;
        let Some(url) = &section.url else { return Ok(None) };
        let api_key =
            config.read_secret("lineage.api_key", &section.api_key, &section.api_key_env, &section.api_key_file)?;
        let build_url_error = || Reason::InvalidConfig.with_message("`lineage.url` must be an http:// or https:// URL");
        let url =
            reqwest::Url::parse(url).ok().filter(|url| url.scheme().starts_with("http")).ok_or_else(build_url_error)?;
        let is_loopback = url.host_str().is_some_and(is_loopback_host);
        ensure!(
            api_key.is_none() || url.scheme() == "https" || is_loopback || config.tls.provided_by_mesh,
            InvalidConfig,
            "`lineage.url` would carry `lineage.api_key` in plain text; use https://, or set `tls.provided_by_mesh = true`"
        );
        let client =
            reqwest::Client::builder().timeout(SEND_TIMEOUT).redirect(reqwest::redirect::Policy::none()).build();
        let client = client.map_err(|error| Reason::InvalidConfig.with_message(format!("lineage: {error}")))?;
        let ((queue, mut receiver), task_lost_events) = (mpsc::channel(QUEUE_CAPACITY), lost_events.clone());
        tokio::spawn(async move {
            while let Some(item) = receiver.recv().await {
                let event = match item {
                    QueueItem::Event(event) => event,
                    QueueItem::Flush(acknowledgement) => {
                        let _ = acknowledgement.send(());
                        continue;
                    }
                };
                let request = client.post(url.clone()).header("content-type", "application/json").body(event);
                let result = api_key.iter().fold(request, |request, api_key| request.bearer_auth(api_key)).send().await;
                if !result.as_ref().is_ok_and(|response| response.status().is_success()) {
                    task_lost_events.inc();
                    tracing::warn!(
                        status = result.ok().map(|response| response.status().as_u16()),
                        "a lineage event was not delivered"
                    );
                }
            }
        });
        Ok(Some(Self { namespace: section.namespace.clone().unwrap_or("rulebound".into()), queue, lost_events }))
    }

    /// Queues the event for a run's start or end. A full queue drops it.
    pub fn emit(&self, run: &Run, plan: &VerifiedPlan, datasources: &Datasources) {
        if self
            .queue
            .try_send(QueueItem::Event(build_event(&self.namespace, run, plan, datasources).to_string()))
            .is_err()
        {
            self.lost_events.inc();
        }
    }

    pub async fn flush(&self) {
        let (acknowledgement, receiver) = tokio::sync::oneshot::channel();
        if self.queue.try_send(QueueItem::Flush(acknowledgement)).is_ok() {
            let _ = tokio::time::timeout(FLUSH_TIMEOUT, receiver).await;
        }
    }
}

fn build_facet(version: &str, name: &str, mut fields: Value) -> Value {
    let schema = format!("https://openlineage.io/spec/facets/{version}/{name}.json#/$defs/{name}");
    if let Some(fields) = fields.as_object_mut() {
        fields.extend([("_producer".into(), PRODUCER.into()), ("_schemaURL".into(), schema.into())]);
    }
    fields
}

/// Omits the facets that are `None`.
fn collect_facets<const N: usize>(facets: [(&str, Option<Value>); N]) -> Map<String, Value> {
    facets.into_iter().filter_map(|(key, facet)| Some((key.into(), facet?))).collect()
}

/// A table's namespace and name, by OpenLineage's naming conventions.
fn build_dataset_name(binding: &Binding, datasources: &Datasources) -> (String, String) {
    let (server, database) =
        datasources.get(&binding.datasource).map(|datasource| datasource.pool.get_location()).unwrap_or_default();
    (server, format!("{database}{}", binding.relation))
}

fn build_schema_facet(dataset: &Dataset) -> Option<Value> {
    let fields: Vec<_> = dataset.columns.iter().map(|field| json!({"name": field.name, "type": field.ty})).collect();
    Some(build_facet("1-1-1", "SchemaDatasetFacet", json!({"fields": fields})))
}

fn build_event(namespace: &str, run: &Run, plan: &VerifiedPlan, datasources: &Datasources) -> Value {
    let (event_type, event_time) = match (run.state, run.commit) {
        (RunState::Running, _) => ("START", &run.started_at),
        (RunState::Succeeded, _) => ("COMPLETE", &run.ended_at),
        (_, CommitState::Unknown) => ("OTHER", &run.ended_at),
        (RunState::Cancelled, _) => ("ABORT", &run.ended_at),
        (RunState::Failed | RunState::Unspecified, _) => ("FAIL", &run.ended_at),
    };
    let error = run.error.as_ref().map(|error| {
        // A failed check's message includes its measure, which may be a row's value.
        let has_values = error.reason == Reason::CheckFailed.name();
        let message = if has_values { error.reason.clone() } else { format!("{}: {}", error.reason, error.message) };
        build_facet("1-0-1", "ErrorMessageRunFacet", json!({"message": message, "programmingLanguage": "rust"}))
    });
    let (mut inputs, mut outputs) = (Vec::<Value>::new(), Vec::new());
    for (binding, dataset) in
        plan.get_relations().iter().filter_map(|relation| Some((&relation.binding, relation.dataset.as_ref()?)))
    {
        let (namespace, name) = build_dataset_name(binding, datasources);
        match (binding.access, &plan.get_contract().output) {
            (Access::Write(_), Some(output)) => {
                let lineage = build_column_lineage_facet(output, plan, datasources);
                let output_statistics = run.counts.filter(|_| run.commit == CommitState::Committed).map(|counts| {
                    let rows = counts.rows_inserted + counts.rows_updated;
                    build_facet("1-0-2", "OutputStatisticsOutputDatasetFacet", json!({"rowCount": rows}))
                });
                outputs.push(json!({
                    "namespace": namespace,
                    "name": name,
                    "facets": collect_facets([("schema", build_schema_facet(dataset)), ("columnLineage", Some(lineage))]),
                    "outputFacets": collect_facets([("outputStatistics", output_statistics)]),
                }));
            }
            (Access::Read | Access::Quarantine, _) | (Access::Write(_), None) => inputs.push(json!({
                "namespace": namespace,
                "name": name,
                "facets": collect_facets([("schema", build_schema_facet(dataset))]),
                "inputFacets": if inputs.is_empty() { build_source_facets(run) } else { Map::new() },
            })),
        }
    }
    json!({
        "eventType": event_type,
        "eventTime": event_time,
        "producer": PRODUCER,
        "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {"runId": run.id, "facets": collect_facets([("errorMessage", error)])},
        "job": {"namespace": namespace, "name": format!("{}.{}", run.deployment, run.rule)},
        "inputs": inputs,
        "outputs": outputs,
    })
}

fn build_source_facets(run: &Run) -> Map<String, Value> {
    let input_statistics = run
        .counts
        .map(|counts| build_facet("1-0-0", "InputStatisticsInputDatasetFacet", json!({"rowCount": counts.rows_in})));
    let checks: Vec<_> = run
        .checks
        .iter()
        .map(|check| json!({"assertion": check.name, "success": check.verdict != Verdict::Failed}))
        .collect();
    let checks = (!checks.is_empty())
        .then(|| build_facet("1-0-1", "DataQualityAssertionsDatasetFacet", json!({"assertions": checks})));
    collect_facets([("inputStatistics", input_statistics), ("dataQualityAssertions", checks)])
}

fn build_column_lineage_facet(output: &Output, plan: &VerifiedPlan, datasources: &Datasources) -> Value {
    let fields =
        output.dataset.columns.iter().zip(&output.lineage).map(|(field, Lineage { inputs, is_copy, masked })| {
            let subtype = if *is_copy { "IDENTITY" } else { "TRANSFORMATION" };
            let inputs = inputs.iter().filter_map(|input @ (dataset, column)| {
                let transformation = json!({"type": "DIRECT", "subtype": subtype, "masking": masked.contains(input)});
                let (namespace, name) = build_dataset_name(
                    &plan.get_relations().iter().find(|relation| relation.binding.dataset == *dataset)?.binding,
                    datasources,
                );
                Some(
                    json!({"namespace": namespace, "name": name, "field": column, "transformations": [transformation]}),
                )
            });
            (field.name.to_string(), json!({"inputFields": inputs.collect::<Vec<_>>()}))
        });
    build_facet("1-2-0", "ColumnLineageDatasetFacet", json!({"fields": fields.collect::<Map<_, _>>()}))
}
