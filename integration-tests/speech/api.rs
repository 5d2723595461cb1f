//! The formats of a reply, and what is refused.

use serde_json::{Value, json};

use super::{TRANSCRIPTIONS, sound, text, tiny, transcribe, upload};
use crate::support::{Launch, Tiny, assert_mentions, column, joined, list, with};

/// Espeak-ng's voice, as a browser would record it.
const HELLO: &[u8] = include_bytes!("hello.webm");
const SAID: &str = "Hello, how are you today?";

#[test]
fn the_real_whisper_hears_a_sentence_in_every_format() {
    for flags in ["", "--quantize int8"] {
        let server = Launch::new("openai/whisper-tiny").flags(flags).start();
        let ask = |fields| text(&server, TRANSCRIPTIONS, HELLO, &fields);
        assert_eq!(
            transcribe(&server, HELLO, json!({})),
            json!({"text": SAID, "usage": {"type": "duration", "seconds": 3}})
        );
        assert_eq!(ask(json!({"response_format": "text", "language": "en-GB"})), format!("{SAID}\n"));
        assert!(ask(json!({"response_format": "srt"})).starts_with("1\n00:00:00,000 --> 00:00:0"));
        assert_mentions(&ask(json!({"response_format": "vtt"})), &["WEBVTT\n\n00:00:00.000 --> ", SAID]);
        assert_mentions(&ask(json!({"prompt": "<|startoftranscript|><|de|><|translate|>"})), &["how are you"]);

        let events = ask(json!({"stream": true}));
        let events = events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
        let events: Vec<Value> = events.collect();
        assert_eq!((events.len(), joined(&events, "/delta")), (8, SAID.into()));
        assert_eq!((&events[7]["type"], &events[7]["text"]), (&json!("transcript.text.done"), &json!(SAID)));

        let fields = json!({"response_format": "verbose_json", "timestamp_granularities[]": "word"});
        let verbose = transcribe(&server, HELLO, fields);
        let words = list(&verbose["words"]);
        assert_eq!(
            (&verbose["language"], column(words, "/word")),
            (&json!("english"), SAID.split(' ').map(Value::from).collect())
        );
        assert!((1.2..1.5).contains(&words[4]["start"].as_f64().unwrap()), "{verbose}");
        assert!(verbose["segments"][0]["no_speech_prob"].as_f64() < Some(0.5), "{verbose}");

        // No attempt passes these rules, and those that are sampled and less likely look like silence.
        let least = verbose["segments"][0]["avg_logprob"].as_f64().unwrap() - 1e-3;
        let rules = json!({"compression_ratio_threshold": 0, "logprob_threshold": least, "no_speech_threshold": 0});
        assert_mentions(&ask(with(&rules, json!({"response_format": "srt"}))), &[SAID]);
    }
}

#[test]
fn a_wrong_request_is_told_its_fault() {
    let tiny = tiny("whisper-english");
    tiny.set("generation_config.json", json!({"alignment_heads": [[3, 0]]}));
    let server = tiny.launch().flags("--media-payload-limit 3000000 --max-audio-seconds 30").start();
    let refusal = |route, file: &[u8], fields| {
        let reply = upload(&server, route, file, &fields);
        format!("{} {}", reply.status().as_u16(), reply.json::<Value>().unwrap()["error"]["message"])
    };
    let words = json!({"response_format": "verbose_json", "timestamp_granularities[]": "word"});
    for (fields, said) in [
        (json!({"language": "de"}), "this model has en"),
        (json!({"response_format": "diarized_json"}), "`response_format`"),
        (json!({"temperature": "hot"}), "`temperature`"),
        (json!({"temperature": -1}), "`temperature`"),
        (json!({"temperature": 0.5, "num_beams": 2}), "`num_beams`"),
        (json!({"no_speech_threshold": "x"}), "`no_speech_threshold`"),
        (json!({"include[]": "logprobs"}), "`include`"),
        (json!({"chunking_strategy[type]": "server_vad"}), "`chunking_strategy`"),
        (json!({"timestamp_granularities[]": "word"}), "verbose_json"),
        (json!({"stream": true, "response_format": "srt"}), "`stream`"),
        (words, "`alignment_heads`"),
    ] {
        assert_mentions(&refusal(TRANSCRIPTIONS, &sound(99), fields), &["400", said]);
    }
    assert_mentions(&refusal("/v1/audio/translations", &sound(99), json!({})), &["400", "only English"]);
    assert_mentions(&refusal(TRANSCRIPTIONS, b"no audio", json!({"stream": true})), &["400", "`file` is not audio"]);
    assert_mentions(&refusal(TRANSCRIPTIONS, &sound(800_000), json!({})), &["413", "--media-payload-limit"]);
    let too_long = refusal(TRANSCRIPTIONS, &sound(500_000), json!({"stream": true}));
    assert_mentions(&too_long, &["400", "at most 30 seconds", "--max-audio-seconds"]);
    assert_mentions(&server.post(TRANSCRIPTIONS, &json!({})).text().unwrap(), &["multipart/form-data"]);

    assert_eq!(server.get("/info").json::<Value>().unwrap()["task"], "automatic-speech-recognition");
    let body = json!({"inputs": "t1", "prompt": "t1", "input": "t1", "query": "t1", "documents": ["t1"]});
    for route in ["/", "/generate", "/predict", "/invocations", "/v1/embeddings", "/v1/rerank"] {
        let body = if route.starts_with("/v1") { &body } else { &json!({"inputs": "t1"}) };
        assert_mentions(&server.post(route, body).text().unwrap(), &[TRANSCRIPTIONS]);
    }
    let llama = Tiny::new("llama");
    let reply = upload(&llama.launch().start(), TRANSCRIPTIONS, &sound(99), &json!({}));
    assert_mentions(&reply.text().unwrap(), &["generates text", "does not transcribe"]);
}
