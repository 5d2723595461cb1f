//! Drafts are accepted, and a reply is the same to the last bit as without them.
//!
//! Only the tiny models draft a fixed number of tokens. With the real ones, it depends on how long their steps take.

mod cuda;
mod heads;
mod model;

use serde_json::{Value, json};

use crate::hybrids::HYBRIDS;
use crate::support::{Launch, SMOLLM2, Server, Tiny, assert_mentions, at_once, column, list, with};

const OFF: &str = "--speculate 0";

/// The tokens drafted `from` "ngrams", "grammar" or "model", and those accepted.
fn counts(server: &Server, from: &str) -> [f64; 2] {
    ["drafted", "accepted"].map(|what| server.metric(&format!("penstock_{what}_tokens{{from=\"{from}\"}}")))
}

#[track_caller]
pub fn assert_some_hit_and_some_missed(server: &Server, from: &str, case: &str) {
    let [drafted, accepted] = counts(server, from);
    assert!(accepted >= 20.0 && drafted > accepted, "{case}: {accepted} of {drafted} tokens from {from}");
}

fn words(count: usize) -> String {
    (0..count).map(|at| format!("t{} ", 4 + at * at % 23)).collect()
}

/// Every setting that depends on the tokens so far. A bias for a few tokens makes a tiny model repeat itself.
fn varied_requests(new_tokens: usize) -> Vec<(String, Value)> {
    let base =
        json!({"max_new_tokens": new_tokens, "ignore_eos": true, "top_n_tokens": 2, "logit_bias": {"5": 6, "8": 6}});
    let settings = [
        json!({"logit_bias": {}}),
        json!({"decoder_input_details": true, "max_new_tokens": new_tokens - 3}),
        json!({"seed": 5, "temperature": 0.6, "top_p": 0.9}),
        json!({"seed": 6, "temperature": 0.8, "top_k": 3}),
        json!({"repetition_penalty": 1.1, "frequency_penalty": 0.6, "presence_penalty": 0.3}),
        json!({"no_repeat_ngram_size": 9}),
        json!({"forced_bos_token_id": 9, "forced_eos_token_id": 11}),
        json!({"ignore_eos": false, "min_new_tokens": new_tokens / 2, "logit_bias": {"5": 20, "2": 40}}),
        json!({"stop": ["t5 t5 t5 t5 t5 t5 t5 t5 t5 t5 t5"], "logit_bias": {"5": 20}}),
        json!({"num_beams": 2, "max_new_tokens": 6}),
    ];
    settings.into_iter().enumerate().map(|(index, more)| (words(3 + 3 * index), with(&base, more))).collect()
}

fn one_by_one(server: &Server, requests: &[(String, Value)]) -> Vec<Value> {
    requests.iter().map(|(inputs, parameters)| server.generate(inputs, parameters.clone())).collect()
}

/// Alone, and then together, cached and preempted. Returns the server that drafted.
pub fn assert_unchanged(plain: Launch, drafting: Launch, pool: usize, case: &str) -> Server {
    let requests = varied_requests(60);
    let [plain, drafting] = [plain, drafting].map(|launch| launch.flags("--threads 1"));
    let plain = plain.flags(OFF).start();
    let expected = one_by_one(&plain, &requests);
    let server = drafting.flags(&format!("--max-batch-prefill-tokens 9 --max-batch-total-tokens {pool}")).start();
    assert_eq!(one_by_one(&server, &requests), expected, "{case}");
    let together = at_once(&requests, |(inputs, parameters)| server.generate(inputs, parameters.clone()));
    assert_eq!(together, expected, "{case}");
    let several = json!({"prompt": words(7), "n": 2, "best_of": 3, "seed": 1, "temperature": 0.5, "max_tokens": 40, "logprobs": 1});
    let [got, expected] = [&server, &plain].map(|server| server.json("/v1/completions", &several));
    assert_eq!([&got["choices"], &got["usage"]], [&expected["choices"], &expected["usage"]], "{case}");
    server
}

#[test]
fn ngrams_change_no_reply_of_any_kind_of_model() {
    let names = "llama llama-dynamic phi3-longrope gemma3 gemma4 mistral mixtral gpt2 t5-gated bart m2m-100 marian-separate \
         t5gemma t5gemma2";
    let cases =
        names.split(' ').map(|name| (name, "")).chain([("llama", "--num-shard 2"), ("t5", "--kernels portable")]);
    for (name, flags) in cases {
        let tiny = Tiny::new(name);
        let server = assert_unchanged(tiny.launch().flags(flags), tiny.launch().flags(flags), 160, name);
        assert_some_hit_and_some_missed(&server, "ngrams", name);
    }
}

#[test]
fn rejected_ngrams_leave_no_trace_in_a_recurrent_state() {
    for name in HYBRIDS {
        let tiny = Tiny::new(name);
        assert_some_hit_and_some_missed(&assert_unchanged(tiny.launch(), tiny.launch(), 1024, name), "ngrams", name);
    }
}

#[test]
fn a_source_is_no_draft_for_a_decoder_with_other_ids() {
    let tiny = Tiny::new("marian-separate");
    // The decoder has no id past 30.
    let ask = |server: Server| {
        let parameters = json!({"max_new_tokens": 9, "logit_bias": {"5": 50}, "repetition_penalty": 1.1});
        server.generate("t5 t5 t5 t5 t36 t35 t34", parameters)
    };
    assert_eq!(ask(tiny.launch().start()), ask(tiny.launch().flags(OFF).start()));
}

const PASSAGE: &str = "The penstock carries water from the upper reservoir down to the turbines, and a surge tank beside \
                       it absorbs the shock whenever the gates close too quickly.";

#[test]
fn a_chat_that_quotes_is_drafted_and_its_next_turn_finds_it_cached() {
    let asked = json!({"role": "user", "content": format!("Repeat this sentence exactly: {PASSAGE}")});
    let begun = json!({"role": "assistant", "content": "The penstock carries"});
    let body =
        json!({"messages": [asked, begun], "temperature": 0, "max_tokens": 40, "logprobs": true, "top_logprobs": 2});
    let [plain, server] = [OFF, ""].map(|flags| Launch::new(SMOLLM2).flags(flags).start());
    let [expected, reply] = [&plain, &server].map(|server| server.json("/v1/chat/completions", &body));
    assert_eq!([&reply["choices"], &reply["usage"]], [&expected["choices"], &expected["usage"]]);
    assert!(counts(&server, "ngrams")[1] > 0.0 && counts(&plain, "ngrams") == [0.0; 2], "{reply}");

    let said = format!("The penstock carries{}", reply["choices"][0]["message"]["content"].as_str().unwrap());
    let turns = json!([asked, {"role": "assistant", "content": said}, {"role": "user", "content": "Thanks."}]);
    let next = with(&body, json!({"messages": turns, "max_tokens": 3}));
    let [expected, second] = [&plain, &server].map(|server| server.json("/v1/chat/completions", &next));
    assert_eq!([&second["choices"], &second["usage"]], [&expected["choices"], &expected["usage"]]);
    let computed = reply["usage"]["total_tokens"].as_u64().unwrap() - 1;
    assert_eq!(second["usage"]["prompt_tokens_details"]["cached_tokens"], computed / 16 * 16);
}

#[test]
fn a_summary_is_drafted_from_its_source() {
    let ask = |server: &Server| server.generate(&format!("summarize: {PASSAGE}"), json!({"max_new_tokens": 40}));
    let [plain, server] = [OFF, ""].map(|flags| Launch::new("t5-small").flags(flags).start());
    assert_eq!(ask(&server), ask(&plain));
    assert!(counts(&server, "ngrams")[1] > 0.0, "{:?}", counts(&server, "ngrams"));
}

#[test]
fn a_stream_has_an_event_for_each_token() {
    let body = json!({"inputs": "a b c d a b c d a b c d", "parameters": {"max_new_tokens": 24}});
    let server = Launch::new("distilbert/distilgpt2").start();
    let events: Vec<Value> = server.events("/generate_stream", &body).collect();
    assert_eq!(column(&events, "/token/text"), [" a", " b", " c", " d"].repeat(6));
    assert!(counts(&server, "ngrams")[1] > 0.0);
}

#[test]
fn a_grammar_changes_no_token_under_drafts_and_its_forced_text_is_drafted() {
    let fields = json!({
        "name_of_the_largest_city": {"type": "string", "maxLength": 12},
        "number_of_people_who_live_there": {"type": "array", "items": {"enum": [1, 22]}, "maxItems": 9},
    });
    let schema = json!({"type": "object", "properties": fields, "additionalProperties": false,
                        "required": ["name_of_the_largest_city", "number_of_people_who_live_there"]});
    let guided = |kind: &str, value: Value| json!({"max_new_tokens": 40, "top_n_tokens": 2, "grammar": {"type": kind, "value": value}});
    let requests = [
        ("The city, as JSON:", guided("json", schema.clone())),
        ("The city, as JSON:", with(&guided("json", schema), json!({"seed": 3, "temperature": 0.9}))),
        // The n-grams go on with tokens that the grammar forbids, and then past its end.
        ("a b c d a b c d a b c d", guided("regex", json!("( [a-d]){9}( [e-h]){3}"))),
        ("a", guided("regex", json!("[xy]z{999999999}"))),
    ]
    .map(|(inputs, parameters)| (inputs.to_owned(), parameters));
    let [plain, server] = [OFF, ""].map(|flags| Launch::new("distilbert/distilgpt2").flags(flags).start());
    let expected = one_by_one(&plain, &requests);
    assert_eq!(one_by_one(&server, &requests), expected);
    assert_eq!(at_once(&requests, |(inputs, parameters)| server.generate(inputs, parameters.clone())), expected);
    let [from_grammar, from_ngrams] = ["grammar", "ngrams"].map(|from| counts(&server, from));
    assert!(from_grammar[1] > 0.0 && from_ngrams[1] > 0.0, "{from_grammar:?} {from_ngrams:?}");
}

#[test]
fn any_length_of_draft_starts_and_fits_the_smallest_buffers() {
    let tiny = Tiny::new("llama");
    let small = "--max-batch-prefill-tokens 1 --max-concurrent-requests 1 --max-beams 1";
    let server = tiny.launch().flags(small).env("SPECULATE", usize::MAX.to_string()).start();
    assert_mentions(&server.start_log, &["--speculate", "at most 32"]);
    let reply = server.generate("t4", json!({"max_new_tokens": 255, "logit_bias": {"5": 50}}));
    assert_eq!(column(list(&reply["details"]["tokens"]), "/id"), [5; 255]);
    assert!(counts(&server, "ngrams")[1] > 220.0, "{:?}", counts(&server, "ngrams"));
}
