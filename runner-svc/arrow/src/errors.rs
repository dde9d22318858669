//! Translates the errors of Arrow and DataFusion.

use std::path::Path;

use arrow::error::ArrowError;
use datafusion_common::DataFusionError;
use rulebound_core::{Error, Reason};

pub fn build_internal_error(detail: impl std::fmt::Display) -> Error {
    Reason::Internal.with_message(format!("the arrow backend failed: {detail}"))
}

pub fn build_spill_error(directory: &Path, cause: &std::io::Error) -> Error {
    Reason::SpillFailed.with_message(format!(
        "rows past `runner.memory_limit_mb` could not be spilled to `{}`: {cause}; nothing was written. Free some \
         space there, or change `runner.spill_directory`",
        directory.display()
    ))
}

/// Recovers one of our own errors, which an input stream or a spill file has passed through the library.
fn find_own_error(error: &(dyn std::error::Error + 'static)) -> Option<Error> {
    let inner = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref::<Error>());
    inner.or(error.downcast_ref::<Error>()).cloned().or_else(|| find_own_error(error.source()?))
}

pub fn translate_arrow_error(error: ArrowError) -> Error {
    find_own_error(&error).unwrap_or_else(|| build_internal_error(error))
}

pub fn translate_datafusion_error(error: DataFusionError) -> Error {
    find_own_error(&error).unwrap_or_else(|| match error.find_root() {
        DataFusionError::ResourcesExhausted(_) => Reason::MemoryLimit.with_message(
            "a batch of rows is too large to sort or group within `runner.memory_limit_mb`; nothing was written. \
             Increase that limit",
        ),
        _ => build_internal_error(&error),
    })
}
