//! The figures as text.

use super::load::{Arrivals, Load};
use super::metrics::{Percentiles, Report, Stage};

/// Formats `number` with at least three digits, and at most two decimals.
pub fn rounded(number: f64) -> String {
    let decimals = [9.995, 99.95].iter().filter(|&&limit| number < limit).count();
    format!("{number:.decimals$}")
}

/// What the amount of a load counts.
pub fn unit(load: Load) -> &'static str {
    match load {
        Load::Open { arrivals: Arrivals::Poisson, .. } => "requests a second, at Poisson arrivals",
        Load::Open { arrivals: Arrivals::Steady, .. } => "requests a second, at steady arrivals",
        Load::Closed { .. } => "requests in flight",
    }
}

pub fn lengths(report: &Report) -> String {
    let prompts = report.prompt_tokens.map_or("from a file".into(), |tokens| format!("of {tokens} tokens"));
    format!("prompts {prompts}, replies of {} tokens", report.output_tokens)
}

pub fn heading(report: &Report, load: Load) -> String {
    let Report { version, url, model, .. } = report;
    let groups = Stage::TIMES.map(|name| format!("{:>22}", format!("{name}, ms"))).concat();
    let names = ["load", "done", "failed", "done/s", "prompt", "output"];
    format!(
        "Penstock {version}; {model} at {url}\n{}; the load is in {}\n\n{:>30}{:>18}{groups}\n{}",
        lengths(report),
        unit(load),
        "requests",
        "tokens/s",
        row(names.map(str::to_owned), [(); 3].map(|()| Percentiles::SHOWN.map(str::to_owned)))
    )
}

pub fn line(stage: &Stage) -> String {
    let cell = |number: Option<f64>| number.map_or("-".into(), rounded);
    let totals = [
        stage.load.amount().to_string(),
        stage.completed.to_string(),
        stage.failed.to_string(),
        rounded(stage.requests_per_second),
        cell(stage.prompt_tokens_per_second),
        rounded(stage.output_tokens_per_second),
    ];
    row(totals, stage.times().map(|percentiles| [0, 1, 2].map(|index| cell(percentiles.map(|it| it.shown()[index])))))
}

fn row([load, done, failed, requests, prompt, output]: [String; 6], times: [[String; 3]; 3]) -> String {
    let times = times.map(|[p50, p90, p99]| format!("  {p50:>6} {p90:>6} {p99:>6}")).concat();
    format!("{load:>6} {done:>7} {failed:>6} {requests:>8} {prompt:>8} {output:>8}{times}")
}
