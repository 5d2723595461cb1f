//! SubRip (SRT) and WebVTT.

use std::fmt::Write;

use crate::service::Segment;

pub(super) fn srt(segments: &[Segment]) -> String {
    let mut all = String::new();
    for (number, Segment { start, end, text, .. }) in (1..).zip(segments) {
        _ = write!(
            all,
            "{number}\n{} --> {}\n{}\n\n",
            clock(*start, ','),
            clock(*end, ','),
            line(text).replace("-->", "->")
        );
    }
    all
}

pub(super) fn vtt(segments: &[Segment]) -> String {
    let mut all = String::from("WEBVTT\n\n");
    for Segment { start, end, text, .. } in segments {
        let text = line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        _ = write!(all, "{} --> {}\n{text}\n\n", clock(*start, '.'), clock(*end, '.'));
    }
    all
}

/// A blank line would end the cue.
fn line(text: &str) -> String {
    Vec::from_iter(text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty())).join(" ")
}

fn clock(seconds: f64, point: char) -> String {
    let time = (seconds * 1000.0).round() as u64;
    format!("{:02}:{:02}:{:02}{point}{:03}", time / 3_600_000, time / 60_000 % 60, time / 1000 % 60, time % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_end_its_cue_or_start_a_tag() {
        let segments = [Segment { start: 59.98, end: 3723.5, text: " a\n\n<b> --> R&D".into(), ..Segment::default() }];
        assert_eq!(srt(&segments), "1\n00:00:59,980 --> 01:02:03,500\na <b> -> R&D\n\n");
        assert_eq!(vtt(&segments), "WEBVTT\n\n00:00:59.980 --> 01:02:03.500\na &lt;b&gt; --&gt; R&amp;D\n\n");
    }
}
