//! `run`: its signals, its progress output and its exit code.

use std::{
    io::IsTerminal,
    process::ExitCode,
    sync::Arc,
    task::{Context, Waker},
};

use rulebound_api::proto::{Run, RunState};
use rulebound_client::{RunEvent, RunObserver, RunOptions};
use rulebound_core::{Reason, Result};
use rulebound_service::listen_for_shutdown_signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Session, collect_parameters};
use crate::{
    arguments::RunArguments,
    output::{
        OutputFormat, print_json, print_stderr,
        progress::ProgressBars,
        runs::{print_run, runs_to_json},
    },
};

/// Every error is printed as a failed run, including that of `session`, so that the output has one shape.
pub async fn run_deployment(session: Result<Session>, arguments: RunArguments, format: OutputFormat) -> ExitCode {
    let mut sigterm = signal(SignalKind::terminate()).ok();
    let observer = create_observer(format);
    let runs = run_until_signal(&session, &arguments, observer.clone()).await.unwrap_or_else(|error| {
        let mut run = Run { rule: arguments.rule.unwrap_or(arguments.deployment), ..Run::default() };
        run.fail(&error);
        observer(RunEvent::Ended, &run);
        vec![run]
    });
    if format == OutputFormat::Json {
        print_json(&runs_to_json(&runs));
    }
    if let Ok(Session { hosted: Some(hosted), .. }) = session {
        hosted.shut_down().await;
    }
    // A supervisor sends SIGTERM to evict a pod, and should retry the command. Ctrl-C should not be retried.
    let was_terminated =
        sigterm.as_mut().is_some_and(|signals| signals.poll_recv(&mut Context::from_waker(Waker::noop())).is_ready());
    select_exit_code(&runs, if was_terminated { Reason::Interrupted } else { Reason::Cancelled }).into()
}

async fn run_until_signal(
    session: &Result<Session>,
    arguments: &RunArguments,
    observer: RunObserver,
) -> Result<Vec<Run>> {
    let options = RunOptions {
        deployment: arguments.deployment.clone(),
        rule: arguments.rule.clone(),
        request_id: arguments.request_id.clone(),
        parameters: collect_parameters(&arguments.param)?,
        full: arguments.full,
        allow_deletes: arguments.allow_deletes,
        rebuild: arguments.rebuild,
        time_limit: arguments.time_limit.map(|period| period.0),
        max_concurrency: arguments.jobs,
    };
    let (shutdown_signal, cancellation) = (listen_for_shutdown_signal()?, CancellationToken::new());
    tokio::spawn({
        let cancellation = cancellation.clone();
        async move {
            shutdown_signal.await;
            cancellation.cancel();
        }
    });
    session.as_ref().map_err(Clone::clone)?.clients.run_graph(&options, cancellation, observer).await
}

fn create_observer(format: OutputFormat) -> RunObserver {
    let Some(bars) = ProgressBars::attach_to_stderr().filter(|_| format == OutputFormat::Text) else {
        return Arc::new(move |event, run| print_event(event, run, format));
    };
    Arc::new(move |event, run| match event {
        RunEvent::PhaseChanged | RunEvent::RowsProgressed => bars.update_bar(run),
        RunEvent::Cancelling | RunEvent::Ended => {
            bars.remove_bar(&run.rule);
            bars.print_above_bars(|| print_event(event, run, format));
        }
    })
}

fn print_event(event: RunEvent, run: &Run, format: OutputFormat) {
    match event {
        RunEvent::PhaseChanged if format == OutputFormat::Text || std::io::stderr().is_terminal() => {
            print_stderr(format!("{}: {}", run.rule, run.phase))
        }
        RunEvent::Cancelling => print_stderr(format!("{}: cancelling", run.rule)),
        RunEvent::Ended if format == OutputFormat::Text => print_run(run),
        RunEvent::PhaseChanged | RunEvent::RowsProgressed | RunEvent::Ended => {}
    }
}

/// `COMMIT_UNKNOWN` takes precedence, then the first failure in dependency order.
fn select_exit_code(runs: &[Run], cancellation_reason: Reason) -> u8 {
    let reasons = runs.iter().filter_map(Run::get_error).map(|error| error.reason);
    let reasons = reasons.map(|reason| if reason == Reason::Cancelled { cancellation_reason } else { reason });
    match reasons.min_by_key(|reason| *reason != Reason::CommitUnknown) {
        Some(reason) => reason.exit_code(),
        None if runs.iter().all(|run| run.state() == RunState::Succeeded) => 0,
        None => cancellation_reason.exit_code(),
    }
}
