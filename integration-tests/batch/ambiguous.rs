//! Inputs that can be read in more than one way. Most are only counted, which needs no model.

use serde_json::json;

use super::{BAD_RECORDS, Job};
use crate::support::{Tiny, assert_mentions, column};

#[track_caller]
fn assert_read(name: &str, content: &str, flags: &str, words: &[&str]) -> String {
    let job = Job::new("./absent");
    job.write(name, content);
    let log = job.run(&format!("--input {name} {flags}")).ends_with(1).log;
    assert_mentions(&log, words);
    log
}

#[test]
fn a_row_with_the_key_as_a_value_is_no_header() {
    for rows in [
        "1,image,hello\n2,audio,x\n3,text,world\n4,image,foo\n",
        "1,image,hello\n\n2,text,world\n3,image,foo\n",
        "a,image,\"two\nlines\"\nb,text,world\nc,image,foo\n",
        "a,text,hello\nb,image,x\nc,text,world\n",
        "a,text,One.\nb,question,Two.\nc,note,Three.\n",
    ] {
        for flags in ["", "--input-key text"] {
            assert_read("a.csv", &format!("id,kind,body\n{rows}"), flags, &["keys found are `id`, `kind`, `body`"]);
        }
    }
}

#[test]
fn a_header_in_doubt_is_refused_until_its_line_is_given() {
    for (content, flags, line) in [
        ("Customer reviews, March 2024\nid,text\n1,a\n2,b\n", "", 2),
        ("Customer reviews\ntext\na\nb\n", "", 2),
        ("Report,Q3,2024\nid,text,stars\n1,a,3\n2,b,1\n", "", 2),
        ("\"Report,Q3\nid,text\n1,a\n2,b\n", "", 2),
        ("Name,Reviews\nDescription,Monthly export\n\nid,Description\n1,a\n2,b\n", "--input-key Description", 4),
        ("Description,Monthly export\n\nid,Description\n1,a\n2,b\n", "--input-key Description", 3),
        ("Good morning\nThe house is nice\nPlease call,text\nThanks,Bob\nBye,Cy\n", "", 3),
        ("First one.,\nSecond one.,\nThird one.,text\nFourth one,image\nFifth one.,video\n", "", 3),
        ("Ada,text,Hello there\nBob,image,A cat\nCy,video,A dog\n", "", 1),
        ("1,text,Hello\n2,image,A cat\n3,sound,A bell\n", "", 1),
    ] {
        assert_read("a.csv", content, flags, &["not clear", &format!("--header-line {line}")]);
        assert_read("a.csv", content, &format!("{flags} --header-line {line}"), &["2 records"]);
    }
    assert_read(
        "a.csv",
        "Reviews,\n\nid,text\n1,a\n",
        "",
        &["1 record,", "line 3, under a title", "without lines 1 to 2"],
    );
    assert_read("a.csv", "Reviews\n\nid,text\n1,a\n", "--header-line 2", &["--header-line is 2, and no row"]);
    assert_read("a.jsonl", "\"a\"\n", "--header-line 1", &["--header-line is 1, and no row"]);
    assert_read("a.csv", "text,who\na,b\nwho,text\nc,d\ne,f\n", "", &["line 3", "second header"]);
}

#[test]
fn a_plain_header_is_not_in_doubt() {
    for content in ["text,label\nword,noun\ntext,noun\n", "text,2023,2024\napple,1,2\npear,3,4\n"] {
        assert_read("a.csv", content, "", &["2 records", "header on line 1"]);
    }
}

#[test]
fn rows_may_leave_out_their_last_cells() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    for (name, content) in [
        ("a.csv", "id,text,note\n1,t5\n2,t6\n3,t7\n4,t8\n"),
        ("a.txt", "id,text,note\n1,t5\n2,t6\n3,t7\n4,t8\n"),
        ("a.csv", "who,text,note\nAda,t5,x\nBob,t6\nCy,t7\nDi,t8,y\n"),
    ] {
        job.write(name, content);
        let rows = job.run(&format!("--input {name} --max-new-tokens 1")).ends_with(0).rows();
        assert_eq!(column(&rows, "/text"), ["t5", "t6", "t7", "t8"]);
    }
}

#[test]
fn an_empty_text_in_a_single_column_is_a_record() {
    assert_read("a.csv", "text\na\n\"\"\n\nb\n", "", &["3 records"]);
}

#[test]
fn an_object_that_takes_several_lines_is_one_record() {
    assert_read("a.jsonl", "{\"text\": \"a\"}\n{\"text\": \"b\", \"tags\": [\n\"c\"\n]}\n", "", &["2 records"]);
    assert_read("a.json", "{\"id\": 1,\n \"text\": \"a\"}\n", "", &["1 record,"]);
    assert_read("a.json", "{\"data\": [\n{\"text\": \"a\"},\n{\"text\": \"b\"}\n]}", "", &["keys found are `data`"]);
}

#[test]
fn a_row_that_may_be_misread_gets_an_error() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let errors = |name: &str, content: &[u8], flags: &str| {
        job.write(name, content);
        let rows = job.run(&format!("--input {name} --max-new-tokens 1 {flags}")).ends_with(BAD_RECORDS).rows();
        Vec::from_iter(rows.iter().map(|row| row["error"].as_str().unwrap_or_default().to_owned()))
    };
    let found = errors("a.csv", b"id,text,stars\n1,t5\nt6,4\n2,t7,1\nid,text,stars\n3,t8,2\n", "");
    for (error, words) in found.iter().zip(["line break", "line break", "", "repeats the header", ""]) {
        assert!(error.contains(words) && error.is_empty() == words.is_empty(), "{found:?}");
    }
    assert_mentions(&errors("a.jsonl", br#"{"text": "t5", "text": "t6"}"#, "")[0], &["several fields"]);
    assert_mentions(&errors("a.txt", b"t5\nt6 \x82\n", "--input-encoding sjis")[1], &["not valid Shift_JIS"]);
}

#[test]
fn a_table_without_a_name_is_not_taken_for_plain_lines_in_silence() {
    let table = "Reviews\nid,Description,Date of purchase\n1,Good film,x\n2,Bad film,y\n";
    for flags in ["--input-key Descripton", "--input-key text"] {
        assert_read("a.txt", table, flags, &["keys found are `id`, `Description`", "--input-format lines"]);
    }
    assert_read("a.txt", table, "", &["keys found are `id`, `Description`", "--input-format lines"]);
    assert_read("a.txt", table, "--input-format lines", &["4 records"]);
    for unclear in ["text\nand more\n", "Call, text, or write\nWe answer within a day\n"] {
        assert_read("a.txt", unclear, "", &["could be plain lines, or a table"]);
    }
    assert_read("a.txt", "sound\nimage\ntext\nfilm\n", "--input-key text", &["4 records, read as plain"]);
    assert_read("a.txt", &table.replace("Description", "text"), "", &["2 records, read as a table"]);
    let log =
        assert_read("a.txt", "Hello, world\nThanks, Bob\n", "--template say:{text}", &["2 records, read as plain"]);
    assert!(!log.contains("table"), "{log}");
    let prose = "It rained.\nThe mill, which is old, stood still.\nNobody came.\n";
    assert_read("a.txt", prose, "--template say:{article}", &["3 records, read as plain"]);
}

#[test]
fn quotes_in_tsv_join_lines_only_if_those_are_not_rows() {
    assert_read(
        "a.tsv",
        "id\ttext\n1\t\"Great, I said\n2\tBad film\n3\tA screen of 12\"\n4\tFine\n",
        "",
        &["4 records"],
    );
    assert_read("a.tsv", "id\ttext\n1\t\"if x:\n\treturn\"\n2\tFine\n", "", &["2 records"]);
    assert_read("a.tsv", "id\ttext\tstars\n1\t\"Good\nfilm\"\t5\n", "", &["1 record,"]);
}

#[test]
fn a_list_on_each_line_is_one_record() {
    assert_read("a.jsonl", "[\"a\",\"b\"]\n[\"c\",\"d\"]\n", "", &["line 1", "must be a JSON object or a string"]);
    assert_read("a.json", "[{\"text\":\"a\"},{\"text\":\"b\"}]\n[{\"text\":\"c\"}]\n", "", &["3 records"]);
}

#[test]
fn reading_goes_on_after_an_item_that_has_no_end() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    let items = [
        r#"{"text":"t5","#,
        r#"{"id":1,"text":"t6"},"#,
        r#"{"text":"a 5" nail"},{"text":"t7"},"#,
        r#"{"text":"t5","tags":["a","#,
        "{\"text\":\"t8\",\"in\":[\n{\"text\":NaN}]},",
        r#"{"prompt":null,"text":"t9"},"#,
        r#"{"text":"a 5" nail"},{"id":2,"text":"t5"}"#,
    ];
    job.write("a.json", format!("[\n{}\n]\n", items.join("\n")));
    let rows = job.run("--input a.json --max-new-tokens 1").ends_with(BAD_RECORDS).rows();
    assert_eq!(json!(column(&rows, "/text")), json!([null, "t6", null, "t7", null, "t8", "t9", null]));
    assert!(rows[6]["generated_text"].is_string(), "a null key hides no other: {}", rows[6]);
    for (row, words) in [(0, ["line 2", "JSON"]), (4, ["line 5", "JSON"]), (7, ["line 9", "was not read"])] {
        assert_mentions(rows[row]["error"].as_str().unwrap(), &words);
    }
}
