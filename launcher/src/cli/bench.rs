//! `penstock bench`: chooses between the local benchmark and `--url`, and opens the model for the first.
//!
//! The two modes' flags are kept apart here rather than by clap's conflicts, which take a variable for a flag. A
//! container that serves has `MODEL_ID` set.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use penstock_model::Machine;
use penstock_protocol::LoadError;
use penstock_tools::bench::url::{self, UrlFlags};
use penstock_tools::bench::{LocalFlags, local};
use penstock_tools::{Device, Host};

use crate::checked::{Checked, Need};
use crate::cli::flags::{DeviceFlags, LimitFlags, ModelFlags};
use crate::machine::device;

const COMMAND: &str = "bench";

#[derive(Args)]
pub struct BenchFlags {
    #[command(flatten)]
    local: LocalFlags,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten, next_help_heading = "Model")]
    model: ModelFlags,
    #[command(flatten, next_help_heading = "A server under load")]
    server: UrlFlags,
}

pub fn run(flags: &BenchFlags, host: Host) -> Result<(), LoadError> {
    if let Some(url) = &flags.server.url {
        return url::run(url, &flags.server, flags.json);
    }
    let device = device::choose_one(&flags.device)?;
    if flags.local.profile && !matches!(device, Device::Cuda) {
        return Err(LoadError::new("--profile times a GPU's kernels, and the device is the CPU", "Leave it out."));
    }
    match (flags.local.shape, flags.model.model_id.as_deref()) {
        (Some(shape), _) => {
            flags.model.check_quantize(None)?;
            let model =
                shape.model_with(flags.local.layers, flags.model.precision())?.quantized(flags.model.quantization()?);
            let model = model.with_kv_cache(flags.model.kv_cache_dtype()?);
            local::run(&flags.local, flags.json, device, host, &shape.name_with(flags.local.layers), model)
        }
        (None, None | Some("")) => Err(LoadError::new(
            "no model is named",
            "Give --model-id a hub id, a folder or a file, or give --shape a name such as llama-3-8b. To \
             measure a running server, give --url.",
        )),
        (None, Some(_)) => {
            // Memory is weighed later, for each size by itself.
            let machine = Machine { memory: usize::MAX, shards: 1, on_gpu: false };
            // An unpacked archive lasts as long as its source.
            let Checked { id, model, source: _source, .. } =
                Checked::read(&flags.model, &default_limits(), Need::Values, machine)?;
            if model.output().is_some() {
                let cause = format!("{id} has only an encoder, and `bench` measures the generation of text");
                return Err(LoadError::new(cause, "Serve it, and time its requests with any HTTP load tool."));
            }
            local::run(&flags.local, flags.json, device, host, &id, model)
        }
    }
}

/// The limits that a server has when no flag is given.
fn default_limits() -> LimitFlags {
    let matches = LimitFlags::augment_args(Command::new("penstock")).get_matches_from(["penstock"]);
    LimitFlags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// With `--url`, the variables of serving are not even parsed, so that no value of theirs can be an error.
pub fn without_unused_variables(penstock: Command) -> Command {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let is_url = |word: &String| word.split('=').next() == Some("--url");
    if words.first().is_none_or(|first| first != COMMAND) || !words.iter().any(is_url) {
        return penstock;
    }
    let forget = |flag: Arg| match flag.get_id().as_str() {
        "api_key" | "json_output" => flag,
        _ => flag.env(None),
    };
    penstock.mut_args(forget).mut_subcommand(COMMAND, |bench| bench.mut_args(forget))
}

/// Why the command line is refused, if it has a flag that the chosen benchmark would ignore.
pub fn misplaced_flag(penstock: &ArgMatches) -> Option<String> {
    let matches = penstock.subcommand_matches(COMMAND)?;
    let (all, of_url) =
        (BenchFlags::augment_args(Command::new(COMMAND)), UrlFlags::augment_args(Command::new(COMMAND)));
    let has_url = matches.contains_id("url");
    let is_typed = |flag: &&Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let is_misplaced = |flag: &&Arg| flag.get_id() != "json" && of_url.get_arguments().any(|it| it == *flag) != has_url;
    let name = all.get_arguments().filter(is_typed).find(is_misplaced)?.get_long()?;
    Some(match (has_url, name) {
        (false, _) => format!("--{name} needs --url, the address of the server to measure"),
        (true, "model-id") => "--model-id cannot be used with --url: name the server's model with --model".into(),
        (true, _) => format!("--{name} cannot be used with --url: it belongs to the local benchmark, so leave it out"),
    })
}
