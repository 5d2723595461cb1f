//! Which bytes of a request's body are images, and so do not count against the limit on text.
//!
//! Only the places where an API reads an image count. The same data anywhere else would be tokenized.

use serde_json::Value;

use crate::images::markdown_images;

pub(super) fn image_bytes(body: &Value) -> usize {
    let in_text = markdown_images(body["inputs"].as_str().unwrap_or_default()).map(|(_, url)| url.len());
    in_text.sum::<usize>() + in_parts(body)
}

/// The images that no model tokenizes. One that reads only text would tokenize those in Markdown.
pub(super) fn in_parts(body: &Value) -> usize {
    in_messages(&body["messages"]) + in_messages(&body["input"])
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The `messages` may also be items of the Responses API.
pub(super) fn in_messages(messages: &Value) -> usize {
    let parts = items(messages).flat_map(|message| items(&message["content"]).chain(items(&message["output"])));
    let with_results = parts.flat_map(|part| items(&part["content"]).chain([part]));
    let data = with_results.filter_map(|part| match part["type"].as_str()? {
        "image_url" | "input_image" => part["image_url"].as_str().or(part["image_url"]["url"].as_str()),
        "image" => part["source"]["data"].as_str(),
        _ => None,
    });
    data.map(str::len).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn data_counts_only_where_it_is_read_as_an_image() {
        let url = "data:;base64,AAAA";
        let (part, block) = (json!({"type": "image_url", "image_url": {"url": url}}), json!({"data": url}));
        let result = json!({"type": "tool_result", "content": [{"type": "image", "source": block}]});
        let output = json!({"output": [{"type": "input_image", "image_url": url}]});
        let inputs = format!("![]({url}) ![](a.png) {url}");
        let body = json!({"messages": [{"content": [part, result]}], "input": [output], "inputs": inputs});
        assert_eq!(image_bytes(&body), 4 * url.len());

        let text = json!({"type": "text", "text": url, "image_url": url});
        let call = json!({"type": "tool_use", "input": {"content": [part]}});
        let body = json!({"messages": [{"content": [text, call]}, {"content": url}], "tools": [part], "input": url});
        assert_eq!(image_bytes(&body), 0);
    }
}
