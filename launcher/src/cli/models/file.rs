//! `--models-file`: a list of models, each a mapping of flags to values. The flags' own parsers read the values.

use std::path::Path;

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use penstock_protocol::LoadError;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::cli::flags::{EngineFlags, Flags, ServedFlags};

const SHAPE: &str = "It has the key `models`, with a list of mappings such as `- model-id: t5-small`.";
/// The flags that `penstock batch` shares with the server, but that are the whole process's.
const OF_THE_PROCESS: [&str; 2] = ["json-output", "validation-workers"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    models: Vec<Map<String, Value>>,
}

/// One model's flags.
pub struct Entry {
    /// The file and the model, as an error names them.
    place: String,
    given: ArgMatches,
}

pub fn read(path: &str) -> Result<Vec<Entry>, LoadError> {
    let text = penstock_files::read_text(Path::new(path));
    let text = text.map_err(|error| LoadError::new(error.cause, "Check --models-file."))?;
    // A model may be called `no`, and a switch still takes `yes`.
    let options = serde_saphyr::options! { strict_booleans: true };
    let File { models } = serde_saphyr::from_str_with_options(&text, options)
        .map_err(|error| LoadError::new(format!("{path} is no list of models: {}", error.without_snippet()), SHAPE))?;
    if models.is_empty() {
        return Err(LoadError::new(format!("{path} lists no model"), SHAPE));
    }
    let flags = flags_of_a_model();
    models.into_iter().zip(1..).map(|(fields, number)| Entry::read(&flags, path, number, fields)).collect()
}

/// They have no defaults and no variables, so what is parsed is only what the file says. A switch takes a value, so
/// that a model can turn off what the command line turns on.
fn flags_of_a_model() -> Command {
    let command = Command::new("penstock").no_binary_name(true).disable_help_flag(true);
    let mut command =
        ServedFlags::augment_args_for_update(EngineFlags::augment_args_for_update(command)).mut_args(|flag| {
            let flag = flag.env(None).default_value(None);
            match flag.get_action() {
                ArgAction::SetTrue => flag.action(ArgAction::Set).num_args(1).value_parser(BoolishValueParser::new()),
                _ => flag,
            }
        });
    command.build();
    command
}

fn find<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let has_alias = |flag: &Arg| flag.get_all_aliases().is_some_and(|all| all.contains(&key));
    command.get_arguments().find(|flag| flag.get_long() == Some(key) || has_alias(flag))
}

impl Entry {
    fn read(flags: &Command, path: &str, number: usize, fields: Map<String, Value>) -> Result<Self, LoadError> {
        let id = ["model-id", "model_id"].iter().find_map(|key| fields.get(*key)?.as_str()).filter(|id| !id.is_empty());
        let place = format!("{path}, model {number}{}", id.map(|id| format!(" ({id})")).unwrap_or_default());
        let parse = |words: &[String]| flags.clone().try_get_matches_from(words);
        let mut words = Vec::new();
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let (name, at_fault) = (key.replace('_', "-"), |cause: &str| format!("{place}: `{key}` {cause}"));
            let Some(flag) = find(flags, &name).filter(|_| !OF_THE_PROCESS.contains(&name.as_str())) else {
                if find(&Flags::augment_args(Command::new("penstock")), &name).is_some() {
                    let remedy = format!("Give --{name} on the command line.");
                    return Err(LoadError::new(at_fault("is for the whole server, not for one model"), remedy));
                }
                let error = parse(&[format!("--{name}")]).err();
                let near = error.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg));
                let remedy = match near {
                    Some(near) => format!("Did you mean `{}`?", near.to_string().trim_start_matches('-')),
                    None => {
                        "The keys are `model-id` and the other flags of a model, without their first dashes.".into()
                    }
                };
                return Err(LoadError::new(at_fault("is not a flag"), remedy));
            };
            let own = spell(flag, &name, value);
            parse(&own)
                .map_err(|error| LoadError::new(at_fault(&complaint(&error)), "Correct it, or leave it out."))?;
            words.extend(own);
        }
        if id.is_none() {
            let remedy = "Give it a hub id, a folder, an archive or a GGUF file, as a text.";
            return Err(LoadError::new(format!("{place}: `model-id` is required"), remedy));
        }
        match parse(&words) {
            Ok(given) => Ok(Self { place, given }),
            Err(error) => Err(LoadError::new(format!("{place}: {}", first_lines(&error)), "Leave one of them out.")),
        }
    }

    pub fn sets(&self, id: &str) -> bool {
        self.given.contains_id(id)
    }

    /// Puts its flags over the shared ones.
    pub fn over(
        self,
        (mut engine, mut served): (EngineFlags, ServedFlags),
    ) -> Result<(EngineFlags, ServedFlags), LoadError> {
        let updated =
            engine.update_from_arg_matches(&self.given).and_then(|()| served.update_from_arg_matches(&self.given));
        updated.expect("the same flags have parsed it");
        let placed = |error: LoadError| LoadError { cause: format!("{}: {}", self.place, error.cause), ..error };
        engine.check().map_err(placed).map(|()| (engine, served))
    }
}

/// The words that give `flag` this value. A mapping is JSON, and a list is several values.
fn spell(flag: &Arg, name: &str, value: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match value {
        Value::Array(items) if items.is_empty() => Vec::new(),
        Value::Array(items) if flag.get_num_args().is_some_and(|count| count.max_values() > 1) => {
            [format!("--{name}")].into_iter().chain(items.iter().map(word)).collect()
        }
        Value::Array(items) => items.iter().map(|item| format!("--{name}={}", word(item))).collect(),
        value => vec![format!("--{name}={}", word(value))],
    }
}

/// What is wrong with one key's value, in words that go on from the key.
fn complaint(error: &clap::Error) -> String {
    let given = error.get(ContextKind::InvalidValue).map(|value| format!("{:.200}", value.to_string()));
    match (given, error.get(ContextKind::ValidValue), std::error::Error::source(error)) {
        _ if error.kind() == ErrorKind::ArgumentConflict => "takes one value, not a list".into(),
        (Some(given), _, Some(why)) => format!("cannot be {given:?}: {why}"),
        (Some(given), Some(valid), _) if !valid.to_string().is_empty() => {
            format!("cannot be {given:?}: it is one of {valid}")
        }
        _ => format!("is not valid: {}", first_lines(error)),
    }
}

/// Clap's message, without its advice on the command line.
fn first_lines(error: &clap::Error) -> String {
    let text = error.to_string();
    let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    message.split_whitespace().collect::<Vec<_>>().join(" ")
}
