use std::io::{Cursor, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use image::{GrayImage, ImageFormat};
use serde_json::json;

use super::{CHAT, answer, asking, assert_refused, data, image, png, seeing, text};
use crate::several_models::{entry, serve};
use crate::support::{Tiny, with};

/// A PNG file of this many bytes.
fn padded(bytes: usize) -> String {
    let mut file = png(1, 16, 16);
    file.resize(bytes, 0);
    data(&file)
}

#[test]
fn a_bad_image_is_refused_with_its_field_and_its_cause() {
    let (tiny, file) = (seeing(), png(1, 64, 64));
    let server = tiny.launch().flags("--max-images 4 --max-image-bytes 50000 --max-image-pixels 4096").start();
    tiny.write("photo.png", &file);
    let (path, cut) = (tiny.path("photo.png").display().to_string(), data(&file[..file.len() / 2]));
    for (url, words) in [
        (data(b"\0\0\0\x18ftypheic\0\0\0\0"), &["HEIC", "PNG, JPEG, WebP or GIF"][..]),
        (cut.clone(), &["cannot be decoded as PNG"]),
        (data(b""), &["empty"]),
        ("data:image/png;base64,?!".into(), &["not valid base64"]),
        ("data:image/png,abc".into(), &[";base64,"]),
        (format!("file://{path}"), &["opens no file"]),
        (path, &["opens no file"]),
        (padded(50_001), &["50000 bytes", "--max-image-bytes"]),
        (data(&png(1, 65, 64)), &["4096 pixels", "--max-image-pixels", "65 x 64"]),
    ] {
        let words = [&["`messages[0].content[1]`"], words].concat();
        assert_refused(&server, CHAT, &asking(&[text("t8"), image(&url)]), 400, &words);
    }
    let upload = json!({"type": "image", "source": {"type": "file", "file_id": "file_1"}});
    assert_refused(&server, "/v1/messages", &asking(&[upload]), 400, &["uploaded file"]);
    // These are refused for their count and their length, so none was decoded.
    assert_refused(&server, CHAT, &asking(&vec![image(&cut); 5]), 400, &["4 images", "--max-images"]);
    assert_refused(&server, CHAT, &asking(&vec![image(&cut); 4]), 400, &["266"]);
    assert_eq!(answer(&server, &asking(&[image(&padded(50_000))])).0, 8);
}

#[test]
fn images_have_a_size_limit_of_their_own_and_text_keeps_its_own() {
    let (tiny, large, words) = (seeing(), padded(30_000), "t8 ".repeat(4000));
    let server = tiny.launch().flags("--payload-limit 10000 --media-payload-limit 60000").start();
    let (chat, inputs) = (asking(&[image(&large)]), format!("![]({large})"));
    let wanted = answer(&server, &asking(&[image(&padded(1000))]));
    assert_eq!(answer(&server, &chat), wanted);
    server.generate(&inputs, json!({"max_new_tokens": 1}));

    let mut packed = GzEncoder::new(Vec::new(), Compression::none());
    packed.write_all(chat.to_string().as_bytes()).unwrap();
    let reply = server.request(CHAT).header("content-encoding", "gzip").body(packed.finish().unwrap()).send().unwrap();
    assert_eq!(reply.status(), 200);

    assert_refused(&server, CHAT, &asking(&[image(&large), image(&large)]), 413, &["60000", "--media-payload-limit"]);
    for body in [
        asking(&[text(&words)]),
        asking(&[image(&large), text(&words)]),
        asking(&[text(&large)]),
        with(&asking(&[]), json!({"chat_template_kwargs": {"content": [image(&large)]}})),
    ] {
        assert_refused(&server, CHAT, &body, 413, &["10000", "(--payload-limit)"]);
    }
    assert_refused(&server, "/v1/completions", &json!({"prompt": inputs}), 413, &["(--payload-limit)"]);
}

#[test]
fn markdown_images_count_as_text_for_a_text_model_beside_one_that_reads_images() {
    let (sees, reads, large) = (seeing(), Tiny::parrot(), padded(30_000));
    let server = serve(&[entry("sees", &sees, json!({})), entry("reads", &reads, json!({}))], "--payload-limit 10000");
    let body =
        |model: &str| json!({"model": model, "inputs": format!("![]({large})"), "parameters": {"max_new_tokens": 1}});
    for route in ["/generate", "/generate_stream", "/", "/tokenize"] {
        assert_eq!(server.post(route, &body("sees")).status(), 200);
        assert_refused(&server, route, &body("reads"), 413, &["10000", "(--payload-limit)"]);
    }
    let chat = with(&asking(&[image(&large)]), json!({"model": "reads"}));
    assert_refused(&server, CHAT, &chat, 400, &["reads only text"]);
}

#[test]
fn a_small_file_whose_pixels_would_pass_the_memory_budget_is_refused() {
    let (tiny, mut file) = (seeing(), Vec::new());
    GrayImage::new(2000, 2000).write_to(&mut Cursor::new(&mut file), ImageFormat::Png).unwrap();
    let server =
        tiny.launch().flags(r#"--max-router-memory 16777216 --mm-processor-kwargs {"max_pixels":4096}"#).start();
    assert_refused(&server, CHAT, &asking(&[image(&data(&file))]), 413, &["--max-router-memory"]);
    assert_eq!(answer(&server, &asking(&[image(&padded(file.len()))])).0, 8);
}
