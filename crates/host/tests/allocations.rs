//! Queued I/O does not allocate.

pub mod mock;

use longbus_host::{Controller, Data, Options, Payload};
use longbus_testing::Counting;
use longbus_wire::opcode::nvm;
use mock::{Mock, NQN};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn commands_that_reuse_their_data_allocate_nothing() {
    let mock = Mock::start(|_| {});
    let mut options = Options::new();
    options.header_digest = true;
    options.data_digest = true;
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

    let before = ALLOCATOR.in_this_thread();
    assert!(before > 0);
    for (tag, (command, data)) in (0..).zip(&mut jobs) {
        queue.submit(*command, std::mem::take(data), tag).unwrap();
    }
    for _ in 0..1000 {
        let done = queue.wait().unwrap().unwrap().success().unwrap();
        queue.submit(jobs[usize::try_from(done.tag).unwrap()].0, done.data, done.tag).unwrap();
    }
    assert_eq!(ALLOCATOR.in_this_thread(), before);
}
