//! No thread of the target, the host or the engine allocates for an I/O.

use std::sync::Arc;

use longbus_block::{Backend, MemoryDisk, NullDisk};
use longbus_host::{Controller, Data, Options, Payload};
use longbus_target::{NamespaceOptions, SubsystemOptions, Target};
use longbus_testing::Counting;
use longbus_wire::opcode::nvm;
use serde_json::Value;

const NQN: &str = "nqn.2026-12.org.example:disk";

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_steady_load_allocates_nothing() -> anyhow::Result<()> {
    let (target, mut open) = (Target::start(&Default::default())?, SubsystemOptions::default());
    open.allow_any_host = true;
    target.add_subsystem(NQN, &open)?;
    // The first lends its memory, and the second goes through the pool.
    let disks: [Arc<dyn Backend>; 2] =
        [Arc::new(MemoryDisk::new(1 << 20, 512)?), Arc::new(NullDisk::new(1 << 20, 512)?)];
    for disk in disks {
        target.add_namespace(NQN, disk, &NamespaceOptions::default())?;
    }
    target.register_transport(longbus_rdma::Rdma)?;
    target.create_transport("rdma", &Value::Null)?;
    let url = format!("rdma://127.63.{}.{}:0", fastrand::u8(..), fastrand::u8(1..255));
    let address = target.listen(&url.parse()?, &Value::Null)?;
    target.add_listener(NQN, &address)?;

    let mut controller = Controller::connect(&address, NQN, &Options::new())?;
    let (mut queue, mut commands) = (controller.io_queue(32)?, Vec::new());
    for (nsid, len) in [(1, 512), (1, 8192), (1, 65536), (2, 512), (2, 8192), (2, 65536)] {
        let (namespace, bytes) = (controller.namespace(nsid)?, vec![1; len]);
        let data = [
            (nvm::READ, Data::In(bytes.clone())),
            (nvm::READ, Data::Discard(len.try_into()?)),
            (nvm::WRITE, Data::Shared(Payload::new(&bytes))),
            (nvm::WRITE, Data::Out(bytes)),
        ];
        for (opcode, data) in data {
            commands.push(namespace.command(opcode, 0, len)?);
            queue.submit(commands[commands.len() - 1], data, commands.len() as u64 - 1)?;
        }
    }
    // Tables grow until the load has reached its deepest.
    let mut counts = Vec::with_capacity(20);
    while counts.last() != Some(&0) {
        assert!(counts.len() < 20, "allocations in each 1,000 commands: {counts:?}");
        let before = ALLOCATOR.in_all_threads();
        assert!(before > 0);
        for _ in 0..1000 {
            let done = queue.wait()?.unwrap().success()?;
            queue.submit(commands[usize::try_from(done.tag)?], done.data, done.tag)?;
        }
        counts.push(ALLOCATOR.in_all_threads() - before);
    }
    Ok(())
}
