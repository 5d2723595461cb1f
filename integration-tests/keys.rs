//! The file of API keys, its limits, and fair shares of the concurrent requests.

use std::fs;
use std::path::PathBuf;

use reqwest::blocking::Response;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Launch, Server, Tiny, assert_mentions, column, eventually, list, with};

/// `printf %s test | sha256sum`
const HASH_OF_TEST: &str = "sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08";

struct KeyFile(TempDir);

impl KeyFile {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("keys.yaml")
    }

    fn text(&self) -> String {
        fs::read_to_string(self.path()).unwrap()
    }

    fn write(&self, text: impl AsRef<[u8]>) {
        fs::write(self.path(), text).unwrap();
    }

    fn command(&self, arguments: &str) -> Launch {
        Launch::bare().flags("key").flags(arguments).env("API_KEYS_FILE", self.path())
    }

    fn add(&self, arguments: &str) -> String {
        let (has_succeeded, key) = self.command(arguments).output();
        assert!(has_succeeded, "{arguments}");
        key.trim().into()
    }

    fn launch(&self, tiny: &Tiny) -> Launch {
        tiny.launch().env("API_KEYS_FILE", self.path())
    }
}

fn complete(server: &Server, key: &str, more: Value) -> Response {
    let body = with(&json!({"prompt": "t5 t6", "max_tokens": 1, "ignore_eos": true}), more);
    server.request("/v1/completions").bearer_auth(key).json(&body).send().unwrap()
}

fn status(server: &Server, key: &str) -> u16 {
    complete(server, key, json!({})).status().as_u16()
}

/// The sum of a metric's series that have this `label`.
fn total(server: &Server, name: &str, label: &str) -> f64 {
    let text = server.get("/metrics").text().unwrap();
    let lines = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Runs `work` while the shard is stopped, so that every request that is admitted meanwhile keeps its slots.
fn while_stopped<T>(server: &Server, work: impl FnOnce() -> T) -> T {
    struct Stopped(u32);
    impl Drop for Stopped {
        fn drop(&mut self) {
            Server::signal(self.0, Signal::CONT);
        }
    }
    let shard = Stopped(server.shard_pids()[0]);
    Server::signal(shard.0, Signal::STOP);
    work()
}

/// Opens streams until one is refused.
fn flood(server: &Server, key: &str) -> Vec<Response> {
    let streams = std::iter::repeat_with(|| complete(server, key, json!({"stream": true})));
    streams.take(100).take_while(|reply| reply.status() == 200).collect()
}

fn finish(streams: impl IntoIterator<Item = Response>) {
    streams.into_iter().for_each(|stream| assert_mentions(&stream.text().unwrap(), &["\"length\"", "[DONE]"]));
}

#[test]
fn the_file_is_followed_and_a_broken_or_empty_one_lets_nobody_new_in() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    let ada = file.add("ada");
    let (only_ada, server) = (file.text(), file.launch(&tiny).start());
    let hash = only_ada.split_whitespace().last().unwrap();
    assert_eq!([&*ada, "", hash, &hash["sha256:".len()..]].map(|key| status(&server, key)), [200, 401, 401, 401]);

    let bob = file.add("bob");
    eventually("the new key works", || status(&server, &bob) == 200);
    let both = file.text();
    assert!(both.starts_with(&only_ada) && !both.contains(&ada) && !both.contains(&bob));
    let is_broken = || total(&server, "penstock_keys_file_broken", "") == 1.0;
    file.write(format!("{only_ada}eve:\n  hash: {bob}\n"));
    eventually("the bad edit is seen", is_broken);
    assert_eq!([&*ada, &bob, "other"].map(|key| status(&server, key)), [200, 200, 401]);

    // The name takes another key, in a file as Windows' PowerShell saves it.
    let rotated = format!("\u{feff}bob:\r\n  hash: [{HASH_OF_TEST}]\r\n");
    file.write(Vec::from_iter(rotated.encode_utf16().flat_map(u16::to_le_bytes)));
    eventually("the removed key is refused", || status(&server, &ada) == 401 && !is_broken());
    assert_eq!([&*bob, "test"].map(|key| status(&server, key)), [401, 200]);
    fs::remove_file(file.path()).unwrap();
    eventually("the file is missed", is_broken);
    assert_eq!(["test", "other"].map(|key| status(&server, key)), [200, 401]);
    file.write("# nobody\n");
    eventually("the last key is refused", || status(&server, "test") == 401);
    assert_eq!(server.post("/generate", &json!({"inputs": "t5"})).status(), 401);

    let metrics = server.get("/metrics").text().unwrap();
    Server::signal(server.pid(), Signal::TERM);
    let (_, log) = server.ending();
    assert_mentions(&log, &["`eve` needs a `hash`", "stay as they were", "key=\"ada\"", "has no API keys"]);
    assert!([&ada, &bob, hash].iter().all(|secret| !log.contains(secret) && !metrics.contains(secret)), "{log}");
}

#[test]
fn a_file_that_could_mean_something_else_is_refused_without_showing_a_key() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    assert_mentions(&file.launch(&tiny).refusal(), &["keys.yaml", "penstock key"]);
    let ada = format!("ada:\n  hash: {HASH_OF_TEST}\n");
    let empty = "ada: {hash: sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855}";
    for (text, cause) in [
        ("ada: hunter2".into(), "entry 1"),
        ("hunter2: ada".into(), "entry 1"),
        ("hunter2".into(), "line 1"),
        ("- hunter2".into(), "line 1"),
        ("ada: {hash: hunter2}".into(), "`ada` needs a `hash`"),
        ("ada: {key: hunter2}".into(), "unknown field `key`"),
        ("ada: {hash: \"hunter2".into(), "line 1"),
        (empty.into(), "empty key"),
        (format!("{ada}{ada}"), "duplicate"),
        (format!("{ada}{}", ada.replace("ada", "bob")), "same hash"),
        (format!("{ada}  model: [t5]"), "unknown field `model`"),
        (format!("{ada}  models:\n"), "`models` of `ada`"),
        (format!("{ada}  models: ['*-a']"), "only at its end"),
        (format!("{ada}  weight: 0"), "`weight` of `ada`"),
        (format!("{ada}  tokens_per_minute: -1"), "`tokens_per_minute` of `ada`"),
        (ada.replace("ada", "\"a\\nb\""), "the name of entry 1"),
    ] {
        file.write(&text);
        let log = file.launch(&tiny).refusal();
        assert!(log.contains(cause) && !log.contains("hunter2"), "{text}: {log}");
    }

    let as_json = json!({"ada": {"hash": HASH_OF_TEST}}).to_string();
    for (text, arguments, cause) in [(&*ada, "ada", "already has"), (&as_json, "bob", "YAML"), (&ada, "a:b", "letters")]
    {
        file.write(text);
        assert_mentions(&file.command(arguments).refusal(), &[cause]);
        assert_eq!(file.text(), text);
    }
}

#[test]
fn each_limit_refuses_only_its_own_key_and_says_when_to_come_back() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    let keys =
        ["open --max-concurrent-requests 2", "often --requests-per-minute 1", "much --tokens-per-minute 6", "free"];
    let [open, often, much, free] = keys.map(|arguments| file.add(arguments));
    let server = file.launch(&tiny).start();
    let refusal = |key: &str, limit: &str| {
        let reply = complete(&server, key, json!({}));
        assert_eq!(reply.status(), 429, "{limit}");
        let seconds: u64 = reply.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert_mentions(&reply.text().unwrap(), &[limit, "rate_limit_exceeded"]);
        seconds
    };

    let streams = while_stopped(&server, || (flood(&server, &open), refusal(&open, "max_concurrent_requests")).0);
    assert_eq!(streams.len(), 2);
    finish(streams);
    finish(while_stopped(&server, || flood(&server, &open)));

    assert_eq!(status(&server, &often), 200);
    assert!((2..=60).contains(&refusal(&often, "requests_per_minute")));
    // The reply is not cut short, and the 24 tokens past the limit take four minutes to pay back.
    let usage = &complete(&server, &much, json!({"max_tokens": 28})).json::<Value>().unwrap()["usage"];
    assert_eq!(usage["total_tokens"], 30);
    assert!((180..=250).contains(&refusal(&much, "tokens_per_minute")));
    // A reload forgives nothing.
    let late = file.add("late");
    eventually("the new key works", || status(&server, &late) == 200);
    assert_eq!([&much, &free].map(|key| status(&server, key)), [429, 200]);

    let of_much = |name: &str| total(&server, &format!("penstock_key_{name}"), "key=\"much\"");
    eventually("its requests are counted", || of_much("requests") == 3.0);
    assert_eq!(["prompt_tokens", "generated_tokens", "limited_requests"].map(of_much), [2.0, 28.0, 2.0]);
}

#[test]
fn a_key_finds_only_the_prefixes_of_its_own_cache_whatever_salt_it_gives() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    let [ada, bob, eve] = ["ada", "bob --cache ada", "ad"].map(|arguments| file.add(arguments));
    let server = file.launch(&tiny).flags("--api-key one two").start();
    let is_cached = |(key, salt): (&str, Option<&str>)| {
        let reply = complete(&server, key, json!({"prompt": "t5 ".repeat(20), "cache_salt": salt}));
        reply.json::<Value>().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
    };
    assert_eq!(
        [&*ada, &ada, &bob, "one", "two", "two"].map(|key| is_cached((key, None))),
        [0, 1, 1, 0, 0, 1].map(|it| it == 1)
    );
    assert!([None, Some("ada"), Some("ada "), Some("a"), Some("a ")].into_iter().all(|salt| !is_cached((&eve, salt))));
    assert_eq!([&*ada, &bob, &eve].map(|key| is_cached((key, Some("salt")))), [false, true, false]);
    assert_eq!(total(&server, "penstock_key_prefix_hit_tokens", "key=\"api-key-2\""), 16.0);
}

#[test]
fn keys_get_the_slots_by_weight_though_one_has_taken_them_all() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    let keys = ["first", "triple --weight 3", "light"].map(|arguments| file.add(arguments));
    let server = file.launch(&tiny).flags("--max-concurrent-requests 8").start();
    // Beside the first key, the second's share is three quarters. The third's is then a fifth.
    let streams = while_stopped(&server, || [0, 1, 2, 0].map(|key| flood(&server, &keys[key])));
    assert_eq!(streams.each_ref().map(Vec::len), [8, 6, 1, 0]);
    finish(streams.into_iter().flatten());
}

#[test]
fn a_request_that_has_every_slot_does_not_keep_a_newcomer_out() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--max-concurrent-requests 4").start();
    for many in [json!({"n": 4, "temperature": 1, "stream": true}), json!({"prompt": vec!["t5"; 4], "stream": true})] {
        let (large, small) = while_stopped(&server, || (complete(&server, "", many), flood(&server, "")));
        assert_eq!(small.len(), 3);
        finish(small.into_iter().chain([large]));
    }
}

#[test]
fn a_list_of_records_waits_for_its_keys_tokens_and_holds_up_no_other_keys() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    let [slow, free] = ["slow --tokens-per-minute 1", "free"].map(|arguments| file.add(arguments));
    let server = file.launch(&tiny).flags("--max-concurrent-requests 2").start();
    let invoke = |key: &str| {
        let body = json!({"inputs": vec!["t5 t6"; 3], "parameters": {"max_new_tokens": 20, "ignore_eos": true}});
        list(&server.request("/invocations").bearer_auth(key).json(&body).send().unwrap().json().unwrap()).len()
    };
    let generated = || total(&server, "penstock_key_generated_tokens", "key=\"slow\"");
    std::thread::scope(|scope| {
        let paced = scope.spawn(|| invoke(&slow));
        eventually("its first record is answered", || generated() >= 20.0);
        assert_eq!((invoke(&free), generated()), (3, 20.0));
        file.write(file.text().replace("  tokens_per_minute: 1\n", ""));
        assert_eq!((paced.join().unwrap(), generated()), (3, 60.0));
    });
}

#[test]
fn a_keys_limits_and_usage_span_its_models_and_a_request_without_a_name_gets_one_of_them() {
    let (tiny, hidden, encoder, file) = (Tiny::new("llama"), Tiny::new("llama"), Tiny::encoder("bert"), KeyFile::new());
    let [own, other, embedder] = [&tiny, &hidden, &encoder].map(|it| it.folder().to_str().unwrap().to_owned());
    let key = file.add(&format!("ada --tokens-per-minute 4 --models {own},{embedder}"));
    let server = file.launch(&hidden).flags(&format!("--model-id {own} --model-id {embedder}")).start();
    let refusal = complete(&server, &key, json!({"model": other}));
    assert_eq!(refusal.status(), 404);
    let unknown = complete(&server, &key, json!({"model": "none"})).text().unwrap();
    assert!(unknown.contains(&own) && !unknown.contains(&other), "{unknown}");
    assert_eq!(complete(&server, &key, json!({})).json::<Value>().unwrap()["model"], own);

    let body = json!({"model": embedder, "inputs": "t5 ".repeat(20)});
    assert_eq!(server.request("/predict").bearer_auth(&key).json(&body).send().unwrap().status(), 200);
    assert_eq!(total(&server, "penstock_key_prompt_tokens", &format!("model=\"{embedder}\"")), 22.0);
    assert_eq!(status(&server, &key), 429);
}

#[test]
fn a_key_sees_and_uses_only_its_models() {
    let (tiny, file) = (Tiny::new("llama"), KeyFile::new());
    let [all, some, none] =
        ["all", "some --models other,ti*", "none --models other"].map(|arguments| file.add(arguments));
    let server = file.launch(&tiny).flags("--served-model-name tiny").start();
    let get = |route: &str, key: &str| server.method("GET", route).bearer_auth(key).send().unwrap();
    for (key, is_allowed) in [(&*all, true), (&some, true), (&none, false)] {
        let listed = column(list(&get("/v1/models", key).json::<Value>().unwrap()["data"]), "/id");
        assert_eq!(listed, Vec::from_iter(is_allowed.then(|| json!("tiny"))));
        let posts = [json!({}), json!({"model": "tiny"}), json!({"model": "gpt-4"})];
        let gets = ["/info", "/v1/models/tiny", "/v2/models/tiny", "/v2/models/ensemble/ready"].map(|it| get(it, key));
        for reply in posts.map(|more| complete(&server, key, more)).into_iter().chain(gets) {
            assert_eq!(reply.status(), if is_allowed { 200 } else { 404 }, "{}", reply.url());
        }
        let index = server.request("/v2/repository/index").bearer_auth(key).send().unwrap();
        assert_eq!(list(&index.json().unwrap()).len(), usize::from(is_allowed));
    }
    assert_eq!(["/info", "/v1/models", "/health"].map(|route| get(route, "").status().as_u16()), [401, 401, 200]);
}

#[test]
fn a_base_brings_no_adapter_with_it_nor_an_adapter_its_base_on_any_route() {
    let ((adapter, base), file) = (Tiny::adapter("lora-llama"), KeyFile::new());
    let keys = ["plain --models base", "tuned --models team-*"].map(|arguments| file.add(arguments));
    let adapters = format!("--lora-adapters team-a={0},other={0}", adapter.folder().display());
    let server = file.launch(&base).flags("--served-model-name base").flags(&adapters).start();
    for (key, own) in keys.iter().zip(["base", "team-a"]) {
        let listed = server.method("GET", "/v1/models").bearer_auth(key).send().unwrap().json::<Value>().unwrap();
        assert_eq!(column(list(&listed["data"]), "/id"), [own]);
        for name in ["base", "team-a", "other"] {
            let tgi = json!({"inputs": "t5", "parameters": {"max_new_tokens": 1, "adapter_id": name}});
            let openai = json!({"prompt": "t5", "max_tokens": 1});
            for (route, body) in [
                ("/generate", tgi.clone()),
                ("/v1/completions", with(&openai, json!({"model": name}))),
                ("/v1/completions", with(&openai, json!({"model": "base", "adapter_id": name}))),
            ] {
                let status = server.request(route).bearer_auth(key).json(&body).send().unwrap().status();
                assert_eq!(status, if name == own { 200 } else { 404 }, "{own}: {route} {body}");
            }
            // These choose the adapter after the request has been routed.
            let triton = json!({"text_input": "t5", "max_tokens": 1, "lora_name": name});
            let records = [tgi, with(&openai, json!({"model": name}))].map(|it| [json!([it]), it]);
            let records = records.into_iter().flatten().map(|body| ("/invocations", body));
            for (route, body) in records.chain([("/v2/models/base/generate", triton)]) {
                let reply = server.request(route).bearer_auth(key).json(&body).send().unwrap().text().unwrap();
                let is_answered = ["text_output", "generated_text", "choices"].iter().any(|it| reply.contains(it));
                assert!(is_answered == (name == own), "{own}: {body} got {reply}");
            }
        }
    }

    let answers = |target: Option<&str>, fields: Value| {
        let record = with(&json!({"prompt": "t5", "max_tokens": 1}), fields);
        [json!([record]), record].map(|body| {
            let request = server.request("/invocations").bearer_auth(&keys[1]).json(&body);
            let request = target.iter().fold(request, |it, name| it.header("X-Amzn-SageMaker-Target-Model", *name));
            request.send().unwrap().text().unwrap().contains("choices")
        })
    };
    assert_eq!(answers(Some("team-a"), json!({"model": "base"})), [true; 2]);
    assert_eq!(answers(None, json!({})), [false; 2]);
    for target in [Some("team-a"), None] {
        assert_eq!(answers(target, json!({"model": "__base_model__", "adapter_id": "__base_model__"})), [false; 2]);
        assert_eq!(answers(target, json!({"model": "other"})), [false; 2]);
    }

    // No model is common to these keys, and a probe has none.
    for name in ["base", "team-a", "absent"] {
        for reply in [format!("/health?model={name}"), format!("/v2/models/{name}/ready")].map(|it| server.get(&it)) {
            assert_eq!(reply.status(), if name == "absent" { 401 } else { 200 }, "{}", reply.url());
        }
    }
}
