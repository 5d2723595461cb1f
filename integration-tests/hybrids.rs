//! A model with recurrent layers is as exact as any other, and its prefix cache as useful. `speculation` has its drafts.

use serde_json::{Value, json};

use crate::batching::{assert_invariant, requests, ways};
use crate::supervision::{freeze, kill_a_shard};
use crate::support::{Launch, Server, Tiny, assert_mentions, at_once, eventually, with};

/// A delta net, the same with sparse attention and n-gram embeddings, short convolutions beside a sliding window,
/// Mamba-2, and Mamba-2 without any attention.
pub const HYBRIDS: [&str; 5] = ["qwen3-5", "qwen4-moe", "lfm3", "nemotron-h", "granite-mamba"];
const COLD: &str = "--disable-prefix-cache --speculate 0";

fn hybrid(name: &str) -> Tiny {
    let tiny = Tiny::new(name);
    tiny.set("config.json", json!({"max_position_embeddings": 262_144}));
    tiny
}

fn launch(tiny: &Tiny) -> Launch {
    tiny.launch().flags("--threads 1")
}

/// Texts of different topics part at their first word.
fn text(topic: usize, words: usize) -> String {
    (0..words).map(|at| format!("t{} ", 4 + (topic + at * at + at / 7) % 23)).collect()
}

/// The tokens that came from the cache, and the reply with its logprobs.
fn complete(server: &Server, prompt: &str, max_tokens: usize) -> (u64, Value) {
    let body = json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "logprobs": 2});
    let mut reply = server.json("/v1/completions", &body);
    (reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(), reply["choices"][0].take())
}

#[test]
fn chunks_of_one_token_or_shorter_than_the_convolution_change_no_bit() {
    for name in HYBRIDS {
        let tiny = hybrid(name);
        let replies = [512, 1, 2, 3].map(|chunk| {
            let server = launch(&tiny).flags(&format!("--max-batch-prefill-tokens {chunk}")).start();
            let parameters = json!({"max_new_tokens": 6, "ignore_eos": true, "decoder_input_details": true});
            [1, 2, 37].map(|words| server.generate(&text(words, words), parameters.clone()))
        });
        replies.iter().for_each(|reply| assert_eq!(reply, &replies[0], "{name}"));
    }
}

#[test]
fn company_beams_and_preemption_change_no_bit() {
    for (name, flags) in HYBRIDS.map(|name| (name, "")).into_iter().chain([("qwen3-5", "--num-shard 2")]) {
        let (tiny, inputs) = (hybrid(name), [text(0, 70), text(0, 50) + &text(1, 9), text(2, 3), text(3, 70)]);
        assert_invariant(
            || tiny.launch().flags(flags),
            240,
            &requests(&inputs.each_ref().map(String::as_str), &ways()),
        );
    }
}

#[test]
fn a_hit_resumes_attention_where_the_state_does_and_leaves_a_snapshot_where_the_prompts_part() {
    for name in HYBRIDS {
        let tiny = hybrid(name);
        let [cold, server] = [COLD, ""].map(|flags| launch(&tiny).flags(flags).start());
        // The prompts share nine blocks, and the first leaves states after eight and ten.
        let cached = [1, 2, 3].map(|topic| {
            let prompt = text(0, 150) + &text(topic, 60);
            let (cached, reply) = complete(&server, &prompt, 8);
            assert_eq!(reply, complete(&cold, &prompt, 8).1, "{name}");
            cached
        });
        assert_eq!(cached, [0, 128, 144], "{name}");
    }
}

#[test]
fn a_next_turn_is_cached_whether_the_template_keeps_the_reply_or_drops_it() {
    for name in HYBRIDS {
        let tiny = hybrid(name);
        let [cold, server] = [COLD, "--max-batch-total-tokens 1024"].map(|flags| launch(&tiny).flags(flags).start());
        let (_, reply) = complete(&server, &text(0, 306), 70);
        let kept = format!("{}{} {}", text(0, 306), reply["text"].as_str().unwrap(), text(1, 20));
        // The prompt's last three tokens go with the reply, and they cross a block's boundary.
        let dropped = text(0, 303) + &text(2, 20);
        for (prompt, cached) in [(kept, 368), (dropped, 288)] {
            assert_eq!(complete(&server, &prompt, 8), (cached, complete(&cold, &prompt, 8).1), "{name}");
        }
    }
}

#[test]
fn streams_and_beams_go_on_after_a_shard_is_killed() {
    let tiny = hybrid("qwen3-5");
    let server = tiny.launch().flags("--num-shard 2 --threads 2 --speculate 0").start();
    let base = json!({"max_new_tokens": 1500, "ignore_eos": true});
    let bodies = [json!({"num_beams": 3, "max_new_tokens": 400}), json!({"seed": 7, "temperature": 1.2})]
        .map(|more| json!({"inputs": text(0, 40), "parameters": with(&base, more)}));
    let calm = at_once(&bodies, |body| Vec::from_iter(server.events("/generate_stream", body)));
    let mut streams = bodies.each_ref().map(|body| server.events("/generate_stream", body).peekable());
    assert!(streams[1].peek().is_some());
    freeze(&server);
    assert!(server.metric("tgi_batch_current_size") > 0.0);
    kill_a_shard(&server);
    assert_eq!(streams.map(Vec::from_iter).to_vec(), calm);
}

#[test]
fn with_few_slots_choices_take_turns_and_too_many_beams_are_refused() {
    let tiny = hybrid("qwen3-5");
    let [roomy, server] = ["", "--max-batch-total-tokens 512"].map(|flags| launch(&tiny).flags(flags).start());
    assert_mentions(&server.start_log, &["recurrent state for 8 sequences", "262144 tokens is cut to the 512"]);
    assert!(!roomy.start_log.contains("is cut to"), "{}", roomy.start_log);

    let body = json!({"prompt": text(0, 40), "n": 20, "seed": 1, "max_tokens": 12, "logprobs": 1});
    assert_eq!(server.json("/v1/completions", &body)["choices"], roomy.json("/v1/completions", &body)["choices"]);
    let beams = |width: usize| json!({"num_beams": width, "max_new_tokens": 12});
    assert_eq!(server.generate(&text(0, 9), beams(5)), roomy.generate(&text(0, 9), beams(5)));
    let refusal = server.post("/generate", &json!({"inputs": "t5", "parameters": beams(6)}));
    assert_eq!(refusal.status(), 422);
    assert_mentions(&refusal.text().unwrap(), &["num_beams", "at most 5", "--max-batch-total-tokens"]);

    eventually("the slots are free", || server.metric("penstock_state_slots_in_use") == 0.0);
    assert!(server.metric("penstock_state_slots") == 8.0 && server.metric("penstock_state_snapshots") > 0.0);
}

#[test]
fn inspect_gives_the_size_of_a_state() {
    let state_bytes = |name: &str| {
        let report = Launch::inspect(Tiny::new(name).folder()).flags("--json").output().1;
        serde_json::from_str::<Value>(&report).unwrap()["state_bytes"].clone()
    };
    // Each of two layers has six heads of 7 by 5, and the last four inputs of a convolution over 72 channels.
    assert_eq!([state_bytes("qwen3-5"), state_bytes("llama")], [2 * (6 * 7 * 5 + 4 * 72) * 4, 0]);
}

#[test]
fn a_classifier_scores_as_the_same_rows_of_the_lm_head_do() {
    let (generator, mut tiny) = (hybrid("qwen3-5"), hybrid("qwen3-5"));
    let (shape, head) = tiny.tensors.remove("lm_head.weight").unwrap();
    tiny.tensors.insert("score.weight".into(), (vec![2, shape[1]], head[4 * shape[1]..6 * shape[1]].to_vec()));
    tiny.save("model.safetensors", &tiny.tensors);
    tiny.set("config.json", json!({"architectures": ["Qwen3_5ForSequenceClassification"], "num_labels": 2}));
    let [generator, classifier] = [&generator, &tiny].map(|tiny| launch(tiny).flags("--max-input-tokens 99").start());
    at_once(&[1, 3, 40], |&words| {
        let [first, second] = ["t4", "t5"].map(|word| {
            let parameters = json!({"max_new_tokens": 1, "decoder_input_details": true});
            generator.generate(&(text(0, words) + word), parameters)["details"]["prefill"][words]["logprob"].as_f64()
        });
        let best = &classifier.json("/predict", &json!({"inputs": text(0, words)}))[0];
        let lead = first.unwrap() - second.unwrap();
        assert_eq!(best["label"], if lead > 0.0 { "LABEL_0" } else { "LABEL_1" });
        assert!((best["score"].as_f64().unwrap() - 1.0 / (1.0 + (-lead.abs()).exp())).abs() < 1e-4, "{best}");
    });
}
