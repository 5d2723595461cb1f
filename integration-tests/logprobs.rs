//! OpenAI's routes list as many alternatives as were asked for, and spell them all by one rule.

use serde_json::{Value, json};

use crate::support::{Tiny, column, list, with};

const CHAT: &str = "/v1/chat/completions";
const TEMPLATE: &str = "{{ messages[0].content }}";

#[test]
fn a_filter_changes_the_sample_and_not_the_logprobs() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", TEMPLATE);
    let server = tiny.launch().start();
    // Transformers' logprobs at this temperature, with no cut.
    let case = list(&tiny.recording["cases"]).iter().find(|case| case["parameters"]["temperature"] == 0.6).unwrap();
    let asked = json!({"temperature": 0.6, "seed": 3, "max_tokens": 1, "top_logprobs": 20, "logprobs": true});
    let asked = with(&asked, json!({"messages": [{"role": "user", "content": case["inputs"]}]}));
    for cut in [json!({"top_k": 1}), json!({"top_p": 0.5}), json!({"min_p": 0.9}), json!({"typical_p": 0.2})] {
        let body = with(&asked, cut);
        let choice = server.json(CHAT, &body)["choices"][0].clone();
        let entry = &choice["logprobs"]["content"][0];
        let top = list(&entry["top_logprobs"]);
        assert_eq!(column(top, "/token"), Vec::from_iter(list(&case["top"]).iter().map(|id| format!("t{id}"))));
        for (got, expected) in top.iter().zip(list(&case["logprobs"])) {
            assert!((got["logprob"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 2e-3, "{body}");
        }
        assert!(top.iter().any(|it| it["token"] == entry["token"] && it["logprob"] == entry["logprob"]), "{entry}");
        let unscored = with(&body, json!({"logprobs": null, "top_logprobs": null}));
        assert_eq!(server.json(CHAT, &unscored)["choices"][0]["message"], choice["message"]);
    }
}

#[test]
fn parts_of_characters_keep_apart_and_a_grammar_leaves_no_gaps() {
    let tiny = Tiny::scripted(json!(TEMPLATE), &[], &[]);
    let server = tiny.launch().start();
    // A byte's token is the byte plus one.
    let bias = json!({(0xe2 + 1).to_string(): 9, (0xc3 + 1).to_string(): 8, (0x41 + 1).to_string(): 7});
    let (asked, spelled) =
        (json!({"temperature": 0, "max_tokens": 1, "logit_bias": bias}), [r"bytes:\xe2", r"bytes:\xc3", "A"]);
    let text = server.json("/v1/completions", &with(&asked, json!({"prompt": "a", "logprobs": 3})));
    let logprobs = &text["choices"][0]["logprobs"];
    assert_eq!(Vec::from_iter(logprobs["top_logprobs"][0].as_object().unwrap().keys()), spelled);
    assert_eq!(logprobs["tokens"][0], spelled[0]);

    let chat = with(&asked, json!({"messages": [{"role": "user", "content": "a"}], "top_logprobs": 3}));
    let entry = |more: Value| server.json(CHAT, &with(&chat, more))["choices"][0]["logprobs"]["content"][0].clone();
    let plain = entry(json!({}));
    assert_eq!(column(list(&plain["top_logprobs"]), "/token"), spelled);
    assert_eq!((&plain["token"], &plain["bytes"]), (&json!(spelled[0]), &json!([0xe2])));
    assert_eq!(entry(json!({"return_tokens_as_token_ids": true}))["token"], "token_id:227");
    let only = entry(json!({"guided_choice": ["A"]}));
    assert_eq!(column(list(&only["top_logprobs"]), "/logprob"), [0.0, -9999.0, -9999.0]);
}
