//! A target under a steady load does not allocate.

use std::sync::Arc;

use longbus_block::{Backend, FileDisk, FileOptions, MemoryDisk};
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{Fabric, NQN};
use longbus_host::{Controller, Data, Namespace, Queue};
use longbus_target::{NamespaceOptions, Options, SubsystemOptions, Target};
use longbus_testing::Counting;
use longbus_wire::opcode::nvm;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of every thread but this one, which is the host.
fn by_the_target() -> u64 {
    ALLOCATOR.in_all_threads() - ALLOCATOR.in_this_thread()
}

/// How often the target allocates for 100 reads and writes, in the capsule and not, and a flush.
fn round(queue: &mut Queue, namespace: &Namespace) -> u64 {
    let before = by_the_target();
    for _ in 0..25 {
        for len in [4096, 40_960] {
            let command = |opcode| namespace.command(opcode, 0, len).unwrap();
            queue.submit(command(nvm::WRITE), Data::Out(vec![1; len]), 0).unwrap();
            queue.submit(command(nvm::READ), Data::In(vec![0; len]), 0).unwrap();
        }
        while let Some(done) = queue.wait().unwrap() {
            done.success().unwrap();
        }
    }
    queue.flush(namespace).unwrap();
    by_the_target() - before
}

#[test]
fn reads_writes_and_flushes_allocate_nothing() {
    let target = Target::start(&Options::default()).unwrap();
    let address = Tcp::default().listen(&target);
    target.add_subsystem(NQN, &SubsystemOptions::default()).unwrap();
    target.allow_any_host(NQN, true).unwrap();
    target.add_listener(NQN, &address).unwrap();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file = |direct: bool| {
        let (path, mut options) = (folder.path().join(direct.to_string()), FileOptions::default());
        std::fs::write(&path, vec![0; 65_536]).unwrap();
        options.direct = direct;
        Arc::new(FileDisk::open(path, &options).unwrap())
    };
    let memory = Arc::new(MemoryDisk::new(65_536, 512).unwrap());
    for disk in [memory as Arc<dyn Backend>, file(false), file(true)] {
        let nsid = target.add_namespace(NQN, disk, &NamespaceOptions::default()).unwrap();
        for digests in [false, true] {
            let mut options = longbus_host::Options::new();
            (options.header_digest, options.data_digest) = (digests, digests);
            let mut controller = Controller::connect(&address, NQN, &options).unwrap();
            let (namespace, mut queue) =
                (controller.namespace(nsid).unwrap(), controller.io_queue(8).unwrap());
            assert!(round(&mut queue, &namespace) > 0, "a new queue's lists start empty");
            // Lists grow to the most that was in flight at once, which depends on timing.
            let steady = (0..20).any(|_| round(&mut queue, &namespace) == 0);
            assert!(steady, "namespace {nsid}, digests {digests}");
        }
    }
}
