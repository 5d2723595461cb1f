use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::{CHAT, TEMPLATE, answer, asking, assert_refused, data, image, png, prompt, seeing, text, written};
use crate::support::{Tiny, assert_mentions, column, list, with};

fn block(file: &[u8]) -> Value {
    json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64_STANDARD.encode(file)}})
}

fn item(file: &[u8]) -> Value {
    json!({"type": "input_image", "image_url": data(file), "detail": "high"})
}

/// A chat in which a tool has returned `parts`.
fn after_call(parts: &[Value]) -> Value {
    let call = json!({"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}});
    let (ask, called) = (json!({"role": "user", "content": "t8"}), json!({"role": "assistant", "tool_calls": [call]}));
    with(&asking(&[]), json!({"messages": [ask, called, {"role": "tool", "tool_call_id": "a", "content": parts}]}))
}

#[test]
fn every_route_reads_the_same_images_in_the_same_places() {
    let (tiny, [a, b]) = (seeing(), [png(1, 24, 16), png(2, 16, 32)]);
    let server = tiny.launch().start();
    assert_eq!(server.get("/info").json::<Value>().unwrap()["images"], true);
    let chat = asking(&[text("t8 "), image(&data(&a)), text(" t9 "), image(&data(&b))]);
    assert_eq!(prompt(&server, &chat), format!("t5 t8 {} t9 {} t6", written(6), written(8)));
    let (tokens, said, logprobs) = answer(&server, &chat);
    assert_eq!((&tokens, server.count(&chat)), (&json!(22), 22));
    let other = asking(&[text("t8 "), image(&data(&png(3, 24, 16))), text(" t9 "), image(&data(&b))]);
    assert_ne!(answer(&server, &other).2, logprobs);
    assert_eq!(server.json("/invocations", &chat)["choices"][0]["message"]["content"], said);

    let messages = asking(&[text("t8 "), block(&a), text(" t9 "), block(&b)]);
    assert_eq!(server.json("/v1/messages", &messages)["content"][0]["text"], said);
    assert_eq!(server.json("/v1/messages/count_tokens", &messages)["input_tokens"], tokens);

    let input = json!([{"role": "user", "content": [text("t8 "), item(&a), text(" t9 "), item(&b)]}]);
    let body = json!({"input": input, "max_output_tokens": 6, "temperature": 0});
    assert_eq!(server.json("/v1/responses", &body)["output"][0]["content"][0]["text"], said);
    assert_eq!(server.json("/v1/responses/input_tokens", &body)["input_tokens"], tokens);

    let inputs = format!("t5 t8 ![]({}) t9 ![]({}) t6", data(&a), data(&b));
    let generated = server.generate(&inputs, json!({"max_new_tokens": 6, "do_sample": false}));
    let logprob = |tokens: &Value| column(list(tokens), "/logprob");
    assert_eq!(logprob(&generated["details"]["tokens"]), logprob(&logprobs["content"]));
    assert_eq!(list(&server.json("/tokenize", &json!({"inputs": inputs}))).len(), 22);
    assert_eq!(list(&server.json("/tokenize", &json!({"inputs": "t5 ![](a.png) t6"}))).len(), 3);

    let wrapped = BASE64_URL_SAFE_NO_PAD.encode(&a).as_bytes().chunks(76).collect::<Vec<_>>().join(&b"\r\n"[..]);
    let untidy =
        json!({"type": "image_url", "image_url": format!("DATA:;base64,{}", String::from_utf8(wrapped).unwrap())});
    assert_eq!(answer(&server, &asking(&[text("t8 "), untidy, text(" t9 "), image(&data(&b))])).2, logprobs);
}

#[test]
fn a_stored_response_keeps_its_images_however_large() {
    let (tiny, mut file) = (seeing(), png(1, 64, 64));
    let server = tiny.launch().start();
    let respond =
        |body: Value| server.json("/v1/responses", &with(&body, json!({"max_output_tokens": 6, "temperature": 0})));
    let small = json!({"role": "user", "content": [item(&file)]});
    // More than a stored conversation's text may have.
    file.resize(13 << 20, 0);
    let first = respond(json!({"input": [{"role": "user", "content": [item(&file)]}]}));
    let next = respond(json!({"previous_response_id": first["id"], "input": "t9"}));
    assert_eq!([&first["store"], &next["store"]], [true, true]);
    assert!(next["usage"]["input_tokens_details"]["cached_tokens"].as_u64() >= Some(64), "{next}");
    let whole = respond(json!({"input": [small, first["output"][0], {"role": "user", "content": "t9"}]}));
    for pointer in ["/usage/input_tokens", "/output/0/content/0/text"] {
        assert_eq!(next.pointer(pointer).unwrap(), whole.pointer(pointer).unwrap());
    }
}

#[test]
fn a_tools_image_stays_in_its_result_on_every_route() {
    let (tiny, file) = (seeing(), png(1, 24, 16));
    let server = tiny.launch().start();
    let chat = after_call(&[text("t9"), image(&data(&file))]);
    assert!(prompt(&server, &chat).ends_with(&format!("t7 t9{} t6", written(6))));
    let (tokens, said, _) = answer(&server, &chat);

    let ask = &chat["messages"][0];
    let used = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [text("t9"), block(&file)]});
    let messages = with(&chat, json!({"messages": [ask, used, {"role": "user", "content": [result]}]}));
    assert_eq!(server.json("/v1/messages", &messages)["content"][0]["text"], said);
    assert_eq!(server.json("/v1/messages/count_tokens", &messages)["input_tokens"], tokens);

    let call = json!({"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"});
    let output = json!({"type": "function_call_output", "call_id": "a", "output": [text("t9"), item(&file)]});
    let reply =
        server.json("/v1/responses", &json!({"input": [ask, call, output], "max_output_tokens": 6, "temperature": 0}));
    assert_eq!([&reply["output"][0]["content"][0]["text"], &reply["usage"]["input_tokens"]], [&said, &tokens]);
}

#[test]
fn a_tools_image_reaches_the_model_whatever_its_template_leaves_out() {
    let only_users = TEMPLATE.replace("m.content is string", "m.content is string or m.role != 'user'");
    let check = "{% for m in messages %}\
        {{ raise_exception('no') if m.role == 'user' and loop.previtem and loop.previtem.role == 'tool' }}{% endfor %}";
    let (moved, pixels) = ("t7 t9\n[The image follows in the next message.]", written(6));
    for (template, end) in [
        (only_users.clone(), format!("{moved} t5 {pixels} t6")),
        ([check, &only_users].concat(), format!("{moved} t6 I am ready for the image. t5 {pixels} t6")),
        (
            only_users.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant']"),
            format!("t5 <tool_response>\nt9{pixels}\n</tool_response> t6"),
        ),
    ] {
        let (tiny, part) = (seeing(), image(&data(&png(1, 24, 16))));
        tiny.write("chat_template.jinja", template);
        let server = tiny.launch().start();
        let prompt = prompt(&server, &after_call(&[text("t9"), part.clone()]));
        assert!(prompt.ends_with(&end), "{prompt}");
        let system = json!({"messages": [{"role": "system", "content": [part]}, {"role": "user", "content": "t8"}]});
        assert_refused(&server, CHAT, &system, 400, &["0 image tokens", "only in a message of the user"]);
    }
}

#[test]
fn a_typed_image_token_stays_text_beside_an_image() {
    let (tiny, part) = (seeing(), image(&data(&png(1, 24, 16))));
    // A tokenizer need not call the token special.
    let tokenizer = std::fs::read_to_string(tiny.path("tokenizer.json")).unwrap();
    tiny.write("tokenizer.json", tokenizer.replacen("\"special\":true", "\"special\":false", 1));
    let server = tiny.launch().start();
    let chat = asking(&[text("a<|image_pad|> "), part, text(" b<|vision_start|><|image_pad|>")]);
    let ids = column(list(&server.json("/chat_tokenize", &chat)["tokenize_response"]), "/id");
    assert_eq!(ids, [5, 0, 32, 30, 30, 30, 30, 30, 30, 33, 0, 6]);
    assert_eq!(answer(&server, &chat).0, ids.len());
}

#[test]
fn truncation_leaves_out_an_image_that_it_would_cut() {
    let (tiny, [a, b]) = (seeing(), [png(1, 24, 16), png(2, 16, 16)].map(|file| data(&file)));
    let server = tiny.launch().start();
    let tokens = |inputs: &str, parameters: Value| {
        server.generate(inputs, with(&parameters, json!({"max_new_tokens": 3})))["details"]["tokens"].take()
    };
    let (whole, right) = (format!("t5 ![]({a}) t8 ![]({b}) t9"), json!({"truncation_side": "right"}));
    for (count, kept) in [(16, format!("![]({a}) t8 ![]({b}) t9")), (15, format!("t8 ![]({b}) t9")), (6, "t9".into())] {
        assert_eq!(tokens(&whole, json!({"truncate": count})), tokens(&kept, json!({})), "{count}");
    }
    let chat = with(&asking(&[image(&a), image(&b)]), right);
    for (count, kept) in [(15, 15), (14, 9), (9, 9), (8, 1)] {
        assert_eq!(answer(&server, &with(&chat, json!({"truncate_prompt_tokens": count}))).0, kept);
    }
}

#[test]
fn a_model_that_reads_only_text_says_why() {
    let (llama, seeing, unsaved) = (Tiny::parrot(), seeing(), seeing());
    unsaved.remove("processor_config.json");
    for (launch, cause) in [
        (llama.launch(), "no vision tower"),
        (seeing.launch().flags("--max-images 0"), "--max-images"),
        (unsaved.launch(), "preprocessor_config.json"),
    ] {
        let (server, file) = (launch.start(), png(1, 8, 8));
        assert_eq!(server.get("/info").json::<Value>().unwrap()["images"], false);
        let words = ["[0].content[0]", "reads only text", cause];
        assert_refused(&server, CHAT, &asking(&[image(&data(&file))]), 400, &words);
        assert_refused(&server, "/v1/messages", &asking(&[block(&file)]), 400, &words);
        assert_refused(
            &server,
            "/v1/responses",
            &json!({"input": [{"role": "user", "content": [item(&file)]}]}),
            400,
            &words,
        );
        assert_mentions(&prompt(&server, &after_call(&[image("no image at all")])), &["left out here"]);
    }
}

#[test]
fn the_processors_template_comes_before_that_of_the_tokenizer() {
    let tiny = seeing();
    tiny.remove("chat_template.jinja");
    tiny.set("chat_template.json", json!({"chat_template": TEMPLATE}));
    tiny.set("tokenizer_config.json", json!({"chat_template": "{{ messages[0].content }}"}));
    let prompt = prompt(&tiny.launch().start(), &asking(&[image(&data(&png(1, 16, 16)))]));
    assert_eq!(prompt, format!("t5 {} t6", written(4)));
}

#[test]
fn a_flag_overrides_the_saved_processor() {
    let (tiny, chat) = (seeing(), asking(&[image(&data(&png(1, 64, 64)))]));
    let server = tiny.launch().flags(r#"--mm-processor-kwargs {"max_pixels":1024}"#).start();
    assert_eq!(prompt(&server, &chat), format!("t5 {} t6", written(16)));
    let own = with(&chat, json!({"mm_processor_kwargs": {"max_pixels": 256}}));
    assert_refused(&server, CHAT, &own, 400, &["--mm-processor-kwargs"]);
    let refusal = tiny.launch().flags(r#"--mm-processor-kwargs {"max_pixels":0}"#).refusal();
    assert_mentions(&refusal, &["--mm-processor-kwargs", "`max_pixels`"]);
}
