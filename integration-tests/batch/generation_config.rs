//! A model's generation config holds wherever the flags are silent.

use serde_json::json;

use super::{Job, lines};
use crate::support::{Tiny, column};

#[test]
fn saved_sampling_holds_for_every_kind_of_record_and_follows_the_seed() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{{ messages[0].content }}");
    let saved = json!({"do_sample": true, "temperature": 5.0, "top_k": 8, "top_p": 0.5});
    tiny.write("generation_config.json", saved.to_string());
    let job = Job::new(tiny.folder());
    let chat = json!({"messages": [{"role": "user", "content": "t5"}]});
    let request = json!({"custom_id": "a", "url": "/v1/chat/completions", "body": chat});
    for (record, text) in [
        (json!({"text": "t5"}), "/generated_text"),
        (chat, "/generated_text"),
        (request, "/response/body/choices/0/message/content"),
    ] {
        job.write("in.jsonl", lines([&record; 2]));
        let texts = |flags: &str| {
            let ran = job.run(&format!("--input in.jsonl --max-new-tokens 16 --ignore-eos {flags}"));
            column(&ran.ends_with(0).rows(), text)
        };
        let (sampled, greedy) = (texts(""), texts("--generation-config none"));
        assert!(sampled[0] != sampled[1] && greedy[0] == greedy[1], "{record}: {sampled:?} {greedy:?}");
        assert_eq!(sampled, texts("--generation-config none --temperature 5 --top-k 8 --top-p 0.5"), "{record}");
        assert_ne!(sampled, texts("--seed 1"), "{record}");
        assert_eq!(greedy, texts("--temperature 0"), "{record}");
        let uncut = texts("--top-k 0 --top-p 1");
        assert!(uncut != sampled && uncut == texts("--generation-config none --temperature 5"), "{record}");
    }
}

#[test]
fn an_output_resumes_only_under_the_same_generation_config() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.txt", "t5\n");
    let run = |flags: &str| job.run(&format!("--input in.txt --output out.jsonl --max-new-tokens 1 {flags}"));
    run(r#"--override-generation-config {"top_k":2,"top_p":0.5}"#).ends_with(0);
    run(r#"--override-generation-config {"top_p":0.5,"top_k":2}"#).ends_with(0);
    run("").assert_refused_at_once(&["--override-generation-config"]);
}
