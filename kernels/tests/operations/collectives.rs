use penstock_kernels::Backend;
use penstock_kernels::cpu::{Buffer, Cpu, Isa, ShmCollectives};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

fn random(rng: &mut StdRng, count: usize, scale: f32) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-scale..scale)).collect()
}

fn buffer(cpu: &Cpu, values: &[f32], width: usize) -> Buffer {
    let mut buffer = cpu.buffer(values.len() / width, width).unwrap();
    cpu.write(values, width, &mut buffer).unwrap();
    buffer
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(7), failure_persistence: None, max_shrink_iters: 64, ..Config::default() })]

    #[test]
    fn every_shard_gets_the_sum_in_rank_order_and_the_rows_side_by_side(
        widths in prop::collection::vec(prop_oneof![1..50_usize, 30_000..70_000_usize], 2..5),
        (rows, seed) in (1..6_usize, any::<u64>()),
    ) {
        let (rng, file) = (&mut StdRng::seed_from_u64(seed), tempfile::tempfile().unwrap());
        let addends: Vec<_> = widths.iter().map(|_| random(rng, rows * widths[0], 1e3)).collect();
        let parts: Vec<_> = widths.iter().map(|width| random(rng, rows * width, 1.0)).collect();
        let sum: Vec<f32> = (0..rows * widths[0]).map(|at| addends.iter().map(|values| values[at]).sum()).collect();
        let row = |row: usize| parts.iter().zip(&widths).flat_map(move |(part, width)| &part[row * width..][..*width]);
        let gathered: Vec<f32> = (0..rows).flat_map(row).copied().collect();

        let shard = |rank: usize| {
            let cpu = Cpu::new(Isa::best(), 1).unwrap().with_collectives(ShmCollectives::new(&file, rank, widths.len()).unwrap());
            let (mut own, mut whole) = (buffer(&cpu, &addends[rank], widths[0]), cpu.buffer(rows, widths.iter().sum()).unwrap());
            cpu.all_reduce(&mut own).unwrap();
            cpu.all_gather(&buffer(&cpu, &parts[rank], widths[rank]), &widths, &mut whole).unwrap();
            [cpu.read(&own).unwrap(), cpu.read(&whole).unwrap()]
        };
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..widths.len()).map(|rank| scope.spawn(move || shard(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        prop_assert!(results.iter().all(|[reduced, whole]| *reduced == sum && *whole == gathered));
    }
}
