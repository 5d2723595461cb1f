//! The encoder-decoders whose sides were each adapted from a Gemma.

use penstock_ops::{Attention, Mask};
use serde_json::Value;

use super::common::{Linear, Stack, edited, renamed};
use super::gemma::{gemma2, gemma3};
use super::llama::rms_norm_eps;
use crate::config::Config;
use crate::spec::{
    Alias, CrossAttention, Head, MatrixSlot, ModelSpec, Part, SideKeys, SideOrigin, Sublayer, VectorSlot, View,
};

const HEAD: &str = "lm_head.out_proj";
const DECODER_TABLE: &str = "model.decoder.embed_tokens";

/// T5Gemma has a Gemma 2 on each side, and cross-attention between norms like the other sublayers.
pub(super) fn t5gemma(config: &Config) -> ModelSpec {
    let own = &section(config, "decoder");
    let mut encoder = side(gemma2(&section(config, "encoder")), "encoder");
    look_both_ways(&mut encoder.network.main, |window| [window, window]);
    let mut decoder = side(gemma2(own), "decoder");
    let (width, source_width, bias) = (decoder.hidden_size(), encoder.hidden_size(), own.or("attention_bias", false));
    for (index, layer) in decoder.network.main.layers.iter_mut().enumerate() {
        let Some(&Attention { heads, scale, soft_cap, .. }) = layer.attention().map(|it| &it.scores) else { continue };
        let at = |module: &str| format!("model.decoder.layers.{index}.{module}");
        let (queries, keys) = (heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim);
        let of_source = |module: &str| Linear::new(&at(module), keys, source_width, bias);
        let body = CrossAttention {
            queries: Linear::new(&at("cross_attn.q_proj"), queries, width, bias),
            source: of_source("cross_attn.k_proj").fused_with(of_source("cross_attn.v_proj")),
            scores: Attention { scale, soft_cap, ..Attention::new(heads, Mask::Full) },
            output: Linear::new(&at("cross_attn.o_proj"), width, queries, bias),
        };
        let [before, after] = ["pre_cross_attn_layernorm", "post_cross_attn_layernorm"].map(|module| {
            let mut norm = VectorSlot::rms_norm(&at(module), width, rms_norm_eps(own));
            norm.weight.0[0].views.push(View::Affine { times: 1.0, plus: 1.0 });
            norm
        });
        layer.cross_attention = Some(Sublayer { output_norm: Some(after), ..Sublayer::new(before, body) });
    }
    joined(config, encoder, decoder, &[DECODER_TABLE])
}

/// T5Gemma 2 has a Gemma 3 on each side. Its decoder has no cross-attention: self-attention also projects the encoder's
/// output to keys and values, and has one softmax over those and its own.
pub(super) fn t5gemma2(config: &Config) -> ModelSpec {
    let (outer, own) = (&section(config, "encoder"), &section(config, "decoder"));
    let mut encoder = side(gemma3(&section(outer, "text_config")), "encoder");
    look_both_ways(&mut encoder.network.main, |window| [(window - 1) / 2, window / 2]);
    let mut decoder = side(gemma3(own), "decoder");
    let (width, bias) = (decoder.hidden_size(), own.or("attention_bias", false));
    if encoder.hidden_size() != width {
        own.invalid("hidden_size", &format!("it must be the encoder's, {}", encoder.hidden_size()));
    }
    for (index, attention) in decoder.network.main.attentions_mut() {
        let Attention { heads, scale, .. } = attention.scores;
        let [keys, values] = ["k_proj", "v_proj"].map(|module| {
            let module = format!("model.decoder.layers.{index}.self_attn.{module}");
            Linear::new(&module, heads.num_kv_heads * heads.head_dim, width, bias)
        });
        let scores = Attention { scale, ..Attention::new(heads, Mask::Full) };
        attention.side = Some(Box::new(SideKeys { origin: SideOrigin::Source(keys.fused_with(values)), scores }));
    }

    let outer = outer.with_aliases(&[("eoi_token_id", "eoi_token_index")]);
    if !outer.peek("eoi_token_index").is_some_and(Value::is_null) {
        let of_decoder = if config.or("tie_word_embeddings", true) { "encoder" } else { "decoder" };
        for (spec, side) in [(&mut encoder, "encoder"), (&mut decoder, of_decoder)] {
            let row = Part::new(format!("model.{side}.embed_tokens.eoi_embedding"), [width]).viewed(View::Transposed);
            let row = MatrixSlot { parts: vec![row], ..spec.network.main.embedding.tokens.clone() };
            spec.network.main.embedding.replaced = Some((outer.or("eoi_token_index", 256_000), row));
        }
    }
    // Transformers runs the encoder's layers within a `text_model`, and leaves that name out of a checkpoint but not
    // out of an adapter.
    for spec in [&mut encoder, &mut decoder] {
        spec.network.main = edited(&spec.network.main, |part| {
            let name = part.name.strip_prefix("model.encoder.").map(|rest| format!("model.encoder.text_model.{rest}"));
            part.alias = name.map(|name| Alias { name, shape: part.shape.clone(), start: 0 });
        });
    }
    let tables = ["model.encoder.embed_tokens", "model.encoder.text_model.embed_tokens", DECODER_TABLE];
    joined(config, encoder, decoder, &tables)
}

fn section(config: &Config, name: &str) -> Config {
    config.require(name);
    let mut section = config.section(name).unwrap_or_else(|| config.clone());
    // The side decides that here.
    section.set("use_bidirectional_attention", false);
    section
}

fn side(mut gemma: ModelSpec, name: &str) -> ModelSpec {
    let names = [
        ["model.", &format!("model.{name}.")],
        ["input_layernorm", "pre_self_attn_layernorm"],
        ["post_attention_layernorm", "post_self_attn_layernorm"],
    ];
    gemma.network.main = renamed(&gemma.network.main, &names);
    gemma
}

/// `reach` gives how many keys a query sees before and after itself, for a `sliding_window`.
fn look_both_ways(encoder: &mut Stack, reach: impl Fn(usize) -> [usize; 2]) {
    for (_, attention) in encoder.attentions_mut() {
        let band = if let Mask::Window(size) = attention.scores.mask { Some(reach(size)) } else { None };
        attention.scores.mask = band.map_or(Mask::Full, |[before, after]| Mask::Band { before, after });
    }
}

/// `tables` are the embeddings that the config may tie to the head.
fn joined(config: &Config, encoder: ModelSpec, mut decoder: ModelSpec, tables: &[&str]) -> ModelSpec {
    let tokens = &decoder.network.main.embedding.tokens;
    decoder.network.head = Head::Tokens(Linear::new(HEAD, tokens.outputs(), tokens.inputs(), false));
    decoder.network.encoder = Some(encoder.network.main);
    let tied = tables.iter().chain([&HEAD]).filter(|_| config.or("tie_word_embeddings", true));
    ModelSpec {
        tied: tied.map(|module| format!("{module}.weight")).collect(),
        source_positions: encoder.positions,
        ..decoder
    }
}
