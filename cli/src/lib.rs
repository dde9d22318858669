//! The command line: arguments and output around `rulebound-client`. Given no address, it hosts both services in process.

mod arguments;
mod commands;
mod hosting;
mod output;
mod remote;

pub use arguments::Arguments;
pub use commands::execute_command;
pub use hosting::{HostedServices, host_services};
pub use remote::RemoteArguments;
