//! What a browser sees: the page for trying the model, and the API's reference. Their files are in `router/pages`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::{ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, VARY, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};

use crate::Service;
use crate::error::Error;

/// Nothing from another origin, nothing inline, and no string is ever parsed as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'";
const HTML: &str = "text/html; charset=utf-8";

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../pages/", $name)))),*] };
}

/// Each content type, with the names and contents of its files.
const ASSETS: &[(&str, &[(&str, &str)])] = &[
    ("image/svg+xml", embed!["icon.svg"]),
    ("text/css; charset=utf-8", embed!["base.css", "docs.css", "page.css", "reply.css"]),
    (
        "text/javascript; charset=utf-8",
        embed![
            "api.js",
            "arithmetic.js",
            "docs.js",
            "dom.js",
            "markdown.js",
            "page.js",
            "reply.js",
            "tokens.js",
            "views.js"
        ],
    ),
    ("text/javascript; charset=utf-8", embed!["vendor/markdown-it.js"]),
];

/// The page for trying the model. To a client that does not ask for `text/html`, it is `/health`.
#[utoipa::path(get, path = "/", responses(
    (status = 200, description = "The page, or no text", content((String = "text/html"), (String = "text/plain"))),
    (status = 503, description = "Restarting or stopping", body = super::status::Unready),
))]
pub(super) async fn home(service: State<Arc<Service>>, headers: HeaderMap) -> Response {
    let mut ranges =
        headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok()).flat_map(|it| it.split(','));
    let reply = match (ranges.any(asks_for_html), service.engine.unready_reason()) {
        (true, _) => file(HTML, include_str!("../../pages/index.html")),
        (false, None) => "".into_response(),
        (false, Some(_)) => super::status::health(service).await,
    };
    ([(VARY, "accept")], reply).into_response()
}

/// `*/*` does not count, since probes send it.
fn asks_for_html(range: &str) -> bool {
    let mut parts = range.split(';').map(str::trim);
    parts.next().is_some_and(|kind| kind.eq_ignore_ascii_case("text/html"))
        && !parts.any(|part| part.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0)))
}

/// This document as a page.
#[utoipa::path(get, path = "/docs", responses(
    (status = 200, description = "The page", body = String, content_type = "text/html"),
))]
pub(super) async fn docs() -> Response {
    file(HTML, include_str!("../../pages/docs.html"))
}

/// The pages' scripts, styles and icon.
#[utoipa::path(get, path = "/assets/{name}", params(("name" = String, Path, example = "page.js")), responses(
    (status = 200, description = "The file", content(
        (String = "text/javascript"), (String = "text/css"), (String = "image/svg+xml"),
    )),
    (status = 404, description = "The pages have no such file"),
))]
pub(super) async fn asset(uri: Uri) -> Response {
    let name = uri.path().trim_start_matches("/assets/");
    let found = ASSETS.iter().find_map(|(kind, files)| Some(file(kind, files.iter().find(|it| it.0 == name)?.1)));
    found.unwrap_or_else(|| {
        let reason = format!("the pages have no file {name:.200}");
        super::refuse(uri.path(), Error::Unreadable { status: StatusCode::NOT_FOUND, reason })
    })
}

/// Never cached, so that one release's page cannot meet another's scripts.
fn file(kind: &'static str, contents: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, contents).into_response()
}
