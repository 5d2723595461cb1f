//! Shards that die or freeze, and a server that is told to stop.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Launch, MockHub, SMOLLM2, Server, Tiny, assert_mentions, at_once, eventually, with};

const STREAM: &str = "/generate_stream";
const ENGLISH: &str =
    "translate English to German: The house is wonderful, and the garden behind it is full of old trees.";

/// A stream that has begun, without its first event.
fn stream(server: &Server, tokens: usize) -> impl Iterator<Item = Value> + use<> {
    let parameters = json!({"max_new_tokens": tokens, "ignore_eos": true});
    let mut events = server.events(STREAM, &json!({"inputs": "Once", "parameters": parameters}));
    events.next().unwrap();
    events
}

fn status(server: &Server, route: &str) -> u16 {
    server.get(route).status().as_u16()
}

pub fn freeze(server: &Server) {
    server.shard_pids().into_iter().for_each(|pid| Server::signal(pid, Signal::STOP));
}

/// Kills the last shard, and waits for the new ones.
pub fn kill_a_shard(server: &Server) {
    let restarts = server.metric("penstock_shard_restarts");
    Server::signal(*server.shard_pids().last().unwrap(), Signal::KILL);
    eventually("the shards restart", || server.metric("penstock_shard_restarts") > restarts);
    eventually("the server is ready", || status(server, "/health") == 200);
}

fn has_ended(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

/// The kernel kills a shard when the thread that started it ends, and the runtime ends threads that large requests had.
#[test]
fn no_shard_is_the_child_of_a_thread_of_the_runtime() {
    let server = Launch::new("t5-small").start();
    kill_a_shard(&server);
    let shard = server.shard_pids()[0].to_string();
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().map(|it| it.unwrap().path());
    let read = |thread: &std::path::Path, file| std::fs::read_to_string(thread.join(file)).unwrap_or_default();
    let parents = threads.filter(|thread| read(thread, "children").split(' ').any(|child| child == shard));
    assert_eq!(Vec::from_iter(parents.map(|thread| read(&thread, "comm"))), ["shard-parent\n"]);
}

#[test]
fn every_kind_of_stream_goes_on_after_a_shard_is_killed() {
    let server = Launch::new("t5-small").flags("--num-shard 2").start();
    let bodies = [
        json!({"ignore_eos": true}),
        json!({"ignore_eos": true, "do_sample": true, "seed": 7, "repetition_penalty": 1.3}),
        json!({"min_new_tokens": 100, "num_beams": 3}),
        json!({"grammar": {"type": "regex", "value": "([a-z]{2,6} ){150}"}}),
    ]
    .map(|more| json!({"inputs": ENGLISH, "parameters": with(&json!({"max_new_tokens": 100}), more)}));
    let calm = at_once(&bodies, |body| server.events(STREAM, body).collect::<Vec<_>>());

    let (old, mut streams) =
        (server.shard_pids(), bodies.each_ref().map(|body| server.events(STREAM, body).peekable()));
    assert!(streams[3].peek().is_some());
    freeze(&server);
    assert!(server.metric("tgi_batch_current_size") > 0.0);
    kill_a_shard(&server);
    assert_eq!(streams.map(Vec::from_iter).to_vec(), calm);
    assert!(old.into_iter().all(has_ended) && server.shard_pids().len() == 2);
}

#[test]
#[ignore = "needs the stand-ins"]
fn streams_go_on_after_a_cuda_shard_is_killed_with_two_steps_in_flight() {
    let tiny = Tiny::new("llama");
    let small = "--max-concurrent-requests 2 --max-beams 1 --max-batch-prefill-tokens 32 --max-input-tokens 32";
    let launch = tiny.launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
    let server = launch.flags(small).flags("--batch-invariant --num-shard 2").start();
    let parameters = json!({"max_new_tokens": 30, "ignore_eos": true, "do_sample": true, "seed": 7});
    let body = json!({"inputs": "t5 t6", "parameters": parameters});
    let (calm, mut events) = (Vec::from_iter(server.events(STREAM, &body)), server.events(STREAM, &body));
    let begun: Vec<Value> = events.by_ref().take(3).collect();
    kill_a_shard(&server);
    assert_eq!([begun, events.collect()].concat(), calm);
}

#[test]
fn a_restart_unpacks_an_archive_again_and_starts_with_an_empty_prefix_cache() {
    let (tiny, scratch) = (Tiny::new("llama"), tempfile::tempdir().unwrap());
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.append_dir_all(".", tiny.folder()).unwrap();
    let path = scratch.path().join("model.tar.gz");
    std::fs::File::create(&path).unwrap().write_all(&archive.into_inner().unwrap().finish().unwrap()).unwrap();
    let (server, prompt) = (Launch::new(path).env("TMPDIR", scratch.path()).start(), "t5 t6 t7 ".repeat(30));
    let before = server.generate(&prompt, json!({"max_new_tokens": 8}));
    kill_a_shard(&server);
    assert_eq!(server.generate(&prompt, json!({"max_new_tokens": 8})), before);
    assert_eq!(server.metric("penstock_prefix_hit_tokens"), 0.0);
    eventually("only the archive is left", || scratch.path().read_dir().unwrap().count() == 1);
}

#[test]
fn a_frozen_shard_is_replaced_whether_it_is_at_work_or_idle() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--step-timeout 1").start();
    let calm = server.generate("t5", json!({"max_new_tokens": 8}));
    freeze(&server);
    assert_eq!(server.generate("t5", json!({"max_new_tokens": 8})), calm);
    let idle = server.shard_pids()[0];
    freeze(&server);
    eventually("the idle shard is ended", || has_ended(idle));
    Server::signal(server.pid(), Signal::TERM);
    assert_mentions(&server.ending().1, &["frozen", "--step-timeout", "stopped for 1s"]);
}

#[test]
fn a_request_that_stalls_the_shard_each_time_fails_alone() {
    let server = Launch::new(SMOLLM2).flags("--threads 1 --step-timeout 1.5 --max-batch-prefill-tokens 8192").start();
    let bystander = stream(&server, 60);
    let reply = server.post("/v1/completions", &json!({"prompt": (1000..9000).collect::<Vec<_>>(), "max_tokens": 1}));
    assert_eq!(reply.status(), 400);
    assert_mentions(&reply.text().unwrap(), &["stalled", "three times"]);
    assert_eq!(bystander.last().unwrap()["index"], 60);
    assert_eq!(server.metric("penstock_fatal_requests"), 1.0);
}

#[test]
fn during_a_restart_it_is_alive_but_not_ready_and_requests_wait() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    // The fifth restart in a row comes after a pause of a second.
    (0..4).for_each(|_| kill_a_shard(&server));
    Server::signal(server.shard_pids()[0], Signal::KILL);
    eventually("it is not ready", || ["/health", "/ping", "/"].iter().all(|route| status(&server, route) == 503));
    assert_eq!(status(&server, "/health/live"), 200);
    assert_eq!(server.generate("t5", json!({"max_new_tokens": 2}))["details"]["generated_tokens"], 2);
    assert_eq!(status(&server, "/health"), 200);
}

#[test]
fn repeated_deaths_end_the_process_with_the_cause_and_tell_open_streams() {
    let server = Launch::new(SMOLLM2).flags("--max-restarts 1").start();
    let events = stream(&server, 4000);
    kill_a_shard(&server);
    Server::signal(server.shard_pids()[0], Signal::KILL);
    assert_mentions(events.last().unwrap()["error"].as_str().unwrap(), &["keeps failing", "again"]);
    let (status, log) = server.ending();
    assert_eq!(status.code(), Some(1));
    assert_mentions(&log, &["giving up", "--max-restarts", "SIGKILL", "memory"]);
}

#[test]
fn deaths_that_end_when_a_client_gives_up_are_not_held_against_the_server() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--max-restarts 1 --speculate 0").start();
    let body = json!({"inputs": "t5", "parameters": {"max_new_tokens": 20, "ignore_eos": true}});
    for round in 1..=3 {
        eventually("it is idle", || server.metric("tgi_batch_current_size") == 0.0);
        freeze(&server);
        let impatient = server.events(STREAM, &body);
        eventually("it runs", || server.metric("tgi_batch_current_size") == 1.0);
        let waiting = server.events(STREAM, &body);
        assert_eq!(server.metric("tgi_queue_size"), 1.0);
        drop(impatient);
        eventually("it has left", || server.metric("tgi_request_failure{err=\"dropped\"}") == f64::from(round));
        kill_a_shard(&server);
        assert_eq!(waiting.count(), 20);
    }
}

#[test]
fn weights_that_have_changed_are_not_loaded_in_silence() {
    let mut tiny = Tiny::new("llama");
    let server = tiny.launch().start();
    tiny.write("optimizer.safetensors", "step 100");
    kill_a_shard(&server);
    tiny.tensors.values_mut().for_each(|(_, values)| values.reverse());
    tiny.save("model.safetensors", &tiny.tensors);
    Server::signal(server.shard_pids()[0], Signal::KILL);
    let (status, log) = server.ending();
    assert_eq!(status.code(), Some(1));
    assert_mentions(&log, &["model.safetensors has changed"]);
}

#[test]
fn a_change_that_keeps_a_files_size_and_time_is_seen_in_whatever_a_shard_reads() {
    let ends = |launch: Launch, file: std::path::PathBuf| {
        let server = launch.start();
        let (mut bytes, modified) = (std::fs::read(&file).unwrap(), file.metadata().unwrap().modified().unwrap());
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(&file, bytes).unwrap();
        std::fs::File::open(&file).unwrap().set_modified(modified).unwrap();
        Server::signal(server.shard_pids()[0], Signal::KILL);
        let (status, log) = server.ending();
        assert_eq!(status.code(), Some(1));
        assert_mentions(&log, &[&format!("{} has changed", file.display())]);
    };
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        let (adapter, _base) = Tiny::adapter("lora-llama");
        ends(adapter.launch(), adapter.path(file));
    }
    let (adapter, base) = Tiny::adapter("lora-llama");
    ends(adapter.launch(), base.path("config.json"));

    let (tiny, draft) = (Tiny::new("llama"), Tiny::new("llama"));
    ends(tiny.launch().env("DRAFT_MODEL_ID", draft.folder()), draft.path("model.safetensors"));
    tiny.remove("model.safetensors");
    tiny.save("parts/all", &tiny.tensors);
    tiny.set("model.safetensors.index.json", json!({"weight_map": {"model.norm.weight": "parts/all"}}));
    ends(tiny.launch(), tiny.path("parts/all"));
}

#[test]
fn a_restart_keeps_to_its_commit_when_the_cache_has_got_a_newer_one() {
    let (tiny, hub) = (Tiny::new("llama"), MockHub::start());
    hub.push("team/model", "main", tiny.folder());
    let server = hub.launch("team/model").start();
    hub.push("team/model", "main", Tiny::new("gpt2").folder());
    hub.launch("team/model").start();
    kill_a_shard(&server);
    tiny.assert_served_by(&server);
}

#[test]
fn sigterm_to_every_process_lets_a_running_stream_end() {
    let server = Launch::new(SMOLLM2).start();
    let events = stream(&server, 60);
    [server.shard_pids()[0], server.pid()].into_iter().for_each(|pid| Server::signal(pid, Signal::TERM));
    eventually("the port closes", || std::net::TcpStream::connect(("127.0.0.1", server.port.unwrap())).is_err());
    assert_eq!(events.last().unwrap()["index"], 60);
    assert!(server.ending().0.success());
}

#[test]
fn at_the_deadline_whoever_is_left_is_told_and_the_exit_is_clean() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("-g 1").start();
    freeze(&server);
    let chat = json!({"prompt": "t5", "max_tokens": 5, "stream": true});
    let mut events = server.events("/v1/completions", &chat);
    let whole = std::thread::scope(|scope| {
        let whole = scope.spawn(|| server.post("/generate", &json!({"inputs": "t5"})));
        eventually("both are in", || server.metric("tgi_request_count") == 2.0);
        Server::signal(server.pid(), Signal::TERM);
        whole.join().unwrap()
    });
    assert_eq!((whole.status().as_u16(), whole.headers().contains_key("retry-after")), (503, true));
    assert_mentions(events.next().unwrap()["error"]["message"].as_str().unwrap(), &["stopping"]);
    let (status, log) = server.ending();
    assert!(status.success() && log.contains("2 requests are cut short"), "{status}: {log}");
}

#[test]
fn through_the_drain_delay_it_serves_but_is_not_ready() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--drain-delay 600").start();
    Server::signal(server.pid(), Signal::TERM);
    eventually("it is not ready", || status(&server, "/health") == 503);
    let reply = server.post("/generate", &json!({"inputs": "t5", "parameters": {"max_new_tokens": 2}}));
    assert_eq!((reply.status().as_u16(), reply.headers()["connection"].to_str().unwrap()), (200, "close"));
    Server::signal(server.pid(), Signal::TERM);
    assert!(server.ending().0.success());
}

#[test]
fn even_a_frozen_shard_ends_with_its_launcher() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--num-shard 2").start();
    Server::signal(server.shard_pids()[0], Signal::STOP);
    Server::signal(server.pid(), Signal::KILL);
    assert_eq!(server.ending().1, "");
}
