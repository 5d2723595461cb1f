//! Whisper: tiny ones against what `record_speech.py` took from transformers, and the real one on a spoken sentence.

mod api;
mod loading;
mod long_form;

use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::support::{Server, Tiny, at_once, column, list, weights, with};

const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
const FORM_TYPE: &str = "multipart/form-data; boundary=cut";
/// The first token that is not text.
const END: u64 = 40;

/// A WAV file of floats: bursts of noise over a sawtooth whose pitch steps, as in `record_speech.py`.
pub fn sound(count: usize) -> Vec<u8> {
    let sample = |(at, noise): (usize, f32)| {
        noise * (at / 1200 * 7 % 5) as f32 / 8.0 + (at * (3 + at / 2000 % 7) % 128) as f32 / 512.0
    };
    let data = Vec::from_iter(weights("noise", &[count]).into_iter().enumerate().map(sample));
    let size = 4 * count as u32;
    let header = [size + 36, 16, 3 | 1 << 16, 16_000, 64_000, 4 | 32 << 16, size].map(u32::to_le_bytes);
    let [whole, format @ .., size] = &header;
    [b"RIFF", &whole[..], b"WAVEfmt ", format.as_flattened(), b"data", size, bytemuck::cast_slice(&data)].concat()
}

fn form(file: &[u8], fields: &Value) -> Vec<u8> {
    let part = |name: &str| format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"");
    let mut body = [(part("file") + "; filename=\"a\"\r\n\r\n").as_bytes(), file, b"\r\n"].concat();
    for (name, value) in fields.as_object().unwrap() {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        body.extend(format!("{}\r\n\r\n{text}\r\n", part(name)).bytes());
    }
    body.extend(b"--cut--\r\n");
    body
}

fn upload(server: &Server, route: &str, file: &[u8], fields: &Value) -> Response {
    server.request(route).header("content-type", FORM_TYPE).body(form(file, fields)).send().unwrap()
}

#[track_caller]
fn text(server: &Server, route: &str, file: &[u8], fields: &Value) -> String {
    let reply = upload(server, route, file, fields);
    assert!(reply.status() == 200, "{fields} got {}: {}", reply.status(), reply.text().unwrap());
    reply.text().unwrap()
}

#[track_caller]
fn transcribe(server: &Server, file: &[u8], fields: Value) -> Value {
    serde_json::from_str(&text(server, TRANSCRIPTIONS, file, &fields)).unwrap()
}

/// Fields that turn fallback and the rule for silence off, as they are in transformers by default.
fn without_rules() -> Value {
    json!({"compression_ratio_threshold": 1e9, "logprob_threshold": -1e9})
}

/// A tiny Whisper whose tokens are written ` t0`, ` t1` and so on.
pub fn tiny(name: &str) -> Tiny {
    let tiny = Tiny::new(name);
    let vocab = serde_json::Map::from_iter((0..101).map(|id| (format!("Ġt{id}"), id.into())));
    let step = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithNext", "invert": false});
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "Ġt0"});
    let steps = json!({"type": "Sequence", "pretokenizers": [split, step]});
    tiny.write("tokenizer.json", json!({"pre_tokenizer": steps, "decoder": step, "model": model}).to_string());
    tiny.write("tokenizer_config.json", json!({"tokenizer_class": "TokenizersBackend"}).to_string());
    tiny
}

fn spelled(tokens: &Value) -> String {
    Vec::from_iter(list(tokens).iter().map(|token| format!("t{token}"))).join(" ")
}

/// All the recorded cases run at once, so they share their steps.
fn assert_recorded(server: &Server, tiny: &Tiny) {
    at_once(list(&tiny.recording["cases"]), |case| {
        let (asked, samples) = (with(&case["asked"], without_rules()), case["samples"].as_u64().unwrap() as usize);
        let route = if asked["task"] == "translate" { "/v1/audio/translations" } else { TRANSCRIPTIONS };
        let ask = |more| serde_json::from_str::<Value>(&text(server, route, &sound(samples), &with(&asked, more)));

        let timed = ask(json!({"response_format": "verbose_json", "timestamp_granularities[]": "word"})).unwrap();
        let segment = |it: &Value| {
            let text = Vec::from_iter(list(&it["tokens"]).iter().filter(|token| token.as_u64() < Some(END)));
            json!([it["start"], it["end"], text])
        };
        assert_eq!(json!(Vec::from_iter(list(&timed["segments"]).iter().map(segment))), case["segments"], "{asked}");
        // A window that has only the silence after a short recording has nothing to align with.
        let heard = list(&timed["segments"]).iter().filter(|it| it["seek"].as_u64() < Some(samples as u64 / 160 - 1));
        let count = heard.map(|it| list(&segment(it)[2]).len()).sum();
        assert_eq!(column(list(&timed["words"]), "/end")[..count], list(&case["ends"])[..count], "{asked}");

        let only_text = Vec::from_iter((0..=END).filter(|token| ![3, 7].contains(token)));
        let plain = ask(if samples > 16_000 { json!({}) } else { json!({"allowed_token_ids": only_text}) }).unwrap();
        assert_eq!(plain["text"], spelled(&case["tokens"]), "{asked}");
    });
}

#[test]
fn text_segments_and_words_are_those_of_transformers() {
    for (name, flags) in [
        ("whisper", ""),
        ("whisper", "--num-shard 2 --max-batch-prefill-tokens 7"),
        ("whisper", "--max-batch-total-tokens 256 --speculate 0"),
        ("whisper-english", "--num-shard 3"),
        ("whisper-english", "--disable-prefix-cache"),
    ] {
        let tiny = tiny(name);
        assert_recorded(&tiny.launch().flags(flags).start(), &tiny);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn on_cuda_they_are_the_same() {
    for (name, flags) in [("whisper", ""), ("whisper-english", "--num-shard 2")] {
        let tiny = tiny(name);
        let launch = tiny.launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
        let server = launch.flags("--max-batch-prefill-tokens 128 --max-concurrent-requests 8").flags(flags).start();
        assert_recorded(&server, &tiny);
    }
    for flags in ["--dtype float16", "--dtype bfloat16 --quantize int8"] {
        let tiny = tiny("whisper");
        let launch = tiny.launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
        let server = launch.flags("--max-batch-prefill-tokens 128 --max-concurrent-requests 8").flags(flags).start();
        let fields = json!({"response_format": "verbose_json", "timestamp_granularities[]": "word"});
        let reply = transcribe(&server, &sound(9000), fields);
        assert_eq!(reply["words"][0]["word"], format!("t{}", tiny.recording["cases"][0]["segments"][0][2][0]));
    }
}
