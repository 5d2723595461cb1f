//! A list of recordings.

use serde_json::json;

use super::{BAD_RECORDS, Job};
use crate::speech::{sound, tiny};
use crate::support::{Tiny, assert_mentions, list};

#[test]
fn each_file_gets_its_transcript_or_its_own_error() {
    let tiny = tiny("whisper");
    let (job, case) = (Job::new(tiny.folder()), &tiny.recording["cases"][6]);
    std::fs::create_dir(job.path("clips")).unwrap();
    job.write("clips/a b.wav", sound(7000));
    job.write("clips/broken.mp3", "no audio");
    job.write("clips/list.txt", "a b.wav\nbroken.mp3\nmissing.wav\n");
    let rows = job.run("--input clips/list.txt --language de --timestamps word").ends_with(BAD_RECORDS).rows();
    let said = list(&case["segments"]).iter().flat_map(|segment| list(&segment[2])).map(|token| format!("t{token}"));
    let own = ["input_text", "text", "language", "duration"].map(|name| rows[0][name].clone());
    assert_eq!(json!(own), json!(["a b.wav", Vec::from_iter(said).join(" "), "de", 0.4375]));
    assert_eq!(
        (&rows[0]["segments"][0]["end"], &rows[0]["words"][1]["end"]),
        (&case["segments"][0][1], &case["ends"][1])
    );
    assert_mentions(rows[1]["error"].as_str().unwrap(), &["line 2", "broken.mp3` is not audio"]);
    assert_mentions(rows[2]["error"].as_str().unwrap(), &["missing.wav` cannot be opened"]);

    job.write("in.csv", "id,file\n7,clips/a b.wav\n");
    job.run("--input in.csv --output out.csv --language de").ends_with(0);
    assert_mentions(
        &job.read("out.csv"),
        &["id,file,text,language,duration,error\n7,clips/a b.wav,t", ",de,0.4375,\n"],
    );
    job.run("--input in.csv --output out.csv --language en").assert_refused(&["--language"]);
    job.run("--input in.csv --language xx").assert_refused(&["--language", "de, en"]);
    job.run("--input in.csv --stop t1").assert_refused(&["--stop", "transcribes speech"]);

    let llama = Tiny::new("llama");
    let job = Job { model: llama.folder().into(), ..job };
    job.run("--input in.csv").assert_refused(&["no record", "any of the keys"]);
    job.run("--input clips/list.txt --translate").assert_refused(&["--translate", "reads text"]);
}
