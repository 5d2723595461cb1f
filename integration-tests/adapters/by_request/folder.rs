//! A folder of adapters, which are loaded when they are asked for and may change at any time.

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PROMPT, WEIGHTS, beside, copy, refusal, scaled, tokens};
use crate::support::{Server, Tiny, assert_mentions, at_once, column, eventually, list};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

struct Served {
    base: Tiny,
    adapters: [Tiny; 4],
    /// What each answers when the flags name it.
    expected: [Value; 4],
    /// The memory that one takes.
    bytes: f64,
    folder: TempDir,
}

impl Served {
    fn new() -> Self {
        let (base, folder) = (Tiny::new("llama"), tempfile::tempdir().unwrap());
        let adapters = [1.0, -1.0, 0.5, 2.0].map(|factor| scaled("lora-llama", factor));
        NAMES.iter().zip(&adapters).for_each(|(name, adapter)| copy(adapter, &folder.path().join(name)));
        let named = beside(base.launch(), &Vec::from_iter(NAMES.into_iter().zip(&adapters))).start();
        let expected = NAMES.map(|name| tokens(&named, Some(name)));
        Self { base, adapters, expected, bytes: named.metric("penstock_adapter_bytes") / 4.0, folder }
    }

    /// Its memory holds two adapters.
    fn start(&self, flags: &str) -> Server {
        let launch = self.base.launch().env("LORA_DIR", self.folder.path()).flags(flags);
        launch.flags(&format!("--lora-memory-bytes {}", (2.9 * self.bytes) as usize)).start()
    }
}

#[test]
fn more_adapters_than_fit_take_turns() {
    let served = Served::new();
    let server = served.start("");
    assert_eq!(server.metric("penstock_adapter_loads"), 0.0);
    let listed: Value = server.get("/v1/models").json().unwrap();
    assert_eq!(column(&list(&listed["data"])[1..], "/id"), NAMES);

    let replies = at_once(&NAMES.repeat(4), |name| tokens(&server, Some(name)));
    assert_eq!(replies, [&served.expected[..]; 4].concat());
    assert_eq!(server.metric("penstock_adapter_bytes"), 2.0 * served.bytes);
    ["a", "b"].into_iter().for_each(|name| _ = tokens(&server, Some(name)));
    let loads = server.metric("penstock_adapter_loads");
    ["a", "b", "a"].into_iter().for_each(|name| _ = tokens(&server, Some(name)));
    assert_eq!(server.metric("penstock_adapter_loads"), loads);
}

#[test]
fn the_prefix_cache_goes_by_what_the_files_hold() {
    let served = Served::new();
    let (server, path) = (served.start(""), |name: &str| served.folder.path().join(name));
    let cached = |name: &str| {
        let reply = server.json("/v1/completions", &json!({"model": name, "prompt": PROMPT, "max_tokens": 1}));
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
    };
    assert_eq!(["tgi", "a", "b", "a", "tgi"].map(cached), [0, 0, 0, 16, 16]);
    for other in [2, 3, 0] {
        copy(&served.adapters[other], &path("a"));
        assert_eq!(tokens(&server, Some("a")), served.expected[other]);
    }
    served.adapters[0].set("adapter_config.json", json!({"lora_alpha": 1}));
    std::fs::copy(served.adapters[0].path("adapter_config.json"), path("a/adapter_config.json")).unwrap();
    assert_eq!(cached("a"), 0);

    copy(&served.adapters[1], &path("new"));
    assert_eq!(tokens(&server, Some("new")), served.expected[1]);
    std::fs::remove_dir_all(path("new")).unwrap();
    assert_eq!(refusal(&server, "/v1/completions", json!({"model": "new", "prompt": "t1"})).0, 404);
}

#[test]
fn a_bad_adapter_fails_only_its_own_requests_and_no_name_is_a_path() {
    let served = Served::new();
    let path = |name: &str| served.folder.path().join(name);
    copy(&scaled("lora-llama", f32::NAN), &path("diverged"));
    copy(&scaled("lora-llama", 1e37), &path("huge"));
    copy(&scaled("lora-gpt2", 1.0), &path("foreign"));
    ["cut", "empty", "500", "dummy", ".hidden", "a/inner"]
        .into_iter()
        .for_each(|name| copy(&served.adapters[0], &path(name)));
    std::fs::File::options().write(true).open(path("cut").join(WEIGHTS)).unwrap().set_len(9000).unwrap();
    std::fs::remove_file(path("empty").join(WEIGHTS)).unwrap();

    let server = served.start("--max-batch-total-tokens 64");
    let ask = |name: &str| refusal(&server, "/generate", json!({"inputs": PROMPT, "parameters": {"adapter_id": name}}));
    let faults = [("diverged", "finite"), ("foreign", "no weight"), ("cut", "cut short"), ("empty", "no weights")];
    for (name, fault) in faults {
        let (status, text) = ask(name);
        assert!(status == 422 && !text.contains(served.folder.path().to_str().unwrap()), "{status} {text}");
        assert_mentions(&text, &["adapter_id", fault]);
    }
    // Its keys and values overflow, in blocks that the next requests reuse.
    assert_mentions(&ask("huge").1, &["not finite"]);
    let outside = served.adapters[0].folder();
    let relative = format!("../{}", outside.file_name().unwrap().display());
    for name in [outside.to_str().unwrap(), &relative, "a/inner", "a/", "./a", "dummy", ".hidden", "..", "a\0"] {
        assert_eq!(ask(name).0, 404, "{name}");
    }
    assert_eq!(tokens(&server, Some("b")), served.expected[1]);
    copy(&served.adapters[2], &path("cut"));
    assert_eq!(tokens(&server, Some("cut")), served.expected[2]);
    assert_eq!(server.metric("penstock_shard_restarts"), 0.0);

    let loads = server.metric("penstock_adapter_loads");
    assert_eq!((ask("diverged").0, ask("b").0, ask("cut").0), (422, 200, 200));
    assert_eq!(server.metric("penstock_adapter_loads"), loads, "what was refused has evicted a good adapter");
    server.json("/v2/models/tgi/generate", &json!({"text_input": "t5", "max_tokens": 1, "lora_name": "500"}));
}

/// Sends these requests to frozen shards, and kills those once the requests are in the engine and `meanwhile` has run.
fn across_a_restart(server: &Server, names: &[&str], meanwhile: impl FnOnce()) -> Vec<(u16, String)> {
    names.iter().for_each(|name| _ = tokens(server, Some(name)));
    let shard = server.shard_pids()[0];
    Server::signal(shard, Signal::STOP);
    let parameters =
        |name: &str| json!({"max_new_tokens": 12, "ignore_eos": true, "details": true, "adapter_id": name});
    let ask = |name: &&str| refusal(server, "/generate", json!({"inputs": PROMPT, "parameters": parameters(name)}));
    std::thread::scope(|scope| {
        let replies = scope.spawn(|| at_once(names, ask));
        let series = format!(r#"max_lora="2",running_lora_adapters="{}",waiting_lora_adapters=""}} "#, names.join(","));
        let line = format!("\nvllm:lora_requests_info{{{series}");
        eventually("llm-d sees the adapters in use", || server.get("/metrics").text().unwrap().contains(&line));
        meanwhile();
        Server::signal(shard, Signal::KILL);
        replies.join().unwrap()
    })
}

#[test]
fn restarted_shards_get_the_same_adapters_or_their_requests_fail() {
    let served = Served::new();
    let server = served.start("");
    let tokens_of =
        |(_, text): &(u16, String)| serde_json::from_str::<Value>(text).unwrap()["details"]["tokens"].take();
    let replies = across_a_restart(&server, &["a", "b"], || ());
    assert_eq!(Vec::from_iter(replies.iter().map(tokens_of)), served.expected[..2]);

    let replies = across_a_restart(&server, &["a", "b"], || copy(&served.adapters[3], &served.folder.path().join("a")));
    assert!(replies[0].0 == 503 && replies[0].1.contains("replaced"), "{replies:?}");
    assert_eq!([tokens_of(&replies[1]), tokens(&server, Some("a"))], [1, 3].map(|at| served.expected[at].clone()));
    assert_eq!(server.get("/metrics").text().unwrap().matches("\nvllm:lora_requests_info{").count(), 1);
}
