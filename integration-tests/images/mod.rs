//! Images on their way from a client to the scheduler. The model is a tiny Qwen3-VL with a token for each 8 x 8 pixels.

mod fetching;
mod limits;
mod routes;

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::{ImageFormat, RgbImage};
use serde_json::{Value, json};

use crate::support::{Server, Tiny, assert_mentions, with};

const CHAT: &str = "/v1/chat/completions";
/// It shows an image in a message of any role.
const TEMPLATE: &str = "{% for m in messages %}{{ {'system': 't4', 'user': 't5', 'assistant': 't6', 'tool': 't7'}[m.role] }} \
    {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
    {{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %} \
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call> {% endfor %}{% endfor %}t6";

pub fn seeing() -> Tiny {
    let tiny = crate::vision::tiny("qwen3-vl");
    tiny.write("chat_template.jinja", TEMPLATE);
    tiny
}

pub fn png(seed: u32, width: u32, height: u32) -> Vec<u8> {
    let pixel = |x: u32, y: u32| [x * seed + 40 * seed, 7 * y + x * y / seed, 90 * seed].map(|it| it as u8).into();
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_fn(width, height, pixel).write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// Its media type is wrong, as clients' often are.
pub fn data(file: &[u8]) -> String {
    format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(file))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}})
}

fn asking(parts: &[Value]) -> Value {
    json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 6, "temperature": 0})
}

/// The prompt's length, the reply's text, and its logprobs, which any other pixel would change.
fn answer(server: &Server, body: &Value) -> (Value, Value, Value) {
    let mut reply = server.json(CHAT, &with(body, json!({"logprobs": true})));
    let mut choice = reply["choices"][0].take();
    (reply["usage"]["prompt_tokens"].take(), choice["message"]["content"].take(), choice["logprobs"].take())
}

fn prompt(server: &Server, body: &Value) -> String {
    server.json("/chat_tokenize", body)["templated_text"].as_str().unwrap().into()
}

/// What stands for an image of this many tokens.
fn written(tokens: usize) -> String {
    format!("<|vision_start|>{}<|vision_end|>", "<|image_pad|>".repeat(tokens))
}

#[track_caller]
fn assert_refused(server: &Server, route: &str, body: &Value, status: u16, words: &[&str]) {
    let reply = server.post(route, body);
    let (got, text) = (reply.status(), reply.text().unwrap());
    assert_eq!(got, status, "{text}");
    assert_mentions(&text, words);
}
