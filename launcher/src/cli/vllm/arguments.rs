//! Reads a command line as vLLM's parser does: with underscores for dashes, abbreviations, `--no-` before a switch,
//! dots into a flag's JSON, and a YAML file of more flags.

use std::iter::Peekable;

use clap::{Arg, Command};
use serde_json::{Map, Value, json};

use super::flags::{self, Flag, Takes};

/// One of vLLM's flags, with its values. A switch has `true` or `false`.
pub struct Given {
    pub flag: Flag,
    pub values: Vec<String>,
}

#[derive(Default)]
pub struct Arguments {
    /// The words that belong to no flag.
    pub models: Vec<String>,
    /// Each flag is here once, with its last value.
    pub given: Vec<Given>,
    /// Penstock's own flags and their values, and any flag that neither server has, for clap to read or refuse.
    pub own: Vec<String>,
    /// Whether anything is spelled as only vLLM would take it.
    pub is_vllms: bool,
}

impl Arguments {
    /// `serve` has Penstock's own flags.
    pub fn read(words: Vec<String>, serve: &Command) -> Result<Self, String> {
        let (mut arguments, mut words) = (Self::default(), words.into_iter().peekable());
        while let Some(word) = words.next() {
            if !is_flag(&word) {
                arguments.is_vllms = true;
                arguments.models.push(word);
                continue;
            }
            let (name, path, attached) = split(&word);
            let own = own_flag(serve, &word);
            let Some((flag, is_on)) =
                flags::named(&name).or_else(|| flags::abbreviated(&name).filter(|_| own.is_none()))
            else {
                // An unknown flag keeps what follows it, which would otherwise be taken for a model.
                let most = own.map_or(usize::MAX, |own| own.get_num_args().map_or(0, |range| range.max_values()));
                let has_value = attached.is_some() || !word.starts_with("--") && word.len() > 2;
                arguments.own.push(word);
                arguments.own.extend(values(&mut words, if has_value { 0 } else { most }));
                continue;
            };
            arguments.is_vllms |= own.is_none();
            let values = match (flag.takes, attached) {
                (Takes::Nothing, Some(_)) => return Err(format!("{name} takes no value")),
                (Takes::Nothing, None) => vec![is_on.to_string()],
                (_, Some(value)) => vec![value],
                (Takes::One | Takes::Optional, None) => values(&mut words, 1),
                (Takes::Several, None) => values(&mut words, usize::MAX),
            };
            if values.is_empty() && flag.takes != Takes::Optional {
                return Err(format!("{name} needs a value"));
            }
            arguments.set(flag, path.as_deref(), values)?;
        }
        Ok(arguments)
    }

    /// With a `path`, the value is one field of the flag's JSON.
    fn set(&mut self, flag: Flag, path: Option<&str>, mut values: Vec<String>) -> Result<(), String> {
        let earlier = self.take(flag.name);
        if let Some(path) = path {
            let mut object = earlier.and_then(|it| serde_json::from_str(&it.concat()).ok()).unwrap_or(Value::Null);
            let field = path.split('.').try_fold(&mut object, |object, key| match object {
                Value::Null | Value::Object(_) => Ok(&mut object[key]),
                _ => Err(format!("{}.{path} is inside a value that is no JSON object", flag.name)),
            })?;
            let value = values.concat();
            *field = serde_json::from_str(&value).unwrap_or(value.into());
            values = vec![object.to_string()];
        }
        self.given.push(Given { flag, values });
        Ok(())
    }

    /// Takes out the values of the flag with this name.
    pub fn take(&mut self, name: &str) -> Option<Vec<String>> {
        let index = self.given.iter().position(|given| given.flag.name == name)?;
        Some(self.given.remove(index).values)
    }
}

/// A negative number and a text with a space are values, as in Python's argparse.
fn is_flag(word: &str) -> bool {
    let name = word.split('=').next().unwrap_or(word);
    word.len() > 1 && word.starts_with('-') && word.parse::<f64>().is_err() && !name.contains(' ')
}

fn values(words: &mut Peekable<impl Iterator<Item = String>>, most: usize) -> Vec<String> {
    std::iter::from_fn(|| words.next_if(|word| !is_flag(word))).take(most).collect()
}

/// Splits `--name.path=value`.
fn split(word: &str) -> (String, Option<String>, Option<String>) {
    if let Some(level) = word.strip_prefix("-O").filter(|level| level.parse::<u8>().is_ok()) {
        return ("-O".into(), None, Some(level.into()));
    }
    let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value.into())));
    let (name, path) = name.split_once('.').map_or((name, None), |(name, path)| (name, Some(path.into())));
    (name.replace('_', "-"), path, value)
}

fn own_flag<'a>(serve: &'a Command, word: &str) -> Option<&'a Arg> {
    serve.get_arguments().find(|own| match word.strip_prefix("--").and_then(|long| long.split('=').next()) {
        Some(long) => own.get_long() == Some(long) || own.get_all_aliases().is_some_and(|all| all.contains(&long)),
        // Clap reads `-p8080` as a flag and its value, while vLLM's short names are all letters.
        None => own.get_short() == word.chars().nth(1) && !word.chars().skip(2).any(char::is_alphabetic),
    })
}

/// The command line that the YAML file of `--config` stands for.
pub fn words_in_file(path: &str) -> Result<Vec<String>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| format!("--config {path:?} cannot be read: {error}"))?;
    let fields: Option<Map<String, Value>> = serde_saphyr::from_str(&text).map_err(|error| {
        // The lines around the fault may hold a key, so they are not quoted.
        format!("--config {path:?} must be a YAML mapping of flags to values: {}", error.without_snippet())
    })?;
    let word = |value: Value| if let Value::String(text) = value { text } else { value.to_string() };
    let mut words = Vec::new();
    for (name, value) in fields.unwrap_or_default() {
        let flag = format!("--{}", name.replace('_', "-"));
        let takes = flags::named(&flag).map(|(flag, _)| flag.takes);
        match value {
            // A key that a template left blank is refused later, and must not open the server.
            _ if flag.starts_with("--api-key") && (value.is_null() || value == json!([])) => {
                words.push(format!("{flag}="))
            }
            Value::Bool(false) if takes == Some(Takes::Nothing) => words.push(flags::opposite(&flag)),
            Value::Null | Value::Bool(false) => {}
            Value::Bool(true) => words.push(flag),
            Value::Array(items) if takes != Some(Takes::One) => {
                words.extend((!items.is_empty()).then_some(flag).into_iter().chain(items.into_iter().map(word)));
            }
            value => words.push(format!("{flag}={}", word(value))),
        }
    }
    Ok(words)
}
