//! What a run makes of the files that an earlier one left.

use std::fs::File;

use super::{BAD_RECORDS, Job, Ran, lines, records};
use crate::support::{MockHub, Tiny};

const FLAGS: &str = "--input in.jsonl --max-new-tokens 4 --temperature 2";

#[test]
fn an_output_that_breaks_off_anywhere_ends_as_the_whole_one() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.jsonl", "{}\n{\"text\": \"t5\\n\\\"t6\\\"\\nt7\"}\n".to_owned() + &lines(&records(9)));
    for (output, junk) in [("out.jsonl", "{\"id\": 3"), ("out.csv", "\"half\na cell")] {
        let (flags, journal) = (format!("{FLAGS} --output {output}"), format!("{output}.resume"));
        job.run(&flags).ends_with(BAD_RECORDS);
        let (whole, noted) = (job.read(output), job.read(&journal));
        let last_row = whole.trim_end().rfind('\n').unwrap() + 1;
        for (left, left_noted) in [
            ("", &noted[..5]),
            (&whole[..3], &noted[..]),
            (&whole[..whole.find("t7").unwrap()], &noted),
            (&whole[..last_row], &noted[..noted.len() - 5]),
            (&(whole[..last_row].to_owned() + junk), &noted),
            (&whole, &noted),
        ] {
            job.write(output, left);
            job.write(&journal, left_noted);
            job.run(&flags).ends_with(BAD_RECORDS);
            assert_eq!((job.read(output), job.read(&journal)), (whole.clone(), noted.clone()), "after {left:?}");
        }
    }
}

#[test]
fn a_tables_last_row_without_its_line_end_is_torn_unless_it_was_edited() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.jsonl", "\"t5\"\n\"t6;\"\n");
    let run = || job.run(&format!("{FLAGS} --output out.csv"));
    run().ends_with(0);
    let whole = job.read("out.csv");
    job.write("out.csv", whole.strip_suffix("\"\"\n").unwrap());
    run().ends_with(0);
    assert_eq!(job.read("out.csv"), whole);
    let edited = whole.trim_end().replace("t6;", "t7");
    job.write("out.csv", &edited);
    run().assert_refused(&["edited", "after 1 record "]);
    assert_eq!(job.read("out.csv"), edited);
}

#[test]
fn standard_input_resumes_if_it_brings_the_same_records() {
    let tiny = Tiny::new("llama");
    let (job, input) = (Job::new(tiny.folder()), lines(&records(6)));
    let run = |input: &str| Ran::of(&mut job.command("--output out.jsonl --max-new-tokens 2"), input.as_bytes());
    run(&input).ends_with(0);
    let whole = job.read("out.jsonl");
    job.write("out.jsonl", &whole[..whole.match_indices('\n').nth(3).unwrap().0]);
    run(&lines(&records(7))).assert_refused_at_once(&["another input"]);
    assert!(run(&input).ends_with(0).log.contains("already has 3 records"));
    assert_eq!(job.read("out.jsonl"), whole);
}

#[test]
fn another_run_assert_refused_and_changes_nothing() {
    let mut tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.jsonl", lines(&records(3)));
    let run = |more: &str| job.run(&format!("{FLAGS} --output out.jsonl {more}"));
    run("").ends_with(0);
    let begun = job.read("out.jsonl").trim_end().to_owned();
    job.write("out.jsonl", &begun);

    run("--max-new-tokens 5").assert_refused_at_once(&["--max-new-tokens was 4, and is now 5", "remove out.jsonl"]);
    run("--kv-cache-dtype int8").assert_refused_at_once(&["--kv-cache-dtype was absent", "int8"]);
    run("--seed 1").assert_refused_at_once(&["--seed"]);
    run("--template t5{text}").assert_refused_at_once(&["--template"]);
    run("--model-id other").assert_refused_at_once(&["--model-id"]);
    run("--quantize int8").assert_refused(&["another model", "--quantize"]);
    tiny.tensors.values_mut().next().unwrap().1[0] += 1.0;
    let saved = std::fs::read(tiny.path("model.safetensors")).unwrap();
    tiny.save("model.safetensors", &tiny.tensors);
    run("").assert_refused(&["another model", "model.safetensors"]);
    assert_eq!(job.read("out.jsonl"), begun);

    // Neither a file's time nor a trainer's other files are the model.
    tiny.write("model.safetensors", saved);
    tiny.write("trainer_state.json", "{}");
    run("--max-concurrent-requests 1 --kv-cache-dtype auto").ends_with(0);
    assert_eq!(job.read("out.jsonl"), begun + "\n");
}

#[test]
fn another_commit_of_a_hub_model_assert_refused() {
    let (tiny, hub, job) = (Tiny::new("llama"), MockHub::start(), Job::new("team/model"));
    job.write("in.jsonl", lines(&records(1)));
    let run = |more: &str| {
        let launch = hub.with(job.launch()).flags(&format!("{FLAGS} --output out.jsonl {more}"));
        Ran::of(launch.command().current_dir(job.folder.path()), b"")
    };
    let first = hub.push("team/model", "main", tiny.folder());
    run("").ends_with(0);
    hub.push("team/model", "main", Tiny::new("gpt2").folder());
    run(&format!("--revision {first}")).ends_with(0);
    let cause = run("").ends_with(1).log;
    assert!(cause.contains("another model") && cause.contains(&first), "{cause}");
}

#[test]
fn a_file_that_is_not_its_own_is_left_alone() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.jsonl", lines(&records(3)));
    let run = || job.run(&format!("{FLAGS} --output out.jsonl"));
    run().ends_with(0);
    let (whole, noted) = (job.read("out.jsonl"), job.read("out.jsonl.resume"));
    let edited = whole.replace("\"id\":1", "\"id\":9");
    let cases: [(&str, &str, &[&str]); 8] = [
        (&edited, &noted, &["edited", "after 1 record "]),
        (&(whole.clone() + "{}\n"), &noted, &["edited", "after 3 records"]),
        (&(whole.clone() + "{}"), &noted, &["edited", "after 3 records"]),
        (&whole.trim_end().replace("\"id\":2", "\"id\":9"), &noted, &["edited", "after 2 records"]),
        ("{\"mine\": 1}", &noted, &["replaced"]),
        (&whole, &noted.replace("batch\":2", "batch\":3"), &["version 3", "versions 1 to 2"]),
        (&whole, &noted[..40], &["damaged"]),
        ("", "My career", &["not Penstock's"]),
    ];
    for (output, journal, words) in cases {
        job.write("out.jsonl", output);
        job.write("out.jsonl.resume", journal);
        run().assert_refused_at_once(words);
        assert_eq!([job.read("out.jsonl"), job.read("out.jsonl.resume")], [output, journal]);
    }

    job.write("notes.txt", "mine");
    std::fs::hard_link(job.path("in.jsonl"), job.path("link.jsonl")).unwrap();
    job.run(&format!("{FLAGS} --output notes.txt")).assert_refused_at_once(&["already exists"]);
    job.run(&format!("{FLAGS} --output link.jsonl")).assert_refused_at_once(&["also the input"]);
    let held = File::create(job.path("held.jsonl")).unwrap();
    held.lock().unwrap();
    job.run(&format!("{FLAGS} --output held.jsonl")).assert_refused_at_once(&["another run"]);
    assert_eq!([job.read("notes.txt"), job.read("in.jsonl")], ["mine".into(), lines(&records(3))]);

    // A journal without its output stands for nothing.
    job.write("out.jsonl.resume", noted);
    std::fs::remove_file(job.path("out.jsonl")).unwrap();
    job.run(&format!("{FLAGS} --output out.jsonl --seed 1")).ends_with(0);
    assert_eq!(job.read("out.jsonl").lines().count(), 3);
}
