//! The calls that start and monitor runs.

use std::time::Duration;

use rulebound_api::{proto::*, to_status, to_status_with_metadata};
use rulebound_core::{
    Result,
    names::{parse_label, parse_optional_label},
};
use rulebound_service::auth::Caller;
use rulebound_store::Page;
use tonic::Status;

use super::{RunnerService, convert::IntoProto};
use crate::{admission::Pins, runs::RunRequest};

impl RunnerService {
    pub(super) async fn dispatch(
        &self,
        caller: Caller,
        request: DispatchRequest,
        call_timeout: Option<Duration>,
    ) -> Result<DispatchResponse, Status> {
        let is_detached = request.detach;
        let request = build_run_request(request, call_timeout);
        if is_detached {
            let run = self.runner.dispatch(&caller, &request).await.map_err(to_status)?;
            return Ok(DispatchResponse { run: Some(run.into_proto()) });
        }
        let run = self.runner.dispatch_and_wait(&caller, &request).await.map_err(to_status)?;
        match run.get_error() {
            Some(error) => {
                let metadata = [("run_id".into(), run.id), ("commit".into(), run.commit.as_str().into())];
                Err(to_status_with_metadata(error, metadata.into()))
            }
            None => Ok(DispatchResponse { run: Some(run.into_proto()) }),
        }
    }

    pub(super) async fn get_graph(&self, caller: Caller, request: GetGraphRequest) -> Result<GetGraphResponse> {
        let (deployment, request_id) = (parse_label(&request.deployment)?, filter_empty(request.request_id));
        Ok(self.runner.load_graph(&caller, &deployment, request_id.as_deref()).await?.into_proto())
    }

    pub(super) async fn get_run(&self, caller: Caller, request: GetRunRequest) -> Result<GetRunResponse> {
        Ok(GetRunResponse { run: Some(self.runner.get_run(&caller, &request.run_id).await?.into_proto()) })
    }

    pub(super) async fn cancel_run(&self, caller: Caller, request: CancelRunRequest) -> Result<CancelRunResponse> {
        Ok(CancelRunResponse { run: Some(self.runner.cancel_run(&caller, &request.run_id).await?.into_proto()) })
    }

    pub(super) async fn list_runs(&self, caller: Caller, request: ListRunsRequest) -> Result<ListRunsResponse> {
        let (deployment, rule) = (parse_optional_label(&request.deployment)?, parse_optional_label(&request.rule)?);
        let page = Page::new(request.page_size, &request.page_token);
        let (runs, next_page_token) = self.runner.list_runs(&caller, deployment.as_ref(), rule.as_ref(), &page).await?;
        Ok(ListRunsResponse { runs: runs.into_proto(), next_page_token })
    }
}

fn build_run_request(request: DispatchRequest, call_timeout: Option<Duration>) -> RunRequest {
    let time_limit = (request.time_limit_ms > 0).then(|| Duration::from_millis(request.time_limit_ms.into()));
    RunRequest {
        deployment: request.deployment,
        rule: filter_empty(request.rule),
        request_id: filter_empty(request.request_id),
        parameters: request.parameters,
        time_limit: time_limit.or(call_timeout.filter(|_| !request.detach)),
        pins: Pins {
            publication: Some(request.expected_publication).filter(|number| *number > 0),
            plan_hash: filter_empty(request.expected_plan_hash),
            rule_version_id: filter_empty(request.expected_rule_version_id),
            write_strategy: filter_empty(request.expected_write_strategy),
        },
        full: request.full,
        allow_deletes: request.allow_deletes,
        rebuild: request.rebuild,
    }
}

/// In proto3, an empty string is an unset field.
fn filter_empty(field: String) -> Option<String> {
    Some(field).filter(|text| !text.is_empty())
}

/// Parses a `grpc-timeout` header, which is digits followed by a unit.
pub fn parse_grpc_timeout(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3_600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}
