//! The compiler library: parse, check, bind, plan and lower. No I/O.

mod bind;
mod check;
mod compile;
mod diagnostics;
mod lower;
mod parse;
mod planner;
mod regex;
pub mod tools;

pub use check::{CheckedFlow, check_deployment, check_flow, diagnose};
pub use compile::compile;
pub use diagnostics::{Diagnostic, Problems, SourceFile};
pub use parse::schema::{FileSchemas, build_file_schemas};

/// The checked rule, for an independent interpreter.
pub mod language {
    pub use crate::{
        check::{check_stored_version, typed::*},
        lower::is_portable,
    };
}
