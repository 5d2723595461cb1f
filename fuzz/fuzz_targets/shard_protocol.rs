//! Reads the input as each message between router and shard, with the frame's header and without.

#![no_main]

use penstock_protocol::{
    Extras, Frame, FreeMemory, GpuSetup, LoadError, Masks, PoolSize, PoolingInput, Ready, Setup, Step, StepOutput,
    Vectors, receive,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = receive::<Step>(&mut &*input);
    let framed = [&(input.len() as u32).to_le_bytes(), input].concat();
    _ = Frame::default().receive_pair::<Setup, Extras>(&mut &*framed);
    // A map's order differs from one to the next.
    _ = receive::<Masks>(&mut &*framed);
    for check in [
        round_trip::<Step>,
        round_trip::<StepOutput>,
        round_trip::<Vec<PoolingInput>>,
        round_trip::<Vectors>,
        round_trip::<(Setup, Extras, GpuSetup)>,
        round_trip::<Result<Ready, LoadError>>,
        round_trip::<Result<FreeMemory, LoadError>>,
        round_trip::<PoolSize>,
    ] {
        check(&framed);
    }
});

/// What has been read is written, read and written again to the same bytes, and is not read if it is cut.
fn round_trip<Message: Serialize + DeserializeOwned>(mut framed: &[u8]) {
    let Ok(message) = receive::<Message>(&mut framed) else { return };
    let bytes = |message: &Message| Frame::default().encode(message).expect("it can be written").to_vec();
    let written = bytes(&message);
    assert_eq!(bytes(&receive(&mut &*written).expect("it can be read again")), written);
    assert!(receive::<Message>(&mut &written[..written.len() - 1]).is_err());
}
