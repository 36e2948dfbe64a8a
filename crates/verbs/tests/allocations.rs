//! Once warm, posting and polling allocate nothing, in the safe layer or in the engine.

use std::time::Duration;

use longbus_testing::Counting;
use longbus_verbs::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_data_path_does_not_allocate() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::default();
    options.engine.progress = Progress::Caller;
    let device = Device::towards([127, 0, 0, 1].into(), &options)?;
    let domain = Domain::new(&device)?;
    let mut queue = CompletionQueue::new(&device, 1024)?;
    let shared = domain.shared_receive_queue(&mut queue, Size::default(), 0)?;
    let builder = domain.queue_pair(Transport::Rc).shared(&shared);
    let pair = builder.signalling(Signalling::Chains).build(&mut queue)?;
    pair.connect(&device.peer(device.gid(), pair.number())?)?;
    let memory = domain.expose(Buffer::new(8192)?, Access::LOCAL_WRITE | Access::WINDOW_BIND)?;
    let mut window = domain.window()?;
    let all = Buffer::new(5 * 8192)?;
    let _registered = domain.register(all.region(), Access::LOCAL_WRITE)?;
    let mut free = all.into_chunks(8192).collect::<Vec<_>>();
    let mut batch = Vec::with_capacity(8);

    let mut warm = 0;
    for round in 0..200 {
        if round == 100 {
            warm = ALLOCATOR.in_this_thread();
        }
        let mut take = || free.pop().unwrap();
        shared.stage_receive(&mut queue, 0, take())?;
        pair.stage(
            &mut queue,
            Request::bind(take(), &mut window, &memory, 0..8192, Access::REMOTE),
        )?;
        pair.stage(&mut queue, Request::write(take(), window.remote()))?;
        pair.stage(&mut queue, Request::read(take(), window.remote()))?;
        let send = Request::send(take()).flags(SendFlags::FENCE);
        pair.stage(&mut queue, send.invalidating(window.remote().key))?;
        while batch.len() < 5 {
            queue.wait(&mut batch, Duration::from_secs(30))?;
        }
        for done in batch.drain(..) {
            done.status?;
            free.push(done.payload);
        }
    }
    assert!(warm > 0, "the allocator counts");
    assert_eq!(ALLOCATOR.in_this_thread(), warm);
    Ok(())
}
