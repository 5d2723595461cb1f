//! Models that need no download.

use clap::ValueEnum;
use penstock_model::Model;
use penstock_protocol::{LoadError, Precision};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Shape {
    #[value(name = "llama-3-8b")]
    Llama3,
    #[value(name = "gpt-j-6b")]
    GptJ,
    FlanT5Xl,
    #[value(name = "qwen3-30b-a3b")]
    Qwen3Moe,
    #[value(name = "qwen3.5-9b")]
    QwenHybrid,
    TinyLlama,
    TinyT5,
    TinyMixtral,
}

impl Shape {
    pub fn name(self) -> String {
        self.to_possible_value().map_or(String::new(), |value| value.get_name().into())
    }

    /// Its name, when it is cut to so many `layers`.
    pub fn name_with(self, layers: Option<usize>) -> String {
        layers.map_or_else(|| self.name(), |layers| format!("{} at depth {layers}", self.name()))
    }

    pub fn is_mixture(self) -> bool {
        matches!(self, Self::Qwen3Moe | Self::TinyMixtral)
    }

    /// Without a `precision`, in the 16-bit type that it is usually served in.
    pub fn model(self, precision: Option<Precision>) -> Result<Model, LoadError> {
        self.model_with(None, precision)
    }

    /// With so many `layers` in each stack, in place of its own number.
    pub fn model_with(self, layers: Option<usize>, precision: Option<Precision>) -> Result<Model, LoadError> {
        let usual = if self == Self::GptJ { Precision::Float16 } else { Precision::Bfloat16 };
        Model::random(&self.config(layers), precision.unwrap_or(usual))
    }

    /// Its `config.json`.
    pub fn config(self, layers: Option<usize>) -> Value {
        let mut config = self.whole_config();
        for field in ["num_hidden_layers", "n_layer", "num_layers"] {
            if let Some((own, layers)) = config.get_mut(field).zip(layers) {
                *own = layers.into();
            }
        }
        config
    }

    fn whole_config(self) -> Value {
        match self {
            Self::Llama3 => json!({
                "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
                "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
                "max_position_embeddings": 8192, "rope_theta": 5e5, "rms_norm_eps": 1e-5,
            }),
            Self::GptJ => json!({
                "model_type": "gptj", "vocab_size": 50_400, "n_embd": 4096, "n_layer": 28, "n_head": 16,
                "rotary_dim": 64, "n_positions": 2048,
            }),
            Self::FlanT5Xl => json!({
                "model_type": "t5", "vocab_size": 32_128, "d_model": 2048, "d_ff": 5120, "num_layers": 24,
                "num_heads": 32, "d_kv": 64, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false,
                "decoder_start_token_id": 0,
            }),
            Self::Qwen3Moe => json!({
                "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048, "moe_intermediate_size": 768,
                "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
                "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true,
                "max_position_embeddings": 40_960, "rope_theta": 1e6,
            }),
            Self::QwenHybrid => json!({
                "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288,
                "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
                "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
                "max_position_embeddings": 262_144, "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            }),
            Self::TinyLlama => json!({
                "model_type": "llama", "vocab_size": 61, "hidden_size": 32, "intermediate_size": 48,
                "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
                "max_position_embeddings": 256,
            }),
            Self::TinyT5 => json!({
                "model_type": "t5", "vocab_size": 61, "d_model": 32, "d_ff": 48, "num_layers": 2,
                "num_heads": 2, "d_kv": 12, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false,
                "decoder_start_token_id": 0,
            }),
            Self::TinyMixtral => json!({
                "model_type": "mixtral", "vocab_size": 61, "hidden_size": 32, "intermediate_size": 24,
                "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
                "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 256,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_named_shapes_have_as_many_weights_as_the_models() {
        let sizes = [
            (Shape::Llama3, 8030),
            (Shape::GptJ, 6051),
            (Shape::FlanT5Xl, 2850),
            (Shape::Qwen3Moe, 30_532),
            (Shape::QwenHybrid, 8954),
        ];
        for (shape, millions) in sizes {
            let weights = shape.model(Some(Precision::Float32)).unwrap().weight_bytes() / 4;
            assert!(weights.abs_diff(millions * 1_000_000) < 1_000_000, "{} has {weights}", shape.name());
        }
    }
}
