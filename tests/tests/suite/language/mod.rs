//! The rule language gives the same results on both engines.

mod columns;
mod differential;
mod examples;
mod failures;
mod floats;
mod manual;
mod public_datasets;
mod quality;
mod relational;
mod strategies;
mod table_limits;
mod text;
mod values;
