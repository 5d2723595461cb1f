//! How a GGUF file is named and found: as a file, in a folder, in an archive and on the hub, and for every use of a model.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use penstock_gguf::{Strings, Writer};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gguf_weights::TinyGguf;
use crate::parity::check;
use crate::support::{Launch, MockHub, Server, Tiny, assert_mentions, column, list};

const ID: &str = "team/model";
const PARTS: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

fn llama() -> TinyGguf {
    TinyGguf::new("llama", |_| false)
}

fn write(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let file = folder.join(name);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn split(whole: &Writer) -> [Writer; 2] {
    let mut parts = [whole.clone(), Writer::default()];
    parts[1].tensors = parts[0].tensors.split_off("blk.1");
    for (number, part) in parts.iter_mut().enumerate() {
        part.set("split.no", number).set("split.count", 2).set("split.tensors.count", whole.tensors.len());
    }
    parts
}

/// As a repository of many types has them: a Llama as Q4_K_M and split as Q8_0, with a header of several pieces.
fn many_types() -> (TinyGguf, TempDir) {
    let (mut tiny, folder) = (llama(), tempfile::tempdir().unwrap());
    tiny.writer.set("general.description", &*"long ".repeat(60_000));
    write(folder.path(), "m-Q4_K_M.gguf", tiny.writer.bytes());
    PARTS.iter().zip(split(&tiny.writer)).for_each(|(name, part)| _ = write(folder.path(), name, part.bytes()));
    write(folder.path(), "m-F16.gguf", TinyGguf::new("gpt2", |_| false).writer.bytes());
    for name in ["m-Q4_K_S.gguf", "mmproj-Q4_K_M.gguf", "imatrix.gguf", "config.json", "modules.json", "tokenizer.json"]
    {
        write(folder.path(), name, "not to be read");
    }
    (tiny, folder)
}

#[track_caller]
fn assert_serves(launch: Launch, tiny: &TinyGguf) -> Server {
    let server = launch.start();
    check(&server, &tiny.cases[..1], 2e-3);
    server
}

fn inspected(launch: Launch) -> String {
    let (is_ok, report) = launch.output();
    assert!(is_ok, "{report}");
    report
}

#[test]
fn a_file_any_of_its_parts_a_link_or_a_folder_names_the_model() {
    let ((tiny, folder), elsewhere) = (many_types(), tempfile::tempdir().unwrap());
    let server = assert_serves(Launch::new(folder.path()), &tiny);
    assert_mentions(&server.start_log, &["\"m-Q4_K_M.gguf\" is taken", "m-F16.gguf", PARTS[0]]);
    assert_mentions(&server.start_log, &["images are refused", "mmproj-Q4_K_M.gguf is not a GGUF file"]);
    assert!(!server.start_log.contains(PARTS[1]), "{}", server.start_log);

    let link = elsewhere.path().join("linked.gguf");
    symlink(folder.path().join(PARTS[1]), &link).unwrap();
    let server = assert_serves(Launch::new(&link), &tiny);
    assert_eq!(server.get("/v2/models/linked").json::<Value>().unwrap()["name"], "linked");

    let with_choice = |choice: &str| Launch::inspect(format!("{}:{choice}", folder.path().display()));
    assert_mentions(&inspected(with_choice("f16")), &["m-F16.gguf", "gpt2"]);
    assert_mentions(&with_choice("Q4_K").refusal(), &["no GGUF model for \"Q4_K\"", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf"]);
    assert_mentions(&inspected(Launch::inspect(write(elsewhere.path(), "blob", tiny.writer.bytes()))), &["llama"]);

    assert_mentions(&Launch::new(folder.path().join("m-Q4_K_S.gguf")).refusal(), &["m-Q4_K_S.gguf is not a GGUF file"]);
    assert_mentions(&Launch::new(folder.path().join("m.gguf")).refusal(), &["m.gguf does not exist", "m-F16.gguf"]);
    assert_mentions(&Launch::new(&link).flags("--weights-cache-override .").refusal(), &["a GGUF file has its own"]);
    fs::remove_file(folder.path().join(PARTS[0])).unwrap();
    assert_mentions(&Launch::new(&link).refusal(), &["00001-of-00002.gguf is missing"]);
}

#[test]
fn safetensors_beside_a_gguf_file_are_served_unless_that_is_chosen() {
    let (tiny, hub) = (Tiny::new("t5"), MockHub::start());
    tiny.write("m-Q4_K_M.gguf", llama().writer.bytes());
    hub.push(ID, "main", tiny.folder());
    for id in [ID, tiny.folder().to_str().unwrap()] {
        assert_mentions(&inspected(hub.with(Launch::inspect(id))), &["architecture  t5"]);
        assert_mentions(&inspected(hub.with(Launch::inspect(format!("{id}:Q4_K_M")))), &["architecture  llama"]);
    }
}

#[test]
fn only_the_chosen_file_is_downloaded_and_it_serves_offline() {
    let ((tiny, folder), hub) = (many_types(), MockHub::start());
    fs::remove_file(folder.path().join("mmproj-Q4_K_M.gguf")).unwrap();
    let sha = hub.push(ID, "main", folder.path());
    let launch = |choice: &str| hub.launch(&format!("{ID}{choice}"));
    assert_mentions(&inspected(hub.with(Launch::inspect(ID))), &["m-Q4_K_M.gguf", "llama", &sha]);
    assert_mentions(&launch(":Q4_K").refusal(), &["no GGUF model for \"Q4_K\"", "m-Q4_K_M.gguf", "m-F16.gguf"]);
    assert_mentions(&launch(":Q4_K_S").refusal(), &["m-Q4_K_S.gguf is not a GGUF file"]);
    assert!(hub.weight_downloads().is_empty());

    hub.state().seen.clear();
    let info: Value = assert_serves(launch(":q8_0"), &tiny).get("/info").json().unwrap();
    assert_eq!([&info["model_id"], &info["model_sha"]], ["team/model:q8_0", &sha]);
    assert!(hub.state().seen[1..].iter().all(|seen| PARTS.iter().any(|part| seen.path.ends_with(part))));
    assert_eq!(hub.weight_downloads().len(), 2);

    let offline = |choice: &str| launch(choice).env("HF_HUB_OFFLINE", "1");
    assert_serves(offline(":Q8_0"), &tiny);
    assert_mentions(&offline(":F16").refusal(), &["team/model:F16", "the hub is off", PARTS[0]]);
    let snapshot = hub.cache().join("models--team--model/snapshots").join(&sha);
    assert_mentions(&inspected(Launch::inspect(snapshot.join(PARTS[1]))), &["llama"]);

    assert_mentions(&assert_serves(launch(""), &tiny).start_log, &["\"m-Q4_K_M.gguf\" is taken", "m-F16.gguf"]);
    hub.state().is_down = true;
    assert_mentions(&inspected(hub.with(Launch::inspect(ID))), &["m-Q4_K_M.gguf"]);
    assert_eq!(hub.weight_downloads().len(), 3);
}

#[test]
fn a_mirror_that_lists_no_files_serves_one_by_its_name() {
    let ((tiny, folder), hub) = (many_types(), MockHub::start());
    hub.push(ID, "main", folder.path());
    hub.state().lacks_api = true;
    assert_mentions(&hub.launch("team/model:Q8_0").refusal(), &["does not list", "team/model:NAME.gguf"]);
    assert_serves(hub.launch(&format!("{ID}:{}", PARTS[0])), &tiny);
}

#[test]
fn an_archive_serves_and_is_unpacked_again_for_a_restart() {
    let ((tiny, folder), scratch) = (many_types(), tempfile::tempdir().unwrap());
    let mut packer = tar::Builder::new(Vec::new());
    packer.append_dir_all("model", folder.path()).unwrap();
    let archive = write(scratch.path(), "model.tar", packer.into_inner().unwrap());
    let server = assert_serves(Launch::new(format!("{}:Q8_0", archive.display())), &tiny);
    Server::signal(server.shard_pids()[0], Signal::KILL);
    check(&server, &tiny.cases[..1], 2e-3);
}

#[test]
fn a_changed_part_is_neither_restarted_from_nor_resumed_with() {
    let (_, folder) = many_types();
    let (model, input) = (folder.path().join(PARTS[0]), write(folder.path(), "in.txt", "t5 t6\n"));
    let flags = format!("--input {} --output {0}.jsonl --max-new-tokens 2", input.display());
    let batch = || Launch::with_subcommand(Some("batch"), &model).flags(&flags);
    assert!(batch().output().0);
    write(folder.path(), "Q8_0/config.json", "{}");
    assert!(batch().output().0);

    let (server, mut bytes) = (Launch::new(&model).start(), fs::read(folder.path().join(PARTS[1])).unwrap());
    *bytes.last_mut().unwrap() ^= 1;
    write(folder.path(), PARTS[1], bytes);
    Server::signal(server.shard_pids()[0], Signal::KILL);
    assert_mentions(&server.ending().1, &["00002-of-00002.gguf has changed"]);
    assert_mentions(&batch().refusal(), &["another model", "00002-of-00002.gguf is not the same file"]);
}

#[test]
fn a_gguf_file_drafts_and_is_an_adapters_base() {
    let (tiny, mut other) = (llama(), llama());
    let server = assert_serves(tiny.launch().env("DRAFT_MODEL_ID", other.save()), &tiny);
    assert_mentions(&server.start_log, &["drafts from"]);
    other.writer.set("tokenizer.ggml.tokens", Strings::from_iter((0..37).map(|id| format!("▁w{id}"))));
    assert_mentions(&tiny.launch().env("DRAFT_MODEL_ID", other.save()).refusal(), &["--draft-model-id", "▁w1"]);

    // The base's tokenizer serves, and the adapter changes the answer.
    let adapter = Tiny::adapter("lora-llama").0;
    let shape = &tiny.writer.tensors["blk.0.attn_output.weight"].0;
    let pair = [("A", [1, shape[1]]), ("B", [shape[0], 1])].map(|(name, [rows, columns])| {
        let name = format!("base_model.model.model.layers.0.self_attn.o_proj.lora_{name}.weight");
        (name, (vec![rows, columns], vec![0.5; rows * columns]))
    });
    adapter.save("adapter_model.safetensors", &pair.into());
    adapter.write("base.gguf", tiny.writer.bytes());
    let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": "base.gguf"});
    adapter.write("adapter_config.json", config.to_string());
    let logprob =
        |server: Server| server.generate("t5 t6", json!({"max_new_tokens": 1}))["details"]["tokens"][0].clone();
    assert_ne!(logprob(adapter.launch().start()), logprob(server));
}

#[test]
fn the_metadata_gives_the_template_the_end_tokens_the_defaults_and_the_bytes_for_a_grammar() {
    let mut tiny = llama();
    let letters = "Ġ a b c d e f g h i j k l m n o p q r s t u v w x y z { } : \" 0 1".split(' ');
    let tokens = Vec::from_iter(letters.chain(["ab", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]));
    tiny.writer.values.retain(|key, _| !key.starts_with("tokenizer."));
    tiny.writer
        .set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", "qwen2")
        .set("tokenizer.ggml.tokens", Strings::from_iter(&tokens))
        .set("tokenizer.ggml.token_type", Vec::from_iter((0..37).map(|id| if id < 34 { 1_i64 } else { 3 })))
        .set("tokenizer.ggml.merges", Strings::from_iter(["a b"]))
        .set("tokenizer.ggml.eos_token_id", 36)
        .set("tokenizer.chat_template", "<|im_start|>{{ messages[0].content }}{{ eos_token }}")
        .set("general.sampling.temp", 0.7_f32);
    let server = tiny.launch().start();
    assert_mentions(&server.start_log, &["the GGUF metadata", "\"temperature\":0.7", "\"do_sample\":true"]);
    let chat = json!({"messages": [{"role": "user", "content": "abc a"}]});
    assert_eq!(column(list(&server.json("/chat_tokenize", &chat)["tokenize_response"]), "/id"), [34, 33, 3, 0, 1, 36]);

    let ended = server.json("/v1/completions", &json!({"prompt": "a", "logit_bias": {"35": 100}}));
    assert_eq!([&ended["choices"][0]["text"], &ended["choices"][0]["finish_reason"]], ["", "stop"]);
    let grammar = json!({"type": "regex", "value": "ab c\\{1\\}"});
    assert_eq!(server.generate("a", json!({"grammar": grammar, "max_new_tokens": 20}))["generated_text"], "ab c{1}");
}
