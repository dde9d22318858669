//! A list of batches that can be read many times. Those past its memory are in a spill file.

use std::{io::BufWriter, ops::Range, sync::Arc};

use arrow::{
    array::RecordBatch,
    buffer::Buffer,
    ipc::{reader::StreamDecoder, writer::StreamWriter},
};
use datafusion_physical_plan::spill::get_record_batch_memory_size;
use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_core::Result;

use super::{OperatorMemory, RunContext, spill::AnonymousFile};
use crate::{
    batches::BatchStream,
    errors::{build_internal_error, translate_arrow_error},
};

#[derive(Clone)]
enum Chunk {
    InMemory(RecordBatch),
    Spilled(AnonymousFile, Range<u64>),
}

impl Chunk {
    fn load_batch(self) -> Result<RecordBatch> {
        match self {
            Self::InMemory(batch) => Ok(batch),
            Self::Spilled(file, range) => {
                let batch = StreamDecoder::new().decode(&mut Buffer::from_vec(file.read_range(range)?));
                batch.map_err(translate_arrow_error)?.ok_or_else(|| build_internal_error("a spilled batch is missing"))
            }
        }
    }
}

pub struct Spool {
    context: RunContext,
    memory: Arc<OperatorMemory>,
    chunks: Vec<Chunk>,
    file: Option<AnonymousFile>,
    row_count: u64,
}

impl Spool {
    pub fn new(context: &RunContext) -> Self {
        let memory = context.create_operator_memory();
        Self { context: context.clone(), memory, chunks: Vec::new(), file: None, row_count: 0 }
    }

    /// Shares the spill file of `other`, which must not be appended to any more.
    pub(crate) fn new_beside(context: &RunContext, other: Option<&Self>) -> Self {
        Self { file: other.and_then(|other| other.file.clone()), ..Self::new(context) }
    }

    pub async fn from_batches(context: &RunContext, mut batches: BatchStream) -> Result<Self> {
        let mut spool = Self::new(context);
        while let Some(batch) = batches.try_next().await? {
            spool.append_batch(batch)?;
        }
        Ok(spool)
    }

    pub fn get_row_count(&self) -> u64 {
        self.row_count
    }

    pub fn append_batch(&mut self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        if !self.memory.try_reserve(get_record_batch_memory_size(&batch)) {
            return self.spill_batch(&batch);
        }
        self.row_count += batch.num_rows() as u64;
        self.chunks.push(Chunk::InMemory(batch));
        Ok(())
    }

    pub(crate) fn spill_batch(&mut self, batch: &RecordBatch) -> Result<()> {
        self.row_count += batch.num_rows() as u64;
        let file = self.file.take().map_or_else(|| self.context.get_spill_directory().create_file(), Ok)?;
        let start = self.file.insert(file.clone()).get_length()?;
        let write_batch = || {
            let mut writer = StreamWriter::try_new(BufWriter::new(file.clone()), batch.schema_ref())?;
            writer.write(batch)?;
            writer.finish()
        };
        write_batch().map_err(translate_arrow_error)?;
        self.chunks.push(Chunk::Spilled(file.clone(), start..file.get_length()?));
        Ok(())
    }

    /// None if any batch is spilled.
    pub(crate) fn list_batches_in_memory(&self) -> Option<Vec<&RecordBatch>> {
        let batches = self.chunks.iter().map(|chunk| match chunk {
            Chunk::InMemory(batch) => Some(batch),
            Chunk::Spilled(..) => None,
        });
        batches.collect()
    }

    /// Streams the batches that it has now. They keep their memory reserved until the stream is dropped.
    pub fn read_batches(&self) -> BatchStream {
        let batches = stream::iter(self.chunks.clone()).then(async |chunk| {
            // A long read must not keep other tasks off its thread.
            tokio::task::coop::consume_budget().await;
            chunk.load_batch()
        });
        self.memory.clone().reserve_for_stream(batches.boxed())
    }

    /// Like [`Self::read_batches`], for a consumer outside the evaluation threads, which must not wait for a file.
    pub fn export_batches(&self) -> Result<BatchStream> {
        if self.file.is_some() { self.context.prefetch_batches(self.read_batches()) } else { Ok(self.read_batches()) }
    }
}
