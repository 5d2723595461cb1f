//! The command line: every subcommand and its flags.

pub mod batch;
pub mod bench;
pub mod flags;
pub mod health;
pub mod key;
pub mod models;
pub mod vllm;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use penstock_tools::selftest::SelftestFlags;
use penstock_tools::trial::TrialFlags;

use self::batch::BatchFlags;
use self::bench::BenchFlags;
use self::flags::{DeviceFlags, Flags, LimitFlags, ModelFlags};
use self::health::HealthFlags;
use self::key::KeyFlags;
use self::vllm::Translation;
use crate::serve::sagemaker;

const EXAMPLES: &str = "Only --model-id is needed:\n  \
    penstock --model-id google/flan-t5-small\n  \
    penstock --model-id ./my-checkpoint --port 8080 --quantize int8";
const SERVE_USAGE: &str = "penstock serve MODEL [FLAGS OF VLLM] [OPTIONS]\n       penstock serve [OPTIONS]";
const SERVE_HELP: &str = "The flags of `vllm serve`, such as --host, --max-model-len and --tensor-parallel-size, are \
    taken beside these. With any of them, or with a MODEL, the port is 8000. docs/from-vllm.md lists them.";

/// Serves models over TGI's, OpenAI's, Anthropic's, SageMaker's and Triton's HTTP APIs.
#[derive(Parser)]
#[command(name = "penstock", version, args_override_self = true, args_conflicts_with_subcommands = true)]
#[command(help_template = "{about}\n\n{usage-heading} {usage}{after-help}\n\n{all-args}", after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub flags: Flags,
    /// What `serve` made of a command line that was written for vLLM.
    #[arg(skip)]
    pub from_vllm: Option<Translation>,
    /// What was said of the server's flags, from which each model's are made.
    #[arg(skip)]
    pub given: ArgMatches,
}

impl Cli {
    /// Parses the command line and the variables, or ends the process with the reason.
    pub fn read() -> Self {
        let (mut words, from_vllm) = (Vec::from_iter(std::env::args_os()), Self::translate());
        if let Some(translation) = &from_vllm {
            words.splice(2.., translation.flags.iter().map(OsString::from));
        }
        let conventions = if from_vllm.is_some() { vllm::conventions } else { sagemaker::conventions };
        let serve = |serve| models::repeatable(conventions(serve));
        let command = models::repeatable(Self::command()).mut_subcommand(sagemaker::COMMAND, serve);
        let matches = bench::without_unused_variables(command).get_matches_from(words);
        if let Some(reason) = bench::misplaced_flag(&matches) {
            clap::Error::raw(ErrorKind::ArgumentConflict, reason + "\n").exit();
        }
        let given = matches.subcommand_matches(sagemaker::COMMAND).unwrap_or(&matches).clone();
        Self { from_vllm, given, ..Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) }
    }

    /// Translates the command line if it is `serve` with vLLM's arguments, or ends the process with what is refused.
    fn translate() -> Option<Translation> {
        let mut words = std::env::args_os().skip(1).map(|word| word.into_string().ok());
        words.next()?.filter(|first| first == sagemaker::COMMAND)?;
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Translation::of(words.collect::<Option<_>>()?, variables, &Self::serve_flags())
            .unwrap_or_else(|reason| clap::Error::raw(ErrorKind::InvalidValue, reason + "\n").exit())
    }

    fn serve_flags() -> clap::Command {
        let mut serve = Flags::augment_args(clap::Command::new(sagemaker::COMMAND));
        serve.build();
        serve
    }

    /// The environment variables that the server reads as flags.
    pub fn flag_variables() -> Vec<OsString> {
        Self::command().get_arguments().filter_map(clap::Arg::get_env).map(OsString::from).collect()
    }

    pub fn logs_json(&self) -> bool {
        match &self.command {
            Some(Command::Batch(flags)) => flags.engine.json_output,
            Some(Command::Serve(flags)) => flags.engine.json_output,
            _ => self.flags.engine.json_output,
        }
    }

    pub fn print_completions(shell: Shell) -> ExitCode {
        // The generator panics if it cannot write, as when a pipe is closed early.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "penstock", &mut script);
        std::io::stdout().write_all(&script).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Answer each record of a file, with no port opened. Run again, it resumes.
    Batch(Box<BatchFlags>),
    /// Serve a MODEL as `vllm serve` does, with its flags. Without one, serve as SageMaker expects: on port 8080, with
    /// its variables, and the model in /opt/ml/model or HF_MODEL_ID.
    #[command(override_usage = SERVE_USAGE, after_help = SERVE_HELP)]
    Serve(Box<Flags>),
    /// Say how a model would load and what memory it would need, or why it cannot.
    Inspect(Box<InspectFlags>),
    /// Check this machine's device against the reference, from single operations up to tiny models.
    Selftest {
        #[command(flatten)]
        device: DeviceFlags,
        #[command(flatten)]
        flags: SelftestFlags,
    },
    /// Measure prefill and decode, as shares of the device's GEMM rate and bandwidth; or, with --url, any
    /// OpenAI-style server under load.
    Bench(Box<BenchFlags>),
    /// Try a GPU in three commands of under ten minutes: is it right, does it serve, and how fast.
    Trial(TrialFlags),
    /// Make an API key, print it, and add its entry to the file of keys.
    Key(KeyFlags),
    /// Ask the server on this machine whether it is ready, as a container's health check does.
    Health(HealthFlags),
    /// Print the completions for a shell, as in `source <(penstock completions bash)`.
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct InspectFlags {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Print one JSON object.
    #[arg(long)]
    pub json: bool,
    #[command(flatten, next_help_heading = "Limits")]
    pub limits: LimitFlags,
}
