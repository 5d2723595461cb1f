use serde_json::json;

use super::{BAD_RECORDS, Job, lines};
use crate::images::{data, png, seeing};
use crate::support::{Tiny, assert_mentions, column};

const FLAGS: &str = "--max-new-tokens 8 --temperature 0";

#[test]
fn images_come_from_a_chat_from_markdown_or_from_the_files_that_a_field_names() {
    let (tiny, [a, b]) = (seeing(), [png(1, 24, 16), png(2, 24, 16)]);
    let job = Job::new(tiny.folder());
    let chat = |files: &[&Vec<u8>]| {
        let images = files.iter().map(|file| json!({"type": "image_url", "image_url": {"url": data(file)}}));
        let content = Vec::from_iter(images.chain([json!({"type": "text", "text": "t8"})]));
        json!({"messages": [{"role": "user", "content": content}]})
    };
    let markdown = json!({"text": format!("t5 ![]({})t8 t6", data(&a))});
    job.write("sent.jsonl", lines(&[chat(&[&a]), chat(&[&b, &a]), chat(&[]), markdown]));
    let sent = column(&job.run(&format!("--input sent.jsonl {FLAGS}")).ends_with(0).rows(), "/generated_text");
    assert!(sent[0] != sent[1] && sent[0] != sent[2], "{sent:?}");
    assert_eq!(sent[3].as_str().map(str::trim), sent[0].as_str());

    std::fs::create_dir(job.path("set")).unwrap();
    job.write("set/a.png", &a);
    job.write("set/b.png", &b);
    job.write("set/list.csv", "id,file\n1,a.png\n2,\"[\"\"b.png\"\", \"\"a.png\"\"]\"\n3,c.png\n4,list.csv\n5,.\n");
    let named = format!("--input set/list.csv --image-key file --template t8 {FLAGS}");
    let rows = job.run(&named).ends_with(BAD_RECORDS).rows();
    assert_eq!(column(&rows[..2], "/generated_text"), sent[..2]);
    for (row, words) in rows[2..].iter().zip(["set/c.png", "not a PNG", "not a file"]) {
        assert_mentions(row["error"].as_str().unwrap(), &[words]);
    }

    job.write(
        "set/asked.jsonl",
        lines(&[json!({"text": "t8", "file": ["a.png"]}), json!({"text": "t8", "file": null})]),
    );
    let rows = job.run(&format!("--input set/asked.jsonl --image-key file {FLAGS}")).ends_with(0).rows();
    assert_eq!(column(&rows, "/generated_text"), [sent[0].clone(), sent[2].clone()]);
    job.write("set/paths.txt", "a.png\n");
    let rows = job.run(&named.replace("list.csv", "paths.txt")).ends_with(0).rows();
    assert_eq!(rows[0]["generated_text"], sent[0]);

    let text_only = Tiny::parrot();
    Job { model: text_only.folder().into(), ..job }.run(&named).assert_refused(&["--image-key", "no vision tower"]);
}
