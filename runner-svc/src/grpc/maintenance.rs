//! The calls for the quarantine and for retention.

use rulebound_api::proto::*;
use rulebound_core::{Result, names::parse_label};
use rulebound_service::auth::Caller;

use super::{RunnerService, convert::IntoProto};
use crate::maintenance::retention::PruneCounts;

impl RunnerService {
    pub(super) async fn list_quarantine(
        &self,
        caller: Caller,
        request: ListQuarantineRequest,
    ) -> Result<ListQuarantineResponse> {
        let groups = self.runner.list_quarantine(&caller, &parse_label(&request.deployment)?).await?;
        Ok(ListQuarantineResponse { groups: groups.into_proto() })
    }

    pub(super) async fn prune(&self, caller: Caller, request: PruneRequest) -> Result<PruneResponse> {
        let PruneCounts { runs, ledger_rows, quarantine_rows } =
            self.runner.prune_deployment(&caller, &parse_label(&request.deployment)?).await?;
        Ok(PruneResponse { runs, ledger_rows, quarantine_rows })
    }
}
