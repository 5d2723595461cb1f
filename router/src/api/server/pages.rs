//! What a browser sees: the page for trying the model, and the API's reference. Their files are in `router/pages`.

use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, VARY, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};

use crate::api::routing::{ModelQuery, Models};
use crate::error::{Error, Rejection};
use crate::http::accepted;

/// The content security policy allows nothing from another origin and nothing inline but the images that the user
/// attaches, and no string is ever parsed as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; \
                      require-trusted-types-for 'script'";
const HTML: &str = "text/html; charset=utf-8";

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../pages/", $name)))),*] };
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
            "attachments.js",
            "docs.js",
            "dom.js",
            "errors.js",
            "markdown.js",
            "microphone.js",
            "page.js",
            "picker.js",
            "reply.js",
            "settings.js",
            "storage.js",
            "tokens.js",
            "turns.js",
            "views.js"
        ],
    ),
    ("text/javascript; charset=utf-8", embed!["vendor/markdown-it.js"]),
];

/// The page for trying the model. To a client that does not ask for `text/html`, it is `/health`.
#[utoipa::path(get, path = "/", responses(
    (status = 200, description = "The page, or no text", content((String = "text/html"), (String = "text/plain"))),
    (status = 503, description = "Restarting or stopping", body = super::health::Unready),
))]
pub(crate) async fn home(models: Models, headers: HeaderMap) -> Response {
    // `*/*` does not count, since probes send it.
    let asks_for_html = accepted(&headers).any(|(range, _)| range.essence_str() == "text/html");
    let reply = match (asks_for_html, models.registry().unready_reason()) {
        (true, _) => file(HTML, include_str!("../../../pages/index.html")),
        (false, None) => "".into_response(),
        (false, Some(_)) => super::health::health(models, ModelQuery { model: None }).await.into_response(),
    };
    ([(VARY, "accept")], reply).into_response()
}

/// This document as a page.
#[utoipa::path(get, path = "/docs", responses(
    (status = 200, description = "The page", body = String, content_type = "text/html"),
))]
pub(crate) async fn docs() -> Response {
    file(HTML, include_str!("../../../pages/docs.html"))
}

/// The pages' scripts, styles and icon.
#[utoipa::path(get, path = "/assets/{name}", params(("name" = String, Path, example = "page.js")), responses(
    (status = 200, description = "The file", content(
        (String = "text/javascript"), (String = "text/css"), (String = "image/svg+xml"),
    )),
    (status = 404, description = "The pages have no such file"),
))]
pub(crate) async fn asset(uri: Uri) -> Result<Response, Error> {
    let name = uri.path().trim_start_matches("/assets/");
    let found = ASSETS.iter().find_map(|(kind, files)| Some(file(kind, files.iter().find(|it| it.0 == name)?.1)));
    found.ok_or_else(|| Rejection::NotFound.because(format!("the pages have no file {name:.200}")))
}

/// The files are never cached, so that one release's page cannot meet another's scripts.
fn file(kind: &'static str, contents: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, contents).into_response()
}
