//! The calls for authoring tools. None commits anything.

use rulebound_api::proto::*;
use rulebound_core::{
    Result,
    names::{parse_label, parse_optional_label},
};
use rulebound_service::auth::Caller;

use super::{
    RunnerService,
    convert::{IntoProto, format_all},
};
use crate::{report::render_html, trial_results::Preview};

const DEFAULT_PROFILE_ROWS: u32 = 10_000;
const MAX_PROFILE_ROWS: u32 = 100_000;
const DEFAULT_PREVIEW_SAMPLES: u32 = 5;
const MAX_PREVIEW_SAMPLES: u32 = 100;

impl RunnerService {
    pub(super) async fn get_datasource(
        &self,
        caller: Caller,
        request: GetDatasourceRequest,
    ) -> Result<GetDatasourceResponse> {
        let info = self.runner.describe_datasource(&caller, parse_optional_label(&request.name)?).await?;
        Ok(GetDatasourceResponse { datasource: Some(info.into_proto()) })
    }

    pub(super) async fn profile_relation(
        &self,
        caller: Caller,
        request: ProfileRelationRequest,
    ) -> Result<ProfileRelationResponse> {
        let datasource = parse_label(&request.datasource)?;
        let max_rows = if request.rows == 0 { DEFAULT_PROFILE_ROWS } else { request.rows.min(MAX_PROFILE_ROWS) };
        let profile = self.runner.profile_relation(&caller, &datasource, &request.relation, max_rows as usize).await?;
        Ok(ProfileRelationResponse { profile: Some(profile.into_proto()) })
    }

    pub(super) async fn preview(&self, caller: Caller, request: PreviewRequest) -> Result<PreviewResponse> {
        let trial = request.trial.unwrap_or_default().into();
        let sample_count =
            if request.samples == 0 { DEFAULT_PREVIEW_SAMPLES } else { request.samples.min(MAX_PREVIEW_SAMPLES) };
        let (Preview { run, rejections, changes }, parameters) =
            self.runner.preview_trial(&caller, &trial, &request.parameters, sample_count).await?;
        Ok(PreviewResponse {
            run: Some(run.into_proto()),
            rejections: rejections.into_proto(),
            changes: changes.into_proto(),
            parameters: format_all(parameters),
        })
    }

    pub(super) async fn run_tests(&self, caller: Caller, request: RunTestsRequest) -> Result<RunTestsResponse> {
        let results = self.runner.run_trial_tests(&caller, &request.trial.unwrap_or_default().into()).await?;
        Ok(RunTestsResponse { results: results.into_proto() })
    }

    pub(super) async fn render_report(
        &self,
        caller: Caller,
        request: RenderReportRequest,
    ) -> Result<RenderReportResponse> {
        let report = self.runner.load_report(&caller, parse_label(&request.deployment)?).await?;
        Ok(RenderReportResponse {
            html: render_html(&report),
            graph: Some(report.graph.into_proto()),
            runs: report.runs.into_proto(),
            quarantine: report.quarantine.into_proto(),
        })
    }
}
