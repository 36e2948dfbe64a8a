//! One datagram between two UD queue pairs: `cargo run --example datagram [ADDR]`.

use std::time::Duration;

use longbus_verbs::{
    Access, Buffer, CompletionQueue, DATAGRAM_QKEY, Destination, Device, Domain, GRH_BYTES,
    Options, Transport,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1".into()).parse()?;
    let device = Device::open(address, &Options::default())?;
    let domain = Domain::new(&device)?;
    let mut sends = CompletionQueue::new(&device, 1024)?;
    let mut receives = CompletionQueue::new(&device, 1024)?;
    let sender = domain.queue_pair(Transport::Ud).build(&mut sends)?;
    let receiver = domain.queue_pair(Transport::Ud).build(&mut receives)?;

    let mut buffer = Buffer::new(4096)?;
    let _registered = domain.register(buffer.region(), Access::LOCAL_WRITE)?;
    let mut message = buffer.split_to(5);
    message.copy_from_slice(b"hello");
    receiver.receive(&mut receives, 0, buffer)?;

    let address = domain.address_handle(&device.path(device.gid()))?;
    let to = Destination { address, number: receiver.number(), qkey: DATAGRAM_QKEY };
    sender.send(&mut sends, &to, message)?;

    let mut batch = Vec::new();
    receives.wait(&mut batch, Duration::from_secs(10))?;
    for done in batch {
        done.status?;
        let text = String::from_utf8_lossy(&done.payload[GRH_BYTES..done.len]);
        println!("{text:?} from queue pair {:#x}", done.source_queue_pair);
    }
    Ok(())
}
