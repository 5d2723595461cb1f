//! A bad request gets a 4xx in its dialect's shape, naming the field and the limit, and an odd one is served.

use serde_json::{Value, json};

use crate::support::{Server, Tiny, assert_mentions, with};

fn start(tiny: &Tiny) -> Server {
    tiny.write("chat_template.jinja", "{% for message in messages %}{{ message.content }} {% endfor %}");
    tiny.launch()
        .flags("--max-input-tokens 20 --max-total-tokens 40 --max-stop-sequences 2 --max-batch-total-tokens 64")
        .start()
}

#[test]
fn tgi_routes_name_the_field_and_the_limit_before_any_stream() {
    let tiny = Tiny::new("llama");
    let server = start(&tiny);
    let parameters = |parameters: Value| json!({"inputs": "t5", "parameters": parameters});
    for (body, words) in [
        (json!({}), &["`inputs` is required"][..]),
        (json!({"inputs": ""}), &["`inputs` cannot be empty"]),
        (json!({"inputs": 7}), &["`inputs`", "string"]),
        (json!({"inputs": "t5 ".repeat(21)}), &["`inputs`", "20", "Given: 21"]),
        (json!({"inputs": "t5 ".repeat(500_000)}), &["`inputs`", "20", "more than"]),
        (json!({"inputs": "t5", "temperature": 0}), &["`temperature` belongs in `parameters`"]),
        (parameters(json!("fast")), &["`parameters`"]),
        (parameters(json!({"max_new_tokens": 40})), &["`max_new_tokens`", "at most 40", "Given: 1 `inputs`"]),
        (parameters(json!({"max_new_tokens": 0})), &["`max_new_tokens`", "at least 1"]),
        (parameters(json!({"max_new_tokens": -1})), &["`max_new_tokens`"]),
        (parameters(json!({"temperature": -1})), &["`temperature`", "at least 0"]),
        (parameters(json!({"temperature": 1e300})), &["`temperature`", "finite"]),
        (parameters(json!({"top_p": 0})), &["`top_p`", "above 0"]),
        (parameters(json!({"stop": ["a", "b", "c"]})), &["`stop`", "at most 2"]),
        (parameters(json!({"truncate": 21})), &["`truncate`", "20"]),
        (parameters(json!({"top_n_tokens": 21})), &["`top_n_tokens`", "20"]),
        (parameters(json!({"best_of": 2})), &["`best_of`"]),
        (parameters(json!({"num_beams": 33})), &["`num_beams`", "32"]),
        (parameters(json!({"num_beams": 2, "do_sample": true})), &["`num_beams`", "sample"]),
        (
            parameters(json!({"num_beams": 4, "max_new_tokens": 30})),
            &["at most 16", "4 beams", "--max-batch-total-tokens"],
        ),
        (parameters(json!({"forced_eos_token_id": 37})), &["`forced_eos_token_id`", "37"]),
        (parameters(json!({"bad_words_ids": [[5]], "num_return_sequences": 1})), &["`bad_words_ids`"]),
        (parameters(json!({"watermark": true})), &["`watermark`"]),
    ] {
        for route in ["/generate", "/generate_stream"] {
            let reply = server.post(route, &body);
            assert_eq!(reply.status(), 422, "{words:?}");
            let error: Value = reply.json().unwrap();
            assert_eq!(error["error_type"], "validation");
            assert_mentions(error["error"].as_str().unwrap(), words);
        }
    }
    server.generate("t5", json!({"num_beams": 4}));
}

#[test]
fn openai_routes_name_the_param_before_any_stream() {
    let tiny = Tiny::new("llama");
    let server = start(&tiny);
    let text = |fields: Value| ("/v1/completions", with(&json!({"prompt": "t5", "stream": true}), fields));
    let chat = |messages: Value| ("/v1/chat/completions", json!({"messages": messages, "stream": true}));
    let hello = chat(json!([{"role": "user", "content": "t5"}]));
    let respond = |fields: Value| ("/v1/responses", with(&json!({"input": "t5", "stream": true}), fields));
    let says = |part: Value| respond(json!({"input": [{"role": "user", "content": [part]}]}));
    for ((route, body), param, words) in [
        (text(json!({"max_tokens": 50})), "max_tokens", &["40", "50"][..]),
        (text(json!({"prompt": [1, 37]})), "prompt", &["37"]),
        (text(json!({"prompt": [1, -1]})), "prompt", &["token ids"]),
        (text(json!({"prompt": []})), "prompt", &["Given: 0"]),
        (text(json!({"prompt": ["t5", ""]})), "prompt", &["empty"]),
        (text(json!({"n": 0})), "n", &["from 1"]),
        (text(json!({"n": 2, "best_of": 1})), "best_of", &["`n`"]),
        (text(json!({"presence_penalty": 3})), "presence_penalty", &["-2 to 2"]),
        (text(json!({"logit_bias": {"99": 1}})), "logit_bias", &["99", "37"]),
        (text(json!({"logit_bias": {"five": 1}})), "logit_bias", &["five"]),
        (text(json!({"suffix": "t6"})), "suffix", &["not supported"]),
        (chat(json!([])), "messages", &["at least 1"]),
        (chat(json!([{"content": "t5"}])), "messages[0].role", &["required"]),
        (
            chat(json!([{"role": "user", "content": [{"type": "image_url"}]}])),
            "messages[0].content[0].image_url",
            &["required"],
        ),
        ((hello.0, with(&hello.1, json!({"max_tokens": 0}))), "max_tokens", &["at least 1"]),
        (respond(json!({"previous_response_id": "resp_1"})), "previous_response_id", &["resp_1", "not found"]),
        (respond(json!({"conversation": {"id": "conv_1"}})), "conversation", &["not supported"]),
        (respond(json!({"background": true})), "background", &["not supported", "stream it"]),
        (respond(json!({"input": []})), "input", &["at least 1"]),
        (respond(json!({"input": [{"id": "msg_1"}]})), "input[0].id", &["msg_1", "not found"]),
        (respond(json!({"input": [{"type": "computer_call"}]})), "input[0].type", &["computer_call", "not supported"]),
        (respond(json!({"input": [{"type": "function_call"}]})), "input[0].call_id", &["required"]),
        (says(json!({"type": "input_image"})), "input[0].content[0].image_url", &["required"]),
        (says(json!({"type": "input_file"})), "input[0].content[0].type", &["input_file"]),
        (respond(json!({"tools": [{"type": "function"}]})), "tools[0].name", &["required"]),
        (respond(json!({"tools": [{"type": "func", "name": "f", "parameters": {}}]})), "tools[0].type", &["func"]),
        (respond(json!({"tool_choice": {"type": "web_search"}})), "tool_choice", &["web_search", "cannot run"]),
        (text(json!({"thinking_token_budget": 5})), "thinking_token_budget", &["not supported"]),
        (respond(json!({"tool_choice": "any"})), "tool_choice", &["required", "any"]),
        (respond(json!({"text": {"format": {"type": "json_schema"}}})), "text.format", &["schema"]),
    ] {
        let reply = server.post(route, &body);
        assert_eq!(reply.status(), 400, "{body}");
        let error = &reply.json::<Value>().unwrap()["error"];
        assert_eq!([&error["type"], &error["param"]], ["invalid_request_error", param]);
        assert_mentions(error["message"].as_str().unwrap(), words);
    }
}

#[test]
fn anthropics_route_names_the_field_in_its_own_shape() {
    let tiny = Tiny::new("llama");
    let server = start(&tiny);
    let says = |block: Value| json!({"messages": [{"role": "user", "content": [block]}]});
    let plain = with(&says(json!({"type": "text", "text": "t5"})), json!({"stream": true}));
    for (fields, words) in [
        (json!({"messages": []}), &["`messages`", "at least 1"][..]),
        (json!({"stop_sequences": ["a", "b", "c"]}), &["`stop_sequences`", "at most 2"]),
        (says(json!({"type": "document"})), &["`messages[0].content[0].type`", "document", "not supported"]),
        (says(json!({"type": "thinking", "thinking": ""})), &["`messages[0].content[0]`", "`user`"]),
        (says(json!({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "film"}]})), &["film"]),
        (
            json!({"tools": [{"type": "web_search_20250305", "name": "web"}], "tool_choice": {"type": "tool", "name": "web"}}),
            &["`tool_choice`", "cannot run"],
        ),
        (
            json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}),
            &["not support the `compact_20260112`"],
        ),
        (json!({"tools": [{"type": "function", "function": {"name": "look"}}]}), &["`tools`", "`custom`"]),
        (json!({"tools": [{"type": "tool", "name": "look", "input_schema": {}}]}), &["`tools`", "`tool`"]),
        (json!({"tool_choice": {"type": "tool"}}), &["`tool_choice.name`"]),
        (json!({"output_config": [null, null]}), &["`output_config`", "object"]),
        (json!({"mcp_servers": [{}]}), &["`mcp_servers`"]),
    ] {
        let reply = server.post("/v1/messages", &with(&plain, fields));
        assert_eq!(reply.status(), 400, "{words:?}");
        let error: Value = reply.json().unwrap();
        assert_eq!([&error["type"], &error["error"]["type"]], ["error", "invalid_request_error"]);
        assert_mentions(error["error"]["message"].as_str().unwrap(), words);
    }
    assert_eq!(server.get("/v1/messages/batches").json::<Value>().unwrap()["error"]["type"], "not_found_error");
}

#[test]
fn bodies_are_read_as_people_send_them_and_refused_when_they_are_not_json() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--payload-limit 500").start();
    let plain = r#"{"prompt": "t5", "max_tokens": 1, "stop": null, "n": null, "trace": {"id": 1}}"#;
    let status = |body: Vec<u8>| server.request("/v1/completions").body(body).send().unwrap().status().as_u16();
    assert_eq!(
        [plain.to_owned(), format!("\u{feff}{plain}\r\n"), format!("{plain:500}")].map(|it| status(it.into())),
        [200; 3]
    );
    assert_eq!(
        [&b""[..], &plain.as_bytes()[..20], b"[1]", b"{\"prompt\": \"caf\xe9\"}"].map(|it| status(it.into())),
        [400; 4]
    );

    let chunked = reqwest::blocking::Body::new(std::io::Cursor::new(format!("{plain:501}")));
    let too_large = server.request("/generate").body(chunked).send().unwrap();
    assert_eq!(too_large.status(), 413);
    assert_mentions(too_large.json::<Value>().unwrap()["error"].as_str().unwrap(), &["500 bytes"]);

    let no_template = server.post("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": "t5"}]}));
    assert_mentions(&no_template.text().unwrap(), &["no chat template", "/v1/completions"]);
    assert_eq!([server.get("/generate").status(), server.get("/v1/nothing").status()], [405, 404]);
}
