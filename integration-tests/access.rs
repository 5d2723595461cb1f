//! The API key, browsers' origins, and the document that lists the routes.

use std::collections::BTreeSet;

use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::support::{Server, Tiny, assert_mentions};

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
            _ if route == "/detokenize" => &json!({"tokens": [5]}),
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
        let is_for_others = matches!(methods["post"]["tags"][0].as_str(), Some("Encoders" | "Speech"));
        let opened = if is_for_others || route.ends_with("/unload") { 400 } else { 200 };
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

const CHROME: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0";

fn call(server: &Server, method: &str, route: &str, headers: &[(&str, &str)]) -> Response {
    let request = headers.iter().fold(server.request(route), |request, &(name, value)| request.header(name, value));
    let request = if method == "POST" { request.body(r#"{"inputs": "t5"}"#) } else { request };
    let (client, request) = request.build_split();
    let mut request = request.unwrap();
    *request.method_mut() = method.parse().unwrap();
    client.execute(request).unwrap()
}

#[test]
fn without_a_key_only_local_and_listed_origins_may_call() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().env("CORS_ALLOW_ORIGIN", "https://App.example:443/, moz-extension://*").start();
    let local =
        ["http://localhost:5173", "http://[::1]:8000", "http://tauri.localhost", "app://obsidian.md", "file://"];
    for origin in local.into_iter().chain([&*server.url(""), "https://app.example", "moz-extension://0f3a"]) {
        let reply = call(&server, "POST", "/tokenize", &[("origin", origin)]);
        assert_eq!(reply.status(), 200, "{origin}");
        assert_eq!(reply.headers()["access-control-allow-origin"], origin);
    }
    for origin in [
        "null",
        "https://other.example",
        "http://app.example",
        "https://app.example.other.example",
        "http://localhost.other.example",
        "http://127.0.0.1.other.example",
        "http://192.0.2.7",
        "chrome-extension://abc",
    ] {
        for (method, route) in [("POST", "/tokenize"), ("OPTIONS", "/tokenize"), ("GET", "/info")] {
            let reply = call(&server, method, route, &[("origin", origin)]);
            assert_eq!(reply.status(), 403, "{method} from {origin}");
            assert!(!reply.headers().contains_key("access-control-allow-origin"));
            assert_mentions(&reply.text().unwrap(), &[&format!("--cors-allow-origin {origin}")]);
        }
    }
    let refusal = |route| call(&server, "POST", route, &[("origin", "null")]).json::<Value>().unwrap();
    assert!(refusal("/generate")["error_type"].is_string() && refusal("/v2/models/m/infer")["error"].is_string());
    assert_eq!(refusal("/v1/completions")["error"]["type"], "invalid_request_error");
    assert_eq!(refusal("/v1/messages")["error"]["type"], "permission_error");
    assert_eq!(server.metric("tgi_request_count"), 0.0);

    // Its own page, behind a proxy that passes `Host` on and behind one that replaces it.
    for proxied in [
        [("origin", "http://192.0.2.7:8080"), ("host", "192.0.2.7:8080")],
        [("origin", "https://llm.example"), ("sec-fetch-site", "same-origin")],
    ] {
        assert_eq!(call(&server, "POST", "/tokenize", &proxied).status(), 200, "{proxied:?}");
    }
}

#[test]
fn on_loopback_a_browser_may_use_only_the_names_that_are_known() {
    let tiny = Tiny::new("llama");
    let server = tiny.launch().flags("--allow-host LLM.example --cors-allow-origin https://app.example").start();
    let info = |server: &Server, host, header| call(server, "GET", "/info", &[("host", host), header]);
    let browser = ("user-agent", CHROME);
    for sign in [browser, ("origin", "http://rebound.example:3000"), ("referer", "http://rebound.example:3000/")] {
        let reply = info(&server, "rebound.example:3000", sign);
        assert_eq!(reply.status(), 403, "{sign:?}");
        assert_mentions(&reply.text().unwrap(), &["`--allow-host rebound.example`"]);
    }
    for host in ["localhost:3000", "[::1]:3000", "192.0.2.7", "llm.example:8080", "app.example"] {
        assert_eq!(info(&server, host, browser).status(), 200, "{host}");
    }
    let powershell = ("user-agent", "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0; en-US) PowerShell/7.5.0");
    for program in [("user-agent", "curl/8.5.0"), ("sec-fetch-mode", "cors"), powershell] {
        assert_eq!(info(&server, "proxy.example", program).status(), 200, "{program:?}");
    }

    for (flags, status) in [
        ("--allow-host *", 200),
        ("--hostname 0.0.0.0", 200),
        ("--hostname 0.0.0.0 --allow-host localhost", 403),
        ("--api-key sesame", 403),
    ] {
        let server = tiny.launch().flags(flags).start();
        assert_eq!(info(&server, "llm.example", browser).status(), status, "{flags}");
        let foreign = call(&server, "GET", "/info", &[("origin", "https://other.example")]);
        assert_eq!(foreign.status(), if flags.contains("key") { 200 } else { 403 }, "{flags}");
    }
}
