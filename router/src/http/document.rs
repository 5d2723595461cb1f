//! The OpenAPI document. Each handler describes itself; what they have in common is here.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::{Extension, Json};
use serde_json::{Value, json};
use utoipa::openapi::{Content, Ref, RefOr, Response, ResponseBuilder};
use utoipa::{OpenApi, ToSchema};

use super::access::KEY_HEADER;
use super::{Access, Api};
use crate::{encoding, kserve, sagemaker};

/// This document.
#[utoipa::path(get, path = "/openapi.json", tag = "Server", responses(
    (status = 200, description = "OpenAPI 3.1", body = Object),
))]
pub(super) async fn openapi(Extension(access): Extension<Arc<Access>>) -> Json<Value> {
    let parts = [encoding::Api::openapi(), sagemaker::Api::openapi(), kserve::Api::openapi()];
    let mut document = json!(parts.into_iter().fold(Api::openapi(), |whole, part| whole.merge_from(part)));
    document["components"]["securitySchemes"] = json!({
        "bearer": {"type": "http", "scheme": "bearer"},
        "api_key": {"type": "apiKey", "in": "header", "name": KEY_HEADER},
    });
    let mut ways = vec![json!({"bearer": []}), json!({"api_key": []})];
    // An empty requirement makes the others optional.
    ways.extend(access.api_key.is_none().then(|| json!({})));
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        let Some(post) = methods.get_mut("post") else { continue };
        post["security"] = json!(ways);
        let error = post["responses"]["500"]["content"]["application/json"]["schema"].clone();
        if let Some(schema) = post.pointer_mut("/responses/200/content/text~1event-stream/schema") {
            *schema = event(schema, &error, path.ends_with("/completions"));
        }
    }
    Json(document)
}

/// A handler gives the schema of an event's data. OpenAPI's tools want the event around it, whose data is a string.
fn event(data: &Value, error: &Value, ends_with_done: bool) -> Value {
    let json =
        json!({"type": "string", "contentMediaType": "application/json", "contentSchema": {"anyOf": [data, error]}});
    let data = if ends_with_done { json!({"anyOf": [json, {"enum": ["[DONE]"]}]}) } else { json };
    json!({"type": "object", "required": ["data"], "properties": {"event": {"type": "string"}, "data": data}})
}

/// This document, where TGI has it.
#[utoipa::path(get, path = "/api-doc/openapi.json", tag = "Server", responses(
    (status = 200, description = "OpenAPI 3.1", body = Object),
))]
pub(super) async fn tgi_openapi(access: Extension<Arc<Access>>) -> Json<Value> {
    openapi(access).await
}

/// The errors of a route that takes a body, in the shape `Shape`: those of every dialect, then its `own`.
pub(crate) fn refusals<Shape: ToSchema>(own: &[(u16, &str)]) -> BTreeMap<String, RefOr<Response>> {
    let common = [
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
    let response = |&(status, description): &(u16, &str)| {
        let content = Content::new(Some(Ref::from_schema_name(Shape::name())));
        let response = ResponseBuilder::new().description(description).content("application/json", content);
        (status.to_string(), response.build().into())
    };
    common.iter().chain(own).map(response).collect()
}
