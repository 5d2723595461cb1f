//! TGI's own routes.

use serde_json::{Value, json};

use crate::support::{Launch, SMOLLM2, Tiny, assert_mentions, column, joined, list, recorded, with};

#[test]
fn the_reply_has_tgis_shape() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    let parameters =
        json!({"max_new_tokens": 1, "top_n_tokens": 1, "decoder_input_details": true, "return_full_text": true});
    let reply = server.post("/generate", &json!({"inputs": "t5 t6", "parameters": parameters}));
    assert_eq!([&reply.headers()["x-prompt-tokens"], &reply.headers()["x-generated-tokens"]], ["2", "1"]);
    insta::assert_json_snapshot!(rounded(reply.json().unwrap()));
}

fn rounded(value: Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => json!((number.as_f64().unwrap() * 10.0).round() / 10.0),
        Value::Array(items) => items.into_iter().map(rounded).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, rounded(value))).collect(),
        other => other,
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_reply_without_splitting_a_character() {
    let (server, case) = (Launch::new(SMOLLM2).start(), &recorded("smollm2")["cases"][2]);
    let body = json!({"inputs": case["inputs"], "parameters": {"max_new_tokens": 24, "details": true}});
    let events: Vec<Value> = server.events("/generate_stream", &body).collect();
    let (last, earlier) = events.split_last().unwrap();
    assert!(column(earlier, "/token/text").contains(&json!("")), "no character took more than one token");
    assert!(!joined(earlier, "/token/text").contains('\u{fffd}'));
    assert_eq!([&json!(joined(&events, "/token/text")), &last["generated_text"]], [&case["text"]; 2]);
    assert_eq!(column(&events, "/index"), (1..=24).collect::<Vec<_>>());
    assert!(earlier.iter().all(|event| event["generated_text"].is_null() && event["details"].is_null()));
    let details = json!({"finish_reason": "length", "generated_tokens": 24, "seed": null, "input_length": list(&case["prompt"]).len()});
    assert_eq!(last["details"], details);
}

#[test]
fn a_stop_string_inside_a_token_ends_the_text_and_stays_in_it() {
    let (server, source) = (Launch::new("t5-small").start(), "translate English to German: The house is wonderful.");
    let stopped = server.generate(source, json!({"stop": ["st wun"]}));
    assert_eq!(
        [&stopped["generated_text"], &stopped["details"]["finish_reason"]],
        ["Das Haus ist wun", "stop_sequence"]
    );

    let whole = server.generate(source, json!({"return_full_text": true}));
    assert_eq!(
        [&whole["generated_text"], &whole["details"]["finish_reason"]],
        ["Das Haus ist wunderbar.", "eos_token"]
    );
    let end = list(&whole["details"]["tokens"]).last().unwrap();
    assert_eq!([&end["text"], &end["special"]], [&json!("</s>"), &json!(true)]);

    let cut = server.generate(&format!("Never mind this. {source}"), json!({"truncate": 11}));
    assert_eq!(cut["details"]["tokens"], whole["details"]["tokens"]);
}

#[test]
fn a_sample_is_repeated_by_its_reported_seed_and_no_parameters_means_sampling() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    let sample = |seed: &Value| {
        server.generate("t5", json!({"do_sample": true, "seed": seed, "min_new_tokens": 30, "max_new_tokens": 30}))
    };
    let first = sample(&Value::Null);
    assert_eq!(sample(&first["details"]["seed"]), first);
    assert_ne!(sample(&json!(1))["generated_text"], sample(&json!(2))["generated_text"]);

    let distinct = |body: Value| {
        (0..12).map(|_| server.json("/generate", &body).to_string()).collect::<std::collections::HashSet<_>>().len()
    };
    assert!(distinct(json!({"inputs": "t5"})) > 1 && distinct(json!({"inputs": "t5", "parameters": {}})) == 1);
}

#[test]
fn best_of_puts_the_likeliest_first_and_each_sequence_has_its_own_seed() {
    let tiny = Tiny::new("t5");
    let server = tiny.launch().flags("--max-best-of 4 --max-client-batch-size 1").start();
    let sampling = json!({"do_sample": true, "max_new_tokens": 8});
    let details = &server.generate("t5 t6", json!({"best_of": 4, "temperature": 1, "max_new_tokens": 8}))["details"];
    let mean = |details: &Value| {
        let logprobs = column(list(&details["tokens"]), "/logprob");
        logprobs.iter().filter_map(Value::as_f64).sum::<f64>() / logprobs.len() as f64
    };
    let losers = list(&details["best_of_sequences"]);
    assert!(losers.len() == 3 && losers.iter().all(|loser| mean(loser) <= mean(details) + 1e-6), "{details}");
    for sequence in losers.iter().chain([details]) {
        let again = server.generate("t5 t6", with(&sampling, json!({"seed": sequence["seed"]})));
        assert_eq!(again["details"]["tokens"], sequence["tokens"]);
    }
    let too_many =
        server.post("/generate", &json!({"inputs": "t5", "parameters": with(&sampling, json!({"best_of": 5}))}));
    assert_mentions(&too_many.text().unwrap(), &["`best_of`", "1 to 4"]);

    let info: Value = server.get("/info").json().unwrap();
    assert_eq!([&info["max_best_of"], &info["max_waiting_tokens"]], [4, 0]);
}

#[test]
fn the_root_answers_with_a_list_that_echoes_or_with_a_stream() {
    let tiny = Tiny::new("llama");
    let (server, parameters) = (tiny.launch().start(), json!({"max_new_tokens": 3, "ignore_eos": true}));
    let plain = server.generate("t5", parameters.clone())["generated_text"].as_str().unwrap().to_owned();
    assert_eq!(
        server.json("/", &json!({"inputs": "t5", "parameters": parameters})),
        json!([{"generated_text": format!("t5{plain}")}])
    );
    assert_eq!(
        joined(
            &Vec::from_iter(server.events("/", &json!({"inputs": "t5", "parameters": parameters, "stream": true}))),
            "/token/text"
        ),
        plain
    );
}

#[test]
fn a_huge_length_is_cut_to_the_room_left_if_one_of_tgis_rounds_fits() {
    let tiny = Tiny::new("t5");
    let server = tiny.launch().flags("--max-total-tokens 1030").start();
    let details = &server.generate("t5", json!({"max_new_tokens": 1_000_000, "ignore_eos": true}))["details"];
    assert_eq!(details["generated_tokens"], 1029);
}

#[test]
fn a_huge_input_is_truncated_to_the_same_tokens_as_a_short_one() {
    let (server, ending) = (Launch::new(SMOLLM2).start(), "and at last, 1234567 ducks.");
    let prefill = |inputs: String| {
        let reply =
            server.generate(&inputs, json!({"truncate": 9, "max_new_tokens": 1, "decoder_input_details": true}));
        reply["details"]["prefill"].clone()
    };
    assert_eq!(prefill("many words ".repeat(150_000) + ending), prefill(format!("words {ending}")));
}

#[test]
fn tokenizing_gives_byte_offsets_and_the_tokens_that_generating_reads() {
    let server = Launch::new("t5-small").flags("--max-input-tokens 8").start();
    let tokens = server.json("/tokenize", &json!({"inputs": "Köln ist", "parameters": {"truncate": 1}}));
    let [first, .., last, end] = list(&tokens) else { panic!("{tokens}") };
    assert_eq!([&first["start"], &last["stop"]], [0, 9]);
    assert_eq!(*end, json!({"id": 1, "text": "", "start": 0, "stop": 0}));
    assert_eq!(joined(list(&tokens), "/text").replace(' ', ""), "Kölnist");
    let generated = server.post("/generate", &json!({"inputs": "Köln ist", "parameters": {"max_new_tokens": 1}}));
    assert_eq!(generated.headers()["x-prompt-tokens"], list(&tokens).len().to_string());
    assert_eq!(list(&server.json("/tokenize", &json!({"inputs": "ist ".repeat(20)}))).len(), 21);
}

#[test]
fn a_chat_is_tokenized_as_its_template_writes_it() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{% for message in messages %}t4 {{ message.content }}{% endfor %}");
    let reply =
        tiny.launch().start().json("/chat_tokenize", &json!({"messages": [{"role": "user", "content": "t15"}]}));
    let tokens =
        json!([{"id": 4, "text": "t4", "start": 0, "stop": 2}, {"id": 15, "text": "t15", "start": 3, "stop": 6}]);
    assert_eq!(reply, json!({"tokenize_response": tokens, "templated_text": "t4 t15"}));
}

#[test]
fn the_input_key_stands_in_for_inputs_that_are_absent() {
    let tiny = Tiny::new("t5");
    let server = tiny.launch().flags("--input-key Description --max-total-tokens 8").start();
    for route in ["/", "/generate", "/tokenize"] {
        let usual = server.json(route, &json!({"inputs": "t5 t6", "Description": "t7"}));
        assert_eq!(server.json(route, &json!({"Description": "t5 t6", "Price": 3})), usual);
        let refused = server.post(route, &json!({"Description": 3}));
        assert_eq!(refused.status(), 422);
        assert_mentions(&refused.text().unwrap(), &["`Description`", "string"]);
    }
}
