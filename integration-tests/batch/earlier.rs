//! Outputs that an earlier release began, or that were begun under other defaults.

use serde_json::{Value, json};

use super::{Job, rows};
use crate::support::{Tiny, column};

/// Leaves `output` as version 1 of the format had it after these `rows`, for a run with these `flags`.
fn begin_in_version_1(job: &Job, flags: &str, output: &str, rows: &[&str]) {
    let journal = format!("{output}.resume");
    job.run(&format!("{flags} --output {output}")).ends_with(0);
    let mut head: Value = serde_json::from_str(job.read(&journal).lines().next().unwrap()).unwrap();
    head["penstock_batch"] = 1.into();
    let settings = head["settings"].as_object_mut().unwrap();
    settings.retain(|flag, _| !["--input-encoding", "--header-line"].contains(&flag.as_str()));
    let entry = |(place, row): (usize, &&str)| {
        let kind = if place == 0 && output.ends_with(".csv") { "header" } else { "ok" };
        format!("{kind} {} {:.16}\n", row.len(), blake3::hash(row.as_bytes()).to_hex())
    };
    job.write(&journal, format!("{head}\n{}", String::from_iter(rows.iter().enumerate().map(entry))));
    job.write(output, rows.concat());
}

#[test]
fn version_1_keeps_its_columns_and_its_way_to_truncate() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let long = "t5 ".repeat(300) + "t5";
    job.write("in.csv", format!("text,finish_reason\nt6,mine\n{long},mine\n"));
    job.write("cut.txt", "t5 ".repeat(255));
    let one_token = job.run("--input cut.txt --ignore-eos").ends_with(0).rows()[0]["generated_text"].clone();
    let flags = "--input in.csv --truncation --ignore-eos";

    let first = "{\"text\":\"t6\",\"finish_reason\":\"mine\",\"generated_text\":\"kept\"}\n";
    begin_in_version_1(&job, flags, "out.jsonl", &[first]);
    job.run(&format!("{flags} --output out.jsonl")).ends_with(0);
    let second = json!({"text": long, "finish_reason": "mine", "generated_text": one_token});
    assert_eq!(job.read("out.jsonl"), format!("{first}{second}\n"));
    assert!(job.read("out.jsonl.resume").starts_with(r#"{"penstock_batch":1,"#));

    let begun = ["text,finish_reason,generated_text,error\n", "t6,mine,kept,\n"];
    begin_in_version_1(&job, flags, "out.csv", &begun);
    job.run(&format!("{flags} --output out.csv")).ends_with(0);
    assert_eq!(job.read("out.csv"), format!("{}{long},mine,{},\n", begun.concat(), one_token.as_str().unwrap()));
}

#[test]
fn version_1_keeps_a_decoder_greedy_whatever_its_generation_config_says() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.txt", "t5\nt6\n");
    let flags = "--input in.txt --max-new-tokens 12 --ignore-eos";
    let greedy = job.run(flags).ends_with(0).rows().remove(1);
    tiny.write("generation_config.json", json!({"do_sample": true, "temperature": 5.0}).to_string());
    begin_in_version_1(&job, flags, "out.jsonl", &["{\"text\":\"t5\",\"generated_text\":\"kept\"}\n"]);
    job.run(&format!("{flags} --output out.jsonl --generation-config none")).assert_refused(&["--generation-config"]);
    job.run(&format!("{flags} --output out.jsonl")).ends_with(0);
    assert_eq!(rows(&job.read("out.jsonl"))[1], json!({"text": "t6", "generated_text": greedy["generated_text"]}));
}

#[test]
fn version_1_goes_on_only_with_its_records_read_as_they_were() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let saved = encoding_rs::WINDOWS_1251.encode("Сегодня хорошая погода.\nЗавтра тоже.\n").0;
    let misread = encoding_rs::WINDOWS_1252.decode(&saved).0;
    job.write("in.txt", &saved);
    let first = format!("{}\n", json!({"text": misread.lines().next(), "generated_text": "kept"}));
    begin_in_version_1(&job, "--input in.txt --max-new-tokens 1", "out.jsonl", &[&first]);
    let run = |more: &str| job.run(&format!("--input in.txt --max-new-tokens 1 --output out.jsonl {more}"));
    run("").assert_refused(&["earlier release", "line 1", "--input-encoding"]);
    assert_eq!(job.read("out.jsonl"), first);
    run("--input-encoding windows-1252").ends_with(0);
    assert_eq!(column(&rows(&job.read("out.jsonl")), "/text"), Vec::from_iter(misread.lines()));
}

#[test]
fn version_1_settles_an_encoding_that_is_in_doubt() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.txt", b"a f\xeate\nthe f\xeate\n");
    let flags = "--input in.txt --max-new-tokens 1";
    job.run(flags).assert_refused_at_once(&["--input-encoding"]);
    let first = "{\"text\":\"a fête\",\"generated_text\":\"kept\"}\n";
    begin_in_version_1(&job, &format!("{flags} --input-encoding windows-1252"), "out.jsonl", &[first]);
    job.run(&format!("{flags} --output out.jsonl")).ends_with(0);
    assert_eq!(column(&rows(&job.read("out.jsonl")), "/text"), ["a fête", "the fête"]);
}

#[test]
fn an_output_goes_on_in_the_type_that_it_was_begun_in() {
    let tiny = Tiny::new("llama");
    for (flag, name) in [("--dtype", "bfloat16"), ("--quantize", "int8")] {
        let job = Job::new(tiny.folder());
        job.write("in.txt", "t5\nt6 t7\n");
        let run = |more: &str| job.run(&format!("--input in.txt --max-new-tokens 9 --output out.jsonl {more}"));
        run(&format!("{flag} {name}")).ends_with(0);
        let whole = job.read("out.jsonl");
        job.write("out.jsonl", &whole[..whole.len() - 9]);
        run("--dtype float32").assert_refused(&["--dtype", name]);
        assert!(run("").ends_with(0).log.contains(&format!("of {name} weights")));
        assert_eq!(job.read("out.jsonl"), whole);
    }
}
