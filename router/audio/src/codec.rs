//! From a packet to its samples.

use std::panic::{AssertUnwindSafe, catch_unwind};

use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error;
use symphonia::core::packet::Packet;

use crate::error::{AudioError, UNREADABLE};
use crate::mel::SAMPLE_RATE;
use crate::opus::Opus;

/// MPEG-4's audio object types for AAC-LC, and for the two versions of HE-AAC.
const AAC_LC: u32 = 2;
const HE_AAC: [u32; 2] = [5, 29];

pub(crate) enum Codec {
    Opus(Box<Opus>),
    Other(Box<dyn AudioDecoder>),
}

impl Codec {
    /// `is_trimmed` says that the container drops the encoder's delay.
    pub(crate) fn new(params: &AudioCodecParameters, is_trimmed: bool) -> Result<Self, AudioError> {
        let made = catch_unwind(AssertUnwindSafe(|| Self::make(params, is_trimmed)));
        made.or(Err(AudioError::Header(UNREADABLE.into())))?
    }

    fn make(params: &AudioCodecParameters, is_trimmed: bool) -> Result<Self, AudioError> {
        if params.codec == CODEC_ID_OPUS {
            let opus = params.extra_data.as_deref().and_then(|head| Opus::new(head, is_trimmed));
            return Ok(Self::Opus(Box::new(opus.ok_or(AudioError::Header("its `OpusHead` is not valid".into()))?)));
        }
        let mut params = params.clone();
        if params.codec == CODEC_ID_AAC {
            if let Some(count @ 3..) = params.channels.as_ref().map(|channels| channels.count()) {
                return Err(AudioError::Unsupported(format!("AAC with {count} channels")));
            }
            params.extra_data = params.extra_data.map(|config| core_of(&config).unwrap_or(config));
        }
        match symphonia::default::get_codecs().make_audio_decoder(&params, &AudioDecoderOptions::default()) {
            Err(Error::Unsupported(_)) if params.codec == CODEC_ID_AAC => {
                Err(AudioError::Unsupported("a rare form of AAC, such as xHE-AAC or AAC-ELD".into()))
            }
            decoder => Ok(Self::Other(decoder?)),
        }
    }

    /// Fills `interleaved`, and returns its rate and its number of channels.
    pub(crate) fn decode(&mut self, packet: &Packet, interleaved: &mut Vec<f32>) -> Result<(u32, usize), String> {
        let decode = || match self {
            Self::Opus(opus) => {
                opus.decode(packet, interleaved).ok_or("an Opus packet is not valid")?;
                Ok((SAMPLE_RATE, opus.channels))
            }
            Self::Other(decoder) => {
                let decoded = decoder.decode(packet).map_err(|error| error.to_string())?;
                decoded.copy_to_vec_interleaved(interleaved);
                Ok((decoded.spec().rate(), decoded.spec().channels().count().max(1)))
            }
        };
        catch_unwind(AssertUnwindSafe(decode)).or(Err(UNREADABLE))?
    }
}

/// HE-AAC is AAC-LC at half the rate, with hints for the treble and the stereo image that a decoder may skip. This gives
/// the `AudioSpecificConfig` of that core, if `config` is one of HE-AAC.
fn core_of(config: &[u8]) -> Option<Box<[u8]>> {
    let bits = u32::from_be_bytes(*config.first_chunk()?);
    let field = |start: u32, width: u32| bits << start >> (32 - width);
    let (outer_type, rate_and_channels, core_type, flags) = (field(0, 5), field(5, 8), field(17, 5), field(22, 3));
    let core = (AAC_LC << 11 | rate_and_channels << 3 | flags) as u16;
    (HE_AAC.contains(&outer_type) && core_type == AAC_LC).then(|| core.to_be_bytes().into())
}
