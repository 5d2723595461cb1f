//! The pages' routes. What the pages do is tested in a browser, by `browser/run`.

use crate::support::{Launch, assert_mentions};

#[test]
fn a_browser_gets_the_page_and_a_probe_gets_no_body() {
    let server = Launch::new("t5-small").flags("--api-key sesame").start();
    let home = |accept: &str| {
        let (client, request) = server.request("/").header("accept", accept).build_split();
        let mut request = request.unwrap();
        *request.method_mut() = reqwest::Method::GET;
        let reply = client.execute(request).unwrap();
        assert_eq!(reply.status(), 200);
        assert!(reply.headers().get_all("vary").iter().any(|name| name == "accept"));
        reply
    };
    for probe in ["*/*", "application/json", "text/html;q=0, */*"] {
        assert_eq!(home(probe).text().unwrap(), "");
    }
    for page in [home("application/xml;q=0.9, text/html"), server.get("/docs")] {
        assert_mentions(page.headers()["content-security-policy"].to_str().unwrap(), &["default-src 'none'"]);
        assert!(page.text().unwrap().starts_with("<!doctype html>"));
    }

    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../router/pages")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        let expected = if name.ends_with(".html") || name == "vendor" { 404 } else { 200 };
        assert_eq!(server.get(&format!("/assets/{name}")).status(), expected, "{name}");
    }
    assert_eq!(server.get("/assets/vendor/markdown-it.js").status(), 200);
}
