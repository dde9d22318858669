//! The compiler's process.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    rulebound_service::run_service::<rulebound_compiler::CompilerService>()
}
