//! Parses text into syntax trees. No type checking or name resolution happens here.

mod deserializer;
pub mod expression;
mod fields;
pub mod schema;
pub mod syntax;
mod yaml;

pub use fields::{ExpressionText, Literal, OrderedMap, Recovered, Spanned};
use serde::de::DeserializeOwned;

use crate::diagnostics::{Problem, Problems};

/// Parses a YAML file, recovering from errors where possible.
pub fn parse_yaml<T: DeserializeOwned>(text: &str, problems: &mut Problems) -> Option<T> {
    let root = yaml::parse_document(text, problems);
    deserializer::deserialize_node(&problems.record_result(root)?, problems)
}

/// Parses a rule version's `definition`.
pub fn parse_json<T: DeserializeOwned>(text: &str, problems: &mut Problems) -> Option<T> {
    let value = serde_json::from_str(text).map_err(|error| Problem::new(error.to_string()));
    deserializer::deserialize_node(&yaml::Node::from_json(problems.record_result(value)?), problems)
}
