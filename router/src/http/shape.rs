//! What can be told of JSON without parsing it: whether it keeps to the limits, and the memory that it would take.

use super::BodyLimits;
use crate::budget::costs::VALUE_BYTES;
use crate::error::Error;

/// The least that the allocator gives a string.
const STRING_BYTES: usize = 32;
/// A list or an object begins with room for four items.
const CONTAINER_BYTES: usize = 400;

/// Checks the depth and the lengths of what may be JSON, before any memory is spent on it. Returns the memory that its
/// parsed form takes besides the text of its strings.
pub(super) fn measure(bytes: &[u8], BodyLimits { depth, items: most, .. }: BodyLimits) -> Result<usize, Error> {
    // For each list or object that is open, its items so far, and whether the next value begins one.
    let (mut open, mut begins_item, mut bytes) = (Vec::<usize>::new(), false, bytes.iter());
    let mut memory = 0;
    while let Some(&byte) = bytes.next() {
        if let Some(items) = open.last_mut().filter(|_| begins_item && !byte.is_ascii_whitespace()) {
            begins_item = false;
            memory += VALUE_BYTES;
            *items += usize::from(!matches!(byte, b'0'..=b'9' | b'-' | b']' | b'}'));
            if *items > most {
                return Err(Error::malformed(format!(
                    "a list or an object in the request's body must have at most {most} items (--max-list-length)"
                )));
            }
        }
        match byte {
            b'"' => {
                memory += STRING_BYTES;
                while let Some(byte) = bytes.find(|&&byte| byte == b'"' || byte == b'\\') {
                    if *byte == b'"' || bytes.next().is_none() {
                        break;
                    }
                }
            }
            b'[' | b'{' if open.len() == depth => {
                let reason = format!("the request's body must be nested at most {depth} deep (--max-json-depth)");
                return Err(Error::malformed(reason));
            }
            b'[' | b'{' => {
                memory += CONTAINER_BYTES;
                open.push(0);
            }
            b']' | b'}' => _ = open.pop(),
            _ => {}
        }
        begins_item |= matches!(byte, b'[' | b'{' | b',');
    }
    Ok(memory)
}
