//! The main workflow: check, apply, publish and run.

mod backends;
mod command_line;
mod diagnostics;
mod end_to_end;
mod keys;
