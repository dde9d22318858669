//! The generated gRPC contracts, and conversions at that boundary.

mod deployment;
mod documents;
mod run;
mod status;

pub use status::{from_status, get_grpc_code, to_status, to_status_with_metadata};

#[allow(clippy::all, reason = "generated code")]
pub mod proto {
    tonic::include_proto!("rulebound.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
