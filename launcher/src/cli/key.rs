//! `penstock key`: makes an API key, and adds its entry to the file of keys.

use std::io::Write;
use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, value_parser};
use penstock_protocol::LoadError;
use penstock_router::keys::{KeySettings, MOST_WEIGHT, add_key};
use tracing::info;

// The settings read no variables, since the server's MAX_CONCURRENT_REQUESTS is not meant for a key.
#[derive(Args)]
pub struct KeyFlags {
    /// What logs and metrics call the key.
    name: String,
    /// The file to add it to, which is made if it is not there.
    #[arg(long, env, value_name = "FILE")]
    api_keys_file: PathBuf,
    /// Its share of a busy server, beside other keys' weights [default: 1].
    #[arg(long, value_parser = value_parser!(u16).range(1..=i64::from(MOST_WEIGHT)))]
    weight: Option<u16>,
    /// The most HTTP requests that it may have open [default: no limit, here and below].
    #[arg(long, value_name = "COUNT")]
    max_concurrent_requests: Option<NonZeroU64>,
    /// The HTTP requests that it may send in a minute.
    #[arg(long, value_name = "COUNT")]
    requests_per_minute: Option<NonZeroU64>,
    /// The input and output tokens that it may use in a minute.
    #[arg(long, value_name = "COUNT")]
    tokens_per_minute: Option<NonZeroU64>,
    /// The models and adapters that it may use, with commas between them. `team-*` is all that begin so [default: all].
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    models: Option<Vec<String>>,
    /// Keys with the same cache share their cached prefixes [default: the key's name].
    #[arg(long, value_name = "NAME")]
    cache: Option<String>,
}

pub fn run(flags: KeyFlags) -> Result<ExitCode, LoadError> {
    let settings = KeySettings {
        weight: flags.weight.and_then(NonZeroU16::new),
        max_concurrent_requests: flags.max_concurrent_requests,
        requests_per_minute: flags.requests_per_minute,
        tokens_per_minute: flags.tokens_per_minute,
        models: flags.models.map(|names| names.iter().map(|name| name.trim().into()).collect()),
        cache: flags.cache,
    };
    let (name, file) = (&flags.name, flags.api_keys_file.display());
    let key = add_key(&flags.api_keys_file, name, &settings)?;
    writeln!(std::io::stdout(), "{key}").map_err(|error| {
        LoadError::new(format!("cannot print the key: {error}"), format!("Remove `{name}` from {file}, and try again."))
    })?;
    info!("added `{name}` to {file}, which has only the key's hash, so the key cannot be shown again");
    Ok(ExitCode::SUCCESS)
}
