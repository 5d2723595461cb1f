//! Asks the model about one record, by the route that suits the model and the record.

use std::collections::HashMap;

use penstock_protocol::LoadError;
use penstock_records::{Field, Record, field};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tracing::warn;

use super::client::{Client, Reply, Task, failure};
use super::generation::{Fields, Generation, flag_of};
use super::openai;
use super::output::Answer;
use super::prompt::{Prompt, PromptBuilder};

pub struct Asker {
    client: Client,
    pub prompts: PromptBuilder,
    generation: Generation,
    has_finish_reason: bool,
}

/// A reply's values stay as the server wrote them.
type Object = HashMap<String, Box<RawValue>>;

impl Asker {
    /// Refuses the flags that this model would refuse for every record.
    pub async fn new(
        client: Client,
        prompts: PromptBuilder,
        generation: Generation,
        has_finish_reason: bool,
    ) -> Result<Self, LoadError> {
        let asker = Self { client, prompts, generation, has_finish_reason };
        let (info, fields) = (&asker.client.info, &asker.generation.fields);
        let unfit = |flag: &str, why: &str| Err(LoadError::new(format!("{flag} {why}"), "Leave it out."));
        if info.task != Task::TextGeneration {
            let flags = fields.keys().filter(|&name| name != "truncation").map(|name| flag_of(name));
            return match flags.chain(asker.prompts.chats.then(|| "--chat".into())).next() {
                Some(flag) => unfit(&flag, "is for a model that generates, and this one has only an encoder"),
                None => Ok(asker),
            };
        }
        if asker.prompts.chats && !info.has_chat_template && !info.is_encoder_decoder {
            return unfit("--chat (or --system)", "needs a chat template, and this model has none");
        }
        // A refusal that names no flag is this text's own, as when a translator wants each to begin with its language.
        let trial = asker.client.refusal_of_stream("/generate_stream", &asker.text_request("a".into(), 0)).await?;
        let as_flags = |why: String, name: &String| why.replace(&format!("`{name}`"), &flag_of(name));
        match trial.and_then(|why| Some(fields.keys().fold(why.clone(), as_flags)).filter(|named| *named != why)) {
            Some(why) => Err(LoadError::new(why, "Change that flag, or leave it out.")),
            None => Ok(asker),
        }
    }

    /// The names of the fields that it adds to a record, beside `error`.
    pub fn results(&self) -> &'static [&'static str] {
        match self.client.info.task {
            Task::TextGeneration if self.has_finish_reason => &["generated_text", "finish_reason"],
            Task::TextGeneration => &["generated_text"],
            Task::TextClassification => &["label", "score"],
            Task::FeatureExtraction => &["embedding"],
        }
    }

    /// A sentence-transformers model cuts texts without being asked to.
    pub fn report_cuts(&self) {
        if let count @ 1.. = self.client.cut_texts() {
            warn!("{count} of the texts were too long for the model, which has read only a part of each");
        }
    }

    /// `index` counts the records before it. An error is the server's own, and must not be written as the record's.
    pub async fn answer(&self, record: Record, index: u64) -> Result<Answer, LoadError> {
        if self.prompts.is_openai_batch {
            return openai::answer(&self.client, &self.generation, record, index).await;
        }
        let prompt = match (&record.error, self.client.info.task) {
            (Some(fault), _) => Err(fault.clone()),
            (None, Task::TextClassification) => self.prompts.prompt_or_pair(&record),
            (None, _) => self.prompts.prompt(&record),
        };
        let results = match prompt {
            Ok(prompt) => self.ask(prompt, index).await?,
            Err(fault) => Err(fault),
        };
        let failed = results.is_err();
        let results = results.unwrap_or_else(|why| vec![field("error", &format!("line {}: {why}", record.line))]);
        Ok(Answer { own: record.fields, results, failed })
    }

    async fn ask(&self, prompt: Prompt, index: u64) -> Result<Result<Vec<Field>, String>, LoadError> {
        let (task, cut) = (self.client.info.task, self.generation.truncation_field());
        let (route, body) = match (task, prompt, cut) {
            (Task::TextGeneration, Prompt::Text(text), _) => ("/generate", self.text_request(text, index)),
            (Task::TextGeneration, Prompt::Chat(messages), None) => {
                let mut body = Fields::from_iter([("messages".into(), messages.into())]);
                openai::add_flags(&mut body, openai::CHAT, &self.client.info, &self.generation, index);
                (openai::CHAT, body.into())
            }
            (Task::TextGeneration, Prompt::Chat(_), Some(cut)) => return Ok(Err(format!("--{cut} cannot cut a chat"))),
            (_, Prompt::Chat(_), _) => return Ok(Err("this model reads texts, and the record has a chat".into())),
            (Task::TextClassification, Prompt::Text(text), _) => {
                ("/predict", json!({"inputs": text, "parameters": self.generation.fields}))
            }
            (_, Prompt::Pair(text, pair), _) => {
                let inputs = json!([{"text": text, "text_pair": pair}]);
                ("/predict", json!({"inputs": inputs, "parameters": self.generation.fields}))
            }
            (Task::FeatureExtraction, Prompt::Text(text), _) => {
                ("/v1/embeddings", json!({"input": text, "truncate": cut.map(|_| true)}))
            }
        };
        let reply = self.client.post(route, &body).await?;
        if let Some(why) = reply.refusal() {
            return Ok(Err(why.replace("`inputs`", "the text").replace("`input`", "the text")));
        }
        Ok(Ok(match task {
            Task::TextGeneration => {
                let reply: Value = reply.parse()?;
                let values = [text_of(&reply), finish_reason(&reply)];
                self.results().iter().zip(values).map(|(name, value)| field(name, value)).collect()
            }
            Task::TextClassification | Task::FeatureExtraction => self.values_of(&reply)?,
        }))
    }

    fn text_request(&self, text: String, index: u64) -> Value {
        let mut parameters = self.generation.fields.clone();
        // A share of 0 keeps only the likeliest token, and TGI's routes refuse it.
        for name in ["top_p", "typical_p"] {
            parameters
                .get_mut(name)
                .into_iter()
                .for_each(|share| *share = share.as_f64().map(|it| it.max(1e-30)).into());
        }
        parameters.insert("include_stop_str_in_output".into(), false.into());
        parameters.insert("seed".into(), self.generation.seed_for(index).into());
        parameters.insert("details".into(), true.into());
        json!({"inputs": text, "parameters": parameters})
    }

    /// From a list of one object, which OpenAI's form has under `data`.
    fn values_of(&self, reply: &Reply) -> Result<Vec<Field>, LoadError> {
        let mut list: Vec<Object> = match reply.parse::<Object>().ok().and_then(|mut it| it.remove("data")) {
            Some(data) => serde_json::from_str(data.get()).map_err(failure)?,
            None => reply.parse()?,
        };
        let take = |name: &&str| list.first_mut()?.remove_entry(*name);
        self.results().iter().map(take).collect::<Option<_>>().ok_or_else(|| failure("its reply is incomplete"))
    }
}

fn text_of(reply: &Value) -> &str {
    reply.get("generated_text").unwrap_or(&reply["choices"][0]["message"]["content"]).as_str().unwrap_or_default()
}

/// In OpenAI's words, for a text as for a chat.
fn finish_reason(reply: &Value) -> &'static str {
    let reason = reply.pointer("/details/finish_reason").unwrap_or(&reply["choices"][0]["finish_reason"]);
    if reason == "length" { "length" } else { "stop" }
}
