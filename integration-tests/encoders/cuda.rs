//! With `--device cuda`, on the stand-ins.

use super::assert_recorded;
use crate::support::Tiny;

#[test]
#[ignore = "needs the stand-ins"]
fn encoders_match_transformers_on_one_gpu_and_two() {
    for (name, flags, tolerance) in [
        ("bert-pooled", "", 2e-3),
        ("bert-reranker", "--num-shard 2", 2e-3),
        ("mpnet-classifier", "--batch-invariant", 2e-3),
        ("t5-encoder", "--num-shard 2", 2e-3),
        ("bart-classifier", "--num-shard 2", 2e-3),
        ("t5-classifier", "", 2e-3),
        ("gemma3-classifier", "", 2e-3),
        ("qwen3-embedder", "--dtype float16", 0.05),
        ("mt5-reranker", "--dtype float16", 0.05),
        ("bert", "--dtype float16", 0.05),
        ("bert", "--dtype float16 --quantize int8", 0.2),
    ] {
        let tiny = Tiny::encoder(name);
        let launch = tiny.launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
        assert_recorded(
            &launch.flags("--max-batch-prefill-tokens 48").flags(flags).start(),
            &tiny.recording,
            tolerance,
        );
    }
}
