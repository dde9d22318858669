//! Profiles a relation from its first rows, and describes a datasource.

mod column;
mod keys;
mod sample;
mod type_inference;

use std::collections::BTreeSet;

pub use column::{ColumnProfile, ValueCount};
pub use keys::CandidateKey;
use rulebound_connectors::{Datasource, TransactionMode};
use rulebound_core::{
    Dialect, Reason, Result, bail,
    names::{Label, Name, Relation, format_names, parse_label},
};
use rulebound_plan::documents::{Access, Binding, Capability};
use rulebound_service::{auth::Caller, to_task_error};
use sample::Sample;
pub use type_inference::LikelyCast;

use crate::{admission::apply_time_limit, runner::Runner};

/// The facts about a datasource that an author needs.
pub struct DatasourceInfo {
    pub name: Label,
    pub dialect: Dialect,
    pub capabilities: BTreeSet<Capability>,
    pub temporary_schema: Name,
    pub writable_schemas: Vec<Name>,
}

pub struct Profile {
    pub datasource: DatasourceInfo,
    pub relation: Relation,
    pub row_count: u64,
    /// Whether the sample is the whole relation.
    pub is_whole: bool,
    pub columns: Vec<ColumnProfile>,
    /// Most likely first.
    pub keys: Vec<CandidateKey>,
}

impl Runner {
    /// `name` may be omitted if the caller can use only one datasource.
    pub async fn describe_datasource(&self, caller: &Caller, name: Option<Label>) -> Result<DatasourceInfo> {
        let is_accessible = |name: &&Label| caller.can_access_datasources(std::slice::from_ref(name));
        let accessible_names: Vec<_> = self.datasources.list_names().filter(is_accessible).collect();
        let name = match (name, accessible_names.as_slice()) {
            (Some(name), _) => name,
            (None, [name]) => (*name).clone(),
            (None, []) => parse_label("main")?,
            (None, names) => bail!(InvalidRequest, "name one of the datasources {}", format_names(names)),
        };
        caller.require_datasources(std::slice::from_ref(&name))?;
        let datasource = self.datasources.get(&name)?;
        let _permit = datasource.acquire_permit()?;
        read_datasource_info(&datasource).await
    }

    pub async fn profile_relation(
        &self,
        caller: &Caller,
        name: &Label,
        relation: &str,
        max_rows: usize,
    ) -> Result<Profile> {
        caller.require_row_values()?;
        caller.require_datasources(std::slice::from_ref(name))?;
        let relation: Relation =
            relation.parse().map_err(|cause: String| Reason::InvalidRequest.with_message(cause))?;
        self.datasources.check_binding(&Binding {
            dataset: name.clone(),
            datasource: name.clone(),
            relation: relation.clone(),
            access: Access::Read,
            allow_cascade: false,
        })?;
        let datasource = self.datasources.get(name)?;
        let masked_columns = self.list_masked_columns(&relation).await?;
        let _permit = datasource.acquire_permit()?;
        let sample = apply_time_limit(&datasource, sample::read_sample(&datasource, &relation, max_rows)).await?;
        let info = read_datasource_info(&datasource).await?;
        let profile = tokio::task::spawn_blocking(move || build_profile(info, relation, &sample, &masked_columns));
        profile.await.map_err(to_task_error)
    }

    /// The columns that feed a mask in the last applied or published revision of any deployment.
    async fn list_masked_columns(&self, relation: &Relation) -> Result<BTreeSet<Name>> {
        let mut masked_columns = BTreeSet::new();
        for deployment in self.context.store.list_deployment_names().await? {
            for masks in self.masks.list_current_masks(&self.context, &deployment).await? {
                masked_columns.extend(masks.list_hidden_columns(relation));
            }
        }
        Ok(masked_columns)
    }
}

async fn read_datasource_info(datasource: &Datasource) -> Result<DatasourceInfo> {
    let mut session = datasource.begin(TransactionMode::ReadOnly).await?;
    let capabilities = session.get_server_info().await?.capabilities.clone();
    session.release().await;
    Ok(DatasourceInfo {
        name: datasource.name.clone(),
        dialect: datasource.connector.get_dialect(),
        capabilities,
        temporary_schema: datasource.connector.get_temporary_schema(&datasource.config),
        writable_schemas: datasource.config.writable.clone(),
    })
}

fn build_profile(
    datasource: DatasourceInfo,
    relation: Relation,
    sample: &Sample,
    masked_columns: &BTreeSet<Name>,
) -> Profile {
    let columns = sample.schema.columns.iter().enumerate().map(|(index, column)| {
        let values = sample.rows.iter().map(|row| row.get_optional_text(index));
        column::profile_column(column, values, sample.is_whole, masked_columns.contains(&column.name))
    });
    let unreadable_columns = sample.schema.invalid_column_names.iter().map(|name| ColumnProfile {
        name: name.clone(),
        doubt: "its name contains a double quote, backtick, backslash or control character".into(),
        ..ColumnProfile::default()
    });
    let columns: Vec<_> = columns.chain(unreadable_columns).collect();
    let keys = keys::find_candidate_keys(sample, &columns);
    Profile { datasource, relation, row_count: sample.rows.len() as u64, is_whole: sample.is_whole, columns, keys }
}
