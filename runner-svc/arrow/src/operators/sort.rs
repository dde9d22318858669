//! Sorts rows. Past the memory limit it spills sorted runs, which DataFusion merges.
//!
//! DataFusion's own sort fills its memory with input, and then fails if the keys are long.

use arrow::{array::RecordBatch, compute::SortOptions};
use datafusion_physical_plan::spill::get_record_batch_memory_size;
use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_core::Result;

use super::{
    datafusion::merge_sorted_streams,
    memory_sort::{estimate_working_bytes, sort_in_memory},
};
use crate::{
    batches::{BATCH_BYTES, BatchStream},
    resources::{RunContext, Spool},
};

/// Small batches let a merge read many runs at once.
const RUN_BATCH_BYTES: usize = 256 << 10;
/// For each run, a merge holds the current and the previous batch, and their encoded keys.
const BATCHES_PER_RUN: usize = 4;

#[derive(Clone, Copy)]
pub struct SortKey {
    pub column: usize,
    pub options: SortOptions,
}

impl SortKey {
    /// Ascending, with NULL first: the order of [`super::keys::KeyEncoder`].
    pub fn from_columns(columns: &[usize]) -> Vec<Self> {
        columns.iter().map(|column| Self { column: *column, options: SortOptions::default() }).collect()
    }
}

/// Returns after it has consumed `input`.
pub async fn sort_rows(context: &RunContext, mut input: BatchStream, keys: &[SortKey]) -> Result<BatchStream> {
    let (memory, mut batches, mut runs) = (context.create_operator_memory(), Vec::new(), SortedRuns::default());
    while let Some(batch) = input.try_next().await? {
        if batch.num_rows() == 0 {
            continue;
        }
        let byte_count = get_record_batch_memory_size(&batch) + estimate_working_bytes(&batch, keys)?;
        batches.push(batch);
        if !memory.try_reserve(byte_count) {
            memory.acquire_spill_minimum().await?;
            if !memory.try_reserve(byte_count) {
                runs.append_run(context, sort_in_memory(context, std::mem::take(&mut batches), keys, RUN_BATCH_BYTES)?)
                    .await?;
                memory.release_all();
            }
        }
    }
    if runs.spools.is_empty() {
        return Ok(memory.reserve_for_stream(sort_in_memory(context, batches, keys, BATCH_BYTES)?));
    }
    runs.append_run(context, sort_in_memory(context, batches, keys, RUN_BATCH_BYTES)?).await?;
    drop(memory);
    runs.merge_runs(context, keys).await
}

/// They share one spill file.
#[derive(Default)]
struct SortedRuns {
    spools: Vec<Spool>,
    /// With its size in bytes.
    largest_batch: Option<(RecordBatch, usize)>,
}

impl SortedRuns {
    async fn append_run(&mut self, context: &RunContext, mut sorted: BatchStream) -> Result<()> {
        let mut spool = Spool::new_beside(context, self.spools.last());
        while let Some(batch) = sorted.try_next().await? {
            let byte_count = get_record_batch_memory_size(&batch);
            spool.spill_batch(&batch)?;
            if self.largest_batch.as_ref().is_none_or(|(_, largest)| byte_count > *largest) {
                self.largest_batch = Some((batch, byte_count));
            }
        }
        self.spools.push(spool);
        Ok(())
    }

    async fn merge_runs(mut self, context: &RunContext, keys: &[SortKey]) -> Result<BatchStream> {
        let memory = context.create_operator_memory();
        memory.acquire_spill_minimum().await?;
        loop {
            let Some((sample, batch_bytes)) = &self.largest_batch else { return Ok(stream::empty().boxed()) };
            let run_bytes = (BATCHES_PER_RUN * batch_bytes).max(1);
            let merge_spools =
                |spools: &[Spool]| merge_sorted_streams(sample, spools.iter().map(Spool::read_batches).collect(), keys);
            if self.spools.len() <= 2 || memory.try_reserve(run_bytes.saturating_mul(self.spools.len())) {
                return Ok(memory.reserve_for_stream(merge_spools(&self.spools)?));
            }
            let mut longer_runs = Self::default();
            for spools in self.spools.chunks((memory.get_capacity() / run_bytes).max(2)) {
                longer_runs.append_run(context, merge_spools(spools)?).await?;
            }
            self = longer_runs;
        }
    }
}
