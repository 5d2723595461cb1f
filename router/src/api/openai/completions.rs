//! `/v1/completions`.

use std::collections::HashMap;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::Map;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::extras::{ChoiceExtras, ExtrasWriter, PromptExtras};
use super::logprobs::{LogprobWriter, by_id, written};
use super::options::{OWN_FIELDS, Options};
use super::reply::{ChunkHeader, OpenAiFinishReason, Reply, Usage, stream_reply};
use crate::api::routing::{Models, Purpose};
use crate::budget::costs::detokenizing;
use crate::error::{Error, refuse, require};
use crate::http::{Answered, Body, Timing};
use crate::service::{Delta, Generation, Input, SamplingParams, Service};

/// Logprobs in a reply for each token of a prompt. Every choice repeats them, which could come to gigabytes.
const MOST_ECHOED: usize = 64;
/// The `max_tokens` that vLLM, like OpenAI, gives a request without one.
const VLLM_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
pub(crate) struct CompletionBody {
    #[serde(flatten)]
    own: CompletionOptions,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    params: SamplingParams,
}

#[derive(Deserialize, ToSchema)]
struct CompletionOptions {
    prompt: Prompt,
    /// How many of the likeliest tokens to report beside each chosen one.
    logprobs: Option<usize>,
    /// Start the text with the prompt. An encoder-decoder never does.
    echo: Option<bool>,
    /// Generate this many, and return the `n` with the highest mean logprob.
    best_of: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompt {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

impl Prompt {
    fn into_inputs(self) -> Vec<Input> {
        match self {
            Prompt::Text(text) => vec![Input::Text(text)],
            Prompt::Texts(texts) => texts.into_iter().map(Input::Text).collect(),
            Prompt::Tokens(tokens) => vec![Input::Tokens(tokens)],
            Prompt::TokenLists(lists) => lists.into_iter().map(Input::Tokens).collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<OpenAiFinishReason>,
    #[serde(flatten)]
    extras: ChoiceExtras,
    #[serde(flatten)]
    prompt: PromptExtras,
}

#[derive(Default, Serialize, ToSchema)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<Box<RawValue>>>,
    /// In characters, from the start of the choice's text.
    text_offset: Vec<usize>,
}

/// Continue one or more prompts.
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionBody, responses(
    (status = 200, description = "The choices, or with `stream` an event for each token and then `[DONE]`", content(
        (Reply<CompletionChoice> = "application/json"),
        (Reply<CompletionChoice> = "text/event-stream"),
    )),
))]
pub(crate) async fn completions(models: Models, body: Body) -> Result<Answered<Reply<CompletionChoice>>, Error> {
    answer(models.route_body(&body, Purpose::Generate).await?, body).await
}

pub(crate) async fn answer(service: Service, body: Body) -> Result<Answered<Reply<CompletionChoice>>, Error> {
    let CompletionBody { own, options, params } = CompletionBody {
        own: body.parse()?,
        options: body.parse()?,
        params: body.params(&[OWN_FIELDS, &["best_of", "echo"]].concat())?,
    };
    drop(body);
    let extras = options.extras_writer(&service, &params)?;
    let (inputs, echoes) = (own.prompt.into_inputs(), own.echo == Some(true) && !service.has_encoder());
    let characters = inputs.iter().map(|input| if let Input::Text(text) = input { text.chars().count() } else { 0 });
    let timing = Timing::start(&service, characters.sum());

    let mut settings = options.settings(params, "prompt", "logprobs", own.logprobs)?;
    settings.rules.least_length = 0;
    // An encoder-decoder's output ends by itself, and that default would cut a translation in mid-sentence.
    let is_short_by_default = service.follows_vllm && !service.has_encoder();
    settings.max_new_tokens = settings.max_new_tokens.or(is_short_by_default.then_some(VLLM_MAX_TOKENS));
    let kept = settings.choices;
    require("best_of", own.best_of, kept.., "at least `n`")?;
    if let Some(count) = own.best_of.filter(|&count| count > kept && kept > 0) {
        refuse("best_of", options.streams().then_some(count), "equal to `n` in a stream")?;
        (settings.choices, settings.rules.choices_field) = (count, "best_of");
        // The winner must not depend on whether its logprobs are asked for.
        settings.logprobs_before_cuts = true;
    }
    let echoed_top = own.logprobs.filter(|_| echoes);
    settings.score_prompt |= echoed_top.is_some();
    for (field, top, when) in [("logprobs", echoed_top, " with `echo`"), ("prompt_logprobs", extras.prompt_top, "")] {
        let listed = top.filter(|_| kept > 1).map(|top| (kept as usize).saturating_mul(top.saturating_add(1)));
        let rule = format_args!("such that `n` × (`{field}` + 1) is at most {MOST_ECHOED}{when}");
        require("n", listed, ..=MOST_ECHOED, rule)?;
    }
    let echo = |input: &Input| match input {
        Input::Text(text) if echoes => Echo::Text(text.clone()),
        Input::Tokens(tokens) if echoes => Echo::Tokens(tokens.clone()),
        _ => Echo::Text(String::new()),
    };
    let echoes = inputs.iter().map(echo).collect();
    let mut generations = service.generate(inputs, settings).await?;
    let echoes = Echo::texts(echoes, &service).await?;
    generations.iter_mut().zip(&echoes).try_for_each(|(generation, echo)| generation.repeat(echo, kept as usize))?;
    let logprobs = own.logprobs.map(|top| options.logprob_writer(&service, top));
    let mut writer = Writer {
        echoes,
        scores_echo: echoed_top.is_some(),
        logprobs,
        extras,
        choices: kept as usize,
        offsets: HashMap::new(),
    };

    let header = ChunkHeader::new("cmpl", "text_completion", &service.names[0]);
    if options.streams() {
        return Ok(stream_reply(
            header,
            &timing,
            options.streams_usage(),
            generations,
            move |input, generation, delta| {
                (writer.write(input, delta.choice as usize, generation, &[delta]), PromptExtras::default())
            },
        ));
    }
    let (all, mut choices) = (try_join_all(generations.iter_mut().map(Generation::outputs)).await?, Vec::new());
    for (input, mut outputs) in all.into_iter().enumerate() {
        if outputs.len() > writer.choices {
            outputs.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
        }
        let kept = outputs.into_iter().take(writer.choices).enumerate();
        choices.extend(kept.map(|(choice, output)| writer.write(input, choice, &generations[input], &output.0)));
    }
    let reply = Reply { header, choices, usage: Some(Usage::of(&generations)), prompt: PromptExtras::default() };
    Ok(Answered::Whole(timing.headers(&generations), reply))
}

/// What an input's choices start with.
enum Echo {
    Text(String),
    Tokens(Vec<u32>),
}

impl Echo {
    /// Call it once the inputs have passed validation, so that none is detokenized only to be refused.
    async fn texts(echoes: Vec<Self>, service: &Service) -> Result<Vec<String>, Error> {
        let count: usize = echoes.iter().map(|echo| if let Self::Tokens(ids) = echo { ids.len() } else { 0 }).sum();
        service.account().step_aside(detokenizing(count)).await;
        let text = |echo| match echo {
            Self::Text(text) => Ok(text),
            Self::Tokens(tokens) => Ok(service.validator.tokenizer.decode(&tokens)?),
        };
        echoes.into_iter().map(text).collect()
    }
}

struct Writer {
    /// What each input's choices start with.
    echoes: Vec<String>,
    scores_echo: bool,
    logprobs: Option<LogprobWriter>,
    extras: ExtrasWriter,
    /// There is one for each input.
    choices: usize,
    /// The characters written so far, for each choice that has begun.
    offsets: HashMap<usize, usize>,
}

impl Writer {
    /// The next `deltas` of a choice. Its first ones come after the echo.
    fn write(&mut self, input: usize, choice: usize, generation: &Generation, deltas: &[Delta]) -> CompletionChoice {
        let index = input * self.choices + choice;
        let (mut text, mut logprobs, mut prompt) = (String::new(), Logprobs::default(), PromptExtras::default());
        let offset = self.offsets.entry(index).or_insert_with(|| {
            text += &self.echoes[input];
            if let Some(writer) = self.logprobs.as_ref().filter(|_| self.scores_echo) {
                logprobs.extend(writer, &generation.scored_prompt, &mut 0, &text);
            }
            prompt = self.extras.of_prompt(generation);
            text.chars().count()
        });
        text.extend(deltas.iter().map(|delta| delta.text.as_str()));
        let logprobs = self.logprobs.as_ref().map(|writer| {
            if generation.output_tokens > 0 {
                logprobs.extend(writer, deltas, offset, "");
            }
            logprobs
        });
        let finish_reason = deltas.last().and_then(|last| last.finish_reason).map(Into::into);
        let extras = self.extras.of_choice(generation, deltas);
        CompletionChoice { index, text, logprobs, finish_reason, extras, prompt }
    }
}

impl Logprobs {
    /// A special token takes up room only where `echo` has it typed out.
    fn extend(&mut self, writer: &LogprobWriter, deltas: &[Delta], offset: &mut usize, mut echo: &str) {
        for delta @ Delta { token: chosen, .. } in deltas {
            let token = writer.chosen(delta).token;
            let logprob = Some(chosen.logprob).filter(|logprob| !logprob.is_nan());
            // The chosen token is always listed, under its own text. Another with a text that is taken goes by its id.
            let mut listed = Map::new();
            for other in writer.alternatives(delta) {
                let is_taken = other.id != chosen.id && other.token == token || listed.contains_key(&other.token);
                listed.insert(if is_taken { by_id(other.id) } else { other.token }, other.logprob.into());
            }
            listed.insert(token.clone(), chosen.logprob.into());
            self.tokens.push(token);
            self.token_logprobs.push(logprob);
            self.top_logprobs.push(logprob.map(|_| written(&listed)));
            self.text_offset.push(*offset);
            let rest = echo.strip_prefix(&chosen.text);
            *offset += if chosen.special && rest.is_none() { 0 } else { chosen.text.chars().count() };
            echo = rest.unwrap_or(echo);
        }
    }
}
