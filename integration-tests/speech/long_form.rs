//! Fallback, silence, and recordings of many windows.

use std::io::Write;
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FORM_TYPE, TRANSCRIPTIONS, form, sound, text, tiny, transcribe, upload, without_rules};
use crate::support::{Server, column, eventually, joined, list, with};

fn verbose(server: &Server, samples: usize, fields: Value) -> Value {
    transcribe(server, &sound(samples), with(&json!({"response_format": "verbose_json"}), fields))
}

#[test]
fn a_window_in_doubt_is_sampled_until_it_passes_and_silence_is_skipped() {
    let tiny = tiny("whisper-english");
    let server = tiny.launch().start();
    let greedy = verbose(&server, 9000, json!({}));
    let first = &greedy["segments"][0];
    assert_eq!(first["temperature"], 0.0, "a short recording has no fallback unless it asks");

    // After this prompt, the other model's greedy text has one token two dozen times in a row.
    let repetitive = super::tiny("whisper");
    let repetitive = repetitive.launch().start();
    let under = |threshold: f64| {
        verbose(&repetitive, 12_345, json!({"prompt": "t9 t12 t4", "compression_ratio_threshold": threshold}))
    };
    let was_sampled = |reply: &Value| list(&reply["segments"]).iter().any(|segment| segment["temperature"] != 0.0);
    assert!(was_sampled(&under(1.6)) && !was_sampled(&under(9.0)), "{}", under(1.6));
    assert_eq!(under(1.6), under(1.6), "a fallback is not random");

    // If no attempt passes, the likeliest one is kept.
    let hopeless = verbose(&server, 9000, json!({"logprob_threshold": 0}));
    assert!(hopeless["segments"][0]["avg_logprob"].as_f64() >= first["avg_logprob"].as_f64());

    let chance = first["no_speech_prob"].as_f64().unwrap();
    let heard = |logprob: f64, no_speech: f64| {
        verbose(&server, 9000, json!({"logprob_threshold": logprob, "no_speech_threshold": no_speech}))["text"] != ""
    };
    assert_eq!([heard(0.0, chance * 0.99), heard(0.0, chance * 1.01), heard(-1e9, 0.0)], [false, true, true]);

    let long = verbose(&server, 53_333, json!({"no_speech_threshold": 0}));
    assert_eq!(long["text"], "", "a long recording has a threshold for logprobs by default");
}

#[test]
fn a_long_upload_goes_on_over_a_restart_and_streams_the_same_text() {
    let tiny = tiny("whisper");
    let server = tiny.launch().flags("--payload-limit 100000").start();
    let (samples, file) = (16_000 * 24, sound(16_000 * 24));
    let whole = verbose(&server, samples, without_rules());
    let segments = list(&whole["segments"]);
    assert!(column(segments, "/start").is_sorted_by_key(Value::as_f64) && whole["duration"] == 24.0);
    assert!(segments[segments.len() - 1]["seek"].as_u64() >= Some(2200));
    assert_eq!(whole["text"], joined(segments, "/text").trim());

    let events = std::thread::scope(|scope| {
        let (before, fields) =
            (server.metric("penstock_prompt_tokens"), with(&without_rules(), json!({"stream": true})));
        let (server, file) = (&server, &file);
        let stream = scope.spawn(move || text(server, TRANSCRIPTIONS, file, &fields));
        eventually("it has begun", || server.metric("penstock_prompt_tokens") > before);
        Server::signal(server.shard_pids()[0], Signal::KILL);
        stream.join().unwrap()
    });
    let events = events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
    let events: Vec<Value> = events.collect();
    assert!(events.len() > 15);
    assert_eq!(
        (&events[events.len() - 1]["text"], &whole["text"]),
        (&whole["text"], &joined(&events, "/delta").into())
    );
}

#[test]
fn a_client_that_leaves_stops_its_check_and_its_transcription() {
    let tiny = tiny("whisper");
    let server = tiny.launch().flags("--max-concurrent-requests 1").start();
    // Its header gives so many `seconds` of bytes at 1 kHz, of which it has those that are `sent`.
    let leave = |seconds: u32, sent: usize, begun: &str| {
        let format = [16, 1 | 1 << 16, 1000, 1000, 1 | 8 << 16].map(u32::to_le_bytes);
        let size = (1000 * seconds).to_le_bytes();
        let file = [b"RIFF\0\0\0\0WAVEfmt ", format.as_flattened(), b"data", &size, &vec![128; 1000 * sent]].concat();
        let (body, before) = (form(&file, &json!({})), server.metric(begun));
        let headers = format!("Host: localhost\r\nContent-Type: {FORM_TYPE}\r\nContent-Length: {}", body.len());
        let mut client = TcpStream::connect(("127.0.0.1", server.port.unwrap())).unwrap();
        client
            .write_all(&[format!("POST {TRANSCRIPTIONS} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes(), &body].concat())
            .unwrap();
        eventually("it has begun", || server.metric(begun) > before);
        drop(client);
        eventually("its slot is free", || upload(&server, TRANSCRIPTIONS, &sound(99), &json!({})).status() == 200);
    };
    leave(20_000, 10_000, "tgi_request_count");
    let refused = server.metric("tgi_request_failure{err=\"validation\"}");
    assert_eq!(refused, 0.0, "the check went on until it found the file cut short");
    leave(300, 300, "penstock_prompt_tokens");
    assert_eq!(server.metric("tgi_request_success"), 2.0, "only the two short recordings came to their end");
}

#[test]
fn the_prefix_cache_keeps_a_few_short_recordings_and_only_the_end_of_a_long_one() {
    let tiny = tiny("whisper");
    let server = tiny.launch().start();
    let hits = |samples: usize| {
        transcribe(&server, &sound(samples), without_rules());
        server.metric("penstock_prefix_hit_tokens")
    };
    assert_eq!([9000, 9001, 9000, 53_333, 53_333].map(hits), [0.0, 0.0, 50.0, 50.0, 50.0]);
    assert_eq!([9002, 9003, 9004, 9005, 9001, 9004].map(hits), [50.0, 50.0, 50.0, 50.0, 50.0, 100.0]);
}
