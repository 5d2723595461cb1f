//! Reads the input as a message in each direction between router and shard, with the frame's header and without.

#![no_main]

use penstock_protocol::{Frame, FromShard, ToShard};
use serde::Serialize;
use serde::de::DeserializeOwned;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = receive::<ToShard>(input);
    let framed = [&(input.len() as u32).to_le_bytes(), input].concat();
    // Masks are a map, whose order differs from one reading to the next.
    receive::<ToShard>(&framed).filter(|it| !matches!(it, ToShard::Masks(_))).inspect(round_trip);
    receive::<FromShard>(&framed).inspect(round_trip);
});

fn receive<Message: DeserializeOwned>(mut bytes: &[u8]) -> Option<Message> {
    Frame::default().receive(&mut bytes).ok()
}

/// What has been read is written, read and written again to the same bytes, and is not read if it is cut.
fn round_trip<Message: Serialize + DeserializeOwned>(message: &Message) {
    let bytes = |message: &Message| Frame::default().encode(message).expect("it can be written").to_vec();
    let written = bytes(message);
    assert_eq!(bytes(&receive(&written).expect("it can be read again")), written);
    assert!(receive::<Message>(&written[..written.len() - 1]).is_none());
}
