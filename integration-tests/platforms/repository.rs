//! What the `/v2` routes tell of the server and its model.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::copy;
use crate::support::{Launch, MockHub, Server, Tiny, assert_mentions, column, eventually, list};

fn index(server: &Server) -> Value {
    server.request("/v2/repository/index").send().unwrap().json().unwrap()
}

#[test]
fn a_hub_model_is_known_by_its_id_with_or_without_its_owner() {
    let (tiny, hub) = (Tiny::new("t5"), MockHub::start());
    hub.push("owner/config", "main", tiny.folder());
    let server = hub.launch("owner/config").start();
    assert_eq!(index(&server), json!([{"name": "owner/config", "version": "1", "state": "READY", "reason": ""}]));
    let get = |route: &str| server.get(route).json::<Value>().unwrap();
    for name in ["owner/config", "owner%2Fconfig", "config", "owner/config/versions/1"] {
        assert_eq!(get(&format!("/v2/models/{name}/ready"))["ready"], true);
        assert_eq!(
            get(&format!("/v2/models/{name}"))["inputs"][0],
            json!({"name": "text_input", "datatype": "BYTES", "shape": [-1]})
        );
        assert_eq!(get(&format!("/v2/models/{name}/config"))["output"][0]["data_type"], "TYPE_STRING");
    }
    for (route, status, word) in [
        ("other/ready", 404, "`other`"),
        ("other", 404, "`owner/config`"),
        ("config/versions/2/config", 404, "version 2"),
        ("config/stats", 404, "no route"),
        ("config/infer", 405, "no route"),
        ("%FF/ready", 404, "owner/config"),
    ] {
        let reply = server.get(&format!("/v2/models/{route}"));
        assert_eq!(reply.status(), status, "{route}");
        assert_mentions(reply.json::<Value>().unwrap()["error"].as_str().unwrap(), &[word]);
    }
    let manage = |route: &str, body: Value| server.post(&format!("/v2/repository/models/{route}"), &body);
    assert_eq!(manage("owner/config/load", json!({})).status(), 200);
    for (route, body) in [
        ("other/load", json!({})),
        ("config/unload", json!({})),
        ("config/load", json!({"parameters": {"config": "{}"}})),
    ] {
        assert_mentions(&manage(route, body).text().unwrap(), &["error", "when it starts"]);
    }
}

#[test]
fn a_repository_serves_its_newest_version_and_says_why_a_model_is_not_ready() {
    let (tiny, root) = (Tiny::new("t5"), tempfile::tempdir().unwrap());
    let launch = || Launch::bare().env("MODEL_REPOSITORY", root.path());
    assert_mentions(&launch().refusal(), &["NAME/VERSION"]);
    for folder in ["writer/9", "reader/1"] {
        std::fs::create_dir_all(root.path().join(folder)).unwrap();
    }
    copy(&tiny, &root.path().join("writer/10/checkpoint"));
    assert_mentions(&launch().refusal(), &["reader, writer", "--model-name"]);
    assert_mentions(&launch().flags("--model-name reader").refusal(), &["reader/1 has no config.json"]);

    let server = launch().flags("--model-name writer --drain-delay 60").start();
    let models = index(&server);
    assert_eq!(models[0], json!({"name": "writer", "version": "10", "state": "READY", "reason": ""}));
    assert_mentions(&models[1].to_string(), &["UNAVAILABLE", "--model-name reader"]);
    assert_eq!(column(list(&server.json("/v2/repository/index", &json!({"ready": true}))), "/name"), ["writer"]);

    for (name, status) in [("reader", 404), ("writer/versions/9", 404), ("writer/versions/10", 200), ("x", 200)] {
        for route in ["generate", "generate_stream"] {
            let reply =
                server.post(&format!("/v2/models/{name}/{route}"), &json!({"text_input": "t5", "max_tokens": 1}));
            assert_eq!(reply.status(), status, "{name}/{route}");
        }
    }

    Server::signal(server.pid(), Signal::TERM);
    eventually("it is stopping", || server.get("/v2/health/ready").status() == 400);
    assert_eq!(["/v2/health/live", "/v2/models/writer/ready"].map(|route| server.get(route).status()), [200, 400]);
    assert_mentions(&index(&server)[0].to_string(), &["UNAVAILABLE", "stopping"]);
}

#[test]
fn a_null_config_field_is_absent_and_one_that_is_needed_is_named() {
    let (tiny, root) = (Tiny::new("t5"), tempfile::tempdir().unwrap());
    let folder = root.path().join("writer/3");
    tiny.set("config.json", json!({"layer_norm_epsilon": null, "n_positions": null, "task_specific_params": null}));
    copy(&tiny, &folder);
    let server = Launch::new(&folder).start();
    assert_eq!(index(&server), json!([{"name": "writer", "version": "3", "state": "READY", "reason": ""}]));
    tiny.assert_served_by(&server);
    drop(server);

    tiny.set("config.json", json!({"decoder_start_token_id": null}));
    tiny.set("generation_config.json", json!({"decoder_start_token_id": null}));
    copy(&tiny, &folder);
    let refusal = Launch::bare().env("MODEL_REPOSITORY", root.path()).refusal();
    assert_mentions(&refusal, &["config.json", "`decoder_start_token_id`", "Add the id"]);
}
