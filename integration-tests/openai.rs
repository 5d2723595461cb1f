//! OpenAI's routes.

use serde_json::{Value, json};

use crate::support::{Launch, SMOLLM2, Tiny, column, joined, list, recorded, with};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

#[test]
fn chat_uses_the_models_template_streamed_or_not() {
    let (server, chat) = (Launch::new(SMOLLM2).start(), &recorded("smollm2")["chat"]);
    let body = json!({"model": "any", "messages": chat["messages"], "max_tokens": 24, "temperature": 0});
    let whole = server.json(CHAT, &body);
    assert_eq!(whole["choices"][0]["message"], json!({"role": "assistant", "content": chat["text"]}));
    let counts = [list(&chat["prompt"]).len(), list(&chat["tokens"]).len()];
    assert_eq!([&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]], counts);
    assert_eq!([&whole["object"], &whole["model"]], ["chat.completion", "any"]);

    let streamed = with(&body, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let events: Vec<Value> = server.events(CHAT, &streamed).collect();
    let [chunks @ .., usage, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!(joined(chunks, "/choices/0/delta/content"), chat["text"]);
    assert_eq!(joined(chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(chunks, "/choices/0/finish_reason"), whole["choices"][0]["finish_reason"]);
    assert!(chunks.iter().all(|chunk| chunk["id"] == usage["id"] && chunk["object"] == "chat.completion.chunk"));
    assert_eq!(
        [&usage["choices"], &usage["usage"]["completion_tokens"], done],
        [&json!([]), &json!(counts[1]), &json!("[DONE]")]
    );

    let models: Value = server.get("/v1/models").json().unwrap();
    assert_eq!(models["data"][0]["id"], SMOLLM2);
    for id in [SMOLLM2.to_owned(), SMOLLM2.replace('/', "%2F")] {
        assert_eq!(server.get(&format!("/v1/models/{id}")).json::<Value>().unwrap(), models["data"][0]);
    }
    assert_eq!(server.get("/v1/models/other").status(), 404);
}

#[test]
fn a_prompt_of_token_ids_is_its_text_and_a_stop_string_never_shows() {
    let (server, case) = (Launch::new(SMOLLM2).start(), &recorded("smollm2")["cases"][1]);
    let (body, text) =
        (json!({"prompt": case["prompt"], "max_tokens": 24, "temperature": 0}), case["text"].as_str().unwrap());
    assert_eq!(server.json(TEXT, &body)["choices"][0]["text"], text);

    // It starts in the middle of one token and ends in the middle of another.
    let stop = &text[15..26];
    let (stopped, before) = (with(&body, json!({"stop": stop})), &text[..text.find(stop).unwrap()]);
    let whole = &server.json(TEXT, &stopped)["choices"][0];
    assert_eq!([&whole["text"], &whole["finish_reason"]], [before, "stop"]);
    let events: Vec<Value> = server.events(TEXT, &with(&stopped, json!({"stream": true}))).collect();
    assert_eq!(joined(&events, "/choices/0/text"), before);

    let nearly = with(&body, json!({"stop": [format!("{}!?", &text[text.len() - 5..])], "stream": true}));
    assert_eq!(joined(&Vec::from_iter(server.events(TEXT, &nearly)), "/choices/0/text"), text);
}

#[test]
fn several_prompts_and_choices_come_in_order_and_stream_the_same() {
    let tiny = Tiny::new("llama");
    let (server, body) = (
        tiny.launch().start(),
        json!({"prompt": ["t5", "t6 t7"], "n": 3, "seed": -4, "max_tokens": 9, "ignore_eos": true}),
    );
    let whole = server.json(TEXT, &body);
    let choices = list(&whole["choices"]);
    assert_eq!(column(choices, "/index"), (0..6).collect::<Vec<_>>());
    assert_eq!([&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]], [3, 54]);
    assert_ne!(choices[0]["text"], choices[1]["text"]);
    assert_eq!(
        server.json(TEXT, &with(&body, json!({"prompt": "t6 t7", "n": 1})))["choices"][0]["text"],
        choices[3]["text"]
    );

    let events: Vec<Value> = server.events(TEXT, &with(&body, json!({"stream": true}))).collect();
    for choice in choices {
        let own = events.iter().filter(|event| event.pointer("/choices/0/index") == Some(&choice["index"]));
        assert_eq!(joined(own, "/choices/0/text"), choice["text"]);
    }
}

#[test]
fn an_echoed_prompt_is_scored_as_it_was_when_generated() {
    let tiny = Tiny::new("gpt2");
    let (server, body) = (tiny.launch().start(), json!({"temperature": 0, "logprobs": 2, "ignore_eos": true}));
    let generated = &server.json(TEXT, &with(&body, json!({"prompt": "t5", "max_tokens": 20})))["choices"][0];
    let prompt = format!("t5{}", generated["text"].as_str().unwrap());
    let echoed =
        &server.json(TEXT, &with(&body, json!({"prompt": prompt, "max_tokens": 1, "echo": true})))["choices"][0];
    assert!(echoed["text"].as_str().unwrap().starts_with(&prompt) && echoed["logprobs"]["token_logprobs"][0].is_null());
    for field in ["tokens", "token_logprobs", "top_logprobs"] {
        assert_eq!(list(&echoed["logprobs"][field])[1..21], *list(&generated["logprobs"][field]));
    }

    let scored = server.json(TEXT, &with(&body, json!({"prompt": prompt, "max_tokens": 0, "echo": true})));
    let choice = &scored["choices"][0];
    assert_eq!([&choice["text"], &choice["finish_reason"]], [&prompt, "length"]);
    assert_eq!(*list(&choice["logprobs"]["token_logprobs"]), list(&echoed["logprobs"]["token_logprobs"])[..21]);
    assert_eq!(scored["usage"]["completion_tokens"], 0);
}

#[test]
fn bias_and_penalties_change_the_sampled_token() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    let complete = |extra: Value| {
        let body = json!({"prompt": "t5", "max_tokens": 12, "temperature": 0, "logprobs": 0, "logit_bias": {"8": 100, "9": 100}});
        server.json(TEXT, &with(&body, extra))["choices"][0].clone()
    };
    let plain = complete(json!({}));
    assert_eq!(complete(json!({"logit_bias": {"9": 100}}))["text"], " t9".repeat(12));
    let second_odds = |choice: &Value| choice["logprobs"]["token_logprobs"][1].clone();
    let (presence, frequency) = (complete(json!({"presence_penalty": 2})), complete(json!({"frequency_penalty": 2})));
    assert!(second_odds(&presence) == second_odds(&frequency) && second_odds(&presence) != second_odds(&plain));
    assert_ne!(presence["logprobs"], frequency["logprobs"]);
    let ended = complete(json!({"logit_bias": {"2": 100}}));
    assert_eq!([&ended["text"], &ended["finish_reason"]], ["", "stop"]);
}

#[test]
fn an_encoder_decoder_answers_both_routes_and_never_echoes() {
    let (server, source) = (Launch::new("t5-small").start(), "translate English to German: The house is wonderful.");
    assert_eq!(
        server.json(TEXT, &json!({"prompt": source, "echo": true}))["choices"][0]["text"],
        "Das Haus ist wunderbar."
    );
    let chat = json!({"messages": [{"role": "user", "content": [{"type": "text", "text": source}]}], "logprobs": true, "top_logprobs": 3});
    let choice = &server.json(CHAT, &chat)["choices"][0];
    assert_eq!(choice["message"]["content"], "Das Haus ist wunderbar.");
    assert!(list(&choice["logprobs"]["content"]).iter().all(|entry| list(&entry["top_logprobs"]).len() == 3));
}

#[test]
fn a_continued_message_keeps_the_space_before_its_next_word() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{% for message in messages %}{{ message.content }} t4 {% endfor %}");
    let (server, turn) = (tiny.launch().start(), |role: &str| json!({"role": role, "content": "t5"}));
    let reply =
        |messages: Value| server.json(CHAT, &json!({"messages": messages, "max_tokens": 2, "logit_bias": {"9": 100}}));
    assert_eq!(reply(json!([turn("user")]))["choices"][0]["message"]["content"], "t9 t9");
    assert_eq!(reply(json!([turn("user"), turn("assistant")]))["choices"][0]["message"]["content"], " t9 t9");
}

#[test]
fn an_echos_offsets_count_the_special_tokens_that_were_typed() {
    let body = json!({"prompt": "<|im_start|>user\nHi<|im_end|>", "max_tokens": 1, "echo": true, "logprobs": 0});
    let reply = Launch::new(SMOLLM2).start().json(TEXT, &body);
    assert_eq!(reply["choices"][0]["logprobs"]["text_offset"], json!([0, 12, 16, 17, 19, 29]));
}
