//! Towers with `--device cuda`, on the stand-ins.

use super::{FLOAT32, assert_recorded, tiny};

#[test]
#[ignore = "needs the stand-ins"]
fn towers_match_transformers() {
    let kinds =
        [("gemma3", 1), ("gemma4", 2), ("gemma4-clipped", 1), ("mistral3", 1), ("qwen2-5-vl", 1), ("qwen3-vl", 2)];
    for (name, shards) in kinds {
        let tiny = tiny(name);
        let launch = tiny.launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
        let limits = "--max-concurrent-requests 8 --max-beams 3 --max-batch-prefill-tokens 32 --max-input-tokens 240";
        assert_recorded(
            &launch.flags(limits).flags(&format!("--num-shard {shards}")).start(),
            &tiny.recording,
            FLOAT32,
        );
    }
}
