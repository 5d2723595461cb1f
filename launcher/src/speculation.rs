//! From the flags of speculation to a checked draft model, and to what drafts cost.

use clap::Args;
use penstock_hub::{Mmproj, Options, Source};
use penstock_model::{Machine, Model, ModelKind};
use penstock_protocol::{LoadError, Quantization};
use penstock_scheduler::Speculation;
use penstock_tokenizer::Tokenizer;

use crate::text::Text;

/// With the newest token that is eight rows, which every kernel's tiles divide.
const USUAL_TOKENS: usize = 7;
/// What a step's second to fourth row costs, and each after those, as shares of a step with one. These are first
/// estimates, which the scheduler corrects by the times of its steps.
const CPU_ROW_COSTS: [f32; 2] = [0.1, 0.2];
/// A step that reads fewer bytes is shorter, and its rows are not.
const INT4_ROW_COSTS: [f32; 2] = [0.25, 0.33];
/// The operations of attention that a CPU does in the time that it reads one byte.
const OPERATIONS_A_BYTE: f32 = 4.0;
/// On a GPU rows are nearly free, but a step with a draft is neither replayed nor planned ahead.
const GPU_ROW_COSTS: [f32; 2] = [0.1, 0.03];
/// What a step of the draft model costs beyond its share of the bytes.
const DRAFT_OVERHEAD: f32 = 0.02;
/// A step that reads fewer bytes is too short to time: the wake-ups of the processes take longer.
const TIMED_BYTES: f32 = 4e6;

#[derive(Args, Default)]
pub struct SpeculationFlags {
    /// The most draft tokens to check for a sequence in one step, up to 32; 0 drafts none. Replies stay the same
    /// [default: 7, but 0 on GPUs without a draft model or head].
    #[arg(long, env)]
    speculate: Option<usize>,
    /// A small model with the same tokenizer, or an EAGLE-3 head, to draft where n-grams cannot. It is named as
    /// --model-id is [default: the served model's own MTP head, if it has one].
    #[arg(long, env)]
    draft_model_id: Option<String>,
    /// As --revision, for the draft model.
    #[arg(long, env)]
    draft_revision: Option<String>,
}

/// A draft model or a draft head that suits the model that is served.
pub struct DraftModel {
    pub id: String,
    /// The served model's own head has none.
    pub source: Option<Source>,
    pub model: Model,
}

/// What `--draft-model-id` names.
pub enum NamedDraft {
    Model(Box<DraftModel>),
    /// It can be checked only against the served model's spec.
    Head {
        id: String,
        source: Box<Source>,
    },
}

impl SpeculationFlags {
    /// Compose files often set a variable to nothing.
    fn draft_id(&self) -> Option<&str> {
        self.draft_model_id.as_deref().filter(|id| !id.is_empty())
    }

    pub fn warn(&self) {
        let most = Speculation::MOST_TOKENS;
        if let Some(tokens) = self.speculate.filter(|&tokens| tokens > most) {
            tracing::warn!("--speculate is {tokens}, and a draft has at most {most} tokens");
        }
        if self.speculate == Some(0) && self.draft_id().is_some() {
            tracing::warn!("--draft-model-id has no effect with --speculate 0, so that model is not loaded");
        }
    }

    /// Checks the draft model against the served one's kind and tokenizer, before any weights that have headers are
    /// downloaded. `options` and `open` are those of the served model.
    pub fn draft_model(
        &self,
        (kind, tokenizer): (ModelKind, &Tokenizer),
        options: Options,
        open: impl Fn(&Source) -> Result<Model, LoadError>,
    ) -> Result<Option<NamedDraft>, LoadError> {
        let find = |id: &str| {
            if kind == ModelKind::Pooling {
                return Err(LoadError::new("the served model generates no text to draft", "Leave the flag out."));
            }
            let revision = self.draft_revision.clone().filter(|revision| !revision.is_empty());
            let mut source =
                Source::find(id, &Options { revision, base: None, weights: None, mmproj: Mmproj::None, ..options })?;
            if source.config().fields().is_ok_and(|fields| Model::is_draft_head(&fields)) {
                return Ok(NamedDraft::Head { id: id.to_owned(), source: Box::new(source) });
            }
            let its_kind = Model::kind_in(&source.folders(), source.config())?;
            if its_kind != kind {
                return Err(LoadError::new(format!("it is {its_kind}, and the served model is {kind}"), SAME_FAMILY));
            }
            let its_tokenizer = Text::read(&source, None)?.tokenizer;
            if let Some((id, [its, served])) = its_tokenizer.first_difference(tokenizer) {
                let cause = format!("its tokenizer has {its:?} as id {id}, and the served model's has {served:?}");
                return Err(LoadError::new(cause, SAME_FAMILY));
            }
            if !source.has_headers() {
                source.download()?;
            }
            Ok(NamedDraft::Model(Box::new(DraftModel {
                id: id.to_owned(),
                model: open(&source)?,
                source: Some(source),
            })))
        };
        self.draft_id().filter(|_| self.speculate != Some(0)).map(find).transpose().map_err(of_draft)
    }

    /// What drafts beside the n-grams: what was `named`, or else the `served` model's own head. A head only makes it
    /// faster, so one that cannot be read, or that does not pass `fits`, is left out with a line in the log.
    pub fn choose(
        &self,
        named: Option<NamedDraft>,
        served: &mut Model,
        fits: impl Fn(&Model, Option<&Model>) -> Result<(), LoadError>,
    ) -> Option<DraftModel> {
        let own = served.take_own_head().filter(|_| self.speculate != Some(0));
        // If the served model does not fit alone either, the head is not to blame.
        let fitting = |head: Model| match fits(served, Some(&head)) {
            Err(error) if fits(served, None).is_ok() => Err(error),
            _ => Ok(head),
        };
        match named {
            Some(NamedDraft::Model(draft)) => return Some(*draft),
            Some(NamedDraft::Head { id, mut source }) => {
                let fields = source.download().and_then(|()| source.config().fields());
                match fields.and_then(|fields| served.open_head(&source.folders(), fields)).and_then(fitting) {
                    Ok(model) => return Some(DraftModel { id, source: Some(*source), model }),
                    Err(error) => tracing::warn!("--draft-model-id: the head {id} is not used: {}", error.cause),
                }
            }
            None => {}
        }
        let own =
            own?.and_then(fitting).inspect_err(|error| tracing::info!("the MTP head is not used: {}", error.cause));
        own.ok().map(|model| DraftModel { id: "the model's own MTP head".into(), source: None, model })
    }

    pub fn settings(
        &self,
        model: &Model,
        draft: Option<&Model>,
        tokenizer: &Tokenizer,
        machine: Machine,
    ) -> Speculation {
        let usual = if machine.on_gpu && draft.is_none() { 0 } else { USUAL_TOKENS };
        let costs = match model.quantization() {
            _ if machine.on_gpu => GPU_ROW_COSTS,
            Some(Quantization::Int4) => INT4_ROW_COSTS,
            Some(Quantization::Int8 | Quantization::Fp8) | None => CPU_ROW_COSTS,
        };
        let bytes = |model: &Model, rows| model.decode_bytes(rows, 1, 0) as f32;
        // In an MoE, each further row reads more experts' weights. In a hybrid, it stores one more recurrent state.
        let [early_row_cost, row_cost] = costs.map(|cost| cost + bytes(model, 2) / bytes(model, 1) - 1.0);
        let key_bytes = (model.decode_bytes(1, 2, 0) - model.decode_bytes(1, 1, 0)) as f32;
        let attention = if machine.on_gpu { 0.0 } else { model.operations_per_key() as f32 / OPERATIONS_A_BYTE };
        Speculation {
            key_costs: [key_bytes + attention, attention].map(|cost| cost / bytes(model, 1)),
            tokens: self.speculate.unwrap_or(usual).min(Speculation::MOST_TOKENS),
            from_source: tokenizer.has_one_vocabulary() && model.input_vocabulary() == model.output_vocabulary(),
            early_row_cost,
            second_row_extra: 0.0,
            row_cost,
            learns_costs: bytes(model, 1) >= TIMED_BYTES,
            model_cost: draft.map(|draft| draft.drafting_bytes(model) as f32 / bytes(model, 1) + DRAFT_OVERHEAD),
            model_is_head: draft.is_some_and(|draft| draft.features().is_some()),
        }
    }
}

impl DraftModel {
    pub fn download(&mut self) -> Result<(), LoadError> {
        self.source.iter_mut().try_for_each(Source::download).map_err(of_draft)
    }
}

const SAME_FAMILY: &str =
    "Name a smaller model of the served one's family, or leave the flag out to draft from n-grams.";

fn of_draft(LoadError { cause, remedy }: LoadError) -> LoadError {
    LoadError::new(format!("--draft-model-id: {cause}"), remedy)
}
