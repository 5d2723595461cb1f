//! Images in prompts. A run of one digit is an image, and each of the tower's three passes costs a token for each row.

use penstock_protocol::{ImageLimits, TowerSize};
use penstock_scheduler::Request;

use crate::sim::{Limits, Sim, TOWER, limits, request, with_images};

/// The first and the end part of each run of the tower in the step last planned.
fn parts(sim: &Sim) -> Vec<[usize; 2]> {
    sim.planned.encodes.iter().map(|encode| [encode.parts.start, encode.parts.end]).collect()
}

fn answer(sim: &mut Sim, request: Request) {
    sim.submit(request);
    sim.finish();
}

#[test]
fn an_image_is_encoded_over_several_steps_while_a_stream_goes_on() {
    let mut sim = Sim::new(Limits { prefill_tokens: 6, ..limits(32) });
    let stream = sim.submit(request("a", 20));
    sim.step();
    let photo = sim.submit(with_images("ab111111c", 1));
    for pass in 0..3 {
        assert_eq!((sim.step(), parts(&sim)), (vec![(stream, pass + 1..pass + 2)], vec![[pass, pass + 1]]));
    }
    assert_eq!(sim.step(), [(stream, 4..5), (photo, 0..6)]); // the chunk ends within the image
    assert_eq!((sim.step(), parts(&sim)), (vec![(stream, 5..6), (photo, 6..9)], vec![]));
}

#[test]
fn a_layer_that_costs_more_than_a_step_is_run_in_slices() {
    let size = TowerSize { slice_patches: 4, ..TOWER.size };
    // Only the second layer attends to the whole image, which makes each of its patches cost twice as much.
    let images = Some(ImageLimits { size, windowed: 0b01, key_cost: 1.0 / 16.0, ..TOWER });
    let mut sim = Sim::new(Limits { images, prefill_tokens: 8, ..limits(32) });
    let stream = sim.submit(request("a", 20));
    sim.step();
    sim.submit(with_images(&"1".repeat(16), 1));
    for (step, run) in [[0, 2], [2, 4], [4, 6], [6, 8], [8, 9], [9, 10], [10, 11], [11, 12]].into_iter().enumerate() {
        assert_eq!((sim.step(), parts(&sim)), (vec![(stream, step + 1..step + 2)], vec![run]));
    }
}

#[test]
fn a_small_image_does_not_wait_for_a_large_one() {
    let images = Some(ImageLimits { size: TowerSize { small_patches: 3, slice_patches: 4, ..TOWER.size }, ..TOWER });
    let mut sim = Sim::new(Limits { images, prefill_tokens: 4, ..limits(32) });
    let (large, _) = (sim.submit(with_images(&"1".repeat(60), 1)), sim.step());
    let small = sim.submit(with_images("a22b", 1));
    for _ in 0..8 {
        sim.step();
    }
    assert_eq!((sim.output(small, 0).len(), sim.encoded.len()), (1, 1));
    sim.finish();
    assert_eq!((sim.output(large, 0).len(), sim.encodings), (1, 2));
}

#[test]
fn the_prefix_cache_tells_images_apart_by_their_pixels() {
    let mut sim = Sim::new(limits(32));
    answer(&mut sim, with_images("abcda1111bcde", 1));
    let other = sim.submit(with_images("abcda2222bcde", 1));
    assert_eq!(sim.step(), [(other, 4..13)]);
    let same = sim.submit(with_images("abcda1111bcdf", 1));
    assert_eq!((sim.step(), sim.encodings), (vec![(same, 12..13)], 2));
}

#[test]
fn an_image_is_encoded_once_whatever_precedes_it_but_not_for_another_salt() {
    let mut sim = Sim::new(limits(32));
    answer(&mut sim, with_images("a111b111", 1));
    answer(&mut sim, with_images("cd111", 1));
    assert_eq!(sim.encodings, 1);
    answer(&mut sim, Request { cache_salt: Some("salt".into()), ..with_images("cd111", 1) });
    assert_eq!(sim.encodings, 2);
}

#[test]
fn the_encoder_cache_keeps_the_images_last_used_and_any_that_a_job_waits_to_read() {
    let images = Some(ImageLimits { cached_rows: 6, ..TOWER });
    let mut sim = Sim::new(Limits { images, prefill_tokens: 5, ..limits(32) });
    for (prompt, encodings) in [("a111", 1), ("b222", 2), ("c111", 2), ("d333", 3), ("e111", 3), ("f222", 4)] {
        answer(&mut sim, with_images(prompt, 1));
        assert_eq!(sim.encodings, encodings, "{prompt}");
    }
    answer(&mut sim, with_images("g444444444444h", 2));
    assert_eq!((sim.encodings, sim.encoded.len()), (5, 0));
}

#[test]
fn no_chunk_ends_within_an_image_whose_rows_see_each_other() {
    let images = Some(ImageLimits { is_bidirectional: true, patch_cost: 0.01, ..TOWER });
    let mut sim = Sim::new(Limits { images, prefill_tokens: 7, ..limits(32) });
    let id = sim.submit(with_images("abc111111de", 1));
    assert_eq!([sim.step(), sim.step(), sim.step()], [[(id, 0..3)], [(id, 3..10)], [(id, 10..11)]]);
}

#[test]
fn the_tower_drops_an_image_whose_request_has_left_and_starts_over_after_a_crash() {
    let mut sim = Sim::new(Limits { prefill_tokens: 4, ..limits(32) });
    let (leaver, _) = (sim.submit(with_images("a1111", 1)), sim.step());
    sim.scheduler.cancel(leaver, None);
    let id = sim.submit(with_images("a2222", 1));
    assert_eq!((sim.step(), parts(&sim)), (vec![], vec![[0, 1]]));
    assert_eq!((sim.crash(), sim.step(), parts(&sim)), (None, vec![], vec![[0, 1]]));
    sim.finish();
    assert_eq!((sim.output(id, 0).len(), sim.encoded.len()), (1, 1));
}
