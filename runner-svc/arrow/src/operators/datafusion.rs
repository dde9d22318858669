//! Runs DataFusion's operators over our streams of batches.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use datafusion_common::DataFusionError;
use datafusion_execution::{
    SendableRecordBatchStream, TaskContext,
    config::SessionConfig,
    disk_manager::DiskManagerBuilder,
    memory_pool::{MemoryConsumer, MemoryPool, UnboundedMemoryPool},
    runtime_env::RuntimeEnvBuilder,
};
use datafusion_physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr, expressions::Column};
use datafusion_physical_plan::{
    ExecutionPlan,
    metrics::{BaselineMetrics, ExecutionPlanMetricsSet},
    sorts::streaming_merge::StreamingMergeBuilder,
    spill::get_record_batch_memory_size,
    stream::RecordBatchStreamAdapter,
    streaming::{PartitionStream, StreamingTableExec},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_core::Result;

use super::sort::SortKey;
use crate::{
    batches::{BATCH_BYTES, BatchStream, choose_batch_rows},
    errors::{build_internal_error, translate_datafusion_error},
    resources::RunContext,
};

/// Each spill file that is being merged holds an open descriptor and a few batches.
const MAX_MERGED_FILES: usize = 64;

struct SingleUseInput {
    schema: SchemaRef,
    batches: Mutex<Option<BatchStream>>,
}

impl fmt::Debug for SingleUseInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SingleUseInput")
    }
}

impl PartitionStream for SingleUseInput {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = match self.batches.lock().ok().and_then(|mut batches| batches.take()) {
            Some(batches) => batches,
            None => stream::iter([Err(build_internal_error("an input was read twice"))]).boxed(),
        };
        adapt_stream(self.schema.clone(), batches)
    }
}

fn adapt_stream(schema: SchemaRef, batches: BatchStream) -> SendableRecordBatchStream {
    Box::pin(RecordBatchStreamAdapter::new(schema, batches.map_err(|error| DataFusionError::External(error.into()))))
}

/// `sample` is a batch of one of the `streams`. The caller reserves the memory.
pub fn merge_sorted_streams(sample: &RecordBatch, streams: Vec<BatchStream>, keys: &[SortKey]) -> Result<BatchStream> {
    let order = keys.iter().map(|key| PhysicalSortExpr::new(build_column_reference(key.column), key.options));
    let order = LexOrdering::new(order).ok_or_else(|| build_internal_error("a sort has no keys"))?;
    let pool: Arc<dyn MemoryPool> = Arc::new(UnboundedMemoryPool::default());
    let merge = StreamingMergeBuilder::new()
        .with_streams(streams.into_iter().map(|batches| adapt_stream(sample.schema(), batches)).collect())
        .with_schema(sample.schema())
        .with_expressions(&order)
        .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
        .with_batch_size(choose_batch_rows(BATCH_BYTES, sample.num_rows(), get_record_batch_memory_size(sample)))
        .with_reservation(MemoryConsumer::new("merge").register(&pool))
        .with_round_robin_tie_breaker(false);
    Ok(merge.build().map_err(translate_datafusion_error)?.map_err(translate_datafusion_error).boxed())
}

pub fn build_column_reference(index: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(&index.to_string(), index))
}

/// `sample` is a batch of `input`. Returns after the operator has consumed its input, and has a first result.
pub async fn run_blocking_operator(
    context: &RunContext,
    (sample, input): (&RecordBatch, BatchStream),
    build_operator: impl FnOnce(Arc<dyn ExecutionPlan>) -> datafusion_common::Result<Arc<dyn ExecutionPlan>>,
) -> Result<BatchStream> {
    let memory = context.create_operator_memory();
    memory.acquire_spill_minimum().await?;
    let input_memory = memory.clone();
    let input = input.inspect_ok(move |batch| input_memory.admit_batch(get_record_batch_memory_size(batch))).boxed();
    let start_operator = || {
        let partition = Arc::new(SingleUseInput { schema: sample.schema(), batches: Mutex::new(Some(input)) });
        let source = StreamingTableExec::try_new(sample.schema(), vec![partition], None, [], false, None)?;
        let config = SessionConfig::new().with_batch_size(choose_batch_rows(
            BATCH_BYTES / 2,
            sample.num_rows(),
            get_record_batch_memory_size(sample),
        ));
        let disk = DiskManagerBuilder::default()
            .with_temp_file_factory(Arc::new(context.get_spill_directory().clone()))
            .with_max_spill_merge_fan_in(MAX_MERGED_FILES);
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(memory).with_disk_manager_builder(disk).build_arc()?;
        let task_context = TaskContext::default().with_session_config(config).with_runtime(runtime);
        build_operator(Arc::new(source))?.execute(0, Arc::new(task_context))
    };
    let mut output = start_operator().map_err(translate_datafusion_error)?.map_err(translate_datafusion_error);
    let first_batch = output.try_next().await?;
    Ok(stream::iter(first_batch.map(Ok)).chain(output).boxed())
}
