//! A GGUF model with its `mmproj` file, as llama.cpp's converter wrote them for `record_mmproj.py`.

use std::path::PathBuf;

use penstock_gguf::{Strings, Writer};
use serde_json::Value;
use tempfile::TempDir;

use super::{FLOAT32, assert_recorded};
use crate::gguf_weights::{with_recorded, with_words};
use crate::support::{Launch, MockHub, assert_mentions, list, recorded};

const MODEL: &str = "m-Q8_0.gguf";
const TOWER: &str = "mmproj-m-F16.gguf";

struct Pair {
    recording: Value,
    tower: Writer,
    folder: TempDir,
}

impl Pair {
    fn new(name: &str) -> Self {
        let recording = recorded(&format!("mmproj/{name}"));
        let mut model = with_recorded(with_words(), &recording["model"], |_| false);
        let words = Vec::from_iter(list(&recording["words"]).iter().map(|word| word.as_str().unwrap()));
        let is_plain = |word: &str| word.starts_with('t');
        let tokens = words.iter().map(|word| if is_plain(word) { format!("▁{word}") } else { (*word).into() });
        let types = words.iter().map(|&word| if word == "t0" { 2 } else { 3 - 2 * i64::from(is_plain(word)) });
        model.set("tokenizer.ggml.tokens", Strings::from_iter(tokens));
        model.set("tokenizer.ggml.token_type", Vec::from_iter(types));

        let mut tower = with_recorded(Writer::default(), &recording["mmproj"], |name| name.starts_with("v.blk"));
        for name in recording["mmproj"]["shapes"].as_object().unwrap().keys() {
            [("_min", -1.5), ("_max", 2.0)].iter().filter(|(end, _)| name.ends_with(end)).for_each(|&(_, bound)| {
                tower.floats(name, &[1], &[bound]);
            });
        }
        let pair = Self { recording, tower, folder: tempfile::tempdir().unwrap() };
        std::fs::write(pair.path(MODEL), model.bytes()).unwrap();
        pair.save_tower();
        pair
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn save_tower(&self) {
        std::fs::write(self.path(TOWER), self.tower.bytes()).unwrap();
    }

    fn assert_served_by(&self, launch: Launch) {
        let launch = launch.flags("--dtype float32").env("MM_PROCESSOR_KWARGS", self.recording["limits"].to_string());
        assert_recorded(&launch.start(), &self.recording, FLOAT32);
    }

    fn warnings(&self, flags: &str) -> String {
        let (is_ok, report) = Launch::inspect(self.path(MODEL)).flags(flags).output();
        assert!(is_ok, "{report}");
        report
    }
}

#[test]
fn every_projector_answers_as_the_model_that_it_was_converted_from() {
    for name in ["idefics3", "gemma3", "gemma4", "mistral3", "qwen2-vl", "qwen2-5-vl", "qwen3-vl"] {
        let pair = Pair::new(name);
        pair.assert_served_by(Launch::new(pair.path(MODEL)).flags("--num-shard 2"));
    }
}

#[test]
fn the_swapped_feed_forwards_of_earlier_converters_are_read() {
    let mut pair = Pair::new("gemma3");
    let swapped = |name: &str| match name.contains("ffn_up") {
        true => name.replace("ffn_up", "ffn_down"),
        false => name.replace("ffn_down", "ffn_up"),
    };
    pair.tower.tensors =
        std::mem::take(&mut pair.tower.tensors).into_iter().map(|(name, it)| (swapped(&name), it)).collect();
    pair.save_tower();
    pair.assert_served_by(Launch::new(pair.folder.path()));
}

#[test]
fn the_file_comes_from_the_hub_unless_images_are_off() {
    let (pair, hub) = (Pair::new("qwen3-vl"), MockHub::start());
    hub.push("owner/m-GGUF", "main", pair.folder.path());
    drop(hub.launch("owner/m-GGUF").flags("--max-images 0").start());
    assert!(!hub.state().seen.iter().any(|request| request.path.contains("mmproj")));
    pair.assert_served_by(hub.launch("owner/m-GGUF"));
    pair.assert_served_by(hub.launch("owner/m-GGUF").env("HF_HUB_OFFLINE", "1"));
}

#[test]
fn a_flag_names_a_file_that_lies_elsewhere_and_a_wrong_one_leaves_the_text_model() {
    let (mut pair, other) = (Pair::new("qwen3-vl"), Pair::new("gemma3"));
    let named = |file: PathBuf| format!("--mmproj {}", file.display());
    assert_mentions(&pair.warnings(&named(other.path(TOWER))), &["images are refused", "was not made for"]);
    assert_mentions(&Launch::new(pair.path(MODEL)).flags(&named(pair.path("none"))).refusal(), &["which is no file"]);

    std::fs::rename(pair.path(TOWER), other.path("tower")).unwrap();
    pair.assert_served_by(Launch::new(pair.path(MODEL)).flags(&named(other.path("tower"))));

    pair.tower.floats("v.blk.0.ls1.weight", &[1], &[1.0]);
    pair.save_tower();
    assert_mentions(&pair.warnings(""), &["images are refused", "v.blk.0.ls1.weight"]);
    pair.tower.set("clip.projector_type", "llama4");
    pair.save_tower();
    assert_mentions(&pair.warnings(""), &["the projector llama4"]);
    std::fs::write(pair.path(TOWER), "GG").unwrap();
    assert_mentions(&pair.warnings(""), &["is cut short"]);
}
