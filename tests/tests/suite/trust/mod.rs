//! Only a published plan writes, and only authorized callers publish or run it.

mod callers;
mod connections;
mod database_tls;
mod drift;
mod large_flows;
mod lifecycle;
mod limits;
mod mutations;
mod secrets;
mod tampering;
mod targets;
mod tls;
mod trace_export;
