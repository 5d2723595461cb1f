//! The limits on bodies, schemas, templates and connections.

use std::io::{Read, Write};
use std::net::TcpStream;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Server, Tiny, assert_mentions, eventually};

const SMALL: &str = r#"{"inputs": "t5", "parameters": {"max_new_tokens": 2}}"#;

fn connect(server: &Server, sent: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", server.port.unwrap())).unwrap();
    stream.write_all(sent.as_bytes()).unwrap();
    stream
}

fn post(route: &str, body: &str) -> String {
    format!("POST {route} HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// All that comes until the server closes.
fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    _ = stream.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn a_reply_that_leaves_a_body_unread_says_that_the_connection_closes() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--api-key sesame --payload-limit 1000").start();
    let key = "x-api-key: sesame\r\n";
    for (line, headers, status) in [
        ("POST /generate", "content-length: 9".into(), 401),
        ("POST /generate", "transfer-encoding: chunked".into(), 401),
        ("POST /generate", "expect: 100-continue\r\ncontent-length: 9".into(), 401),
        ("GET /info", "host: other.example\r\norigin: null\r\ncontent-length: 9".into(), 403),
        ("POST /v1/none", format!("{key}content-length: 9"), 404),
        ("PUT /info", format!("{key}content-length: 9"), 405),
        ("POST /generate", format!("{key}content-length: 1001"), 413),
        ("POST /generate", format!("{key}content-encoding: br\r\ncontent-length: 9"), 415),
        ("POST /generate", "content-length: nine".into(), 400),
        ("GET /health", "content-length: 9".into(), 200),
    ] {
        let reply = rest(connect(&server, &format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n")));
        assert_mentions(&reply, &[&format!("HTTP/1.1 {status} "), "\r\nconnection: close\r\n"]);
    }

    // With nothing left unread, a refusal keeps the connection.
    let chunked = format!("POST /generate HTTP/1.1\r\n{key}transfer-encoding: chunked\r\n\r\n1\r\n{{\r\n0\r\n\r\n");
    let requests = format!("GET /none HTTP/1.1\r\n\r\n{chunked}GET /health HTTP/1.1\r\nconnection: close\r\n\r\n");
    assert_mentions(&rest(connect(&server, &requests)), &["HTTP/1.1 404 ", "HTTP/1.1 400 ", "HTTP/1.1 200 "]);
}

#[test]
fn a_compressed_body_is_read_up_to_the_limit_once_it_is_inflated() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--payload-limit 1000").start();
    let send = |encoding: &str, bytes: Vec<u8>| {
        let reply = server.request("/generate").header("content-encoding", encoding).body(bytes).send().unwrap();
        (reply.status().as_u16(), reply.text().unwrap())
    };
    let gzip = |size: usize| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
        encoder.write_all(format!("{SMALL:size$}").as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::best());
    zlib.write_all(SMALL.as_bytes()).unwrap();
    let plain = send("identity", SMALL.into());
    assert_eq!([send("gzip", gzip(1000)), send("Deflate", zlib.finish().unwrap())], [plain.clone(), plain]);
    for ((status, text), expected, word) in [
        (send("gzip", gzip(1001)), 413, "inflated (--payload-limit)"),
        (send("gzip", SMALL.into()), 400, "Content-Encoding"),
        (send("br", SMALL.into()), 415, "gzip or deflate"),
    ] {
        assert!(status == expected && text.contains(word), "{status}: {text}");
    }
}

#[test]
fn each_limit_on_a_request_is_refused_by_the_name_of_its_flag() {
    let tiny = Tiny::parrot();
    let flags = "--max-json-depth 6 --max-list-length 20 --max-schema-bytes 200 --max-template-steps 300";
    let server = tiny.launch().flags(flags).start();
    let chat = |turns: usize, more: Value| {
        let messages = vec![json!({"role": "user", "content": "a"}); turns];
        let reply = server.post("/v1/chat/completions", &crate::support::with(&more, json!({"messages": messages})));
        (reply.status().as_u16(), reply.text().unwrap())
    };
    assert_eq!(chat(1, json!({"extra": [[[[[1]]]]], "guided_regex": "a", "max_tokens": 1})).0, 200);
    for ((status, text), flag) in [
        (chat(1, json!({"extra": [[[[[[1]]]]]]})), "--max-json-depth"),
        (chat(21, json!({})), "--max-list-length"),
        (chat(1, json!({"guided_regex": "a".repeat(200)})), "--max-schema-bytes"),
        (chat(20, json!({})), "--max-template-steps"),
    ] {
        assert!(status == 400 && text.contains(flag), "{status}: {text}");
    }
}

#[test]
fn slow_and_idle_connections_are_closed() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--read-timeout 0.5 --idle-timeout 1").start();
    let whole = post("/generate", SMALL);
    let [silent, in_headers, in_body, served] =
        [0, 20, whole.len() - 1, whole.len()].map(|sent| connect(&server, &whole[..sent]));
    assert_eq!(rest(silent), "");
    assert_mentions(&rest(in_headers), &["408", "headers", "--read-timeout"]);
    assert_mentions(&rest(in_body), &["408", "body", "--read-timeout"]);
    assert_mentions(&rest(served), &["200 OK", "generated_text"]);
}

#[test]
fn idle_connections_give_way_to_a_new_one() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--max-connections 4").start();
    let mut idle: Vec<TcpStream> = (0..20).map(|_| connect(&server, "")).collect();
    assert_eq!(server.request("/generate").body(SMALL).send().unwrap().status(), 200);
    assert_eq!(rest(idle.remove(0)), "");
}

#[test]
fn a_connection_past_the_limit_is_served_even_if_none_is_idle() {
    let tiny = Tiny::new("llama");
    let (server, whole) = (tiny.launch().flags("--max-connections 2").start(), post("/generate", SMALL));
    let _busy = [(); 2].map(|()| connect(&server, &whole[..whole.len() - 1]));
    for _ in 0..3 {
        assert_mentions(&rest(connect(&server, &whole)), &["200 OK"]);
    }
}

#[test]
fn a_client_that_sends_all_of_a_huge_body_before_it_reads_gets_the_refusal() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    assert_mentions(&rest(connect(&server, &post("/generate", &" ".repeat(20 << 20)))), &["413", "--payload-limit"]);
}

/// A stream of tens of megabytes, far more than the sockets hold, that nobody reads.
fn unread(flags: &str) -> (Tiny, Server, TcpStream) {
    let tiny = Tiny::parrot();
    let server = tiny.launch().flags("--max-concurrent-requests 16").flags(flags).start();
    let messages = json!([{"role": "user", "content": "a"}]);
    let bulky = json!({"n": 16, "max_tokens": 1900, "ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    let body = crate::support::with(&bulky, json!({"messages": messages, "stream": true})).to_string();
    let stream =
        connect(&server, &post("/v1/chat/completions", &body).replacen("host", "connection: close\r\nhost", 1));
    (tiny, server, stream)
}

#[test]
fn a_client_that_reads_nothing_loses_its_place() {
    let (_tiny, server, _stream) = unread("--write-timeout 0.3");
    eventually("it is cut off", || server.metric("tgi_request_failure{err=\"dropped\"}") == 1.0);
    assert_eq!(server.request("/generate").body(SMALL).send().unwrap().status(), 200);
    Server::signal(server.pid(), Signal::TERM);
    assert_mentions(&server.ending().1, &["--write-timeout"]);
}

#[test]
fn output_that_gets_too_far_ahead_of_its_reader_stops_and_says_so() {
    let (_tiny, server, stream) = unread("--max-unread-tokens 500");
    let steps = || server.metric("tgi_batch_inference_success{method=\"decode\"}");
    eventually("it stops", || steps() > 0.0 && server.metric("tgi_batch_current_size") == 0.0);
    assert!(steps() < 1800.0);
    assert!(rest(stream).contains("--max-unread-tokens"));
}
