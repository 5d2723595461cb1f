//! Hub models, from a mock hub.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Fault, Launch, MockHub, Tags, Tiny, assert_mentions, at_once};

const ID: &str = "team/model";

fn hub_with(tiny: &Tiny) -> MockHub {
    let hub = MockHub::start();
    hub.push(ID, "main", tiny.folder());
    hub
}

#[test]
fn only_the_needed_files_are_fetched_once_and_all_from_one_commit() {
    let (tiny, hub) = (Tiny::new("llama"), MockHub::start());
    tiny.split();
    ["pytorch_model.bin", "consolidated.safetensors", "spiece.model", "README.md"]
        .iter()
        .for_each(|file| tiny.write(file, "x"));
    let sha = hub.push(ID, "refs/pr/7", tiny.folder());
    hub.push(ID, "main", Tiny::new("gpt2").folder());
    let server = hub.launch(ID).flags("--revision refs/pr/7").start();
    tiny.assert_served_by(&server);
    let info: Value = server.get("/info").json().unwrap();
    assert_eq!([&info["model_sha"], &info["model_pipeline_tag"]], [&sha, "translation"]);

    let snapshot = std::fs::read_dir(hub.cache().join("models--team--model/snapshots").join(&sha)).unwrap();
    let mut files: Vec<String> = snapshot.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    files.sort();
    let needed = "config.json generation_config.json model.safetensors.index.json part-0.safetensors part-1.safetensors tokenizer.json";
    assert_eq!(files.join(" "), needed);
    assert!(std::mem::take(&mut hub.state().seen)[1..].iter().all(|seen| seen.path.contains(&sha)));

    hub.launch(ID).flags("--revision refs/pr/7").start();
    assert_eq!(hub.state().seen.len(), 1);
}

#[test]
fn a_token_goes_with_every_request_to_the_hub_and_nowhere_else() {
    let (hub, token) = (hub_with(&Tiny::new("t5")), "hf_s3cr3t");
    hub.state().token = Some(token.into());
    assert_mentions(&hub.launch(ID).refusal(), &["401", "needs a token", "HF_TOKEN"]);
    let wrong = hub.launch(ID).env("HF_TOKEN", "hf_wr0ng").refusal();
    assert!(wrong.contains("is valid") && !wrong.contains("hf_wr0ng"), "{wrong}");

    hub.state().seen.clear();
    let server = hub.launch(ID).env("HUGGING_FACE_HUB_TOKEN", token).env("LOG_LEVEL", "trace").start();
    assert!(!server.start_log.contains(token));
    let seen = hub.state().seen.clone();
    assert!(seen.iter().all(|seen| seen.authorization.is_some() != seen.path.starts_with("/storage/")), "{seen:?}");
}

#[test]
fn a_download_retries_and_resumes_also_after_a_failed_start() {
    let tiny = Tiny::new("llama");
    let hub = hub_with(&tiny);
    hub.state().faults =
        [Fault::Status(429), Fault::Cut(5000), Fault::Status(503), Fault::Cut(2000), Fault::Status(403)].into();
    assert_mentions(&hub.launch(ID).refusal(), &["model.safetensors", "403"]);
    hub.state().faults = [Fault::WholeFile].into();
    tiny.assert_served_by(&hub.launch(ID).start());
    let ranges: Vec<String> = hub.weight_downloads().into_iter().map(|seen| seen.range.unwrap_or_default()).collect();
    assert_eq!(ranges, ["", "", "bytes=5000-", "bytes=5000-", "bytes=7000-", "bytes=7000-"]);
}

#[test]
fn a_damaged_download_is_fetched_once_more_and_never_kept() {
    let tiny = Tiny::new("llama");
    for (file, lacks_api, tags) in [
        ("tokenizer.json", false, Tags::Hashes),
        ("model.safetensors", true, Tags::Hashes),
        ("model.safetensors", true, Tags::PlainSha1),
        ("model.safetensors", false, Tags::Opaque),
    ] {
        let hub = hub_with(&tiny);
        hub.state().lacks_api = lacks_api;
        hub.state().tags = tags;
        match file {
            "tokenizer.json" => hub.state().damaged = Some(file),
            _ => hub.state().faults = [Fault::Damaged; 2].into(),
        }
        assert_mentions(&hub.launch(ID).refusal(), &[file, "damaged", "not kept"]);
        hub.state().damaged = None;
        hub.state().faults = [Fault::Damaged].into();
        assert_mentions(&hub.launch(ID).start().start_log, &["downloading it again"]);
        let snapshot = hub.cache().join(format!("models--team--model/snapshots/{:040x}", 1));
        assert!(std::fs::read(snapshot.join(file)).unwrap() == std::fs::read(tiny.path(file)).unwrap());
    }
}

#[test]
fn damage_in_what_an_earlier_start_left_is_found() {
    let tiny = Tiny::new("llama");
    let hub = hub_with(&tiny);
    hub.state().faults = [Fault::Cut(9000), Fault::Status(403)].into();
    hub.launch(ID).refusal();
    let mut blobs = hub.cache().join("models--team--model/blobs").read_dir().unwrap().map(|it| it.unwrap().path());
    std::fs::write(blobs.find(|blob| blob.extension().is_some()).unwrap(), [0; 9000]).unwrap();
    tiny.assert_served_by(&hub.launch(ID).start());
}

#[test]
fn a_mirror_without_hashes_serves_even_if_two_files_have_one_tag_and_size() {
    let tiny = Tiny::new("llama");
    for file in ["config.json", "tokenizer.json"] {
        tiny.write(file, format!("{:4000}", std::fs::read_to_string(tiny.path(file)).unwrap()));
    }
    let hub = hub_with(&tiny);
    hub.state().lacks_api = true;
    hub.state().tags = Tags::Opaque;
    let server = hub.launch(ID).start();
    assert_mentions(&server.start_log, &["no hash of model.safetensors"]);
    tiny.assert_served_by(&server);
}

#[test]
fn a_slow_or_rate_limited_hub_is_waited_for_and_an_old_commit_is_named() {
    let (tiny, hub) = (Tiny::new("llama"), MockHub::start());
    let served = |launch: Launch| launch.start().get("/info").json::<Value>().unwrap()["model_sha"].clone();
    let first = hub.push(ID, "main", tiny.folder());
    hub.state().limits = ["retry-after: 86400"].into();
    assert_mentions(&hub.launch(ID).refusal(), &["429", "86400s"]);
    hub.state().limits = [r#"ratelimit: "api";r=0;t=1"#].into();
    assert_mentions(&hub.launch(ID).start().start_log, &["429", "trying again in 2s"]);

    let second = hub.push(ID, "main", tiny.folder());
    hub.state().limits = ["retry-after: 300"].into();
    assert_mentions(&hub.launch(ID).start().start_log, &["cached copy", &first, "out of date"]);
    hub.state().listing_delay = Duration::from_millis(1200);
    assert_mentions(&hub.launch(ID).env("HF_HUB_ETAG_TIMEOUT", "0.2").start().start_log, &["cached copy", &first]);
    hub.state().limits = ["retry-after: 0"].into();
    assert_eq!(served(hub.launch(ID).env("HF_HUB_ETAG_TIMEOUT", "")), second);

    hub.state().listing_delay = Duration::ZERO;
    hub.push(ID, "main", Tiny::new("gpt2").folder());
    hub.state().damaged = Some("/config.json");
    assert_mentions(&hub.launch(ID).refusal(), &["damaged", &format!("--revision {second}")]);
}

#[test]
fn a_cache_without_links_serves() {
    let tiny = Tiny::new("llama");
    let hub = hub_with(&tiny);
    hub.launch(ID).start();
    tiny.set("generation_config.json", json!({"_from_model_config": false}));
    let sha = hub.push(ID, "main", tiny.folder());
    tiny.assert_served_by(&hub.launch(ID).env("HF_HUB_DISABLE_SYMLINKS", "1").start());
    let snapshot = hub.cache().join("models--team--model/snapshots").join(sha);
    assert!(snapshot.read_dir().unwrap().all(|file| !file.unwrap().path().is_symlink()));
    tiny.assert_served_by(&hub.launch(ID).env("HF_HUB_OFFLINE", "1").env("REVISION", format!("{:040x}", 1)).start());
}

#[test]
fn shards_beside_a_whole_file_are_held_against_it() {
    let mut tiny = Tiny::new("llama");
    tiny.split();
    tiny.save("model.safetensors", &tiny.tensors);
    let hub = hub_with(&tiny);
    tiny.assert_served_by(&hub.launch(ID).start());
    tiny.tensors.get_mut("model.norm.weight").unwrap().1[0] = 3.0;
    tiny.save("model.safetensors", &tiny.tensors);
    hub.push(ID, "main", tiny.folder());
    for offline in ["0", "0", "1"] {
        let refusal = hub.launch(ID).env("HF_HUB_OFFLINE", offline).refusal();
        assert_mentions(&refusal, &["both model.safetensors", "model.safetensors.index.json"]);
    }
    ["part-0.safetensors", "part-1.safetensors"].iter().for_each(|file| tiny.remove(file));
    hub.push(ID, "main", tiny.folder());
    hub.launch(ID).start();
}

#[test]
fn processes_that_share_a_cache_download_the_weights_once() {
    let tiny = Tiny::new("t5");
    tiny.pickle("zip");
    let hub = hub_with(&tiny);
    at_once(&[(); 4], |()| tiny.assert_served_by(&hub.launch(ID).start()));
    assert_eq!(hub.weight_downloads().len(), 1);
}

#[test]
fn the_cache_serves_when_the_hub_is_off_or_down_in_both_of_tgis_layouts() {
    let tiny = Tiny::new("llama");
    let hub = hub_with(&tiny);
    let offline = || hub.launch(ID).env("HF_HUB_OFFLINE", "1");
    assert_mentions(&offline().refusal(), &[ID, "HF_HUB_OFFLINE"]);
    let sha = hub.launch(ID).start().get("/info").json::<Value>().unwrap()["model_sha"].as_str().unwrap().to_owned();
    hub.push(ID, "main", Tiny::new("t5").folder());
    hub.state().token = Some("gated since".into());
    tiny.assert_served_by(&hub.launch(ID).start());
    hub.state().is_down = true;
    assert_mentions(&hub.launch(ID).start().start_log, &["503", "cached copy"]);

    hub.state().seen.clear();
    let volume = hub.cache().parent().unwrap().to_owned();
    offline().env("REVISION", sha).env("HUGGINGFACE_HUB_CACHE", &volume).env("HF_HOME", "/nowhere").start();
    std::fs::rename(hub.cache().join("models--team--model"), volume.join("models--team--model")).unwrap();
    tiny.assert_served_by(&offline().start());
    assert!(hub.state().seen.is_empty());
}

#[test]
fn a_new_commit_is_served_and_a_mirror_without_the_api_will_do() {
    let (hub, newer) = (hub_with(&Tiny::new("llama")), Tiny::new("gpt2"));
    hub.launch(ID).start();
    hub.push(ID, "main", newer.folder());
    hub.state().lacks_api = true;
    newer.assert_served_by(&hub.launch(ID).start());
    assert!(hub.state().seen.iter().any(|seen| seen.method == "HEAD" && seen.path.ends_with("/adapter_config.json")));
}

#[test]
fn what_configs_and_headers_can_tell_is_refused_or_inspected_before_any_weight_is_downloaded() {
    let refused = |words: &[&str], change: fn(&Tiny)| {
        let tiny = Tiny::new("t5");
        change(&tiny);
        let hub = hub_with(&tiny);
        assert_mentions(&hub.launch(ID).refusal(), words);
        assert!(hub.weight_downloads().is_empty());
    };
    refused(&["[33, 20]", "[64, 20]"], |tiny| tiny.set("config.json", json!({"d_ff": 64})));
    refused(&["tokenizer.json"], |tiny| tiny.remove("tokenizer.json"));
    refused(&["no weights", "model.onnx"], |tiny| {
        std::fs::rename(tiny.path("model.safetensors"), tiny.path("model.onnx")).unwrap()
    });
    refused(&["part-1.safetensors", "404"], |tiny| {
        tiny.split();
        tiny.remove("part-1.safetensors");
    });
    refused(&["generation_config.json"], |tiny| {
        tiny.pickle("zip");
        tiny.write("generation_config.json", "{");
    });
    refused(&["deepfm"], |tiny| {
        tiny.pickle("zip");
        tiny.set("config.json", json!({"model_type": "deepfm"}));
    });

    let hub = hub_with(&Tiny::new("t5"));
    assert_mentions(&hub.with(Launch::inspect(ID)).output().1, &["lm_head.weight ← shared.weight: tied"]);
    assert!(hub.weight_downloads().is_empty());
    assert_mentions(&hub.launch("team/typo").refusal(), &["team/typo", "404", "folder"]);
    assert_mentions(&hub.launch(ID).flags("--revision v9").refusal(), &["v9", "--revision"]);
}

#[test]
fn a_download_that_cannot_fit_is_not_begun() {
    let tiny = Tiny::new("t5");
    tiny.pickle("zip");
    let hub = hub_with(&tiny);
    hub.state().claimed_size = Some(1 << 60);
    assert_mentions(&hub.launch(ID).refusal(), &[&(1_u64 << 60).to_string(), "free space"]);
    assert!(hub.weight_downloads().is_empty());
}

#[test]
fn an_adapter_on_the_hub_brings_its_base_at_the_revision_that_it_names() {
    let ((adapter, base), hub) = (Tiny::adapter("lora-t5"), MockHub::start());
    adapter.set("adapter_config.json", json!({"base_model_name_or_path": "team/base", "revision": "v1"}));
    hub.push("team/base", "v1", base.folder());
    // They stand for a merge, which must not be fetched, and without which the cached commit is whole.
    adapter.write("config.json", base.recording["config"].to_string());
    adapter.save("model.safetensors", &base.tensors);
    hub.push(ID, "main", adapter.folder());
    adapter.assert_served_by(&hub.launch(ID).start());
    adapter.assert_served_by(&hub.launch(ID).env("HF_HUB_OFFLINE", "1").start());
}
