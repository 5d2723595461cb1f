//! `penstock bench --url`: an OpenAI-style server under load, as its clients see it.

mod address;
mod failure;
mod flags;
mod load;
mod metrics;
mod notes;
mod plot;
mod prepare;
mod prompts;
mod reply;
mod server;
mod sse;
mod table;

use std::fs::OpenOptions;
use std::path::Path;
use std::sync::Arc;

use penstock_protocol::LoadError;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::runtime::Handle;

use self::address::{Address, shown};
pub use self::flags::UrlFlags;
use self::load::Driver;
use self::metrics::{Report, Stage};
use self::prompts::Prompts;
use self::server::Server;
use crate::harness::print_line;

pub fn run(url: &str, flags: &UrlFlags, json: bool) -> Result<(), LoadError> {
    let (loads, runtime) = (flags.loads()?, Handle::current());
    let mut server = Server::new(Address::new(url, flags.chat)?, flags.api_key.as_deref(), flags.timeout)?;
    let listed = flags.prompts.as_deref().map(Prompts::read).transpose()?;
    let model = flags.model.clone().map_or_else(|| runtime.block_on(prepare::model(&server)), Ok)?;
    let prompts = runtime.block_on(prepare::prepare(&mut server, &model, flags, listed));
    let prompts = prompts.map_err(|failure| failure.at(&server.address.generate))?;
    let mut report = Report {
        version: env!("CARGO_PKG_VERSION"),
        url: shown(&server.address.generate),
        model: server.quote(&model),
        prompt_tokens: flags.prompts.is_none().then_some(flags.prompt_tokens),
        output_tokens: flags.output_tokens,
        fields: server.fields.clone().into_iter().filter(|(name, _)| name != "model").collect(),
        stages: Vec::new(),
        notes: Vec::new(),
    };
    let driver =
        Arc::new(Driver { server, prompts, output_tokens: flags.output_tokens, send_limit: flags.send_limit() });
    if let Some(path) = &flags.svg {
        // Found out now, and not after minutes of measuring.
        OpenOptions::new().create(true).append(true).open(path).map_err(unwritable(path))?;
    }
    allow_many_connections();
    if !json {
        print_line(table::heading(&report, loads[0]));
    }
    for &load in &loads {
        let (outcomes, time) = driver.run(load);
        let stage = Stage::new(load, &outcomes, time, flags.output_tokens);
        if !json {
            print_line(table::line(&stage));
        }
        let none_completed = stage.completed == 0;
        report.stages.push(stage);
        if none_completed {
            break;
        }
    }
    report.notes = notes::notes(&report, driver.prompts.have_repeated());
    if report.stages.len() < loads.len() {
        report.notes.push("The sweep stopped at a load at which no request completed.".into());
    }
    if json {
        print_line(json!(report));
    } else if !report.notes.is_empty() {
        print_line(format_args!("\n{}", report.notes.join("\n")));
    }
    let plotted = flags.svg.iter().try_for_each(|it| std::fs::write(it, plot::plot(&report)).map_err(unwritable(it)));
    LoadError::all(plotted.err().into_iter().chain(failures(&report.stages)))
}

/// An error for each cause of failure at each load.
fn failures(stages: &[Stage]) -> impl Iterator<Item = LoadError> {
    stages.iter().flat_map(|stage| {
        let (load, sent) = (stage.load.amount(), stage.completed + stage.failed);
        stage.failures.iter().map(move |it| {
            LoadError::new(
                format!("at a load of {load}, {} of {sent} requests failed: {}: {}", it.count, it.cause, it.example),
                "The figures leave those out. Lower the load, raise --timeout or the server's limits, or see its log.",
            )
        })
    })
}

fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> LoadError {
    move |error| LoadError::new(format!("cannot write {path:?}: {error}"), "Give --svg a file in a folder that exists.")
}

/// The usual soft limit is 1,024 files. If it stays, the requests past it fail with that reason.
fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
