//! A client of the compiler and the runner, with the operations that take several calls. It prints nothing, and reads
//! no file or environment variable.

mod apply;
mod follow;
mod graph;
mod preview;
mod queries;
mod transport;

pub use apply::AppliedDeployment;
pub use follow::{RunEvent, RunObserver};
pub use graph::RunOptions;
pub use preview::RulePreview;
use rulebound_api::{
    from_status,
    proto::{compiler_client::CompilerClient, runner_client::RunnerClient},
};
use rulebound_core::{Reason, Result, limits::MAX_PLAN_BYTES};
pub use transport::{ConnectionError, ConnectionOptions, Transport, create_transport};

const MAX_RESPONSE_BYTES: usize = 2 * MAX_PLAN_BYTES;

#[derive(Clone)]
pub struct Clients {
    compiler: Result<Transport>,
    runner: Result<Transport>,
}

impl Clients {
    /// For a service that is not configured, pass the error that operations which need it should return.
    pub fn new(compiler: Result<Transport>, runner: Result<Transport>) -> Self {
        Self { compiler, runner }
    }

    pub fn compiler(&self) -> Result<CompilerClient<Transport>> {
        Ok(CompilerClient::new(self.compiler.clone()?).max_decoding_message_size(MAX_RESPONSE_BYTES))
    }

    pub fn runner(&self) -> Result<RunnerClient<Transport>> {
        Ok(RunnerClient::new(self.runner.clone()?).max_decoding_message_size(MAX_RESPONSE_BYTES))
    }
}

/// The result of a call to a generated client.
pub trait CallResult<T> {
    /// Unwraps the response, or converts the status to an error with its reason.
    fn into_message(self) -> Result<T>;
}

impl<T> CallResult<T> for Result<tonic::Response<T>, tonic::Status> {
    fn into_message(self) -> Result<T> {
        self.map(tonic::Response::into_inner).map_err(from_status)
    }
}

/// Unwraps a message field that the service always sets.
pub fn require_response_field<T>(field: Option<T>, field_name: &str) -> Result<T> {
    field.ok_or_else(|| Reason::Internal.with_message(format!("the response has no `{field_name}`")))
}
