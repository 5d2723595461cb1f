//! Runs one record through the model, and turns the result into the fields of its row.

use std::sync::atomic::Ordering;

use penstock_protocol::LoadError;
use penstock_records::{Field, Record, field};
use penstock_router::api::openai::Endpoint;
use penstock_router::service::{
    Error, FinishReason, PoolingText, Rejection, SamplingParams, Seed, Service, Settings, SpeechOptions, Task,
};
use serde_json::Value;
use tracing::warn;

use super::client::{Client, record_error};
use super::generation::{Fields, Generation, flag_of, text_settings};
use super::openai;
use super::output::Answer;
use super::prompt::{Prompt, PromptBuilder};
use super::speech::{self, SPEECH_FIELDS, TEXT_FIELDS};

pub struct Processor {
    client: Client,
    pub prompts: PromptBuilder,
    generation: Generation,
    text_settings: Settings,
    speech: SpeechOptions,
    /// The names of the fields that it adds to a record, besides `error`.
    pub results: &'static [&'static str],
}

impl Processor {
    pub fn new(
        mut service: Service,
        mut prompts: PromptBuilder,
        generation: Generation,
        has_finish_reason: bool,
    ) -> Result<Self, LoadError> {
        prompts.names_files = matches!(service.task(), Task::Transcribe(_));
        prompts.lacks_text.take().filter(|_| !prompts.names_files).map_or(Ok(()), Err)?;
        let text_settings = generation.settings().map_err(|error| flag_error(&generation.fields, &error))?;
        let speech = speech::options(&generation.fields, text_settings.params.clone());
        let results: &[&str] = match service.task() {
            Task::Generate if has_finish_reason => &["generated_text", "finish_reason"],
            Task::Generate => &["generated_text"],
            Task::Classify(_) => &["label", "score"],
            Task::Embed(_) => &["embedding"],
            Task::Transcribe(_) => speech::results(speech.timestamps),
        };
        // Only generation reads the adapter from each record's settings.
        if !matches!(service.task(), Task::Generate) {
            let chosen = service.choosing(text_settings.params.adapter_id.as_deref());
            service = chosen.map_err(|error| flag_error(&generation.fields, &error))?;
        }
        service.waits_for_room = true;
        Ok(Self {
            client: Client { service, truncated_inputs: 0.into() },
            prompts,
            generation,
            text_settings,
            speech,
            results,
        })
    }

    /// Refuses the flags that this model would refuse for every record.
    pub async fn check_flags(&self) -> Result<(), LoadError> {
        let (service, fields) = (&self.client.service, &self.generation.fields);
        let unfit = |flag: &str, why: &str| Err(LoadError::new(format!("{flag} {why}"), "Leave it out."));
        if let (Some(_), Err(cause)) = (&self.prompts.images, &service.validator.images) {
            return unfit("--image-key", &format!("is for a model that reads images, and this one does not: {cause}"));
        }
        let first_of = |names: &[&str]| names.iter().find(|&&name| fields.contains_key(name)).map(|name| flag_of(name));
        if self.prompts.names_files {
            return match first_of(&TEXT_FIELDS).or(self.prompts.chats.then(|| "--chat".into())) {
                Some(flag) => unfit(&flag, "is for a model that reads text, and this one transcribes speech"),
                None => service.check_speech(&self.speech).map_err(|error| flag_error(fields, &error)),
            };
        }
        if let Some(flag) = first_of(&SPEECH_FIELDS) {
            return unfit(&flag, "is for a model that transcribes speech, and this one reads text");
        }
        if !service.task().generates() {
            let flags =
                fields.keys().filter(|&name| name != "truncation" && name != "adapter_id").map(|name| flag_of(name));
            let flag = flags.chain(self.prompts.chats.then(|| "--chat".into())).next();
            let why = "is for a model that generates, and this one has only an encoder or a pooler";
            return flag.map_or(Ok(()), |flag| unfit(&flag, why));
        }
        if self.prompts.chats && service.validator.template.is_absent() && !service.has_encoder() {
            return unfit("--chat (or --system)", "needs a chat template, and this model has none");
        }
        let probe = async |settings| self.client.start("a".into(), settings).await.map(drop);
        let Err(error) = probe(self.text_settings.clone()).await else { return Ok(()) };
        let is_about_a_flag = match &error {
            Error::Invalid { field, .. } => fields.contains_key(field),
            Error::TooLong { field, .. } => fields.contains_key(*field),
            _ => false,
        };
        let error = record_error(error)?;
        // The probe's own text may be at fault, as when a translator wants each text to begin with its language.
        if !is_about_a_flag && probe(text_settings(SamplingParams::default())).await.is_err() {
            return Ok(());
        }
        Err(flag_error(fields, &error))
    }

    /// A sentence-transformers model truncates texts without being asked to, so the user is told how many.
    pub fn report_truncation(&self) {
        if let count @ 1.. = self.client.truncated_inputs.load(Ordering::Relaxed) {
            warn!("{count} of the texts were too long for the model, which has read only a part of each");
        }
    }

    /// `index` counts the records before it. An `Err` is the server's failure, and must not be written as the record's.
    pub async fn answer(&self, record: Record, index: u64) -> Result<Answer, LoadError> {
        if self.prompts.is_openai_batch {
            return openai::answer(&self.client, &self.generation, record, index).await;
        }
        let prompt = match (&record.error, self.client.service.task()) {
            (Some(error), _) => Err(error.clone()),
            (None, Task::Classify(_)) => self.prompts.prompt_or_pair(&record),
            (None, _) => self.prompt_with_images(&record).await,
        };
        let why = match prompt {
            Ok(prompt) => match self.run(prompt, index).await {
                Ok(results) => return Ok(Answer { own: record.fields, results, failed: false }),
                // The record has its text under a key of its own.
                Err(error) => {
                    record_error(error)?.to_string().replace("`inputs`", "the text").replace("`input`", "the text")
                }
            },
            Err(why) => why,
        };
        let results = vec![field("error", &format!("line {}: {why}", record.line))];
        Ok(Answer { own: record.fields, results, failed: true })
    }

    async fn prompt_with_images(&self, record: &Record) -> Result<Prompt, String> {
        let mut prompt = self.prompts.prompt(record)?;
        if let (Prompt::Chat(messages), Some(field), Ok(reader)) =
            (&mut prompt, &self.prompts.images, &self.client.service.validator.images)
        {
            field.attach(record, messages, reader.file_limits.bytes).await?;
        }
        Ok(prompt)
    }

    async fn run(&self, prompt: Prompt, index: u64) -> Result<Vec<Field>, Error> {
        let (task, truncation) = (self.client.service.task(), self.generation.truncation_field());
        let text = match (prompt, task) {
            (Prompt::Text(text), Task::Generate) => {
                let mut settings = self.text_settings.clone();
                settings.params.seed = Some(Seed::Unsigned(self.generation.seed_for(index)));
                let output = self.client.start(text, settings).await?.output().await?;
                return Ok(self.generated(&output.text(), output.finish_reason() == Some(FinishReason::Length)));
            }
            (Prompt::Text(path), Task::Transcribe(_)) => {
                let mut options = self.speech.clone();
                let samples = options.params.do_sample == Some(true);
                options.params.seed = samples.then(|| Seed::Unsigned(self.generation.seed_for(index)));
                return speech::transcribe(&self.client.service, self.prompts.folder.join(path.trim()), options).await;
            }
            (Prompt::Chat(messages), Task::Generate) => return self.chat(messages, index).await,
            (Prompt::Chat(_), _) => return Err(rejected("this model reads texts, and the record has a chat".into())),
            (Prompt::Text(text), _) => PoolingText::Text(text),
            (Prompt::Pair(text, pair), _) => PoolingText::text_or_pair(text, pair),
        };
        let vector = self.client.pool(text, truncation.is_some()).await?;
        let Task::Classify(classifier) = task else { return Ok(vec![field("embedding", &vector)]) };
        // Of labels with equal scores, `min_by` takes the first, as /predict does.
        let best = classifier.labels.iter().zip(vector).min_by(|a, b| b.1.total_cmp(&a.1));
        best.map(|(label, score)| vec![field("label", label), field("score", &score)]).ok_or(Error::Incomplete)
    }

    async fn chat(&self, messages: Vec<Value>, index: u64) -> Result<Vec<Field>, Error> {
        if let Some(flag) = self.generation.truncation_field() {
            return Err(rejected(format!("--{flag} cannot cut a chat")));
        }
        let mut body = Fields::from_iter([("messages".into(), messages.into())]);
        openai::add_flags(&mut body, Endpoint::Chat, self.client.openai_samples_by_default(), &self.generation, index);
        let choice = &self.client.openai(Endpoint::Chat, body).await?["choices"][0];
        Ok(self
            .generated(choice["message"]["content"].as_str().unwrap_or_default(), choice["finish_reason"] == "length"))
    }

    fn generated(&self, text: &str, hit_length_limit: bool) -> Vec<Field> {
        let values = [text, if hit_length_limit { "length" } else { "stop" }];
        self.results.iter().zip(values).map(|(name, value)| field(name, value)).collect()
    }
}

/// Rewords an `error` about a request's `fields` in terms of the flags that set them.
fn flag_error(fields: &Fields, error: &Error) -> LoadError {
    let why = fields.keys().fold(error.to_string(), |why, name| why.replace(&format!("`{name}`"), &flag_of(name)));
    LoadError::new(why, "Change that flag, or leave it out.")
}

fn rejected(reason: String) -> Error {
    Error::Rejected { kind: Rejection::Malformed, reason }
}
