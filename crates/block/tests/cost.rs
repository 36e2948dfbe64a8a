//! What an I/O costs. The counts are for the whole process, so there is only one test here.

#[expect(dead_code, reason = "its `main` is not run here")]
#[path = "../examples/stripe.rs"]
mod stripe;

use std::fs;
use std::sync::Arc;

use longbus_block::{Backend, FileDisk, FileOptions, Io, MemoryDisk, Op, OpKind, Submitted};
use longbus_memory::{Buffers, Pool};
use longbus_reactor::{Events, Reactor};
use longbus_testing::Counting;
use tempfile::NamedTempFile;

const DEPTH: usize = 32;
const SIZE_BYTES: u64 = DEPTH as u64 * 8192;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn has_ring() -> bool {
    let mut targets = fs::read_dir("/proc/self/fd").unwrap().map(|fd| fs::read_link(fd?.path()));
    targets.any(|target| target.is_ok_and(|name| name.ends_with("anon_inode:[io_uring]")))
}

/// Asserts that a round of mixed operations allocates nothing, once threads and lists are there.
/// Returns whether a ring was made.
fn settle(disk: Arc<dyn Backend>) -> bool {
    use OpKind::{Deallocate, Flush, Read, Write};
    let reactor = Reactor::new().unwrap();
    let mut io = Io::new(reactor.waker().clone());
    let mut events = Events::new();
    let mut channel = Arc::clone(&disk).open(&mut io).unwrap();
    let mut cache = Pool::new(2 * DEPTH, 4096).unwrap().cache(0);
    let mut idle: Vec<_> = (0..DEPTH).map(|_| Buffers::new()).collect();
    assert!(idle.iter_mut().all(|data| cache.take(8192, data)));
    let mut done = Vec::with_capacity(DEPTH);
    let mut allocations_in_a_round = || {
        let before = ALLOCATOR.in_all_threads();
        for kind in [Write, Read, Write, Flush, Deallocate, Read] {
            for (offset, data) in (0..).step_by(8192).zip(idle.drain(..)) {
                let (offset, len) = if kind == Flush { (0, 0) } else { (offset, 8192) };
                match channel.submit(&mut io, Op::new(0, kind, offset, len, data)) {
                    Submitted::Done(completion) => done.push(completion),
                    Submitted::Pending => {}
                    Submitted::Full(_) => panic!("the channel is too shallow"),
                }
            }
            io.poll(&mut done);
            while done.len() < DEPTH {
                reactor.wait(&mut events, None).unwrap();
                io.poll(&mut done);
            }
            assert!(done.iter().all(|completion| completion.result.is_ok()));
            idle.extend(done.drain(..).map(|completion| completion.op.data));
        }
        ALLOCATOR.in_all_threads() - before
    };
    assert!((0..50).any(|_| allocations_in_a_round() == 0), "{disk:?} keeps allocating");
    has_ring()
}

#[test]
fn io_allocates_nothing_and_makes_a_ring_only_when_it_needs_one() {
    let file = |parent, direct| {
        let image = NamedTempFile::new_in(parent).unwrap();
        image.as_file().set_len(SIZE_BYTES).unwrap();
        let mut options = FileOptions::default();
        options.direct = direct;
        Arc::new(FileDisk::open(image.path(), &options).unwrap())
    };
    assert!(!settle(Arc::new(MemoryDisk::new(SIZE_BYTES, 512).unwrap())));
    assert!(!settle(file("/dev/shm", false)));

    let on_disk = env!("CARGO_TARGET_TMPDIR");
    settle(file(on_disk, false));
    let used_a_ring = settle(file(on_disk, true));
    // Other file systems than ext4 and XFS may be unable to refuse to wait.
    if matches!(rustix::fs::statfs(on_disk).unwrap().f_type, 0xef53 | 0x5846_5342) {
        assert_eq!(used_a_ring, io_uring::IoUring::new(1).is_ok());
    }
    settle(Arc::new(stripe::Stripe([file(on_disk, true), file(on_disk, false)])));
}
