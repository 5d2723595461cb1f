//! Drafts from a second model.

use serde_json::json;

use super::{OFF, assert_some_hit_and_some_missed, assert_unchanged, counts, one_by_one, words};
use crate::support::{Launch, MockHub, Tiny, assert_mentions};

pub(super) const DEEP: usize = 16;

/// The tiny model `name` with many more decoder layers, which change little. So `name` itself drafts well for it.
pub(super) fn deepened(name: &str) -> Tiny {
    let (prefix, field) = match name {
        "gpt2" => ("transformer.h.", "n_layer"),
        "t5-gated" | "longt5-global" => ("decoder.block.", "num_decoder_layers"),
        _ => ("model.layers.", "num_hidden_layers"),
    };
    let mut tiny = Tiny::new(name);
    let is_hybrid = name == "qwen3-5";
    add_faint_layers(&mut tiny, prefix, if is_hybrid { 3 } else { 2 });
    if is_hybrid {
        let types = (0..DEEP).map(|layer| if matches!(layer, 0 | 2) { "linear_attention" } else { "full_attention" });
        tiny.set("config.json", json!({"layer_types": Vec::from_iter(types)}));
    }
    tiny.set("config.json", json!({field: DEEP}));
    tiny
}

/// Makes each layer from `first` on a faint copy of layer 1.
fn add_faint_layers(tiny: &mut Tiny, prefix: &str, first: usize) {
    for (name, (shape, values)) in tiny.tensors.clone() {
        if let Some(rest) = name.strip_prefix(&format!("{prefix}1.")) {
            let faint = (shape, values.iter().map(|value| value * 0.2).collect());
            tiny.tensors.extend((first..DEEP).map(|layer| (format!("{prefix}{layer}.{rest}"), faint.clone())));
        }
    }
    tiny.save("model.safetensors", &tiny.tensors);
}

pub(super) fn drafted_by(launch: Launch, draft: &Tiny) -> Launch {
    launch.env("DRAFT_MODEL_ID", draft.folder())
}

/// Cuts a table to so many `rows`, or fills it up with copies of its first ones.
fn resize(tiny: &mut Tiny, table: &str, field: &str, rows: usize) {
    let (shape, values) = tiny.tensors.get_mut(table).unwrap();
    shape[0] = rows;
    *values = values.iter().cycle().take(rows * shape[1]).copied().collect();
    tiny.save("model.safetensors", &tiny.tensors);
    tiny.set("config.json", json!({field: rows}));
}

fn check(served: &Tiny, draft: &Tiny, flags: &str, case: &str) {
    let launch = || served.launch().flags(flags);
    let server = assert_unchanged(launch(), drafted_by(launch(), draft), 160, case);
    assert_some_hit_and_some_missed(&server, "model", case);
}

#[test]
fn a_draft_model_changes_no_reply() {
    let cases = [("llama", ""), ("mistral", ""), ("phi3-longrope", ""), ("t5-gated", ""), ("longt5-global", "")];
    for (name, flags) in cases.into_iter().chain([("llama", "--num-shard 2"), ("t5-gated", "--num-shard 2")]) {
        check(&deepened(name), &Tiny::new(name), flags, &format!("{name} {flags}"));
    }
}

#[test]
fn a_draft_model_drafts_under_a_grammar() {
    let (served, draft) = (deepened("llama"), Tiny::new("llama"));
    // It forbids a few tokens, which the draft model may propose, and it ends within a draft.
    let grammar = json!({"type": "regex", "value": "( ?t([1-9]|[1-3][0-79])){45}"});
    let requests =
        [3, 6, 9].map(|count| (words(count), json!({"max_new_tokens": 60, "grammar": grammar, "top_n_tokens": 2})));
    for flags in ["", "--num-shard 2"] {
        let launch = || served.launch().flags(flags);
        let [plain, server] = [launch().flags(OFF).start(), drafted_by(launch(), &draft).start()];
        assert_eq!(one_by_one(&server, &requests), one_by_one(&plain, &requests));
        assert_some_hit_and_some_missed(&server, "model", flags);
    }
}

#[test]
fn a_hybrid_drafts_for_a_hybrid() {
    let (served, draft) = (deepened("qwen3-5"), Tiny::new("qwen3-5"));
    for flags in ["", "--num-shard 2"] {
        let launch = || served.launch().flags(flags);
        let server = assert_unchanged(launch(), drafted_by(launch(), &draft), 1024, flags);
        let [drafted, accepted] = counts(&server, "model");
        assert_some_hit_and_some_missed(&server, "model", flags);
        assert!(accepted > drafted / 2.0, "the draft model lost its state: {accepted} of {drafted}");
    }
}

#[test]
fn a_quantized_model_and_its_draft_model_change_no_reply() {
    for (name, flags) in [("llama", "--quantize int4"), ("t5-gated", "--quantize int8")] {
        check(&deepened(name), &Tiny::new(name), flags, flags);
    }
}

#[test]
fn a_draft_model_may_have_fewer_positions_and_more_or_fewer_ids() {
    let served = deepened("gpt2");
    for (table, field, rows) in [("wpe", "n_positions", 40), ("wte", "vocab_size", 24), ("wte", "vocab_size", 64)] {
        let mut draft = Tiny::new("gpt2");
        resize(&mut draft, &format!("transformer.{table}.weight"), field, rows);
        check(&served, &draft, "", &format!("{field} {rows}"));
    }
}

#[test]
fn a_draft_model_that_is_wrong_or_broken_is_soon_left_alone() {
    let (served, mut broken) = (deepened("llama"), Tiny::new("llama"));
    broken.tensors.get_mut("model.norm.weight").unwrap().1.fill(f32::NAN);
    broken.save("model.safetensors", &broken.tensors);
    let parameters = json!({"max_new_tokens": 200, "ignore_eos": true, "no_repeat_ngram_size": 2});
    let expected = served.launch().flags(OFF).start().generate(&words(5), parameters.clone());
    // The second has other cache groups, too.
    for draft in [broken, Tiny::new("gemma3")] {
        let server = drafted_by(served.launch(), &draft).start();
        assert_eq!(server.generate(&words(5), parameters.clone()), expected);
        assert!(counts(&server, "model")[0] < 40.0, "{:?}", counts(&server, "model"));
    }
}

#[test]
fn a_drafted_token_that_is_not_finite_fails_nobody() {
    let (mut served, mut draft) = (deepened("llama-biased"), Tiny::new("llama-biased"));
    let (shape, embedding) = served.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embedding[shape[1]] = f32::NAN;
    served.save("model.safetensors", &served.tensors);
    // The draft model now often says that token.
    let (shape, head) = draft.tensors.get_mut("lm_head.weight").unwrap();
    head[shape[1]..2 * shape[1]].iter_mut().for_each(|weight| *weight *= 1e4);
    draft.save("model.safetensors", &draft.tensors);
    let parameters = json!({"max_new_tokens": 40, "ignore_eos": true, "logit_bias": {"1": -100}});
    let [plain, server] = [served.launch().flags(OFF).start(), drafted_by(served.launch(), &draft).start()];
    for inputs in [14, 15, 16].map(words) {
        assert_eq!(server.generate(&inputs, parameters.clone()), plain.generate(&inputs, parameters.clone()));
    }
    // A sequence that has met such a draft gets no more.
    assert!(counts(&server, "model")[0] + counts(&server, "ngrams")[0] < 30.0, "no draft had that token");
}

#[test]
fn a_draft_model_comes_from_the_hub_and_is_refused_before_any_weights_are_downloaded() {
    let (hub, served, stranger) = (MockHub::start(), deepened("llama"), Tiny::new("llama"));
    let vocabulary = json!({"type": "WordLevel", "vocab": {"t0": 0, "t1": 1, "other": 2}, "unk_token": "t0"});
    stranger.set("tokenizer.json", json!({"model": vocabulary}));
    let repositories =
        [("large", &served), ("small", &Tiny::new("llama")), ("stranger", &stranger), ("t5", &Tiny::new("t5"))];
    repositories.iter().for_each(|(name, tiny)| _ = hub.push(&format!("org/{name}"), "main", tiny.folder()));
    let launch = |draft: &str| hub.launch("org/large").flags(&format!("--draft-model-id org/{draft}"));

    assert_mentions(&launch("stranger").refusal(), &["--draft-model-id", "\"other\" as id 2", "\"t2\"", "family"]);
    assert_mentions(&launch("t5").refusal(), &["--draft-model-id", "is an encoder-decoder", "is a decoder"]);
    assert_mentions(&launch("absent").refusal(), &["--draft-model-id", "org/absent"]);
    assert_eq!(hub.weight_downloads().len(), 0);
    assert_mentions(&launch("absent").flags(OFF).start().start_log, &["--draft-model-id has no effect"]);
    let server = launch("small").start();
    server.generate(&words(5), json!({"max_new_tokens": 20, "no_repeat_ngram_size": 2}));
    assert!(counts(&server, "model")[1] > 0.0);
}

#[test]
fn a_draft_models_cache_counts_in_the_size_of_the_pool() {
    let (served, draft) = (Tiny::new("llama"), Tiny::new("llama"));
    let [alone, beside] = [served.launch(), drafted_by(served.launch(), &draft)]
        .map(|launch| launch.flags("--max-batch-total-tokens 1024").start().start_log.clone());
    assert_mentions(&alone, &["1024 tokens, of up to 192.00 KiB"]);
    assert_mentions(&beside, &["1024 tokens, of up to 384.00 KiB", "seldom be used"]);
}

#[test]
fn a_draft_model_needs_a_head_for_each_shard() {
    let (served, draft) = (Tiny::new("llama"), Tiny::new("gpt2"));
    let refusal = drafted_by(served.launch(), &draft).flags("--num-shard 4").refusal();
    assert_mentions(&refusal, &["the draft model splits over at most 3", "--num-shard"]);
}
