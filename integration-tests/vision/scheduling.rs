//! A reply to images does not depend on how it was computed, and no image is encoded more often than it must be.

use serde_json::{Value, json};

use super::{FLOAT32, assert_recorded, illustrated, tiny};
use crate::supervision::{freeze, kill_a_shard};
use crate::support::{Server, at_once, with};

const LONG: &str = "t4 t5 t6 [3 32x56] t9 [1 40x24] t7 t8 t9 t7 t8";

/// Each family treats the rows of an image in another way: bidirectionally, by M-RoPE with DeepStack, or in a hybrid.
const KINDS: [&str; 3] = ["gemma3", "qwen3-vl", "qwen3-5"];

fn replies(server: &Server) -> Vec<Value> {
    let base = json!({"max_new_tokens": 30, "ignore_eos": true});
    let searches =
        [json!({"decoder_input_details": true}), json!({"num_beams": 3}), json!({"seed": 3, "do_sample": true})];
    let prompts = [LONG, "t7 [2 40x24] t5", "t7 [5 24x24]"];
    let requests = Vec::from_iter(prompts.iter().flat_map(|prompt| searches.iter().map(move |it| (prompt, it))));
    at_once(&requests, |(prompt, search)| server.generate(&illustrated(prompt), with(&base, (*search).clone())))
}

#[test]
fn no_bit_of_a_reply_depends_on_chunks_caches_preemption_or_drafts() {
    for tiny in KINDS.map(tiny) {
        let expected = replies(&tiny.launch().flags("--disable-prefix-cache --speculate 0").start());
        for flags in ["--max-batch-prefill-tokens 1", "--max-batch-prefill-tokens 45 --speculate 4"] {
            let server = tiny.launch().flags(flags).flags("--max-batch-total-tokens 320").start();
            assert_eq!(replies(&server), expected, "{flags}");
        }
    }
}

#[test]
fn an_image_is_encoded_once_whatever_text_comes_with_it() {
    for tiny in KINDS.map(tiny) {
        let server = tiny.launch().start();
        for (prompt, encoded) in [("t5 [1 40x24] t6", 1.0), ("t9 t8 [1 40x24] t6 [2 40x24]", 2.0), (LONG, 3.0)] {
            server.generate(&illustrated(prompt), json!({"max_new_tokens": 1}));
            assert_eq!(server.metric("penstock_encoded_images"), encoded, "{prompt}");
        }
    }
}

#[test]
fn a_restart_loses_no_image() {
    let tiny = tiny("qwen3-vl");
    let server = tiny.launch().flags("--max-batch-prefill-tokens 16").start();
    // The new shards lack what the old ones had encoded.
    assert_recorded(&server, &tiny.recording, FLOAT32);
    freeze(&server);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_recorded(&server, &tiny.recording, FLOAT32));
        kill_a_shard(&server);
    });
}

#[test]
fn a_draft_model_that_never_sees_the_images_changes_no_answer() {
    let (tiny, draft) = (tiny("qwen3-vl"), tiny("qwen3-vl"));
    let server = tiny.launch().flags(&format!("--speculate 3 --draft-model-id {}", draft.folder().display())).start();
    assert_recorded(&server, &tiny.recording, FLOAT32);
}
