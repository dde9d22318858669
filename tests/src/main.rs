//! `rulebound-lab`: the demo, benchmarks and long-running tests. The scripts start its database servers.

use std::{num::NonZeroUsize, process::ExitCode};

use clap::{Parser, Subcommand};
use rulebound_core::Dialect;
use rulebound_plan::documents::Backend;
use rulebound_tests::{
    harness::{TestEnvironment, get_server_url, parse_backend},
    lab::{bench, demo, differential, soak},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `None` is `auto`. An alias, because clap would take a nested `Option` for an optional value.
type BackendChoice = Option<Backend>;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// postgres or mysql [default: both]
    #[arg(long, global = true, value_parser = |word: &str| Dialect::from_keyword(word).ok_or("use postgres or mysql"))]
    engine: Option<Dialect>,
    /// A list of auto, arrow and pushdown [default: arrow,pushdown for `differential`, else RULEBOUND_BACKEND or auto]
    #[arg(long, global = true, value_delimiter = ',', value_parser = parse_backend)]
    backend: Vec<BackendChoice>,
    /// The runner's `memory_limit_mb`
    #[arg(long, global = true, value_parser = clap::value_parser!(u32).range(16..))]
    memory_limit_mb: Option<u32>,
}

#[derive(Subcommand)]
enum Command {
    /// Compare each engine and backend with the oracle on random rules
    Differential(differential::DifferentialOptions),
    #[command(flatten)]
    Sequential(SequentialCommand),
}

/// These run in one environment at a time.
#[derive(Subcommand)]
enum SequentialCommand {
    /// Clean the example table through both services
    Demo,
    /// Dispatch with repeated ids over replicas that are killed at random
    Soak {
        #[arg(long, default_value_t = 2_000, value_parser = clap::value_parser!(u16).range(4..))]
        dispatches: u16,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Time the customers flow and equivalent implementations
    Reference(bench::reference::ReferenceOptions),
    /// Time dispatches and their statements sent directly
    Overhead {
        /// [default: all]
        #[arg(long, value_delimiter = ',')]
        only: Vec<bench::overhead::Section>,
    },
    /// Time the customers flow at several sizes, with the runner's peak memory
    Scale {
        #[arg(long, value_delimiter = ',', default_value = "1000000,10000000")]
        rows: Vec<usize>,
        #[arg(long, default_value = "1")]
        rounds: NonZeroUsize,
    },
    /// Start many first loads of the customers flow at once in one runner
    Concurrency {
        #[arg(long, default_value_t = 1_000_000)]
        rows: usize,
        #[arg(long, default_value_t = 16)]
        runs: usize,
        #[arg(long, default_value = "1")]
        rounds: NonZeroUsize,
    },
    /// Time the customers flow with its source on the other engine
    Across {
        #[arg(long, default_value_t = 1_000_000)]
        rows: usize,
        #[arg(long, default_value = "3")]
        rounds: NonZeroUsize,
    },
    /// Time each step, strategy and check on both backends, and equivalent handwritten SQL
    Shapes {
        #[arg(long, default_value_t = 1_000_000)]
        rows: usize,
        #[arg(long, default_value = "1")]
        rounds: NonZeroUsize,
        /// Run only the shapes whose name contains one of these texts
        #[arg(long, value_delimiter = ',')]
        only: Vec<String>,
    },
}

impl Arguments {
    fn list_dialects(&self) -> impl Iterator<Item = Dialect> {
        Dialect::ALL.iter().copied().filter(|dialect| self.engine.is_none_or(|only| only == *dialect))
    }

    async fn create_environment(&self, dialect: Dialect) -> TestEnvironment {
        let mut env = TestEnvironment::new(dialect, &get_server_url(dialect)).await;
        if let Some(memory_limit_mb) = self.memory_limit_mb {
            env.set_memory_limit(memory_limit_mb).await;
        }
        env
    }
}

async fn execute_command(command: &SequentialCommand, env: &mut TestEnvironment) {
    use SequentialCommand::*;
    match command {
        Demo => demo::run_demo(env).await,
        Soak { dispatches, seed } => println!("{:?}", soak::run_soak_test(env, (*dispatches).into(), *seed).await),
        Reference(options) => bench::reference::run_reference_benchmark(env, options).await,
        Overhead { only } => bench::overhead::run_overhead_benchmark(env, only).await,
        Scale { rows, rounds } => bench::scale::run_scale_benchmark(env, rows, rounds.get()).await,
        Concurrency { rows, runs, rounds } => {
            bench::scale::run_concurrency_benchmark(env, *rows, *runs, rounds.get()).await
        }
        Across { rows, rounds } => bench::scale::run_transfer_benchmark(env, *rows, rounds.get()).await,
        Shapes { rows, rounds, only } => bench::shapes::run_shape_benchmarks(env, *rows, rounds.get(), only).await,
    }
}

async fn execute_sequentially(arguments: &Arguments, command: &SequentialCommand) {
    for dialect in arguments.list_dialects() {
        for index in 0..arguments.backend.len().max(1) {
            let mut env = arguments.create_environment(dialect).await;
            env.backend = arguments.backend.get(index).copied().unwrap_or(env.backend);
            eprintln!("on {}", env.describe_engine());
            execute_command(command, &mut env).await;
            env.drop_schemas().await;
        }
    }
}

async fn run_differential(arguments: &Arguments, options: &differential::DifferentialOptions) -> ExitCode {
    let mut environments = Vec::new();
    for dialect in arguments.list_dialects() {
        environments.push(arguments.create_environment(dialect).await);
    }
    let both_backends = [Some(Backend::Arrow), Some(Backend::Pushdown)];
    let backends = if arguments.backend.is_empty() { &both_backends[..] } else { &arguments.backend };
    let counts = differential::compare_backends(&mut environments, backends, options).await;
    for env in environments {
        env.drop_schemas().await;
    }
    if counts.iter().all(|counts| counts.different == 0) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    rulebound_service::run_main(async {
        Ok(match &arguments.command {
            Command::Differential(options) => run_differential(&arguments, options).await,
            Command::Sequential(command) => {
                execute_sequentially(&arguments, command).await;
                ExitCode::SUCCESS
            }
        })
    })
}
