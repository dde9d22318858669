//! The compiler service. `grpc` converts messages, `service` authorizes callers and uses the store, and `policy` decides
//! what may be published.

mod grpc;
mod policy;
mod service;

pub use grpc::convert::diagnose_files;
pub use service::CompilerService;
