//! The runner's entry point.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    rulebound_service::run_service::<rulebound_runner::RunnerService>()
}
