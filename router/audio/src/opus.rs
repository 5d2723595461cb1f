//! Opus, which symphonia can find in a container and cannot decode.

use ropus::OpusMSDecoder;
use symphonia::core::packet::Packet;

use crate::mel::SAMPLE_RATE;

/// Opus counts time at 48 kHz, and decodes straight to a lower rate.
const DECIMATION: usize = 48_000 / SAMPLE_RATE as usize;
/// A packet holds at most 120 ms.
const MOST_SAMPLES: usize = SAMPLE_RATE as usize * 120 / 1000;

pub(crate) struct Opus {
    decoder: OpusMSDecoder,
    pub(crate) channels: usize,
    scale: f32,
    /// How many samples of the encoder's delay are still to be dropped.
    delay: usize,
    decoded: Vec<i16>,
}

impl Opus {
    /// `head` is the identification header of RFC 7845. Its delay is dropped, unless that `is_trimmed` later.
    pub(crate) fn new(head: &[u8], is_trimmed: bool) -> Option<Self> {
        let (&[version, channels, delay @ .., _, _, _, _, gain_first, gain_second, family], table) =
            head.strip_prefix(b"OpusHead")?.split_first_chunk::<11>()?;
        // MP4 has the same header in the other byte order, under version 0.
        let number = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let (streams, coupled, mapping) = match (family, table) {
            (0, _) => (1, channels.checked_sub(1)?, &[0, 1][..]),
            (_, [streams, coupled, mapping @ ..]) => (*streams, *coupled, mapping),
            _ => return None,
        };
        let mapping = mapping.get(..channels.into())?;
        let decibels = f32::from(number([gain_first, gain_second]) as i16) / 256.0;
        Some(Self {
            decoder: OpusMSDecoder::new(SAMPLE_RATE as i32, channels.into(), streams.into(), coupled.into(), mapping)
                .ok()?,
            channels: channels.into(),
            scale: 10_f32.powf(decibels / 20.0) / 32_768.0,
            delay: if is_trimmed { 0 } else { usize::from(number(delay)) / DECIMATION },
            decoded: vec![0; MOST_SAMPLES * usize::from(channels)],
        })
    }

    /// Replaces `interleaved` by the packet's samples, or returns `None` if the packet is not valid.
    pub(crate) fn decode(&mut self, packet: &Packet, interleaved: &mut Vec<f32>) -> Option<()> {
        interleaved.clear();
        if packet.data.is_empty() {
            return Some(());
        }
        let len = packet.data.len().try_into().ok()?;
        let count = self.decoder.decode(Some(&packet.data), len, &mut self.decoded, MOST_SAMPLES as i32, false).ok()?;
        let end = (count as usize).saturating_sub(packet.trim_end.get() as usize / DECIMATION);
        let start = self.delay.min(end);
        self.delay -= start;
        let kept = &self.decoded[start * self.channels..end * self.channels];
        interleaved.extend(kept.iter().map(|&sample| f32::from(sample) * self.scale));
        Some(())
    }
}
