//! Reads a stored plan of any released format.

use rulebound_core::names::Label;
use serde::Deserialize;
use serde_json::Value;

use super::{Backend, BoundRelation, DatasourceProfile, Id, Plan, PlanBody};
use crate::{Sql, logical::LogicalPlan};

pub(super) const FORMAT_1_PROFILE: &str = "rulebound-sql/1";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredPlan {
    profile: String,
    deployment: Label,
    rule: Label,
    rule_version: Id,
    datasource: DatasourceProfile,
    relations: Vec<BoundRelation>,
    work: PlanBody,
    queries: Option<Vec<Sql>>,
    logical: Option<LogicalPlan>,
    backend: Option<Backend>,
    /// Format 1 only.
    build: Option<String>,
    /// Format 1 only.
    statements: Option<Vec<Format1Statement>>,
}

#[derive(Deserialize)]
struct Format1Statement {
    role: Value,
    sql: Sql,
}

impl TryFrom<StoredPlan> for Plan {
    type Error = String;

    fn try_from(stored: StoredPlan) -> Result<Self, String> {
        let StoredPlan { profile, deployment, rule, rule_version, datasource, relations, work, logical, .. } = stored;
        let (backend, queries) = match (stored.backend, stored.queries, &logical, stored.build, stored.statements) {
            (Some(backend), Some(queries), Some(_), None, None) if profile != FORMAT_1_PROFILE => (backend, queries),
            (None, None, None, Some(_), Some(statements)) if profile == FORMAT_1_PROFILE => {
                (Backend::Pushdown, extract_queries(statements)?)
            }
            _ => return Err(format!("the fields are not those of profile `{profile}`")),
        };
        Ok(Self {
            profile,
            deployment,
            rule,
            rule_version,
            datasource,
            relations,
            backend,
            logical,
            body: work,
            queries,
        })
    }
}

/// Discards all SQL of fixed shape, including the text around each query.
fn extract_queries(statements: Vec<Format1Statement>) -> Result<Vec<Sql>, String> {
    let is_incremental = statements.iter().any(|statement| statement.role == "export_changed");
    let mut queries = Vec::new();
    for Format1Statement { role, sql } in statements {
        let query = match (role.get("stage"), role.get("export")) {
            (Some(_), _) => sql.text.split_once(" AS\n").map(|(_, query)| query),
            (_, Some(stage)) if is_incremental && *stage == 0 => {
                sql.text.split_once(" FROM (\n").and_then(|(_, rest)| rest.strip_suffix("\n) AS s"))
            }
            (_, Some(_)) => Some(sql.text.as_str()),
            _ if role == "measure" => Some(sql.text.as_str()),
            _ => continue,
        };
        let text = query.ok_or_else(|| format!("statement {role} contains no query"))?.to_owned();
        queries.push(Sql { text, params: sql.params });
    }
    Ok(queries)
}
