//! The documents that the services sign and store. Each is canonical JSON, named by its SHA-256.

mod deployment;
mod masks;
mod plan;
mod plan_format;
mod publication;
mod rule_version;
mod snapshot;
mod trial;

use std::{fmt, str::FromStr};

pub use deployment::*;
pub use masks::*;
pub use plan::*;
pub use publication::*;
pub use rule_version::*;
use rulebound_core::{Error, Reason, Result, keywords, names::Label};
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
pub use snapshot::*;
pub use trial::*;

keywords! {
    pub enum Kind {
        RuleVersion = "rule_version",
        Release = "release",
        Deployment = "deployment",
        Snapshot = "snapshot",
        Plan = "plan",
        Evidence = "evidence",
        Publication = "publication",
        Trial = "trial",
    }
}

keywords! {
    /// The service whose key signs a kind of document.
    pub enum Service {
        Compiler = "compiler",
        Runner = "runner",
    }
}

keywords! {
    /// The state of a plan or a rule version. The store allows only the transitions of the life cycle.
    pub enum Status {
        Compiled = "compiled",
        Tested = "tested",
        Published = "published",
        Superseded = "superseded",
        Revoked = "revoked",
        Retired = "retired",
    }
}

impl Kind {
    pub fn get_signer(self) -> Service {
        match self {
            Self::Snapshot | Self::Evidence => Service::Runner,
            Self::RuleVersion | Self::Release | Self::Deployment | Self::Plan | Self::Publication | Self::Trial => {
                Service::Compiler
            }
        }
    }

    pub fn get_initial_status(self) -> Option<Status> {
        match self {
            Self::RuleVersion => Some(Status::Published),
            Self::Plan => Some(Status::Compiled),
            Self::Release | Self::Deployment | Self::Snapshot | Self::Evidence | Self::Publication | Self::Trial => {
                None
            }
        }
    }
}

pub trait Document: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    const KIND: Kind;

    /// The flow, datasource or deployment under which it is listed.
    fn get_owner(&self) -> &Label;

    /// The datasources that a caller must have access to, to read or change it.
    fn list_datasources(&self) -> Vec<Label>;
}

/// RFC 8785 JSON. It reads numbers as doubles, so documents keep 64-bit values as text.
pub fn to_canonical_json(value: &impl Serialize) -> Result<String> {
    serde_json_canonicalizer::to_string(value).map_err(|error| Reason::Internal.with_message(error.to_string()))
}

/// A SHA-256 digest.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub [u8; 32]);

impl Id {
    pub fn hash_bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn hash_json(value: &impl Serialize) -> Result<Self> {
        to_canonical_json(value).map(Self::hash_bytes)
    }

    /// A prefix that distinguishes ids in a message.
    pub fn abbreviate(self) -> String {
        self.to_string().chars().take(12).collect()
    }
}

impl FromStr for Id {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes)
            .map_err(|_| Reason::InvalidRequest.with_message("an id or hash is 64 hexadecimal digits"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

rulebound_core::serde_as_text!(Id);
