//! The head for multi-token prediction (MTP) that a checkpoint may have. It is one more layer like the model's last
//! with attention, after a projection of the next token's embedding and the model's output. Of several, the first is
//! used.

use penstock_protocol::LoadError;

use super::{replace_prefix, unreadable, with_inputs};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::model::Model;
use crate::resolver::is_for_drafts;
use crate::spec::{
    BORROWED, Editor, Embedding, Features, Head, LayerLayout, Linear, MatrixSlot, ModelSpec, Part, Stack, VectorSlot,
};
use crate::{ModelKind, families};

/// The names of a head's modules, after the prefix that they share.
struct Layout {
    projection: &'static str,
    /// The norms of the embedding, of the features and of the output.
    norms: [&'static str; 3],
    layer: &'static str,
}

const QWEN: Layout =
    Layout { projection: "fc", norms: ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], layer: "layers.0." };
/// GLM's is the same.
const DEEPSEEK: Layout = Layout { projection: "eh_proj", norms: ["enorm", "hnorm", "shared_head.norm"], layer: "" };

impl Model {
    /// It is `None` if neither the config nor the checkpoint speaks of a head.
    pub(in crate::model) fn saved_head(
        spec: &ModelSpec,
        config: &Config,
        checkpoint: &Checkpoint,
    ) -> Option<Result<Box<Model>, LoadError>> {
        let text = config.peek("text_config");
        let count = |field: &str| config.peek(field).or_else(|| text?.get(field))?.as_u64();
        let fields = ["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"];
        let names = Vec::from_iter(checkpoint.tensors.keys().filter(|name| is_for_drafts(config, name)));
        match (ModelKind::of(spec), &names[..]) {
            (ModelKind::Decoder, _) if checkpoint.mtp_fault.is_some() => checkpoint.mtp_fault.clone().map(Err),
            (ModelKind::Decoder, []) => (fields.into_iter().filter_map(count).any(|layers| layers > 0))
                .then(|| Err(unreadable("config.json has one, and the weights were saved without it"))),
            (ModelKind::Decoder, names) => Some(open(names, config, checkpoint).map(Box::new)),
            _ => None,
        }
    }
}

/// `names` are those of the tensors that only draft.
fn open(names: &[&String], config: &Config, checkpoint: &Checkpoint) -> Result<Model, LoadError> {
    let other_form =
        || unreadable(format!("it is saved in a form that Penstock does not read, with `{:.200}`", names[0]));
    let find = |layout: Layout| {
        let ending = format!("{}.weight", layout.norms[0]);
        Some((names.iter().find_map(|name| name.strip_suffix(ending.as_str()))?, layout))
    };
    let (prefix, layout) = [QWEN, DEEPSEEK].into_iter().find_map(find).ok_or_else(other_form)?;
    let (family, mut spec) = families::describe(config)?;
    let (width, network) = (spec.hidden_size(), &mut spec.network);
    let served = &network.main;
    let stores_keys = |index: &usize| served.layers[*index].attention().is_some_and(|it| it.kv_from.is_none());
    let is_plain = served.layout == LayerLayout::PreNorm
        && served.hyper.is_none()
        && served.indexers().next().is_none()
        && served.embedding.stream_width() == width;
    let (Some(last), Some(final_norm), true) =
        ((0..served.layers.len()).rfind(stores_keys), &served.final_norm, is_plain)
    else {
        return Err(other_form());
    };

    let (old, new) = (format!("{}layers.{last}.", spec.base_prefix), format!("{prefix}{}", layout.layer));
    let rename = |part: &mut Part| {
        replace_prefix(&mut part.name, &old, &new);
        part.alias.iter_mut().for_each(|alias| _ = replace_prefix(&mut alias.name, &old, &new));
    };
    let Ok(layer) = served.layers[last].fill(&mut Editor(rename));
    // They are of the same kind as the model's own, which may add one to its weight.
    let [embedding_norm, norm, output_norm] = layout.norms.map(|module| {
        let mut norm = VectorSlot::rms_norm(&format!("{prefix}{module}"), width, final_norm.eps);
        norm.weight.0[0].views.clone_from(&final_norm.weight.0[0].views);
        norm
    });
    let both = MatrixSlot::table(&format!("{prefix}{}", layout.projection), width, 2 * width);
    let features = Features {
        taps: vec![served.layers.len()],
        tap_norms: Vec::new(),
        norms_jointly: false,
        reductions: Vec::new(),
        norm: Some(norm),
        projection: Some(with_inputs(&both, width..2 * width)),
        embedding_norm,
        embedding_projection: with_inputs(&both, 0..width),
        feeds_back_normed: true,
        tokens: None,
    };
    let tokens = MatrixSlot::borrowed(BORROWED[0], served.embedding.tokens.outputs(), width);
    network.main = Stack {
        embedding: Embedding {
            scale: served.embedding.scale,
            features: Some(Box::new(features)),
            ..Embedding::new(tokens)
        },
        rotaries: served.rotaries.clone(),
        layout: served.layout,
        activation: served.activation,
        layers: vec![layer],
        final_norm: Some(output_norm),
        hyper: None,
    };
    let weights = MatrixSlot::borrowed(BORROWED[1], network.logit_widths[0], width);
    network.head = Head::Tokens(Linear { weights, bias: None });
    Model::of_head(family, spec, config, checkpoint)
}
