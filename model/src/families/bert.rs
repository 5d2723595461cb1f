//! BERT, and the encoders that differ from it in their names, their positions and their classifiers.

use penstock_ops::{Activation, Attention, Mask, Norm, RelativeBias};
use serde_json::json;

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, even_heads};
use super::heads::with_head;
use super::t5::Buckets;
use crate::config::Config;
use crate::spec::{
    Alias, Embedding, LayerLayout, MatrixSlot, Mixer, ModelSpec, Positions, SelfAttention, Sublayer, TANH, VectorSlot,
};

/// A family's names for the same config fields and modules.
struct Naming {
    prefix: &'static str,
    /// The config's fields for the hidden size, the intermediate size, the layers, the heads and the activation.
    fields: [&'static str; 5],
    layers: &'static str,
    /// The query, key, value and output projections, and the norm.
    attention: [&'static str; 5],
    /// The up and down projections, and the norm.
    feed_forward: [&'static str; 3],
    /// The hidden layer of a sequence classifier, and its last.
    classifier: (&'static str, Activation, &'static str),
    has_token_types: bool,
}

const BERT: Naming = Naming {
    prefix: "bert.",
    fields: ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"],
    layers: "encoder.layer",
    attention: [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
    ],
    feed_forward: ["intermediate.dense", "output.dense", "output.LayerNorm"],
    classifier: ("bert.pooler.dense", TANH, "classifier"),
    has_token_types: true,
};

const ROBERTA: Naming =
    Naming { prefix: "roberta.", classifier: ("classifier.dense", TANH, "classifier.out_proj"), ..BERT };

const MPNET: Naming = Naming {
    prefix: "mpnet.",
    attention: ["attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o", "attention.LayerNorm"],
    has_token_types: false,
    ..ROBERTA
};

const DISTILBERT: Naming = Naming {
    prefix: "distilbert.",
    fields: ["dim", "hidden_dim", "n_layers", "n_heads", "activation"],
    layers: "transformer.layer",
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"],
    feed_forward: ["ffn.lin1", "ffn.lin2", "output_layer_norm"],
    classifier: ("pre_classifier", Activation::Relu, "classifier"),
    has_token_types: false,
};

pub(super) fn bert(config: &Config) -> ModelSpec {
    encoder(config, &BERT, None)
}

pub(super) fn distilbert(config: &Config) -> ModelSpec {
    let aliases = [("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers")];
    let mut config = config.with_aliases(&aliases).with_defaults(json!({"n_layers": 6}));
    config.set("layer_norm_eps", 1e-12);
    encoder(&config, &DISTILBERT, None)
}

pub(super) fn roberta(config: &Config) -> ModelSpec {
    xlm_roberta(&config.with_defaults(json!({"vocab_size": 50_265})))
}

/// CamemBERT is the same. Positions count from after the pad token's id.
pub(super) fn xlm_roberta(config: &Config) -> ModelSpec {
    encoder(config, &ROBERTA, Some(config.or("pad_token_id", 1)))
}

/// MPNet has RoBERTa's positions and T5's biases too, for 32 buckets whatever its config says.
pub(super) fn mpnet(config: &Config) -> ModelSpec {
    let mut spec = encoder(&config.with_defaults(json!({"vocab_size": 30_527})), &MPNET, Some(1));
    let (stack, buckets) = (&mut spec.network.main, Buckets { count: 32, max_distance: 128 });
    let rows = config.size("relative_attention_num_buckets", buckets.count);
    if rows < buckets.count {
        config.invalid("relative_attention_num_buckets", "it must be at least 32");
    }
    let biases =
        buckets.biases("mpnet.encoder.relative_attention_bias.weight", [rows, stack.heads().num_heads], Mask::Full);
    for (_, attention) in stack.attentions_mut() {
        attention.scores.bias = Some(RelativeBias {
            table: VectorSlot(vec![biases.clone()]),
            max_distance: buckets.max_distance,
            block: 1,
        });
    }
    spec
}

fn encoder(config: &Config, naming: &Naming, pad: Option<u16>) -> ModelSpec {
    if config.text("position_embedding_type", "absolute") != "absolute" {
        config.unsupported("position_embedding_type", "It implements absolute positions.");
    }
    if config.or("is_decoder", false) {
        config.unsupported("is_decoder", "It runs this family as an encoder, in which each token sees every other.");
    }
    let [hidden_size, intermediate_size, layers, heads, activation_field] = naming.fields;
    let (hidden_size, intermediate_size, eps) =
        (config.size(hidden_size, 768), config.size(intermediate_size, 3072), config.or("layer_norm_eps", 1e-12));
    let (heads, at) = (even_heads(config, heads, 12, hidden_size), |module: &str| format!("{}{module}", naming.prefix));

    let layer = |index: usize| {
        let at = |module: &str| at(&format!("{}.{index}.{module}", naming.layers));
        let linear = |module: &str, outputs, inputs| Linear::new(&at(module), outputs, inputs, true);
        let ([queries, keys, values, output, first_norm], [up, down, second_norm]) =
            (naming.attention, naming.feed_forward);
        let [queries, keys, values, output] =
            [queries, keys, values, output].map(|it| linear(it, hidden_size, hidden_size));
        let attention =
            SelfAttention::new(queries.fused_with(keys).fused_with(values), Attention::new(heads, Mask::Full), output);
        let dense =
            Dense::new(linear(up, intermediate_size, hidden_size), linear(down, hidden_size, intermediate_size));
        Layer {
            mixer: Sublayer::new(norm(&at(first_norm), hidden_size, eps), Mixer::Attention(attention)),
            cross_attention: None,
            feed_forward: Sublayer::new(norm(&at(second_norm), hidden_size, eps), FeedForward::Dense(dense)),
        }
    };
    let table = |name: &str, rows| MatrixSlot::table(&at(&format!("embeddings.{name}_embeddings")), rows, hidden_size);
    let (rows, pad) = (config.size("max_position_embeddings", 512), pad.map(u32::from));
    let offset = pad.map_or(0, |pad| pad + 1);
    if rows <= offset as usize {
        config.invalid("max_position_embeddings", &format!("it must be above {offset}, where positions start"));
    }
    let stack = Stack {
        embedding: Embedding {
            positions: Some(Positions { table: table("position", rows), offset, pad }),
            segments: naming.has_token_types.then(|| table("token_type", config.size("type_vocab_size", 2))),
            norm: Some(norm(&at("embeddings.LayerNorm"), hidden_size, eps)),
            ..Embedding::new(table("word", config.size("vocab_size", 30_522)))
        },
        rotaries: Vec::new(),
        layout: LayerLayout::PostNorm,
        activation: activation(config, activation_field, "gelu"),
        layers: (0..config.layers(layers, 12)).map(layer).collect(),
        final_norm: None,
        hyper: None,
    };
    let spec = ModelSpec::of_encoder(naming.prefix, stack);
    with_head(config, ModelSpec { positions: Some(rows.saturating_sub(offset as usize)), ..spec }, naming.classifier)
}

/// Checkpoints that were converted from TensorFlow have `gamma` and `beta`.
fn norm(module: &str, hidden_size: usize, eps: f32) -> Norm<VectorSlot> {
    let mut norm = VectorSlot::layer_norm(module, hidden_size, eps);
    for (slot, older) in [&mut norm.weight].into_iter().chain(&mut norm.bias).zip(["gamma", "beta"]) {
        slot.0[0].alias = Some(Alias { name: format!("{module}.{older}"), shape: vec![hidden_size], start: 0 });
    }
    norm
}
