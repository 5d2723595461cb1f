//! Builds a prompt from a record's fields.

use std::path::{Path, PathBuf};

use clap::Args;
use penstock_protocol::LoadError;
use penstock_records::{Record, quoted_list, same_name};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::images::ImageField;

const DEFAULT_KEYS: [&str; 5] = ["messages", "inputs", "prompt", "text", "input"];
/// Where a record names its recording. For a speech model they come before the other keys.
const FILE_KEYS: [&str; 4] = ["file", "file_name", "audio", "path"];

#[derive(Args)]
pub struct PromptFlags {
    /// The field that holds the text [default: the first of messages, inputs, prompt, text and input].
    #[arg(long, env)]
    pub input_key: Option<String>,
    /// Builds the text from fields, as in "summarize: {article}", in place of --input-key. {{ and }} are braces.
    #[arg(long)]
    pub template: Option<String>,
    /// Send each text as a user's message, through the model's chat template.
    #[arg(long)]
    pub chat: bool,
    /// A system message for each chat that has none. It implies --chat.
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// The field that holds an image's path or URL, or a list of them. A path starts from the input's folder. It implies
    /// --chat, and lets --template be one question for every record.
    #[arg(long, value_name = "KEY")]
    pub image_key: Option<String>,
}

pub enum Prompt {
    Text(String),
    Pair(String, String),
    Chat(Vec<Value>),
}

pub struct PromptBuilder {
    /// The keys that the flags name. If there are none, a record's text is under one of the default keys.
    pub named_keys: Vec<String>,
    /// A template's own text before, between and after those keys. One that names no field is a single text, and its
    /// key is the images'.
    template: Option<Vec<String>>,
    system: Option<String>,
    pub images: Option<ImageField>,
    /// Whether a text becomes a user's message.
    pub chats: bool,
    /// Whether the records are OpenAI's batch requests, which bring their own prompts.
    pub is_openai_batch: bool,
    /// Whether to trim a text, since spaces around a table's cell are only padding.
    pub trims: bool,
    /// Whether the records name recordings.
    pub names_files: bool,
    /// What their relative paths start from.
    pub folder: PathBuf,
    /// Why no model that reads text could answer any record, if that is so.
    pub lacks_text: Option<LoadError>,
}

impl PromptBuilder {
    pub fn new(flags: &PromptFlags, input: &Path) -> Result<Self, LoadError> {
        let unfit = |why| {
            let remedy = "Put each field's name in braces, as in \"summarize: {article}\". {{ and }} are braces.";
            LoadError::new(format!("--template {why}"), remedy)
        };
        let (keys, template) = flags.template.as_deref().map(parse_template).transpose().map_err(unfit)?.unzip();
        let keys = match keys {
            Some(keys) if keys.is_empty() => {
                Some(vec![flags.image_key.clone().ok_or("names no field").map_err(unfit)?])
            }
            keys => keys,
        };
        // Compose files often set a variable to nothing.
        let named_keys = keys.unwrap_or_else(|| Vec::from_iter(flags.input_key.clone().filter(|key| !key.is_empty())));
        let chats = flags.chat || flags.system.is_some() || flags.image_key.is_some();
        let images = flags.image_key.as_deref().map(|key| ImageField::new(key, input));
        Ok(Self {
            named_keys,
            template,
            system: flags.system.clone(),
            images,
            chats,
            is_openai_batch: false,
            trims: false,
            names_files: false,
            folder: input.parent().unwrap_or(Path::new("")).into(),
            lacks_text: None,
        })
    }

    /// Refuses flags that do not suit the records, once the input has been scanned. `truncation` is the flag that
    /// cuts texts, if one is given.
    pub fn check(&self, truncation: Option<&str>) -> Result<(), LoadError> {
        if self.chats && self.is_openai_batch {
            let cause =
                "--chat, --system and --image-key do not apply to OpenAI's requests, which bring their own messages";
            return Err(LoadError::new(cause, "Leave them out, and put a system message in each `body`."));
        }
        if let Some(flag) = truncation.filter(|_| self.chats || self.is_openai_batch) {
            return Err(LoadError::new(
                format!("--{flag} cannot cut a chat, or a request of OpenAI's"),
                "Leave it out.",
            ));
        }
        Ok(())
    }

    /// The keys to read from a record, given which it `has`. The error describes what the record lacks.
    pub fn keys_in(&self, has: impl Fn(&str) -> bool) -> Result<Vec<&str>, String> {
        if self.named_keys.is_empty() {
            let keys = || FILE_KEYS.into_iter().filter(|_| self.names_files).chain(DEFAULT_KEYS);
            let usual = keys().find(|key| has(key));
            return usual.map(|key| vec![key]).ok_or_else(|| format!("any of the keys {}", quoted_list(keys())));
        }
        match self.named_keys.iter().find(|key| !has(key)) {
            Some(key) => Err(format!("the key {}", quoted_list([key]))),
            None => Ok(self.named_keys.iter().map(String::as_str).collect()),
        }
    }

    /// Whether a record that `has` these keys would suit a speech model, although it has no text.
    pub fn may_name_file(&self, has: impl Fn(&str) -> bool) -> bool {
        self.named_keys.is_empty() && FILE_KEYS.into_iter().any(has)
    }

    /// A default key that is null gives way to one that is not.
    fn keys_of(&self, record: &Record) -> Result<Vec<&str>, String> {
        self.keys_in(|key| record.get(key).is_some_and(|value| value.get() != "null"))
            .or_else(|_| self.keys_in(|key| record.get(key).is_some()))
    }

    /// The size in bytes of the fields that the prompt is made of.
    pub fn length(&self, record: &Record) -> usize {
        let length = |keys: Vec<&str>| keys.iter().filter_map(|key| record.get(key)).map(|it| it.get().len()).sum();
        self.keys_of(record).map_or_else(|_| record.bytes(), length)
    }

    pub fn prompt(&self, record: &Record) -> Result<Prompt, String> {
        let keys = self.keys_of(record).map_err(|lacking| {
            format!("the record does not have {lacking}; it has {}", quoted_list(record.fields.iter().map(|it| &it.0)))
        })?;
        if let Some(key) = keys.iter().find(|key| record.has_duplicates(key)) {
            return Err(format!("the record has several fields named {}", quoted_list([key])));
        }
        let value = |key: &str| record.get(key).unwrap_or(RawValue::NULL);
        if let (None, Some(messages)) = (&self.template, messages(keys[0], value(keys[0]))) {
            return Ok(self.chat(messages));
        }
        let texts = keys.iter().map(|key| self.text(key, value(key))).collect::<Result<Vec<_>, _>>()?;
        if texts.iter().all(|text| text.trim().is_empty()) {
            return Err(format!("there is no text in {}", quoted_list(keys)));
        }
        let text = match &self.template {
            Some(words) => {
                texts.iter().zip(&words[1..]).fold(words[0].clone(), |all, (text, after)| all + text + after)
            }
            None => texts.concat(),
        };
        Ok(if self.chats { self.chat(vec![json!({"role": "user", "content": text})]) } else { Prompt::Text(text) })
    }

    /// As [`PromptBuilder::prompt`], for a classifier: a record with a `text_pair` is a pair, as in transformers'
    /// pipeline.
    pub fn prompt_or_pair(&self, record: &Record) -> Result<Prompt, String> {
        const PAIR: &str = "text_pair";
        let second = record.get(PAIR).filter(|it| !["null", "\"\""].contains(&it.get()));
        match (self.prompt(record)?, second.filter(|_| !self.named_keys.iter().any(|key| key == PAIR))) {
            (Prompt::Text(first), Some(second)) => Ok(Prompt::Pair(first, self.text(PAIR, second)?)),
            (prompt, _) => Ok(prompt),
        }
    }

    fn text(&self, key: &str, value: &RawValue) -> Result<String, String> {
        let fault = |what: &str| Err(format!("{} must be a text, and is {what}", quoted_list([key])));
        match value.get().as_bytes()[0] {
            b'"' => match serde_json::from_str::<String>(value.get()) {
                Ok(text) if self.trims => Ok(text.trim_matches(' ').into()),
                Ok(text) => Ok(text),
                Err(_) => fault("not valid Unicode: it has half of a surrogate pair"),
            },
            b'n' => fault("null"),
            b'[' | b'{' if self.template.is_some() => Ok(value.get().into()),
            b'[' => fault("a list"),
            b'{' => fault("an object"),
            _ => Ok(value.get().into()),
        }
    }

    fn chat(&self, mut messages: Vec<Value>) -> Prompt {
        let has_its_own = messages.iter().any(|it| it["role"] == "system" || it["role"] == "developer");
        if let Some(system) = self.system.as_ref().filter(|_| !has_its_own) {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        Prompt::Chat(messages)
    }
}

pub fn is_default_key(key: &str) -> bool {
    DEFAULT_KEYS.iter().any(|usual| same_name(usual, key))
}

/// A list of objects is a chat. A table holds one as JSON in a cell.
fn messages(key: &str, value: &RawValue) -> Option<Vec<Value>> {
    let cell = key.eq_ignore_ascii_case("messages").then(|| serde_json::from_str::<String>(value.get()).ok()).flatten();
    let list: Vec<Value> = serde_json::from_str(cell.as_deref().unwrap_or(value.get())).ok()?;
    list.first().is_some_and(Value::is_object).then_some(list)
}

/// The template's keys, and its own text before, between and after them.
fn parse_template(mut template: &str) -> Result<(Vec<String>, Vec<String>), &'static str> {
    let (mut keys, mut words) = (Vec::new(), vec![String::new()]);
    while let Some(at) = template.find(['{', '}']) {
        let (before, rest) = template.split_at(at);
        words[keys.len()] += before;
        if rest.starts_with("{{") || rest.starts_with("}}") {
            words[keys.len()] += &rest[..1];
            template = &rest[2..];
            continue;
        }
        let name = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = name.filter(|(name, _)| !name.contains('{')).ok_or("has a brace without its partner")?;
        if name.trim().is_empty() {
            return Err("has braces with no name in them");
        }
        keys.push(name.trim().to_owned());
        words.push(String::new());
        template = rest;
    }
    words[keys.len()] += template;
    Ok((keys, words))
}
