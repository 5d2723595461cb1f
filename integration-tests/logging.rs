//! A log that cannot be written costs its lines, and nothing else.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use reqwest::blocking::Client;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{Launch, Server, Tiny, eventually};

/// Logs that take nothing: their reader is gone, their disk is full, or their reader, which comes with them, has stalled.
fn broken_logs() -> [(OwnedFd, Option<OwnedFd>); 4] {
    let ((pipe_reader, pipe), (socket_reader, socket)) = (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
    [
        (std::io::pipe().unwrap().1.into(), None),
        (File::create("/dev/full").unwrap().into(), None),
        (filled(pipe.into()), Some(pipe_reader.into())),
        (filled(socket.into()), Some(socket_reader.into())),
    ]
}

fn filled(log: OwnedFd) -> OwnedFd {
    let mut log = File::from(log);
    fcntl_setfl(&log, OFlags::NONBLOCK).unwrap();
    while log.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&log, OFlags::empty()).unwrap();
    log.into()
}

/// A server whose port cannot be read from its log.
struct Mute {
    process: Child,
    url: String,
    client: Client,
}

impl Mute {
    /// Each has a loopback address of its own, so that no other test can take its port meanwhile.
    fn start(tiny: &Tiny, host: &str, log: OwnedFd) -> Self {
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap();
        let launch = tiny.launch().env("HOSTNAME", host).env("PORT", address.port().to_string());
        let process = launch.command().stderr(log).spawn().unwrap();
        let client = Client::builder().no_proxy().build().unwrap();
        let server = Self { process, url: format!("http://{address}"), client };
        eventually("it listens", || server.client.get(format!("{}/health", server.url)).send().is_ok());
        server
    }
}

impl Drop for Mute {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn a_server_starts_answers_and_stops_without_its_log() {
    let tiny = Tiny::new("llama");
    for (log, _reader) in broken_logs() {
        let mut server = Mute::start(&tiny, "127.0.0.41", log);
        for _ in 0..5 {
            let request = server.client.post(format!("{}/generate", server.url));
            let body = json!({"inputs": "t5", "parameters": {"max_new_tokens": 2}});
            assert_eq!(request.json(&body).send().unwrap().status(), 200);
        }
        Server::signal(server.process.id(), Signal::TERM);
        assert!(server.process.wait().unwrap().success());
    }
}

#[test]
fn a_batch_is_whole_without_its_log() {
    let (tiny, folder) = (Tiny::new("llama"), tempfile::tempdir().unwrap());
    let input = folder.path().join("in.jsonl");
    std::fs::write(&input, "{\"text\": \"t5\"}\n".repeat(3)).unwrap();
    for (log, _reader) in broken_logs() {
        let launch = Launch::with_subcommand(Some("batch"), tiny.folder()).flags("--max-new-tokens 2 --output -");
        let output = launch.command().arg("--input").arg(&input).stdin(Stdio::null()).stderr(log).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.lines().count()), (Some(0), 3));
    }
}

#[test]
fn a_reader_that_comes_back_is_told_that_lines_were_lost() {
    let (tiny, (reader, log)) = (Tiny::new("llama"), std::io::pipe().unwrap());
    let server = Mute::start(&tiny, "127.0.0.42", log.into());
    // Each refusal logs some 700 bytes, and together they overflow the queue.
    let origin = format!("https://{}.example", "a".repeat(200));
    for _ in 0..2500 {
        let request = server.client.post(format!("{}/generate", server.url)).header("origin", &origin);
        assert_eq!(
            request.send().and_then(|reply| reply.json::<serde_json::Value>()).unwrap()["error_type"],
            "validation"
        );
    }
    Server::signal(server.process.id(), Signal::TERM);
    assert!(BufReader::new(reader).lines().any(|line| line.unwrap().contains("log lines were lost")));
}
