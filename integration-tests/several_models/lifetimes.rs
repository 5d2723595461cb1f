//! Models that load on demand, leave when idle, fail and come back.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{entry, get, listed, metric, request, serve, tokens, tokens_alone, with_file};
use crate::support::{Server, Tiny, assert_mentions, at_once, column, eventually, list};

const ON_DEMAND: &str = "--load-on-demand";

fn statuses(server: &Server) -> Vec<Value> {
    column(list(&get(server, "/health")["models"]), "/status")
}

#[test]
fn a_model_is_loaded_for_its_first_request_and_leaves_when_it_is_idle() {
    let (llama, t5) = (Tiny::new("llama"), Tiny::new("t5"));
    let server =
        serve(&[entry("llama", &llama, json!({"unload-after": 0.05})), entry("t5", &t5, json!({}))], ON_DEMAND);
    assert_eq!(get(&server, "/info?model=t5")["is_encoder_decoder"], true);
    assert_eq!(server.json("/tokenize", &json!({"model": "llama", "prompt": "t5 t6"}))["count"], 2);
    assert_eq!([server.get("/health").status(), server.get("/health?model=t5").status()], [200; 2]);
    assert_eq!((statuses(&server), server.shard_pids()), (vec!["unloaded".into(); 2], vec![]));

    let expected = tokens_alone(&llama);
    for _ in 0..2 {
        assert_eq!(at_once(&[(); 4], |()| tokens(&server, "llama")), vec![expected.clone(); 4]);
        eventually("it has left", || server.shard_pids().is_empty());
    }
    assert!(metric(&server, "penstock_model_loads", "llama") >= 2.0);
    assert_eq!(metric(&server, "penstock_shard_restarts", "llama"), 0.0);

    assert_eq!(server.post("/v2/repository/models/t5/load", &json!({})).status(), 200);
    assert_eq!(listed(&server, "loaded"), [false, true]);
}

#[test]
fn a_model_that_was_saved_again_while_it_was_not_loaded_is_checked_again() {
    let (tiny, other) = (Tiny::new("llama"), Tiny::new("qwen3"));
    let server = tiny.launch().flags(ON_DEMAND).start();
    for file in ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"] {
        std::fs::copy(other.path(file), tiny.path(file)).unwrap();
    }
    let refusal = server.post("/generate", &request("a"));
    assert_eq!(refusal.status(), 503);
    assert_mentions(&refusal.text().unwrap(), &["has changed on disk", "send the request again"]);
    eventually("it is ready", || server.get("/health").status() == 200);
    assert_eq!(tokens(&server, "a"), tokens_alone(&other));
}

#[test]
fn a_bad_checkpoint_is_named_at_the_start_and_served_once_it_is_mended() {
    let (bad, good) = (Tiny::new("llama"), Tiny::new("qwen3"));
    bad.write("model.safetensors", "not weights");
    let server = serve(&[entry("bad", &bad, json!({})), entry("good", &good, json!({}))], ON_DEMAND);
    assert_mentions(&server.start_log, &["ERROR model{name=bad}", "model.safetensors"]);
    assert_eq!(tokens(&server, "good"), tokens_alone(&good));
    assert_eq!(server.post("/invocations", &request("good")).status(), 200);
    // No other model answers in the place of the first.
    for name in ["bad".into(), Value::Null] {
        let refusal = server.post("/generate", &request(name));
        assert_eq!(refusal.status(), 503);
        assert_mentions(&refusal.text().unwrap(), &["the model `bad` has failed", "model.safetensors"]);
    }
    assert_eq!(statuses(&server), ["failed", "loaded"]);
    let probes = ["/health", "/v2/health/ready", "/health?model=good", "/health?model=bad", "/v2/models/bad/ready"];
    assert_eq!(probes.map(|route| server.get(route).status()), [200, 200, 200, 503, 400]);
    assert_eq!(metric(&server, "penstock_model_failed", "bad"), 1.0);

    bad.save("model.safetensors", &bad.tensors);
    eventually("it is tried again", || server.get("/health?model=bad").status() == 200);
    assert_eq!(tokens(&server, "bad"), tokens_alone(&bad));

    let (launch, _file) = with_file("models: [{model-id: /no/first}, {model-id: /no/second}]");
    assert_mentions(&launch.refusal(), &["/no/first", "/no/second", "none of the 2 models"]);
}

#[test]
fn a_model_that_keeps_crashing_fails_alone_and_the_last_one_ends_the_server() {
    let (llama, qwen) = (Tiny::new("llama"), Tiny::new("qwen3"));
    let server = serve(
        &[entry("llama", &llama, json!({})), entry("qwen", &qwen, json!({"load-on-demand": true}))],
        "--max-restarts 0",
    );
    let crashing = server.shard_pids()[0];
    let expected = tokens(&server, "qwen");
    Server::signal(crashing, Signal::STOP);
    std::thread::scope(|scope| {
        let open = scope.spawn(|| server.post("/generate", &request("llama")));
        eventually("it runs", || metric(&server, "tgi_batch_current_size", "llama") == 1.0);
        assert_eq!(tokens(&server, "qwen"), expected);
        Server::signal(crashing, Signal::KILL);
        let refusal = open.join().unwrap();
        assert_eq!(refusal.status(), 503);
        assert_mentions(&refusal.text().unwrap(), &["`llama` has failed", "--max-restarts"]);
    });
    assert_eq!(tokens(&server, "qwen"), expected);

    // The first may have been started again by now.
    let pid = server.pid();
    eventually("the server ends", || {
        let shards = server.shard_pids().into_iter().filter_map(|pid| rustix::process::Pid::from_raw(pid as i32));
        shards.for_each(|shard| _ = rustix::process::kill_process(shard, Signal::KILL));
        std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") Z ")
    });
    let (status, log) = server.ending();
    assert_eq!(status.code(), Some(1));
    assert_mentions(&log, &["all 2 models have failed"]);
}

#[test]
fn a_server_that_is_stopping_finishes_the_requests_of_every_model() {
    let (llama, qwen) = (Tiny::new("llama"), Tiny::new("qwen3"));
    let server = serve(&[entry("llama", &llama, json!({})), entry("qwen", &qwen, json!({}))], "");
    let (names, shards) = (["llama", "qwen"], server.shard_pids());
    let expected = names.map(|name| tokens(&server, name));
    shards.iter().for_each(|&pid| Server::signal(pid, Signal::STOP));
    std::thread::scope(|scope| {
        let open = scope.spawn(|| at_once(&names, |&name| tokens(&server, name)));
        eventually("both run", || names.map(|name| metric(&server, "tgi_batch_current_size", name)) == [1.0; 2]);
        Server::signal(server.pid(), Signal::TERM);
        eventually("the port closes", || std::net::TcpStream::connect(("127.0.0.1", server.port.unwrap())).is_err());
        shards.iter().for_each(|&pid| Server::signal(pid, Signal::CONT));
        assert_eq!(open.join().unwrap(), expected);
    });
    assert!(server.ending().0.success());
    assert!(shards.iter().all(|pid| !std::fs::exists(format!("/proc/{pid}")).unwrap()));
}
