//! Framing: a little-endian 32-bit length, then the message in postcard's encoding.

use std::io::{self, BufRead, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = size_of::<u32>();

pub fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - HEADER).map_err(io::Error::other)?;
    frame[..HEADER].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

/// Fails with `UnexpectedEof` once the other end has closed.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut header = [0; HEADER];
    from.read_exact(&mut header)?;
    let mut body = vec![0; u32::from_le_bytes(header) as usize];
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_in_order_and_a_cut_one_reads_as_a_closed_connection() {
        let mut bytes = Vec::new();
        send(&mut bytes, &vec![1_u32, 70_000]).unwrap();
        send(&mut bytes, &"second").unwrap();
        let mut from = &bytes[..bytes.len() - 1];
        assert_eq!(receive::<Vec<u32>>(&mut from).unwrap(), [1, 70_000]);
        assert_eq!(receive::<String>(&mut from).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
