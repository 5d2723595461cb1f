//! Decodes recordings and makes Whisper's log-mel features.
