//! A batch transform's calls: large, many at once, and never refused for a record's sake.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{generated, invoke, lines, serve};
use crate::support::{Server, Tiny, assert_mentions, at_once, column, eventually};

const JSON: &str = "application/json";
const LINES: &str = "application/jsonlines";

fn records(count: usize, parameters: &Value) -> String {
    let record = |index| json!({"inputs": format!("t{}", 4 + index % 30), "parameters": parameters}).to_string() + "\n";
    (0..count).map(record).collect()
}

#[test]
fn the_records_of_a_job_wait_for_room_and_their_faults_fail_no_call() {
    let tiny = Tiny::new("t5");
    let launch = tiny.launch().env("SAGEMAKER_BATCH", "true").env("SAGEMAKER_MAX_PAYLOAD_IN_MB", "3");
    let server = launch.flags("--max-concurrent-requests 4").start();
    let parameters = json!({"max_new_tokens": 3});
    let expected: Vec<_> = (0..40).map(|index| generated(&server, &format!("t{}", 4 + index % 30), 3)).collect();
    let counts = [40, 40, 1, 1, 1, 1, 1, 1];
    for (count, reply) in
        counts.iter().zip(at_once(&counts, |&count| invoke(&server, JSON, JSON, records(count, &parameters))))
    {
        assert_eq!(column(&lines(reply), "/0/generated_text"), expected[..*count]);
    }
    let rivals = records(8, &json!({"max_new_tokens": 3, "do_sample": true, "best_of": 4}));
    assert!(lines(invoke(&server, LINES, LINES, rivals)).iter().all(|line| line[0]["generated_text"].is_string()));

    assert_mentions(&lines(invoke(&server, JSON, JSON, r#"{"Title": "t5"}"#))[0].to_string(), &["error", "Title"]);
    assert_mentions(&lines(invoke(&server, JSON, JSON, "{t5"))[0].to_string(), &["error", "JSON"]);
    assert_eq!(invoke(&server, JSON, JSON, "\r\n"), (200, String::new()));
    let padded = |bytes| records(1, &parameters) + &" ".repeat(bytes);
    assert_eq!(column(&lines(invoke(&server, LINES, LINES, padded(3_000_000))), "/0/generated_text"), expected[..1]);

    let advice = json!({"MaxConcurrentTransforms": 4, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": 3});
    assert_eq!(server.get("/execution-parameters").json::<Value>().unwrap(), advice);
}

#[test]
fn a_large_call_leaves_room_for_others_and_fails_whole_when_the_server_stops() {
    let tiny = Tiny::new("t5");
    let server = serve(tiny.folder()).flags("--max-concurrent-requests 8 --graceful-termination-timeout 0").start();
    let large = records(50_000, &json!({"max_new_tokens": 30, "ignore_eos": true}));
    let alone = generated(&server, "t5", 3);
    std::thread::scope(|scope| {
        let calls = [(); 2].map(|()| scope.spawn(|| invoke(&server, LINES, LINES, large.clone())));
        eventually("the records are running", || server.metric("tgi_request_success") > 20.0);
        assert_eq!(at_once(&[(); 4], |()| generated(&server, "t5", 3)), [&alone[..]; 4]);
        assert_eq!(lines(invoke(&server, LINES, LINES, records(10, &json!({"max_new_tokens": 1})))).len(), 10);
        Server::signal(server.pid(), Signal::TERM);
        // Error lines in a 200 would pass for the job's result.
        assert_eq!(calls.map(|call| call.join().unwrap().0), [503; 2]);
    });
}

#[test]
fn a_reply_that_is_too_long_to_hold_arrives_whole() {
    let tiny = Tiny::new("t5");
    let server = serve(tiny.folder()).env("SAGEMAKER_BATCH_STRATEGY", "MULTI_RECORD").start();
    // Each error lists the record's keys.
    let record = Value::from_iter((0..12).map(|index| (format!("{index:040}"), 0)));
    let reply = server.post("/invocations", &json!(vec![record; 19_000]));
    assert_eq!(reply.content_length(), None);
    assert_eq!(reply.json::<Vec<Value>>().unwrap().len(), 19_000);

    let advice = json!({"MaxConcurrentTransforms": 1, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 6});
    assert_eq!(server.get("/execution-parameters").json::<Value>().unwrap(), advice);
}
