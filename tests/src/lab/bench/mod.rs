//! Benchmarks. Each interleaves its implementations, and prints the medians as Markdown tables, a row at a time.

mod network;
pub mod overhead;
mod peers;
pub mod reference;
pub mod scale;
pub mod shapes;
mod workload;

use std::time::Instant;

fn compute_median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// Returns the elapsed seconds and the output of `work`.
async fn measure_seconds<T>(work: impl Future<Output = T>) -> (f64, T) {
    let start = Instant::now();
    let result = work.await;
    (start.elapsed().as_secs_f64(), result)
}

fn print_header(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
