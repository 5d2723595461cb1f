"""The config of a tiny model of each architecture, at sizes that are multiples of no vector's width."""

from typing import Any

Fields = dict[str, Any]

VOCABULARY = 37

DECODER: Fields = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=[2, 3], pad_token_id=0)
DENSE: Fields = DECODER | dict(
    hidden_size=36, intermediate_size=45, num_hidden_layers=2, num_attention_heads=6, max_position_embeddings=256
)
GROUPED: Fields = DENSE | dict(num_key_value_heads=2)
GPT: Fields = DECODER | dict(n_embd=36, n_layer=2, n_head=3, n_positions=256)

SEQ2SEQ: Fields = dict(vocab_size=VOCABULARY, eos_token_id=2, pad_token_id=0, decoder_start_token_id=0)
T5: Fields = SEQ2SEQ | dict(d_model=20, d_kv=7, d_ff=33, num_layers=3, num_decoder_layers=2, num_heads=3)
BART: Fields = SEQ2SEQ | dict(
    d_model=24,
    max_position_embeddings=256,
    encoder_layers=1,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=2,
    encoder_ffn_dim=41,
    decoder_ffn_dim=29,
)

TINY: dict[str, Fields] = {
    "llama": GROUPED | dict(model_type="llama", tie_word_embeddings=True),
    "llama-biased": GROUPED | dict(model_type="llama", attention_bias=True, mlp_bias=True, head_dim=10),
    "gpt2": GPT | dict(model_type="gpt2", scale_attn_by_inverse_layer_idx=True, n_inner=50),
    "t5": T5 | dict(model_type="t5"),
    "t5-gated": T5 | dict(model_type="t5", feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "bart": BART | dict(model_type="bart", scale_embedding=True, tie_word_embeddings=False),
}
