//! The `Service` that every API calls. Admission, validation and generation are implemented once, here.

use std::sync::Arc;

use penstock_protocol::Token;

use crate::adapters::{Adapters, Choice, is_reserved};
use crate::budget::costs::{detokenizing, tokenizing};
use crate::budget::{Account, Budget};
use crate::engine::Engine;
use crate::error::{Error, Rejection, require};
use crate::grammar::{Asker, Compiler, GrammarLimits};
use crate::keys::{Rights, SlotPool, Slots};
use crate::service::Task;
use crate::service::generation::{Generation, ReplyMemory};
use crate::service::request::{Input, Settings};
use crate::service::validation::{Tokenized, Validator, within};
use crate::telemetry::counted;

/// What the server reports about its model.
#[derive(Clone, Debug)]
pub struct Identity {
    pub model_id: String,
    /// The hub's commit and pipeline tag. A folder has neither.
    pub sha: Option<String>,
    pub pipeline_tag: Option<String>,
    pub dtype: String,
    pub device: String,
    pub validation_workers: usize,
}

/// Its clones share the model and the slots.
#[derive(Clone)]
pub struct Service {
    pub identity: Identity,
    pub validator: Arc<Validator>,
    pub(crate) task: Arc<Task>,
    /// What replies say in `x-compute-type`.
    pub compute_type: String,
    /// The model's names on OpenAI's and Anthropic's routes. There is at least one.
    pub(crate) names: Arc<[String]>,
    /// Whether OpenAI's routes have vLLM's defaults and fields, where those differ from Penstock's.
    pub follows_vllm: bool,
    /// Another name for TGI's `inputs`.
    pub input_key: Option<String>,
    /// Whether a request that finds the server full waits for a slot, rather than being refused.
    pub waits_for_room: bool,
    /// The adapters that requests may choose, and the one that this request's `model` has.
    pub adapters: Option<Adapters>,
    pub(crate) adapter: Option<String>,
    /// This is `None` if grammars are turned off.
    grammars: Option<Arc<Compiler>>,
    pub(crate) engine: Engine,
    slots: Arc<SlotPool>,
    /// What callers inside the process draw on. A request over HTTP has an account with the server's budget.
    own_budget: Budget,
}

impl Service {
    /// Without `grammars`, it refuses every request for structured output.
    pub fn new(
        identity: Identity,
        validator: Validator,
        task: Task,
        engine: Engine,
        grammars: Option<GrammarLimits>,
    ) -> Self {
        let Validator { tokenizer, model, defaults, limits, .. } = &validator;
        let compiler = |limits| Compiler::new(tokenizer.clone(), model.output_vocabulary, &defaults.end_tokens, limits);
        Self {
            task: Arc::new(task),
            compute_type: identity.device.clone(),
            names: [identity.model_id.clone()].into(),
            follows_vllm: false,
            input_key: None,
            waits_for_room: false,
            adapters: None,
            adapter: None,
            grammars: grammars.map(compiler).map(Arc::new),
            engine,
            slots: SlotPool::new(limits.concurrent_requests),
            own_budget: Budget::unlimited(identity.validation_workers),
            validator: Arc::new(validator),
            identity,
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn task(&self) -> &Task {
        &self.task
    }

    pub fn has_encoder(&self) -> bool {
        self.validator.defaults.start_token.is_some()
    }

    /// Gives the model other `names` than its id, unless there are none.
    pub fn rename(&mut self, names: &[String]) {
        if !names.is_empty() {
            self.names = names.into();
        }
    }

    /// The model's name in a reply: the one that the request gave, unless that is TGI's stand-in.
    pub(crate) fn name_for(&self, asked: Option<&str>) -> String {
        format!("{:.256}", asked.filter(|&name| name != "tgi").or(self.adapter.as_deref()).unwrap_or(&self.names[0]))
    }

    /// The engine for a request with this `adapter_id`, once the adapter that it or `model` names is loaded.
    pub(crate) async fn engine_for(&self, adapter_id: Option<&str>) -> Result<Engine, Error> {
        match (self.chosen_adapter(adapter_id)?, &self.adapters) {
            // A key that has only adapters may have been routed to their base, in order to choose one later.
            (None, Some(_)) if !Rights::of_all(self.engine.call.key()).allow(self.names.iter().map(String::as_str)) => {
                Err(Rejection::UnknownModel
                    .because("the request names no model that its API key may use: see /v1/models"))
            }
            (None, _) => Ok(self.engine.clone()),
            (Some(choice), Some(adapters)) => adapters.load(&self.engine, choice).await,
            (Some(choice), None) => Err(choice.unknown()),
        }
    }

    fn chosen_adapter<'a>(&'a self, adapter_id: Option<&'a str>) -> Result<Option<Choice<'a>>, Error> {
        Choice::of(self.adapter.as_deref(), adapter_id, &self.names)
    }

    /// The same service, with the adapter of this `adapter_id`.
    pub fn choosing(&self, adapter_id: Option<&str>) -> Result<Self, Error> {
        Ok(Self { adapter: self.chosen_adapter(adapter_id)?.map(|choice| choice.name.into()), ..self.clone() })
    }

    /// The same service for a record whose `model` is never routed. Only adapters give that name a meaning.
    pub fn for_record(&self, model: Option<&str>) -> Self {
        let adapter = model.filter(|name| self.may_be_adapter(name)).map(String::from);
        Self { adapter: adapter.or(self.adapter.clone()), ..self.clone() }
    }

    /// Whether this `model` can only be taken for the name of an adapter.
    pub(crate) fn may_be_adapter(&self, model: &str) -> bool {
        let is_base = is_reserved(model) || model == self.identity.model_id || self.names.iter().any(|it| it == model);
        self.adapters.is_some() && !is_base
    }

    pub(crate) fn most_choices(&self) -> usize {
        self.validator.limits.concurrent_requests.min(self.validator.limits.choices as usize)
    }

    /// Starts a generation for each input, all with the same settings, or none at all.
    pub async fn generate(&self, inputs: Vec<Input>, settings: Settings) -> Result<Vec<Generation>, Error> {
        counted(&self.engine.model, inputs.len().max(1), self.start(inputs, settings)).await
    }

    pub async fn generate_one(&self, input: Input, settings: Settings) -> Result<Generation, Error> {
        self.generate(vec![input], settings).await?.pop().ok_or(Error::Incomplete)
    }

    /// Tokenizes `input` as the model would read it, even past its context. It takes a slot among the concurrent
    /// requests.
    pub(crate) async fn tokenize(
        &self,
        mut input: Input,
        field: &'static str,
        add_special_tokens: Option<bool>,
    ) -> Result<Tokenized, Error> {
        let (validator, account, slot) = (self.validator.clone(), self.account(), self.take_slots(1).await?);
        let _fetched = self.fetch_images(std::slice::from_mut(&mut input), field).await?;
        let images = self.image_tokenizing(std::slice::from_mut(&mut input));
        let (memory, owner) = (tokenizing([length(&input)]) + images, account.clone());
        let job = move || {
            let (tokenized, _slot) = (validator.tokenize(input, field, add_special_tokens)?, slot);
            owner.hold(tokenized.text.len() + size_of_val(&tokenized.tokens[..])).map(|held| (tokenized, held))
        };
        let (tokenized, held) = account.run(memory, job).await??;
        account.step_aside(held.bytes() + detokenizing(tokenized.tokens.len())).await;
        Ok(tokenized)
    }

    /// The text of `tokens`, with the special ones. It takes a slot among the concurrent requests.
    pub(crate) async fn detokenize(&self, tokens: Vec<Token>, field: &'static str) -> Result<String, Error> {
        let most = self.validator.most_tokenized();
        require(field, Some(tokens.len()), ..=most, format_args!("at most {most} tokens"))?;
        within(field, &tokens, self.validator.model.input_vocabulary.max(self.validator.model.output_vocabulary))?;
        let (tokenizer, slot) = (self.validator.tokenizer.clone(), self.take_slots(1).await?);
        let (account, memory) = (self.account(), detokenizing(tokens.len()));
        let job = move || (tokenizer.decode(&tokens).map(|text| tokenizer.clean_up(None).push(text, true)), slot).0;
        let text = account.run(memory, job).await??;
        let _held = account.hold(text.len())?;
        account.step_aside(2 * text.len()).await;
        Ok(text)
    }

    /// Takes `count` slots among the concurrent requests, all or none. `count` must be no more than there are.
    pub(crate) async fn take_slots(&self, count: usize) -> Result<Slots, Error> {
        let call = &self.engine.call;
        if !self.waits_for_room {
            return self.slots.try_take(call, count);
        }
        call.wait_for_tokens().await;
        self.slots.take(call, count).await
    }

    /// The account that the calling request draws its memory from.
    pub(crate) fn account(&self) -> Account {
        Account::current().unwrap_or_else(|| self.own_budget.open(Default::default()))
    }

    async fn start(&self, mut inputs: Vec<Input>, settings: Settings) -> Result<Vec<Generation>, Error> {
        if !self.task.generates() {
            return Err(self.task.mismatch("generate any"));
        }
        let (limits, rules, choices) = (&self.validator.limits, settings.rules, settings.choices);
        let most = self.most_choices();
        require(rules.choices_field, Some(choices as usize), 1..=most, format_args!("from 1 to {most}"))?;
        // More than the server ever runs at once is the request's fault: waiting would not help.
        let most = limits.prompts.min(limits.concurrent_requests / choices as usize);
        require(rules.input_field, Some(inputs.len()), 1..=most, format_args!("1 to {most} prompts"))?;
        let mut slots = self.take_slots(inputs.len() * choices as usize).await?;
        let slots: Vec<_> = inputs.iter().filter_map(|_| slots.split(choices as usize)).collect();

        let _fetched = self.fetch_images(&mut inputs, rules.input_field).await?;
        let (account, memory) =
            (self.account(), tokenizing(inputs.iter().map(length)) + self.image_tokenizing(&mut inputs));
        let validator = self.validator.clone();
        // The slots go along, so that clients who leave cannot pile up tokenizing without bound.
        let job = move || validator.validate_all(inputs, &settings).map(|all| (all, settings, slots));
        let (all, settings, slots) = account.run(memory, job).await??;
        let (mut prepared, asker) = (Vec::new(), Asker { account: &account, waits: self.waits_for_room });
        for validated in all {
            let memory = ReplyMemory::new(&validated.request, &settings, &account)?;
            let matcher = self.validator.matcher(self.grammars.as_deref(), &settings, &validated, asker).await?;
            prepared.push((validated, matcher, memory));
        }
        let engine = self.engine_for(settings.params.adapter_id.as_deref()).await?;
        if engine.adapter().is_some_and(|it| it.adapts_tower) && prepared.iter().any(|it| !it.0.images.is_empty()) {
            let reason = "has images, and the adapter changes the vision tower, which all adapters share. Serve it as \
                          a model of its own";
            return Err(Error::invalid(rules.input_field, reason));
        }
        for (validated, ..) in &mut prepared {
            self.decode_images(validated).await?;
        }
        let start =
            |((validated, matcher, memory), slots)| Generation::start(&engine, validated, matcher, slots, memory);
        Ok(prepared.into_iter().zip(slots).map(start).collect())
    }

    /// A route, and a JSON body or a form's field for it, that show what the model does.
    pub fn example_request(&self) -> (&'static str, &'static str) {
        match self.task() {
            Task::Generate if self.has_encoder() => (
                "/generate",
                r#"{"inputs": "translate English to German: Good morning.", "parameters": {"max_new_tokens": 20}}"#,
            ),
            Task::Generate => ("/generate", r#"{"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}}"#),
            Task::Classify(classifier) if classifier.labels.len() == 1 => (
                "/v1/rerank",
                r#"{"query": "What is a penstock?", "documents": ["A pen for sheep.", "A pipe that feeds a turbine."]}"#,
            ),
            Task::Classify(_) => ("/predict", r#"{"inputs": "What a fine morning."}"#),
            Task::Transcribe(_) => ("/v1/audio/transcriptions", "file=@speech.wav"),
            Task::Embed(_) => ("/v1/embeddings", r#"{"input": "What a fine morning."}"#),
        }
    }
}

/// About how many bytes of text an input comes to.
fn length(input: &Input) -> usize {
    match input {
        Input::Text(text) | Input::Illustrated { text, .. } => text.len(),
        // Ids are only copied and checked.
        Input::Tokens(tokens) => tokens.len() / 8,
        Input::Chat(chat) => chat.length(),
    }
}
