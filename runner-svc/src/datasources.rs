//! The configured datasources, by name.

use std::{collections::BTreeMap, sync::Arc};

use rulebound_connectors::{Datasource, DatasourceSettings};
use rulebound_core::{Result, names::Label};
use rulebound_plan::documents::Binding;
use rulebound_service::config::{Config, DatasourceConfig, build_unknown_datasource_error};

/// A misconfigured datasource fails only the calls that use it.
pub struct Datasources(BTreeMap<Label, Result<Arc<Datasource>>>);

impl Datasources {
    pub fn new(config: &Config) -> Self {
        let datasources = config.datasources.iter().map(|(name, section)| {
            let url_source = config.get_datasource_url_source(name, section);
            (name.clone(), Datasource::new(name.clone(), build_settings(section), url_source).map(Arc::new))
        });
        Self(datasources.collect())
    }

    pub fn list_names(&self) -> impl Iterator<Item = &Label> {
        self.0.keys()
    }

    pub fn get(&self, name: &Label) -> Result<Arc<Datasource>> {
        self.0.get(name).cloned().unwrap_or_else(|| Err(build_unknown_datasource_error(name, self.list_names())))
    }

    /// Refuses a binding that its datasource's configuration does not allow.
    pub fn check_binding(&self, binding: &Binding) -> Result<()> {
        self.get(&binding.datasource)?.check_binding(binding)
    }
}

fn build_settings(section: &DatasourceConfig) -> DatasourceSettings {
    DatasourceSettings {
        writable: section.writable.clone(),
        readable: section.readable.clone(),
        state_schema: section.state_schema.clone(),
        max_runs: section.max_runs,
        lock_timeout: section.lock_timeout,
        time_limit: section.time_limit,
        work_memory_mb: section.work_memory_mb,
    }
}
