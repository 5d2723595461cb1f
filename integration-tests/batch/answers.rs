//! What is written for a record.

use std::process::Command;

use serde_json::{Value, json};

use super::{BAD_RECORDS, Job, Ran, lines, records, rows};
use crate::support::{Launch, Tiny, assert_mentions, column, with};

#[test]
fn the_manuals_first_example_writes_what_it_shows() {
    let block =
        |kind: &str| include_str!("../../docs/batch.md").split(kind).nth(1).unwrap().split("```").next().unwrap();
    let (job, penstock) = (Job::new(""), Launch::bare().command());
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", &block("```sh\n").replace("penstock", "\"$0\"")]).arg(penstock.get_program());
    shell.env_clear().envs(penstock.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Ran::of(shell.current_dir(job.folder.path()), b"").ends_with(0);
    assert_eq!(job.read("german.jsonl"), block("```json\n"));
}

#[test]
fn records_get_the_servers_answers_in_their_order() {
    for (model, flags, parameters) in [
        ("llama", "--max-new-tokens 6", json!({"max_new_tokens": 6})),
        ("bart", "", json!({})),
        (
            "t5",
            "--num-beams 3 --min-new-tokens 4 --max-new-tokens 7 --early-stopping --length-penalty -1 --truncate 5",
            json!({"num_beams": 3, "min_new_tokens": 4, "max_new_tokens": 7, "early_stopping": true,
                   "length_penalty": -1, "truncate": 5}),
        ),
    ] {
        let (tiny, records) = (Tiny::new(model), records(70));
        let (job, server) = (Job::new(tiny.folder()), tiny.launch().flags("--threads 1").start());
        job.write("in.jsonl", lines(&records));
        let rows = job.run(&format!("--input in.jsonl --max-concurrent-requests 8 {flags}")).ends_with(0).rows();
        assert_eq!(column(&rows, "/id"), column(&records, "/id"));
        for (row, record) in rows.iter().zip(&records).step_by(6) {
            let reply = server.json("/generate", &json!({"inputs": record["text"], "parameters": parameters}));
            assert_eq!(*row, with(&with(record, reply), json!({"finish_reason": row["finish_reason"]})), "{model}");
        }
    }
}

#[test]
fn a_records_own_fields_stay_as_they_were_written() {
    let tiny = Tiny::scripted(Value::Null, &[], &[&["?", " =1", "+1", " END", " more"]]);
    let job = Job::new(tiny.folder());
    let own = r#""z":123456789012345678901234567890,"a":1.10,"text":"x?","in":{"b":[1e999,"a b"],"a":null}"#;
    job.write("in.jsonl", format!("{{{own}, \"generated_text\": \"old\", \"finish_reason\": NaN}}\n\"y?\"\n"));
    let written = job.run("--input in.jsonl --stop END").ends_with(0).stdout;
    let first = format!(
        r#"{{{own},"input_generated_text":"old","input_finish_reason":null,"generated_text":" =1+1 ","finish_reason":"stop"}}"#
    );
    assert_eq!(written, first + "\n" + r#"{"text":"y?","generated_text":" =1+1 ","finish_reason":"stop"}"# + "\n");

    job.run("--input in.jsonl --output out.tsv").ends_with(0);
    let table = "z\ta\ttext\tin\tinput_generated_text\tinput_finish_reason\tgenerated_text\tfinish_reason\terror\n\
        123456789012345678901234567890\t1.10\tx?\t\"{\"\"b\"\":[1e999,\"\"a b\"\"],\"\"a\"\":null}\"\told\t\t' =1+1 END more\tstop\t\n\
        \t\ty?\t\t\t\t' =1+1 END more\tstop\t\n";
    assert_eq!(job.read("out.tsv"), table);
}

#[test]
fn a_bad_record_gets_its_line_and_cause_and_the_rest_go_on() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let long = |words: usize| json!({"Body": "t5 ".repeat(words)}).to_string().into_bytes();
    let bad: [(&[u8], &[&str]); 9] = [
        (b"{\"Body\": \"t5", &["not valid JSON"]),
        (br#"{"Title": "t5", "id": 7}"#, &["`Body`", "`Title`, `id`"]),
        (br#"{"Body": null}"#, &["`Body`", "null"]),
        (br#"{"Body": " "}"#, &["no text"]),
        (br#"{"Body": "\ud83d"}"#, &["Unicode"]),
        (b"{\"Body\": \"t5 \xff\"}", &["UTF-8"]),
        (b"[1, 2]", &["object"]),
        (&long(300), &["at most 255 tokens", "300"]),
        (&long(9000), &["--max-record-bytes"]),
    ];
    let good = "\n{\"body\": \"t5 é\"}\n\n".as_bytes();
    job.write("in.jsonl", bad.iter().flat_map(|(line, _)| [line, good].concat()).collect::<Vec<_>>());
    let ran =
        job.run("--input in.jsonl --input-key Body --max-new-tokens 2 --max-record-bytes 2000 --input-encoding utf-8");
    let ran = ran.ends_with(BAD_RECORDS);
    assert_mentions(&ran.log, &["18 records, and 9 failed"]);
    // Half a pair is carried along as it was written, and this parser refuses it.
    let rows = rows(&ran.stdout.replace("\\ud83d", ""));
    assert_eq!(rows.len(), 18);
    for ((pair, (_, words)), line) in rows.chunks(2).zip(bad).zip((1..).step_by(3)) {
        assert_mentions(pair[0]["error"].as_str().unwrap(), &[&[&*format!("line {line}: ")], words].concat());
        assert!(pair[0].get("generated_text").is_none() && pair[1]["generated_text"].is_string(), "{pair:?}");
    }
}

#[test]
fn a_template_a_chat_and_a_form_shape_the_request() {
    let template = json!("{% for it in messages %}{{ it.content }}{% endfor %}{{ messages | length }}");
    let scripts: &[&[&str]] = &[&["}", "brace"], &["1", "one"], &["2", "two"], &["3", "three"]];
    let tiny = Tiny::scripted(template, &[], scripts);
    let job = Job::new(tiny.folder());
    let texts = |flags: &str| column(&job.run(flags).ends_with(0).rows(), "/generated_text");
    job.write("in.csv", "A,b\nx,1\ny,3\n");
    assert_eq!(texts("--input in.csv --template {a}:{b}"), ["one", "three"]);
    assert_eq!(texts("--input in.csv --template {{{b}}}"), ["brace", "brace"]);
    assert_eq!(texts("--input in.csv --input-key b --choice three --choice z --max-new-tokens 9")[1], "three");

    let said = |role: &str| json!({"role": role, "content": "x"});
    let chats = [json!({"messages": [said("user"), said("assistant"), said("user")]}), json!({"prompt": "3"})];
    job.write("in.jsonl", lines(&chats));
    assert_eq!(texts("--input in.jsonl --chat"), ["three", "one"]);
    job.write("in.txt", "3\n");
    assert_eq!(texts("--input in.txt --system x"), ["two"]);
}

#[test]
fn a_sample_follows_from_the_seed_and_the_records_place() {
    let tiny = Tiny::new("llama");
    let (job, input) = (Job::new(tiny.folder()), "t5\n".repeat(2));
    let texts = |flags: &str| {
        let mut command = job.command(&format!("--max-new-tokens 12 --ignore-eos --top-p 1 --top-k 0 {flags}"));
        column(&Ran::of(&mut command, input.as_bytes()).ends_with(0).rows(), "/generated_text")
    };
    let (sampled, greedy) = (texts("--temperature 5"), texts("--temperature 0"));
    assert!(sampled[0] != sampled[1] && greedy[0] == greedy[1], "{sampled:?} {greedy:?}");
    assert_eq!(sampled, texts("--temperature 5 --seed 0"));
    assert_ne!(sampled, texts("--temperature 5 --seed 1"));
}

#[test]
fn flags_that_would_fail_every_record_are_refused_and_leave_no_file() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.txt", "t5\n");
    let run = |flags: &str| job.run(&format!("--input in.txt --output out.jsonl {flags}"));
    run("--template {text").assert_refused_at_once(&["--template", "brace"]);
    run("--num-beams 2 --top-k 5").assert_refused_at_once(&["beams cannot sample"]);
    run("--json-schema absent.json").assert_refused_at_once(&["--json-schema", "absent.json"]);
    run("--chat --truncation").assert_refused_at_once(&["--truncation", "chat"]);
    run("--output absent/out.jsonl").assert_refused_at_once(&["folder", "absent/out.jsonl"]);
    run("--output out.csv.gz").assert_refused_at_once(&[".gz"]);
    assert_mentions(&run("--top-p 1.5").ends_with(2).log, &["--top-p", "from 0 to 1"]);
    run("--max-new-tokens 300").assert_refused(&["--max-new-tokens", "256"]);
    run("--regex (").assert_refused(&["--regex"]);
    run("--tgt-lang fr").assert_refused(&["--tgt-lang"]);
    run("--chat").assert_refused(&["chat template"]);
    assert_eq!(job.folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn truncation_keeps_the_start_of_a_text_that_is_too_long() {
    let tiny = Tiny::new("t5");
    let job = Job::new(tiny.folder());
    job.write("in.txt", "t5 t6 t7 t8 t9 t10 t11 t12\nt5 t6 t7 t8\nt9 t10 t11 t12\n");
    let ran = job.run("--input in.txt --max-input-tokens 4 --truncation --max-new-tokens 12 --min-new-tokens 12");
    let texts = column(&ran.ends_with(0).rows(), "/generated_text");
    assert!(texts[0] == texts[1] && texts[0] != texts[2], "{texts:?}");
}

#[test]
fn truncation_leaves_a_decoder_room_and_a_reply_that_is_cut_says_so() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{{ messages[0].content }}");
    let job = Job::new(tiny.folder());
    // The second text fits the model, but with no room to speak of.
    job.write("in.txt", format!("{}\n{}\n", "t5 ".repeat(300), "t5 ".repeat(254)));
    job.write("cut.txt", "t5 ".repeat(192));
    let run = |flags: &str| job.run(&format!("--ignore-eos {flags}")).ends_with(0).rows();
    let expected = run("--input cut.txt --max-new-tokens 64").remove(0);
    let rows = run("--input in.txt --truncation");
    assert_eq!(column(&rows, "/generated_text"), [&expected; 2].map(|it| it["generated_text"].clone()));
    assert_eq!(column(&rows, "/finish_reason"), ["length"; 2]);
    assert_eq!(run("--input cut.txt --chat --max-new-tokens 2")[0]["finish_reason"], "length");
}
