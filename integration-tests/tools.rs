//! Tools and thinking on `/v1/chat/completions`, in each family's form, on models that recite a script.

use serde_json::{Value, json};

use crate::support::{Server, Tiny, assert_mentions, column, joined, list, with};

const CHAT: &str = "/v1/chat/completions";
/// It shows all that a template is given. A prompt ends with its `cue`, which picks the script.
const SHOWN: &str = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}<|end|>{% endfor %}{{ cue }}";

/// `mentions` is what the template has of its family's form.
fn start(mentions: &str, special: &[&str], scripts: &[&[&str]]) -> Server {
    Tiny::scripted(json!(format!("{{# tool_calls {mentions} #}}{SHOWN}")), special, scripts).launch().start()
}

/// Both have a definition of the same name, and only one value for it.
fn tools(strict: bool) -> Value {
    let tool = |name: &str, city: &str| {
        let (properties, city) = (json!({"city": {"$ref": "#/$defs/city"}}), json!({"city": {"const": city}}));
        let schema = json!({"properties": properties, "required": ["city"], "$defs": city});
        json!({"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}})
    };
    json!([tool("weather", "Köln"), tool("hotel", "Bonn"), {"type": "function", "function": {"name": "time"}}])
}

fn request(cue: &str, more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let base = json!({"messages": messages, "tools": tools(false), "temperature": 0, "max_tokens": 200});
    with(&with(&base, json!({"chat_template_kwargs": {"cue": cue}})), more)
}

/// `[reasoning, content, calls, finish reason]`, with each call as `[name, arguments]`. A stream must give the same.
#[track_caller]
fn reply(server: &Server, request: &Value) -> Value {
    let whole = &server.json(CHAT, request)["choices"][0];
    let calls = whole["message"]["tool_calls"].as_array().cloned().unwrap_or_default();
    let calls: Vec<_> = calls.iter().map(|it| json!([it["function"]["name"], it["function"]["arguments"]])).collect();
    let said =
        json!([whole["message"]["reasoning_content"], whole["message"]["content"], calls, whole["finish_reason"]]);

    let chunks: Vec<Value> = server.events(CHAT, &with(request, json!({"stream": true}))).collect();
    let deltas = column(&chunks, "/choices/0/delta");
    let text = |key: &str| deltas.iter().any(|it| it[key].is_string()).then(|| joined(&deltas, &format!("/{key}")));
    let parts: Vec<&Value> = deltas.iter().filter_map(|delta| delta["tool_calls"].as_array()).flatten().collect();
    let calls = parts.chunk_by(|a, b| a["index"] == b["index"]).enumerate().map(|(index, call)| {
        assert!(call[0]["index"] == index && call[0]["id"].is_string() && call[0]["type"] == "function", "{call:?}");
        ["/function/name", "/function/arguments"].map(|key| joined(call.iter().copied(), key))
    });
    let finish = joined(&chunks, "/choices/0/finish_reason");
    assert_eq!(json!([text("reasoning_content"), text("content"), Vec::from_iter(calls), finish]), said);
    said
}

/// Where the model knows nothing, the grammar alone must make a call that fits.
#[track_caller]
fn assert_calls_are_forced(server: &Server) {
    let expected = json!({"weather": {"city": "Köln"}, "hotel": {"city": "Bonn"}, "time": {}});
    for (seed, choice) in ["required", "required", "required", "hotel", "time"].into_iter().enumerate() {
        let asked =
            json!({"tool_choice": choice, "temperature": 1, "seed": seed, "logit_bias": {"0": 2}, "max_tokens": 900});
        let said = reply(server, &request("?", asked));
        assert_eq!((&said[1], &said[3]), (&Value::Null, &json!("tool_calls")), "{said}");
        for call in list(&said[2]) {
            let (name, arguments) = (call[0].as_str().unwrap(), call[1].as_str().unwrap());
            assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), expected[name]);
            assert!(choice == "required" || choice == name && list(&said[2]).len() == 1, "{said}");
        }
    }
}

/// The script calls `weather` with other arguments than its schema's.
#[track_caller]
fn assert_strict_mends(server: &Server, cue: &str) {
    let asked = json!({"tools": [tools(true)[0]], "parallel_tool_calls": false, "temperature": 1, "seed": 1});
    let said = reply(server, &request(cue, asked));
    assert_eq!(serde_json::from_str::<Value>(said[2][0][1].as_str().unwrap()).unwrap(), json!({"city": "Köln"}));
}

fn history() -> Value {
    let call =
        |id, arguments| json!({"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}});
    let part = |text| json!({"type": "text", "text": text});
    let calls = [call("call_1", json!(r#"{"city":"Köln"}"#)), call("call_2", json!({"city": "Bonn"}))];
    json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "wet"},
        {"role": "tool", "tool_call_id": "call_2", "content": [part("dry"), part("hot")]},
    ])
}

fn prompt(server: &Server, request: &Value) -> String {
    server.json("/chat_tokenize", request)["templated_text"].as_str().unwrap().to_owned()
}

/// The messages of `history` as the template gets them.
fn shown_history(server: &Server) -> Vec<Value> {
    let prompt = prompt(server, &request("", json!({"messages": history(), "tool_choice": "none"})));
    let turns = prompt.strip_prefix("null").unwrap().split_terminator("<|end|>");
    turns.map(|turn| serde_json::from_str(turn).unwrap()).collect()
}

#[test]
fn hermes_calls_and_thinking_are_told_from_text() {
    let first =
        ["A", "Sure.\n<tool", "_call>", "\n{\"name\": \"weather\", \"argu", "ments\": {\"a\"", ": 1}}\n</tool_call>"];
    let calls = [&first[..], &["\n<tool_call>{\"name\": \"time\"}", "</tool_call>"]].concat();
    let thought = ["B", "<think>", "\nHm.\n", "</think>", "\n\n", "Hello"];
    let server = start("<tool_call>", &["<think>", "</think>"], &[&calls, &thought]);
    let (weather, time) = (json!(["weather", r#"{"a": 1}"#]), json!(["time", "{}"]));
    assert_eq!(reply(&server, &request("A", json!({}))), json!([null, "Sure.", [weather, time], "tool_calls"]));
    let single = request("A", json!({"parallel_tool_calls": false}));
    assert_eq!(reply(&server, &single), json!([null, "Sure.", [weather], "tool_calls"]));
    let cut = request("A", json!({"max_tokens": 4}));
    assert_eq!(reply(&server, &cut), json!([null, "Sure.", [["weather", r#"{"a""#]], "length"]));
    for no_call in [json!({"tool_choice": "none"}), json!({"tools": [tools(false)[1]]})] {
        assert_eq!(reply(&server, &request("A", no_call)), json!([null, calls[1..].concat(), [], "stop"]));
    }
    let choices = server.json(CHAT, &request("A", json!({"n": 2})));
    let ids = list(&choices["choices"]).iter().flat_map(|it| column(list(&it["message"]["tool_calls"]), "/id"));
    assert_eq!(ids.collect::<std::collections::HashSet<_>>().len(), 4);
    assert_calls_are_forced(&server);
    assert_strict_mends(&server, "A");

    let usage = &server.json(CHAT, &request("B", json!({})))["usage"];
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], 3);
    for tools in [Value::Null, tools(false), tools(true)] {
        assert_eq!(reply(&server, &request("B", json!({"tools": tools}))), json!(["Hm.", "Hello", [], "stop"]));
    }
    let formatted = json!({"tools": null, "guided_choice": ["Bye"]});
    assert_eq!(reply(&server, &request("B", formatted.clone())), json!([null, "Bye", [], "stop"]));
    let thoughtful = request("B", with(&formatted, json!({"reasoning_effort": "low"})));
    assert_eq!(reply(&server, &thoughtful), json!(["Hm.", "Bye", [], "stop"]));

    let turns = shown_history(&server);
    assert_eq!(column(list(&turns[1]["tool_calls"]), "/function/arguments/city"), ["Köln", "Bonn"]);
    assert_eq!(column(&turns, "/reasoning_content")[1], "Hm.");
    assert_eq!(turns[3], json!({"role": "tool", "content": "dry\nhot", "tool_call_id": "call_2"}));
}

#[test]
fn qwen3_coder_calls_in_tags() {
    let script = ["A", "<tool_call>", "\n<function=weather>\n<parameter=city>\nK", "öln\n</parameter>\n</function>\n"];
    let server = start("<tool_call> <function=", &["<tool_call>"], &[&script]);
    let said = reply(&server, &request("A", json!({})));
    assert_eq!(said, json!([null, null, [["weather", r#"{"city": "Köln"}"#]], "tool_calls"]));
    assert_calls_are_forced(&server);
    assert_strict_mends(&server, "A");
    assert_eq!(column(&shown_history(&server), "/role"), ["user", "assistant", "tool", "tool"]);
}

#[test]
fn a_call_that_the_last_message_has_begun_is_finished() {
    let template = "{# tools <tool_call> #}{% for m in messages %}{{ m.content | trim }}<|end|>{% endfor %}";
    let server = Tiny::scripted(json!(template), &[], &[&[":", " 1}}", "</tool_call>"]]).launch().start();
    let begun = json!({"role": "assistant", "content": r#"So. <tool_call>{"name": "weather", "arguments": {"a": "#});
    let said = reply(&server, &request("", json!({"messages": [{"role": "user", "content": "Hi"}, begun]})));
    assert_eq!(said, json!([null, null, [["weather", r#"{"a": 1}"#]], "tool_calls"]));
}

#[test]
fn a_keyword_that_no_grammar_can_keep_forbids_a_forced_call_only_of_a_strict_tool() {
    let server = start("<tool_call>", &[], &[]);
    let both = json!([{"const": 1}, {"const": 2}]);
    let tags = json!({"type": "array", "uniqueItems": true, "prefixItems": both, "minItems": 2, "maxItems": 2});
    let asked = |strict: bool| {
        let schema = json!({"properties": {"tags": tags}, "required": ["tags"]});
        let tool = json!({"function": {"name": "f", "parameters": schema, "strict": strict}});
        request("?", json!({"tools": [tool], "tool_choice": "f", "temperature": 1, "seed": 1, "max_tokens": 900}))
    };
    let arguments = reply(&server, &asked(false))[2][0][1].clone();
    assert_eq!(serde_json::from_str::<Value>(arguments.as_str().unwrap()).unwrap(), json!({"tags": [1, 2]}));
    assert_mentions(&server.post(CHAT, &asked(true)).text().unwrap(), &["`tools`", "uniqueItems"]);
}

#[test]
fn llama_calls_in_bare_json_and_gets_one_call_a_turn() {
    let call = ["{", "\"name\"", ": \"weather\", \"parameters\": ", "{\"a\": 1}}"];
    let scripts = [&[&["A"], &call[..]].concat()[..], &["B", "<|python_tag|>", "{"], &["C", "Hello"]];
    let one_call = "#}{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endfor %}{#";
    let server = start(&format!("<|python_tag|> {one_call}"), &["<|python_tag|>"], &scripts);
    for cue in ["A", "B"] {
        let said = reply(&server, &request(cue, json!({})));
        assert_eq!(said, json!([null, null, [["weather", r#"{"a": 1}"#]], "tool_calls"]));
        assert_strict_mends(&server, cue);
    }
    assert_eq!(reply(&server, &request("C", json!({"tools": tools(true)})))[1], "Hello");
    assert_calls_are_forced(&server);

    // A formatted answer and a call begin with the same brace, and the model may go on to either.
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": {"city": "Bonn"}}}});
    let either = |seed| json!({"response_format": format, "tools": [tools(true)[0]], "temperature": 50, "seed": seed});
    let endings: Vec<Value> = (0..12).map(|seed| reply(&server, &request("A", either(seed)))[3].clone()).collect();
    assert!(endings.contains(&json!("stop")) && endings.contains(&json!("tool_calls")), "{endings:?}");

    let turns = shown_history(&server);
    assert_eq!(column(&turns, "/role"), ["user", "assistant", "tool", "assistant", "tool"]);
    assert_eq!(column([&turns[1], &turns[3]], "/tool_calls/0/id"), column([&turns[2], &turns[4]], "/tool_call_id"));
}

#[test]
fn mistral_calls_after_special_tokens_and_with_ids_of_nine_characters() {
    let listed = ["A", "[TOOL_CALLS]", "[", r#"{"name": "weather", "arguments": "#, r#"{"a": 1}}]"#];
    let named = ["A", "[TOOL_CALLS]", "weather", "[ARGS]", r#"{"a": 1}"#];
    for (mentions, script) in [("[TOOL_CALLS]", listed), ("[TOOL_CALLS] [ARGS]", named)] {
        // With `▁` it passes for SentencePiece, whose words begin with a space that the marker must not need.
        let server = start(mentions, &["[TOOL_CALLS]", "[ARGS]", "▁"], &[&script]);
        let asked = request("A", json!({}));
        assert_eq!(reply(&server, &asked), json!([null, null, [["weather", r#"{"a": 1}"#]], "tool_calls"]));
        assert_calls_are_forced(&server);
        assert_strict_mends(&server, "A");

        let turns = shown_history(&server);
        let mut ids = column(list(&turns[1]["tool_calls"]), "/id");
        assert!(ids == column(&turns[2..], "/tool_call_id") && ids[0] != ids[1], "{turns:?}");
        ids.push(server.json(CHAT, &asked)["choices"][0]["message"]["tool_calls"][0]["id"].clone());
        let fits = |id: &str| id.len() == 9 && id.chars().all(|letter| letter.is_ascii_alphanumeric());
        assert!(ids.iter().all(|id| fits(id.as_str().unwrap())), "{ids:?}");
    }
}

#[test]
fn harmonys_special_tokens_set_reasoning_and_calls_apart() {
    // A script's token has one successor, so the second header is spelled out.
    let call = "assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>";
    let script = ["A", "<|channel|>", "analysis", "<|message|>", "Hm.<|end|>", "<|start|>", call, r#"{"a":1}"#];
    let special = ["<|channel|>", "<|message|>", "<|start|>", "<|call|>"];
    let server = start("<|channel|> <|message|>", &special, &[&[&script[..], &["<|call|>", "more"]].concat()]);
    let said = reply(&server, &request("A", json!({})));
    assert_eq!(said, json!(["Hm.", null, [["weather", r#"{"a":1}"#]], "tool_calls"]));
}

#[test]
fn gemmas_quotes_are_special_tokens() {
    let thought = ["A", "<|channel>", "thought\nHm.", "<channel|>"];
    let call = ["<|tool_call>", "call:weather{city:", "<|\"|>", "1.10<|\"|>}", "<tool_call|>"];
    let special = ["<|channel>", "<channel|>", "<|tool_call>", "<|\"|>", "<tool_call|>"];
    let server = start("<|tool_call>", &special, &[&[&thought[..], &call].concat()]);
    let said = reply(&server, &request("A", json!({})));
    assert_eq!(said, json!(["Hm.", null, [["weather", r#"{"city": "1.10"}"#]], "tool_calls"]));
    assert_calls_are_forced(&server);
}

#[test]
fn a_past_call_that_the_server_writes_has_its_special_tokens() {
    let template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}";
    let server = Tiny::scripted(json!(template), &["<|tool_call_start|>"], &[]).launch().start();
    let mut messages = history();
    messages[0]["content"] = "<|tool_call_start|>".into();
    let tokenized = server.json("/chat_tokenize", &request("", json!({"messages": messages})));
    assert_mentions(tokenized["templated_text"].as_str().unwrap(), &[r#"[weather(city="Köln"), weather("#]);
    let ids = column(list(&tokenized["tokenize_response"]), "/id");
    assert_eq!(ids.iter().filter(|id| **id == 1).count(), 1, "the user's marker must stay text");
}

#[test]
fn a_schema_that_the_template_or_the_grammar_fails_on_does_not_fail_a_loose_tool() {
    let types = "{% for t in tools or [] %}{% for k, p in t.function.parameters.properties | items %}{{ p.type + ' ' }}\
                 {% endfor %}{% endfor %}";
    let server = start(&format!("<tool_call> #}}{types}{{#"), &[], &[]);
    let properties = json!({"a": {"$ref": "#/absent"}, "b": {"type": ["string"], "pattern": "^(?!-)"}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]);
    let asked = request("?", json!({"tools": tools, "tool_choice": "required", "temperature": 1, "seed": 1}));
    assert_mentions(&prompt(&server, &asked), &["#/absent"]);
    assert_eq!(reply(&server, &asked)[2][0][0], "f");
}

#[test]
fn a_template_without_tools_is_told_of_them_and_one_that_opens_a_thought_gets_its_end() {
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}<think>\n\t";
    let script = ["\t", "Hm.", "</think>", "\n\n<tool_call>{\"name\": \"time\"}</tool_call>"];
    let server = Tiny::scripted(json!(template), &[], &[&script]).launch().start();
    assert_eq!(reply(&server, &request("", json!({}))), json!(["Hm.", null, [["time", "{}"]], "tool_calls"]));
    let forced = reply(
        &server,
        &request("", json!({"tool_choice": {"function": {"name": "hotel"}}, "temperature": 1, "seed": 1})),
    );
    assert_eq!((&forced[0], &forced[2][0][0]), (&json!("Hm."), &json!("hotel")));

    let told = prompt(&server, &request("", json!({"tool_prompt": "Call."})));
    assert_mentions(&told, &["system: ", r#""name": "hotel""#, "<tool_call>", "user: Hi\nCall.<|end|>"]);
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tools(false)[2]]}});
    assert!(!prompt(&server, &request("", json!({"tool_choice": allowed}))).contains("hotel"));
    let call =
        |city| format!("<tool_call>\n{{\"name\": \"weather\", \"arguments\": {{\"city\": \"{city}\"}}}}\n</tool_call>");
    let results = "<tool_response>\nwet\n</tool_response>\n<tool_response>\ndry\nhot\n</tool_response>";
    assert_eq!(
        prompt(&server, &request("", json!({"messages": history(), "tool_choice": "none"}))),
        format!("user: Hi<|end|>assistant: {}\n{}<|end|>user: {results}<|end|><think>\n\t", call("Köln"), call("Bonn"))
    );
}

#[test]
fn the_template_for_tools_is_used_with_them_and_what_cannot_be_honoured_is_refused() {
    let tool_use = format!("{{# <tool_call> tool_calls #}}{SHOWN}");
    let templates = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": tool_use}]);
    let server = Tiny::scripted(templates, &[], &[]).launch().start();
    assert_eq!(prompt(&server, &request("", json!({"tools": []}))), "plain");
    let older =
        json!([{"type": "function", "function": {"name": "f", "description": null, "arguments": {"type": "object"}}}]);
    let shown = r#"[{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]"#;
    assert!(prompt(&server, &request("", json!({"tools": older}))).starts_with(shown));

    let function =
        |function: Value| json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"});
    let said = |message: Value| json!({"messages": [message]});
    let refusals = [
        (json!({"tool_choice": "other"}), "tool_choice"),
        (json!({"tool_choice": "required", "tools": null}), "tool_choice"),
        (json!({"tool_choice": {"type": "custom", "custom": {"name": "f"}}}), "tool_choice"),
        (json!({"tools": [{"type": "custom", "custom": {"name": "f"}}]}), "tools[0].type"),
        (json!({"tools": [tools(false)[0], tools(false)[0]]}), "tools[1]"),
        (function(json!({"name": "a\"b"})), "tools[0]"),
        (function(json!({"name": "f", "parameters": []})), "tools[0]"),
        (function(json!({"name": "f", "parameters": {"$ref": "#/$defs/absent"}, "strict": true})), "tools"),
        (json!({"functions": [{"name": "f"}]}), "functions"),
        (json!({"function_call": {"name": "f"}}), "function_call"),
        (json!({"modalities": ["text", "audio"]}), "modalities"),
        (json!({"web_search_options": {}}), "web_search_options"),
        (said(json!({"role": "user", "content": [{"type": "input_audio"}]})), "messages[0].content[0]"),
        (said(json!({"role": "assistant", "audio": {"id": "a"}})), "messages[0].audio"),
    ];
    for (asked, field) in refusals {
        let refusal = server.post(CHAT, &request("", with(&asked, json!({"stream": true}))));
        assert_eq!(refusal.status(), 400, "{asked}");
        assert_eq!(refusal.json::<Value>().unwrap()["error"]["param"], field);
    }
}

#[test]
fn logprobs_have_the_bytes_of_parts_of_a_character_and_usage_is_null_until_it_comes() {
    let server = start("", &[], &[]);
    let asked = request("?", json!({"tools": null, "guided_choice": ["é🦀"], "logprobs": true}));
    let entries = &server.json(CHAT, &asked)["choices"][0]["logprobs"]["content"];
    let bytes: Vec<Vec<u8>> = serde_json::from_value(column(list(entries), "/bytes").into()).unwrap();
    assert_eq!((bytes.concat(), bytes.len()), ("é🦀".into(), 7));

    let streamed = with(&asked, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let usages: Vec<Value> = server.events(CHAT, &streamed).filter_map(|chunk| chunk.get("usage").cloned()).collect();
    assert_eq!((&usages[..7], &usages[7]["completion_tokens"]), (&vec![Value::Null; 7][..], &json!(7)));
}
