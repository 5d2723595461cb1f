//! Older tokenizer files, chat templates and languages, through the server. The router's own tests hold each
//! conversion against transformers.

use serde_json::{Map, Value, json};

use crate::support::{Server, Tiny, assert_mentions, column, list, with};

const END: u32 = 2;
const FIRST: u32 = 30;
const SECOND: u32 = 31;

/// The tiny BART, with two language tokens in place of `t30` and `t31`.
fn multilingual(class: &str, languages: [&str; 2], settings: Value) -> Tiny {
    let tiny = Tiny::new("bart");
    let mut vocab: Map<_, _> = (0..FIRST).map(|id| (format!("t{id}"), id.into())).collect();
    vocab.extend(languages.into_iter().zip(FIRST..).map(|(text, id)| (text.into(), id.into())));
    let added = languages.map(|text| added_token(text, &vocab[text]));
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "t0"});
    tiny.set("tokenizer.json", json!({"model": model, "added_tokens": added}));
    tiny.set("tokenizer_config.json", with(&settings, json!({"tokenizer_class": class, "eos_token": "t2"})));
    tiny.set("generation_config.json", json!({"forced_bos_token_id": null, "forced_eos_token_id": null}));
    tiny
}

fn added_token(text: &str, id: &Value) -> Value {
    let flags = json!({"single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true});
    with(&flags, json!({"id": id, "content": text}))
}

fn logprobs(server: &Server, prompt: Value, settings: Value) -> Value {
    let body = with(&json!({"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0}), settings);
    let logprobs = server.json("/v1/completions", &body)["choices"][0]["logprobs"]["token_logprobs"].clone();
    assert!(!list(&logprobs).is_empty());
    logprobs
}

/// The model can tell any two inputs apart, so equal logprobs mean equal tokens.
#[track_caller]
fn assert_reads(server: &Server, text: &str, settings: Value, tokens: &[u32]) {
    assert_eq!(logprobs(server, json!(text), settings), logprobs(server, json!(tokens), json!({})));
}

/// The decoder's start token and its first output.
fn opening(server: &Server, settings: Value) -> [Value; 2] {
    let reply = server.generate("t5 t6", with(&settings, json!({"max_new_tokens": 3, "decoder_input_details": true})));
    ["prefill", "tokens"].map(|part| column(list(&reply["details"][part]), "/id").remove(0))
}

#[track_caller]
fn assert_refuses(server: &Server, inputs: &str, settings: Value, words: &[&str]) {
    let tgi = server.post("/generate", &json!({"inputs": inputs, "parameters": settings}));
    let chat = with(&settings, json!({"messages": [{"role": "user", "content": inputs}]}));
    for reply in [tgi, server.post("/v1/chat/completions", &chat)] {
        assert!(reply.status().is_client_error(), "{}", reply.status());
        assert_mentions(&reply.text().unwrap(), words);
    }
}

#[test]
fn the_source_language_leads_the_text_and_the_target_is_forced() {
    for (class, tokens, [english, german]) in [
        ("MBart50TokenizerFast", ["en_XX", "de_DE"], ["en_XX", "de_DE"]),
        ("NllbTokenizer", ["eng_Latn", "deu_Latn"], ["eng_Latn", "deu_Latn"]),
        ("M2M100Tokenizer", ["__en__", "__de__"], ["en", "de"]),
    ] {
        let tiny = multilingual(class, tokens, json!({}));
        let server = tiny.launch().start();
        assert_reads(&server, "t5 t6", json!({}), &[FIRST, 5, 6, END]);
        assert_reads(&server, "t5 t6", json!({"src_lang": german}), &[SECOND, 5, 6, END]);
        assert_eq!(opening(&server, json!({"tgt_lang": german})), [0, SECOND]);
        assert_eq!(opening(&server, json!({"tgt_lang": english, "num_beams": 2})), [0, FIRST]);
        for field in ["src_lang", "tgt_lang"] {
            assert_refuses(&server, "t5", json!({field: "tlh"}), &[field, "tlh", english, german]);
        }
        let both = json!({"tgt_lang": german, "forced_bos_token_id": 5});
        assert_refuses(&server, "t5", both, &["tgt_lang", "forced_bos_token_id"]);
    }
}

#[test]
fn mbart_ends_the_source_with_its_language_and_starts_from_the_target() {
    let tiny = multilingual("MBartTokenizer", ["en_XX", "ro_RO"], json!({"src_lang": "ro_RO", "tgt_lang": "en_XX"}));
    let server = tiny.launch().start();
    assert_reads(&server, "t5 t6", json!({}), &[5, 6, END, SECOND]);
    assert_eq!(opening(&server, json!({}))[0], FIRST);
    assert_eq!(opening(&server, json!({"tgt_lang": "ro_RO"}))[0], SECOND);
    let tokens = |text, truncate| server.generate(text, json!({"truncate": truncate}))["details"]["tokens"].clone();
    assert_eq!(tokens("t4 t5 t6", 3), tokens("t6", 9));
}

#[test]
fn the_generation_configs_target_wins_over_the_tokenizers_and_a_requests_over_both() {
    let tiny = multilingual("MBart50Tokenizer", ["en_XX", "de_DE"], json!({"tgt_lang": "en_XX"}));
    assert_eq!(opening(&tiny.launch().start(), json!({}))[1], FIRST);
    tiny.set("generation_config.json", json!({"forced_bos_token_id": SECOND}));
    let server = tiny.launch().start();
    assert_eq!(opening(&server, json!({}))[1], SECOND);
    assert_eq!(opening(&server, json!({"tgt_lang": "en_XX"}))[1], FIRST);
    tiny.set("tokenizer_config.json", json!({"src_lang": "english"}));
    assert_mentions(&tiny.launch().refusal(), &["tokenizer_config.json", "src_lang", "de_DE, en_XX"]);
}

#[test]
fn marian_reads_the_target_before_the_source() {
    let tiny = multilingual("MarianTokenizer", [">>fra<<", ">>deu<<"], json!({}));
    let server = tiny.launch().start();
    assert_reads(&server, "t5 t6", json!({"tgt_lang": "deu"}), &[SECOND, 5, 6]);
    assert_refuses(&server, "t5", json!({"src_lang": "deu"}), &["src_lang", "deu, fra"]);
    assert_refuses(&server, ">>fra<< t5", json!({"tgt_lang": "deu"}), &["tgt_lang", ">>code<<"]);
}

#[test]
fn a_model_without_languages_refuses_them() {
    for tiny in ["t5", "llama"].map(Tiny::new) {
        tiny.write("chat_template.jinja", "{{ messages[0].content }}");
        let server = tiny.launch().start();
        for field in ["src_lang", "tgt_lang"] {
            assert_refuses(&server, "t5", json!({field: "en"}), &[field, "no language codes"]);
        }
    }
}

#[test]
fn an_older_tokenizer_serves_and_a_chat_has_one_bos() {
    let tiny = Tiny::new("gpt2");
    tiny.remove("tokenizer.json");
    assert_mentions(&tiny.launch().refusal(), &["tokenizer.json", "vocab.json and merges.txt", "save_pretrained"]);

    tiny.write("vocab.json", json!({"<|endoftext|>": 0, "a": 1, "b": 2, "Ġ": 3, "ab": 4}).to_string());
    tiny.write("merges.txt", "#version: 0.2\na b\n");
    tiny.set("tokenizer_config.json", json!({"add_bos_token": true}));
    tiny.set("chat_template.json", json!({"chat_template": "{{ bos_token }}{{ messages[0].content }}"}));
    let server = tiny.launch().start();
    assert_reads(&server, "ab a", json!({}), &[0, 4, 3, 1]);
    let chat = json!({"messages": [{"role": "user", "content": "ab a"}], "max_tokens": 1});
    assert_eq!(server.json("/v1/chat/completions", &chat)["usage"]["prompt_tokens"], 4);
}

#[test]
fn a_template_that_reads_only_lists_of_parts_is_given_them() {
    let tiny = Tiny::new("idefics3");
    let template =
        "t4 {% for part in messages[0].content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}";
    tiny.write("chat_template.jinja", template);
    let chat = json!({"messages": [{"role": "user", "content": "t7 t8"}], "max_tokens": 1});
    assert_eq!(tiny.launch().start().json("/v1/chat/completions", &chat)["usage"]["prompt_tokens"], 3);
}
