//! Commands for authoring and reviewing flows.

mod drafts;
mod flow_tests;
mod previews;
mod reviews;
