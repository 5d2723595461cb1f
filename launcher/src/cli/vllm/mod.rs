//! `penstock serve MODEL`: the command line and the variables of `vllm serve`, translated to Penstock's own flags.

mod arguments;
mod flags;
mod values;
mod variables;

use clap::Command;
use tracing::info;

use self::arguments::{Arguments, Given, words_in_file};
use self::flags::Treatment;

/// Where vLLM's defaults differ from those of a plain `penstock`.
const DEFAULTS: [(&str, &str); 3] = [
    ("port", "8000"),
    // vLLM queues every request. This is as many as there may be connections.
    ("max_concurrent_requests", "4096"),
    // This holds a context of a million tokens. A parsed body can take dozens of times its size, so it is no larger.
    ("payload_limit", "16777216"),
];

/// Gives the subcommand's flags vLLM's defaults.
pub fn conventions(serve: Command) -> Command {
    // PORT is the image's 80, and vLLM does not read it.
    let serve = serve.mut_arg("port", |port| port.env(None));
    DEFAULTS.into_iter().fold(serve, |serve, (id, value)| serve.mut_arg(id, |flag| flag.default_value(value)))
}

#[derive(Default)]
pub struct Translation {
    /// Penstock's own flags, of which a later one overrides an earlier one.
    pub flags: Vec<String>,
    /// The flags that have another name here, each with that name.
    renamed: Vec<String>,
    harmless: Vec<String>,
    refusals: Vec<String>,
}

impl Translation {
    /// Translates the `words` after `serve`, or returns `None` if they are all Penstock's own. An error has every
    /// refusal, so that one attempt shows all that must change.
    pub fn of(
        words: Vec<String>,
        variables: impl IntoIterator<Item = (String, String)>,
        serve: &Command,
    ) -> Result<Option<Self>, String> {
        let mut arguments = Arguments::read(words.clone(), serve)?;
        if !arguments.is_vllms {
            return Ok(None);
        }
        if let Some(path) = arguments.take("--config") {
            // The file's words come first, and a list at their end must not swallow the model.
            let file_end = format!("--config={}", path.concat());
            arguments = Arguments::read([words_in_file(&path.concat())?, vec![file_end], words].concat(), serve)?;
            arguments.take("--config");
        }
        let flagged = arguments.take("--model").map(|values| values.concat());
        let model = match &arguments.models[..] {
            [] => flagged,
            [model] => Some(model.clone()),
            [first, ..] => {
                return Err(format!("`serve` takes one model, {first:?}, and another word belongs to no flag"));
            }
        };
        if model.is_some() && arguments.own.iter().any(|word| word.split('=').next() == Some("--model-id")) {
            return Err("`serve` takes one model, so leave out --model-id; --models-file can add others".into());
        }
        // Naming the model's own tokenizer changes nothing.
        let revision = arguments.given.iter().find(|it| it.flag.name == "--revision").map(|it| it.values.concat());
        for (name, own) in [("--tokenizer", &model), ("--tokenizer-revision", &revision)] {
            arguments.given.retain(|it| it.flag.name != name || it.values.first() != own.as_ref());
        }

        let mut translation = Self { flags: vec!["--vllm-defaults".into()], ..Self::default() };
        variables.into_iter().for_each(|(name, value)| translation.add_variable(&name, &value));
        translation.flags.extend(model.map(|model| format!("--model-id={model}")));
        arguments.given.into_iter().for_each(|given| translation.add(given));
        translation.flags.extend(arguments.own);
        if translation.refusals.is_empty() { Ok(Some(translation)) } else { Err(translation.refusals.join("\n")) }
    }

    fn add(&mut self, Given { flag, values }: Given) {
        let (name, value) = (flag.name, values.join(" "));
        // Both stand for an absent value in vLLM. A key that came out empty must not open the server, though.
        if ["", "None"].contains(&value.as_str()) && name != "--api-key" {
            return;
        }
        let converted = match flag.treatment {
            Treatment::As(own) if values.len() > 1 => Ok([vec![own.into()], values].concat()),
            Treatment::As(own) => Ok(vec![format!("{own}={value}")]),
            Treatment::Count(own) => values::count(&value).map(|count| vec![format!("{own}={count}")]),
            Treatment::When(state, own) => Ok(Vec::from_iter((value == state.to_string()).then(|| own.into()))),
            Treatment::Converted(convert) => convert(&value),
            Treatment::RefusedUnless(usual, why) if !usual.contains(&value.as_str()) => Err(why.into()),
            Treatment::RefusedUnless(..) | Treatment::Harmless => return self.harmless.push(name.into()),
        };
        match converted {
            // The value may be a secret, so only the flag is named.
            Err(why) => self.refusals.push(format!("{name} is not supported as it is given: {why}")),
            Ok(flags) => {
                let own = flags.first().and_then(|first| first.split('=').next());
                self.renamed.extend(own.filter(|&own| own != name).map(|own| format!("{name} is {own}")));
                self.flags.extend(flags);
            }
        }
    }

    /// Errors and the manual use Penstock's names, so the log tells which is which.
    pub fn log(&self) {
        if !self.renamed.is_empty() {
            info!("here {}", self.renamed.join(", "));
        }
        if !self.harmless.is_empty() {
            info!("these settings of vLLM are not needed, and change nothing: {}", self.harmless.join(", "));
        }
    }
}

#[cfg(test)]
mod tests;
