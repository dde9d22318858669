//! Conversions between protobuf messages and domain types.

use rulebound_api::proto;
use rulebound_compiler_core::{
    Diagnostic, SourceFile, diagnose,
    tools::{
        PlanBundle,
        diff::diff_plans,
        explain,
        profile::{CandidateKey, ColumnProfile, RelationProfile, SuggestedCast},
    },
};
use rulebound_core::{
    Dialect, Reason, Result,
    names::{Label, Name, format_names, parse_label},
    time::format_rfc3339,
    types::DataType,
};
use rulebound_plan::{
    documents::{Backend, Capability, DatasourceProfile, Kind, Status},
    signing::SignedDocument,
};
use rulebound_store::AuditEvent;

use crate::service::{DocumentEntry, PlanPair, PlanSummary, PublicationSummary};

pub fn require_field<T>(field: Option<T>, field_name: &str) -> Result<T> {
    field.ok_or_else(|| Reason::InvalidRequest.with_message(format!("the request has no {field_name}")))
}

pub fn to_proto_source_file(SourceFile { name, text }: SourceFile) -> proto::SourceFile {
    proto::SourceFile { name, text }
}

pub fn to_source_file(proto::SourceFile { name, text }: proto::SourceFile) -> SourceFile {
    SourceFile { name, text }
}

/// Every problem in a flow or, if it has none, in its deployment.
pub fn diagnose_files(flow: proto::SourceFile, deployment: Option<proto::SourceFile>) -> Vec<proto::Diagnostic> {
    let diagnostics = diagnose(&to_source_file(flow), deployment.map(to_source_file).as_ref());
    diagnostics.into_iter().map(to_proto_diagnostic).collect()
}

fn to_proto_diagnostic(Diagnostic { file, line, column, message, help, rendered }: Diagnostic) -> proto::Diagnostic {
    proto::Diagnostic { file, line, column, message, help, rendered }
}

/// Returns the datasource that tests are compiled for, and the schema of its temporary tables.
pub fn to_test_datasource(datasource: &proto::Datasource) -> Result<(DatasourceProfile, Name)> {
    let build_error = |field: &str| {
        Reason::InvalidRequest
            .with_message(format!("`datasource.{field}` is invalid; pass the result of `GetDatasource`"))
    };
    let profile = DatasourceProfile {
        name: parse_label(&datasource.name)?,
        uid: String::new(),
        dialect: Dialect::from_keyword(&datasource.dialect).ok_or_else(|| build_error("dialect"))?,
        capabilities: datasource.capabilities.iter().filter_map(|keyword| Capability::from_keyword(keyword)).collect(),
    };
    Ok((profile, datasource.workspace.parse().map_err(|_| build_error("workspace"))?))
}

pub fn to_relation_profile(profile: proto::Profile) -> Result<RelationProfile> {
    let datasource = require_field(profile.datasource, "`profile.datasource`")?;
    let to_key = |key: proto::CandidateKey| CandidateKey {
        columns: key.columns,
        is_enforced: key.enforced,
        is_primary: key.primary,
    };
    Ok(RelationProfile {
        datasource: datasource.name,
        dialect: Dialect::from_keyword(&datasource.dialect),
        writable_schemas: datasource.writable,
        schema: profile.schema,
        table: profile.table,
        row_count: profile.rows,
        is_complete: profile.is_whole,
        columns: profile.columns.into_iter().map(to_column_profile).collect::<Result<_>>()?,
        keys: profile.keys.into_iter().map(to_key).collect(),
    })
}

fn to_column_profile(column: proto::ColumnProfile) -> Result<ColumnProfile> {
    let parse_type =
        |text: &str| text.parse::<DataType>().map_err(|message| Reason::InvalidRequest.with_message(message));
    let to_cast = |proto::LikelyCast { to, format, thousands, decimal_mark, misfits }| {
        parse_type(&to).map(|to| SuggestedCast { to, format, thousands, decimal_mark, failure_count: misfits })
    };
    Ok(ColumnProfile {
        name: column.name,
        ty: (!column.r#type.is_empty()).then(|| parse_type(&column.r#type)).transpose()?,
        max_chars: Some(column.max_chars).filter(|length| *length > 0),
        padded_count: column.padded,
        null_tokens: column.null_tokens.into_iter().map(|token| token.value).collect(),
        cast: column.cast.map(to_cast).transpose()?,
        remark: column.doubt,
    })
}

pub fn parse_kind(text: &str) -> Result<Kind> {
    Kind::from_keyword(text)
        .ok_or_else(|| Reason::InvalidRequest.with_message(format!("`kind` is one of {}", format_names(Kind::ALL))))
}

impl From<PlanSummary> for proto::PlanSummary {
    fn from(PlanSummary { rule, id, rule_version, status, backend }: PlanSummary) -> Self {
        Self {
            rule: rule.to_string(),
            plan_hash: id.to_string(),
            rule_version_id: rule_version.to_string(),
            status: status.map_or("", Status::as_str).into(),
            backend: backend.map_or("", Backend::as_str).into(),
        }
    }
}

impl From<PublicationSummary> for proto::Publication {
    fn from(PublicationSummary { id, deployment, number, plans }: PublicationSummary) -> Self {
        let plans = plans.into_iter().map(Into::into).collect();
        Self { id: id.to_string(), deployment: deployment.to_string(), number, plans }
    }
}

fn summarize_bundle(PlanBundle { id, plan, status, .. }: &PlanBundle) -> proto::PlanSummary {
    PlanSummary {
        rule: plan.rule.clone(),
        id: *id,
        rule_version: plan.rule_version,
        status: *status,
        backend: Some(plan.backend),
    }
    .into()
}

/// Omits the body and the envelope.
pub fn to_document_header(DocumentEntry { stored, metadata }: &DocumentEntry) -> proto::Document {
    let header = proto::Document {
        id: stored.signed.id.to_string(),
        kind: stored.kind.to_string(),
        owner: stored.owner.clone().unwrap_or_default(),
        ..Default::default()
    };
    match metadata {
        Some(metadata) => proto::Document {
            status: stored.status.map_or("", Status::as_str).into(),
            signed_by: metadata.signed_by.clone(),
            signed_at: format_rfc3339(metadata.signed_at),
            ..header
        },
        None => proto::Document { status: "untrusted".into(), ..header },
    }
}

pub fn to_trial_document(trial: SignedDocument) -> proto::Document {
    proto::Document { kind: Kind::Trial.to_string(), ..trial.into() }
}

pub fn to_audit_event((timestamp, event): (i64, AuditEvent)) -> proto::AuditEvent {
    let AuditEvent { actor, action, subject, detail, .. } = event;
    proto::AuditEvent { at: format_rfc3339(timestamp), actor, action, subject, detail }
}

pub fn to_explain_response(bundle: &PlanBundle) -> proto::ExplainPlanResponse {
    let to_attestation = |explain::Attestation { subject, detail }| proto::Attestation { subject, detail };
    let to_lineage = |explain::ColumnLineage { column, inputs, derivation }| proto::ColumnLineage {
        column,
        inputs,
        how: derivation.to_string(),
    };
    let to_statement = |explain::ExplainedStatement { purpose, when, sql, parameters }| proto::ExplainedStatement {
        purpose,
        when,
        sql,
        parameters,
    };
    proto::ExplainPlanResponse {
        plan: Some(summarize_bundle(bundle)),
        logical_plan: explain::describe_logical_plan(bundle),
        attestations: explain::list_attestations(bundle).into_iter().map(to_attestation).collect(),
        lineage: explain::describe_lineage(bundle).into_iter().map(to_lineage).collect(),
        statements: bundle.statements.iter().map(explain::explain_statement).map(to_statement).collect(),
    }
}

pub fn to_rule_diff(rule: &Label, pair: &PlanPair) -> proto::RuleDiff {
    let (published, applied) = (pair.published.as_ref(), pair.applied.as_ref());
    let diff = diff_plans(published, applied);
    proto::RuleDiff {
        rule: rule.to_string(),
        change: diff.change.to_string(),
        published: published.map(summarize_bundle),
        applied: applied.map(summarize_bundle),
        definition: diff.definition,
        tables: diff.tables,
        sql: diff.sql,
    }
}
