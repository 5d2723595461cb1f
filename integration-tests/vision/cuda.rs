//! Towers with `--device cuda`, on the stand-ins.

use super::{FLOAT32, ODD_SIZES, ROUNDED, assert_first_logprobs, assert_recorded, tiny};
use crate::support::{Server, Tiny};

fn on_gpu(tiny: &Tiny, flags: &str) -> Server {
    let launch = tiny.launch().on_standins("plain").env("STANDIN_MEMORY", (256 << 20).to_string());
    let limits = "--max-concurrent-requests 8 --max-beams 3 --max-batch-prefill-tokens 32 --max-input-tokens 240";
    launch.flags(limits).flags(flags).start()
}

#[test]
#[ignore = "needs the stand-ins"]
fn towers_match_transformers() {
    let on_one = ["gemma3", "gemma4-clipped", "mistral3", "qwen2-vl", "qwen2-5-vl"].map(|name| (name, 1));
    for (name, shards) in on_one.into_iter().chain([("gemma4", 2), ("qwen3-vl", 2)]) {
        let tiny = tiny(name);
        assert_recorded(&on_gpu(&tiny, &format!("--num-shard {shards}")), &tiny.recording, FLOAT32);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn the_odd_sizes_of_published_towers_work_in_every_precision() {
    for mut tiny in ODD_SIZES.map(tiny) {
        // The stand-ins are slow at these widths.
        tiny.recording["cases"].as_array_mut().unwrap().truncate(1);
        for (flags, tolerance) in [("", FLOAT32)].into_iter().chain(ROUNDED) {
            assert_first_logprobs(&on_gpu(&tiny, flags), &tiny.recording, tolerance);
        }
    }
}
