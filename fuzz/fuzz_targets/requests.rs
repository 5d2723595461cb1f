//! Sends a request through the real routes to a real shard. Whatever it holds, it is answered or refused: it never
//! makes the server fail. The input is a path, a line for each header, an empty line and the body.

#![no_main]

mod tiny {
    pub mod server;
    pub mod tokenizers;
}

use std::sync::LazyLock;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tower::ServiceExt;

static SERVER: LazyLock<(Runtime, Router)> = LazyLock::new(|| {
    // llguidance panics on some schemas, and catches that itself. libFuzzer's hook would not let it.
    let abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() != Some("grammar") {
            abort(panic);
        }
    }));
    (Builder::new_current_thread().enable_time().build().expect("a runtime"), tiny::server::start())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (Some(request), (runtime, routes)) = (request(input), &*SERVER) else { return };
    runtime.block_on(async {
        let Ok(reply) = routes.clone().oneshot(request).await;
        let (status, body) =
            (reply.status(), to_bytes(reply.into_body(), usize::MAX).await.expect("the body ends well"));
        // 501 is how KServe's protocol refuses.
        assert!(!status.is_server_error() || status == 501, "{status}: {body:?}");
        if !status.is_success() {
            let refusal: Value = serde_json::from_slice(&body).expect("a refusal is JSON");
            assert!(!refusal["error"].is_null(), "{status} gives no reason: {refusal}");
        }
    });
});

fn request(input: &[u8]) -> Option<Request<Body>> {
    let end = input.windows(2).position(|pair| pair == b"\n\n")?;
    let mut lines = str::from_utf8(&input[..end]).ok()?.lines();
    let mut request = Request::post(lines.next().filter(|path| path.starts_with('/'))?);
    for line in lines {
        let (name, value) = line.split_once(": ")?;
        request = request.header(name, value);
    }
    request.body(input[end + 2..].to_vec().into()).ok()
}
