//! The `rulebound` process.

use clap::Parser;
use rulebound_service::to_task_error;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    let arguments = rulebound::Arguments::parse();
    rulebound_service::run_main(async {
        tokio::spawn(rulebound::execute_command(arguments)).await.map_err(to_task_error)?
    })
}
