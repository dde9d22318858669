//! The threads, memory and spill directory that all runs of a runner share.

mod memory;
mod spill;
mod spool;

use std::{
    path::PathBuf,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
};

use arrow::array::RecordBatch;
use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
pub use memory::OperatorMemory;
use memory::{MemoryBudget, SpillPermit};
use rulebound_core::Result;
pub use spill::SpillDirectory;
pub use spool::Spool;
use tokio::{runtime::Runtime, sync::mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::{batches::BatchStream, errors::build_internal_error};

/// Expressions are evaluated recursively.
const THREAD_STACK_BYTES: usize = 32 << 20;
/// Bounds the batches that one run holds outside the memory limit.
const MAX_PARALLEL_BATCHES: usize = 4;

pub struct Engine {
    budget: Arc<MemoryBudget>,
    spill_directory: SpillDirectory,
    /// Apart from the runtime that serves RPCs and heartbeats. It starts on first use.
    runtime: OnceLock<Result<Runtime>>,
    thread_count: usize,
}

impl Engine {
    pub fn new(memory_limit_bytes: usize, spill_directory: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            budget: Arc::new(MemoryBudget::new(memory_limit_bytes)),
            spill_directory: SpillDirectory(spill_directory.into()),
            runtime: OnceLock::new(),
            thread_count: std::thread::available_parallelism().map_or(1, Into::into),
        })
    }

    pub fn start_run(self: &Arc<Self>) -> RunContext {
        RunContext { engine: self.clone(), spill_permit: Arc::default() }
    }

    fn get_runtime(&self) -> Result<&Runtime> {
        let runtime = self.runtime.get_or_init(|| {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(self.thread_count).thread_name("evaluation").thread_stack_size(THREAD_STACK_BYTES);
            builder.build().map_err(build_internal_error)
        });
        runtime.as_ref().map_err(Clone::clone)
    }
}

impl Drop for Engine {
    /// Dropping a runtime would block, which a task must not.
    fn drop(&mut self) {
        if let Some(Ok(runtime)) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// One run's access to the [`Engine`].
#[derive(Clone)]
pub struct RunContext {
    engine: Arc<Engine>,
    spill_permit: Arc<SpillPermit>,
}

/// Work on the evaluation threads. Dropping it cancels the work.
pub struct Task<T>(AbortOnDropHandle<Result<T>>);

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        // A panic's message could contain a row's value.
        self.0
            .poll_unpin(context)
            .map(|result| result.map_err(|_| build_internal_error("a task ended unexpectedly"))?)
    }
}

impl RunContext {
    pub fn spawn_task<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Task<T>> {
        Ok(Task(AbortOnDropHandle::new(self.engine.get_runtime()?.spawn(work))))
    }

    /// Has the evaluation threads produce `batches`, ahead of their consumer.
    pub fn prefetch_batches(&self, mut batches: BatchStream) -> Result<BatchStream> {
        let (sender, mut receiver) = mpsc::channel(2);
        let task = self.spawn_task(async move {
            while let Some(batch) = batches.next().await
                && sender.send(batch).await.is_ok()
            {}
            Ok(())
        })?;
        let failure = stream::once(task).filter_map(async |result| result.err().map(Err));
        Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).chain(failure).boxed())
    }

    /// Computes the batches of several `items` at once, and keeps their order.
    pub(crate) fn map_in_parallel<T: Send + 'static>(
        &self,
        items: BoxStream<'static, Result<T>>,
        compute_batch: impl Fn(T) -> Result<RecordBatch> + Send + Sync + 'static,
    ) -> BatchStream {
        let (context, compute_batch) = (self.clone(), Arc::new(compute_batch));
        let tasks = items.map(move |item| {
            let (item, compute_batch) = (item?, compute_batch.clone());
            context.spawn_task(async move { compute_batch(item) })
        });
        tasks.try_buffered(self.engine.thread_count.min(MAX_PARALLEL_BATCHES)).boxed()
    }

    pub(crate) fn get_spill_directory(&self) -> &SpillDirectory {
        &self.engine.spill_directory
    }

    pub(crate) fn create_operator_memory(&self) -> Arc<OperatorMemory> {
        Arc::new(OperatorMemory::new(self.engine.budget.clone(), self.spill_permit.clone()))
    }
}
