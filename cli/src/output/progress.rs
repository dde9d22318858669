//! Progress bars on a terminal, one for each rule that is running.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use rulebound_api::proto::Run;
use rulebound_core::names::sanitize_for_terminal;

/// A run that ends sooner shows no bar.
const DISPLAY_DELAY: Duration = Duration::from_millis(500);
const TICK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct ProgressBars {
    display: MultiProgress,
    bars_by_rule: Arc<Mutex<BTreeMap<String, ProgressBar>>>,
}

impl ProgressBars {
    /// Returns `None` unless stderr is a terminal that can redraw a line.
    pub fn attach_to_stderr() -> Option<Self> {
        let display = MultiProgress::new();
        (!display.is_hidden()).then(|| Self { display, bars_by_rule: Arc::default() })
    }

    pub fn update_bar(&self, run: &Run) {
        let mut bars = self.lock_bars();
        let bar = bars.entry(run.rule.clone()).or_insert_with(|| {
            tokio::spawn(self.clone().show_bar_after_delay(run.rule.clone()));
            ProgressBar::hidden().with_prefix(sanitize_for_terminal(&run.rule))
        });
        // Only reading has a known total, and only on the arrow backend.
        let template = match run.phase == "reading" && run.rows_estimated > 0 {
            true => "{spinner} {prefix} {elapsed} [{bar:16}] {wide_msg}",
            false => "{spinner} {prefix} {elapsed} {wide_msg}",
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style.progress_chars("=> "));
        }
        bar.update(|state| {
            state.set_len(run.rows_estimated.max(run.rows_read));
            state.set_pos(run.rows_read);
        });
        bar.set_message(sanitize_for_terminal(&format_progress(run)));
    }

    pub fn remove_bar(&self, rule: &str) {
        if let Some(bar) = self.lock_bars().remove(rule) {
            bar.finish_and_clear();
            self.display.remove(&bar);
        }
    }

    /// Erases the bars while `print` writes to the terminal.
    pub fn print_above_bars(&self, print: impl FnOnce()) {
        self.display.suspend(print);
    }

    async fn show_bar_after_delay(self, rule: String) {
        tokio::time::sleep(DISPLAY_DELAY).await;
        if let Some(bar) = self.lock_bars().get(&rule) {
            self.display.add(bar.clone()).enable_steady_tick(TICK_INTERVAL);
        }
    }

    fn lock_bars(&self) -> MutexGuard<'_, BTreeMap<String, ProgressBar>> {
        self.bars_by_rule.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn format_progress(run: &Run) -> String {
    let [read, written, estimated] = [run.rows_read, run.rows_written, run.rows_estimated].map(HumanCount);
    let rows_read = match run.phase == "reading" && run.rows_estimated > run.rows_read {
        true => format!(": {read} of about {estimated} rows"),
        false if run.rows_read > 0 => format!(": {read} rows read"),
        false => String::new(),
    };
    let rows_written = if run.rows_written > 0 { format!(", {written} written") } else { String::new() };
    format!("{}{rows_read}{rows_written}", run.phase)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_text_has_only_the_known_counts() {
        for (phase, [rows_read, rows_written, rows_estimated], expected) in [
            ("reading", [0, 0, 0], "reading"),
            ("reading", [8_192, 0, 20_000], "reading: 8,192 of about 20,000 rows"),
            ("reading", [24_576, 0, 20_000], "reading: 24,576 rows read"),
            ("writing", [19_000, 8_192, 20_000], "writing: 19,000 rows read, 8,192 written"),
        ] {
            let run = Run { phase: phase.into(), rows_read, rows_written, rows_estimated, ..Run::default() };
            assert_eq!(format_progress(&run), expected);
        }
    }
}
