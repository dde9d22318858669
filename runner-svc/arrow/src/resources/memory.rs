//! Divides `runner.memory_limit_mb` among the operators of all runs.
//!
//! An operator borrows from a shared part of the limit, and spills when it gets no more. Spilling needs a minimum too.
//! The rest of the limit provides it to a few runs at a time, and the others queue.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use datafusion_common::DataFusionError;
use datafusion_execution::memory_pool::{MemoryPool, MemoryReservation};
use futures_util::StreamExt;
use rulebound_core::Result;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use crate::{batches::BatchStream, errors::build_internal_error};

/// What every operator may hold, so that a small run neither spills nor queues.
const FREE_BYTES: usize = 256 << 10;
/// How many operators of one run can spill at once: a sort's input and output, and the target's sort.
const SPILLING_OPERATORS: usize = 3;
/// A merge holds several batches of each file, and their encoded keys.
const BATCHES_PER_SPILL: usize = 16;

pub type SpillPermit = OnceCell<OwnedSemaphorePermit>;

#[derive(Debug)]
pub struct MemoryBudget {
    limit: usize,
    shared_bytes_left: AtomicUsize,
    spill_minimum: usize,
    spill_permits: Arc<Semaphore>,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        let (spill_minimum, reserved_bytes) = ((limit / 64).clamp(2 << 20, 16 << 20), limit / 4);
        let permit_count = (reserved_bytes / (SPILLING_OPERATORS * spill_minimum)).clamp(1, 1_000);
        Self {
            limit,
            shared_bytes_left: AtomicUsize::new(limit - reserved_bytes),
            spill_minimum,
            spill_permits: Arc::new(Semaphore::new(permit_count)),
        }
    }
}

/// The memory of one operator. It keeps what it has borrowed until it is dropped, so its capacity never shrinks.
#[derive(Debug)]
pub struct OperatorMemory {
    budget: Arc<MemoryBudget>,
    spill_permit: Arc<SpillPermit>,
    used_bytes: AtomicUsize,
    borrowed_bytes: AtomicUsize,
    /// What it may use without borrowing.
    guaranteed_bytes: AtomicUsize,
}

impl OperatorMemory {
    pub(super) fn new(budget: Arc<MemoryBudget>, spill_permit: Arc<SpillPermit>) -> Self {
        let [used_bytes, borrowed_bytes, guaranteed_bytes] = [0, 0, FREE_BYTES].map(AtomicUsize::new);
        Self { budget, spill_permit, used_bytes, borrowed_bytes, guaranteed_bytes }
    }

    fn try_borrow_up_to(&self, total_bytes: usize) -> bool {
        let Some(missing_bytes @ 1..) = total_bytes.checked_sub(self.borrowed_bytes.load(SeqCst)) else { return true };
        // No operator may take so much that the others of its own run must spill in small pieces.
        let is_granted = total_bytes <= self.budget.limit / SPILLING_OPERATORS
            && self
                .budget
                .shared_bytes_left
                .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(missing_bytes))
                .is_ok();
        if is_granted {
            self.borrowed_bytes.fetch_add(missing_bytes, SeqCst);
        }
        is_granted
    }

    pub fn try_reserve(&self, byte_count: usize) -> bool {
        let total_bytes = self.used_bytes.fetch_add(byte_count, SeqCst) + byte_count;
        let is_granted = total_bytes <= self.guaranteed_bytes.load(SeqCst) || self.try_borrow_up_to(total_bytes);
        if !is_granted {
            self.release(byte_count);
        }
        is_granted
    }

    pub fn release(&self, byte_count: usize) {
        self.used_bytes.fetch_sub(byte_count, SeqCst);
    }

    pub fn release_all(&self) {
        self.used_bytes.store(0, SeqCst);
    }

    /// Keeps the memory until `batches` is dropped.
    pub fn reserve_for_stream(self: Arc<Self>, batches: BatchStream) -> BatchStream {
        batches.inspect(move |_| _ = &self).boxed()
    }

    /// Waits until the operator has the memory that spilling needs. A run waits at most once, so none can deadlock.
    pub async fn acquire_spill_minimum(&self) -> Result<()> {
        if !self.try_borrow_up_to(self.budget.spill_minimum) {
            let acquire = || self.budget.spill_permits.clone().acquire_owned();
            self.spill_permit.get_or_try_init(acquire).await.map_err(build_internal_error)?;
            self.guaranteed_bytes.fetch_max(self.budget.spill_minimum, SeqCst);
        }
        Ok(())
    }

    /// Raises the minimum for an input batch of `byte_count` bytes, as one long value can make a batch large.
    pub fn admit_batch(&self, byte_count: usize) {
        let needed_bytes = byte_count.saturating_mul(BATCHES_PER_SPILL).min(self.budget.limit);
        if !self.try_borrow_up_to(needed_bytes) {
            self.guaranteed_bytes.fetch_max(needed_bytes, SeqCst);
        }
    }

    pub fn get_capacity(&self) -> usize {
        self.borrowed_bytes.load(SeqCst).max(self.guaranteed_bytes.load(SeqCst))
    }
}

impl Drop for OperatorMemory {
    fn drop(&mut self) {
        self.budget.shared_bytes_left.fetch_add(self.borrowed_bytes.load(SeqCst), SeqCst);
    }
}

impl fmt::Display for OperatorMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} bytes", self.reserved(), self.get_capacity())
    }
}

impl MemoryPool for OperatorMemory {
    fn name(&self) -> &str {
        "operator"
    }

    fn grow(&self, _: &MemoryReservation, additional: usize) {
        self.used_bytes.fetch_add(additional, SeqCst);
    }

    fn shrink(&self, _: &MemoryReservation, shrink: usize) {
        self.release(shrink);
    }

    fn try_grow(&self, _: &MemoryReservation, additional: usize) -> datafusion_common::Result<()> {
        self.try_reserve(additional).then_some(()).ok_or_else(|| DataFusionError::ResourcesExhausted(self.to_string()))
    }

    fn reserved(&self) -> usize {
        self.used_bytes.load(SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn operators_share_the_limit_and_runs_queue_to_spill() {
        let budget = Arc::new(MemoryBudget::new(24 << 20));
        let [first, second, third, fourth, fifth] =
            [(); 5].map(|()| OperatorMemory::new(budget.clone(), Arc::default()));
        assert!(!first.try_reserve(9 << 20));
        assert!(first.try_reserve(8 << 20) && second.try_reserve(8 << 20) && third.try_reserve(2 << 20));
        assert!(fourth.try_reserve(FREE_BYTES) && !fourth.try_reserve(1));
        assert_eq!(fourth.acquire_spill_minimum().now_or_never(), Some(Ok(())));
        assert!(fourth.try_reserve(1 << 20));
        assert_eq!(fifth.acquire_spill_minimum().now_or_never(), None);
        drop(first);
        assert_eq!(fifth.acquire_spill_minimum().now_or_never(), Some(Ok(())));
    }
}
