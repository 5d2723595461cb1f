use std::collections::BTreeMap;

use penstock_ops::{Attention, Mask, Norm};
use serde_json::{Map, Value, json};

use super::common::{Dense, FeedForward, Layer, Linear, heads, set_sliding_window};
use super::gemma::sandwiched;
use super::llama::{add_rope_by_layer_type, rms_norm_eps};
use super::moe::{Moe, STACKED, Saved, Stacking, gated_mlp};
use crate::config::Config;
use crate::spec::{
    self, BranchNorms, Heads, MatrixSlot, ModelSpec, PerLayerInputs, PerLayerPiece, Scalar, SelfAttention, Sublayer,
    VectorSlot, View,
};

/// Gemma 4 is Gemma 3 with larger heads in its full-attention layers, a norm of the values, and a saved scale after each
/// layer. It may share keys and values between layers, give each layer an embedding, and have experts beside each MLP.
pub(super) fn gemma4(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"max_position_embeddings": 131_072, "sliding_window": 512}));
    let mut spec = dense(config);
    if config.or("enable_moe_block", false) {
        add_experts(config, &mut spec);
    }
    if config.optional::<usize>("hidden_size_per_layer_input") != Some(0) {
        spec.network.main.embedding.per_layer = Some(per_layer_inputs(config, &spec));
    }
    with_layer_scalars(spec)
}

/// The text model of the Gemma 4 that has no towers. It has neither per-layer embeddings nor experts.
pub(super) fn gemma4_unified(config: &Config) -> ModelSpec {
    with_layer_scalars(dense(
        &config.with_defaults(json!({"max_position_embeddings": 262_144, "sliding_window": 1024})),
    ))
}

fn dense(config: &Config) -> ModelSpec {
    let mut config = config.with_defaults(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    // This value concerns only the tokens of images.
    if config.peek("use_bidirectional_attention").is_some_and(|it| it == "vision") {
        config.set("use_bidirectional_attention", ());
    }
    let (mut spec, mut slides) = sandwiched(&config, 6);
    // Transformers gives the last layer full attention, whatever the config says.
    slides.last_mut().into_iter().for_each(|last| *last = false);
    let (hidden_size, layers, usual) = (spec.hidden_size(), slides.len(), spec.network.main.heads());
    let first_shared = layers.saturating_sub(config.or("num_kv_shared_layers", 0));
    let all_heads = heads_by_layer(&config, usual, &slides);
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let kv_from = (0..first_shared).rfind(|&other| index >= first_shared && slides[other] == slides[index]);
        if index >= first_shared && kv_from.is_none_or(|other| all_heads[other] != all_heads[index]) {
            let reason = "each such layer needs an earlier one of its type and with its heads, whose keys it reads";
            config.invalid("num_kv_shared_layers", reason);
            break;
        }
        let keys_are_values = !slides[index] && config.or("attention_k_eq_v", false);
        let attention = attention(&config, index, hidden_size, all_heads[index], kv_from, keys_are_values);
        layer.mixer.body = spec::Mixer::Attention(attention);
        if kv_from.is_some() && config.or("use_double_wide_mlp", false) {
            let size = 2 * config.size("intermediate_size", 9216);
            layer.feed_forward.body =
                FeedForward::Dense(gated_mlp(&format!("model.layers.{index}.mlp"), hidden_size, size));
        }
    }
    set_sliding_window(&config, &mut spec, |index| slides[index]);
    add_rope_by_layer_type(&config, &mut spec, &slides, [(None, 1e6), (None, 1e4)]);
    spec
}

/// The published configs give the heads of the full-attention layers, and transformers saves those of each layer.
fn heads_by_layer(config: &Config, usual: Heads, slides: &[bool]) -> Vec<Heads> {
    let read = |fields: &Config, [kv_field, size_field]: [&str; 2], size: usize| {
        heads(config, usual.num_heads, fields.size(kv_field, usual.num_kv_heads), fields.size(size_field, size))
    };
    if config.peek("per_layer_config").is_none() {
        let has_own = config.or("attention_k_eq_v", false) && config.has("num_global_key_value_heads");
        let kv_field = if has_own { "num_global_key_value_heads" } else { "num_key_value_heads" };
        let global = read(config, [kv_field, "global_head_dim"], 512);
        return slides.iter().map(|&slides| if slides { usual } else { global }).collect();
    }
    const FIELDS: [&str; 2] = ["num_key_value_heads", "head_dim"];
    let (mut all, listed) = (vec![usual; slides.len()], config.section("per_layer_config"));
    for (key, fields) in config.or::<BTreeMap<String, Map<String, Value>>>("per_layer_config", BTreeMap::new()) {
        let Some(own) = listed.as_ref().and_then(|listed| listed.section(&key)) else { continue };
        for field in fields.keys().filter(|field| !FIELDS.contains(&field.as_str())) {
            own.unsupported(field, "A layer may have its own `head_dim` and `num_key_value_heads`.");
        }
        match key.parse().ok().and_then(|index: usize| all.get_mut(index)) {
            Some(heads) => *heads = read(&own, FIELDS, usual.head_dim),
            None => config.invalid("per_layer_config", "each key must be the index of a layer"),
        }
    }
    let differs = |a: usize| (0..a).any(|b| slides[a] == slides[b] && all[a].head_dim != all[b].head_dim);
    if (0..all.len()).any(differs) {
        config.invalid("per_layer_config", "layers of one type share their RoPE, so they need one `head_dim`");
    }
    all
}

fn attention(
    config: &Config,
    index: usize,
    hidden_size: usize,
    heads: Heads,
    kv_from: Option<usize>,
    keys_are_values: bool,
) -> SelfAttention<MatrixSlot, VectorSlot> {
    let at = |module: &str| format!("model.layers.{index}.self_attn.{module}");
    let (size, eps, bias) = (heads.head_dim, rms_norm_eps(config), config.or("attention_bias", false));
    let project = |module: &str, count: usize| Linear::new(&at(module), count * size, hidden_size, bias);
    let output = Linear::new(&at("o_proj"), hidden_size, heads.num_heads * size, bias);
    let mut it = SelfAttention::new(project("q_proj", heads.num_heads), Attention::new(heads, Mask::Causal), output);
    let mut key_norm = VectorSlot::weightless_norm(size, eps);
    if kv_from.is_none() {
        let values = project(if keys_are_values { "k_proj" } else { "v_proj" }, heads.num_kv_heads);
        it.input = it.input.fused_with(project("k_proj", heads.num_kv_heads)).fused_with(values);
        it.value_norm = Some(std::mem::replace(&mut key_norm, VectorSlot::rms_norm(&at("k_norm"), size, eps)));
    }
    it.scores.scale = 1.0;
    SelfAttention { kv_from, head_norms: Some([VectorSlot::rms_norm(&at("q_norm"), size, eps), key_norm]), ..it }
}

/// The MLP becomes the shared expert. It, the router and the routed experts each have norms of their own.
fn add_experts(config: &Config, spec: &mut ModelSpec) {
    ["num_experts", "top_k_experts", "moe_intermediate_size"].into_iter().for_each(|field| config.require(field));
    let (hidden_size, eps, layers) = (spec.hidden_size(), rms_norm_eps(config), &mut spec.network.main.layers);
    let experts = Moe::count(config, "num_experts", 1, layers.len());
    let (top_k, size) = (config.count("top_k_experts", 1, experts), config.size("moe_intermediate_size", 1));
    let saved = Saved::Stacked(STACKED, Stacking::Plain);
    let routed = Moe { router: "router.proj", saved, ..Moe::new(experts, top_k, hidden_size, size) };
    for (index, Layer { feed_forward, .. }) in layers.iter_mut().enumerate() {
        let at = |name: &str| format!("model.layers.{index}.{name}");
        let norm = |module: &str| VectorSlot::rms_norm(&at(module), hidden_size, eps);
        let mut moe = routed.build(&format!("model.layers.{index}"));
        moe.routing.expert_scales = Some(VectorSlot::new(at("router.per_expert_scale"), experts));
        let router = Norm { weight: VectorSlot::new(at("router.scale"), hidden_size), ..norm("router.norm") };
        moe.norms = Some(BranchNorms {
            router: scaled(router, (hidden_size as f64).sqrt().recip()),
            input: norm("pre_feedforward_layernorm_2"),
            output: norm("post_feedforward_layernorm_2"),
            shared_output: norm("post_feedforward_layernorm_1"),
        });
        if let FeedForward::Dense(mlp) = std::mem::replace(&mut feed_forward.body, FeedForward::Absent) {
            moe.shared = Some(mlp);
        }
        feed_forward.body = moe.into();
    }
}

/// The sum of the table's row and the projection is divided by √2, which is folded into both. The projection is divided
/// by the root of the hidden size before its norm, which is folded into that norm's epsilon.
fn per_layer_inputs(config: &Config, spec: &ModelSpec) -> PerLayerInputs<MatrixSlot, VectorSlot> {
    let (hidden_size, eps, stack) = (spec.hidden_size(), rms_norm_eps(config), &spec.network.main);
    let (width, layers) = (config.count("hidden_size_per_layer_input", 256, 1 << 14), stack.layers.len());
    let rows = config.size("vocab_size_per_layer_input", 262_144);
    if rows < stack.embedding.tokens.outputs() {
        config.invalid("vocab_size_per_layer_input", "it must be at least `vocab_size`");
    }
    // No piece of the table is then larger than the token embeddings.
    let layers_per_piece = (hidden_size / width).max(1);
    let piece = |first: usize| {
        let own = first * width..layers.min(first + layers_per_piece) * width;
        let mut table = MatrixSlot::table("model.embed_tokens_per_layer", rows, layers * width);
        let mut projection = MatrixSlot::table("model.per_layer_model_projection", layers * width, hidden_size);
        table.parts[0].views.push(View::Columns(own.clone()));
        projection.parts[0].views.push(View::Range(own));
        PerLayerPiece { table, projection }
    };
    let sublayer = |index: usize| {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        let up = Linear::new(&at("per_layer_input_gate"), width, hidden_size, false);
        let body = Dense::new(up, Linear::new(&at("per_layer_projection"), hidden_size, width, false));
        let output_norm = Some(VectorSlot::rms_norm(&at("post_per_layer_input_norm"), hidden_size, eps));
        Sublayer { norm: None, body, output_norm, stream_scale: None }
    };
    let norm = VectorSlot::rms_norm("model.per_layer_projection_norm", width, eps * hidden_size as f32);
    PerLayerInputs {
        width,
        layers_per_piece,
        pieces: (0..layers).step_by(layers_per_piece).map(piece).collect(),
        held: stack.embedding.held.clone(),
        scale: (width as f32 / 2.0).sqrt(),
        norm: scaled(norm, 0.5_f64.sqrt()),
        sublayers: (0..layers).map(sublayer).collect(),
    }
}

fn scaled(mut norm: Norm<VectorSlot>, times: f64) -> Norm<VectorSlot> {
    norm.weight.0[0].views.push(View::Affine { times, plus: 0.0 });
    norm
}

/// Each layer's scalar follows its last sublayer.
fn with_layer_scalars(mut spec: ModelSpec) -> ModelSpec {
    let stack = &mut spec.network.main;
    for (index, layer) in stack.layers.iter_mut().enumerate() {
        let per_layer = stack.embedding.per_layer.as_mut().map(|it| &mut it.sublayers[index].stream_scale);
        let slot = VectorSlot::new(format!("model.layers.{index}.layer_scalar"), 1);
        *per_layer.unwrap_or(&mut layer.feed_forward.stream_scale) = Some(Scalar { slot, value: 1.0 });
    }
    spec
}
