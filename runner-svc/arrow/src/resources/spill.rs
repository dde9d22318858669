//! Spill files hold unmasked values. They have no name, so no other user can open one, and none outlives a crash.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
    pin::Pin,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use datafusion_common::DataFusionError;
use datafusion_execution::{SpillFile, SpillWriter, TempFileFactory};
use futures_util::{Stream, stream};
use rulebound_core::Result;

use crate::errors::{build_internal_error, build_spill_error};

const READ_BYTES: u64 = 128 << 10;

#[derive(Clone)]
pub struct SpillDirectory(pub(super) Arc<Path>);

impl SpillDirectory {
    pub fn create_file(&self) -> Result<AnonymousFile> {
        let file = tempfile::tempfile_in(&self.0).map_err(|error| build_spill_error(&self.0, &error))?;
        Ok(AnonymousFile { file: Arc::new(Mutex::new(file)), directory: self.0.clone() })
    }
}

#[derive(Clone)]
pub struct AnonymousFile {
    file: Arc<Mutex<File>>,
    directory: Arc<Path>,
}

impl AnonymousFile {
    fn access_file<T>(&self, operation: impl FnOnce(&mut File) -> io::Result<T>) -> Result<T> {
        let mut file = self.file.lock().map_err(build_internal_error)?;
        operation(&mut file).map_err(|error| build_spill_error(&self.directory, &error))
    }

    pub fn get_length(&self) -> Result<u64> {
        self.access_file(|file| file.seek(SeekFrom::End(0)))
    }

    pub fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>> {
        self.access_file(|file| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.seek(SeekFrom::Start(range.start))?;
            file.read_exact(&mut bytes).map(|()| bytes)
        })
    }
}

/// Appends.
impl Write for AnonymousFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.access_file(|file| file.seek(SeekFrom::End(0)).and_then(|_| file.write(bytes))).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn wrap_error(error: rulebound_core::Error) -> DataFusionError {
    DataFusionError::External(error.into())
}

impl TempFileFactory for SpillDirectory {
    fn create_temp_file(&self, _: &str) -> datafusion_common::Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(self.create_file().map_err(wrap_error)?))
    }
}

impl SpillFile for AnonymousFile {
    fn size(&self) -> Option<u64> {
        self.get_length().ok()
    }

    fn read_stream(
        &self,
    ) -> datafusion_common::Result<Pin<Box<dyn Stream<Item = datafusion_common::Result<Bytes>> + Send>>> {
        let (file, length) = (self.clone(), self.get_length().map_err(wrap_error)?);
        let read_chunk = move |start: u64| file.read_range(start..length.min(start + READ_BYTES));
        let chunks = (0..length).step_by(READ_BYTES as usize).map(read_chunk);
        Ok(Box::pin(stream::iter(chunks.map(|chunk| chunk.map(Bytes::from).map_err(wrap_error)))))
    }

    fn open_writer(&self) -> datafusion_common::Result<Box<dyn SpillWriter>> {
        Ok(Box::new(self.clone()))
    }
}

impl SpillWriter for AnonymousFile {
    fn finish(&mut self) -> datafusion_common::Result<()> {
        Ok(())
    }
}
