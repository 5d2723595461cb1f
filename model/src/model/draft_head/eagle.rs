//! An EAGLE-3 head, as its authors' code and SpecForge save it, or as the speculators library does. It is a Llama layer
//! whose attention reads the token's embedding beside features from three of the served model's layers.

use penstock_ops::Norm;
use penstock_protocol::{Folders, LoadError, Token};
use serde_json::{Map, Value};

use super::{replace_prefix, unreadable, with_inputs};
use crate::checkpoint::Checkpoint;
use crate::config::{CONFIG, Config};
use crate::model::Model;
use crate::spec::{BORROWED, Editor, Features, Head, Linear, MatrixSlot, ModelSpec, Part, VectorSlot, View};
use crate::{ModelKind, WeightFiles, families};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";
/// Fields that describe the head as a whole, or that were copied from the served model's config.
const NOT_OF_THE_LAYERS: [&str; 6] =
    ["architectures", "auto_map", "quantization_config", "layer_types", "sliding_window", "use_sliding_window"];
/// Tensors that only training reads.
const FOR_TRAINING: [&str; 3] = ["t2d", "verifier_lm_head.weight", "verifier_norm.weight"];

impl Model {
    /// Whether a `config.json` with these `fields` is a draft head's, and not that of a model that can run alone.
    pub fn is_draft_head(fields: &Map<String, Value>) -> bool {
        let class = fields.get("architectures").and_then(|classes| classes[0].as_str()).unwrap_or_default();
        class.contains("Eagle")
            || ["draft_vocab_size", "speculators_model_type", "eagle_config"].iter().any(|it| fields.contains_key(*it))
    }

    /// Opens an EAGLE-3 head for this model. Call it before [`Model::for_shard`].
    pub fn open_head(&self, folders: &Folders, fields: Map<String, Value>) -> Result<Model, LoadError> {
        if self.kind() != ModelKind::Decoder || self.spec.network.main.hyper.is_some() {
            return Err(unreadable("a head needs a decoder with one residual stream"));
        }
        let mut layer_fields =
            fields.get("transformer_layer_config").and_then(Value::as_object).unwrap_or(&fields).clone();
        NOT_OF_THE_LAYERS.iter().for_each(|field| _ = layer_fields.remove(*field));
        let (config, mut of_layers) = (Config::new(CONFIG, fields), Config::new(CONFIG, layer_fields));
        let kind = config.text("speculators_model_type", "eagle3");
        if kind != "eagle3" {
            return Err(unreadable(format!("it is of the type {kind:.50}, and Penstock reads EAGLE-3")));
        }
        let mut checkpoint = Checkpoint::open(&folders.weights, WeightFiles::MODEL)?;
        checkpoint.bundle(&config, &folders.weights)?;
        let first_layer = checkpoint.tensors.keys().find_map(|name| name.strip_suffix("hidden_norm.weight"));
        let first_layer =
            first_layer.ok_or_else(|| unreadable("it has no `hidden_norm.weight`, so it is no EAGLE-3 head"))?;
        let root = first_layer.trim_end_matches("midlayer.").trim_end_matches("layers.0.");
        let has_qk_norm = checkpoint.tensors.contains_key(&format!("{first_layer}self_attn.q_norm.weight"));
        of_layers.set("model_type", if has_qk_norm { "qwen3" } else { "llama" });
        let (_, mut spec) = families::describe(&of_layers)?;
        let rename = |part: &mut Part| {
            _ = replace_prefix(&mut part.name, "model.layers.0.", first_layer)
                || replace_prefix(&mut part.name, "model.", root);
        };
        let Ok(network) = spec.network.fill(&mut Editor(rename));
        spec.network = network;

        let saved = SavedHead { served: self, config: &config, checkpoint: &checkpoint, root, first_layer };
        let features = Features { tokens: saved.set_vocabulary(&mut spec)?, ..saved.features(&mut spec)? };
        spec.network.main.embedding.features = Some(Box::new(features));
        config.finish()?;
        let head = Model::of_head("eagle3", spec, &config, &checkpoint)?;
        let is_spare =
            |name: &str| FOR_TRAINING.iter().chain(&["d2t", "embed_tokens.weight"]).any(|it| name.ends_with(it));
        match head.unused_tensors().iter().find(|name| !is_spare(name)) {
            Some(name) => Err(unreadable(format!("it has `{name:.200}`, which Penstock does not implement"))),
            None => Ok(head.fitted_to(self)),
        }
    }
}

struct SavedHead<'a> {
    served: &'a Model,
    config: &'a Config,
    checkpoint: &'a Checkpoint,
    /// The prefixes of the names of its own modules, and of its first layer's.
    root: &'a str,
    first_layer: &'a str,
}

impl SavedHead<'_> {
    fn is_of_speculators(&self) -> bool {
        self.config.has("speculators_model_type")
    }

    /// It is `None` for a head that reads only the served model's output.
    fn taps(&self) -> Result<Option<Vec<usize>>, LoadError> {
        let (layers, section) = (self.served.spec.network.main.layers.len(), self.config.section("eagle_config"));
        if section.as_ref().is_some_and(|section| !section.or("use_aux_hidden_state", true)) {
            return Ok(None);
        }
        // That section names the layers whose outputs are read.
        let outputs = section.and_then(|section| section.optional::<Vec<u16>>(TAPS));
        let named =
            self.config.optional(TAPS).or(outputs.map(|it| it.iter().map(|&layer| layer as usize + 1).collect()));
        let taps = named.filter(|taps: &Vec<usize>| !taps.is_empty());
        let taps = taps.unwrap_or(vec![2, layers / 2, layers.saturating_sub(3)]);
        if taps.len() > layers.max(3) || taps.iter().any(|&tap| tap >= layers) {
            let taps = format!("{taps:?}");
            return Err(unreadable(format!("it reads the layers {taps:.100}, and the served model has {layers}")));
        }
        Ok(Some(taps))
    }

    /// Also widens the first layer's QKV projection to the embedding and the features, side by side.
    fn features(&self, spec: &mut ModelSpec) -> Result<Features<MatrixSlot, VectorSlot>, LoadError> {
        let Self { served, config, root, first_layer, .. } = *self;
        let (width, tapped, stack) = (spec.hidden_size(), self.taps()?, &served.spec.network.main);
        let (tap_width, count) = (stack.embedding.stream_width(), tapped.as_ref().map_or(0, Vec::len));
        if tapped.is_none() {
            self.require_served_width(width)?;
        }
        let first = &mut spec.network.main.layers[0];
        let embedding_norm = first.mixer.norm.take().expect("Llama normalizes the input of attention");
        let rms_norm = |module: String, width| VectorSlot::rms_norm(&module, width, embedding_norm.eps);
        let norms_residual = config.or("norm_before_residual", self.is_of_speculators());
        let mut norm = Some(rms_norm(format!("{first_layer}hidden_norm"), width));
        first.mixer.norm = norm.take_if(|_| !norms_residual);
        let qkv = &mut first.attention_mut().expect("Llama has attention").input.weights;
        qkv.parts.iter_mut().for_each(|part| part.shape[1] = 2 * width);
        let embedding_projection = with_inputs(qkv, 0..width);
        *qkv = with_inputs(qkv, width..2 * width);

        let columns = |tap: usize| tap * tap_width..(tap + 1) * tap_width;
        let norms_jointly = config.or("norm_before_fc", false);
        let tap_norm = |tap: usize| -> Option<Norm<VectorSlot>> {
            if !norms_jointly {
                return config.or("fc_norm", false).then(|| rms_norm(format!("{root}fc_norm.{tap}"), tap_width));
            }
            let mut norm = rms_norm(format!("{root}input_norm"), count * tap_width);
            norm.weight.0[0].views.push(View::Range(columns(tap)));
            Some(norm)
        };
        let tap_norms = (0..count).filter_map(tap_norm).collect();
        let reduction = MatrixSlot::table(&format!("{root}fc"), width, count * tap_width);
        Ok(Features {
            taps: tapped.unwrap_or(vec![stack.layers.len()]),
            tap_norms,
            norms_jointly,
            reductions: (0..count).map(|tap| with_inputs(&reduction, columns(tap))).collect(),
            norm,
            projection: None,
            embedding_norm,
            embedding_projection,
            feeds_back_normed: config.or("norm_output", false),
            tokens: None,
        })
    }

    /// Gives `spec` its embedding and its `lm_head`, and returns the token of each logit if those differ from their
    /// ids.
    fn set_vocabulary(&self, spec: &mut ModelSpec) -> Result<Option<Vec<Token>>, LoadError> {
        let (width, tensors, network) = (spec.hidden_size(), &self.checkpoint.tensors, &mut spec.network);
        let embedding = &mut network.main.embedding;
        // Unless it was trained, that library saves a copy of the served model's.
        let is_copy = self.is_of_speculators() && !self.config.or("embed_requires_grad", false);
        if !tensors.contains_key(&embedding.tokens.parts[0].name) || is_copy && width == self.served.spec.hidden_size()
        {
            self.require_served_width(width)?;
            embedding.tokens = MatrixSlot::borrowed(BORROWED[0], self.served.input_vocabulary(), width);
        }
        embedding.held = 0..embedding.tokens.outputs() as Token;

        let weights = match tensors.get("lm_head.weight").and_then(|stored| stored.shape.first()) {
            Some(&logits) => MatrixSlot::table("lm_head", logits, width),
            None => {
                self.require_served_width(width)?;
                MatrixSlot::borrowed(BORROWED[1], self.served.output_vocabulary(), width)
            }
        };
        let logits = weights.outputs();
        (network.head, network.logit_widths) = (Head::Tokens(Linear { weights, bias: None }), vec![logits]);
        let vocabulary = self.served.decoder_vocabulary();
        let Some(stored) = tensors.get("d2t") else {
            let is_reduced = logits < vocabulary && logits < network.main.embedding.tokens.outputs();
            return if is_reduced { Err(unreadable("it has a reduced vocabulary, and no `d2t`")) } else { Ok(None) };
        };
        // It holds how far each token lies past its logit's index.
        let token = |(index, offset): (i64, i64)| Token::try_from(offset.checked_add(index)?).ok();
        let offsets = (stored.shape == [logits]).then(|| stored.read_integers()).flatten();
        let tokens: Option<Vec<Token>> = offsets.and_then(|offsets| (0..).zip(offsets).map(token).collect());
        tokens.filter(|tokens| tokens.iter().all(|&token| (token as usize) < vocabulary)).map(Some).ok_or_else(|| {
            unreadable(format!("its `d2t` is not {logits} int64 offsets into the served model's {vocabulary} tokens"))
        })
    }

    fn require_served_width(&self, width: usize) -> Result<(), LoadError> {
        match self.served.spec.hidden_size() {
            served if served == width => Ok(()),
            served => Err(unreadable(format!("its hidden size is {width}, and the served model's is {served}"))),
        }
    }
}
