//! Queued I/O does not allocate.

pub mod mock;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use longbus_host::{Controller, Data, Options, Payload};
use longbus_wire::opcode::nvm;
use mock::{Mock, NQN};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: our caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn commands_that_reuse_their_data_allocate_nothing() {
    let mock = Mock::start(|_| {});
    let mut options = Options::new();
    (options.header_digest, options.data_digest) = (true, true);
    let mut controller = Controller::connect(&mock.address, NQN, &options).unwrap();
    let (namespace, mut queue) =
        (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    let mut jobs = Vec::new();
    for len in [4096_u32, 65_536] {
        let bytes = vec![1; len as usize];
        let command = |opcode| namespace.command(opcode, 0, len as usize).unwrap();
        jobs.push((command(nvm::READ), Data::In(bytes.clone())));
        jobs.push((command(nvm::READ), Data::Discard(len)));
        jobs.push((command(nvm::WRITE), Data::Shared(Payload::new(&bytes))));
        jobs.push((command(nvm::WRITE), Data::Out(bytes)));
    }

    let before = ALLOCATIONS.get();
    assert!(before > 0);
    for (tag, (command, data)) in (0..).zip(&mut jobs) {
        queue.submit(*command, std::mem::take(data), tag).unwrap();
    }
    for _ in 0..1000 {
        let done = queue.wait().unwrap().unwrap().success().unwrap();
        queue.submit(jobs[usize::try_from(done.tag).unwrap()].0, done.data, done.tag).unwrap();
    }
    assert_eq!(ALLOCATIONS.get(), before);
}
