//! What a model's generation config says holds wherever a request is silent.

use serde_json::{Value, json};

use crate::parity::check;
use crate::support::{Server, Tiny, assert_mentions, at_once, column, joined, list, with};

const FILE: &str = "generation_config.json";
const PROMPT: &str = "t30 t6 t9";

fn saved(name: &str, fields: Value) -> Tiny {
    let tiny = Tiny::new(name);
    tiny.write("chat_template.jinja", "{{ messages[0].content }}");
    tiny.set(FILE, fields);
    tiny
}

fn ids(server: &Server, parameters: Value) -> Vec<Value> {
    column(list(&server.generate(PROMPT, parameters)["details"]["tokens"]), "/id")
}

/// The text of each dialect, for a request that has only the prompt and `more`.
fn on_every_route(server: &Server, more: &Value) -> Vec<String> {
    let chat = json!({"messages": [{"role": "user", "content": PROMPT}]});
    let triton = json!({"text_input": PROMPT, "exclude_input_in_output": true});
    let name = server.json("/v2/repository/index", &json!({}))[0]["name"].as_str().unwrap().to_owned();
    let routes = [
        ("/generate", json!({"inputs": PROMPT, "parameters": more}), "/generated_text"),
        ("/v1/completions", with(&json!({"prompt": PROMPT}), more.clone()), "/choices/0/text"),
        ("/v1/chat/completions", with(&chat, more.clone()), "/choices/0/message/content"),
        ("/v1/messages", with(&chat, more.clone()), "/content/0/text"),
        ("/v1/responses", with(&json!({"input": PROMPT}), more.clone()), "/output/0/content/0/text"),
        (&format!("/v2/models/{name}/generate"), with(&triton, more.clone()), "/text_output"),
    ];
    at_once(&routes, |(route, body, text)| joined([&server.json(route, body)], text).trim().to_owned())
}

#[test]
fn a_decoder_decodes_as_transformers_does_with_the_settings_that_it_saved() {
    let cases = Tiny::new("llama").recording["cases"].clone();
    for field in ["no_repeat_ngram_size", "repetition_penalty", "forced_eos_token_id", "top_p", "min_p", "typical_p"] {
        let case = list(&cases).iter().find(|case| !case["parameters"][field].is_null()).unwrap();
        let tiny = saved("llama", case["parameters"].clone());
        check(&tiny.launch().start(), &[with(case, json!({"parameters": {}}))], 2e-3);
    }
}

#[test]
fn the_settings_hold_on_every_route_until_a_request_or_a_flag_says_otherwise() {
    let settings =
        json!({"do_sample": false, "repetition_penalty": 3.0, "frequency_penalty": 0.0, "max_new_tokens": 12});
    let tiny = saved("llama", with(&settings, json!({"eos_token_id": 0})));
    let bare = tiny.launch().flags("--generation-config none").start();
    let [penalized, plain] =
        [3.0, 1.0].map(|penalty| on_every_route(&bare, &with(&settings, json!({"repetition_penalty": penalty}))));
    assert!(penalized != plain && penalized.iter().all(|text| *text == penalized[0]), "{penalized:?}");
    assert_eq!(bare.get("/info").json::<Value>().unwrap()["generation_config"], json!({"eos_token_id": [0]}));

    let server = tiny.launch().start();
    assert_eq!(on_every_route(&server, &json!({})), penalized);
    assert_eq!(on_every_route(&server, &json!({"repetition_penalty": 1})), plain);
    assert_mentions(&server.start_log, &[FILE, r#""repetition_penalty":3.0"#]);
    let shown = server.get("/info").json::<Value>().unwrap()["generation_config"].clone();
    assert_eq!(shown, with(&settings, json!({"eos_token_id": [0]})));

    let overridden = tiny.launch().flags(r#"--override-generation-config {"repetition_penalty":null}"#).start();
    assert_eq!(on_every_route(&overridden, &json!({})), plain);
}

#[test]
fn a_saved_do_sample_decides_and_without_one_each_route_keeps_its_default() {
    let samples = |fields: Value| {
        let server = saved("llama", with(&fields, json!({"min_new_tokens": 16, "max_new_tokens": 16})));
        let server = server.launch().start();
        let [first, second] = [1, 2].map(|seed| on_every_route(&server, &json!({"seed": seed})));
        first.iter().zip(&second).map(|(first, second)| first != second).collect::<Vec<_>>()
    };
    assert_eq!(samples(json!({"temperature": 2.0})), [false, true, true, true, true, false]);
    assert_eq!(samples(json!({"temperature": 2.0, "do_sample": true})), [true; 6]);
    assert_eq!(samples(json!({"temperature": 0})), [false; 6]);
    assert_eq!(samples(json!({"num_beams": 2})), [false; 6]);
}

#[test]
fn tgis_routes_take_the_values_that_mean_off_and_they_override_saved_ones() {
    let tiny =
        saved("llama", json!({"do_sample": true, "top_k": 1, "top_p": 0.01, "typical_p": 0.99, "max_new_tokens": 9}));
    let server = tiny.launch().start();
    let off = json!({"top_k": 0, "top_p": 1, "typical_p": 1, "top_n_tokens": 9});
    assert_eq!(list(&server.generate(PROMPT, off.clone())["details"]["top_tokens"][0]).len(), 9);
    assert_eq!(ids(&server, with(&off, json!({"temperature": 0, "do_sample": true}))), ids(&server, json!({})));
}

#[test]
fn tokens_are_suppressed_runs_biased_and_strings_stop() {
    let length = json!({"max_new_tokens": 6, "min_new_tokens": 6});
    let first = ids(&Tiny::new("llama").launch().start(), length.clone())[0].clone();
    let tiny = saved("llama", with(&length, json!({"suppress_tokens": [first, 99_999]})));
    assert!(!ids(&tiny.launch().start(), json!({"logit_bias": {first.to_string(): 100}})).contains(&first));

    let bias = json!({"sequence_bias": [[[9, 11], 90.0], [[11, 12], 90.0], [[12, 13], 90.0]], "stop_strings": "t12"});
    let tiny = saved("llama", with(&length, bias));
    let server = tiny.launch().start();
    assert_eq!(ids(&server, json!({})), [11, 12]);
    assert_eq!(ids(&server, json!({"stop": ["t13"]})), [11, 12, 13]);
}

#[test]
fn saved_beams_give_way_to_several_choices_and_saved_stops_to_a_grammar() {
    let tiny = Tiny::scripted(json!(""), &[], &[&["a", "b", "c"]]);
    tiny.set(FILE, json!({"num_beams": 2, "stop_strings": "b", "max_new_tokens": 4}));
    let server = tiny.launch().start();
    let reply = server.json("/v1/completions", &json!({"prompt": "a", "n": 2, "guided_regex": "bc"}));
    assert_eq!(column(list(&reply["choices"]), "/text"), ["bc"; 2]);
}

#[test]
fn a_decoders_max_length_counts_a_plain_prompt() {
    let tiny = saved("llama", json!({"max_length": 9, "do_sample": false, "epsilon_cutoff": 0.1}));
    assert_eq!(ids(&tiny.launch().start(), json!({"ignore_eos": true})).len(), 6);
}

#[test]
fn a_saved_max_length_of_20_cuts_no_chat() {
    let chat = json!({"messages": [{"role": "user", "content": PROMPT}], "ignore_eos": true});
    for (name, plain) in [("llama", 37), ("t5", 19)] {
        let tiny = saved(name, json!({"max_length": 20}));
        let server = tiny.launch().flags("--max-input-tokens 10 --max-total-tokens 40").start();
        assert!(server.json("/v1/chat/completions", &chat)["usage"]["completion_tokens"].as_u64() >= Some(37));
        assert_eq!(ids(&server, json!({"ignore_eos": true})).len(), plain);
    }
}

#[test]
fn the_tokenizers_end_token_ends_a_reply_too() {
    let tiny = Tiny::new("llama");
    tiny.set("tokenizer_config.json", json!({"eos_token": "t7"}));
    let server = tiny.launch().start();
    for end in [7, 2] {
        let reply = server.generate(PROMPT, json!({"max_new_tokens": 4, "logit_bias": {end.to_string(): 100}}));
        assert_eq!((&reply["generated_text"], &reply["details"]["finish_reason"]), (&json!(""), &json!("eos_token")));
    }
}

#[test]
fn a_setting_that_cannot_be_honoured_stops_the_start_and_a_flag_gets_past_it() {
    let tiny = saved("llama", json!({"penalty_alpha": 0.6}));
    assert_mentions(&tiny.launch().refusal(), &[FILE, "`penalty_alpha`", "--override-generation-config"]);
    tiny.launch().env("OVERRIDE_GENERATION_CONFIG", r#"{"penalty_alpha": null}"#).start();
    for (given, word) in
        [(r#"{"temprature":1}"#, "`temprature`"), (r#"{"top_p":7}"#, "`top_p`"), ("[1]", "JSON object")]
    {
        let launch = tiny.launch().flags("--generation-config none --override-generation-config").flags(given);
        assert_mentions(&launch.refusal(), &["--override-generation-config", word]);
    }
}
