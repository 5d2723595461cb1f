//! The router's memory budget, in a process that gives back what the budget counts as free.

use penstock_kernels::cpu::allocator;
use penstock_router::budget::Budget;

pub fn start(bytes: usize, workers: usize) -> Budget {
    allocator::free_large_blocks_at_once();
    let budget = Budget::new(bytes, workers);
    let watched = budget.clone();
    tokio::spawn(async move {
        loop {
            watched.much_is_freed().await;
            _ = tokio::task::spawn_blocking(allocator::trim).await;
        }
    });
    budget
}
