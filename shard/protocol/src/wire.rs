//! Framing: a little-endian 32-bit length, then the message in postcard's encoding.

use std::io::{self, Read, Write};
use std::mem::take;

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = size_of::<u32>();

/// A buffer for one message. It is kept from one message to the next, so that none of them allocates.
#[derive(Default)]
pub struct Frame(Vec<u8>);

impl Frame {
    /// The bytes to write for `message`.
    pub fn encode(&mut self, message: &impl Serialize) -> io::Result<&[u8]> {
        self.0.resize(HEADER, 0);
        self.0 = postcard::to_extend(message, take(&mut self.0)).map_err(io::Error::other)?;
        let length = u32::try_from(self.0.len() - HEADER).map_err(io::Error::other)?;
        self.0[..HEADER].copy_from_slice(&length.to_le_bytes());
        Ok(&self.0)
    }

    pub fn send(&mut self, to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
        to.write_all(self.encode(message)?)
    }

    /// Fails with `UnexpectedEof` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&mut self, from: &mut impl Read) -> io::Result<T> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header)?;
        // The buffer grows only with what arrives, since a garbled header may name gigabytes.
        let length = u64::from(u32::from_le_bytes(header));
        self.0.clear();
        if from.take(length).read_to_end(&mut self.0)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        postcard::from_bytes(&self.0).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_garbled_header_takes_no_memory() {
        let mut frame = Frame::default();
        assert_eq!(frame.receive::<u8>(&mut &[0xff; 5][..]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert!(frame.0.capacity() < 1 << 20);
    }

    #[test]
    fn messages_come_back_in_order_and_a_cut_one_reads_as_a_closed_connection() {
        let (mut bytes, mut frame) = (Vec::new(), Frame::default());
        frame.send(&mut bytes, &vec![1_u32, 70_000]).unwrap();
        frame.send(&mut bytes, &"second").unwrap();
        let mut from = &bytes[..bytes.len() - 1];
        assert_eq!(frame.receive::<Vec<u32>>(&mut from).unwrap(), [1, 70_000]);
        assert_eq!(frame.receive::<String>(&mut from).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
