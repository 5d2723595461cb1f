//! The figures as an SVG image: throughput and the three times, each against the load.

use super::metrics::{Percentiles, Report, Stage};
use super::table::{lengths, rounded, unit};
use crate::harness::clipped;

const WIDTH: f64 = 880.0;
const MARGIN: f64 = 24.0;
/// The size of a panel's axes, and the distances from one panel's to the next's.
const PANEL: (f64, f64) = (310.0, 170.0);
const PITCH: (f64, f64) = (424.0, 262.0);
const FIRST_PANEL: (f64, f64) = (76.0, 116.0);
const LINE_HEIGHT: f64 = 17.0;
/// Characters that fit the width, in the title and below it.
const TITLE_CHARACTERS: usize = 70;
const LINE_CHARACTERS: usize = 120;
const MAX_LABELS: usize = 8;
/// Chunks that are read together are no time apart, which a logarithmic axis cannot show.
const MIN_MS: f64 = 0.01;

/// The image has its own background, since a page's theme need not be the one that the browser prefers. The colours
/// of the percentiles read on both backgrounds, and each also has its own dashes.
const STYLE: &str = "text{font:12px system-ui,sans-serif;fill:#57606a}\
    .title,.name{font-weight:600;fill:#1f2328}.title{font-size:17px}.name{font-size:13px}\
    .middle{text-anchor:middle}.end{text-anchor:end}.failed{fill:#cf222e}\
    .card{fill:#fff;stroke:#d0d7de}.grid{stroke:#e4e8ec}polyline{fill:none;stroke-width:2}\
    .bar,circle.p50{fill:#2f81d6}circle.p90{fill:#c98500}circle.p99{fill:#c4549c}polyline.p50{stroke:#2f81d6}\
    polyline.p90{stroke:#c98500;stroke-dasharray:7 3}polyline.p99{stroke:#c4549c;stroke-dasharray:2 3}\
    @media(prefers-color-scheme:dark){text{fill:#a5aeb8}.title,.name{fill:#e6edf3}.failed{fill:#ff7b72}\
    .card{fill:#0d1117;stroke:#30363d}.grid{stroke:#262c34}}";

pub fn plot(report: &Report) -> String {
    let (stages, mut body) = (&report.stages[..], String::new());
    body += &text((MARGIN, 36.0), "title", &clipped(&report.model, TITLE_CHARACTERS));
    body += &text((MARGIN, 58.0), "", &clipped(&format!("{}, at {}", lengths(report), report.url), LINE_CHARACTERS));
    let panels = [throughput(stages)].into_iter().chain((0..Stage::TIMES.len()).map(|index| times(stages, index)));
    for (index, panel) in panels.enumerate() {
        let (x, y) = (FIRST_PANEL.0 + PITCH.0 * (index % 2) as f64, FIRST_PANEL.1 + PITCH.1 * (index / 2) as f64);
        body += &format!("<g transform=\"translate({x} {y})\">\n{panel}{}</g>\n", loads(stages));
    }
    let failures = stages.iter().filter(|stage| stage.failed > 0).map(|stage| {
        let (load, sent) = (stage.load.amount(), stage.failed + stage.completed);
        ("failed", format!("At a load of {load}, {} of {sent} requests failed, and are left out.", stage.failed))
    });
    let mut y = FIRST_PANEL.1 + PITCH.1 + PANEL.1 + 52.0;
    for (class, note) in failures.chain(report.notes.iter().map(|note| ("", note.clone()))) {
        y += LINE_HEIGHT;
        body += &text((MARGIN, y), class, &note);
    }
    let height = y + 18.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" role=\"img\">\n<title>Throughput and latency of {}</title>\n\
         <style>{STYLE}</style>\n<rect class=\"card\" x=\"0.5\" y=\"0.5\" width=\"{}\" height=\"{}\" rx=\"8\"/>\n\
         {body}</svg>\n",
        escaped(&report.model),
        WIDTH - 1.0,
        height - 1.0
    )
}

fn throughput(stages: &[Stage]) -> String {
    let most = stages.iter().map(|stage| stage.output_tokens_per_second).fold(1.0, f64::max);
    let step = round_numbers().find(|step| step * 5.0 >= most).unwrap_or(most);
    let steps = (most / step).ceil();
    let y = |value: f64| PANEL.1 * (1.0 - value / (step * steps));
    let mut panel = name("output tokens a second");
    panel.extend((0..=steps as u32).map(|index| step * f64::from(index)).map(|tick| grid_line(tick, y(tick))));
    let width = (0.6 * PANEL.0 / stages.len() as f64).min(56.0);
    for (index, stage) in stages.iter().enumerate() {
        let (x, top) = (x(index, stages), y(stage.output_tokens_per_second));
        let (left, height) = (x - width / 2.0, PANEL.1 - top);
        panel += &format!(
            "<rect class=\"bar\" x=\"{left:.1}\" y=\"{top:.1}\" width=\"{width:.1}\" height=\"{height:.1}\"/>\n"
        );
        if is_labelled(index, stages) {
            panel += &text((x, top - 5.0), "middle", &rounded(stage.output_tokens_per_second));
        }
    }
    panel
}

/// Plots a latency on a logarithmic axis, since times grow a hundredfold once a server falls behind.
fn times(stages: &[Stage], which: usize) -> String {
    let mut panel = name(&format!("{}, ms (log scale)", Stage::TIMES[which]));
    let point = |(index, stage): (usize, &Stage)| Some((x(index, stages), stage.times()[which]?.shown()));
    let points: Vec<(f64, [f64; 3])> = stages.iter().enumerate().filter_map(point).collect();
    let Some(&(last_x, last)) = points.last() else {
        return panel + &text((PANEL.0 / 2.0, PANEL.1 / 2.0), "middle", "none measured");
    };
    let values = || points.iter().flat_map(|(_, values)| *values);
    let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(MIN_MS, f64::max));
    let low = round_numbers().take_while(|&tick| tick <= least).last().unwrap_or(MIN_MS);
    let high = round_numbers().find(|&tick| tick > most).unwrap_or(most);
    let y = |value: f64| PANEL.1 * (high / value.max(low)).ln() / (high / low).ln();
    // Over a wide range, only every third is kept: the powers of ten.
    let ticks = round_numbers().step_by(if high / low > 500.0 { 3 } else { 1 });
    panel.extend(ticks.filter(|tick| (low..=high).contains(tick)).map(|tick| grid_line(tick, y(tick))));

    // Labels are stacked from the lowest up, far enough apart to be read.
    let mut label_y = f64::MAX;
    for (index, class) in Percentiles::SHOWN.into_iter().enumerate() {
        let places = || points.iter().map(|(x, values)| (x, y(values[index])));
        let line: Vec<String> = places().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        panel += &format!("<polyline class=\"{class}\" points=\"{}\"/>\n", line.join(" "));
        panel.extend(
            places().map(|(x, y)| format!("<circle class=\"{class}\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\"/>\n")),
        );
        label_y = (y(last[index]) + 4.0).max(4.0 + 13.0 * (2 - index) as f64).min(label_y - 13.0);
        panel += &text((last_x + 9.0, label_y), "", &format!("{class} {}", rounded(last[index])));
    }
    panel
}

/// The horizontal axis, on which the stages are evenly spaced.
fn loads(stages: &[Stage]) -> String {
    let label = |(index, stage): (usize, &Stage)| {
        let class = if stage.failed > 0 { "middle failed" } else { "middle" };
        text((x(index, stages), PANEL.1 + 17.0), class, &stage.load.amount().to_string())
    };
    let labels = stages.iter().enumerate().filter(|(index, _)| is_labelled(*index, stages)).map(label);
    labels.chain(stages.first().map(|it| text((PANEL.0 / 2.0, PANEL.1 + 35.0), "middle", unit(it.load)))).collect()
}

fn x(index: usize, stages: &[Stage]) -> f64 {
    PANEL.0 * (index as f64 + 0.5) / stages.len() as f64
}

fn is_labelled(index: usize, stages: &[Stage]) -> bool {
    index.is_multiple_of(stages.len().div_ceil(MAX_LABELS))
}

/// 0.01, 0.02, 0.05, 0.1 and so on.
fn round_numbers() -> impl Iterator<Item = f64> {
    (0..18).flat_map(|power| [1, 2, 5].map(|digit| (digit * 10_u64.pow(power)) as f64 / 100.0))
}

fn grid_line(value: f64, y: f64) -> String {
    let line = format!("<line class=\"grid\" x2=\"{}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>\n", PANEL.0);
    line + &text((-8.0, y + 4.0), "end", &((value * 100.0).round() / 100.0).to_string())
}

fn name(name: &str) -> String {
    text((MARGIN - FIRST_PANEL.0, -22.0), "name", name)
}

fn text((x, y): (f64, f64), class: &str, text: &str) -> String {
    format!("<text class=\"{class}\" x=\"{x:.1}\" y=\"{y:.1}\">{}</text>\n", escaped(text))
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
