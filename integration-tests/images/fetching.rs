//! Every URL here is of a server that the test itself runs on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{CHAT, answer, asking, assert_refused, data, image, png, seeing};
use crate::support::{Launch, Tiny};

struct Host {
    /// Its address and port.
    name: String,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Host {
    fn start() -> Self {
        let (listener, asked) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let host = Self { name: listener.local_addr().unwrap().to_string(), asked: asked.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let path = Vec::from_iter(lines).concat().split(' ').nth(1).unwrap_or_default().to_owned();
                asked.lock().unwrap().push(path.clone());
                std::thread::spawn(move || serve(stream, &path));
            }
        });
        host
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.name)
    }

    fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }
}

/// `/to/TARGET` redirects, and `/bytes/COUNT` is an image of that size that does not announce it.
fn serve(mut stream: TcpStream, path: &str) -> std::io::Result<()> {
    let (mut head, mut file) = (String::from("200 OK"), png(1, 24, 16));
    match path[1..].split_once('/').unwrap_or((&path[1..], "")) {
        ("to", target) => head = format!("302 Found\r\nLocation: {target}"),
        ("bytes", count) => file.resize(count.parse().unwrap(), 0),
        ("announced", _) => head += "\r\nContent-Length: 1000000000",
        ("photo" | "stalled", _) => {}
        _ => head = "404 Not Found".into(),
    }
    stream.write_all(&[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").into_bytes(), file].concat())?;
    if path == "/stalled" { stream.read_to_end(&mut Vec::new()).map(drop) } else { Ok(()) }
}

fn launch(tiny: &Tiny) -> Launch {
    tiny.launch().env("NO_PROXY", "*").env("no_proxy", "*")
}

#[test]
fn by_default_no_route_fetches_anything() {
    let (tiny, host) = (seeing(), Host::start());
    let (server, url, words) = (launch(&tiny).start(), host.url("/photo"), ["--allowed-media-domains", "data:"]);
    let block = asking(&[json!({"type": "image", "source": {"type": "url", "url": url}})]);
    let input = json!({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]});
    assert_refused(&server, CHAT, &asking(&[image(&url)]), 400, &words);
    assert_refused(&server, "/v1/messages/count_tokens", &block, 400, &words);
    assert_refused(&server, "/v1/responses", &input, 400, &words);
    assert_refused(&server, "/generate", &json!({"inputs": format!("![]({url})")}), 422, &words);
    assert_eq!(host.asked(), [""; 0]);
}

#[test]
fn only_a_listed_host_is_asked_even_after_a_redirect() {
    let (tiny, listed, other) = (seeing(), Host::start(), Host::start());
    let limits = "--max-media-redirects 2 --max-image-bytes 9000 --max-fetched-bytes 20000";
    let server = launch(&tiny).flags(&format!("--allowed-media-domains {} {limits}", listed.name)).start();
    let wanted = answer(&server, &asking(&[image(&data(&png(1, 24, 16)))]));
    for path in ["/photo", "/to//to//photo", "/bytes/9000"] {
        assert_eq!(answer(&server, &asking(&[image(&listed.url(path))])), wanted, "{path}");
    }
    assert_eq!(server.count(&asking(&[image(&listed.url("/photo"))])), 10);

    let unlisted = &["--allowed-media-domains does not list"][..];
    for (url, words) in [
        (other.url("/photo"), unlisted),
        (listed.url("/photo").replace("127.0.0.1", "localhost"), unlisted),
        (format!("http://{}@{}/photo", listed.name, other.name), unlisted),
        (listed.url(&format!("/to/{}", other.url("/photo"))), unlisted),
        (listed.url(&format!("/to/file://{}", tiny.path("config.json").display())), &["neither http nor https"]),
        (listed.url("/to//to//to//photo"), &["--max-media-redirects"]),
        (listed.url("/absent"), &["404"]),
        (listed.url("/bytes/9001"), &["--max-image-bytes"]),
        (listed.url("/announced"), &["--max-image-bytes"]),
    ] {
        assert_refused(&server, CHAT, &asking(&[image(&url)]), 400, words);
    }
    assert_refused(&server, CHAT, &asking(&vec![image(&listed.url("/bytes/9000")); 3]), 400, &["--max-fetched-bytes"]);
    let mixed = asking(&[image(&listed.url("/photo/beside")), image(&other.url("/photo"))]);
    assert_refused(&server, CHAT, &mixed, 400, &["`messages[0].content[1]`"]);
    assert!(other.asked().is_empty() && !listed.asked().contains(&"/photo/beside".into()));
}

#[test]
fn a_fetch_that_stalls_is_given_up_and_a_host_must_be_one() {
    let (tiny, host) = (seeing(), Host::start());
    let server = launch(&tiny).flags("--allowed-media-domains 127.0.0.1 --media-fetch-timeout 0.2").start();
    assert_refused(&server, CHAT, &asking(&[image(&host.url("/stalled"))]), 400, &["--media-fetch-timeout"]);
    for wrong in ["*", &host.url("")] {
        assert!(launch(&tiny).flags(&format!("--allowed-media-domains {wrong}")).refusal().contains("give one host"));
    }
}
