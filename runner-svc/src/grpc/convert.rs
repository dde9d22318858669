//! Conversions from the runner's types to protobuf messages. Each destructures its input, so a new field must be mapped.

use rulebound_api::proto;
use rulebound_store::{CheckResult, CommitState, Counts, Run, RunError, RunState, StepCounts};

use crate::{
    deployments::{GraphRule, RuleGraph},
    maintenance::quarantine::QuarantineGroup,
    profiling::{CandidateKey, ColumnProfile, DatasourceInfo, LikelyCast, Profile, ValueCount},
    trial_results::{CellChange, Rejection, RowChange, TestResult},
};

/// `From` is not available, because both sides of a conversion may belong to other crates.
pub trait IntoProto {
    type Proto;

    fn into_proto(self) -> Self::Proto;
}

impl<T: IntoProto> IntoProto for Option<T> {
    type Proto = Option<T::Proto>;

    fn into_proto(self) -> Self::Proto {
        self.map(T::into_proto)
    }
}

impl<T: IntoProto> IntoProto for Vec<T> {
    type Proto = Vec<T::Proto>;

    fn into_proto(self) -> Self::Proto {
        self.into_iter().map(T::into_proto).collect()
    }
}

/// Implements [`IntoProto`] for structs whose message has the same name and fields. A field is moved as it is, unless
/// it is followed by `=> expression`.
macro_rules! impl_into_proto {
    ($($type:ident { $($field:ident $(=> $value:expr)?),* $(,)? })*) => {$(
        impl IntoProto for $type {
            type Proto = proto::$type;

            fn into_proto(self) -> Self::Proto {
                let Self { $($field),* } = self;
                proto::$type { $($field $(: $value)?),* }
            }
        }
    )*};
}

impl_into_proto! {
    Run {
        id, deployment, rule, request_id, plan_hash, publication, caller, started_at, ended_at, incremental, full_because,
        rows_read, rows_written, rows_estimated,
        backend => backend.to_string(),
        state => state.into_proto().into(),
        phase => phase.to_string(),
        commit => commit.into_proto().into(),
        counts => counts.into_proto(),
        steps => steps.into_proto(),
        checks => checks.into_proto(),
        error => error.into_proto(),
    }
    Counts {
        rows_in, rows_filtered, rows_rejected, rows_deduplicated, rows_merged, rows_out,
        rows_inserted, rows_updated, rows_unchanged, rows_quarantined, rows_warned, rows_deleted,
    }
    StepCounts { name, kind, rows_in, rows_out, rows_failed, rows_warned }
    CheckResult { name, kind, verdict => verdict.to_string(), value }
    RunError { reason, message, retryable }
    Rejection { step, column, cause, effect, rows, samples }
    RowChange { kind, cells => cells.into_proto() }
    CellChange { column, before, after, changed }
    TestResult { name, rule, passed, problems, changes => changes.into_proto() }
    GraphRule {
        rule => rule.to_string(),
        plan_hash => format_optional(plan_hash),
        earlier_plan_hash => format_optional(earlier_plan_hash),
        depends_on => format_all(depends_on),
        parameters,
        reads => format_all(reads),
        writes => format_optional(writes),
    }
    QuarantineGroup { rule, step, column, cause, rows, commonest => commonest.into_proto() }
    ValueCount { value, rows }
    ColumnProfile {
        name, stored_type, r#type, masked, nulls, distinct, padded, doubt, max_chars,
        null_tokens => null_tokens.into_proto(),
        commonest => commonest.into_proto(),
        shapes => shapes.into_proto(),
        cast => cast.into_proto(),
    }
    LikelyCast { to, format, thousands, decimal_mark, misfits }
    CandidateKey { columns, enforced, primary }
}

impl IntoProto for RunState {
    type Proto = proto::RunState;

    fn into_proto(self) -> Self::Proto {
        match self {
            Self::Unspecified => proto::RunState::Unspecified,
            Self::Running => proto::RunState::Running,
            Self::Succeeded => proto::RunState::Succeeded,
            Self::Failed => proto::RunState::Failed,
            Self::Cancelled => proto::RunState::Cancelled,
        }
    }
}

impl IntoProto for CommitState {
    type Proto = proto::Commit;

    fn into_proto(self) -> Self::Proto {
        match self {
            Self::Unspecified => proto::Commit::Unspecified,
            Self::Committed => proto::Commit::Committed,
            Self::NotCommitted => proto::Commit::NotCommitted,
            Self::Unknown => proto::Commit::Unknown,
        }
    }
}

impl IntoProto for RuleGraph {
    type Proto = proto::GetGraphResponse;

    fn into_proto(self) -> Self::Proto {
        let Self { publication, rules } = self;
        proto::GetGraphResponse { publication, rules: rules.into_proto() }
    }
}

impl IntoProto for DatasourceInfo {
    type Proto = proto::Datasource;

    fn into_proto(self) -> Self::Proto {
        let Self { name, dialect, capabilities, temporary_schema, writable_schemas } = self;
        proto::Datasource {
            name: name.to_string(),
            dialect: dialect.to_string(),
            capabilities: format_all(capabilities),
            workspace: temporary_schema.to_string(),
            writable: format_all(writable_schemas),
        }
    }
}

impl IntoProto for Profile {
    type Proto = proto::Profile;

    fn into_proto(self) -> Self::Proto {
        let Self { datasource, relation, row_count, is_whole, columns, keys } = self;
        proto::Profile {
            datasource: Some(datasource.into_proto()),
            schema: relation.schema.to_string(),
            table: relation.name.to_string(),
            rows: row_count,
            is_whole,
            columns: columns.into_proto(),
            keys: keys.into_proto(),
        }
    }
}

pub fn format_all(values: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

/// In proto3, an unset string is empty.
fn format_optional(value: Option<impl ToString>) -> String {
    value.map_or_else(String::new, |value| value.to_string())
}
