//! The runner's state. Its operations are methods in the modules that they belong to, and know nothing of gRPC.

use std::{sync::Arc, time::Duration};

use rulebound_arrow::Engine;
use rulebound_core::Result;
use rulebound_service::{
    Context,
    config::{Config, RetentionConfig},
};

use crate::{
    datasources::Datasources,
    masks::{MaskCache, MaskKeys},
    observability::{lineage::LineageEmitter, metrics::RunMetrics},
    runs::{ActiveRuns, recover_lost_runs},
    verify::Verifier,
};

pub struct Runner {
    pub context: Arc<Context>,
    pub datasources: Datasources,
    pub engine: Arc<Engine>,
    pub mask_keys: Option<MaskKeys>,
    pub masks: MaskCache,
    pub verifier: Verifier,
    pub retention: RetentionConfig,
    pub metrics: RunMetrics,
    pub lineage: Option<LineageEmitter>,
    pub active_runs: ActiveRuns,
}

impl Runner {
    /// Also spawns the task that recovers lost runs, which ends when the runner is dropped.
    pub fn start(context: Context, config: &Config) -> Result<Arc<Self>> {
        let masking = &config.masking;
        let secret =
            config.read_secret("masking.secret", &masking.secret, &masking.secret_env, &masking.secret_file)?;
        let memory_limit_bytes = (config.runner.memory_limit_mb as usize).saturating_mul(1 << 20);
        let metrics = RunMetrics::new();
        let runner = Arc::new(Self {
            context: Arc::new(context),
            datasources: Datasources::new(config),
            engine: Engine::new(memory_limit_bytes, config.runner.spill_directory.clone()),
            mask_keys: secret.as_deref().map(MaskKeys::new).transpose()?,
            masks: MaskCache::default(),
            verifier: Verifier::default(),
            retention: config.retention.clone(),
            lineage: LineageEmitter::from_config(config, metrics.lost_lineage_events.clone())?,
            metrics,
            active_runs: ActiveRuns::default(),
        });
        tokio::spawn(recover_lost_runs(Arc::downgrade(&runner)));
        Ok(runner)
    }

    pub async fn drain(&self, timeout: Duration) {
        self.active_runs.drain(timeout).await;
        if let Some(lineage) = &self.lineage {
            lineage.flush().await;
        }
    }
}
