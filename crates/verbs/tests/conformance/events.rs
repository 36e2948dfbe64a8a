//! Sleeping, and events.

use std::thread;

use longbus_verbs::*;

use crate::rig::*;

#[test]
fn the_descriptor_wakes_for_what_passes_the_filter() {
    let (mut near, mut far) = connected();
    (0..4).for_each(|id| far.receive(id, 1));
    let steps = [
        (Filter::Solicited, SendFlags::SOLICITED, true),
        (Filter::Any, SendFlags::empty(), true),
        (Filter::Solicited, SendFlags::empty(), false),
        (Filter::Errors, SendFlags::empty(), false),
    ];
    for (filter, flags, wakes) in steps {
        assert_eq!(far.side.queue.arm(filter), Ok(true));
        near.send(b"x", flags);
        near.side.done();
        assert_eq!(
            readable(&far.side.queue, if wakes { SOON } else { BRIEFLY }),
            wakes,
            "{filter:?}"
        );
        far.side.done();
    }
}

#[test]
fn a_flush_passes_the_error_filter() {
    let (_near, mut far) = connected();
    far.receive(0, 1);
    assert_eq!(far.side.queue.arm(Filter::Errors), Ok(true));
    far.pair.fail().unwrap();
    assert!(readable(&far.side.queue, SOON));
    assert_eq!(far.side.queue.arm(Filter::Errors), Ok(false));
    assert_eq!(far.side.next().status, Err(Error::Flushed));
}

#[test]
fn a_completion_from_before_arming_is_not_slept_through() {
    let (mut near, mut far) = connected();
    (0..2).for_each(|id| far.receive(id, 1));
    // The second acknowledgement shows that the first receive has completed.
    for _ in 0..2 {
        near.send(b"x", SendFlags::empty());
        near.side.done();
    }
    assert_eq!(far.side.queue.arm(Filter::Any), Ok(false));
    assert_eq!(far.side.done().id, 0);
}

#[test]
fn two_sleeping_threads_lose_no_wake_up() {
    let bounce = |mut end: End| {
        for _ in 0..300 {
            end.receive(0, 1);
            end.send(b"x", SendFlags::empty());
            end.side.done();
            end.side.done();
        }
        end
    };
    let (near, far) = connected();
    let other = thread::spawn(move || bounce(far));
    let _near = bounce(near);
    other.join().unwrap();
}

#[test]
fn an_overrun_is_reported_and_the_buffers_still_come_back() {
    let side = Side::<()>::new();
    let far = End::<()>::new(Transport::Rc);
    let mut queue = CompletionQueue::new(side.domain.device(), 1).unwrap();
    let count = queue.capacity() + 2;
    let pair =
        side.domain.queue_pair(Transport::Rc).send(Size::exact(count)).build(&mut queue).unwrap();
    join(&pair, &far.pair);
    let own = pair.notify(EventFilter::OVERRUN).unwrap();
    let whole = side.domain.device().notify(EventFilter::OVERRUN).unwrap();
    let filtered = pair.notify(EventFilter::PORT);
    let unrelated = far.pair.notify(EventFilter::all());
    let memory = far.side.expose(&[0], Access::REMOTE_WRITE);
    (0..count).for_each(|_| pair.post(&mut queue, Request::write((), memory.remote())).unwrap());
    assert!(readable(&own, SOON));
    assert_eq!((own.try_next(), whole.wait(SOON)), (Some(Event::Overrun), Ok(Event::Overrun)));
    assert_eq!((filtered.unwrap().try_next(), unrelated.unwrap().try_next()), (None, None));

    let mut back = Vec::new();
    while queue.poll(&mut back) != Err(Error::Overrun) {}
    drop(pair);
    queue.poll(&mut back).unwrap();
    assert_eq!(back.len(), count);
}

#[test]
fn a_peers_access_violation_is_a_fatal_event() {
    let (mut near, far) = connected();
    let notifier = far.pair.notify(EventFilter::FATAL).unwrap();
    let memory = far.side.expose(&[0; 8], Access::REMOTE_READ);
    let buffer = near.side.buffer(8);
    assert_eq!(near.run(Request::write(buffer, memory.remote())).status, Err(Error::RemoteAccess));
    let expected = Event::QueuePairFatal { number: far.pair.number(), cause: Error::LocalAccess };
    assert_eq!(notifier.wait(SOON), Ok(expected));
    assert!(!readable(&notifier, BRIEFLY));
}
