//! Framing: a little-endian 32-bit length, then the message in postcard's encoding.

use std::io::{self, BufRead, Read, Write};
use std::mem::take;

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = size_of::<u32>();

/// The bytes of one message. Whoever keeps it from one message to the next allocates for none of them.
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

    /// Fails with `UnexpectedEof` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&mut self, from: &mut impl BufRead) -> io::Result<T> {
        postcard::from_bytes(self.read(from)?).map_err(invalid)
    }

    /// As [`Frame::receive`], of a pair whose second half may have been left out.
    pub fn receive_pair<A: DeserializeOwned, B: DeserializeOwned + Default>(
        &mut self,
        from: &mut impl BufRead,
    ) -> io::Result<(A, B)> {
        match postcard::take_from_bytes(self.read(from)?).map_err(invalid)? {
            (first, []) => Ok((first, B::default())),
            (first, rest) => Ok((first, postcard::from_bytes(rest).map_err(invalid)?)),
        }
    }

    fn read(&mut self, from: &mut impl BufRead) -> io::Result<&[u8]> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header)?;
        // It grows only with what arrives, since a garbled header may name gigabytes.
        let length = u64::from(u32::from_le_bytes(header));
        self.0.clear();
        match from.take(length).read_to_end(&mut self.0)? as u64 == length {
            true => Ok(&self.0),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

fn invalid(error: postcard::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

pub fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(Frame::default().encode(message)?)
}

/// Fails with `UnexpectedEof` once the other end has closed.
pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    Frame::default().receive(from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_of_a_pair_may_be_left_out() {
        let mut bytes = Vec::new();
        send(&mut bytes, &("first", 7_u32)).and(send(&mut bytes, &"alone")).unwrap();
        let (mut from, mut frame) = (&bytes[..], Frame::default());
        let pairs: [(String, u32); 2] = [(); 2].map(|()| frame.receive_pair(&mut from).unwrap());
        assert_eq!(pairs, [("first".into(), 7), ("alone".into(), 0)]);
    }

    #[test]
    fn a_garbled_header_takes_no_memory() {
        let mut frame = Frame::default();
        assert_eq!(frame.receive::<u8>(&mut &[0xff; 5][..]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert!(frame.0.capacity() < 1 << 20);
    }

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
