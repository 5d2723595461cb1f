//! The API key, browsers' origins, and the document that lists the routes.

use std::collections::BTreeSet;

use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::support::{Tiny, assert_mentions};

#[test]
fn a_key_in_either_header_opens_every_documented_route_that_takes_a_body() {
    let tiny = Tiny::new("llama");
    tiny.write("chat_template.jinja", "{{ messages[0].content }}");
    let server = tiny.launch().env("API_KEY", "sesame").start();
    let document: Value = server.get("/openapi.json").json().unwrap();
    let body =
        json!({"inputs": "t5", "prompt": "t5", "text_input": "t5", "messages": [{"role": "user", "content": "t5"}]});
    let tensors = json!({"inputs": [{"name": "text_input", "shape": [1], "datatype": "BYTES", "data": ["t5"]}]});
    for (route, methods) in document["paths"].as_object().unwrap().iter().filter(|(_, it)| it["post"].is_object()) {
        assert_eq!(methods["post"]["security"], json!([{"bearer": []}, {"api_key": []}]));
        let route = &route.replace("{name}", "ensemble");
        let body = match route {
            _ if route.starts_with("/v1/responses") => &json!({"input": "t5"}),
            _ if route.ends_with("/infer") => &tensors,
            _ => &body,
        };
        let status = |(bearer, key): (&str, &str)| {
            let request = server.request(route).bearer_auth(bearer).header("x-api-key", key);
            request.json(body).send().unwrap().status().as_u16()
        };
        assert_eq!(server.post(route, body).status(), 401, "{route}");
        let tries = [("SESAME", "sesam"), ("", "sesame0"), ("sesame", "other"), ("other", "sesame")];
        // Those are for another kind of model, or for none.
        let opened = if methods["post"]["tags"][0] == "Encoders" || route.ends_with("/unload") { 400 } else { 200 };
        assert_eq!(tries.map(status), [401, 401, opened, opened], "{route}");
    }
    for (route, _) in document["paths"].as_object().unwrap().iter().filter(|(_, it)| it["get"].is_object()) {
        let is_known = route.starts_with("/v2") || !route.contains('{');
        assert!(!is_known || server.get(&route.replace("{name}", "ensemble")).status() == 200, "{route}");
    }
    assert_eq!(server.post("/v1/messages", &body).json::<Value>().unwrap()["error"]["type"], "authentication_error");
    assert!(!(server.get("/info").text().unwrap() + &server.start_log).contains("sesame"));

    assert_eq!(server.get("/api-doc/openapi.json").json::<Value>().unwrap(), document);
    let operations = document["paths"].as_object().unwrap().values().flat_map(|it| it.as_object().unwrap().values());
    let ids: Vec<_> = operations.map(|operation| operation["operationId"].as_str().unwrap()).collect();
    assert_eq!(BTreeSet::from_iter(&ids).len(), ids.len(), "{ids:?}");
    // Of two types with one name, the document would have only one's fields.
    assert_mentions(&document.to_string(), &["top_n_tokens", "guided_regex", "stop_sequences", "max_output_tokens"]);
    for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "the document lacks {pointer}");
    }
}

#[test]
fn a_browser_may_call_from_a_listed_origin_and_read_a_refusal() {
    const PAGE: &str = "https://app.example";
    let tiny = Tiny::new("llama");
    let server = tiny.launch().env("API_KEY", "sesame").flags(&format!("--cors-allow-origin {PAGE}/")).start();
    let header = |reply: &Response, name: &str| {
        reply.headers().get(format!("access-control-{name}")).map_or("", |it| it.to_str().unwrap()).to_owned()
    };
    let preflight = |origin: &str| {
        let request = server.preflight("/v1/messages").header("origin", origin);
        let asks = [("method", "POST"), ("headers", "authorization,x-api-key"), ("private-network", "true")];
        let asking =
            asks.iter().fold(request, |it, (name, value)| it.header(format!("access-control-request-{name}"), *value));
        asking.send().unwrap()
    };
    let allowed = preflight(PAGE);
    assert_eq!(allowed.status(), 200);
    assert_eq!(
        ["allow-origin", "allow-headers", "allow-private-network"].map(|name| header(&allowed, name)),
        [PAGE, "authorization,x-api-key", "true"]
    );
    assert_eq!(header(&preflight("https://other.example"), "allow-origin"), "");

    let refused = server.request("/generate").header("origin", PAGE).send().unwrap();
    assert_eq!(refused.status(), 401);
    assert_eq!(["allow-origin", "expose-headers"].map(|name| header(&refused, name)), [PAGE, "*"]);
}
