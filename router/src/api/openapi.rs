//! The OpenAPI document. Each handler describes itself, and what they have in common is added here.

use std::sync::Arc;

use axum::{Extension, Json};
use serde_json::{Value, json};
use utoipa::{OpenApi, ToSchema};

use super::errors::Api;
use super::{anthropic, kserve, openai, tgi};
use crate::http::KEY_HEADER;

/// The errors of every route that takes a body.
const ERRORS: &[(u16, &str)] = &[
    (400, "The body is not a JSON object, or a field is wrong, too long or not supported"),
    (401, "The API key is missing or wrong"),
    (403, "A browser called from an origin, or by a name, that is not allowed"),
    (408, "The body took longer than --read-timeout to arrive"),
    (413, "The body is larger than --payload-limit"),
    (415, "The body is compressed with something other than gzip or deflate"),
    (429, "The server has --max-concurrent-requests already. `Retry-After` says when to ask again"),
    (500, "The generation failed"),
    (503, "The server stopped before the reply was complete"),
];
const TGI_ERRORS: &[(u16, &str)] = &[
    (400, "The body is not a JSON object"),
    (422, "A field is wrong, too long or not supported"),
    (424, "The generation failed"),
    (500, "The generation broke off"),
];
const KSERVE_ERRORS: &[(u16, &str)] = &[(404, "The server has another model, or another version")];

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Penstock",
        description = "Text generation, classification and embeddings over TGI's, OpenAI's, Anthropic's, SageMaker's and \
                       KServe's APIs. Unknown fields are ignored, and null means absent. The schema of an event stream \
                       is that of each event."
    ),
    components(schemas(tgi::ErrorBody, openai::ErrorBody, anthropic::ErrorBody, kserve::ErrorBody))
)]
struct Common;

pub(super) fn document(paths: utoipa::openapi::OpenApi, has_key: bool) -> Arc<Value> {
    let mut document = json!(Common::openapi().merge_from(paths));
    document["components"]["securitySchemes"] = json!({
        "bearer": {"type": "http", "scheme": "bearer"},
        "api_key": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
    });
    let mut ways = vec![json!({"bearer": []}), json!({"api_key": []})];
    // An empty requirement makes the others optional.
    ways.extend((!has_key).then(|| json!({})));
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        let Some(post) = methods.get_mut("post") else { continue };
        post["security"] = json!(ways);
        add_errors(&mut post["responses"], path);
    }
    Arc::new(document)
}

fn add_errors(responses: &mut Value, path: &str) {
    let (name, own) = match Api::of(path) {
        Api::Anthropic => (anthropic::ErrorBody::name(), &[][..]),
        Api::OpenAi => (openai::ErrorBody::name(), &[][..]),
        Api::Kserve => (kserve::ErrorBody::name(), KSERVE_ERRORS),
        Api::Tgi => (tgi::ErrorBody::name(), TGI_ERRORS),
    };
    let error = json!({"$ref": format!("#/components/schemas/{name}")});
    for (status, description) in ERRORS.iter().chain(own) {
        responses[status.to_string()] =
            json!({"description": description, "content": {"application/json": {"schema": error}}});
    }
    responses.as_object_mut().into_iter().for_each(|responses| responses.sort_keys());
    if let Some(schema) = responses.pointer_mut("/200/content/text~1event-stream/schema") {
        *schema = event(schema, &error, path.ends_with("/completions"));
    }
}

/// A handler gives the schema of an event's data. OpenAPI's tools want the event around it, whose data is a string.
fn event(data: &Value, error: &Value, ends_with_done: bool) -> Value {
    let json =
        json!({"type": "string", "contentMediaType": "application/json", "contentSchema": {"anyOf": [data, error]}});
    let data = if ends_with_done { json!({"anyOf": [json, {"enum": ["[DONE]"]}]}) } else { json };
    json!({"type": "object", "required": ["data"], "properties": {"event": {"type": "string"}, "data": data}})
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", tag = "Server", responses(
    (status = 200, description = "OpenAPI 3.1", body = Object),
))]
pub(super) async fn openapi(Extension(document): Extension<Arc<Value>>) -> Json<Arc<Value>> {
    Json(document)
}

/// This document, where TGI has it.
#[utoipa::path(get, path = "/api-doc/openapi.json", tag = "Server", responses(
    (status = 200, description = "OpenAPI 3.1", body = Object),
))]
pub(super) async fn tgi_openapi(document: Extension<Arc<Value>>) -> Json<Arc<Value>> {
    openapi(document).await
}
