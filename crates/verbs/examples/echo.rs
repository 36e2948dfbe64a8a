//! A client and a server, joined by the connection manager: `cargo run --example echo [ADDR]`.

use std::error::Error;
use std::time::Duration;
use std::{env, thread};

use longbus_verbs::{
    Access, Buffer, CompletionQueue, Device, Domain, Listener, Opcode, Options, Parameters,
    Request, Transport,
};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

const TIMEOUT: Duration = Duration::from_secs(10);

fn serve(listener: &Listener) -> Outcome {
    let request = listener.get_request(TIMEOUT).wait()?;
    let domain = Domain::new(request.device())?;
    let mut queue = CompletionQueue::new(request.device(), 1024)?;
    let pair = domain.queue_pair(Transport::Rc).build(&mut queue)?;
    let buffer = Buffer::new(4096)?;
    let _registered = domain.register(buffer.region(), Access::LOCAL_WRITE)?;
    pair.receive(&mut queue, 0, buffer)?;
    let mut connection = request.accept(&pair, &Parameters::default(), TIMEOUT)?.wait()?;

    let mut batch = Vec::new();
    queue.wait(&mut batch, TIMEOUT)?;
    for received in batch {
        received.status?;
        pair.post(&mut queue, Request::send(received.payload).range(0..received.len))?;
    }
    connection.wait_event(TIMEOUT)?;
    Ok(())
}

fn main() -> Outcome {
    let address = env::args().nth(1).unwrap_or("127.0.0.1".into()).parse()?;
    let listener = Device::open(address, &Options::default())?.listen(0, Transport::Rc)?;
    let server = listener.local_address();
    let serving = thread::spawn(move || serve(&listener));

    let device = Device::towards(server.ip(), &Options::default())?;
    let domain = Domain::new(&device)?;
    let mut queue = CompletionQueue::new(&device, 1024)?;
    let pair = domain.queue_pair(Transport::Rc).build(&mut queue)?;
    let mut buffer = Buffer::new(4096)?;
    let _registered = domain.register(buffer.region(), Access::LOCAL_WRITE)?;
    pair.receive(&mut queue, 0, buffer.split_to(2048))?;

    let address = device.resolve_address(server, Transport::Rc, TIMEOUT)?.wait()?;
    let route = address.resolve_route(TIMEOUT)?.wait()?;
    let connection = route.connect(&pair, &Parameters::default(), TIMEOUT)?.wait()?;
    buffer[..5].copy_from_slice(b"hello");
    pair.post(&mut queue, Request::send(buffer).range(0..5))?;

    let mut batch = Vec::new();
    while batch.len() < 2 {
        queue.wait(&mut batch, TIMEOUT)?;
    }
    for done in batch {
        done.status?;
        if done.opcode == Opcode::Receive {
            println!("{device:?} heard {:?}", String::from_utf8_lossy(&done.payload[..done.len]));
        }
    }
    connection.disconnect(TIMEOUT)?.wait()?;
    serving.join().expect("the server panicked")
}
